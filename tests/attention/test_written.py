"""Attention that is written with products and a softmax gives the same numbers in linear memory."""

import functools
import re

import keras
import numpy as np
import pytest
from keras import ops

import keras_dtensor as kd
from keras_dtensor import attention
from keras_dtensor.backends import attention as backend

from ..support import ON_TENSORFLOW, SQUARE, assert_close, assert_fits_alike, normal
from . import kernels
from .models import PADDINGS, Attend, _relative, as_llama, data
from .test_blockwise import by_heads, told

pytestmark = [pytest.mark.engines("jax", "tf-xla"), pytest.mark.usefixtures("small_blocks")]


def scores(q, k):
    return ops.einsum("btnh,bsnh->bnts", q, ops.repeat(k, q.shape[2] // k.shape[2], 2))


def mixed(weights, v):
    return ops.einsum("bnts,bsnh->btnh", weights, ops.repeat(v, weights.shape[1] // v.shape[2], 2))


def masked(layer, ids, q, k, v):
    return mixed(ops.softmax(ops.where(as_llama(ids), scores(q, k) / 2, -1e9)), v)


def by_matmul(layer, ids, q, k, v):
    q, k, v = (ops.transpose(ops.repeat(x, 4 // x.shape[2], 2), (0, 2, 1, 3)) for x in (q, k, v))
    future = ops.triu(ops.ones((ids.shape[1],) * 2), 1) * -1e9
    products = q @ ops.swapaxes(k, 2, 3) / ops.sqrt(ops.cast(4, "float32"))
    return ops.swapaxes(ops.softmax(products + future) @ v, 1, 2)


def grouped_and_capped(layer, ids, q, k, v):
    products = ops.einsum("btkgh,bskh->bkgts", ops.reshape(q, (-1, q.shape[1], 2, 2, 4)), k)
    weights = layer.softmax(ops.tanh(products / 3) * 3, mask=as_llama(ids)[:, None])
    return ops.reshape(ops.einsum("bkgts,bskh->btkgh", weights, v), (-1, *q.shape[1:]))


def biased(layer, ids, q, k, v):
    padding = (1 - ops.cast(ids[:, None, None], "float32")) * -1e9
    padding = ops.where(ops.any(ids > 0, 1)[:, None, None, None], padding, 0)
    return mixed(ops.softmax(scores(q, k) + (_relative(ids, layer.table) + padding)), v)


def with_a_sink(layer, ids, q, k, v):
    own = ops.where(as_llama(ids), scores(q, k), -1e4)
    sinks = ops.broadcast_to(layer.table[0][:, None, None], (*ops.shape(own)[:3], 1))
    both = ops.concatenate([own, sinks], -1)
    both = both - ops.stop_gradient(ops.max(both, -1, keepdims=True))
    return mixed(ops.softmax(both)[..., :-1], v)


def gated(layer, ids, q, k, v):
    held = ops.stop_gradient(layer.table[1][:, None, None] * ops.arange(11, dtype="float32"))
    own = scores(q, k)
    weights = ops.softmax(own + 0.5 * ops.stop_gradient(own) + held)
    return mixed(weights * layer.table[0][:, None, None], v)


def sparse(layer, ids, q, k, v):
    own = scores(q, k)
    return mixed(ops.softmax(ops.where((own > 0) | ops.eye(11, dtype="bool"), own, -1e9)), v)


def own_gradient(layer, ids, q, k, v):
    @ops.custom_gradient
    def halved(x):
        return ops.copy(x), lambda *args, upstream=None: (args[0] if args else upstream) / 2

    return mixed(ops.softmax(halved(scores(q, k))), v)


def squared(layer, ids, q, k, v):
    weights = ops.softmax(scores(q, k))
    return mixed(weights * weights, v)


def over_the_queries(layer, ids, q, k, v):
    return mixed(ops.softmax(scores(q, k), axis=2), v)


class Written(Attend):
    def __init__(self, function, heads=(4, 2)):
        super().__init__(None, bias=True, heads=heads)
        self.function, self.softmax = function, keras.layers.Softmax()

    def call(self, x, ids):
        return self.out(self.function(self, ids, *(layer(x) for layer in self.inward)))


def writing(function, length=11, kind=keras.Model, **options):
    x, ids = keras.Input((length, 8)), keras.Input((length,), dtype="int32")
    model = kind([x, ids], Written(function, **options)(x, ids))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def has_squares(model, length=11):
    return bool(re.search(rf"f32\[[\d,]+,{length},{length}\]", kd.plan(model).compiled.text))


@pytest.mark.parametrize(
    ("function", "mask"),
    [
        (masked, "causal, padding"),
        pytest.param(by_matmul, "a formula" if ON_TENSORFLOW else "causal", id="by_matmul"),
        (grouped_and_capped, "a formula"),
        (biased, "a formula"),
        (with_a_sink, "causal, padding, a sink"),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_it_is_recognised_and_trains_as_on_one_device(function, mask):
    model, _ = assert_fits_alike(lambda: writing(function), by_heads(), *data(), epochs=2)
    assert told(model)[1:3] == ("blockwise", mask) and not has_squares(model)


@pytest.mark.parametrize("function", [gated, sparse])
def test_scores_that_are_held_still_or_decide_the_mask_keep_their_numbers(function):
    model, _ = assert_fits_alike(lambda: writing(function), by_heads(), *data(), epochs=2)
    assert told(model).kernel == "blockwise"


@pytest.mark.parametrize("function", [own_gradient, squared, over_the_queries])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_what_only_looks_like_attention_is_left_alone(function):
    model, _ = assert_fits_alike(lambda: writing(function), by_heads(), *data())
    assert not kd.plan(model).compiled.attention and has_squares(model)


@pytest.mark.parametrize("function", [biased, with_a_sink])
def test_it_goes_round_a_ring(function):
    make = functools.partial(writing, function, heads=(3, 3))
    model, _ = assert_fits_alike(make, kd.HybridParallel(context=2), *data())
    assert kd.plan(model).compiled.context[0].method == "a ring of 2"


@pytest.mark.engines("jax")
@pytest.mark.parametrize(
    ("function", "rows", "why"),
    [
        (masked, [0, 1, 4, 5], ""),
        (with_a_sink, [0, 1, 4, 5], "by tiles"),
        (with_a_sink, [2, 3], "by tiles"),
    ],
)
def test_it_gets_the_kernel_where_one_fits(function, rows, why):
    with kernels.whole_kernel([]) as whole, kernels.ring_kernels([]) as apart:
        model, _ = assert_fits_alike(lambda: writing(function), by_heads(), *data(PADDINGS[rows]))
    assert told(model)[1::2] == ("fused", why) and (apart if why else whole)


@pytest.mark.parametrize(
    "sizes", [{"fsdp": 2, "tensor": 2, "micro_batches": 2}, {"context": 4}], ids=str
)
def test_dropout_draws_the_mask_that_it_draws_with_all_the_scores(monkeypatch, sizes):
    def trained(distribution):
        keras.utils.set_random_seed(0)
        x, ids = keras.Input((11, 8)), keras.Input((11,), dtype="int32")
        layer = keras.layers.MultiHeadAttention(2, 4, value_dim=3, dropout=0.3, seed=1)
        model = keras.Model([x, ids], layer(x, x, value_mask=ids > 0, use_causal_mask=True))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(
            *data(PADDINGS[:4]), epochs=2, shuffle=False, verbose=0, distribution=distribution
        )
        return model

    model = trained(kd.HybridParallel(**sizes))
    assert told(model)[1:3] == ("blockwise", "a formula") and not has_squares(model)
    monkeypatch.setattr(attention, "LONG", 512)
    reference = trained(kd.HybridParallel(devices=1) if ON_TENSORFLOW else None)
    assert_close(model.get_weights(), reference.get_weights())


@pytest.mark.engines("jax")
def test_random_values_beyond_four_billion_entries_are_those_of_jax():
    from jax.extend.random import threefry2x32_p

    rows = np.random.default_rng(0).integers(0, 2**32, 64, "uint32")
    for columns in (7, 2**16, 3 * 2**17 + 12345):
        column, words = rows % np.uint32(columns), np.array([5, 9], "uint32")
        index = rows.astype("uint64") * np.uint64(columns) + column
        halves = (x.astype("uint32") for x in np.divmod(index, np.uint64(2**32)))
        bits = np.bitwise_xor(*threefry2x32_p.bind(*np.broadcast_arrays(*words, *halves)))
        ours = backend.current().uniform(*words, rows, column, columns=columns, dtype="float32")
        np.testing.assert_array_equal(ours, (bits >> 9) / 2**23)


@pytest.mark.engines("tf-xla")
def test_a_tape_can_still_ask_for_the_gradient_of_the_weights():
    import tensorflow as tf

    kept = []

    def keeping(layer, ids, q, k, v):
        kept.append(ops.softmax(scores(q, k)))
        return mixed(kept[-1], v)

    class Attributing(keras.Model):
        def predict_step(self, given):
            with tf.GradientTape() as tape:
                result = self(given[0] if isinstance(given, tuple) else given)
            return tape.gradient(result, kept[-1])

    model = writing(keeping, kind=Attributing)
    expected = model.predict_on_batch(data()[0])
    assert_close(kd.distribute(model, by_heads()).predict_on_batch(data()[0]), expected)


SMALL = {"vocabulary_size": 7, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8}
GROUPED = SMALL | {"num_query_heads": 4, "num_key_value_heads": 2}
BACKBONES = {
    "Gemma": GROUPED
    | {
        "head_dim": 4,
        "attention_logit_soft_cap": 2,
        "use_sliding_window_attention": True,
        "sliding_window_size": 3,
    },
    "GptOss": GROUPED | {"num_experts": 2, "sliding_window": 3, "head_dim": 4},
    "Llama": GROUPED,
    "Bloom": SMALL | {"num_heads": 2},
    "T5": SMALL | {"num_heads": 2, "dropout": 0.0},
}


@pytest.mark.parametrize("name", BACKBONES)
def test_keras_hubs_attention_is_recognised(name):
    hub = pytest.importorskip("keras_hub").models

    def make():
        backbone = getattr(hub, f"{name}Backbone")(**BACKBONES[name])
        model = keras.Model(backbone.input, keras.tree.flatten(backbone.output)[0])
        model.compile(keras.optimizers.SGD(0.001), "mse")
        return model

    padding = PADDINGS[[0, 1, 3, 5]] | (np.arange(11) == 0)
    x = {"token_ids": padding * np.arange(11, dtype="int32") % 7, "padding_mask": padding}
    if name == "T5":
        x = {f"{side}_{key}": x[key] for side in ("encoder", "decoder") for key in x}
    model, _ = assert_fits_alike(make, kd.DataParallel(SQUARE), x, normal(4, 11, 8), tolerance=1e-4)
    assert {call.kernel for call in kd.plan(model).compiled.attention} == {"blockwise"}
    assert not has_squares(model)
