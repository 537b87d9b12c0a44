"""Variables that a step uses, and that the model does not list."""

import types

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dtensor as kd

from ..support import assert_close, assert_fits_alike, normal

PAIR = kd.Mesh({"batch": 2}, devices=[3, 1])


def recurrent():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(batch_shape=(4, 2, 3)), layers.GRU(4, stateful=True)])
    model.compile("sgd", "mse")
    return model


def test_a_stateful_rnn_carries_its_state_from_call_to_call():
    x, results = normal(4, 2, 3), []
    for model in (recurrent(), kd.distribute(recurrent(), kd.FullySharded())):
        seen = [model(x) for _ in range(3)] + [model.predict(x, verbose=0)]
        seen.append(model.layers[0].states[0].numpy())
        model.layers[0].reset_state()
        results.append([*seen, model(x)])
    assert np.abs(results[0][0] - results[0][1]).max() > 1e-2
    assert_close(results[1], results[0])


def test_a_stateful_rnn_trains_alike():
    x, y = normal(8, 2, 3), normal(8, 4)
    model, reference = assert_fits_alike(recurrent, kd.DataParallel(), x, y, batch_size=4)
    assert_close(model(x[:4]), reference(x[:4]))


@pytest.mark.parametrize("distribution", [kd.DataParallel(PAIR), None], ids=["pair", "none"])
def test_states_made_in_a_scope_follow_the_model_to_other_devices(distribution):
    with kd.FullySharded().scope():
        model = recurrent()
    reference, x = recurrent(), normal(4, 2, 3)
    reference.set_weights(model.get_weights())
    assert_close(kd.distribute(model, distribution)(x), reference(x))
    assert not isinstance(model.layers[0].states[0], kd.Variable)


class Counting(keras.Model):
    """Its variables are in an object that Keras does not look into."""

    def __init__(self):
        super().__init__()
        self.scale = self.add_weight((), "ones")
        variables = {"calls": keras.Variable(0.0), "shift": keras.Variable(0.0)}
        self.box = types.SimpleNamespace(**variables)

    def call(self, x):
        self.box.calls.assign_add(ops.mean(x))
        return x * self.scale * self.box.calls + self.box.shift


def test_a_call_reads_and_assigns_variables_of_any_object():
    x, results = normal(4, 2), []
    for model in (Counting(), kd.distribute(Counting(), kd.DataParallel())):
        results.append([])
        for shift in (0.0, 2.0, 5.0):
            model.box.shift.assign(shift)
            results[-1] += [model(x), model.box.calls.numpy()]
        model.box.calls.assign(7.0)
        results[-1].append(model(x))
    assert_close(results[1], results[0])


def test_a_loss_sees_a_variable_that_a_callback_changes():
    def make():
        weight = keras.Variable(1.0)
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1, kernel_initializer="ones")])
        model.compile("sgd", lambda y, p: weight * (y - p) ** 2)
        growth = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, logs: weight.assign_add(1)
        )
        return model, {"callbacks": [growth], "batch_size": 4, "shuffle": False, "verbose": 0}

    x, y, ((reference, theirs), (model, ours)) = normal(12, 2), normal(12, 1), (make(), make())
    reference.run_eagerly = True  # compiled by JAX, stock Keras keeps the first value
    reference.fit(x, y, **theirs)
    model.fit(x, y, distribution=kd.DataParallel(), **ours)
    assert_close(model.get_weights(), reference.get_weights())


@pytest.mark.engines("jax")
def test_a_variable_that_is_made_in_a_step_may_be_assigned_there():
    class Passing(layers.Layer):
        def call(self, x):
            return keras.random.dropout(x, 0.5, seed=keras.random.SeedGenerator(1))

        def compute_output_shape(self, shape):
            return shape

    model, x = keras.Sequential([keras.Input((8,)), Passing()]), np.ones((4, 8), "float32")
    expected = model(x)
    assert_close(kd.distribute(model, kd.DataParallel())(x), expected)
