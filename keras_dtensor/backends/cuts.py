"""How a batch's rows are dealt to micro-batches."""

from __future__ import annotations

from typing import NamedTuple

# For parts that are all alike, there may be up to this many times as many as were asked for.
MORE_PARTS = 4


class Cut(NamedTuple):
    """Each device's rows are `pieces` runs of `run` rows, and a part takes `step` of those runs.

    So no row changes its device. The last part is short if `step` does not divide `pieces`.
    """

    pieces: int
    run: int
    step: int

    @classmethod
    def of(cls, rows: int | None, devices: int, parts: int) -> Cut | None:
        """None if the batch stays whole. No part has more than its share of the rows."""
        if not rows or parts == 1 or rows <= devices:
            return None
        if rows % devices:
            return cls(rows, 1, -(-rows // (parts * devices)) * devices)
        own = rows // devices
        for count in range(min(parts, own), MORE_PARTS * parts + 1):
            if own % count == 0:
                return cls(count, own // count, 1)
        return cls(own, 1, -(-own // parts))


class RowsMeet(Exception):
    """A step can't work in parts. `layer` is the number in the tag of the op that is to blame."""

    def __init__(self, layer: int | None) -> None:
        self.layer = layer
