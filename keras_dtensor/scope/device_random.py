"""Gives each device of a mirrored view its own part of one random array.

The seeds are the same on all devices, so each would otherwise draw the same values.
"""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from ..backends.aliases import DTypeLike, Function, Tensor
from .mirroring import running


def _by_shape(stock: Function) -> Function:
    def draw(shape: Any, *args: Any, **kwargs: Any) -> Tensor:
        if (device := running.device) is None:
            return stock(shape, *args, **kwargs)
        return device.peers.own(stock((device.peers.size(), *shape), *args, **kwargs))

    return draw


def _dropout(stock: Function) -> Function:
    def dropout(inputs: Tensor, rate: float, noise_shape: Any = None, seed: Any = None) -> Tensor:
        if (device := running.device) is None:
            return stock(inputs, rate, noise_shape, seed)
        shape = tuple(inputs.shape)
        if noise_shape is not None:
            pairs = zip(reversed(noise_shape), reversed(shape), strict=False)
            shape = tuple(size if noise is None else noise for noise, size in pairs)[::-1]
        scales = device.peers.own(
            stock(ops.ones((device.peers.size(), *shape), inputs.dtype), rate, None, seed)
        )
        return ops.where(scales > 0, inputs * scales, ops.zeros_like(inputs))

    return dropout


def _categorical(stock: Function) -> Function:
    def categorical(
        logits: Tensor, num_samples: int, dtype: DTypeLike = "int32", seed: Any = None
    ) -> Tensor:
        if running.device is None:
            return stock(logits, num_samples, dtype, seed)
        rows, classes = logits.shape
        unit = keras.random.uniform((rows, num_samples, classes), 1e-20, dtype="float32", seed=seed)
        scores = ops.cast(logits, "float32")[:, None] - ops.log(-ops.log(unit))
        return ops.cast(ops.argmax(scores, axis=-1), dtype)

    return categorical


_SHAPED = ("normal", "truncated_normal", "uniform", "randint", "gamma", "binomial", "beta")
WRAPPERS = dict.fromkeys(_SHAPED, _by_shape) | {"dropout": _dropout, "categorical": _categorical}
