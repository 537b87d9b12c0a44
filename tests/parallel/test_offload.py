"""State and activations wait in host memory, and the numbers stay those of one device."""

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor.backends import pool

from ..support import assert_close, assert_fits_like_stock, assert_same_state, integers, normal
from .test_blocks import DATA, clipped, deep

under_xla = pytest.mark.engines("jax", "tf-xla")

EVERYTHING = "optimizer", "weights", "activations"


@pytest.fixture(autouse=True)
def small_arrays_too(monkeypatch):
    from keras_dtensor.backends.xla import offload

    monkeypatch.setattr(offload, "LEAST_BYTES", 32)


def is_on_host(variable):
    (store,) = (x for x in variable.cell.stores.values() if getattr(x, "array", None) is not None)
    return store.array.sharding.memory_kind == "pinned_host"


def kernel_and_slot(model):
    kernel = model.get_layer("block_2").up.kernel
    return kernel, next(x for x in model.optimizer.variables if "block_2_up" in x.path)


@under_xla
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (deep, {"offload": "optimizer"}),
        (deep, {"fsdp": 2, "tensor": 2, "remat": True, "offload": EVERYTHING}),
        (clipped, {"fsdp": 4, "micro_batches": 2, "offload": EVERYTHING}),
        (deep, {"pipeline": 2, "micro_batches": 2, "offload": EVERYTHING}),
    ],
    ids=["optimizer", "tensor", "parts", "pipeline"],
)
def test_offloaded_steps_train_like_one_device(make, options):
    model = assert_fits_like_stock(make, kd.HybridParallel(**options), *DATA, 16, epochs=2)
    model.train_on_batch(*DATA)  # on TensorFlow, looking at the shards has fetched them
    assert list(map(is_on_host, kernel_and_slot(model))) == ["weights" in options["offload"], True]
    assert "host memory per device" in kd.plan(model).summary()


@pytest.mark.engines("jax")
def test_each_kind_leaves_the_devices():
    def step(*offload):
        model = kd.distribute(deep(16), kd.DataParallel(offload=offload))
        model.train_on_batch(normal(256, 8), integers(4, 256))
        return kd.plan(model).compiled

    kept, moved = step("optimizer"), step(*EVERYTHING)
    slots = 2 * 4 * (16 * 2 * 96 + 72 + 32)
    assert slots <= kept.host_bytes < 1.2 * slots  # an old value goes before its new one comes
    assert moved.host_bytes > 3 * slots and moved.memory_bytes < 0.5 * kept.memory_bytes


@under_xla
def test_offloaded_state_is_made_on_the_host_and_can_be_read_written_and_saved(tmp_path):
    with kd.FullySharded(offload=EVERYTHING).scope():
        model = deep()
    assert is_on_host(model.get_layer("block_2").up.kernel)
    stock = deep()
    model.set_weights(stock.get_weights())
    saver = kd.callbacks.BF16Checkpoint(tmp_path / "run", save_freq=1)
    for one, callbacks in ((model, [saver]), (stock, [])):
        one.fit(*DATA, 8, 2, 0, callbacks, shuffle=False)
    assert_close(model.predict(DATA[0], verbose=0), stock.predict(DATA[0], verbose=0))
    kernel = kernel_and_slot(model)[0]
    assert_close(keras.ops.convert_to_numpy(2 * kernel), 2 * kernel_and_slot(stock)[0].numpy())
    assert keras.backend.backend() == "tensorflow" or is_on_host(kernel)
    kd.save(model, tmp_path / "saved")
    restored = kd.distribute(deep(), kd.DataParallel(offload="weights"))
    kd.restore(restored, tmp_path / "saved")
    assert_close(restored.get_weights(), stock.get_weights())
    kd.distribute(model, kd.FullySharded()).train_on_batch(*DATA)
    assert not any(map(is_on_host, kernel_and_slot(model)))
    stock.train_on_batch(*DATA)
    assert_same_state(model, stock)


@under_xla
@pytest.mark.parametrize("rounded", [False, True])
def test_a_snapshot_of_offloaded_state_outlives_the_next_step(rounded):
    model = kd.distribute(deep(), kd.DataParallel(offload="weights"))
    model.train_on_batch(*DATA)
    kernel = kernel_and_slot(model)[0]
    before, shards = kernel.numpy(), kernel.cell.snapshot(rounded, False)
    model.train_on_batch(*DATA)
    assert (kernel.numpy() != before).any()
    np.testing.assert_array_equal(shards[0].fetch(), before.astype("bfloat16" if rounded else "f"))


@pytest.mark.engines("jax")
def test_a_limit_below_the_state_is_met_by_offload():
    def make():
        keras.utils.set_random_seed(0)
        blocks = (keras.layers.Dense(128, "tanh") for _ in range(24))
        model = keras.Sequential([keras.Input((128,)), *blocks])
        model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
        return model

    limit, x = 24 * 4 * 128**2, normal(8, 128)
    model = assert_fits_like_stock(make, kd.DataParallel(memory_limit=limit), x, x, epochs=2)
    plan = kd.plan(model)
    assert plan.options.offload[:2] == EVERYTHING[:2] and plan.compiled.memory_bytes <= limit


@pytest.mark.engines("jax")
def test_too_little_host_memory_is_refused_before_the_step(monkeypatch):
    model = kd.distribute(deep(), kd.DataParallel(offload="optimizer"))
    monkeypatch.setattr(pool, "physical", lambda: 4096)
    with pytest.raises(kd.LayoutError, match=r"offloads .* to a host that has 4.0 KiB"):
        model.train_on_batch(*DATA)
    assert_close(model.get_weights(), deep().get_weights())


@pytest.mark.engines("tf-dtensor")
def test_dtensor_refuses_to_offload():
    with pytest.raises(kd.EngineError, match="can't offload"):
        deep().fit(*DATA, verbose=0, distribution=kd.DataParallel(offload="weights"))
