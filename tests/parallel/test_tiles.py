"""Tiles of tokens and selective recomputation save memory, and give the numbers of stock Keras."""

import functools
import re

import keras
import pytest
from keras import layers, ops

import keras_dtensor as kd
from keras_dtensor.backends import cuts

from ..support import assert_fits_like_stock, integers, normal

under_xla = pytest.mark.engines("jax", "tf-xla")

ROWS, LENGTH, WIDTH, HIDDEN, CLASSES = 8, 48, 8, 72, 88
IDS, LABELS = integers(CLASSES, ROWS, LENGTH), integers(CLASSES, ROWS, LENGTH, seed=1)
CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def language_model(loss=CROSSENTROPY, after=None, blocks=2, dropout=0.0):
    keras.utils.set_random_seed(0)
    given = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(CLASSES, WIDTH, "random_normal")(given)
    for n in range(blocks):
        y = layers.Dense(HIDDEN, "gelu", name=f"up_{n}")(layers.LayerNormalization()(x))
        y = layers.Dropout(dropout, seed=n)(y) if dropout else y
        x = x + layers.Dense(WIDTH, name=f"down_{n}")(y)
    logits = layers.Dense(CLASSES, name="head")(x)
    model = keras.Model(given, after(logits) if after else logits)
    metrics = ["sparse_categorical_accuracy"] if loss is CROSSENTROPY else []
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, metrics=metrics)
    return model


def trained(make, distribution, labels=LABELS):
    return kd.plan(assert_fits_like_stock(make, distribution, IDS, labels, ROWS)).compiled


def has_whole(step, width, devices=4):
    rows = ROWS // devices
    return bool(re.search(rf"f32\[({rows},{LENGTH}|{rows * LENGTH}),{width}\]", step.text))


@under_xla
@pytest.mark.parametrize("after", [None, lambda x: 3 * ops.tanh(x / 3)], ids=["plain", "capped"])
def test_large_logits_are_tiled_by_default_under_keras_own_loss_and_metric(after, monkeypatch):
    make = functools.partial(language_model, after=after)
    assert has_whole(trained(make, kd.DataParallel()), CLASSES)
    monkeypatch.setattr(cuts, "LARGE_LOGITS", 2 * LENGTH * CLASSES - 1)
    monkeypatch.setattr(cuts, "TILE", 2 * 8 * CLASSES)
    step = trained(make, kd.DataParallel())
    assert step.tiles == (("head", 6),) and not has_whole(step, CLASSES)
    assert "6 tiles of tokens for head" in "\n".join(step.lines())


@under_xla
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantized_head_is_tiled_where_the_fused_loss_is_off(mode):
    def make():
        model = language_model()
        model.get_layer("head").quantize(mode)
        loss = kd.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.01), loss)
        return model

    distribution = kd.DataParallel(tile_tokens=16)
    # A rounding error may flip an input's int8 value.
    model = assert_fits_like_stock(make, distribution, IDS, LABELS, ROWS, tolerance=1e-3)
    step = kd.plan(model).compiled
    assert dict(step.tiles)["head"] == 6 and not has_whole(step, CLASSES)


def picked(labels, logits):
    labels = ops.cast(labels, "int32")[..., None]
    labels = ops.where(labels % 2 == 0, labels, labels - CLASSES)  # some count from the end
    return -ops.take_along_axis(ops.log_softmax(logits), labels, -1)[..., 0]


@pytest.mark.parametrize("parts", [1, 2])
def test_the_log_probabilities_that_a_loss_picks_are_tiled(parts, engine):
    distribution = kd.DataParallel(tile_tokens=16 // parts, micro_batches=parts)
    step = trained(functools.partial(language_model, picked), distribution)
    if engine != "tf-dtensor":
        assert dict(step.tiles)["head"] == 6 and not has_whole(step, CLASSES)


@under_xla
def test_a_divergence_from_soft_labels_is_tiled():
    labels = abs(normal(ROWS, LENGTH, CLASSES)) / CLASSES
    make = functools.partial(language_model, "kl_divergence", ops.softmax)
    assert dict(trained(make, kd.DataParallel(tile_tokens=16), labels).tiles)["head"] == 6


@under_xla
@pytest.mark.parametrize(
    "sizes",
    [{"fsdp": 2, "tensor": 2}, {"context": 2}, {"pipeline": 2, "micro_batches": 2}],
    ids=str,
)
def test_recomputed_mlps_are_tiled_along_any_axis(sizes):
    step = trained(language_model, kd.HybridParallel(**sizes, remat=True, tile_tokens=20))
    assert {"head", "up_1"} <= dict(step.tiles).keys()


@under_xla
def test_tiles_save_memory_and_keep_the_random_values():
    losses, needs = [], []
    for tokens in (None, 12):
        model = language_model(dropout=0.5)
        kd.distribute(model, kd.DataParallel(remat=True, tile_tokens=tokens))
        losses.append([model.train_on_batch(IDS, LABELS)[0] for _ in range(2)])
        needs.append(kd.plan(model).compiled.working_bytes)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and needs[1] < needs[0]


@under_xla
@pytest.mark.parametrize(
    "after",
    [lambda x: ops.cumsum(x, axis=1), lambda x: ops.softmax(x, axis=1), lambda x: x[:, ::-1]],
    ids=["running sum", "softmax", "reversal"],
)
def test_logits_whose_tokens_meet_keep_their_numbers(after):
    trained(functools.partial(language_model, after=after), kd.DataParallel(tile_tokens=16))


@pytest.mark.engines("tf-dtensor")
def test_dtensor_says_that_it_has_no_tiles():
    model = assert_fits_like_stock(language_model, kd.DataParallel(tile_tokens=8), IDS, LABELS, 8)
    assert "the tiles of tokens (the dtensor engine has none)" in kd.plan(model).replicated


def test_selective_recomputation_keeps_the_numbers():
    model = assert_fits_like_stock(
        language_model, kd.FullySharded(remat="selective"), IDS, LABELS, ROWS
    )
    assert "recomputed selectively" in kd.plan(model).summary()


@under_xla
def test_selective_recomputation_repeats_no_costly_product():
    def step(remat):
        sizes = (128, 256) * 4
        model = keras.Sequential([keras.Input((128,)), *(layers.Dense(n, "gelu") for n in sizes)])
        model.compile("sgd", "mse")
        kd.distribute(model, kd.FullySharded(remat=remat))
        model.train_on_batch(normal(4096, 128), normal(4096, 256))
        return kd.plan(model).compiled

    plain, selective, whole = map(step, (False, "selective", True))
    assert plain.flops == selective.flops < whole.flops
    assert selective.working_bytes < 0.8 * plain.working_bytes
