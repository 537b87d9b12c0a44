"""Random values are compared with our own one-device mesh, and checked statistically."""

import keras
import numpy as np
import pytest

import keras_dtensor as kd

from ..support import MESHES, SQUARE, assert_close, assert_same_state, megatron, mlp, normal

ONE = kd.Mesh({"batch": 1, "model": 1})


def train_with_dropout(mesh):
    keras.utils.set_random_seed(3)
    rules = {"up/kernel": (None, "model"), "up/output": ("batch", "model")}
    with kd.ModelParallel(kd.LayoutMap(mesh, rules)).scope():
        model = keras.Sequential(
            [
                keras.Input((8,)),
                keras.layers.Dense(16, kernel_initializer="he_normal", name="up"),
                keras.layers.Dropout(0.5),  # split on both axes
                keras.layers.Dense(4),
                keras.layers.GaussianNoise(0.1),  # then on the batch alone
                keras.layers.Dropout(0.25),
            ]
        )
    model.compile("sgd", "mse")
    history = model.fit(normal(11, 8), normal(11, 4), batch_size=4, epochs=2, verbose=0).history
    return model, history


@pytest.fixture(scope="module")
def on_one_device():
    return train_with_dropout(ONE)


@pytest.mark.parametrize("mesh", MESHES)
def test_initial_weights_shuffling_and_dropout_do_not_depend_on_the_mesh(mesh, on_one_device):
    model, history = train_with_dropout(MESHES[mesh])
    assert_close(history, on_one_device[1])
    assert_same_state(model, on_one_device[0])


class Draws(keras.Model):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(1)

    def call(self, x):
        shape, seed, random = keras.ops.shape(x), self.seed, keras.random
        logits = keras.ops.log(keras.ops.ones_like(x[:, :3]) * np.float32([0.1, 0.2, 0.7]))
        return {
            "uniform": x + random.uniform(shape, seed=seed),
            "normal": x + random.normal(shape, seed=seed),
            "truncated": x + random.truncated_normal(shape, seed=seed),
            "integer": random.randint(shape, 2, 7, seed=seed),
            "dropout": random.dropout(x + 1, 0.25, seed=seed),
            "categorical": random.categorical(logits, 256, seed=seed),
            "gamma": random.gamma(shape, 0.5, seed=seed),
        }


def test_draws_have_the_right_distributions_and_change_at_each_call():
    x = np.zeros((128, 256), "float32")
    model = kd.distribute(Draws(), kd.DataParallel(SQUARE))
    first, second = model.predict_on_batch(x), model.predict_on_batch(x)
    assert_close(first, kd.distribute(Draws(), kd.DataParallel(ONE)).predict_on_batch(x), 1e-4)
    moments = {
        "uniform": (0.5, 1 / 12),
        "normal": (0, 1),
        "truncated": (0, 0.7737),
        "integer": (4, 2),
        "dropout": (1, 1 / 3),
        "categorical": (1.6, 0.44),
        "gamma": (0.5, 0.5),
    }
    for name, (mean, variance) in moments.items():
        a = first[name].astype(float)
        assert a.mean() == pytest.approx(mean, abs=0.03), name
        assert a.var() == pytest.approx(variance, rel=0.07), name
        for other in (second[name], np.roll(a, 1, 0), np.roll(a, 1, 1)):
            assert abs(np.corrcoef(a.ravel(), other.ravel())[0, 1]) < 0.03, name
    assert np.abs(first["truncated"]).max() <= 2


@pytest.mark.engines("tf-xla")
def test_both_tensorflow_engines_share_one_stream():
    def noisy():
        return kd.distribute(mlp(middle=[keras.layers.Dropout(0.5, seed=1)]), megatron())

    under_xla = noisy()(normal(4, 8), training=True)
    kd.shutdown()
    try:
        kd.initialize(virtual_cpus=4, engine="dtensor")
        model = noisy()
        assert_close(model(normal(4, 8), training=True), under_xla)
        assert kd.plan(model).engine == "dtensor"
    finally:
        kd.shutdown()
        kd.initialize(virtual_cpus=4)
