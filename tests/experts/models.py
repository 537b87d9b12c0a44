"""Small models with experts, and what the tests ask of their compiled steps."""

import keras
import numpy as np

import keras_dtensor as kd

from ..support import normal

EXPERTS, WIDTH, UNITS, LENGTH = 8, 16, 20, 6


def mixture(blocks=1, is_skewed=False, dtype=None, **options):
    """If it `is_skewed`, every token picks the first two experts."""
    inputs = keras.Input((LENGTH, WIDTH))
    x = keras.layers.Dense(WIDTH, "sigmoid" if is_skewed else None, name="first")(inputs)
    options = {"top_k": 2, "balance_loss_weight": 0.5, "dtype": dtype, **options}
    for n in range(blocks):
        layer = kd.layers.MixtureOfExperts(EXPERTS, intermediate_dim=UNITS, name=f"m{n}", **options)
        x = keras.layers.Add(name=f"block{n}")([x, layer(x)])
        for bias in layer.biases:
            bias.assign(normal(*bias.shape))
        if is_skewed:
            layer.router.kernel.assign(layer.router.kernel.numpy() + (np.arange(EXPERTS) < 2))
    model = keras.Model(inputs, x)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def data(rows=8):
    return normal(2, rows, LENGTH, WIDTH)


def assert_routed(model, engine, count=1):
    plan = kd.plan(model)
    assert len(plan.compiled.experts) == count
    is_dense = any("the experts" in note for note in plan.replicated)
    assert is_dense == (engine == "tf-dtensor")
    assert all((call.capacity is None) == is_dense for call in plan.compiled.experts)


def sent(model, op, axis):
    """The collectives of this kind that the mixtures make over a mesh axis."""
    return [c for c in kd.plan(model).compiled.collectives if c.op == op and axis in c.axes]
