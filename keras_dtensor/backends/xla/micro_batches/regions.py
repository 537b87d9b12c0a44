"""Finds the parts of a step that make a wide array for every token, and are soon done with it.

A region starts at a product that widens its tokens, such as a head or an MLP's first layer. It has
every op that makes or reads those wide values, in the backward pass too, and what lies between.
"""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from .placements import Rows, Split
from .propagation import Propagator
from .reading import Block, Op, Value

# How far back the ops are followed that make a gather's or a scatter's indices.
_INDEX_DEPTH = 8


class Region(NamedTuple):
    """The ops that touch wide values, and the narrow values that they read token by token."""

    ops: set[Op]
    wide: set[Value]
    starts: dict[Value, Rows]


def flood(
    first: Value, rows: Rows, narrow: int, users: Callable[[Value], Iterable[Op]], chunks: int
) -> Region | None:
    """Return the region around `first`, whose values have more than `narrow` elements.

    The result is None if an op in it needs several tokens at once.
    """
    region, propagator = Region(set(), {first}, {}), Propagator(chunks)
    waiting = [(first, rows)]

    def add(op: Op, split: Split) -> None:
        region.ops.add(op)
        pairs = zip((*op.inputs, *op.outputs), (*split.inputs, *split.outputs), strict=True)
        for value, placement in pairs:
            if not isinstance(placement, Rows) or value in region.wide:
                continue
            if value.size > narrow and value.maker is not None:
                region.wide.add(value)
                waiting.append((value, placement))
            elif value in op.inputs:
                region.starts.setdefault(value, placement)

    while waiting:
        value, placement = waiting.pop()
        assert value.maker is not None
        for op in (value.maker, *users(value)):
            if op in region.ops:
                continue
            if op is value.maker:
                split = propagator.backward(value, placement, [None] * len(op.inputs))
            else:
                split = propagator.forward(
                    op, [placement if x is value else None for x in op.inputs]
                )
            if split is None:
                return None
            add(op, split)
    return region


def separated(ops: Sequence[Op], members: Collection[Op]) -> tuple[list[Op], list[Op], list[Op]]:
    """Sort `ops` into those before the members, the members with all between them, and the rest.

    The parts of a barrier count as one op, since all of them wait for each other.
    """
    inside = [number for number, op in enumerate(ops) if op in members]
    start, end = inside[0], inside[-1] + 1
    while start and ops[start].group is not None and ops[start - 1].group is ops[start].group:
        start -= 1
    while end < len(ops) and ops[end].group is not None and ops[end].group is ops[end - 1].group:
        end += 1
    window = ops[start:end]
    later = _reached(window, members, lambda op: op.inputs, lambda op: op.outputs)
    earlier = _reached(window[::-1], members, lambda op: op.outputs, lambda op: op.inputs)
    before = [*ops[:start], *(op for op in window if op not in later)]
    after = [*(op for op in window if op in later and op not in earlier), *ops[end:]]
    return before, [op for op in window if op in later and op in earlier], after


def _reached(
    ops: Sequence[Op],
    members: Collection[Op],
    sources: Callable[[Op], Iterable[Value]],
    targets: Callable[[Op], Iterable[Value]],
) -> set[Op]:
    """Return the members, and the ops that some path from a member leads to."""
    units: dict[object, list[Op]] = {}
    for op in ops:
        units.setdefault(op.group or op, []).append(op)
    found: set[Op] = set()
    values: set[Value] = set()
    for unit in units.values():
        if any(op in members or not values.isdisjoint(sources(op)) for op in unit):
            found.update(unit)
            values.update(value for op in unit for value in targets(op))
    return found


def as_block(ops: Sequence[Op], results: Sequence[Value]) -> tuple[Block, dict[Value, Value]]:
    """Copy `ops` into a block of their own. Also return the copy of each value, arguments first.

    The ops that make indices come along, since the rules look for an `arange` among them.
    """
    own, indexing = set(ops), [op for op in ops if op.name in ("gather", "scatter")]
    extra: dict[Op, None] = {}

    def follow(value: Value, depth: int) -> None:
        op = value.maker
        if depth and op and op not in own and op not in extra and not op.blocks and not op.group:
            if any(x.maker in own for x in op.inputs) or op.has_effect:
                return
            for source in op.inputs:
                follow(source, depth - 1)
            extra[op] = None

    for op in indexing:
        follow(op.inputs[1], _INDEX_DEPTH)
    # An op that one path reached too deep to follow may be reached again, after its users.
    sources = {op: [x.maker for x in op.inputs if x.maker and x.maker in extra] for op in extra}
    every = [*graphlib.TopologicalSorter(sources).static_order(), *ops]
    made = {value for op in every for value in op.outputs}
    copies = {x: Value(x.type, x.shape) for op in every for x in op.inputs if x not in made}
    block = Block(list(copies.values()), [], [])
    for op in every:
        copy = dataclasses.replace(op, inputs=[copies[x] for x in op.inputs])
        copy.outputs = [Value(x.type, x.shape, copy) for x in op.outputs]
        copies.update(zip(op.outputs, copy.outputs, strict=True))
        block.ops.append(copy)
    block.results = [copies[value] for value in results]
    return block, copies
