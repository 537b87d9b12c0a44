"""Says how a batch's rows are split into micro-batches and its tokens into tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

# To make micro-batches of one size, there may be this many times as many as were asked for.
MORE_PARTS = 4
# Unasked, a product is tiled if it widens its tokens `HEAD_RATIO` times, and gives a device more
# than `LARGE_LOGITS` values. A tile then has about `TILE` of them, which keeps a GPU busy.
HEAD_RATIO, LARGE_LOGITS, TILE = 6, 2**29, 2**28


def tiles_of_head(values: float, ratio: float) -> int:
    """Return the default number of tiles for a product that gives one device so many `values`."""
    return math.ceil(values / TILE) if ratio >= HEAD_RATIO and values > LARGE_LOGITS else 1


class Cut(NamedTuple):
    """A split of the batch in which no row changes its device.

    Each device's rows are `chunks` chunks of `run` rows, and a micro-batch takes `step` chunks from
    every device. The last micro-batch is short if `step` does not divide `chunks`. If the devices
    don't divide the batch, each row of the whole batch is a chunk.
    """

    chunks: int
    run: int
    step: int

    @classmethod
    def of(cls, rows: int | None, devices: int, parts: int) -> Cut | None:
        """Return a cut into about `parts` micro-batches, or None if the batch stays whole.

        No micro-batch gives a device more than its share of the rows, rounded up.
        """
        if not rows or parts == 1 or rows <= devices:
            return None
        if rows % devices:
            return cls(rows, 1, -(-rows // (parts * devices)) * devices)
        own = rows // devices
        for count in range(min(parts, own), MORE_PARTS * parts + 1):
            if own % count == 0:
                return cls(count, own // count, 1)
        return cls(own, 1, -(-own // parts))


class CrossExampleDependency(Exception):
    """A dependency across examples keeps a step from running in exact micro-batches.

    `layer` is the number in the tag of the op that has the dependency.
    """

    def __init__(self, layer: int | None) -> None:
        self.layer = layer


class TokenDependency(NamedTuple):
    """An op by which a token's result depends on other tokens, or else on its place in the row.

    `layer` is the number in the op's tag.
    """

    layer: int | None
    op: str
    is_positional: bool
