"""Attention by several calls of cuDNN's kernel, which are merged by their logsumexps.

This serves what one call can't take: packed rows without offsets, padding at the start or in the
middle, and sinks. The scores are covered by tiles, and each size of tile is one batched call:

- Small squares along the diagonal get their part of the mask as a bias, so its memory is linear.
- Below the diagonal lie ever larger squares, each between the two halves of a stretch of the row.
  Only the one document that crosses the middle has scores there, and it has them all. Its queries
  and its real keys are gathered to the front, and the kernel is given their numbers.
- Under a window, each square on the diagonal is joined with the one before it, and that is all.

As in ring attention, the backward kernel is given the merged output and logsumexp.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from ..backends import attention as kernels
from ..backends import routing
from ..backends.aliases import Tensor
from ..backends.attention import Band
from ..shortcuts import first_order_only
from .calls import Call
from .masks import expand_rows
from .parts import Parts

# The side of a square on the diagonal is at most this, and a multiple of `ALIGNMENT`.
DIAGONAL, ALIGNMENT = 512, 8
# The bias that masks a score. cuDNN goes wrong on the very lowest bfloat16.
_LOW = {"float16": -(2.0**15)}


class _Tokens(NamedTuple):
    """Cuts rows of `length` tokens into stretches of `size`, which become the kernel's rows."""

    length: int
    size: int
    # Takes only the first stretch of each pair (0), or only the second (1).
    half: int | None = None
    # Puts the stretch before each in front of it.
    looks_back: bool = False
    # Reorders each stretch.
    order: Tensor = None

    @property
    def _count(self) -> int:
        return -(-self.length // (self.size * self._pair)) * self._pair

    @property
    def _pair(self) -> int:
        return 1 if self.half is None else 2

    def take(self, array: Tensor, fill: Any = 0) -> Tensor:
        rows, _, *rest = array.shape
        array = _padded(array, 0, self._count * self.size - self.length, fill)
        array = ops.reshape(array, (rows, self._count, self.size, *rest))
        if self.half is not None:
            array = ops.reshape(array, (rows, -1, 2, self.size, *rest))[:, :, self.half]
        if self.looks_back:
            array = ops.concatenate([_padded(array[:, :-1], 1, 0, fill), array], 2)
        array = ops.reshape(array, (-1, *array.shape[2:]))
        return array if self.order is None else routing.current().take(array, self.order)

    def put(self, array: Tensor, fill: Any = 0) -> Tensor:
        """Undo `take`. Tokens that it left out get `fill`, and those that it repeated their sum."""
        if self.order is not None:
            array = routing.current().take(array, routing.current().argsort(self.order))
        rest = array.shape[2:]
        array = ops.reshape(array, (-1, self._count // self._pair, *array.shape[1:]))
        if self.looks_back:
            array = array[:, :, self.size :] + _padded(array[:, 1:, : self.size], 0, 1, 0)
        if self.half is not None:
            halves = [array, ops.full_like(array, fill)]
            array = ops.stack(halves[::-1] if self.half else halves, 2)
        return ops.reshape(array, (array.shape[0], -1, *rest))[:, : self.length]

    def sorted_by(self, is_wanted: Tensor) -> _Tokens:
        """Return these tokens with the wanted ones first. `is_wanted` is as `take` gives it."""
        return self._replace(order=routing.current().argsort(ops.cast(~is_wanted, "int32")))


class _Tile(NamedTuple):
    """One call of the kernel."""

    queries: _Tokens
    keys: _Tokens
    band: Band
    # For each of the kernel's rows, how many queries and keys it has. There may be none.
    query_ends: Tensor
    key_ends: Tensor
    # Which queries see any key, in the kernel's order.
    sees_any: Tensor
    bias: Tensor = None

    def call(self, kernel: Callable[..., Any], query: Tensor, *rest: Tensor) -> Any:
        """Call a kernel on a query, a key, a value and any more arrays like the query."""
        query, *more = (self.own(self.queries.take(x)) for x in (query, *rest[2:]))
        ends = (ops.maximum(x, 1) for x in (self.query_ends, self.key_ends))
        return kernel(
            self.band, *ends, query, *map(self.keys.take, rest[:2]), *more, bias=self.bias
        )

    def own(self, array: Tensor, fill: float = 0) -> Tensor:
        return ops.where(self.sees_any[:, :, None, None], array, ops.cast(fill, array.dtype))


def attend(
    call: Call,
    parts: Parts,
    real_keys: Tensor,
    segments: Tensor,
    is_at_end: bool,
    retrace: Callable[[], None],
    largest: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and which queries see any key.

    `real_keys` and `segments` have the shape (rows, keys), or are None. `is_at_end` says that no
    real key follows a padded one. `largest` replaces `DIAGONAL`.
    """
    (rows, queries, heads, _), shape = call.query.shape, call.key.shape[:2]
    band = Band(call.scoring.scale, parts.after == 0, parts.before)
    is_one = segments is None and (is_at_end or not band.is_causal)
    cover = functools.partial(_several, band, call.query.dtype, largest or DIAGONAL)
    if is_one:
        cover = functools.partial(_one, band, queries, is_at_end)
    real_keys = ops.ones(shape, "bool") if real_keys is None else real_keys
    segments = ops.zeros(shape, "int32") if segments is None else segments
    lowest = ops.full((rows, queries, heads, 1), np.finfo("float32").min, "float32")
    if sink := call.scoring.sink:
        own = ops.swapaxes(call.mask.evaluate(sink, lambda x: expand_rows(x, rows)), 1, 2)
        lowest = ops.broadcast_to(ops.cast(own, "float32"), lowest.shape)

    # All tensors are arguments, since in a loop or a branch JAX can't close over them.
    @ops.custom_gradient
    def attention(real_keys: Tensor, segments: Tensor, *given: Tensor) -> Any:
        *operands, sink = map(ops.stop_gradient, given)
        output, logsumexp = ops.zeros(operands[0].shape, "float32"), sink
        for tile in cover(real_keys, segments):
            part, own = tile.call(kernels.current().fused_forward, *operands)
            own = tile.queries.put(tile.own(own, -math.inf), -math.inf)
            part, old = ops.cast(tile.queries.put(tile.own(part)), "float32"), logsumexp
            logsumexp = ops.logaddexp(old, own)
            output = output * ops.exp(old - logsumexp) + part * ops.exp(own - logsumexp)
        output = ops.cast(output, operands[0].dtype)

        def backward(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            kept = output, logsumexp, ops.stop_gradient(upstream)
            sums: list[Any] = [0, 0, 0]
            for tile in cover(real_keys, segments):
                dq, *by_key = tile.call(kernels.current().fused_backward, *operands, *kept)
                is_real = (ops.arange(by_key[0].shape[1]) < tile.key_ends[:, None])[..., None, None]
                own = [tile.queries.put(tile.own(dq))]
                own += [
                    tile.keys.put(ops.where(is_real, x, ops.zeros((), x.dtype))) for x in by_key
                ]
                sums = [total + ops.cast(x, "float32") for total, x in zip(sums, own, strict=True)]
            delta = ops.sum(ops.cast(kept[2], "float32") * output, -1, keepdims=True)
            found = [*(ops.cast(x, output.dtype) for x in sums), -ops.exp(sink - logsumexp) * delta]
            return None, None, *(first_order_only(retrace, x, upstream, *given) for x in found)

        return output, backward

    each = (tile.queries.put(tile.sees_any, False) for tile in cover(real_keys, segments))
    sees_any = functools.reduce(ops.logical_or, each)[:, :, None, None]
    return attention(real_keys, segments, *call[:3], lowest), sees_any


def _one(
    band: Band, queries: int, is_at_end: bool, real_keys: Tensor, _: Tensor
) -> Iterator[_Tile]:
    """Yield the one tile for rows whose real keys come first, or may be gathered to the front."""
    keys, key_ends = _Tokens(real_keys.shape[1], real_keys.shape[1]), _count(real_keys)
    reach = queries if band.before is None else band.before
    ends = ops.where(key_ends > 0, ops.minimum(key_ends + reach, queries), 0)
    keys = keys if is_at_end else keys.sorted_by(real_keys)
    yield _Tile(_Tokens(queries, queries), keys, band, ends, key_ends, _first(ends, queries))


def _several(
    band: Band, dtype: str, largest: int, real_keys: Tensor, segments: Tensor
) -> Iterator[_Tile]:
    """Yield tiles that together have each allowed score once."""
    length = real_keys.shape[1]
    if band.before is None:
        count = 1 << (-(-length // largest) - 1).bit_length()
    else:
        count = max(length // max(band.before, largest // 2), 1)
    size = -(-length // (count * ALIGNMENT)) * ALIGNMENT
    yield _diagonal(band, _Tokens(length, size), dtype, real_keys, segments)
    while band.before is None and size < length:
        for half in (1,) if band.is_causal else (1, 0):
            yield _across(band, _Tokens(length, size, half), real_keys, segments)
        size *= 2


def _diagonal(band: Band, queries: _Tokens, dtype: Any, real: Tensor, segments: Tensor) -> _Tile:
    keys = queries._replace(looks_back=band.before is not None and queries.size < queries.length)
    allowed = queries.take(segments)[:, :, None] == keys.take(segments)[:, None]
    allowed &= keys.take(real, False)[:, None]
    rows, size, width = allowed.shape
    distance = ops.arange(width - size, width)[:, None] - ops.arange(width)
    if band.is_causal:
        allowed &= (distance >= 0) & (distance <= (width if band.before is None else band.before))
    sees_any = ops.any(allowed, 2)
    bias = ops.where(allowed | ~sees_any[:, :, None], 0.0, _LOW.get(str(dtype), -(2.0**41)))
    ends, key_ends = (ops.full((rows,), count, "int32") for count in (size, width))
    band = Band(band.scale, band.is_causal and not keys.looks_back, None)
    return _Tile(queries, keys, band, ends, key_ends, sees_any, ops.cast(bias[:, None], dtype))


def _across(band: Band, queries: _Tokens, real_keys: Tensor, segments: Tensor) -> _Tile:
    """Return the tile in which the queries of one half of each pair meet the other's keys."""
    keys = queries._replace(half=0 if queries.half else 1)
    own = queries.take(segments, -1)
    crossing = own[:, :1] if queries.half else own[:, -1:]
    is_key = keys.take(real_keys, False) & (keys.take(segments) == crossing)
    key_ends = _count(is_key)
    ends = ops.where(key_ends > 0, _count(own == crossing), 0)
    queries = queries if queries.half else queries.sorted_by(own == crossing)
    band = band._replace(is_causal=False)
    return _Tile(queries, keys.sorted_by(is_key), band, ends, key_ends, _first(ends, queries.size))


def _count(flags: Tensor) -> Tensor:
    return ops.sum(ops.cast(flags, "int32"), 1)


def _first(ends: Tensor, size: int) -> Tensor:
    return ops.arange(size) < ends[:, None]


def _padded(array: Tensor, before: int, after: int, fill: Any) -> Tensor:
    """Add `fill` at both ends of the second dimension."""
    widths = [(0, 0), (before, after), *[(0, 0)] * (len(array.shape) - 2)]
    return ops.pad(array, widths, constant_values=fill) if before or after else array
