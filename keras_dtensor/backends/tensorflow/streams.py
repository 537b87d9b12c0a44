"""Random ops as elementwise functions of a seed and each value's global position.

TensorFlow's own random ops are not split by XLA, and under DTensor they depend on the layout.
These give both engines one stream, and each device computes only its part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_BITS = 23  # so that every (n + 0.5) / 2**_BITS is a float32


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _mix(x: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser, a bijection on 32-bit words."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, None)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, _word(shift)))
        x = x if factor is None else x * _word(factor)
    return x


def words_of(seed: tf.Tensor) -> list[tf.Tensor]:
    return [tf.cast(tf.cast(word, tf.int64), tf.uint32) for word in tf.unstack(seed, 2)]


def _hash(first: Any, second: Any, row: tf.Tensor, column: tf.Tensor, salt: int = 0) -> tf.Tensor:
    """Random words. Rows and columns are hashed apart, so only one round is of full size."""
    key = _mix(_mix(first + _word(0x9E3779B9)) + second)
    other = _mix(_mix(second + _word(0x7F4A7C15 + salt)) + first)
    by_row, by_column = _mix(_mix(row + key) + other), _mix(_mix(column + other) * _word(3) + key)
    return _mix(tf.bitwise.bitwise_xor(by_row, by_column))


def _bits(seed: tf.Tensor, shape: Sequence[int], salt: int = 0) -> tf.Tensor:
    def along(dimension: int) -> tf.Tensor:
        sizes = [size if d == dimension else 1 for d, size in enumerate(shape)]
        return tf.constant(np.arange(shape[dimension], dtype=np.uint32).reshape(sizes))

    row = _word(0)
    for dimension in range(len(shape) - 1):
        row = row * _word(shape[dimension]) + along(dimension)
    column = along(len(shape) - 1) if shape else _word(0)
    first, second = words_of(seed)
    return _hash(first, second, row, column, salt)


def _unit(words: tf.Tensor, bits: int = _BITS) -> tf.Tensor:
    """Multiples of 2**-bits in [0, 1), as float32."""
    top = tf.bitwise.right_shift(words, _word(32 - bits))
    return tf.cast(tf.cast(top, tf.int32), tf.float32) * 2.0**-bits


def _open_unit(seed: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return _unit(_bits(seed, shape)) + 2.0 ** -(_BITS + 1)


def _as_uniform(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    # Fewer bits for a narrow type, or the cast would round some values up to 1.
    return tf.cast(_unit(words, {tf.bfloat16: 8, tf.float16: 11}.get(dtype, _BITS)), dtype)


def uniform(seed: tf.Tensor, shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    return _as_uniform(_bits(seed, shape), dtype)


def uniform_at(*given: Any, dtype: tf.DType) -> tf.Tensor:
    """Return entries of `uniform`'s array, given the seed's words, their rows and their columns."""
    return _as_uniform(_hash(*given), dtype)


def normal(seed: tf.Tensor, shape: Sequence[int], dtype: tf.DType, bound: float = math.inf) -> Any:
    centred = (2 * _open_unit(seed, shape) - 1) * math.erf(bound / math.sqrt(2))
    return tf.cast(math.sqrt(2) * tf.math.erfinv(centred), dtype)


def words(seed: tf.Tensor, shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    """Integers over the whole range of `dtype`."""
    low = _bits(seed, shape)
    if dtype.size <= 4:
        return tf.cast(low, dtype)
    high = tf.cast(_bits(seed, shape, salt=1), tf.int64) * 2**32
    return tf.cast(high + tf.cast(low, tf.int64), dtype)


def integers(seed: tf.Tensor, shape: Sequence[int], low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    start = tf.cast(low, tf.int64)
    offset = tf.math.floormod(words(seed, shape, tf.int64), tf.cast(high, tf.int64) - start)
    return tf.cast(start + offset, low.dtype)


def gumbel(seed: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return -tf.math.log(-tf.math.log(_open_unit(seed, shape)))


def gamma(seed: tf.Tensor, shape: Sequence[int], alpha: tf.Tensor) -> tf.Tensor:
    """Marsaglia and Tsang's method, with a fixed number of tries so that it stays elementwise.

    Each try succeeds more than 95% of the time, so eight all fail about once in 10**10 values.
    """
    dtype, alpha = alpha.dtype, tf.broadcast_to(tf.cast(alpha, tf.float32), shape)
    d = tf.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    offsets = iter(tf.constant([n * 0x10001, 0], seed.dtype) for n in range(1, 18))
    sample = d
    for _ in range(8):
        x = normal(seed + next(offsets), shape, tf.float32)
        v = tf.maximum(1 + x * tf.math.rsqrt(9 * d), 1e-10) ** 3
        bound = x * x / 2 + d - d * v + d * tf.math.log(v)
        sample = tf.where(
            tf.math.log(_open_unit(seed + next(offsets), shape)) < bound, d * v, sample
        )
    boost = _open_unit(seed + next(offsets), shape) ** (1 / alpha)
    return tf.cast(tf.where(alpha < 1, sample * boost, sample), dtype)
