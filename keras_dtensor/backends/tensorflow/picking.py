"""A gradient for `take_along_axis` that keeps rows and tokens apart.

TensorFlow's own scatters into the flattened array, which no tile or micro-batch can be cut from.
"""

from __future__ import annotations

import tensorflow as tf

from ..aliases import Function, Tensor, Tree
from ..protocols import tracing


def picker(stock: Function) -> Function:
    def take_along_axis(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
        if tracing.current is None or axis is None or not _picks_one(x, indices, axis):
            return stock(x, indices, axis=axis)

        @tf.custom_gradient
        def picked(given: tf.Tensor) -> tuple[Tree, Function]:
            def backward(upstream: Tensor) -> Tensor:
                size, shape = x.shape[axis], [1] * x.shape.rank
                shape[axis] = size
                hits = tf.cast(indices, tf.int32) % size == tf.reshape(tf.range(size), shape)
                return tf.where(hits, tf.convert_to_tensor(upstream), tf.zeros((), x.dtype))

            return stock(given, indices, axis=axis), backward

        return picked(x)

    return take_along_axis


def _picks_one(x: Tensor, indices: Tensor, axis: int) -> bool:
    """Whether there is one index for each vector along `axis`, as for a token's label."""
    if not all(isinstance(t, tf.Tensor) and t.shape.is_fully_defined() for t in (x, indices)):
        return False
    shape = x.shape.as_list()
    if not x.dtype.is_floating or not -len(shape) <= axis < len(shape):
        return False
    shape[axis] = 1
    return bool(indices.shape == shape)
