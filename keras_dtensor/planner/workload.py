"""Sums a traced step up, so that any sizes of `HybridParallel` can be costed at once.

Each figure is for the whole batch, and is kept by its extent: the size of the dimension that tensor
parallelism would split. That is 1 where there is none, and 0 for a vocabulary, which is padded.
It is -1 for values that are not split, and as wide as logits.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ..backends.cuts import HEAD_RATIO
from ..backends.passes.graph import Kind
from ..sharding.options import SELECTIVE
from . import dataflow, recomputing, tensor
from .dataflow import FUSED, Node, Use, Value
from .problem import Problem, Weight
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


class _Split(NamedTuple):
    dimension: int
    extent: int


class Work:
    """The step with one choice of what to recompute. Its series have an entry for each node."""

    def __init__(self, load: Workload, marks: tuple[str, ...], is_selective: bool) -> None:
        problem = self._problem = load.problem
        nodes = load.nodes
        if marks:
            nodes = dataflow.follow(problem, load.ops, marks, False, is_selective)
        self.marks, self._count = marks, len(nodes)
        # By extent, and by whether they grow with the tokens.
        self.flops: collections.Counter[tuple[int, bool]] = collections.Counter()
        self.moved: collections.Counter[tuple[int, bool]] = collections.Counter()
        # The bytes of products that tensor parallelism must add up, and how many there are.
        self.summed: collections.Counter[int] = collections.Counter()
        self.sums = 0
        # The bytes of the queries of each pass through attention, and of what it can't see into.
        self.queries: collections.Counter[int] = collections.Counter()
        self.keys = 0
        # The bytes of the tokens that go to their experts in one pass, and those passes.
        self.dispatched, self.dispatches = 0.0, 0
        self.forward_flops = self.expert_flops = 0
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
        self.flops[extent, of_tokens] += node.flops
        self.forward_flops += node.flops * (node.time < self._turn)
        for use in node.uses if node.kind not in FUSED else ():
            self.moved[self._about(use.value)] += use.value.tensor.size * use.itemsize
        for value in node.outputs:
            size, own = value.tensor.bytes, self._about(value)
            if node.kind is not Kind.MARK:
                self.moved[own] += size * (2 * value.stored + 4 * (node.kind is Kind.COSTLY))
            if value.stored and own[1] and node.kind is not Kind.INPUT:
                self._hold(value, own[0], segment)
        if node.kind in (Kind.PRODUCT, Kind.LOOKUP) and node.outputs:
            self._add_product(node, label, extent)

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
            is_one_row = self._problem.rows == 1 and reads
            is_one_row = is_one_row and (value.tensor.shape[:1] == (1,) or self._keeps_tokens(node))
            has_tokens = is_one_row or value.row is not None
            self._meetings[value] = meetings + (reads and is_weighted and not has_tokens)
            if has_tokens:
                self._tokens.add(value)
                self.passes = max(self.passes, 1 + meetings)
            if is_weighted:
                self._weighted.add(value)
        return reads or node.row is not None

    def _keeps_tokens(self, node: Node) -> bool:
        """Whether an op keeps the tokens apart, even where TensorFlow has flattened them."""
        if node.kind is Kind.PRODUCT:
            return not self._tokens.issuperset(_values(node))
        return node.kind in (Kind.VIEW, *FUSED)

    def _hold(self, value: Value, extent: int, segment: int) -> None:
        start, end = value.node.time, value.until
        if value in self._of_experts:  # their loop keeps nothing, and works in rounds
            return
        self.alive[extent][start // 2] += value.tensor.bytes
        self.alive[extent][min(max(end, start) // 2 + 1, self._count)] -= value.tensor.bytes
        if start < self._turn <= end:
            self.kept[extent][segment] += value.tensor.bytes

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
    def __init__(self, problem: Problem) -> None:
        self.problem, self.ops = problem, dataflow.live_ops(problem)
        # The step without any recomputation.
        self.nodes = dataflow.follow(problem, self.ops, (), False)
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

    @functools.cached_property
    def marks(self) -> tuple[str, ...]:
        """The layers' calls between which the whole model can be recomputed."""
        return next(reversed(recomputing.choices(self.nodes)), ())

    @functools.cached_property
    def blocks(self) -> int:
        """About how many blocks repeat: the fewest kernels of any repeated shape."""
        shapes = (
            self.problem.graph.tensors[weight.tensor].shape for weight in self.problem.weights
        )
        counts = collections.Counter(shape for shape in shapes if len(shape) > 1)
        return min((count for count in counts.values() if count > 2), default=1)

    def _work(self, recomputes: bool | str) -> Work:
        return Work(self, self.marks if recomputes else (), recomputes == SELECTIVE)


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
