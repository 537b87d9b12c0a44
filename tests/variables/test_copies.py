"""A copy of a sharded variable keeps its value, and changes nothing of the original's."""

import copy
import pickle

import keras
import numpy as np
import pytest

import keras_dtensor as kd

from ..support import (
    ON_TENSORFLOW,
    assert_close,
    assert_fits_like_stock,
    assert_sharded,
    integers,
    megatron,
    mlp,
    normal,
)


def assigned(variable):
    twin = kd.Variable("zeros", variable.shape, layout=variable.layout)
    twin.assign(variable)
    return twin


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda variable: pickle.loads(pickle.dumps(variable)),
    "deepcopy of the value": lambda variable: copy.deepcopy(variable.value),
    "assign": assigned,
    "ops.copy": keras.ops.copy,
    "numpy": lambda variable: variable.numpy(),
    "asarray": np.asarray,
    # Stock Keras shares the memory in one of these on each backend.
    "shallow": keras.Variable if ON_TENSORFLOW else copy.copy,
}


def with_a_table():
    """Its rows are updated in place."""
    ids, table = keras.Input((), dtype="int32"), kd.embedding.TableConfig(12, 4, split="rows")
    layer = kd.layers.ShardedEmbedding({"id": kd.embedding.FeatureConfig(table)})
    model = keras.Model(ids, layer({"id": ids})["id"])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    return kd.distribute(model, kd.DataParallel()), integers(10, 8)


def dense():
    return kd.distribute(mlp(keras.optimizers.SGD(1.0)), megatron()), normal(8, 8)


@pytest.mark.parametrize("make", [dense, with_a_table])
def test_copies_keep_the_old_values_while_training_goes_on(make):
    (model, x), y = make(), normal(8, 4)
    model.train_on_batch(x, y)
    weight = max(model.weights, key=lambda w: np.prod(w.shape))
    old = weight.numpy().copy()
    copies = {name: how(weight) for name, how in COPIES.items()}
    for _ in range(2):
        model.train_on_batch(x, y)
    new = weight.numpy()
    assert abs(new - old).max() > 1e-2
    assert_close(copies, dict.fromkeys(copies, old), 0)

    twin = copies["deepcopy"]
    assert twin.layout == weight.layout and twin.layout.is_split
    assert_sharded(twin)
    assert type(copies["pickle"]) is keras.Variable
    twin.assign(0 * old)
    assert_close(weight, new, 0)


def test_a_deep_copy_of_a_model_trains_on_its_own():
    (model, x), y = dense(), normal(8, 4)
    model.train_on_batch(x, y)
    twin, old = copy.deepcopy(model), model.get_weights()
    expected = model.train_on_batch(x, y)
    assert_close(twin.get_weights(), old, 0)
    assert_close(twin.train_on_batch(x, y), expected)
    assert_close(twin.get_weights(), model.get_weights())


@pytest.mark.engines("jax")
def test_replicas_on_cpus_share_their_memory_until_a_step_updates_them():
    def make():
        model = keras.Sequential([keras.Input((512,)), *(keras.layers.Dense(512) for _ in "ab")])
        model.layers[0].trainable = False
        model.compile("sgd", "mse")
        return model

    x = normal(8, 512)
    model = assert_fits_like_stock(make, kd.DataParallel(), x, x, epochs=2)
    shards = (layer.kernel.value.addressable_shards for layer in model.layers)
    assert [len({x.data.unsafe_buffer_pointer() for x in own}) for own in shards] == [1, 4]
