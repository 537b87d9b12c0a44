"""Attention a block of scores at a time, in memory that is linear in the sequence.

One loop goes through the blocks that the mask leaves anything of, with a running softmax. The
backward pass computes each block's scores again. It needs no op that an engine lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from .. import backends
from ..backends.aliases import Tensor
from .masks import HEADS, KEYS, QUERIES, Mask

# A block has about a quarter of the sequence, within these bounds. A CPU wants it in its cache.
SMALLEST_BLOCK, LARGEST_BLOCK, LARGEST_ON_CPUS = 128, 1024, 128
_LOWEST = -0.7 * float(np.finfo("float32").max)


class Scoring(NamedTuple):
    scale: float
    soft_cap: float | None = None


class _Span(NamedTuple):
    """A block of a sequence. The last one starts early, and has not all of its places as `own`."""

    start: Tensor
    size: int
    own: Tensor

    def of(self, array: Tensor, dimension: int) -> Tensor:
        if array.shape[dimension] in (1, self.size):
            return array
        shape = [self.size if d == dimension else size for d, size in enumerate(array.shape)]
        return ops.slice(array, self._corner(array, dimension), shape)

    def put(self, array: Tensor, dimension: int, part: Tensor) -> Tensor:
        return _update(array, self._corner(array, dimension), part)

    def add(self, array: Tensor, dimension: int, part: Tensor) -> Tensor:
        return self.put(array, dimension, self.of(array, dimension) + part)

    def _corner(self, array: Tensor, dimension: int) -> list[Tensor]:
        return [self.start if d == dimension else 0 for d in range(len(array.shape))]


class _Blocks(NamedTuple):
    length: int

    @property
    def size(self) -> int:
        quarter = 1 << max(self.length // 4, 1).bit_length() - 1
        largest = LARGEST_ON_CPUS if backends.current().device_kind() == "cpu" else LARGEST_BLOCK
        return min(max(quarter, SMALLEST_BLOCK), largest, self.length)

    @property
    def parts(self) -> int:
        return -(-self.length // self.size)

    def span(self, number: Tensor) -> _Span:
        start = ops.minimum(number * self.size, self.length - self.size)
        return _Span(
            start, self.size, start + ops.arange(self.size, dtype="int32") >= number * self.size
        )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scoring: Scoring,
    again: Callable[[], None],
) -> Tensor:
    """`again` is called, and must raise, if the gradient is differentiated in its turn."""
    ranks, sees_any = _survey(mask, _Blocks(query.shape[1]), _Blocks(key.shape[1]))

    # All tensors are arguments, since in a loop or a branch JAX can't close over them.
    @ops.custom_gradient
    def attention(*given: Tensor) -> Any:
        fixed = list(map(ops.stop_gradient, given))  # or a second tape would enter the loops
        loop = _Loop(
            fixed[0], fixed[1], fixed[2], fixed[3], mask._replace(tensors=fixed[4:]), scoring
        )
        result, log_totals = loop.forward()

        def gradients(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            slopes = loop.backward(*map(ops.stop_gradient, (result, log_totals, upstream)))
            last = (_last(again, slope, upstream, *given[:3]) for slope in slopes)
            return *last, *[None] * len(given[3:])

        return result, gradients

    result = attention(query, key, value, ranks, *mask.tensors)
    return spread_evenly(result, value, ops.transpose(sees_any, (0, 2, 1, 3)))


def spread_evenly(result: Tensor, value: Tensor, sees_any: Tensor) -> Tensor:
    """Keras gives a query that may see no key the mean of all the values."""
    mean = ops.mean(ops.cast(value, _wide(value)), axis=1, keepdims=True)
    if (group := result.shape[2] // value.shape[2]) > 1:
        shape = (*mean.shape[:3], group, mean.shape[3])
        mean = ops.broadcast_to(ops.expand_dims(mean, 3), shape)
        mean = ops.reshape(mean, (shape[0], 1, -1, shape[4]))
    return ops.where(sees_any, result, ops.cast(mean, result.dtype))


def _survey(mask: Mask, queries: _Blocks, keys: _Blocks) -> tuple[Tensor, Tensor]:
    """For each block, how many up to it must be computed; and which queries see any key.

    The rows and heads stay apart until the loop is over, so that it has no collective.
    """
    rows, heads = np.broadcast_shapes((1, 1), *(x.shape[:QUERIES] for x in mask.tensors))

    def step(number: Tensor, needed: Tensor, sees_any: Tensor) -> tuple[Tensor, ...]:
        span = queries.span(number)
        allowed = mask.evaluate(mask.term, lambda x: span.of(x, QUERIES))
        by_key = ops.broadcast_to(ops.any(allowed, QUERIES), (rows, heads, keys.length))
        by_key = ops.pad(by_key, [(0, 0), (0, 0), (0, -keys.length % keys.size)])
        by_block = ops.any(ops.reshape(by_key, (rows, heads, 1, keys.parts, keys.size)), -1)
        by_query = ops.any(allowed, KEYS, keepdims=True)
        by_query = ops.broadcast_to(by_query, (rows, heads, span.size, 1))
        needed = _update(needed, [0, 0, number, 0], by_block)
        return number + 1, needed, span.put(sees_any, QUERIES, by_query)

    shapes = (queries.parts, keys.parts), (queries.length, 1)
    start = [ops.zeros((rows, heads, *shape), "bool") for shape in shapes]
    needed, sees_any = _repeat(queries.parts, step, start)
    needed = ops.reshape(ops.any(needed, (0, 1)), (-1,))
    return ops.cumsum(ops.cast(needed, "int32")), sees_any


class _Loop(NamedTuple):
    """Inside it, the query heads are grouped by the key head that they share."""

    query: Tensor
    key: Tensor
    value: Tensor
    ranks: Tensor
    mask: Mask
    scoring: Scoring

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result, and the logarithm of each query's softmax denominator."""

        def step(number: Tensor, sums: Tensor, peaks: Tensor, totals: Tensor) -> tuple[Tensor, ...]:
            here, there, scores, allowed = self._scores(number)
            old = here.of(peaks, 3)
            peak = ops.maximum(old, ops.max(ops.where(allowed, scores, _LOWEST), -1, keepdims=True))
            powers, fade = ops.where(allowed, ops.exp(scores - peak), 0), ops.exp(old - peak)
            total = here.of(totals, 3) * fade + ops.sum(powers, -1, keepdims=True)
            added = ops.einsum("bkgts,bskh->bkgth", powers, self._block(self.value, there))
            sums = here.put(sums, 3, here.of(sums, 3) * fade + added)
            return number + 1, sums, here.put(peaks, 3, peak), here.put(totals, 3, total)

        (rows, length, _, width), wide = self.query.shape, _wide(self.query)
        zeros = [ops.zeros((rows, *self._heads, length, size), wide) for size in (width, 1)]
        sums, peaks, totals = _repeat(
            self.ranks[-1], step, [zeros[0], zeros[1] + _LOWEST, zeros[1]]
        )
        totals = ops.where(totals == 0, 1, totals)
        result = ops.transpose(ops.cast(sums / totals, self.query.dtype), (0, 3, 1, 2, 4))
        return ops.reshape(result, self.query.shape), peaks + ops.log(totals)

    def backward(self, result: Tensor, log_totals: Tensor, upstream: Tensor) -> list[Tensor]:
        scale, cap = self.scoring

        def step(number: Tensor, by_q: Tensor, by_k: Tensor, by_v: Tensor) -> tuple[Tensor, ...]:
            here, there, scores, allowed = self._scores(number)
            shares = ops.where(allowed, ops.exp(scores - here.of(log_totals, 3)), 0)
            given, mine = self._grouped(upstream, here), self._grouped(result, here)
            mean = ops.transpose(ops.sum(given * mine, -1, keepdims=True), (0, 2, 3, 1, 4))
            slopes = ops.einsum("btkgh,bskh->bkgts", given, self._block(self.value, there))
            slopes = ops.where(allowed, shares * (slopes - mean) * scale, 0)
            slopes = slopes if cap is None else slopes * (1 - ops.square(scores / cap))
            key, query = self._block(self.key, there), self._grouped(self.query, here)
            by_block = ops.einsum("bkgts,bskh->btkgh", slopes, key)
            return (
                number + 1,
                here.add(by_q, 1, ops.reshape(by_block, (*query.shape[:2], *by_q.shape[2:]))),
                there.add(by_k, 1, ops.einsum("bkgts,btkgh->bskh", slopes, query)),
                there.add(by_v, 1, ops.einsum("bkgts,btkgh->bskh", shares, given)),
            )

        operands = self.query, self.key, self.value
        sums = _repeat(self.ranks[-1], step, [ops.zeros(x.shape, _wide(x)) for x in operands])
        return [ops.cast(total, x.dtype) for total, x in zip(sums, operands, strict=True)]

    def _scores(self, number: Tensor) -> tuple[_Span, _Span, Tensor, Tensor]:
        """A block's queries and keys, its scores, and which of those count."""
        queries, keys = _Blocks(self.query.shape[1]), _Blocks(self.key.shape[1])
        pair = ops.sum(ops.cast(self.ranks <= number, "int32"))
        here, there = queries.span(pair // keys.parts), keys.span(pair % keys.parts)
        blocks = self._grouped(self.query, here), self._block(self.key, there)
        scores = ops.einsum("btkgh,bskh->bkgts", *blocks) * self.scoring.scale
        if (cap := self.scoring.soft_cap) is not None:
            scores = ops.tanh(scores / cap) * cap
        allowed = self.mask.evaluate(self.mask.term, lambda x: there.of(here.of(x, QUERIES), KEYS))
        heads = self._heads if allowed.shape[HEADS] > 1 else (1, 1)
        allowed = ops.reshape(allowed, (allowed.shape[0], *heads, *allowed.shape[QUERIES:]))
        return here, there, scores, allowed & ops.expand_dims(here.own, 1) & there.own

    @property
    def _heads(self) -> tuple[int, int]:
        return self.key.shape[2], self.query.shape[2] // self.key.shape[2]

    def _grouped(self, array: Tensor, span: _Span) -> Tensor:
        block = self._block(array, span)
        return ops.reshape(block, (*block.shape[:2], *self._heads, block.shape[3]))

    def _block(self, array: Tensor, span: _Span) -> Tensor:
        return ops.cast(span.of(array, 1), _wide(array))


def _repeat(count: Tensor, step: Callable[..., Any], start: Sequence[Tensor]) -> Sequence[Tensor]:
    first = ops.zeros((), "int32")
    return ops.while_loop(lambda number, *_: number < count, step, (first, *start))[1:]


def _update(array: Tensor, corner: Sequence[Tensor], part: Tensor) -> Tensor:
    corner = [ops.cast(x, "int32") for x in corner]
    return ops.reshape(ops.slice_update(array, corner, part), array.shape)  # TensorFlow forgets it


def _last(again: Callable[[], None], slope: Tensor, *sources: Tensor) -> Tensor:
    """`slope`, which calls `again` if anything asks how it changes with its `sources`."""

    @ops.custom_gradient
    def final(x: Tensor, *_: Tensor) -> Any:
        return ops.copy(x), lambda *args, upstream=None: again()

    return final(slope, *sources)


def _wide(array: Tensor) -> str:
    return keras.backend.result_type(array.dtype, "float32")
