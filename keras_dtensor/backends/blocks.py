"""Finds a model's repeated blocks among the layers' calls of a traced step.

This only says where to cut the step. Whether two blocks share a program is decided later, by
comparing their ops, so a wrong guess here costs time and never changes a number.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..sharding.layout import Shape

# With fewer repeats, the first and the last block, which often differ, leave little to share.
LEAST_BLOCKS = 6
# The most layers side by side that one block may have, as in a flat functional model.
_LONGEST_PERIOD = 64


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer. Calls are numbered as they begin, and `end` follows the inner ones."""

    number: int
    end: int
    layer: int
    # The shapes of the layer's own weights.
    shapes: Sequence[Shape]
    inner: list[Call] = dataclasses.field(default_factory=list)

    def outline(self) -> tuple[Shape, ...]:
        """Return what calls that may be alike have in common: the shapes of their weights."""
        return (*self.shapes, *(shape for call in self.inner for shape in call.outline()))


@dataclasses.dataclass
class Blocks:
    """Repeated blocks have the numbers from 0, and what lies around them has those below -1."""

    # The block of each call that lies within one.
    of_calls: dict[int, int] = dataclasses.field(default_factory=dict)
    # The first layer that each repeated block calls.
    layers: dict[int, int] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.of_calls)


class _Run(NamedTuple):
    """Blocks in a row. `cuts` are the numbers of their first calls, and of the call after them."""

    cuts: list[int]

    @property
    def repeats(self) -> int:
        return len(self.cuts) - 1

    @property
    def calls(self) -> int:
        return self.cuts[-1] - self.cuts[0]


class Calls:
    """The layers' calls in one trace, and the blocks that they form."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._outermost: list[Call] = []
        self._open: list[Call] = []
        self._marks: list[int] = []
        self._count = 0

    def begin(self, depth: int, layer: int, shapes: Sequence[Shape]) -> int:
        """Record a call inside `depth` others, and return its number."""
        del self._open[depth:]
        call = Call(self._count, 0, layer, shapes)
        (self._open[-1].inner if self._open else self._outermost).append(call)
        self._open.append(call)
        self._count += 1
        for one in self._open:
            one.end = self._count
        return call.number

    def mark(self) -> None:
        """Record that the backward pass recomputes from the end of the latest call."""
        self._marks.append(self._count)

    def blocks(self, least: int = LEAST_BLOCKS) -> Blocks:
        """Return the blocks, or none if fewer than `least` repeat."""
        runs = list(_runs(self._outermost))
        longest = max((run.calls for run in runs), default=0)
        runs = [self._at_marks(run) for run in runs if 10 * run.calls >= longest]
        repeated = {pair for run in runs for pair in itertools.pairwise(run.cuts)}
        if len(repeated) < least:
            return Blocks()
        cuts = sorted({0, self._count, *itertools.chain(*repeated)})
        found, waiting = Blocks(), self._outermost[::-1]
        while waiting:
            waiting += reversed((call := waiting.pop()).inner)
            place = bisect.bisect(cuts, call.number) - 1
            if call.end <= cuts[place + 1]:
                is_repeated = (cuts[place], cuts[place + 1]) in repeated
                found.of_calls[call.number] = place if is_repeated else -2 - place
                if is_repeated:
                    found.layers.setdefault(place, call.layer)
        return found

    def _at_marks(self, run: _Run) -> _Run:
        """Move each cut to the next mark, since a recomputation should be in one program."""
        marks, (first, *rest) = self._marks, run.cuts
        if not marks:
            return run
        places = ((bisect.bisect_left(marks, cut), cut) for cut in run.cuts)
        moved = [marks[place] if place < len(marks) else cut for place, cut in places]
        if first < marks[0] and rest[0] <= marks[0]:
            moved[0] = first
        return _Run(sorted(set(moved)))


def _runs(calls: Sequence[Call]) -> Iterator[_Run]:
    """Yield the runs of repeated blocks among calls that follow each other, or inside them."""
    outlines: dict[tuple[Shape, ...], int] = {}
    kinds = [outlines.setdefault(call.outline(), len(outlines)) for call in calls]
    sizes = [call.end - call.number if call.outline() else 0 for call in calls]
    found = _most_repeated(kinds, sizes)
    if found is None:
        for call in calls:
            yield from _runs(call.inner)
        return
    start, stop, period = found
    run = _Run([*(call.number for call in calls[start:stop:period]), calls[stop - 1].end])
    deep = []
    if run.repeats < LEAST_BLOCKS:  # this may be a whole model that the step calls several times
        inner = (own for at in range(start, stop, period) for own in _runs(calls[at : at + period]))
        deep = [own for own in inner if own.repeats > run.repeats]
    yield from _runs(calls[:start])
    yield from deep if 2 * sum(own.calls for own in deep) > run.calls else [run]
    yield from _runs(calls[stop:])


def _most_repeated(kinds: Sequence[int], sizes: Sequence[int]) -> tuple[int, int, int] | None:
    """Return the start, the stop and the period of the stretch whose repeats hold the most."""
    best, most = None, 0
    for period in range(1, min(len(kinds) // 2, _LONGEST_PERIOD) + 1):
        start = 0
        same = (a == b for a, b in zip(kinds, kinds[period:], strict=False))
        for repeats, stretch in itertools.groupby(same):
            length = len(list(stretch))
            stop = start + period + length // period * period
            if repeats and (saved := sum(sizes[start + period : stop])) > most:
                best, most = (start, stop, period), saved
            start += length
    return best
