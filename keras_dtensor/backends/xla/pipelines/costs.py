"""Adds up the memory and the traffic of a step in stages, from its programs and their order."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import jax

from ....sharding import Layout, Mesh
from ....sharding.records import PIPELINE
from ....sharding.sites import Site
from ...protocols import Listing, Sent, Spec
from .. import arithmetic, hlo
from .actions import Action, ActionList, Loop, Run, Send, Slot
from .offloading import Transfer
from .programs import StageProgram


def share(spec: Spec, layout: Layout) -> int:
    """Return the bytes of one device's shard."""
    return math.prod(layout.shard_shape(spec.shape)) * spec.dtype.itemsize


def _share(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def results_of_programs(action_list: ActionList) -> Iterator[tuple[Slot, int]]:
    """Yield what this process's programs write, with the bytes of one device's shard."""
    for action in action_list.actions:
        if isinstance(action, Run) and action.program:
            yield from zip(action.writes, map(_share, action.program.outputs), strict=True)


def peaks(action_list: ActionList, held: Mapping[Mesh, int]) -> collections.Counter[Mesh]:
    """Return the peak bytes on one device of each mesh, which starts with `held` bytes.

    Only the programs that this process has compiled are counted.
    """
    sizes: dict[Slot, int] = {}
    now, most = collections.Counter(held), collections.Counter(held)

    def add(made: Iterable[tuple[Slot, int]]) -> None:
        for slot, size in made:
            now[slot[1]] += size
            sizes[slot] = size

    for action in action_list.actions:
        if isinstance(action, Send):
            add(zip(action.writes, (share(*one) for one in action.sent), strict=True))
        elif isinstance(action, Transfer):
            now[action.writes[0][1]] -= sizes.pop(action.writes[0], 0)
            add([(action.writes[0], action.size)])
            now[action.reads[0][1]] -= action.size * action.consumes
        elif isinstance(action, Loop):
            most |= peaks(action.body, now)
        elif isinstance(action, Run) and (program := action.program):
            for n in (n for n in program.donated if n < len(action.reads)):
                now[action.mesh] -= _share(program.inputs[n])
                sizes.pop(action.reads[n], None)
            add(zip(action.writes, map(_share, program.outputs), strict=True))
            working = program.compiled.memory_analysis().temp_size_in_bytes
            most[action.mesh] = max(most[action.mesh], now[action.mesh] + working)
        most |= now
        for slot in action.frees:
            now[slot[1]] -= sizes.pop(slot, 0)
    return most


def sent_by(action: Action) -> Iterator[tuple[Mesh, Sent]]:
    """Yield each array that an action sends from a stage, with that stage's mesh.

    Values on the distribution's whole mesh don't count, since every stage has a copy of them.
    """
    for spec, layout in action.sent if isinstance(action, Send) else ():
        if isinstance(layout.mesh, Site):
            size = share(spec, layout)
            yield layout.mesh, Sent("send", (PIPELINE,), None, 1, size, spec.dtype.name)


def listing(action_list: ActionList) -> Listing:
    """Return the HLO of this process's programs, and its busiest stage's collectives and FLOPs.

    A loop that the host drives counts once.
    """
    actions = list(action_list.all_actions())
    runs: dict[StageProgram, list[Run]] = collections.defaultdict(list)
    for action in actions:
        if isinstance(action, Run) and action.program:
            runs[action.program].append(action)
    sent: dict[Mesh, list[Sent]] = collections.defaultdict(list)
    flops: collections.Counter[Mesh] = collections.Counter()
    of_text = functools.cache(arithmetic.flops)
    shared, stands_for = [], {}
    for program, own in runs.items():
        mesh, once = own[0].mesh, program.sent()
        flops[mesh] += len(own) * of_text(program.text)
        sent[mesh] += (
            x if x.layer is None else x._replace(layer=run.layers.get(x.layer, x.layer))
            for run in own
            for x in once
        )
        firsts = sorted({run.first_layer for run in own if run.first_layer is not None})
        shared += [firsts] * (len(firsts) > 1)
        for layer in own[-1].layers:
            stands_for[program.name, layer] = [run.layers.get(layer, layer) for run in own]
    for mesh, one in itertools.chain(*map(sent_by, actions)):
        if mesh in sent:
            sent[mesh].append(one)
    text = "\n".join(hlo.with_runs(x.text, len(own)) for x, own in runs.items() if not x.is_copy)
    most = max(sent.values(), key=lambda own: sum(x.bytes for x in own), default=[])
    return Listing(text, most, max(flops.values(), default=0), (), shared, stands_for)
