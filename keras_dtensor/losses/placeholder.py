"""A placeholder for the fused loss in the planner's trace: one chunk, marked with the FLOPs of all.

The real thing groups the tokens by device, which the planner has yet to choose, and may be a loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from keras import ops

from ..backends.aliases import Tensor
from ..backends.passes import placeholders
from ..backends.protocols import Trace
from . import fusing, heads
from .heads import Head


class Heads(fusing.Noting):
    """Traces one chunk, of the size that chunks have when all `devices` split the rows."""

    def __init__(self, devices: int, fuses: bool | None) -> None:
        super().__init__(fuses)
        self._devices = devices
        # The last head's number of chunks, for any share of its tokens and for the traced share.
        self._count: Callable[[float], int] = lambda _: 1
        self._taken = 1

    def growth(self, share: float) -> float:
        """Return a chunk's size over the traced one's, if a device has this `share` of the rows."""
        return self._taken / self._count(share)

    def total(
        self, trace: Trace, head: Head, labels: Tensor, weights: Tensor, chunks: int | None
    ) -> Tensor:
        rows, units = (*labels.shape, 1)[0], head.hidden.shape[-1]
        classes = head.kernel.shape[0 if head.tied else 1]
        tokens, loops = math.prod(labels.shape) // rows, fusing.chunks_in_a_loop()
        self._count = lambda share: (
            chunks or heads.usual_chunks(round(share * rows * tokens), units, classes, loops)
        )
        count = self._taken = self._count(-(-rows // self._devices) / rows)
        size = -(-tokens // count)  # each row is cut, so that the planner can follow the rows
        hidden = ops.reshape(ops.cast(head.hidden, head.dtype), (rows, tokens, units))[:, :size]
        labels, weights = (ops.reshape(x, (rows, tokens))[:, :size] for x in (labels, weights))
        kernel = ops.cast(head.kernel, head.dtype)
        logits = ops.einsum(f"gmd,{'vd' if head.tied else 'dv'}->gmv", hidden, kernel)
        logits = trace.mark(logits, placeholders.name(2 * rows * (tokens - size) * units * classes))
        if head.bias is not None:
            logits = logits + ops.cast(head.bias, head.dtype)
        return ops.sum(heads.crossentropy(labels, ops.cast(logits, weights.dtype))[0] * weights)
