"""The memory and the traffic of a step in stages, from its pieces' and from their order."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import jax

from ....sharding import Layout, Mesh
from ....sharding.records import PIPELINE
from ....sharding.sites import Site
from ...protocols import Listing, Sent, Spec
from .actions import Action, Loop, Routine, Run, Send, Slot


def share(spec: Spec, layout: Layout) -> int:
    return math.prod(layout.shard_shape(spec.shape)) * spec.dtype.itemsize


def _share(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def peaks(routine: Routine, held: Mapping[Mesh, int]) -> collections.Counter[Mesh]:
    """The most that a device of each local mesh needs, with the arguments that it has `held`."""
    sizes: dict[Slot, int] = {}
    now, most = collections.Counter(held), collections.Counter(held)

    def add(made: Iterable[tuple[Slot, int]]) -> None:
        for slot, size in made:
            now[slot[1]] += size
            sizes[slot] = size

    for action in routine.actions:
        if isinstance(action, Send):
            add(zip(action.writes, (share(*one) for one in action.sent), strict=True))
        elif isinstance(action, Loop):
            most |= peaks(action.body, now)
        elif isinstance(action, Run) and (piece := action.piece):
            spare = (n for n in piece.donated if n < len(action.reads))
            now[action.mesh] -= sum(_share(piece.inputs[n]) for n in spare)
            add(zip(action.writes, map(_share, piece.outputs), strict=True))
            working = piece.compiled.memory_analysis().temp_size_in_bytes
            most[action.mesh] = max(most[action.mesh], now[action.mesh] + working)
        most |= now
        for slot in action.frees:
            now[slot[1]] -= sizes.pop(slot, 0)
    return most


def sent_by(action: Action) -> Iterator[tuple[Mesh, Sent]]:
    """What one stage sends to another. A stage has a copy of what is on every device."""
    for spec, layout in action.sent if isinstance(action, Send) else ():
        if isinstance(layout.mesh, Site):
            size = share(spec, layout)
            yield layout.mesh, Sent("send", (PIPELINE,), None, 1, size, spec.dtype.name)


def listing(routine: Routine) -> Listing:
    """The text of this process's pieces, and what its busiest stage sends. A loop counts once."""
    actions = list(routine.all_actions())
    runs = collections.Counter((x.piece, x.mesh) for x in actions if isinstance(x, Run) and x.piece)
    sent: dict[Mesh, list[Sent]] = collections.defaultdict(list)
    for (piece, mesh), count in runs.items():
        sent[mesh] += (
            x._replace(times=x.times * count, bytes=x.bytes * count) for x in piece.sent()
        )
    for mesh, one in itertools.chain(*map(sent_by, actions)):
        if mesh in sent:
            sent[mesh].append(one)
    text = "\n".join(piece.text for piece, _ in runs if not piece.is_copy)
    return Listing(text, max(sent.values(), key=lambda own: sum(x.bytes for x in own), default=[]))
