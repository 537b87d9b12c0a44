"""Gathers a step's ops into groups. Each group becomes one program on one mesh.

A step is a row of sections. Odd sections are passes over the micro-batches, and even sections run
once, as the optimizer's update does. In a section, an op's level counts the changes of mesh before
it: in training, the levels are the forward passes of the virtual stages and then their backward
passes. The ops with the same section, level and mesh are a group. Where blocks repeat, `sharing`
cuts each group further.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ....sharding import Mesh
from ...passes import tags
from ..micro_batches.placements import HINT, Placement, Split
from ..micro_batches.reading import Op, Value
from ..micro_batches.schedule import Schedule
from . import boundaries, canonical, sharing
from .locating import Locations, scope_of
from .nodes import Group, Item, Node, levels_of


class Grouping:
    """Builds the `groups`, in an order in which they can run.

    Each of the block's `results` is made on its mesh in `meshes`, or where it lies if that is None.
    """

    def __init__(
        self, schedule: Schedule, locations: Locations, meshes: Sequence[Mesh | None]
    ) -> None:
        self._schedule, self._locations = schedule, locations
        self._nodes: list[Node] = []
        self._makers: dict[Item, Node] = {}
        for number, ops in enumerate(schedule.whole_ops):
            for op in ops:
                self._add_op(op, Split.whole(op), 2 * number)
            if number < len(schedule.passes):
                self._add_pass(number)
        last, pairs = 2 * len(schedule.passes), zip(schedule.block.results, meshes, strict=True)
        self.results = [self._copy(x, mesh, last) for x, mesh in pairs]
        self.groups = self._grouped()
        if locations.blocks:
            sharing.assign(self._nodes, self._makers, locations)
            self.groups = [part for group in self.groups for part in sharing.parts(group)]
            boundaries.prefetch(self.groups, self._makers)
        self._connect()
        if locations.blocks:
            barriers = boundaries.barriers(schedule.block)
            for group in (group for group in self.groups if isinstance(group.mesh, Mesh)):
                group.idle = boundaries.idle_barriers(group, barriers, self._makers)
                canonical.sort(group, self._makers)

    def _add_pass(self, number: int) -> None:
        one, section = self._schedule.passes[number], 2 * number + 1
        for op, split in one.backward_slice.in_order(self._schedule.block):
            self._add_op(op, split, section)
        for value, placement in zip(
            one.results, self._schedule.placed.of(one.results), strict=True
        ):
            given, mesh = [self._item(value, placement, section)], self._locations.mesh_near(value)
            self._add(Node(None, Split((placement,), (None,)), given, [Item(value)], mesh, section))

    def _add_op(self, op: Op, split: Split, section: int) -> None:
        mesh: Mesh | Op | None = self._locations.meshes.get(op)
        operands = zip(op.inputs, split.inputs, strict=True)
        inputs = [self._item(x, placement, section) for x, placement in operands if not x.is_idle]
        if op in self._locations.loops:
            origins, mesh = self._locations.origins, op
            inputs = [
                Item(x) if x.maker is None and x in origins else self._copy(x, None, section)
                for x in op.inputs
            ]
        own = section if section % 2 else None
        outputs = [
            Item(x, placement, own) for x, placement in zip(op.outputs, split.outputs, strict=True)
        ]
        self._add(Node(op, split, inputs, outputs, mesh, section))

    def _item(self, value: Value, placement: Placement, section: int) -> Item:
        """Return the item from which `Writer.get` will derive a value in this placement."""
        own = (Item(value, x, section) for x in (placement, HINT, None))
        return next(filter(self._makers.__contains__, own), Item(value))

    def _copy(self, value: Value, mesh: Mesh | None, section: int) -> Item:
        """Add a node that copies a whole value on `mesh`, and return the copy."""
        copy, mesh = Item(value, copy=object()), mesh or self._locations.mesh_near(value)
        self._add(Node(None, Split((None,), (None,)), [Item(value)], [copy], mesh, section))
        return copy

    def _add(self, node: Node) -> None:
        makers = [self._makers[x] for x in node.inputs if x in self._makers]
        node.dependencies = node.dependencies.union(
            *([x] if x.mesh else x.dependencies for x in makers)
        )
        node.number, node.micro_batch = (
            len(self._nodes),
            max((x.micro_batch for x in makers), default=0),
        )
        if node.op and node.op.name == "slice" and not node.dependencies:
            node.micro_batch = tags.read_part(scope_of(node.op)) or node.micro_batch
        self._nodes.append(node)
        for item in node.outputs:
            self._makers.setdefault(item, node)

    def _grouped(self) -> list[Group]:
        runs = collections.defaultdict(list)
        for node in self._nodes:
            if node.mesh:
                runs[node.section, node.micro_batch].append(node)
        groups: dict[tuple[int, int, int, Mesh | Op], Group] = {}
        for run in sorted(runs):
            levels = levels_of(runs[run], lambda node: node.mesh)
            for node in sorted(runs[run], key=levels.__getitem__):
                assert node.mesh is not None
                key = *run, levels[node], node.mesh
                if key not in groups:
                    groups[key] = Group(*key)
                groups[key].nodes.append(node)
        return list(groups.values())

    def _connect(self) -> None:
        """Give each group the floating ops that it needs, and find what passes between them."""
        own = {group: list(group.nodes) for group in self.groups}
        for group in self.groups:
            self._complete(group, group.nodes)
            if group.block >= 0 and (again := boundaries.recomputed(group, self._makers)):
                self._complete(group, [*own[group], *again])
        wanted = {*self.results, *(item for group in self.groups for item in group.inputs)}
        for group in self.groups:
            for node in own[group]:
                made = (x for x in node.outputs if x in wanted and self._makers[x] is node)
                (group.totals if group.is_in_pass and not node.op else group.outputs).extend(made)
            if isinstance(group.mesh, Op):
                (loop,) = group.nodes
                group.inputs, group.outputs = loop.inputs, loop.outputs

    def _complete(self, group: Group, nodes: Sequence[Node]) -> None:
        """Set a group's nodes to these and the floating ones behind them, and set its inputs."""
        own = set(nodes)
        inputs: dict[Item, None] = {}
        waiting = [item for node in nodes for item in node.inputs]
        while waiting:
            item = waiting.pop()
            maker = self._makers.get(item := group.prefetched.get(item, item))
            if maker in own:
                continue
            if maker is None or maker.mesh:
                inputs[item] = None
            else:
                own.add(maker)
                waiting += maker.inputs
        group.nodes, group.inputs = sorted(own, key=lambda node: node.number), list(inputs)
