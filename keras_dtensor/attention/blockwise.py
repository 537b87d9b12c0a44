"""Attention a block of scores at a time, in memory that is linear in the sequence.

One loop goes through the blocks that the mask leaves anything of, with a running softmax. The
backward pass computes each block's scores again. It needs no op that an engine lacks.

The mask's tensors and the bias may have fewer rows than the query: see `for_rows`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from .. import backends
from ..backends import attention as kernels
from ..backends.aliases import Function, Tensor
from ..shortcuts import last, repeat, wide
from .masks import HEADS, KEYS, QUERIES, Mask, Term, for_rows

# A block has about a quarter of the sequence, within these bounds. A CPU wants it in its cache.
SMALLEST_BLOCK, LARGEST_BLOCK, LARGEST_ON_CPUS = 128, 1024, 128


class Scoring(NamedTuple):
    scale: float
    soft_cap: float | None = None


class Ring(NamedTuple):
    """The keys come in `turns` equal parts, and `pass_on` gives the next in place of one.

    The mask and the bias have all the parts end to end. Keys for which `exists` is false count
    for less than masked ones: for nothing.
    """

    turns: int
    pass_on: Callable[[Tensor], Tensor]
    exists: Term | None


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
    bias: Tensor,
    mask: Mask,
    scoring: Scoring,
    again: Callable[[], None],
) -> Tensor:
    """`again` is called, and must raise, if the gradient is differentiated in its turn."""
    result, sees_any = of_seen_keys(query, key, value, bias, mask, scoring, again)
    return spread_evenly(result, value, sees_any)


def of_seen_keys(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Mask,
    scoring: Scoring,
    again: Callable[[], None],
    ring: Ring | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and which queries see any key. It is right for those alone."""
    operands = [query, key, value, *([] if bias is None else [bias])]
    count, (rows, length), turns = len(operands), query.shape[:2], ring.turns if ring else 1
    ranks, sees_any = _survey(mask, bias, rows, _Blocks(length), _Blocks(key.shape[1]), turns)

    def loop(given: Sequence[Tensor]) -> _Loop:
        fixed = list(map(ops.stop_gradient, given))  # or a second tape would enter the loops
        query, key, value, bias = (*fixed[:count], None)[:4]
        own = mask._replace(tensors=fixed[count + 2 :])
        return _Loop(query, key, value, bias, fixed[count], own, scoring, ring)

    # All tensors are arguments, since in a loop or a branch JAX can't close over them.
    @ops.custom_gradient
    def attention(*given: Tensor) -> Any:
        kept = loop(given).forward(given[count + 1])

        def gradients(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            # A new loop, since a branch would keep the first one's operands beside those given.
            slopes = loop(given).backward(*map(ops.stop_gradient, (*kept, upstream)))
            final = (last(again, slope, upstream, *given[:count]) for slope in slopes)
            return *final, *[None] * len(given[count:])

        return kept[0], gradients

    result = attention(*operands, ranks, sees_any, *mask.tensors)
    return result, ops.transpose(sees_any, (0, 2, 1, 3))


def spread_evenly(result: Tensor, value: Tensor, sees_any: Tensor) -> Tensor:
    """Keras gives a query that may see no key the mean of all the values."""
    mean = ops.mean(ops.cast(value, wide(value)), axis=1, keepdims=True)
    return either(sees_any, result, ops.cast(with_heads(mean, result.shape[2]), result.dtype))


def either(condition: Tensor, array: Tensor, otherwise: Tensor) -> Tensor:
    """`ops.where`, whose own gradient makes a branch keep a mask and zeros of the array's size."""

    @ops.custom_gradient
    def where(condition: Tensor, array: Tensor, otherwise: Tensor) -> Any:
        def gradients(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            zero = ops.zeros((), upstream.dtype)
            return None, ops.where(condition, upstream, zero), ops.where(condition, zero, upstream)

        return ops.where(condition, array, otherwise), gradients

    return where(ops.convert_to_tensor(condition), array, ops.broadcast_to(otherwise, array.shape))


def with_heads(array: Tensor, count: int) -> Tensor:
    """Repeats each of its grouped heads, so that it has `count`."""
    rows, length, heads, width = array.shape
    if count == heads:
        return array
    shape = rows, length, heads, count // heads, width
    array = ops.broadcast_to(ops.expand_dims(array, 3), shape)
    return ops.reshape(array, (rows, length, count, width))


def _survey(
    mask: Mask, bias: Tensor, rows: int, queries: _Blocks, keys: _Blocks, turns: int
) -> tuple[Tensor, Tensor]:
    """For each turn and block, how many up to it must be computed; and which queries see any key.

    The rows and heads stay apart until the loop is over, so that it has no collective.
    """
    hides_nothing = mask.term.op == "constant" and mask.term.detail.all()
    bias = None if bias is None or hides_nothing else ops.stop_gradient(bias)
    given = [*mask.tensors, *([] if bias is None else [bias])]
    rows = rows if any(x.shape[0] > 1 for x in given) else 1
    heads = max([1, *(x.shape[HEADS] for x in given)])

    def step(number: Tensor, needed: Tensor, sees_any: Tensor) -> tuple[Tensor, ...]:
        span = queries.span(number)

        def cut(array: Tensor) -> Tensor:
            return for_rows(span.of(array, QUERIES), rows)

        allowed = mask.evaluate(mask.term, cut)
        by_key, by_query = ops.any(allowed, QUERIES), ops.any(allowed, KEYS, keepdims=True)
        if bias is not None:
            # If a query's keys all have a bias as low as a masked score, the masked keys count.
            is_above = ops.cast(cut(bias), wide(bias)) > kernels.current().MASKED_SCORE / 2
            is_sunk = by_query & ~ops.any(allowed & is_above, KEYS, keepdims=True)
            by_key = by_key | ops.any(is_sunk, QUERIES)
        by_key = ops.broadcast_to(by_key, (rows, heads, turns * keys.length))
        by_key = ops.reshape(by_key, (rows, heads, turns, keys.length))
        by_key = ops.pad(by_key, [*[(0, 0)] * 3, (0, -keys.length % keys.size)])
        by_block = ops.any(ops.reshape(by_key, (rows, heads, turns, 1, keys.parts, keys.size)), -1)
        by_query = ops.broadcast_to(by_query, (rows, heads, span.size, 1))
        needed = _update(needed, [0, 0, 0, number, 0], by_block)
        return number + 1, needed, span.put(sees_any, QUERIES, by_query)

    shapes = (turns, queries.parts, keys.parts), (queries.length, 1)
    start = [ops.zeros((rows, heads, *shape), "bool") for shape in shapes]
    needed, sees_any = repeat(queries.parts, step, start)
    needed = ops.reshape(ops.any(needed, (0, 1)), (turns, -1))
    return ops.cumsum(ops.cast(needed, "int32"), 1), sees_any


class _Loop(NamedTuple):
    """Inside it, the query heads are grouped by the key head that they share."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    ranks: Tensor
    mask: Mask
    scoring: Scoring
    ring: Ring | None
    # Where this turn's keys start in the mask and the bias.
    offset: Tensor = 0

    def forward(self, sees_any: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result, each query's highest score, and its softmax's denominator below that.

        In one log-sum-exp, a hugely negative score would round the denominator away.
        """

        def step(turn: _Loop, number: Tensor, sums: Tensor, peaks: Tensor, totals: Tensor) -> Any:
            here, there, scores, _, _ = turn._scores(number)
            old = here.of(peaks, 3)
            peak = ops.maximum(old, ops.max(scores, -1, keepdims=True))
            powers, fade = ops.exp(scores - peak), ops.exp(old - peak)
            total = here.of(totals, 3) * fade + ops.sum(powers, -1, keepdims=True)
            added = ops.einsum("bkgts,bskh->bkgth", powers, self._block(turn.value, there))
            sums = here.put(sums, 3, here.of(sums, 3) * fade + added)
            return number + 1, sums, here.put(peaks, 3, peak), here.put(totals, 3, total)

        (rows, length, _, width), dtype = self.query.shape, wide(self.query)
        zeros = [ops.zeros((rows, *self._heads, length, size), dtype) for size in (width, 1)]
        lowest = ops.full(zeros[1].shape, np.finfo(dtype).min, dtype)
        sums, peaks, totals = self._repeat(step, [zeros[0], lowest, zeros[1]])
        # A query that sees no key may have got nothing. One with only -inf gets NaN, as in Keras.
        totals = ops.where((totals == 0) & ~self._by_key_head(sees_any), 1, totals)
        result = ops.transpose(ops.cast(sums / totals, self.query.dtype), (0, 3, 1, 2, 4))
        return ops.reshape(result, self.query.shape), peaks, totals

    def backward(
        self, result: Tensor, peaks: Tensor, totals: Tensor, upstream: Tensor
    ) -> list[Tensor]:
        """The gradients by the query, the key, the value and any bias."""
        scale, cap = self.scoring

        def step(turn: _Loop, number: Tensor, *sums: Tensor) -> tuple[Tensor, ...]:
            by_q, by_k, by_v, *by_bias = sums
            here, there, scores, allowed, products = turn._scores(number)
            shares = ops.exp(scores - here.of(peaks, 3)) * (1 / here.of(totals, 3))
            given, mine = self._grouped(upstream, here), self._grouped(result, here)
            mean = ops.transpose(ops.sum(given * mine, -1, keepdims=True), (0, 2, 3, 1, 4))
            slopes = ops.einsum("btkgh,bskh->bkgts", given, self._block(turn.value, there))
            slopes = ops.where(allowed, shares * (slopes - mean), 0)
            by_bias = [_add_block(total, here, turn._met(there), slopes) for total in by_bias]
            slopes = slopes * (scale if cap is None else scale * (1 - ops.square(products / cap)))
            key, query = self._block(turn.key, there), self._grouped(self.query, here)
            by_block = ops.einsum("bkgts,bskh->btkgh", slopes, key)
            return (
                number + 1,
                here.add(by_q, 1, ops.reshape(by_block, (*query.shape[:2], *by_q.shape[2:]))),
                there.add(by_k, 1, ops.einsum("bkgts,btkgh->bskh", slopes, query)),
                there.add(by_v, 1, ops.einsum("bkgts,btkgh->bskh", shares, given)),
                *by_bias,
            )

        operands = [x for x in (self.query, self.key, self.value, self.bias) if x is not None]
        shapes = [tuple(x.shape) for x in operands]
        if self.bias is not None and 1 in shapes[3][QUERIES:]:
            # A vector's rows and heads stay apart, so that the loop has no collective.
            shapes[3] = self.query.shape[0], self.query.shape[2], *shapes[3][QUERIES:]
        sums = self._repeat(step, [ops.zeros(s, wide(self.query)) for s in shapes], (1, 2))
        pairs = zip(sums, operands, strict=True)
        return [ops.cast(_summed_to(total, x.shape), x.dtype) for total, x in pairs]

    def _repeat(
        self, step: Function, start: Sequence[Tensor], travelling: Sequence[int] = ()
    ) -> Sequence[Tensor]:
        """For each block of each turn. The values at the places `travelling` go with the keys."""

        def blocks(turn: _Loop, values: Sequence[Tensor]) -> Sequence[Tensor]:
            return repeat(turn.ranks[-1], functools.partial(step, turn), values)

        if (ring := self.ring) is None:
            return blocks(self._replace(ranks=self.ranks[0]), start)

        def turn(number: Tensor, key: Tensor, value: Tensor, *values: Tensor) -> Any:
            ranks, offset = ops.take(self.ranks, number, 0), number * key.shape[1]
            done = blocks(self._replace(key=key, value=value, ranks=ranks, offset=offset), values)
            moved = (ring.pass_on(x) if n in travelling else x for n, x in enumerate(done))
            return number + 1, ring.pass_on(key), ring.pass_on(value), *moved

        return repeat(ring.turns, turn, [self.key, self.value, *start])[2:]

    def _met(self, keys: _Span) -> _Span:
        """Where these keys are in the mask and the bias."""
        return keys._replace(start=keys.start + self.offset) if self.ring else keys

    def _scores(self, number: Tensor) -> tuple[_Span, _Span, Tensor, Tensor, Tensor]:
        """A block's queries and keys, its scores, which are not masked, and those without a bias.

        A masked score is Keras's, and one that belongs to another block is -inf.
        """
        queries, keys = _Blocks(self.query.shape[1]), _Blocks(self.key.shape[1])
        pair = ops.sum(ops.cast(self.ranks <= number, "int32"))
        here, there = queries.span(pair // keys.parts), keys.span(pair % keys.parts)
        blocks = self._grouped(self.query, here), self._block(self.key, there)
        scores = products = ops.einsum("btkgh,bskh->bkgts", *blocks) * self.scoring.scale
        if (cap := self.scoring.soft_cap) is not None:
            scores = products = ops.tanh(products / cap) * cap

        def cut(array: Tensor) -> Tensor:
            block = self._met(there).of(here.of(array, QUERIES), KEYS)
            return for_rows(block, self.query.shape[0])

        if self.bias is not None:
            scores = scores + ops.cast(self._by_key_head(cut(self.bias)), scores.dtype)
        allowed = self._by_key_head(self.mask.evaluate(self.mask.term, cut))
        is_own = ops.expand_dims(here.own, 1) & there.own
        if self.ring and self.ring.exists:
            is_own = is_own & self._by_key_head(self.mask.evaluate(self.ring.exists, cut))
        masked = ops.where(is_own, kernels.current().MASKED_SCORE, -np.inf)
        allowed = allowed & is_own
        scores = ops.where(allowed, scores, ops.cast(masked, scores.dtype))
        return here, there, scores, allowed, products

    def _by_key_head(self, array: Tensor) -> Tensor:
        """For one that has the scores' dimensions."""
        heads = self._heads if array.shape[HEADS] > 1 else (1, 1)
        return ops.reshape(array, (array.shape[0], *heads, *array.shape[QUERIES:]))

    @property
    def _heads(self) -> tuple[int, int]:
        return self.key.shape[2], self.query.shape[2] // self.key.shape[2]

    def _grouped(self, array: Tensor, span: _Span) -> Tensor:
        block = self._block(array, span)
        return ops.reshape(block, (*block.shape[:2], *self._heads, block.shape[3]))

    def _block(self, array: Tensor, span: _Span) -> Tensor:
        return ops.cast(span.of(array, 1), wide(array))


def _add_block(total: Tensor, here: _Span, there: _Span, slopes: Tensor) -> Tensor:
    """Adds a block's slopes to the gradient of a bias."""
    old = there.of(here.of(total, QUERIES), KEYS)
    slopes = ops.reshape(slopes, (slopes.shape[0], -1, here.size, there.size))
    starts = (s.start if total.shape[d] > 1 else 0 for d, s in ((QUERIES, here), (KEYS, there)))
    return _update(total, [0, 0, *starts], old + _summed_to(slopes, old.shape))


def _summed_to(array: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of `for_rows` and of broadcasting."""
    if spread := [d for d in range(1, 4) if array.shape[d] != shape[d]]:
        array = ops.sum(array, spread, keepdims=True)
    if array.shape[0] != shape[0]:
        array = ops.sum(ops.reshape(array, (shape[0], -1, *shape[1:])), 1)
    return array


def _update(array: Tensor, corner: Sequence[Tensor], part: Tensor) -> Tensor:
    corner = [ops.cast(x, "int32") for x in corner]
    return ops.reshape(ops.slice_update(array, corner, part), array.shape)  # TensorFlow forgets it
