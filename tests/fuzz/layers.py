"""Layers of the kinds that users write, and weights that are the same however a model is made."""

import keras
import numpy as np
from keras import ops

registered = keras.saving.register_keras_serializable("fuzz")


@registered
class Drawn(keras.initializers.Initializer):
    """Unlike Keras's initialisers, it gives the same values inside a distribution's scope."""

    def __call__(self, shape, dtype=None):
        shape = tuple(shape)
        return np.random.default_rng(shape).normal(0, 0.3, shape).astype("float32")

    def get_config(self):
        return {}


class Masked(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def compute_output_shape(self, input_shape):
        return input_shape


@registered
class Counter(Masked):
    """Assigns its weights in every call, and its output depends on them."""

    def build(self, input_shape):
        self.calls = self.add_weight((), "zeros", "int32", trainable=False, name="calls")
        self.level = self.add_weight(input_shape[-1:], "zeros", trainable=False, name="level")

    def call(self, x):
        self.calls.assign_add(1)
        self.level.assign(0.5 * self.level + 0.5 * ops.stop_gradient(ops.mean(x, (0, 1))))
        return x - self.level + 0.05 * ops.cast(self.calls, x.dtype)


@registered
class Penalty(Masked):
    """Adds a loss that is no sum over the rows."""

    def call(self, x):
        self.add_loss(0.3 * ops.sum(ops.square(ops.mean(x, (0, 1)))))
        return x


@registered
class Contrast(Masked):
    """Each row's output depends on the other rows, and on their order."""

    def call(self, x):
        return x - 0.5 * ops.mean(x, 0, keepdims=True) + 0.25 * ops.flip(x, 0)


@registered
class Tied(Masked):
    """Uses one kernel twice, the second time transposed."""

    def build(self, input_shape):
        self.kernel = self.add_weight((input_shape[-1], 6), Drawn(), name="kernel")

    def call(self, x):
        return ops.matmul(ops.tanh(ops.matmul(x, self.kernel)), ops.transpose(self.kernel))


@registered
class Residual(Masked):
    """A block that may differ from its neighbours in a Python number, or in a dropout's seed."""

    def __init__(self, scale, seed=None, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.seed = scale, seed
        self.dropout = None if seed is None else keras.layers.Dropout(0.3, seed=seed)

    def build(self, input_shape):
        self.dense = keras.layers.Dense(
            input_shape[-1], "tanh", kernel_initializer=Drawn(), name="dense"
        )
        self.dense.build(input_shape)

    def call(self, x, training=False):
        own = self.dense(x)
        return x + self.scale * (self.dropout(own, training=training) if self.dropout else own)

    def get_config(self):
        return super().get_config() | {"scale": self.scale, "seed": self.seed}


@registered
class BiasedAttention(Masked):
    """Causal, with a trained bias for each head and pair of places, or for each head and key."""

    def __init__(self, by_pairs, **kwargs):
        super().__init__(**kwargs)
        self.by_pairs = by_pairs

    def build(self, input_shape):
        _, length, width = input_shape
        self.kernel = self.add_weight((width, 2, width), Drawn(), name="kernel")
        shape = 2, length if self.by_pairs else 1, length
        self.offsets = self.add_weight(shape, Drawn(), name="offsets")

    def call(self, x):
        query = ops.einsum("btw,wnh->btnh", x, self.kernel)
        shared, bias = ops.stack([x, -x], 2), ops.expand_dims(self.offsets, 0)
        return ops.mean(ops.dot_product_attention(query, shared, shared, bias, is_causal=True), 2)

    def get_config(self):
        return super().get_config() | {"by_pairs": self.by_pairs}


@registered
class DenseEmbedding(keras.layers.Embedding):
    """Sums the gradients of a repeated id, as a table does. On TensorFlow, Keras does not."""

    def call(self, ids):
        return ops.matmul(ops.one_hot(ids, self.input_dim), self.embeddings)


@registered
class WrittenAttention(Masked):
    """Causal and soft-capped, by two products and a softmax."""

    def build(self, input_shape):
        width = input_shape[-1]
        self.kernel = self.add_weight((width, 2, width), Drawn(), name="kernel")

    def call(self, x):
        query, shared = ops.einsum("btw,wnh->btnh", x, self.kernel), ops.stack([x, -x], 2)
        scores = 2 * ops.tanh(ops.einsum("btnh,bsnh->bnts", query, shared) / 2)
        places = ops.arange(x.shape[1])
        weights = ops.softmax(ops.where(places[:, None] >= places, scores, -1e9))
        return ops.mean(ops.einsum("bnts,bsnh->btnh", weights, shared), 2)


class _Reader(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(
            2, 3, use_bias=False, kernel_initializer=Drawn(), name="attention"
        )

    def build(self, shapes):
        self.attention.build(shapes["tokens"], shapes["tokens"])

    def call(self, inputs):
        x, mask = inputs["tokens"], inputs["padding_mask"]
        return x + self.attention(x, x, attention_mask=mask[:, None])


@registered
class TwoDocuments(Masked):
    """A row's first token is a document, and the rest another. Unless `packs`, each goes alone."""

    def __init__(self, packs, **kwargs):
        super().__init__(**kwargs)
        self.packs, self.reader = packs, _Reader(name="reader")

    def build(self, input_shape):
        self.reader.build({"tokens": input_shape})

    def call(self, x):
        x, ones = 0.9 * x, ops.ones_like(x[..., 0], "int32")  # the product has no Keras mask
        if self.packs:
            ids = ones + ops.minimum(ops.arange(x.shape[1]), 1)
            return self.reader({"tokens": x, "document_ids": ids})
        parts = slice(0, 1), slice(1, None)
        alone = ({"tokens": x[:, own], "padding_mask": ones[:, own] > 0} for own in parts)
        return ops.concatenate(list(map(self.reader, alone)), 1)

    def get_config(self):
        return super().get_config() | {"packs": self.packs}
