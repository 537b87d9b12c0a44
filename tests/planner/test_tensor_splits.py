"""The tensor-parallel splits of blocks that are not plain transformers, from dry runs."""

import keras
import pytest
from keras import layers, ops

import keras_dtensor as kd

from ..parallel.test_hybrid import computed, hybrid


def splits(inputs, outputs):
    batch = keras.KerasTensor((4, *inputs.shape[1:]), inputs.dtype)
    return computed(kd.plan(keras.Model(inputs, outputs), hybrid(), (batch,)))


def attend(query, key, value, bias=0.0):
    scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", query, key) + bias)
    return ops.reshape(ops.einsum("bhqk,bkhd->bqhd", scores, value), (-1, 6, 32))


def test_a_fused_projection_is_split_though_its_columns_are_not_heads():
    x = keras.Input((6, 32))
    fused = ops.reshape(layers.Dense(96, use_bias=False, name="a")(x), (-1, 6, 3, 4, 8))
    fused = ops.transpose(fused, (2, 0, 1, 3, 4))
    y = layers.Dense(32, use_bias=False, name="b")(attend(fused[0], fused[1], fused[2]))
    assert splits(x, layers.LayerNormalization()(x + y)) == {"a/kernel": 1, "b/kernel": 0}


def test_the_mlp_that_makes_a_bias_does_not_keep_the_heads_whole():
    x = keras.Input((6, 32))
    hidden = layers.Dense(64, "relu", use_bias=False, name="a")(x[:, :1, :1])
    bias = ops.reshape(layers.Dense(4, use_bias=False, name="b")(hidden), (-1, 4, 1, 1))
    key = layers.EinsumDense("btw,whd->bthd", (6, 4, 8), name="c")(x)
    y = layers.Dense(32, use_bias=False, name="d")(attend(key, key, key, bias))
    found = splits(x, layers.LayerNormalization()(x + y))
    assert (found["a/kernel"], found.get("c/kernel"), found.get("d/kernel")) == (1, 1, 0)


class Queries(layers.Layer):
    def build(self, shape):
        self.queries = self.add_weight((1, *shape[1:]))

    def call(self, x):
        return ops.broadcast_to(self.queries, ops.shape(x))


def test_attention_among_learned_queries_is_split():
    x = keras.Input((6, 32))
    queries = Queries()(x)
    y = layers.MultiHeadAttention(4, 8, name="a")(queries, queries)
    assert splits(x, x + y).get("a/query/kernel") == 1


@pytest.mark.engines("jax", "tf-xla")  # DTensor looks ids up in whole rows
def test_a_table_before_a_norm_and_a_projection_is_split_by_vocabulary():
    ids = keras.Input((6,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(50, 32, name="a")(ids))
    assert splits(ids, layers.LayerNormalization()(layers.Dense(8)(x)))["a/embeddings"] == 0


@pytest.mark.parametrize(("experts", "expected"), [(4, 0), (3, 1)])
def test_experts_are_shared_out_if_they_divide_and_else_their_hidden_units(experts, expected):
    x = keras.Input((6, 32))
    normed = layers.LayerNormalization()(x)
    hidden = layers.EinsumDense("btw,ewu->bteu", (6, experts, 64), "relu", name="a")(normed)
    each = layers.EinsumDense("bteu,euw->btew", (6, experts, 32), name="b")(hidden)
    assert splits(x, x + ops.sum(each, 2))["b/kernel"] == expected
