"""Gathers a step's located ops into groups, each of which becomes one program on one mesh."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....sharding import Mesh
from ...passes import tags
from ..micro_batches.forms import HINT, Form, Split
from ..micro_batches.reading import Op, Value
from ..micro_batches.schedule import Schedule
from .locating import Locations


class Item(NamedTuple):
    """A value in a form. Each micro-batch has its own, if it is of the pass `section`."""

    value: Value
    form: Form = None
    section: int | None = None
    # Tells the copies apart that are made for a loop, or as results.
    copy: object = None


@dataclass(eq=False)
class Node:
    """An op, or else the giving out of a value: a copy of it, or its total over the parts."""

    op: Op | None
    split: Split
    inputs: list[Item]
    outputs: list[Item]
    # None if it floats. A loop that the host drives has itself.
    mesh: Mesh | Op | None
    section: int
    number: int = 0
    # The part of the batch, in a step that itself works in parts.
    part: int = 0
    # The nearest nodes before it that don't float.
    needs: frozenset[Node] = frozenset()
    level: int = 0


@dataclass(eq=False)
class Group:
    """Odd sections are passes through the micro-batches. `totals` are added to by each."""

    section: int
    part: int
    level: int
    mesh: Mesh | Op
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Item] = field(default_factory=list)
    outputs: list[Item] = field(default_factory=list)
    totals: list[Item] = field(default_factory=list)

    @property
    def is_in_pass(self) -> bool:
        return self.section % 2 == 1


class Grouping:
    """`groups` are in an order that can run. `results` are made on `meshes`, or where they lie."""

    def __init__(
        self, schedule: Schedule, locations: Locations, meshes: Sequence[Mesh | None]
    ) -> None:
        self._schedule, self._locations = schedule, locations
        self._nodes: list[Node] = []
        self._makers: dict[Item, Node] = {}
        for number, stage in enumerate(schedule.stages):
            for op in stage:
                self._add_op(op, Split.whole(op), 2 * number)
            if number < len(schedule.passes):
                self._add_pass(number)
        last, pairs = 2 * len(schedule.passes), zip(schedule.block.results, meshes, strict=True)
        self.results = [self._copy(x, mesh, last) for x, mesh in pairs]
        self.groups = self._grouped()
        self._connect()

    def _add_pass(self, number: int) -> None:
        one, section = self._schedule.passes[number], 2 * number + 1
        for op, split in one.needs.in_order(self._schedule.block):
            self._add_op(op, split, section)
        for value, form in zip(one.results, self._schedule.flow.of(one.results), strict=True):
            given, mesh = [self._item(value, form, section)], self._locations.mesh_near(value)
            self._add(Node(None, Split((form,), (None,)), given, [Item(value)], mesh, section))

    def _add_op(self, op: Op, split: Split, section: int) -> None:
        mesh: Mesh | Op | None = self._locations.meshes.get(op)
        needs = zip(op.inputs, split.inputs, strict=True)
        inputs = [self._item(x, form, section) for x, form in needs if not x.is_idle]
        if op in self._locations.loops:
            origins, mesh = self._locations.origins, op
            inputs = [
                Item(x) if x.maker is None and x in origins else self._copy(x, None, section)
                for x in op.inputs
            ]
        own = section if section % 2 else None
        outputs = [Item(x, form, own) for x, form in zip(op.outputs, split.outputs, strict=True)]
        self._add(Node(op, split, inputs, outputs, mesh, section))

    def _item(self, value: Value, form: Form, section: int) -> Item:
        """What the writer will take this form from."""
        own = (Item(value, x, section) for x in (form, HINT, None))
        return next(filter(self._makers.__contains__, own), Item(value))

    def _copy(self, value: Value, mesh: Mesh | None, section: int) -> Item:
        copy, mesh = Item(value, copy=object()), mesh or self._locations.mesh_near(value)
        self._add(Node(None, Split((None,), (None,)), [Item(value)], [copy], mesh, section))
        return copy

    def _add(self, node: Node) -> None:
        makers = [self._makers[x] for x in node.inputs if x in self._makers]
        node.needs = node.needs.union(*([x] if x.mesh else x.needs for x in makers))
        node.number, node.part = len(self._nodes), max((x.part for x in makers), default=0)
        if node.op and node.op.name == "slice" and not node.needs:
            node.part = tags.read_part(str(node.op.location)) or node.part
        self._nodes.append(node)
        for item in node.outputs:
            self._makers.setdefault(item, node)

    def _grouped(self) -> list[Group]:
        runs = collections.defaultdict(list)
        for node in self._nodes:
            if node.mesh:
                runs[node.section, node.part].append(node)
        groups: dict[tuple[int, int, int, Mesh | Op], Group] = {}
        for run in sorted(runs):
            _find_levels(runs[run])
            for node in sorted(runs[run], key=lambda node: node.level):
                assert node.mesh is not None
                key = *run, node.level, node.mesh
                groups.setdefault(key, Group(*key)).nodes.append(node)
        return list(groups.values())

    def _connect(self) -> None:
        """Give each group the floating ops that it needs, and find what passes between them."""
        for group in self.groups:
            own, inputs = set(group.nodes), set()
            waiting = [item for node in group.nodes for item in node.inputs]
            while waiting:
                maker = self._makers.get(item := waiting.pop())
                if maker in own or item in inputs:
                    continue
                if maker is None or maker.mesh:
                    inputs.add(item)
                    group.inputs.append(item)
                else:
                    own.add(maker)
                    waiting += maker.inputs
            group.nodes = sorted(own, key=lambda node: node.number)
        wanted = {*self.results, *(item for group in self.groups for item in group.inputs)}
        for group in self.groups:
            for node in (node for node in group.nodes if node.mesh):
                made = (x for x in node.outputs if x in wanted and self._makers[x] is node)
                (group.totals if group.is_in_pass and not node.op else group.outputs).extend(made)
            if isinstance(group.mesh, Op):
                (loop,) = group.nodes
                group.inputs, group.outputs = loop.inputs, loop.outputs


def _find_levels(nodes: Sequence[Node]) -> None:
    """A node's level is above those of the nodes that it needs from other meshes.

    Each runs as late as its users allow, so that what only the backward pass reads is computed
    there, and no more levels are made than the longest way through the meshes has.
    """
    earliest: dict[Node, int] = {}
    users = collections.defaultdict(list)
    for node in nodes:
        needs = [other for other in node.needs if other in earliest]
        earliest[node] = max((earliest[x] + (x.mesh != node.mesh) for x in needs), default=0)
        for other in needs:
            users[other].append(node)
    levels: dict[object, set[int]] = collections.defaultdict(set)
    backwards = sorted(reversed(nodes), key=lambda node: -earliest[node])
    # Once the levels are known, a result is made at the first, which frees what it comes of.
    for choose_for_result, node in itertools.product((max, min), backwards):
        bounds: Iterable[float] = (x.level - (x.mesh != node.mesh) for x in users[node])
        latest = min(bounds, default=math.inf)
        fits = [level for level in levels[node.mesh] if earliest[node] <= level <= latest]
        node.level = (max if users[node] else choose_for_result)(fits, default=earliest[node])
        levels[node.mesh].add(node.level)
