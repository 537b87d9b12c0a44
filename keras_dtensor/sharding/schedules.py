"""The order in which a pipeline's stages work, and how long they then wait.

A micro-batch passes through `levels`: forward through each piece of the model, and back again. The
last piece does both at one level. Piece `p` is on stage `p % stages`.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)


class Turn(NamedTuple):
    """One stage's work on one micro-batch."""

    stage: int
    level: int
    micro_batch: int


class Shape(NamedTuple):
    """`pieces` are those of each stage."""

    stages: int
    pieces: int = 1

    @property
    def depth(self) -> int:
        return self.stages * self.pieces

    def rank(self, level: int, micro_batch: int) -> tuple[int, int]:
        """Sorts turns into one forward, one backward, with the pieces interleaved.

        Micro-batches go in groups, one for each stage, so that a group's first comes round to the
        next piece just as its last leaves. It never falls with the level, so no order can hang.
        """
        group, place = divmod(micro_batch, self.stages)
        back = max(level - self.depth + 1, 0)
        return group * self.depth + place + level - back % self.stages, level

    def cost(self, level: int, levels: int) -> int:
        """A backward pass takes twice as long as a forward one."""
        if levels <= self.depth or level < self.depth - 1:
            return 1
        return 3 if level == self.depth - 1 else 2

    def turns(self, micro_batches: int) -> list[Turn]:
        """Those of a training step, in order."""
        pieces = [*range(self.depth), *reversed(range(self.depth - 1))]
        every = (
            Turn(piece % self.stages, level, number)
            for level, piece in enumerate(pieces)
            for number in range(micro_batches)
        )
        return sorted(every, key=lambda turn: self.rank(turn.level, turn.micro_batch))

    def timed(self, turns: Sequence[Turn]) -> dict[Turn, tuple[float, float]]:
        """When each starts and ends, if all pieces cost the same."""
        levels, stages = 1 + max(turn.level for turn in turns), {t.level: t.stage for t in turns}

        def needs(turn: Turn) -> list[Turn]:
            level = turn.level - 1
            return [Turn(stages[level], level, turn.micro_batch)] if level in stages else []

        return replay(turns, needs, lambda t: [t.stage], lambda t: self.cost(t.level, levels))

    def idle_share(self, micro_batches: int) -> float:
        """Of a training step's time, if all pieces cost the same."""
        if self.pieces == 1 or micro_batches % self.stages == 0:
            return (self.stages - 1) / (self.pieces * micro_batches + self.stages - 1)
        end = max(end for _, end in self.timed(self.turns(micro_batches)).values())
        return 1 - 3 * self.pieces * micro_batches / end


def replay(
    order: Iterable[T],
    needs: Callable[[T], Iterable[T]],
    takes: Callable[[T], Collection[Hashable]],
    cost: Callable[[T], float],
) -> dict[T, tuple[float, float]]:
    """When each task starts and ends, if the devices that it `takes` work in this order."""
    free: dict[Hashable, float] = collections.defaultdict(float)
    times: dict[T, tuple[float, float]] = {}
    for task in order:
        devices = takes(task)
        start = max([*(times[other][1] for other in needs(task)), *(free[d] for d in devices)])
        times[task] = start, start + cost(task)
        free.update(dict.fromkeys(devices, times[task][1]))
    return times
