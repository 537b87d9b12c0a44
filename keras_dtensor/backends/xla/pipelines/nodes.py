"""The dependency graph of a step's ops, and the groups of them that become programs."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....sharding import Mesh
from ..micro_batches.placements import Placement, Split
from ..micro_batches.reading import Op, Value

# The block of an op that joins scalars from several blocks, or that belongs to none.
NO_BLOCK = -1


class Item(NamedTuple):
    """A value in one placement. In the pass `section`, each micro-batch has its own array of it."""

    value: Value
    placement: Placement = None
    section: int | None = None
    # Tells the copies apart that are made for a loop, or as results.
    copy: object = None


@dataclass(eq=False)
class Node:
    """A node of the dependency graph: an op with one of its splits.

    A node without an op outputs a copy of its input, or in a pass the sum over the micro-batches.
    """

    op: Op | None
    split: Split
    inputs: list[Item]
    outputs: list[Item]
    # None if the node floats. A loop that the host drives has its own op here.
    mesh: Mesh | Op | None
    section: int
    number: int = 0
    # With `exact_micro_batches=False`, the trace has a copy of the step for each micro-batch.
    micro_batch: int = 0
    # The nearest nodes that this one depends on and that don't float.
    dependencies: frozenset[Node] = frozenset()
    block: int = NO_BLOCK


@dataclass(eq=False)
class Group:
    """The nodes of one program. `totals` are accumulators, to which each micro-batch adds.

    A step that is cut by blocks has several groups for each `turn`, which run in order of `part`.
    """

    section: int
    micro_batch: int
    level: int
    mesh: Mesh | Op
    part: int = 0
    block: int = NO_BLOCK
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Item] = field(default_factory=list)
    outputs: list[Item] = field(default_factory=list)
    totals: list[Item] = field(default_factory=list)
    # The gathered weights that the group before has made for this one, and the copies that it gave.
    prefetched: dict[Item, Item] = field(default_factory=dict)
    # The parts of barriers that order nothing in this program, and pass their operands on.
    idle: set[Op] = field(default_factory=set)

    @property
    def turn(self) -> Hashable:
        return self.section, self.micro_batch, self.level, self.mesh

    @property
    def is_in_pass(self) -> bool:
        return self.section % 2 == 1


def levels_of(
    nodes: Sequence[Node], place: Callable[[Node], Hashable], sends_scalars_early: bool = False
) -> dict[Node, int]:
    """Give each node a level above the levels of its dependencies in other places.

    A node runs as late as its users allow, so a value that only the backward pass reads is computed
    there. There are no more levels than the longest path through the places needs. With
    `sends_scalars_early`, a scalar for another place, such as a block's own loss, does not wait.
    """
    numbers: dict[Hashable, int] = {}
    places = {node: numbers.setdefault(place(node), len(numbers)) for node in nodes}
    earliest: dict[Node, int] = {}
    users = collections.defaultdict(list)
    for node, own in places.items():
        dependencies = [other for other in node.dependencies if other in earliest]
        earliest[node] = max((earliest[x] + (places[x] != own) for x in dependencies), default=0)
        for other in dependencies:
            users[other].append(node)
    found: dict[Node, int] = {}
    levels: dict[int, set[int]] = collections.defaultdict(set)
    backwards = sorted(reversed(nodes), key=lambda node: -earliest[node])
    # In the second round, a node without users takes its lowest level, which frees its inputs.
    for choose_for_result, node in itertools.product((max, min), backwards):
        own, first = places[node], earliest[node]
        bounds: Iterable[float] = (found[x] - (places[x] != own) for x in users[node])
        latest = min(bounds, default=math.inf)
        fits = [level for level in levels[own] if first <= level <= latest]
        waits = bool(users[node])
        if sends_scalars_early and all(x.value.size == 1 for x in node.outputs):
            waits = any(places[x] == own for x in users[node])
        found[node] = (max if waits else choose_for_result)(fits, default=first)
        levels[own].add(found[node])
    return found
