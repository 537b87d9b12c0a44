"""Sums a traced step up, so that any sizes of `HybridParallel` can be costed at once.

Each figure is for the whole batch, and is kept by its extent: the size of the dimension that tensor
parallelism would split. That is 1 where there is none, and 0 for a vocabulary, which is padded.
It is -1 for values that are not split, and as wide as logits.

For a plan with layouts of its own, the solver says which ops the model axes split. The figures are
then divided by those axes already.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.cuts import HEAD_RATIO
from ..backends.passes.graph import Kind
from ..sharding.hybrid import Sizes
from ..sharding.options import SELECTIVE
from . import dataflow, recomputing, tensor
from .dataflow import Labels, Node, Use, Value
from .problem import Problem, Weight
from .solving import Solution
from .stages import Segments

NONE, VOCABULARY, WIDE = 1, 0, -1


class Weights(NamedTuple):
    """The step's weights, as arrays. `first` and `last` are the segments that use each."""

    size: np.ndarray
    bytes: np.ndarray
    slots: np.ndarray
    # In the dtype that its products take. 0 if it is only looked up in.
    cast: np.ndarray
    is_trained: np.ndarray
    is_matrix: np.ndarray
    # How many experts it is a stack of, or 0.
    experts: np.ndarray
    extent: np.ndarray
    first: np.ndarray
    last: np.ndarray


class VirtualStages(NamedTuple):
    """The last segment of each virtual stage, and the busiest stage's share of the work."""

    ends: np.ndarray
    busiest: float


class _Split(NamedTuple):
    dimension: int
    extent: int


