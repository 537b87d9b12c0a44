"""The solver's prices: what each option, and each change of layout between two, costs a device.

An integer program needs prices that add up, so they leave out tiles, offload and the like. They
only steer the search. `model.py` estimates the plan that comes of it.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.passes.graph import Kind
from . import links
from .dataflow import FUSED, Node, Use, Value, touched
from .folding import SUMMED, SUMMING, UNSUMMED, Edge, Spans, Unit
from .options import Option, Options, at, find, parts
from .problem import Storage
from .profiles import DeviceProfile

# A sum of columns, each with its factor.
Expression = dict[int, float]
# For each option of a group, the dimension that the model axes split.
States = dict[int, int | None]


class Held(NamedTuple):
    """Memory that is taken at `spans`, or always."""

    bytes: float
    spans: Spans | None = None


@dataclass
class Column:
    """One variable of the integer program, with its costs.

    The solver multiplies the time and the traffic by `caution`.
    """

    caution: float = 1.0
    seconds: float = 0.0
    flops: float = 0.0
    sent: float = 0.0
    transfers: list[links.Transfer] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    # Also held: copies of values in another layout.
    copies: list[Held] = field(default_factory=list)


class Costs:
    """The costs of all options on one grid.

    A column for each option's number. A `derived` one is taken if an expression is positive.
    """

    def __init__(self, options: Options, profile: DeviceProfile) -> None:
        self.options, self.profile = options, profile
        self.columns = [Column() for _ in range(options.groups[-1].stop)]
        self.derived: dict[int, list[Expression]] = {}
        grid = self._grid = options.grid
        self._batch, self._model, self._shape = grid.batch, grid.model, dict(grid.mesh.shape)
        self._b, self._m = grid.parts(grid.batch), grid.parts(grid.model)
        self._row_parts = options.problem.row_parts(grid.parts(grid.batch_axes))
        own_rows = round((options.problem.rows or 1) / self._row_parts)
        self._parts = min(options.problem.parts, own_rows)

        # Whether gradients stay whole until an all-reduce at their deadline, which copies them.
        self._sums_last = not profile.reduce_scatter
        # For each weight's key, the ops that sum its gradient over the rows.
        self._sums: dict[str, list[Node]] = collections.defaultdict(list)
        for node in options.step.unit_of:
            if node.feeds and node.row is not None and node.outputs:
                self._sums[node.feeds.key].append(node)
        self.columns[0].held.append(Held(options.problem.other_bytes))
        for unit, own in options.of.items():
            for number, option in own.items():
                if option.storage:
                    self._charge_weight(self.columns[number], unit, option.storage)
                else:
                    self._charge(self.columns[number], unit, option)
        for edge in options.step.edges:
            self._connect(edge)

    def _share(self, value: Value, split: bool) -> float:
        return (
            self._of_one_part(value) / self._row_parts ** (value.row is not None) / self._m**split
        )

    def _of_one_part(self, value: Value) -> float:
        return value.tensor.bytes / self._parts ** (value.row is not None)

    def flops(self, node: Node, option: Option) -> float:
        """One device's part of an op's arithmetic."""
        by_rows = self._row_parts ** (node.row is not None)
        return node.flops / by_rows / self._m ** (option.label is not None)

    def _charge(self, column: Column, unit: Unit, option: Option) -> None:
        node, count, label = unit.node, len(unit.nodes), option.label
        flops = self.flops(node, option)
        moved = sum(
            size / value.tensor.bytes * self._share(value, find(labels, label) is not None)
            for value, labels, size in touched(node)
            if size
        )
        for value, labels in zip(node.outputs, node.writes, strict=True):
            is_split = find(labels, label) is not None
            size = self._share(value, is_split or option.scatter is not None)
            if node.kind is Kind.INPUT:
                column.held.append(Held(size * count * self._parts))
            elif value.stored:
                column.held.append(Held(size, unit.held[value.index]))
            over = self._model if label is not None and not is_split else ()
            # How these gradients are summed over the rows depends on the weight's option.
            deferred = node.feeds and (self.profile.reduce_scatter or node.kind is Kind.LOOKUP)
            if node.row is not None and value.row is None and not deferred:
                over = (*self._batch, *over)
            op = "all-reduce" if option.scatter is None else "reduce-scatter"
            partial = self._share(value, is_split)
            about = value.row is None, bool(node.feeds)
            self._send(column, op, over, partial, node.layer, count, *about)
            if over and node.feeds and self._sums_last:
                column.held.append(Held(partial, unit.held[SUMMING]))
        column.flops += flops * count
        column.seconds += count * (
            flops / self.profile.flops + self._parts * moved / self.profile.memory_bandwidth
        )

    def _charge_weight(self, column: Column, unit: Unit, storage: Storage) -> None:
        weight, count, grid = unit.node.weight, len(unit.nodes), self._grid
        assert weight is not None
        size = self.options.problem.graph.tensors[weight.tensor].bytes
        of_weights, of_slots, of_gradient = (parts(grid, x, grid.mesh.axis_names) for x in storage)
        if unit.node.kind is Kind.WEIGHT:
            column.held.append(Held(count * size / of_weights))
            column.held.append(Held(count * weight.slot_bytes / of_slots))
            if weight.gradients and self._parts > 1:  # their sums over the micro-batches
                column.held.append(Held(count * size / of_gradient))
            return
        local, sums = size / parts(grid, storage.layout, self._model), self._sums[weight.key]
        unsummed = size if any(node.forced for node in sums) else local
        held = unsummed if self._sums_last else size / of_gradient
        touched = (3 * size + 2 * weight.slot_bytes) / of_slots
        column.seconds += count * touched / self.profile.memory_bandwidth
        for node in sums:
            summed = local * node.outputs[0].tensor.bytes / size  # in the compute dtype
            if node.kind is Kind.LOOKUP and self._is_table(storage):  # the rows' gradients travel
                rows = max(
                    self._of_one_part(use.value) for use in node.uses if use.value.row is not None
                )
                self._send(column, "all-gather", self._batch, rows, weight.path, count)
                held = size / of_gradient if len(sums) == 1 else held
            elif self.profile.reduce_scatter:
                op = (
                    "reduce-scatter"
                    if parts(grid, storage.slots, self._batch) > 1
                    else "all-reduce"
                )
                self._send(
                    column, op, self._batch, min(summed, local), weight.path, count, True, True
                )
            elif node.kind is Kind.LOOKUP and self._b > 1:
                self._send(column, "all-reduce", self._batch, local, weight.path, count, True, True)
                column.held.append(Held(local, unit.held[SUMMING]))
        column.held.append(Held(held, unit.held[UNSUMMED]))
        if self._parts == 1:
            column.held.append(Held(size / of_gradient, unit.held[SUMMED]))
        if of_slots > of_weights:
            self._send(column, "all-gather", self._batch, local / self._parts, weight.path, count)

    def _is_table(self, storage: Storage) -> bool:
        """Whether XLA would look up the whole batch's rows on each device, and sum them."""
        by_rows = parts(self._grid, storage.layout[:1], self._batch) > 1
        return by_rows and self.options.problem.engine == "xla"

    def _send(
        self,
        column: Column,
        op: str,
        axes: tuple[str, ...],
        size: float,
        layer: str,
        count: int,
        repeats: bool = False,
        is_combined: bool = False,
    ) -> None:
        """Add the time and the traffic of `count` collectives to a column.

        `size` is the array that the devices along `axes` hold between them in one micro-batch.
        """
        if self._grid.parts(axes) > 1:
            size *= count * (1 if repeats else self._parts)
            transfer = links.Transfer(op, axes, layer, count, size, repeats, is_combined)
            collective = links.priced(self.profile, self._shape, transfer, self._parts)
            column.seconds += collective.seconds
            column.sent += collective.bytes
            column.transfers.append(transfer)

    def _connect(self, edge: Edge) -> None:
        value, count = edge.value, len(edge.used.starts)
        states = self.options.states(value)
        scale = edge.uses[0].itemsize / max(value.tensor.itemsize, 1)
        size = self._share(value, False) * scale
        layer = value.node.layer if value.node.weight else edge.uses[0].node.layer
        if value.node.weight:
            self._connect_weight(edge, size, is_cast=scale != 1)
        elif value.row is not None and not all(map(_keeps_rows, edge.uses)):
            whole = self._of_one_part(value)
            self._send(self.columns[0], "all-gather", self._batch, whole, layer, count)
            self.columns[0].copies.append(Held(whole - size, edge.used))

        changes: dict[int | None, list[Expression]] = collections.defaultdict(list)
        for use in edge.uses:
            options = self.options.of[self.options.step.unit_of[use.node]]
            needs = {number: find(use.labels, option.label) for number, option in options.items()}
            for wanted in dict.fromkeys(needs.values()):
                expression = _mismatch(states, needs, wanted)
                if expression and expression not in changes[wanted]:
                    changes[wanted].append(expression)
        # The compiler lets a split bias split the sum, and then has to gather that.
        sums = (use.node.outputs[0] for use in edge.uses if use.node.kind in FUSED)
        sent = max(
            [size, *(self._share(x, False) for x in sums if x.tensor.size > value.tensor.size)]
        )
        for wanted, expressions in changes.items():
            self.derived[len(self.columns)] = expressions
            self.columns.append(column := Column(self._caution(edge, wanted)))
            op = "all-gather" if wanted is None else "all-to-all"
            self._send(column, op, self._model, sent, layer, count, value.row is None)
            column.copies.append(Held(size / self._m ** (wanted is not None), edge.used))

    def _caution(self, edge: Edge, wanted: int | None) -> float:
        """The factor on the cost of a change of layout, for what the compiler may add to it.

        A plan constrains only weights and layers' outputs; the compiler decides the rest. It
        gathers a weight, or an output for the next layer, as expected. Other changes of layout
        often cost several gathers.
        """
        if any(use.node.forced for use in edge.uses):
            return 1
        if wanted is not None:
            return 3 * self._m
        if edge.value.node.weight:
            return 1.25
        is_constrained = (
            self.options.led_by[self.options.step.unit_of[edge.value.node]] is Kind.MARK
        )
        return 1.5 if is_constrained and any(_enters_layer(use.node) for use in edge.uses) else 4

    def _connect_weight(self, edge: Edge, size: float, is_cast: bool) -> None:
        node, count = edge.value.node, len(edge.used.starts)
        for number, option in self.options.of[self.options.step.unit_of[node]].items():
            assert option.storage is not None
            column, layout = self.columns[number], option.storage.layout
            local = size / parts(self._grid, layout, self._model)
            over = tuple(n for n in self._grid.storing if parts(self._grid, layout, [n]) > 1)
            scattered = bool(over)
            for use in edge.uses if self._is_table(option.storage) else ():
                if use.node.kind is Kind.LOOKUP:
                    rows = self._of_one_part(use.node.outputs[0])
                    self._send(column, "all-reduce", self._batch, rows, node.layer, count)
                    scattered &= len(edge.uses) > 1
            if scattered:
                self._send(column, "all-gather", over, local, node.layer, count, True)
            if scattered or is_cast:
                column.held.append(Held(local, edge.used))


def _mismatch(states: States, needs: States, wanted: int | None) -> Expression:
    """Positive if a user wants this dimension split, or none, while another one is."""
    if set(states.values()) <= {wanted, None}:
        return {}
    asking = [number for number, need in needs.items() if need == wanted]
    if states.keys() == needs.keys():
        return {number: 1 for number in asking if states[number] not in (wanted, None)}
    serving = (number for number, state in states.items() if state in (wanted, None))
    return dict.fromkeys(asking, 1.0) | dict.fromkeys(serving, -1.0)


def _enters_layer(node: Node) -> bool:
    has_weight = any(use.value.node.weight for use in node.uses)
    return node.kind is Kind.MARK or (node.kind is Kind.PRODUCT and has_weight)


def _keeps_rows(use: Use) -> bool:
    return use.node.row is not None and at(use.labels, use.value.row) == use.node.row
