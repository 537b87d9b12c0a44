"""Gives a fused kernel a mask's parts, so that it skips the blocks that are masked out."""

from __future__ import annotations

import functools
from collections.abc import Callable

from keras import ops

from ..backends import attention as kernels
from ..backends.aliases import Tensor
from .blockwise import spread_evenly
from .masks import HEADS, KEYS, Mask
from .parts import Parts


def takes(parts: Parts, queries: int, keys: int) -> bool:
    """cuDNN has a causal band, with or without a window, and one length for each row."""
    is_whole = parts.before is None and parts.after is None
    is_causal = parts.after == 0 and queries == keys
    is_by_row = all(vector.shape[HEADS] == 1 for vector in parts.vectors)
    return (is_whole or is_causal) and is_by_row and not parts.others


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    parts: Parts,
    scale: float,
    otherwise: Callable[[], Tensor],
) -> Tensor:
    """A length describes padding at the end alone, and only the data can tell where it lies."""
    window = None if parts.before is None else (parts.before, 0)
    kernel = functools.partial(
        kernels.current().fused, scale=scale, is_causal=parts.after == 0, local_window_size=window
    )
    if not parts.vectors:
        return kernel(query, key, value)
    rows, length = key.shape[:2]
    is_usual, asking, kept = ops.array(True), ops.ones((rows, 1, 1, 1), "bool"), None
    for term in parts.vectors:
        vector = mask.evaluate(term)
        is_usual = is_usual & ops.all((vector == 0) | (vector == 1))
        if term.shape[KEYS] == 1:
            asking = asking & ops.swapaxes(vector != 0, 1, 2)
        else:
            kept = vector[:, 0, 0] != 0 if kept is None else kept & (vector[:, 0, 0] != 0)

    def unpadded() -> Tensor:
        return spread_evenly(kernel(query, key, value), value, asking)

    if kept is None:
        return ops.cond(is_usual, unpadded, otherwise)
    kept = ops.broadcast_to(kept, (rows, length))
    lengths = ops.sum(ops.cast(kept, "int32"), 1)
    is_usual = is_usual & ops.all(kept == (ops.arange(length) < lengths[:, None]))

    def padded() -> Tensor:
        # The kernel gets no query without a key. What it leaves at padded places is never read.
        key_ends, query_ends = ops.maximum(lengths, 1), ops.full((rows,), query.shape[1], "int32")
        sees_any, given = asking & (lengths > 0)[:, None, None, None], query
        if parts.before is not None:
            query_ends = ops.minimum(query_ends, key_ends + parts.before)
            given = _up_to(query_ends, query)
            sees_any = sees_any & _up_to(query_ends, ops.ones((rows, length, 1, 1), "bool"))
        ends = {"query_seq_lengths": query_ends, "key_value_seq_lengths": key_ends}
        result = kernel(given, _up_to(lengths, key), _up_to(lengths, value), **ends)
        return spread_evenly(result, value, sees_any)

    return ops.cond(is_usual, padded, otherwise)


def _up_to(ends: Tensor, array: Tensor) -> Tensor:
    """Zeros from each row's end on, in the gradient too."""
    is_inside = ops.arange(array.shape[1]) < ends[:, None]
    return ops.where(is_inside[:, :, None, None], array, ops.zeros((), array.dtype))
