"""What a step does besides assigning variables: it writes rows, and makes run-time checks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..sharding import EngineError
from .aliases import Tensor
from .results import UNCHANGED, Check
from .storage.cell import Cell

NESTED = (
    "a ShardedEmbedding is called or updated inside a loop, a branch or a recomputed function, "
    "or in a mirrored view. Call it before, and pass its outputs in."
)


class Bypassed(BaseException):
    """Ends a trace that needs one of `Effects.bypassed`. Keras would reword an ordinary error."""


class Effects:
    """Collects a trace's tensors, which become more outputs of the step."""

    def __init__(self) -> None:
        self.checks: list[str] = []
        self.bad_values: list[Tensor] = []
        self.patches: dict[Cell, tuple[Tensor, Tensor]] = {}
        # Tensors that a shortcut has gone around, so that no gradient reaches them.
        self.bypassed: list[Tensor] = []
        # Whether the step's last output can veto it, and the cell that is written all the same.
        self.has_veto = False
        self.exempt: Cell | None = None
        # For the features that use the trace; it ends with the trace.
        self.notes: dict[Any, Any] = {}

    def add_check(self, bad_values: Tensor, messages: Sequence[str]) -> None:
        """If `bad_values[n]` is not negative, the step changes nothing and raises a ValueError.

        Its text is `messages[n]`, with the bad value in place of the first "{}".
        """
        self.bad_values.append(bad_values)
        self.checks += messages

    def veto(self, but: Cell | None = None) -> None:
        """If the step's last output, an int32 scalar, is 1, it changes nothing `but` this cell.

        Unlike a check, this raises nothing, and so the host need not wait for it.
        """
        self.has_veto, self.exempt = True, but

    def put_rows(self, cell: Cell, ids: Tensor, rows: Tensor) -> None:
        """Overwrite distinct rows of a matrix in place, after the step. Negative ids are idle.

        `rows` has a block for each shard, as `Trace.take_rows` gives them.
        """
        self.require_current(cell)
        self.patches[cell] = ids, rows

    def require_current(self, cell: Cell) -> None:
        if cell in self.patches:
            raise EngineError(
                "this step uses a ShardedEmbedding after it has updated it. Make all lookups "
                "first, and then one update."
            )

    def patch_tensors(self) -> list[Tensor]:
        return [tensor for patch in self.patches.values() for tensor in patch]

    def joined_checks(self) -> list[Check]:
        """The check of the one output that joins `bad_values`, if there are any."""
        return [functools.partial(_raise_failed, self.checks)] if self.checks else []


def _raise_failed(messages: Sequence[str], bad_values: np.ndarray) -> None:
    for position in np.flatnonzero(bad_values >= 0).tolist():
        message = messages[position].replace("{}", str(bad_values[position]), 1)
        raise ValueError(f"{message} {UNCHANGED}")
