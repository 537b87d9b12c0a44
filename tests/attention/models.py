"""Attention under the masks that people write, on sequences just long enough for many blocks."""

import keras
import numpy as np
from keras import ops

from ..support import normal

LENGTH, WIDTH = 11, 8
RULES = {"query/kernel": (None, "model", None), "out/kernel": ("model", None, None)}
# No padding, some at the end, at the start, holes, nothing but padding, and one token.
PADDINGS = np.array(
    [
        list(map(int, row))
        for row in ("1" * 11, "11111100000", "00001111111", "01101001110", "0" * 11, "10000000000")
    ],
    "int32",
)


def _indices(ids, dtype="int32"):
    positions = ops.arange(ids.shape[1], dtype=dtype)
    return positions[:, None], positions[None, :]


def _causal(ids):
    i, j = _indices(ids, "float32")
    return ops.broadcast_to(ops.expand_dims(i >= j, 0), (ops.shape(ids)[0], *[ids.shape[1]] * 2))


def as_llama(ids):
    return ops.cast(ops.minimum(ops.expand_dims(ids, 1), _causal(ids)), "bool")[:, None]


def as_mistral(ids):
    i, j = _indices(ids)
    near = ops.minimum(_causal(ids), ops.cast(i < j + 3, "int32"))
    return ops.cast(ops.minimum(ops.expand_dims(ids, 1), near), "bool")[:, None]


def as_keras(ids):
    ones, kept = ops.ones((1, ids.shape[1], ids.shape[1]), "int32"), ids > 0
    causal = ops.greater_equal(ops.cumsum(ones, -2), ops.cumsum(ones, -1))
    return ops.expand_dims(kept[:, :, None] & kept[:, None] & causal, 1)


def both_ways(ids):
    ones = ops.ones((ids.shape[1],) * 2, "int32")
    return ops.cast(ops.tril(ones, 2) * ops.transpose(ops.tril(ones, 3)), "bool")


# Each with what the plan should say of it.
MASKS = {
    "llama": (as_llama, "causal, padding"),
    "mistral": (as_mistral, "causal, window, padding"),
    "keras": (as_keras, "causal, padding"),
    "both_ways": (both_ways, "window"),
    "numpy": (lambda ids: np.tri(ids.shape[1], dtype=bool), "causal"),
    "keys": (lambda ids: ops.cast(ids, "bool")[:, None, None], "padding"),
    "packed": (lambda ids: ops.equal(ids[:, None, :, None], ids[:, None, None]), "another pattern"),
    "none": (lambda ids: None, "none"),
    "product": (
        lambda ids: ops.einsum("bt,bs->bts", *[ops.cast(ids, "float32")] * 2)[:, None] > 0,
        "dense",
    ),
}


def _additive(low):
    return lambda ids, table: ops.where(ids[:, None, None] > 0, table[0, 0], low)


def _relative(ids, table):
    i, j = _indices(ids)
    return ops.transpose(ops.take(table, ops.clip(j - i + 2, 0, 4), 0), (2, 0, 1))[None]


def _by_pairs(ids, table):
    return ops.take(table[:, 0], ids[:, None, :, None] + 2 * ids[:, None, None], 0)


# Each is made from the ids and a weight of shape (5, heads), so that it has a gradient.
BIASES = {
    "alibi": lambda ids, table: table[0][:, None, None] * _indices(ids, "float32")[1],
    "relative": _relative,
    "by_pairs": _by_pairs,
    "additive": _additive(-1e9),
    "lowest": _additive(np.finfo("float32").min),
    "infinite": _additive(-np.inf),
    "square_additive": lambda ids, table: (
        _relative(ids, table) + ops.where(ids[:, None, :, None] > 0, 0, -1e9)
    ),
}


class Attend(keras.Layer):
    def __init__(self, mask, width=4, bias=None, around=None, heads=(4, 2), **options):
        super().__init__(name="attend", dtype=options.pop("dtype", None))
        self.mask, self.bias, self.around, self.options = mask, bias, around, options
        if bias:
            self.table = self.add_weight((5, heads[0]), keras.initializers.RandomNormal(0, 0.4, 1))

        def dense(name, equation, shape):
            start = keras.initializers.RandomNormal(0, 0.4, len(name))
            given = {"kernel_initializer": start, "name": name, "dtype": self.dtype_policy}
            return keras.layers.EinsumDense(equation, (None, *shape), **given)

        names = {"query": heads[0], "key": heads[1], "values": heads[1]}
        self.inward = [dense(name, "btw,wnh->btnh", (n, width)) for name, n in names.items()]
        self.out = dense("out", "btnh,nhw->btw", (WIDTH,))

    def build(self, x_shape):
        for layer in self.inward:
            layer.build(x_shape)
        self.out.build(self.inward[0].compute_output_shape(x_shape))

    def compute_output_shape(self, x_shape):
        return x_shape

    def call(self, x, ids):
        def attend(ids, *given):
            more = {"bias": BIASES[self.bias](ids, self.table)} if self.bias else {}
            return ops.dot_product_attention(*given, mask=self.mask(ids), **more, **self.options)

        given = ids, *(layer(x) for layer in self.inward)
        return self.out(self.around(attend, *given) if self.around else attend(*given))


def attending(name, length=LENGTH, kind=keras.Model, **options):
    x, ids = keras.Input((length, WIDTH)), keras.Input((length,), dtype="int32")
    model = kind([x, ids], Attend(MASKS[name][0], **options)(x, ids))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def data(ids=PADDINGS):
    return [normal(*ids.shape, WIDTH), ids], normal(*ids.shape, WIDTH, seed=1)
