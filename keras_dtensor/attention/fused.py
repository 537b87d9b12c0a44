"""Chooses how an accelerator's FlashAttention kernel is given a mask's parts, and calls it.

cuDNN's kernel takes a causal flag, a window, and either each row's length or the offsets of its
documents. It skips the blocks that these mask out. What it can't take in one call goes in `tiles`.
TPUs have the splash kernel, which takes a band, and an id for each query and each key.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from ..backends import attention as kernels
from ..backends.aliases import Function, Tensor
from . import tiles
from .blockwise import fill_fully_masked, repeat_heads, select
from .calls import Call
from .masks import HEADS, KEYS, expand_rows
from .padding import Padding, Vectors
from .parts import Parts

# The kernel keeps one float32 logsumexp for each query. Beside a highest score beyond this, the
# sum in it is rounded more coarsely than 16-bit floats are, and the gradients go wrong.
LARGEST_BIAS = 2.0**14

LENGTHS, OFFSETS, TILES, SPLASH = "lengths", "offsets", "tiles", "splash"


class Method(NamedTuple):
    """One of the four ways to call a kernel."""

    name: str
    # What the host has found, or None if the step has to look.
    padding: Padding | None
    # With offsets, the most documents that a row may have.
    documents: int = 0


def choose(
    call: Call, parts: Parts, padding: Padding | None, is_local: bool, most: Callable[[], int]
) -> Method | None:
    """Return how the kernel can compute this call, or None if it can't.

    `is_local` says that the kernel will get whole rows of one device. `most` returns a bound on
    the documents in a row, or 0.
    """
    queries, keys, scoring = call.query.shape[1], call.key.shape[1], call.scoring
    is_whole = parts.before is None and parts.after is None
    is_by_row = all(vector.shape[HEADS] == 1 for vector in parts.vectors)
    if scoring.scores or scoring.weights or parts.others or padding == Padding.ODD:
        return None
    if not is_by_row or not (is_whole or queries == keys):
        return None
    if kernels.current().has_splash():
        is_beyond = call.bias is not None or scoring.sink or (parts.documents and parts.pads_keys)
        return None if is_beyond or not is_local else Method(SPLASH, padding)
    if scoring.soft_cap is not None or not (is_whole or parts.after == 0):
        return None
    if not parts.documents and not scoring.sink and padding != Padding.ANYWHERE:
        takes_bias = parts.before is None and queries % 2 == keys % 2 == 0
        return Method(LENGTHS, padding) if call.bias is None or takes_bias else None
    if call.bias is not None or not is_local:
        return None
    is_plain = parts.documents and not scoring.sink and not parts.pads_keys
    # cuDNN counts the offsets in elements, as int32.
    if is_plain and math.prod(call.query.shape) < 2**31 and kernels.current().takes_offsets():
        return Method(OFFSETS, padding, bound) if (bound := most()) else Method(TILES, padding)
    return Method(TILES, padding)


def attend(
    call: Call,
    parts: Parts,
    method: Method,
    fallback: Callable[[], Tensor],
    kernel: Function,
    retrace: Callable[[], None],
) -> Tensor:
    """Compute attention by `method`, or with `fallback` where the data does not suit it.

    `kernel` has the signature of `Kernels.fused`, and serves the method by lengths.
    """
    vectors, rows = Vectors.of(call, parts), call.query.shape[0]
    checks = [] if method.padding is not None else [vectors.is_binary]
    segments = None
    if parts.documents:
        segments = call.mask.evaluate(parts.documents, lambda x: expand_rows(x, rows))[:, 0, 0]
    keys = vectors.real_keys
    if method.name == LENGTHS:
        checks += _checks_of_lengths(call, parts, keys, method.padding is None)
        run = functools.partial(by_lengths, call, parts, keys, kernel)
    elif method.name == OFFSETS:
        run = functools.partial(by_offsets, call, parts, segments, method.documents)
    elif method.name == SPLASH:
        run = functools.partial(by_splash, call, parts, keys, segments)
    else:
        is_at_end = method.padding == Padding.AT_THE_END
        run = functools.partial(tiles.attend, call, parts, keys, segments, is_at_end, retrace)

    def filled() -> Tensor:
        result, sees_any = run()
        if not parts.vectors:
            return result
        return fill_fully_masked(result, call, vectors.real_queries & sees_any)

    if not checks:
        return filled()
    return ops.cond(functools.reduce(ops.logical_and, checks), filled, fallback)


def by_lengths(call: Call, parts: Parts, real_keys: Tensor, kernel: Function) -> tuple[Tensor, ...]:
    """Return the output, and which queries see any key. The real keys come first in each row."""
    (query, key, value), (rows, length) = call[:3], call.key.shape[:2]
    window = None if parts.before is None else (parts.before, 0)
    options = {"scale": call.scoring.scale, "is_causal": parts.after == 0}
    kernel = functools.partial(kernel, local_window_size=window, **options)
    if call.bias is not None:
        kernel = functools.partial(kernel, bias=expand_rows(call.bias, rows))
    if real_keys is None:
        return kernel(query, key, value), True
    # The kernel gets no query without a key. What it leaves at padded places is never read.
    lengths = ops.sum(ops.cast(real_keys, "int32"), 1)
    key_ends, query_ends = ops.maximum(lengths, 1), ops.full((rows,), query.shape[1], "int32")
    sees_any = (lengths > 0)[:, None, None, None]
    if parts.before is not None:
        query_ends = ops.minimum(query_ends, key_ends + parts.before)
        query = zero_padding(query_ends, query)
        sees_any = sees_any & zero_padding(query_ends, ops.ones((rows, length, 1, 1), "bool"))
    ends = {"query_seq_lengths": query_ends, "key_value_seq_lengths": key_ends}
    return kernel(query, zero_padding(lengths, key), zero_padding(lengths, value), **ends), sees_any


def by_offsets(call: Call, parts: Parts, segments: Tensor, most: int) -> tuple[Tensor, ...]:
    """Compute packed rows in one call. Every token is in one of a row's `most` documents."""
    lengths = ops.sum(ops.cast(segments[:, :, None] == ops.arange(most + 1), "int32"), 1)
    offsets = ops.where(lengths > 0, ops.cumsum(lengths, 1) - lengths, -1)
    lengths = ops.where(lengths > 0, lengths, -1)[:, :most]
    # JAX turns the keys' offsets into elements by the query's number of heads.
    operands = (repeat_heads(x, call.query.shape[2]) for x in call[:3])
    band = kernels.Band(call.scoring.scale, parts.after == 0, parts.before)
    return kernels.current().fused_packed(band, lengths, offsets, *operands), True