class Work:
    """The step with one choice of what to recompute. Its series have an entry for each node."""

    def __init__(
        self, load: Workload, nodes: Sequence[Node], solution: Solution | None = None
    ) -> None:
        problem = self._problem = load.problem
        self.solution, self._count = solution, len(nodes)
        # By extent, and by whether they grow with the tokens.
        self.flops: dict[tuple[int, bool], float] = collections.defaultdict(float)
        self.moved: dict[tuple[int, bool], float] = collections.defaultdict(float)
        # The bytes of products that tensor parallelism must add up, and how many there are.
        self.summed: collections.Counter[int] = collections.Counter()
        self.sums = 0
        # The bytes of the queries of each pass through attention, and of what it can't see into.
        self.queries: collections.Counter[int] = collections.Counter()
        self.keys = 0
        # The bytes of the tokens that go to their experts in one pass, and those passes.
        self.dispatched, self.dispatches = 0.0, 0
        self.forward_flops = self.expert_flops = 0.0
        # By extent, the values of the largest product of all the tokens, and how it widens them.
        self.widest: dict[int, tuple[int, float]] = {}
        self._lengths = {load.length, load.length * (problem.rows or 1)} - {1}
        self._width = min(load.segments.widths[load.segments.widths > 0], default=0)
        # How often micro-batches must go through the batch.
        self.passes = 1
        self.segments = np.zeros(len(nodes), int)
        # The activations that are alive, and for each segment those that its forward pass leaves.
        self.alive: dict[int, np.ndarray] = collections.defaultdict(
            lambda: np.zeros(len(nodes) + 1)
        )
        self.kept: dict[int, np.ndarray] = collections.defaultdict(lambda: 0 * load.segments.costs)
        # For each weight, the nodes that multiply by it, and the one that ends its gradient.
        self.products: list[tuple[int, int]] = []
        self.finished = np.full(len(problem.weights), len(nodes))
        # The barrier by which that gradient is summed over the devices.
        self.deadlines = self.finished.copy()
        self.cast = np.zeros(len(problem.weights))

        self._numbers = {weight.key: number for number, weight in enumerate(problem.weights)}
        self._splits: dict[Value, _Split] = {}
        self._of_experts: dict[Value, _Split] = {}
        self._tokens: set[Value] = set()
        self._weighted: set[Value] = set()
        self._meetings: dict[Value, int] = {}
        self._ends: set[Node] = set()
        self._turn = next((n.time for n in nodes if n.note and n.note.backward), 2 * len(nodes))
        places, segment = {name: n for n, name in enumerate(load.segments.marks)}, 0
        for node in nodes:
            segment = places.get(node.note.name, segment) if node.note else segment
            self.segments[node.time // 2] = segment
            self._add(node, segment, load.dimensions)
            segment += bool(node.note and not node.note.backward)
        self.alive = {extent: np.cumsum(changes[:-1]) for extent, changes in self.alive.items()}
        self.sums = len(self._ends)
        del self._splits, self._of_experts, self._tokens, self._weighted, self._meetings, self._ends

    def _add(self, node: Node, segment: int, dimensions: Mapping[str, int | None]) -> None:
        if node.weight:
            self._add_weight(node, dimensions[node.weight.key])
            return
        label, extent = _follow(node, self._splits)
        _follow(node, self._of_experts)
        of_tokens = self._follow_tokens(node)
        flops = node.flops / self._parts(node)
        self.flops[extent, of_tokens] += flops
        self.forward_flops += flops * (node.time < self._turn)
        for value, labels, size in dataflow.touched(node):
            self.moved[self._about(value)] += size / self._parts(node, labels)
        for value in node.outputs:
            if value.stored and value in self._tokens and node.kind is not Kind.INPUT:
                self._hold(value, self._about(value)[0], segment)
        if node.kind in (Kind.PRODUCT, Kind.LOOKUP) and node.outputs:
            self._add_product(node, label, extent)

    def _parts(self, node: Node, labels: Labels | None = None) -> int:
        """Into how many parts the solution splits an op, or the value of it that has `labels`."""
        if self.solution is None or (split := self.solution.splits[node]).label is None:
            return 1
        is_split = labels is None or split.label in labels or split.scatter is not None
        return self.solution.grid.parts(self.solution.grid.model) if is_split else 1

    def _about(self, value: Value) -> tuple[int, bool]:
        split = self._splits.get(value)
        of_tokens = value in self._tokens
        if not split and of_tokens and value.tensor.bytes >= HEAD_RATIO * self._width > 0:
            return WIDE, True
        return split.extent if split else NONE, of_tokens

    def _add_weight(self, node: Node, dimension: int | None) -> None:
        weight = node.weight
        assert weight is not None
        if node.kind is Kind.UPDATE:
            self.finished[self._numbers[weight.key]] = node.time // 2
            self.deadlines[self._numbers[weight.key]] = node.deadline // 2
            return
        value = node.outputs[0]
        self._weighted.add(value)
        if dimension is not None:
            extent = VOCABULARY if dimension == weight.vocabulary else value.tensor.shape[dimension]
            self._splits[value] = _Split(dimension, extent)
        if weight.is_stack:
            self._of_experts[value] = _Split(0, value.tensor.shape[0])

    def _follow_tokens(self, node: Node) -> bool:
        """Returns whether its work grows with the tokens. One row has no label to follow."""
        given = [use.value for use in node.uses]
        reads = node.kind is Kind.INPUT or not self._tokens.isdisjoint(given)
        is_weighted = not self._weighted.isdisjoint(given)
        meetings = max((self._meetings.get(value, 0) for value in given), default=0)
        for value in node.outputs:
            is_one_row = self._problem.rows == 1 and reads and value.tensor.size > 1
            has_tokens = value.row is not None or (is_one_row and not self._is_gradient(value))
            self._meetings[value] = meetings + (reads and is_weighted and not has_tokens)
            if has_tokens:
                self._tokens.add(value)
                self.passes = max(self.passes, 1 + meetings)
            if is_weighted:
                self._weighted.add(value)
        return reads or node.row is not None

    def _is_gradient(self, value: Value) -> bool:
        """Whether a value only serves a weight's update, and is no larger than that weight."""
        weight, size = value.node.feeds, value.tensor.size
        return weight is not None and size <= self._problem.graph.tensors[weight.tensor].size

    def _hold(self, value: Value, extent: int, segment: int) -> None:
        start, end = value.node.time, value.until
        if value in self._of_experts:  # their loop keeps nothing, and works in rounds
            return
        size = value.tensor.bytes / self._parts(value.node, value.node.writes[value.index])
        self.alive[extent][start // 2] += size
        self.alive[extent][min(max(end, start) // 2 + 1, self._count)] -= size
        if start < self._turn <= end:
            self.kept[extent][segment] += size

    def _add_product(self, node: Node, label: Hashable | None, extent: int) -> None:
        result, is_forward = node.outputs[0], node.time < self._turn
        is_summed = label is not None and label not in node.writes[0] and result in self._tokens
        if is_summed and (end := _summed_at(node)) not in self._ends:
            self._ends.add(end)
            self.summed[extent] += result.tensor.bytes
        if node.kind is Kind.LOOKUP:
            return
        narrow = [value.tensor.size for value in _values(node) if value in self._tokens]
        if len(narrow) == 1 and self._lengths & set(result.tensor.shape):
            # LoRA's second product widens its tokens too, but only to the model's own width.
            least = max(narrow[0], self._width / result.tensor.itemsize)
            own = result.tensor.size, result.tensor.size / least
            if (key := self._about(result)[0]) != NONE:
                self.widest[key] = max(self.widest.get(key, own), own)
        weights = [use for use in node.uses if use.value.node.weight]
        for use in weights:
            weight = use.value.node.weight
            assert weight is not None
            number = self._numbers[weight.key]
            self.products.append((node.time // 2, number))
            self.cast[number] = use.value.tensor.size * use.itemsize
            if weight.is_stack and is_forward:
                self._add_experts(node, use)
        if len(node.uses) == 1 and len(result.tensor.shape) == 4:  # attention's placeholder
            self.queries[extent] += result.tensor.bytes
        elif len(node.uses) == 2 and all(x in self._tokens for x in (result, *_values(node))):
            self.keys += min(value.tensor.bytes for value in _values(node))

    def _add_experts(self, node: Node, stack: Use) -> None:
        self.expert_flops += node.flops
        if not any(value in self._of_experts for value in _values(node) if value in self._tokens):
            # A product takes two operations for each weight and each token that is sent to it.
            tokens = node.flops / 2 / stack.value.tensor.size * stack.value.tensor.shape[0]
            self.dispatched += tokens * stack.value.tensor.shape[1] * stack.itemsize
            self.dispatches += 1


class Workload:
    """What holds for any layouts. `sums_last` is as for `dataflow.follow`."""

    def __init__(self, problem: Problem, sums_last: bool) -> None:
        self.problem, self.ops, self._sums_last = problem, dataflow.live_ops(problem), sums_last
        # The step without any recomputation.
        self.nodes = dataflow.follow(problem, self.ops, (), sums_last)
        self.segments = Segments(problem, recomputes=False)
        self.dimensions = tensor.splits(problem, {}, 2)
        self.work = functools.cache(self._work)
        tensors, spans = problem.graph.tensors, self.segments.spans
        shapes = (tensors[number].shape for number in problem.graph.batch)
        # That of the sequences, or 1.
        self.length = max((shape[1] for shape in shapes if len(shape) in (2, 3)), default=1)
        outputs = (tensors[op.outputs[0]].shape for op, _ in self.ops if op.note)
        if problem.graph.has_loops or not any(x[1:2] == (self.length,) and x[2:] for x in outputs):
            self.length = 1
        # The bytes that pass from one block to the next.
        self.width = self.segments.widths[self.segments.ends(2)].sum()
        self.batch_bytes = sum(tensors[number].bytes for number in problem.graph.batch)

        def entry(weight: Weight, cast: float) -> tuple[float, ...]:
            own, dimension = tensors[weight.tensor], self.dimensions[weight.key]
            extent = NONE if dimension is None else own.shape[dimension]
            is_vocabulary = dimension is not None and dimension == weight.vocabulary
            about = bool(weight.gradients), len(own.shape) > 1, weight.is_stack and own.shape[0]
            where = spans.get(weight.tensor, (0, 0))
            sizes = own.size, own.bytes, weight.slot_bytes, cast
            return *sizes, *about, extent * (not is_vocabulary), *where

        entries = map(entry, problem.weights, self.work(False).cast)
        table = np.reshape(list(entries), (-1, len(Weights._fields))).astype(np.int64)
        self.weights = Weights(*table.T)
        self.rows, self.trains = problem.rows or 1, bool(self.weights.is_trained.any())
        self.virtual_stages = functools.cache(self._cut)

    def parts(self, sizes: Sizes) -> int:
        """Return the number of micro-batches, of which each has at least one of a device's rows."""
        return min(sizes.micro_batches, round(self.rows / self.problem.row_parts(sizes.rows)))

    def share_of_tokens(self, sizes: Sizes) -> float:
        return 1 / self.problem.row_parts(sizes.rows) / sizes.context

    def _cut(self, shape: tuple[int, int]) -> VirtualStages:
        (stages, virtual), costs = shape, self.segments.costs
        ends = [*(self.segments.ends(stages * virtual) if stages > 1 else ()), len(costs) - 1]
        own = np.add.reduceat(costs, [0, *(end + 1 for end in ends[:-1])])
        busiest = np.bincount(np.arange(len(own)) % stages, own).max() / max(own.sum(), 1)
        return VirtualStages(np.array(ends), busiest if stages > 1 else 1)

    @functools.cached_property
    def marks(self) -> tuple[str, ...]:
        """The layers' calls between which the whole model can be recomputed."""
        return recomputing.all_marks(self.nodes)

    def _work(self, recomputes: bool | str) -> Work:
        if not recomputes or not self.marks:
            return Work(self, self.nodes)
        about = self.marks, self._sums_last, recomputes == SELECTIVE
        return Work(self, dataflow.follow(self.problem, self.ops, *about))


def parts_of(extent: int | np.ndarray, tensor: int) -> Any:
    """Return into how many parts `tensor` devices split what has this extent."""
    return 1 + (extent % tensor == 0) * (tensor - 1)


def _values(node: Node) -> list[Value]:
    return [use.value for use in node.uses]


def _follow(node: Node, splits: dict[Value, _Split]) -> tuple[Hashable | None, int]:
    """Split an op as its first split input is, and return that label and its extent."""
    for use in node.uses:
        if (split := splits.get(use.value)) and (label := use.labels[split.dimension]) is not None:
            for value, labels in zip(node.outputs, node.writes, strict=True):
                if label in labels:
                    splits[value] = _Split(labels.index(label), split.extent)
            return label, split.extent
    return None, NONE


def _summed_at(node: Node) -> Node:
    """Find where a partial sum is reduced.

    XLA first adds up what is added anyway, such as three projections' gradients.
    """
    for _ in range(6):
        uses = node.outputs[0].uses
        if len(uses) != 1 or uses[0].node.kind not in (Kind.MAP, Kind.CAST):
            break
        node = uses[0].node
    return node
