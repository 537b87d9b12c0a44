"""Folds a step's repeated blocks into one, so that each is decided once.

Blocks are found in the order of the weights' shapes, so a model needs no class for them.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..backends.passes.graph import Kind
from .dataflow import FUSED, Node, Use, Value
from .problem import Problem

# A model with fewer weights is solved as it is.
MIN_WEIGHTS = 33
MIN_REPEATS, MAX_PERIOD = 3, 256
UNSUMMED, SUMMING, SUMMED = "unsummed", "summing", "summed"


@dataclass(eq=False)
class Spans:
    """The times at which each repeat of a value takes memory, both ends included."""

    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def add(self, start: int, end: int) -> None:
        self.starts.append(start)
        self.ends.append(max(start, end))


def during(
    starts: np.ndarray, ends: np.ndarray | int, sizes: np.ndarray | float, count: int
) -> np.ndarray:
    """Sum, for each of `count` moments, the `sizes` that are held then. Both ends are included."""
    starts, ends, sizes = np.broadcast_arrays(starts, ends, sizes)
    taken, freed = (np.bincount(at, sizes, count + 2)[:count] for at in (starts, ends + 1))
    return np.cumsum(taken - freed)


@dataclass(eq=False)
class Unit:
    """Nodes that are decided alike. A unit with a `twin` is split as that one is.

    `held` says when each output takes memory, and when a gradient does: before, during and
    after its sum over the devices.
    """

    nodes: list[Node]
    twin: Unit | None = None
    held: dict[int | str, Spans] = field(default_factory=lambda: collections.defaultdict(Spans))

    @property
    def node(self) -> Node:
        return self.nodes[0]


@dataclass(eq=False)
class Edge:
    """Values that go from one unit to the same users. `used` is when a gathered copy would live."""

    value: Value
    uses: list[Use]
    used: Spans = field(default_factory=Spans)


@dataclass
class Folded:
    units: list[Unit]
    edges: list[Edge]
    unit_of: dict[Node, Unit]
    duration: int


def fold(problem: Problem, nodes: Sequence[Node]) -> Folded:
    unit_of = _units(problem, nodes)
    edges: dict[Hashable, Edge] = {}
    duration = 2 * len(nodes)
    for node, unit in unit_of.items():
        if node.kind is Kind.UPDATE:
            unit.held[UNSUMMED].add(node.time + 1, node.deadline)
            unit.held[SUMMED].add(node.deadline + 1, duration)
        if node.feeds:
            unit.held[SUMMING].add(node.deadline, node.deadline)
        for value in node.outputs:
            if value.stored and node.kind not in (Kind.WEIGHT, Kind.INPUT):
                # An elementwise op may write over its input.
                unit.held[value.index].add(node.time + (node.kind in FUSED), value.until)
            versions = collections.defaultdict(list)
            for use in value.uses:
                versions[use.version].append(use)
            for uses in versions.values():
                key = unit, value.index, *((unit_of[use.node], use.position) for use in uses)
                edge = edges.setdefault(key, Edge(value, uses))
                edge.used.add(uses[0].node.time, uses[-1].node.time)
    units = list(dict.fromkeys(unit_of.values()))
    return Folded(units, list(edges.values()), unit_of, duration)


def _units(problem: Problem, nodes: Sequence[Node]) -> dict[Node, Unit]:
    """Group like nodes: those that come equally long after the same use of like weights."""
    places = _places(nodes)
    units: dict[Hashable, Unit] = {}
    unit_of: dict[Node, Unit] = {}
    firsts: dict[Hashable, Unit] = {}
    anchor: Hashable = None
    touches: collections.Counter[Node] = collections.Counter()
    since: collections.Counter[Hashable] = collections.Counter()
    for node in nodes:
        for use in node.uses:
            if (maker := use.value.node).kind is Kind.WEIGHT:
                touches[maker] += 1
                anchor = places[maker], touches[maker]
                since.clear()
        form = _form(node, problem)
        name = node.weight.key if node.weight else node.note and (node.note.name,)
        twin = firsts.get(name) if name else None
        if node.kind is Kind.WEIGHT:
            key: Hashable = places[node]
        elif twin:
            key = twin, form
        else:
            since[form] += 1
            key = anchor, form, since[form]
        unit = unit_of[node] = units.setdefault(key, Unit([], twin))
        unit.nodes.append(node)
        if name:
            firsts.setdefault(name, unit)
    return unit_of


def _form(node: Node, problem: Problem) -> Hashable:
    reads = tuple((use.value.tensor, use.labels, use.value.row) for use in node.uses)
    writes = tuple((value.tensor, value.stored) for value in node.outputs)
    fixed = node.note and (problem.outputs.get(node.note.name), node.note.backward)
    return node.kind, node.row, node.flops, reads, writes, tuple(node.writes), fixed


def _places(nodes: Sequence[Node]) -> dict[Node, int]:
    """A number for each weight, which is the same for those in the same place of a block."""
    weights = [node for node in nodes if node.kind is Kind.WEIGHT]
    weights.sort(key=lambda node: next((use.node.time for use in node.outputs[0].uses), -1))
    forms: dict[Hashable, int] = {}
    kinds = np.array([forms.setdefault(_weight_form(node), len(forms)) for node in weights], int)
    matrices = np.array([len(node.outputs[0].tensor.shape) > 1 for node in weights])
    places = np.arange(len(weights))
    while len(weights) >= MIN_WEIGHTS and (found := _longest_repeat(kinds, matrices)):
        start, stop, period = found
        places[start:stop] = start + np.arange(stop - start) % period
        kinds[start:stop] = -1 - np.arange(start, stop)
    return dict(zip(weights, places.tolist(), strict=True))


def _weight_form(node: Node) -> Hashable:
    weight, value = node.weight, node.outputs[0]
    assert weight is not None
    given = weight.slot_bytes, weight.vocabulary, weight.fixed
    return value.tensor, bool(value.uses), len(weight.gradients), given


def _longest_repeat(kinds: np.ndarray, matrices: np.ndarray) -> tuple[int, int, int] | None:
    best, found = 0, None
    for period in range(1, min(len(kinds) // MIN_REPEATS, MAX_PERIOD) + 1):
        same = np.pad(kinds[period:] == kinds[:-period], 1)
        for start, stop in np.flatnonzero(np.diff(same)).reshape(-1, 2).tolist():
            # Matrices are best split in pairs, by columns and then by rows.
            paired = matrices[start : start + period].sum() != 1
            if paired and stop - start > best and stop - start >= (MIN_REPEATS - 1) * period:
                best, found = stop - start, (start, stop + period, period)
    return found
