"""Reads some rows of a stored matrix under DTensor, whose own gather would first join it."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from ....sharding.layout import names_in
from ..stores import VisibleStore


class StoredRows:
    """Stands in for the value of a matrix that a step only gathers from."""

    def __init__(self, stored: tf.Tensor, store: VisibleStore) -> None:
        self.shape = tf.TensorShape(store.spec.shape)
        self._stored, self._layout = stored, store.layout

    def gather(self, indices: tf.Tensor) -> tf.Tensor:
        """Every device picks from its shard, and the sum over the devices keeps the owner's."""
        layout, (_, width) = self._layout, self.shape
        names = names_in(layout.axes[0])
        grid = [layout.mesh.shape[name] for name in names]
        height = layout.shard_shape(tuple(self.shape))[0]
        across = self._stored.shape[max(len(grid), 1) :].as_list()
        ids = tf.reshape(indices, [indices.shape.num_elements()])
        shards = tf.reshape(self._stored, [*grid, height, *across])
        rows = tf.raw_ops.GatherV2(params=shards, indices=ids % height, axis=len(grid))
        if grid:
            ones = [1] * len(across)
            owners = tf.reshape(ids // height, [*[1] * len(grid), ids.shape[0], *ones])
            devices = np.arange(math.prod(grid)).reshape(*grid, 1, *ones)
            own = tf.equal(owners, tf.constant(devices, ids.dtype))
            nothing = tf.zeros([1] * rows.shape.rank, rows.dtype)
            rows = tf.reduce_sum(tf.where(own, rows, nothing), list(range(len(grid))))
        rows = tf.reshape(rows, [ids.shape[0], math.prod(across)])
        if rows.shape[1] != width:
            rows = tf.slice(rows, [0, 0], [ids.shape[0], width])
        return tf.reshape(rows, [*indices.shape, width])
