"""A step's gradients and its update, taken apart."""

import keras
import pytest

import keras_dtensor as kd
from keras_dtensor import backends, context
from keras_dtensor.training import building, updates
from keras_dtensor.training.compiler import Task
from keras_dtensor.training.session import session_of

from ..support import assert_same_state, mlp, normal

OPTIMIZERS = {
    "clipped": lambda: keras.optimizers.Adam(0.1, global_clipnorm=0.1),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.5)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_gradients_of_two_halves_and_one_update_equal_a_whole_step(name):
    x, y = normal(16, 8), normal(16, 4)
    reference, model = mlp(OPTIMIZERS[name]()), mlp(OPTIMIZERS[name]())
    session = session_of(kd.distribute(model, kd.FullySharded()))
    building.prepare(session, "train", lambda: (x, y))

    def in_halves(halves):
        with context.intercepted(held := updates.HeldUpdates(model)):
            for half in halves:
                backends.current().step(model, "train", half)
            first, second = held.take()
        pairs = zip(first.gradients, second.gradients, strict=True)
        updates.apply(first, [(a + b) / 2 for a, b in pairs])

    for _ in range(2):
        reference.train_on_batch(x, y)
        session.run(Task("train", in_halves), [(x[:8], y[:8]), (x[8:], y[8:])])
    assert_same_state(model, reference)