def by_splash(call: Call, parts: Parts, real_keys: Tensor, segments: Tensor) -> tuple[Tensor, ...]:
    """Give the splash kernel ids that are equal wherever a query may see a key."""
    (rows, queries), keys = call.query.shape[:2], call.key.shape[1]
    ids = [ops.zeros((rows, n), "int32") if segments is None else segments for n in (queries, keys)]
    sees_any = True
    if real_keys is not None:
        ids[1], places = ops.where(real_keys, ids[1], -1), ops.arange(queries)
        before, after = (keys + queries if n is None else n for n in (parts.before, parts.after))
        counts = ops.pad(ops.cumsum(ops.cast(real_keys, "int32"), 1), [(0, 0), (1, 0)])
        ends = (ops.clip(x, 0, keys) for x in (places - before, places + after + 1))
        first, last = (ops.take(counts, end, 1) for end in ends)
        sees_any = (last > first)[:, :, None, None]
    about = call.scoring.scale, call.scoring.soft_cap, (parts.before, parts.after)
    return kernels.current().splash(*call[:3], *ids, *about), sees_any


def _checks_of_lengths(call: Call, parts: Parts, real_keys: Tensor, looks: bool) -> list[Tensor]:
    """Return what the step must find before it takes the kernel.

    With `looks`, that is that the padding lies at the rows' ends. Each query's highest bias among
    its keys must be within `LARGEST_BIAS`.
    """
    checks, (rows, length) = [], call.key.shape[:2]
    ends = ops.full((rows,), length, "int32")
    if real_keys is not None:
        ends = ops.sum(ops.cast(real_keys, "int32"), 1)
        checks += [ops.all(real_keys == (ops.arange(length) < ends[:, None]))] if looks else []
    if call.bias is not None:
        bias = expand_rows(ops.stop_gradient(call.bias), rows)
        queries, keys = map(ops.arange, bias.shape[2:])
        is_seen = keys < (
            length if real_keys is None else ops.maximum(ends, 1)[:, None, None, None]
        )
        if parts.after == 0:
            is_seen = is_seen & (keys <= queries[:, None])
        checks.append(
            ops.all(ops.abs(ops.max(ops.where(is_seen, bias, -math.inf), KEYS)) <= LARGEST_BIAS)
        )
    return checks


def zero_padding(ends: Tensor, array: Tensor) -> Tensor:
    """Zero each row of `array` from its entry in `ends` on, in the gradient too."""
    is_inside = ops.arange(array.shape[1]) < ends[:, None]
    return select(is_inside[:, :, None, None], array, ops.zeros((), array.dtype))
