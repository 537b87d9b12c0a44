"""Cuts a flat step into stages, each on one mesh.

Every cut computes the same numbers. This one keeps weights where they are, and tries to move few
values and to make few stages.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ...sharding import Mesh
from ...sharding.sites import Devices
from ..storage.cell import Cell, Spec
from .ops import Key, Op


@dataclass(frozen=True)
class Flat:
    """A pure step. Each of `new` and `outputs` is made by an op of its own, which copies a value.

    `specs` lacks the values that can't pass between programs, such as tensor lists.
    """

    ops: Sequence[Op]
    specs: Mapping[Key, Spec]
    state: Mapping[Key, Cell]
    batch: Sequence[Key]
    new: Mapping[Key, Cell]
    outputs: Sequence[Key]


@dataclass
class Stage:
    mesh: Mesh
    ops: list[Op]
    inputs: list[Key]
    outputs: list[Key] = field(default_factory=list)


def cut(
    flat: Flat, anchored: Collection[Cell], mesh_of: Callable[[Devices], Mesh], home: Mesh
) -> list[Stage]:
    """`anchored` cells, the weights and their slots, draw the ops on them to their own mesh."""
    results = [*flat.new, *flat.outputs]
    ops = _needed(flat.ops, results)
    meshes = _locate(flat, ops, anchored, mesh_of)
    groups = _postpone(flat, ops, meshes, _schedule(flat, ops, meshes)) or [(home, [])]

    maker = {key: number for number, op in enumerate(ops) for key in op.outputs}
    groups[-1][1].extend(maker[key] for key in results if meshes[maker[key]] is None)
    stages = []
    for mesh, own in groups:
        # What has no mesh, or can't leave its program, is computed by each stage that needs it.
        numbers, waiting = set(own), list(own)
        while waiting:
            for key in ops[waiting.pop()].inputs:
                number = maker.get(key)
                if number is None or number in numbers:
                    continue
                if meshes[number] is None or key not in flat.specs:
                    numbers.add(number)
                    waiting.append(number)
        chosen = [ops[number] for number in sorted(numbers)]
        needs = (key for op in chosen for key in op.inputs if maker.get(key) not in numbers)
        stages.append(Stage(mesh, chosen, list(dict.fromkeys(needs))))

    wanted = {*results, *(key for stage in stages for key in stage.inputs)}
    for stage, (_, own) in zip(stages, groups, strict=True):
        stage.outputs = [key for n in sorted(own) for key in ops[n].outputs if key in wanted]
    return [stage for stage in stages if stage.outputs]


def _needed(ops: Sequence[Op], results: Sequence[Key]) -> list[Op]:
    wanted, kept = set(results), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            wanted.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def _derived(ops: Sequence[Op], sources: Collection[Key]) -> list[bool]:
    """For each op, whether it depends on any of `sources`."""
    reached, found = set(sources), []
    for op in ops:
        found.append(not reached.isdisjoint(op.inputs))
        if found[-1]:
            reached.update(op.outputs)
    return found


def _locate(
    flat: Flat, ops: Sequence[Op], anchored: Collection[Cell], mesh_of: Callable[[Devices], Mesh]
) -> list[Mesh | None]:
    """Each op's mesh: its placement's, or else that of its largest input, a weight if they tie."""
    where = {key: cell.layout.mesh for key, cell in flat.state.items() if cell in anchored}
    of_state = set(where)

    def size(key: Key) -> float:
        return math.prod(flat.specs[key].shape) if key in flat.specs else math.inf

    meshes: list[Mesh | None] = []
    for op, varies in zip(ops, _derived(ops, [*flat.state, *flat.batch]), strict=True):
        located = [key for key in op.inputs if key in where]
        main = max(located, key=lambda key: (size(key), key in of_state), default=None)
        if (cell := flat.new.get(op.outputs[0])) is not None and cell in anchored:
            mesh = cell.layout.mesh
        elif op.devices is not None and varies:
            mesh = mesh_of(op.devices)
        elif main is None or size(main) == 1 < size(op.outputs[0]):
            mesh = None  # a scalar travels before it is broadcast
        else:
            mesh = where[main]
        meshes.append(mesh)
        if mesh is not None:
            where.update(dict.fromkeys(op.outputs, mesh))
            if main in of_state:
                of_state.update(op.outputs)
    return meshes


Groups = list[tuple[Mesh, list[int]]]


def _schedule(flat: Flat, ops: Sequence[Op], meshes: Sequence[Mesh | None]) -> Groups:
    """The mesh of the first op that waits runs all that it can, and so on."""
    known, waiting = {*flat.state, *flat.batch}, list(range(len(ops)))
    groups: Groups = []
    while mesh := next((meshes[n] for n in waiting if meshes[n] is not None), None):
        own, left = [], []
        for number in waiting:
            if meshes[number] in (None, mesh) and known.issuperset(ops[number].inputs):
                known.update(ops[number].outputs)
                own.append(number)
            else:
                left.append(number)
        groups.append((mesh, [number for number in own if meshes[number] is not None]))
        waiting = left
    return groups


def _postpone(
    flat: Flat, ops: Sequence[Op], meshes: Sequence[Mesh | None], groups: Groups
) -> Groups:
    """Put off what needs no batch, or half of each update would wait in memory for its gradient."""
    turn = {number: position for position, (_, own) in enumerate(groups) for number in own}
    of_batch = _derived(ops, flat.batch)
    due: dict[Key, int] = {}
    for number, op in reversed(list(enumerate(ops))):
        latest = min(due.get(key, len(groups) - 1) for key in op.outputs)
        if number in turn:
            while not of_batch[number] and groups[latest][0] != meshes[number]:
                latest -= 1
            latest = turn[number] = turn[number] if of_batch[number] else latest
        due.update({key: min(latest, due.get(key, latest)) for key in op.inputs})
    in_turn = sorted(turn, key=turn.__getitem__)
    runs = itertools.groupby(in_turn, lambda number: groups[turn[number]][0])
    return [(mesh, list(own)) for mesh, own in runs]
