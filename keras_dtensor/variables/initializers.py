"""Runs Keras initialisers one shard at a time.

The initialiser is called once with `keras.random` answering in descriptions instead of arrays.
The described array is a grid of tiles, each with its own NumPy stream, so every value depends on
the seed and its global position, and never on the mesh.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import keras
import numpy as np

from .. import cluster
from ..backends.aliases import DTypeLike, Function, InitializerLike
from ..backends.storage import transfer
from ..context import Local
from ..sharding import blocks
from ..sharding.blocks import Shard, Source
from ..sharding.layout import Index, Shape

TILE_SIZE = 2**16
LARGE_BYTES = 2**26
DRAWN_FUNCTIONS = ("normal", "truncated_normal", "uniform")


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """A random array that has not been made: `scale * sample + offset`."""

    kind: str
    shape: Shape
    seed: Any
    scale: float
    offset: float

    def _with(self, number: float, scale: Function, offset: Function) -> Draw:
        if not isinstance(number, Real):
            return NotImplemented
        return dataclasses.replace(
            self, scale=scale(self.scale, number), offset=offset(self.offset, number)
        )

    def __mul__(self, number: float) -> Draw:
        return self._with(number, operator.mul, operator.mul)

    def __truediv__(self, number: float) -> Draw:
        return self._with(number, operator.truediv, operator.truediv)

    def __add__(self, number: float) -> Draw:
        return self._with(number, lambda scale, _: scale, operator.add)

    def __sub__(self, number: float) -> Draw:
        return self._with(number, lambda scale, _: scale, operator.sub)

    __rmul__ = __mul__
    __radd__ = __add__


# What the initialiser that is being described has drawn.
_draws: Local[list[Draw] | None] = Local(None)


def describing(kind: str, stock: Function) -> Function:
    """A replacement for `keras.random.<kind>` that gives a `Draw` to `source_for`."""

    def uniform(
        shape: Shape,
        minval: float = 0,
        maxval: float = 1,
        dtype: DTypeLike = None,
        seed: Any = None,
    ) -> Draw:
        return Draw(kind, tuple(shape), seed, float(maxval - minval), float(minval))

    def normal(
        shape: Shape, mean: float = 0, stddev: float = 1, dtype: DTypeLike = None, seed: Any = None
    ) -> Draw:
        return Draw(kind, tuple(shape), seed, float(stddev), float(mean))

    describe: Callable[..., Draw] = uniform if kind == "uniform" else normal

    def draw(*args: Any, **kwargs: Any) -> Any:
        if _draws.value is None:
            return stock(*args, **kwargs)
        _draws.value.append(describe(*args, **kwargs))
        return _draws.value[-1]

    return draw


def source_for(
    initializer: InitializerLike, path: str, shape: Shape, dtype: np.dtype, split: bool
) -> Source:
    """The blocks of the array that `initializer` stands for."""
    constant = _constant(initializer)
    if constant is not None:
        cluster.announce(f"making a variable of shape {shape} that is {constant}")
        # A view, so that only the device's copy takes memory.
        return lambda index: np.broadcast_to(np.full((), constant, dtype), blocks.extent(index))

    value = None
    draws: list[Draw] = []
    # It fails if it computes with a Draw; a fault of its own shows on the second call.
    with _draws.set_to(draws), contextlib.suppress(Exception):
        value = initializer(shape, dtype=dtype.name)
    if isinstance(value, Draw) and value.shape == shape:
        seed = cluster.of_process_0(f"making a variable of shape {shape}", _seed_words(value.seed))
        return functools.partial(_drawn_block, value, seed, dtype)

    if draws or value is None:
        value = initializer(shape, dtype=dtype.name)
    if split and math.prod(shape) * dtype.itemsize >= LARGE_BYTES:
        name = getattr(initializer, "__name__", type(initializer).__name__)
        warnings.warn(
            f"{path} {shape} is made whole before it is split, because its initialiser ({name}) "
            "can't give one shard. A normal, uniform or constant initialiser can.",
            stacklevel=2,
        )
    own = blocks.from_array(np.broadcast_to(keras.ops.convert_to_numpy(value), shape), dtype)
    return transfer.as_in_process_0(shape, dtype, own)


def _constant(initializer: InitializerLike) -> Any:
    kind = type(initializer)
    if kind is keras.initializers.Constant and isinstance(initializer.value, Real):
        return initializer.value
    return {keras.initializers.Zeros: 0, keras.initializers.Ones: 1}.get(kind)


def _seed_words(seed: Any) -> list[int]:
    if isinstance(seed, keras.random.SeedGenerator):
        seed = keras.ops.convert_to_numpy(seed.next())
    elif seed is None:
        seed = keras.ops.convert_to_numpy(keras.random.randint((2,), 0, 2**31 - 1))
    return [int(word) % 2**64 for word in np.ravel(seed)]


def _drawn_block(draw: Draw, seed: list[int], dtype: np.dtype, index: Index) -> np.ndarray:
    tile = list(draw.shape)
    while math.prod(tile) > TILE_SIZE:
        longest = tile.index(max(tile))
        tile[longest] = -(-tile[longest] // 2)
    precision = np.float64 if dtype == np.float64 else np.float32

    def make(position: tuple[int, ...]) -> np.ndarray:
        stream = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=position))
        values = _sample(stream, draw.kind, math.prod(tile), precision)
        return (values * precision(draw.scale) + precision(draw.offset)).reshape(tile)

    if 0 in tile:
        return np.empty(blocks.extent(index), dtype)
    ranges = [range(i.start // n, -(-i.stop // n)) for i, n in zip(index, tile, strict=True)]
    tiles = (
        Shard(
            tuple(slice(p * n, (p + 1) * n) for p, n in zip(position, tile, strict=True)),
            functools.partial(make, position),
        )
        for position in itertools.product(*ranges)
    )
    return blocks.assemble(index, dtype, tiles)


def _sample(stream: np.random.Generator, kind: str, count: int, precision: Any) -> np.ndarray:
    if kind == "uniform":
        return stream.random(count, precision)
    values = stream.standard_normal(count, precision)
    if kind == "truncated_normal":
        outside = np.flatnonzero(np.abs(values) > 2)
        while outside.size:
            values[outside] = stream.standard_normal(outside.size, precision)
            outside = outside[np.abs(values[outside]) > 2]
    return values
