"""A snapshot takes only the headroom that the devices have."""

import dataclasses
import threading

import keras
import pytest

import keras_dtensor as kd
from keras_dtensor import backends
from keras_dtensor.backends.storage.cell import Cell
from keras_dtensor.checkpoint import headroom, writing
from keras_dtensor.training.session import session_of

from ..support import normal
from .models import assert_identical
from .runs import fit

X = normal(8, 256)
# Of one kernel, on each of four devices.
SHARD_BYTES = 256 * 256


def layers():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256) for _ in range(2))])
    model.compile("sgd", "mse")
    return model


@pytest.fixture
def copied(monkeypatch):
    """The cells that are copied on the devices."""
    cells, stock = [], Cell.snapshot
    monkeypatch.setattr(Cell, "snapshot", lambda c, *a: cells.append(c) or stock(c, *a))
    return cells


@pytest.mark.parametrize(("dtype", "fitting"), [(None, 0), (None, 1), (None, 2), ("bfloat16", 0)])
def test_what_does_not_fit_goes_to_the_host_and_holds_its_step(
    tmp_path, monkeypatch, copied, dtype, fitting
):
    spare, memory = fitting * SHARD_BYTES + 100, 10 * 2**20
    monkeypatch.setattr(backends.current(), "device_memory", lambda: memory)
    monkeypatch.setattr(backends.current(), "peak_memory", lambda: headroom.USABLE * memory - spare)
    model, write, later = layers(), writing._write_arrays, threading.Event()
    monkeypatch.setattr(writing, "_write_arrays", lambda *given: later.wait(60) and write(*given))

    def after_step(step, logs):
        if step == 2:
            assert len(copied) == fitting
            later.set()

    saving = kd.callbacks.ShardedCheckpoint(tmp_path, dtype, save_freq=2)
    watching = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
    fit(model, watching, saving, x=X, y=X, batch_size=2, distribution=kd.FullySharded())
    kd.restore(restored := layers(), tmp_path, step=2)
    expected = layers()
    fit(expected, x=X[:4], y=X[:4], batch_size=2, distribution=kd.FullySharded())
    kd.save(expected, tmp_path / "final", dtype)
    kd.restore(expected, tmp_path / "final")
    assert_identical(restored.get_weights(), expected.get_weights())


@pytest.mark.engines("jax")
def test_a_plans_memory_limit_holds_during_a_save(tmp_path, copied):
    model = layers()
    fit(model, x=X, y=X, distribution=kd.FullySharded())
    (step,) = session_of(model).programs.values()
    plan = kd.plan(model)
    for spare, copies in ((100, 0), (2 * SHARD_BYTES, 2)):
        tight = dataclasses.replace(plan, memory_limit=step.program.memory_bytes() + spare)
        fit(
            model,
            kd.callbacks.ShardedCheckpoint(tmp_path / str(spare)),
            x=X,
            y=X,
            distribution=tight,
        )
        assert len(copied) == copies


@pytest.mark.engines("jax")
def test_a_snapshot_does_not_take_the_room_of_the_next(tmp_path, monkeypatch, copied):
    monkeypatch.setattr(backends.current(), "device_memory", lambda: 2**24)
    monkeypatch.setattr(backends.current(), "peak_memory", lambda: 2**24 if copied else 2**20)
    saving = kd.callbacks.ShardedCheckpoint(tmp_path)
    fit(layers(), saving, x=X, y=X, epochs=2, distribution=kd.FullySharded())
    assert len(copied) == 4


def test_a_weight_that_is_not_trained_needs_room_only_if_steps_write_it(
    tmp_path, monkeypatch, copied
):
    class Averaging(keras.layers.Layer):
        def build(self, shape):
            self.fixed, self.average = (
                self.add_weight((256, 256), "ones", trainable=False) for _ in range(2)
            )

        def call(self, x):
            self.average.assign(self.average * 0.5)
            return x @ self.fixed

    monkeypatch.setattr(backends.current(), "device_memory", lambda: 2**24)
    monkeypatch.setattr(backends.current(), "peak_memory", lambda: 2**24)
    model = keras.Sequential([keras.Input((256,)), layer := Averaging(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, kd.callbacks.ShardedCheckpoint(tmp_path), x=X, y=X[:, :1])
    assert copied == [layer.fixed.cell]
