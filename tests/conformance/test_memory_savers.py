"""The fused loss, recomputation, sequence parallelism and FullySharded's gathers."""

import re
import types

import keras
import numpy as np
import pytest
from keras import layers

import keras_dtensor as kd

from ..backends.test_compiled_steps import compiled, largest_collective  # noqa: F401
from ..support import (
    MESHES,
    SQUARE,
    assert_close,
    assert_fits_like_stock,
    assert_same_state,
    integers,
    mlp,
    normal,
)

QUIET = {"shuffle": False, "verbose": 0}
on_xla = pytest.mark.engines("jax", "tf-xla")


def seeded(seed):
    return keras.initializers.GlorotUniform(seed)


def language_model(loss, tied=True, classes=40, blocks=1, length=8, masked=False, **compiling):
    ids = keras.Input((length,), dtype="int32")
    table = layers.ReversibleEmbedding(classes, 8, True, seeded(0), mask_zero=masked, name="tokens")
    x = table(ids)
    for n in range(blocks):
        normed = layers.LayerNormalization()(x)
        hidden = layers.Dense(32, "tanh", kernel_initializer=seeded(n), name=f"up{n}")(normed)
        x = layers.Add()(
            [x, layers.Dense(8, kernel_initializer=seeded(n), name=f"down{n}")(hidden)]
        )
    head = layers.Dense(classes, kernel_initializer=seeded(9), name="head")
    model = keras.Model(ids, table(x, reverse=True) if tied else head(x))
    model.compile(keras.optimizers.SGD(0.2), loss, **compiling)
    return model


def megatron(mesh=SQUARE, tied=True, **options):
    rules = {r"up\d/kernel": (None, "model"), r"down\d/kernel": ("model", None)}
    rules |= {"tokens/embeddings": ("model", None)} if tied else {"head/kernel": (None, "model")}
    return kd.ModelParallel(kd.LayoutMap(mesh, rules), **options)


# The model's arguments, the loss's, and the shape of the sample weights.
LOSSES = {
    "tied": ({"classes": 41}, {"ignore_class": 3}, (8,)),
    "dense": ({"tied": False, "masked": True}, {"reduction": "mean_with_sample_weight"}, (1,)),
    "sum": ({"tied": False}, {"reduction": "sum", "ignore_class": 0}, None),
    "with a metric": ({"metrics": ["accuracy"]}, {}, (8,)),
    "smoothed": ({}, {"label_smoothing": 0.2}, None),
    "unreduced": ({}, {"reduction": None, "ignore_class": 5}, None),
}


@pytest.mark.parametrize("case", LOSSES)
def test_the_fused_loss_equals_the_stock_one(case):
    if case == "smoothed" and keras.__version__.startswith("3.15"):
        pytest.skip("this loss has label_smoothing from Keras 3.16 on")
    building, options, weighted = LOSSES[case]
    x, y = integers(40, 7, 8), integers(40, 7, 8, seed=1)
    weights = None if weighted is None else abs(normal(7, *weighted))
    ours = kd.losses.SparseCategoricalCrossentropy(True, chunks=3, **options)
    stock = keras.losses.SparseCategoricalCrossentropy(True, **options)
    if case == "unreduced":
        ours, stock = (lambda t, p, loss=loss: loss(t, p) for loss in (ours, stock))
    model, reference = (language_model(loss, **building) for loss in (ours, stock))
    kd.distribute(model, megatron(tied=building.get("tied", True)))
    given = {"x": x, "y": y, "sample_weight": weights, "batch_size": 4}
    assert_close(model.fit(**given, **QUIET).history, reference.fit(**given, **QUIET).history)
    assert_same_state(model, reference, 1e-4)
    assert_close(model.test_on_batch(x, y, weights), reference.test_on_batch(x, y, weights), 1e-4)


def test_the_fused_loss_keeps_small_gradients_in_float16():
    x, y, weights = normal(8, 6, 4), integers(50, 8, 6), np.full((8, 6), 1e-7, "float32")
    changes = []
    for module in (keras.losses, kd.losses):
        head = layers.Dense(50, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
        model = keras.Sequential([keras.Input((6, 4)), head])
        loss = module.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 128.0), loss)
        if module is kd.losses:
            kd.distribute(model, kd.DataParallel())
        model.train_on_batch(x, y, weights)
        changes.append(head.kernel.numpy())
    assert abs(changes[0]).max() > 0.05
    assert_close(*changes, 2e-4)


@on_xla
def test_the_logits_are_neither_gathered_nor_whole(compiled):  # noqa: F811
    x = integers(40, 4, 256)
    losses = keras.losses, kd.losses
    for module, more in zip(losses, ({}, {"chunks": 8}), strict=True):
        loss = module.SparseCategoricalCrossentropy(True, **more)
        kd.distribute(language_model(loss, classes=1001, length=256), megatron()).train_on_batch(
            x, x
        )
    logits = 4 * 256 * 1001  # bytes on each of the four devices
    stock, fused = (step.memory_analysis().temp_size_in_bytes for step in compiled)
    assert fused < logits * 0.6 and stock > logits
    assert largest_collective(compiled[1]) <= max(2 * 256 * 8, 501 * 8)


def test_the_fused_head_serves_a_custom_loss():
    hidden, kernel, bias, labels = normal(5, 3, 4), normal(4, 9), normal(9), integers(9, 5, 3)
    labels[0, 0], weights = -100, abs(normal(5, 3))
    logits = hidden @ kernel + bias
    each = (
        np.log(np.exp(logits).sum(-1))
        - np.take_along_axis(logits, labels[..., None] % 9, -1)[..., 0]
    )
    total = kd.losses.head_crossentropy(labels, hidden, kernel, bias, weights=weights, chunks=4)
    assert_close(total, (each * weights)[labels >= 0].sum())
    with pytest.raises(ValueError, match=r"got \(5, 3\), \(5, 3, 4\), \(9, 4\)"):
        kd.losses.head_crossentropy(labels, hidden, kernel.T)


