"""Follows a step's values: which dimension holds the batch's rows, and when each takes memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.passes import remat
from ..backends.passes.graph import Kind, Note, Op, Tensor
from .problem import Problem, Weight

Labels = tuple[Hashable | None, ...]

FUSED = (Kind.MAP, Kind.CAST, Kind.COSTLY, Kind.MARK)
LOSS = "the loss"
_FREE = (Kind.VIEW, Kind.MAP, Kind.CAST)
_NEEDS_MEMORY = (Kind.PRODUCT, Kind.LOOKUP, Kind.OPAQUE, Kind.UPDATE)


@dataclass(slots=True, eq=False)
class Value:
    """One output of a node.

    `row` is the dimension with the batch's rows. Ops run at even times, and end at odd ones.
    """

    tensor: Tensor
    node: Node
    index: int
    row: int | None = None
    uses: list[Use] = field(default_factory=list)
    stored: bool = False
    until: int = 0


@dataclass(slots=True, eq=False)
class Use:
    """One input of a node. Uses with the same `version` share a gathered copy."""

    value: Value
    labels: Labels
    version: int
    itemsize: int
    node: Node
    position: int


@dataclass(slots=True, eq=False)
class Node:
    """One op of the step.

    `weight` is set on a weight and its update, and `feeds` on what only serves that update.
    `deadline` is the time of the next barrier, or of the end.
    """

    kind: Kind
    time: int
    layer: str
    deadline: int = 0
    flops: int = 0
    note: Note | None = None
    forced: Hashable | None = None
    weight: Weight | None = None
    feeds: Weight | None = None
    uses: list[Use] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    writes: list[Labels] = field(default_factory=list)
    row: Hashable | None = None


class _View(NamedTuple):
    """A tensor that is only a view of `value`. `dims` says where each dimension went."""

    value: Value
    dims: tuple[int | None, ...]
    version: int
    itemsize: int


def live_ops(problem: Problem) -> list[tuple[Op, str]]:
    """The ops that the step needs, each with the layer that it belongs to."""
    graph = problem.graph
    needed, ops = {*graph.outputs, *graph.written}, []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            ops.append(op)
    ops.reverse()
    layers: list[str] = []
    backward = None
    for position, op in enumerate(ops):
        if op.note:
            own = problem.layers[op.note.name]
            earlier = (backward or LOSS) if op.note.backward else own
            layers += [*[earlier] * (position - len(layers)), own]
            backward = own if op.note.backward else None
    return list(zip(ops, itertools.chain(layers, itertools.repeat(backward or LOSS)), strict=False))


def follow(
    problem: Problem,
    ops: Sequence[tuple[Op, str]],
    between: Sequence[str],
    sums_last: bool,
    is_selective: bool = False,
) -> list[Node]:
    """The step as nodes, with what lies `between` these marks recomputed.

    A compiler that `sums_last` puts off the reductions that give a bias or a scale its gradient.
    """
    tensors = list(problem.graph.tensors)
    builder = _Builder(problem, tensors)
    for op, layer in _recomputed(ops, tensors, between, is_selective) if between else ops:
        builder.add(op, layer)
    builder.close_stretch()
    nodes = builder.nodes
    _spread_rows(nodes)
    results = {*problem.graph.outputs, *problem.graph.written}
    results -= {gradient for weight in problem.weights for gradient in weight.gradients}
    for view in filter(None, map(builder.views.get, results)):
        view.value.stored, view.value.until = True, 2 * len(nodes)
    _find_lifetimes(nodes, sums_last)
    return nodes


def touched(node: Node) -> Iterator[tuple[Value, Labels, int]]:
    """Yield each value that an op reads from memory or writes there, with the bytes that move."""
    for use in node.uses if node.kind not in FUSED else ():
        yield use.value, use.labels, use.value.tensor.size * use.itemsize
    if node.kind is not Kind.MARK:
        for value, labels in zip(node.outputs, node.writes, strict=True):
            passes = 2 * value.stored + 4 * (node.kind is Kind.COSTLY)
            yield value, labels, value.tensor.bytes * passes


def _recomputed(
    ops: Sequence[tuple[Op, str]], tensors: list[Tensor], between: Sequence[str], is_selective: bool
) -> list[tuple[Op, str]]:
    made: list[tuple[Op, str]] = []
    seen: set[int] = set()

    def like(numbers: Sequence[int]) -> list[int]:
        tensors.extend([tensors[number] for number in numbers])
        return list(range(len(tensors) - len(numbers), len(tensors)))

    def apply(pair: tuple[Op, str], inputs: list[int]) -> Sequence[int]:
        op, layer = pair
        outputs = like(op.outputs) if id(op) in seen else op.outputs
        seen.add(id(op))
        made.append((op._replace(inputs=inputs, outputs=outputs), layer))
        return outputs

    def barrier(inputs: list[int]) -> Sequence[int]:
        made.append((Op(Kind.BARRIER, inputs, like(inputs)), ""))
        return made[-1][0].outputs

    def step(op: Op, layer: str) -> remat.Op:
        note = op.note if op.note and op.note.name in names else None
        if note and is_selective:
            note = note._replace(name=note.name + remat.SELECTIVE)
        is_costly = (
            bool(op.outputs) and op.flops > 2 * remat.CHEAP_TERMS * tensors[op.outputs[0]].size
        )
        return remat.Op((op, layer), op.inputs, op.outputs, True, note, is_costly=is_costly)

    names = set(between)
    steps = list(itertools.starmap(step, ops))
    remat.run(steps, {number: number for number in range(len(tensors))}, apply, barrier)
    return made


class _Builder:
    """Builds the nodes. It sees through views, and leaves out constants, which fit any layout."""

    def __init__(self, problem: Problem, tensors: list[Tensor]) -> None:
        self.nodes: list[Node] = []
        self.views: dict[int, _View] = {}
        self._tensors = tensors
        self._updates = {g: weight for weight in problem.weights for g in weight.gradients}
        for weight in problem.weights:
            self._source(Kind.WEIGHT, weight.tensor, weight.path).weight = weight
        for number in problem.graph.batch:
            node = self._source(Kind.INPUT, number, "the batch")
            if tensors[number].shape[:1] == (problem.rows,):
                _set_row(node, 0)

    def add(self, op: Op, layer: str) -> None:
        if op.kind in _FREE and self.views.keys().isdisjoint(op.inputs):
            return
        if op.kind is Kind.BARRIER:
            self.close_stretch()
            for before, after in zip(op.inputs, op.outputs, strict=True):
                if view := self.views.get(before):
                    view.value.stored = True
                    self.views[after] = view._replace(version=after)
        elif self._is_view(op):
            view, writes = self.views[op.inputs[0]], list(op.writes[0])
            labels = [None if d is None else op.reads[0][d] for d in view.dims]
            dims = tuple(None if label is None else writes.index(label) for label in labels)
            itemsize = self._tensors[op.outputs[0]].itemsize
            self.views[op.outputs[0]] = _View(view.value, dims, view.version, itemsize)
        else:
            self._compute(op, layer)
        for number in op.outputs:
            if number in self._updates and number in self.views:
                weight = self._updates[number]
                reads = [range(len(self._tensors[number].shape))]
                self._compute(Op(Kind.UPDATE, [number], [], reads), weight.path).weight = weight

    def close_stretch(self) -> None:
        time = self._compute(Op(Kind.BARRIER, [], []), "").time
        for node in itertools.takewhile(lambda node: not node.deadline, reversed(self.nodes)):
            node.deadline = time

    def _is_view(self, op: Op) -> bool:
        if op.kind not in _FREE or len(op.inputs) != 1 or len(op.outputs) != 1:
            return False
        if op.kind is Kind.CAST:
            return self.views[op.inputs[0]].value.node.kind is Kind.WEIGHT
        before, after = (self._tensors[n].shape for n in (op.inputs[0], op.outputs[0]))
        adds_ones = before != after and [n for n in before if n > 1] == [n for n in after if n > 1]
        return op.kind is Kind.VIEW or adds_ones

    def _source(self, kind: Kind, number: int, layer: str) -> Node:
        labels = [range(len(self._tensors[number].shape))]
        return self._compute(Op(kind, [], [number], [], labels), layer)

    def _compute(self, op: Op, layer: str) -> Node:
        node = Node(op.kind, 2 * len(self.nodes), layer, 0, op.flops, op.note, op.forced)
        self.nodes.append(node)
        rows = None
        for position, number in enumerate(op.inputs):
            if (view := self.views.get(number)) is None:
                continue
            value = view.value
            if op.kind is Kind.OPAQUE:  # the usual case, that rows go through on their own
                labels: Labels = tuple(0 if d == value.row else None for d in range(len(view.dims)))
                rows = rows if value.row is None else value.tensor.shape[value.row]
            else:
                labels = tuple(None if d is None else op.reads[position][d] for d in view.dims)
            use = Use(value, labels, view.version, view.itemsize, node, len(node.uses))
            node.uses.append(use)
            value.uses.append(use)
        for position, number in enumerate(op.outputs):
            tensor = self._tensors[number]
            shape = tensor.shape
            if op.kind is Kind.OPAQUE:
                there = shape.index(rows) if rows in shape else None
                given: Sequence[Hashable] = [0 if d == there else None for d in range(len(shape))]
            else:
                given = op.writes[position]
            node.outputs.append(value := Value(tensor, node, position))
            node.writes.append(
                tuple(x if n > 1 else None for x, n in zip(given, shape, strict=True))
            )
            if tensor.size > 1:
                dims = tuple(d if n > 1 else None for d, n in enumerate(shape))
                self.views[number] = _View(value, dims, 0, tensor.itemsize)
        _take_row(node)
        return node


def _set_row(node: Node, label: Hashable | None) -> None:
    if label is not None:
        node.row = label
        for value, labels in zip(node.outputs, node.writes, strict=True):
            value.row = labels.index(label) if label in labels else None


def _take_row(node: Node) -> None:
    for use in node.uses:
        if node.row is None and use.value.row is not None:
            _set_row(node, use.labels[use.value.row])


def _spread_rows(nodes: Sequence[Node]) -> None:
    """Find the rows' dimension in what is made to fit the batch, such as a dropout mask."""
    for node in reversed(nodes):
        for use in node.uses if node.row is not None else ():
            maker = use.value.node
            if maker.row is None and maker.kind is not Kind.WEIGHT and node.row in use.labels:
                _set_row(maker, maker.writes[use.value.index][use.labels.index(node.row)])
    for node in nodes:
        _take_row(node)


