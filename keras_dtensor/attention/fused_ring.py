"""The fused kernel round a ring: a call for each turn, and their softmaxes joined.

Between two stripes a causal mask is causal again, if the queries that meet a later stripe are moved
up by one place. A window shrinks by the number of stripes. The backward kernel is given the joined
result and log-sum-exp, with which it yields a turn's share of the gradients.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from ..backends import attention as kernels
from ..backends.aliases import Function, Tensor
from ..backends.attention import Band
from ..shortcuts import last, repeat
from .split import Exchange


def attend(
    exchange: Exchange,
    again: Callable[[], None],
    *operands: Tensor,
    scale: float,
    is_causal: bool,
    local_window_size: tuple[int, int] | None,
    query_seq_lengths: Tensor = None,
    key_value_seq_lengths: Tensor = None,
) -> Tensor:
    """In place of `Kernels.fused`. It needs no lengths of the queries: one without a key gets 0."""
    (rows, queries, *_), keys = operands[0].shape, operands[1].shape[1]
    band = Band(scale, is_causal, local_window_size[0] if local_window_size else None)

    @ops.custom_gradient
    def attention(*given: Tensor) -> Any:
        ring = _Ring(exchange, band, *map(ops.stop_gradient, given))
        kept = ring.forward()

        def gradients(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            slopes = ring.backward(*map(ops.stop_gradient, (*kept, upstream)))
            return *(last(again, slope, upstream, *given[:3]) for slope in slopes), None

        return kept[0], gradients

    ends = (
        ops.full((rows,), keys, "int32") if key_value_seq_lengths is None else key_value_seq_lengths
    )
    result = attention(*map(exchange.to_heads, operands), ops.reshape(ends, (rows, 1, 1, 1)))
    return exchange.to_tokens(result, queries)


class _Turn(NamedTuple):
    """What the kernel is told in one turn. The queries are in the places where it gets them."""

    band: Band
    query_ends: Tensor
    key_ends: Tensor
    is_moved: Tensor
    sees_any: Tensor

    def given(self, array: Tensor) -> Tensor:
        if self.band.is_causal:
            moved = ops.pad(array[:, 1:], [(0, 0), (0, 1), (0, 0), (0, 0)])
            array = ops.where(self.is_moved, moved, array)
        return ops.where(self.sees_any, array, 0)

    def taken(self, array: Tensor, otherwise: float = 0) -> Tensor:
        """Undoes `given`, in float32."""
        array = ops.where(self.sees_any, ops.cast(array, "float32"), otherwise)
        if not self.band.is_causal:
            return array
        moved = ops.pad(array[:, :-1], [(0, 0), (1, 0), (0, 0), (0, 0)], constant_values=otherwise)
        return ops.where(self.is_moved, moved, array)


class _Ring(NamedTuple):
    exchange: Exchange
    band: Band
    query: Tensor
    key: Tensor
    value: Tensor
    # How many keys each row has, in all its stripes.
    ends: Tensor

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result, and the log-sum-exp of each query's scores."""
        pass_on = self.exchange.pass_on

        def step(
            turn: _Turn, _: Tensor, key: Tensor, value: Tensor, total: Tensor, old: Tensor
        ) -> Any:
            kernel = kernels.current().fused_part
            part, own = self._call(kernel, turn, turn.given(self.query), key, value)
            part, own = turn.taken(part), turn.taken(own, -math.inf)
            new = ops.logaddexp(old, own)
            total = total * ops.exp(old - new) + part * ops.exp(own - new)
            return pass_on(key), pass_on(value), total, new

        lowest = ops.full((*self.query.shape[:3], 1), np.finfo("float32").min, "float32")
        start = map(self.exchange.by_heads, (ops.zeros(self.query.shape, "float32"), lowest))
        *_, total, log_sums = self._repeat(step, list(start))
        return ops.cast(total, self.query.dtype), log_sums

    def backward(self, result: Tensor, log_sums: Tensor, upstream: Tensor) -> list[Tensor]:
        """The gradients by the keys and the values travel with them, and so come home."""
        pass_on, operands = self.exchange.pass_on, (self.query, self.key, self.value)

        def step(turn: _Turn, number: Tensor, key: Tensor, value: Tensor, *sums: Tensor) -> Any:
            query, *more = map(turn.given, (self.query, result, log_sums, upstream))
            kernel = kernels.current().fused_part_gradients
            by_query, *slopes = self._call(kernel, turn, query, key, value, *more)
            is_real = _places(key) < self._key_ends(number, key)
            slopes = [ops.where(is_real, ops.cast(x, "float32"), 0) for x in slopes]
            travelling = key, value, sums[1] + slopes[0], sums[2] + slopes[1]
            key, value, *slopes = map(pass_on, travelling)
            return key, value, sums[0] + turn.taken(by_query), *slopes

        zeros = [self.exchange.by_heads(ops.zeros(x.shape, "float32")) for x in operands]
        _, _, by_query, *slopes = self._repeat(step, zeros)
        if skipped := self.exchange.stripes.parts - self._windows().total():
            slopes = [pass_on(x, skipped) for x in slopes]
        return [ops.cast(x, self.query.dtype) for x in (by_query, *slopes)]

    def _windows(self) -> collections.Counter[int | None]:
        """How many turns in a row have each window. Turns wholly outside it are left out."""
        count, before = self.exchange.stripes.parts, self.band.before
        if before is None:
            return collections.Counter({None: count})
        return collections.Counter((before - n) // count for n in range(min(count, before + 1)))

    def _repeat(self, step: Function, start: Sequence[Tensor]) -> Sequence[Tensor]:
        def numbered(band: Band, first: int, number: Tensor, *values: Tensor) -> Any:
            return number + 1, *step(self._turn(band, first + number), first + number, *values)

        values, first = [self.key, self.value, *start], 0
        for before, count in self._windows().items():
            body = functools.partial(numbered, self.band._replace(before=before), first)
            values, first = list(repeat(count, body, values)), first + count
        return values

    def _turn(self, band: Band, number: Tensor) -> _Turn:
        """The kernel gets no query without a key."""
        length, real = self.query.shape[1], self._key_ends(number, self.query)
        key_ends, is_moved = ops.maximum(real, 1), self._stripes(self.query) < number
        query_ends = ops.minimum(
            key_ends + (length if band.before is None else band.before), length
        )
        sees_any = (real > 0) & (_places(self.query) < query_ends)
        if band.is_causal:
            sees_any = sees_any & ~(is_moved & (_places(self.query) == length - 1))
        return _Turn(band, query_ends, key_ends, is_moved, sees_any)

    def _key_ends(self, number: Tensor, array: Tensor) -> Tensor:
        """For each row, and each of this array's heads, how many keys it meets in a turn."""
        count = self.exchange.stripes.parts
        return (self.ends - (self._stripes(array) - number) % count + count - 1) // count

    def _stripes(self, array: Tensor) -> Tensor:
        numbers = self.exchange.stripes.numbers(array.shape[2])
        return ops.convert_to_tensor(numbers.reshape(1, 1, -1, 1))

    def _call(self, kernel: Function, turn: _Turn, *operands: Tensor) -> Sequence[Tensor]:
        def on_device(*shards: Tensor) -> Sequence[Tensor]:
            query_ends, key_ends = (x[:, 0, 0, 0] for x in shards[-2:])  # it has one stripe
            return tuple(kernel(turn.band, query_ends, key_ends, *shards[:-2]))

        given = *operands, turn.query_ends, turn.key_ends
        places, over = [2] * len(given), self.exchange.axes
        return tuple(kernels.current().per_device(on_device, places, *given, over=over))


def _places(array: Tensor) -> Tensor:
    return ops.reshape(ops.arange(array.shape[1], dtype="int32"), (1, -1, 1, 1))