@pytest.mark.engines("tf-xla", "tf-dtensor")
def test_a_label_outside_the_classes_is_an_error_as_in_stock_keras():
    model = language_model(kd.losses.SparseCategoricalCrossentropy(True), blocks=0)
    with pytest.raises(ValueError, match=r"a label is outside the range \[0, 40\)"):
        kd.distribute(model, kd.DataParallel()).train_on_batch(
            integers(9, 4, 8), np.full((4, 8), 40)
        )


OPTIONS = {
    "sequence and remat": lambda: megatron(sequence_parallel=True, remat=True),
    "sequence": lambda: megatron(MESHES["1x4"], sequence_parallel=True),
    "data parallel": lambda: kd.DataParallel(remat=True),
    "fully sharded": lambda: kd.FullySharded(remat=True),
    "automatic": lambda: kd.AutoParallel(remat=True),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_the_options_leave_the_numbers_as_they_are(case):
    def make():
        return language_model(keras.losses.SparseCategoricalCrossentropy(True), blocks=3)

    x, distribution = integers(40, 8, 8), OPTIONS[case]()
    model = assert_fits_like_stock(make, distribution, x, x, batch_size=4, tolerance=1e-4)
    assert (len(kd.plan(model).remat) >= 3) == distribution.remat


@on_xla
@pytest.mark.parametrize(
    ("option", "share", "rows"),
    [("remat", 0.75, 8), ("remat", 0.75, 1), ("sequence_parallel", 0.5, 8)],
)
def test_an_option_saves_memory(option, share, rows):
    x, working = integers(8, rows, 512), []
    for on in (False, True):
        model = language_model("mse", classes=8, blocks=8, length=512)
        kd.distribute(model, megatron(MESHES["1x4"], **{option: on}))
        model.train_on_batch(x, normal(rows, 512, 8))
        working.append(kd.plan(model).compiled.working_bytes)
    without, saved = working
    assert saved < share * without


def tower(dtype=None, depth=12):
    stack = [layers.Dense(256, "tanh", False, seeded(n), dtype=dtype) for n in range(depth)]
    model = keras.Sequential([keras.Input((256,)), *stack])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    return model


@on_xla
@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "float32"])
def test_fully_sharded_holds_a_kernel_and_its_gradient_whole_only_briefly(dtype, compiled):  # noqa: F811
    kd.distribute(tower(dtype), kd.FullySharded()).train_on_batch(*normal(2, 8, 256))
    assert len(re.findall(r"\[256,256\]\S* all-gather", compiled[0].as_text())) >= 2 * 12 - 3
    # The CPU computes in float32 throughout, so this is a few whole kernels, and every shard.
    assert compiled[0].memory_analysis().temp_size_in_bytes < 8 * 256 * 256 * 4


def test_gradients_may_be_added_up_in_bfloat16(engine):
    x, y = normal(2, 8, 256)
    reference, model = tower(depth=1), tower(depth=1)
    if engine == "tf-dtensor":
        with pytest.raises(kd.EngineError, match="reduce_dtype"):
            model.fit(x, y, distribution=kd.FullySharded(reduce_dtype="bfloat16"), verbose=0)
        return
    (start,) = reference.get_weights()
    reference.train_on_batch(x, y)
    kd.distribute(model, kd.FullySharded(reduce_dtype="bfloat16")).train_on_batch(x, y)
    exact, rounded = (start - each.get_weights()[0] for each in (reference, model))
    assert_close(rounded, exact, 1e-4)
    # Rounding each device's part differs from rounding their sum.
    assert (abs(rounded - exact.astype("bfloat16").astype("float32")) > 1e-6).mean() > 0.1


@pytest.mark.engines("tf-dtensor")
def test_dtensor_adds_small_gradients_up_together(tmp_path):
    import jax
    import tensorflow as tf

    def make():
        middle = [layers.Dense(16, "tanh", kernel_initializer=seeded(n)) for n in range(4)]
        return mlp(middle=[*middle, layers.BatchNormalization()])

    x, y = normal(8, 8), normal(8, 4)
    model = assert_fits_like_stock(make, kd.DataParallel(), x, y, batch_size=8, epochs=2)
    with tf.profiler.experimental.Profile(str(tmp_path)):
        model.train_on_batch(x, y)
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {e.name for plane in profile.planes for line in plane.lines for e in line.events}
    # The normalisation needs a few in a row; each of the 14 gradients would need its own.
    assert 0 < sum(name.endswith(":CollectiveReduceV2") for name in names) <= 7


@pytest.mark.engines("jax")
@pytest.mark.parametrize("remat", [False, True])
def test_gathers_that_wait_their_turn_on_accelerators_change_no_number(remat, monkeypatch):
    from keras_dtensor.backends.jax import marks

    monkeypatch.setattr(marks, "devices", lambda: [types.SimpleNamespace(platform="gpu")])
    monkeypatch.setattr(marks.remat, "PREFETCH", 2)
    data = integers(40, 8, 8), integers(40, 8, 8, seed=1)
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    model, reference = (language_model(loss, blocks=3) for _ in range(2))
    history = model.fit(*data, distribution=kd.FullySharded(remat=remat), **QUIET).history
    assert_close(history, reference.fit(*data, **QUIET).history)
    assert_same_state(model, reference)
