"""What the compiler made of a step: the memory that it needs and the bytes that it moves."""

import re
import signal
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import keras_dtensor as kd
from keras_dtensor.backends.xla import executor
from keras_dtensor.training import compiler

from ..support import MESHES, assert_same_state, integers, megatron, mlp, normal

pytestmark = pytest.mark.engines("jax", "tf-xla")


@pytest.fixture
def compiled(monkeypatch):
    """The executables made during the test."""
    made, stock = [], executor.XlaProgram.__init__

    def record(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        made.append(self.compiled)

    monkeypatch.setattr(executor.XlaProgram, "__init__", record)
    return made


def largest_collective(executable):
    """The most values that one collective gives in one array."""
    results = re.findall(
        r"= (.*?) (?:all-\w+|all-to-all|collective-permute)\(", executable.as_text()
    )
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    return max((np.prod(list(map(int, shape.split(",")))) for shape in shapes), default=0)


def test_fully_sharded_moves_weights_and_not_activations(compiled):
    model = keras.Sequential([keras.Input((16,)), layers.Dense(32, "relu"), layers.Dense(16)])
    model.compile("sgd", "mse")
    kd.distribute(model, kd.FullySharded()).train_on_batch(normal(1024, 16), normal(1024, 16))
    assert largest_collective(compiled[0]) == 16 * 32
    memory = compiled[0].memory_analysis()
    alone = kd.DataParallel(kd.Mesh({"batch": 1}, devices=[0]))
    kd.distribute(model, alone).train_on_batch(normal(1024, 16), normal(1024, 16))
    assert memory.temp_size_in_bytes < 0.4 * compiled[1].memory_analysis().temp_size_in_bytes
    assert memory.alias_size_in_bytes >= model.count_params()  # a quarter, in float32, is donated


def test_a_padded_table_and_its_logits_are_never_gathered(compiled):
    ids = keras.Input((4,), dtype="int32")
    table = kd.layers.ReversibleEmbedding(4001, 16, embeddings_layout=("model", None))
    model = keras.Model(ids, table(table(ids), reverse=True))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    kd.distribute(model, kd.DataParallel(MESHES["1x4"]))
    model.train_on_batch(integers(4001, 2, 4), integers(4001, 2, 4))
    assert 0 < largest_collective(compiled[0]) < 4001


def test_a_dropout_mask_is_made_in_shards(compiled):
    model = keras.Sequential([keras.Input((256,)), layers.Dropout(0.5)])
    for devices in (2, 4):
        kd.distribute(model, kd.DataParallel(kd.Mesh({"batch": devices})))
        model(normal(64 * devices, 256), training=True)
    two, four = (each.memory_analysis().temp_size_in_bytes for each in compiled)
    assert four <= two * 1.05
    assert largest_collective(compiled[1]) == 0


def test_a_costly_short_batch_is_reported_before_the_first_step(monkeypatch):
    monkeypatch.setattr(compiler, "SHORT_BATCH_BYTES", 0)
    merge = layers.Lambda(lambda x: keras.ops.reshape(x, (-1, 64)))
    model = keras.Sequential(
        [keras.Input((32, 64)), merge, layers.Dense(512, "tanh"), layers.Dense(1)]
    )
    model.compile("sgd", lambda y, p: keras.ops.mean(p * p))
    with pytest.raises(UserWarning, match="batch of 7 rows needs"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.fit(normal(15, 32, 64), normal(15), 8, verbose=0, distribution=kd.DataParallel())
    assert int(model.optimizer.iterations) == 0


def test_steps_are_compiled_once(compiled):
    model, distribution = keras.Sequential([layers.Dense(4)]), kd.DataParallel()
    model.compile("adam", "mse")
    x = normal(8, 4)
    for _ in range(2):
        model.fit(x, x, 4, 2, 0, validation_data=(x, x), distribution=distribution)
    assert len(compiled) == 2


def test_ctrl_c_just_after_the_old_state_is_donated_loses_nothing(monkeypatch):
    stock = executor.XlaProgram.__init__

    def interrupted_once_run(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        run = self.compiled
        self.compiled = lambda *given: (run(*given), signal.raise_signal(signal.SIGINT))[0]

    monkeypatch.setattr(executor.XlaProgram, "__init__", interrupted_once_run)
    model, reference = kd.distribute(mlp(), megatron()), mlp()
    with pytest.raises(KeyboardInterrupt):
        model.train_on_batch(normal(4, 8), normal(4, 4))
    reference.train_on_batch(normal(4, 8), normal(4, 4))
    assert_same_state(model, reference)