def _find_lifetimes(nodes: Sequence[Node], sums_last: bool) -> None:
    """Work out until when each value takes memory.

    A value that is not stored is recomputed in each user, which keeps its inputs alive.
    """
    for node in nodes:
        for value in node.outputs:
            value.stored |= _is_stored(node, value)
    for node in reversed(nodes):
        targets = {use.node.feeds for value in node.outputs for use in value.uses}
        if node.kind is Kind.UPDATE:
            node.feeds = node.weight
        elif len(targets) == 1 and all(value.row is None for value in node.outputs):
            node.feeds = targets.pop()
        until = max([node.time, *(value.until for value in node.outputs if not value.stored)])
        if sums_last and node.feeds and node.kind is Kind.REDUCE:
            # XLA puts some off until the deadline and others not at all.
            until = (node.time + node.deadline) // 2
        for use in node.uses:
            use.value.until = max(use.value.until, until)


def _is_stored(node: Node, value: Value) -> bool:
    if node.kind not in FUSED or any(use.node.kind in _NEEDS_MEMORY for use in value.uses):
        return True
    if node.kind is Kind.MARK and any(use.value.stored for use in node.uses):
        return True
    if node.kind is Kind.CAST and any(_is_only_narrowed(use.value, value) for use in node.uses):
        return True
    # Repeating an op that joins two arrays would read more than storing its result does.
    large = {use.value for use in node.uses if use.value.tensor.size >= value.tensor.size}
    if len(large) > 1 and all(x.node.kind is Kind.PRODUCT and len(x.uses) == 1 for x in large):
        return True  # the second product adds to the first, as LoRA's does
    is_repeated = len(large) < 2 and (node.kind is not Kind.COSTLY or _is_widened(value))
    return len(value.uses) > 1 and not is_repeated


def _is_only_narrowed(source: Value, cast: Value) -> bool:
    """Return whether a cast to a narrower dtype is fused into the lookup that makes its source."""
    is_narrower = cast.tensor.itemsize < source.tensor.itemsize
    return is_narrower and source.node.kind is Kind.LOOKUP and len(source.uses) == 1


def _is_widened(value: Value) -> bool:
    """Return whether `value` is computed, element by element, from one narrower stored array."""
    source = value
    while source is value or not source.stored:
        large = {x.value for x in source.node.uses if x.value.tensor.size == value.tensor.size}
        if len(large) != 1:
            return False
        (source,) = large
    return source.tensor.itemsize < value.tensor.itemsize
