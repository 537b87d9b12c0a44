"""Each stage in a process of its own, in a job that `test_jobs.py` starts."""

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor.backends.storage import transfer

from ..conformance.test_memory_savers import QUIET, language_model
from ..parallel.test_blocks import DATA, clipped
from ..parallel.test_pipeline import IDS, X, Y, chain
from ..scope.models import assert_trains_alike, dense, on, twins
from ..support import assert_close, assert_fits_alike, assert_same_state
from .test_inside_scopes import ids

pytestmark = pytest.mark.inside_job


def test_stages_in_two_processes_train_predict_and_restore(engine, shared_path, monkeypatch):
    distribution = kd.HybridParallel(pipeline=2, fsdp=2, micro_batches=4)
    assert kd.input_shard(distribution)[1] == kd.num_clients() // 2
    model, reference = assert_fits_alike(chain, distribution, X[:17], Y[:17], batch_size=16)
    is_first = kd.client_id() < kd.num_clients() // 2
    assert bool(model.get_layer("d0").kernel.local_shards()) == is_first
    assert bool(model.get_layer("d3").kernel.local_shards()) != is_first
    with monkeypatch.context() as patch:
        if engine != "tf-dtensor":  # nothing may pass through the host
            patch.setattr(transfer, "all_gather", None)
        assert_close(model.train_on_batch(X[:16], Y[:16]), reference.train_on_batch(X[:16], Y[:16]))
        assert_close(model.predict(X[:8], verbose=0), reference.predict(X[:8], verbose=0))
    kd.save(model, shared_path)
    other = kd.distribute(chain(), kd.FullySharded())
    kd.restore(other, shared_path)
    assert_same_state(other, reference)


@pytest.mark.engines("jax", "tf-xla")
def test_alike_blocks_share_programs_in_every_process(monkeypatch):
    for name in "LEAST_OPS", "LEAST_SECONDS", "LEAST_DONATED":
        monkeypatch.setattr(f"keras_dtensor.backends.xla.pipelines.sharing.{name}", 0)
    model, _ = assert_fits_alike(clipped, kd.FullySharded(remat=True), *DATA, batch_size=8)
    assert kd.plan(model).compiled.shared


def test_interleaved_stages_share_a_table():
    model, reference = (
        language_model(x.SparseCategoricalCrossentropy(True), classes=41, blocks=3)
        for x in (kd.losses, keras.losses)
    )
    distribution = kd.HybridParallel(pipeline=2, tensor=2, pipeline_pieces=2, micro_batches=4)
    history = model.fit(*IDS, 8, distribution=distribution, **QUIET).history
    assert_close(history, reference.fit(*IDS, 8, **QUIET).history)
    assert_same_state(model, reference)


@pytest.mark.engines("jax", "tf-xla")
def test_the_host_drives_a_loop_over_the_stages():
    class Repeating(keras.Model):
        def __init__(self):
            super().__init__()
            self.pair = [dense(8, seed) for seed in range(2)]

        def once(self, x):
            return self.pair[1](self.pair[0](x))

        def call(self, x):
            return keras.ops.fori_loop(0, 3, lambda _, x: self.once(x), self.once(x))

    model, reference = Repeating(), Repeating()
    expected = reference.predict(X[:4], verbose=0)
    model(X[:4])
    distribution = kd.HybridParallel(pipeline=2)
    assert_close(model.predict(X[:4], verbose=0, distribution=distribution), expected)
    assert [layer.kernel.layout.mesh.number for layer in model.pair] == [0, 1]


@pytest.mark.engines("jax", "tf-xla")
def test_stages_made_by_hand_differ_in_size():
    def make(first=None, second=None):

        with on(first):
            layers = [keras.Input((8,)), dense(8, 1)]
        with on(second):
            model = keras.Sequential([*layers, dense(4, 2)])
        model.compile("adam", "mse")
        return model

    model, reference = twins(make, ids(0, 1), ids(3))
    index, count = kd.input_shard(distribution := kd.DataParallel(micro_batches=2))
    assert_trains_alike(model, reference, X[:16], Y[:16], distribution=distribution)
    own = (kd.per_process(np.split(x[:8], count)[index]) for x in (X, Y))
    assert_close(model.test_on_batch(*own), reference.test_on_batch(X[:8], Y[:8]))
