"""`MixtureOfExperts` on its own, against NumPy."""

import keras
import numpy as np
import pytest

import keras_dtensor as kd

from ..support import assert_close, normal
from .models import data, mixture


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def token_by_token(layer, x):
    """The outputs, the probabilities and the choices, for a matrix of tokens."""

    def mlp(token, kernels, biases):
        *inner, (kernel, bias) = zip(kernels, biases or [0] * 3, strict=False)
        first, *second = (token @ kernel + bias for kernel, bias in inner)
        return np.prod([np.tanh(first), *second], 0) @ kernel + bias

    kernels, biases = ([w.numpy() for w in own] for own in (layer.kernels, layer.biases))
    shared = [[w.numpy() for w in dense.weights] for dense in layer.shared]
    probabilities = softmax(x @ layer.router.kernel.numpy())
    chosen, outputs = np.argsort(-probabilities)[:, : layer.top_k], np.zeros_like(x)
    for n, token in enumerate(x):
        gates = probabilities[n, chosen[n]]
        for expert, gate in zip(
            chosen[n], gates / (gates.sum() if len(gates) > 1 else 1), strict=True
        ):
            outputs[n] += gate * mlp(
                token, [k[expert] for k in kernels], [b[expert] for b in biases]
            )
        if shared:
            outputs[n] += mlp(token, [w[0] for w in shared], [b for w in shared for b in w[1:]])
    return outputs, probabilities, chosen


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 4, 8), {"top_k": 2}),
        ((5, 8), {"top_k": 1, "gated": False}),
        ((2, 3, 2, 8), {"top_k": 6, "use_bias": True, "num_shared_experts": 2}),
    ],
)
def test_each_token_gets_the_sum_of_its_experts(shape, options):
    layer = kd.layers.MixtureOfExperts(6, intermediate_dim=5, activation="tanh", **options)
    layer.build(shape)
    layer.set_weights([normal(*w.shape, seed=n) / 2 for n, w in enumerate(layer.weights)])
    x = normal(*shape)
    assert_close(layer(x), token_by_token(layer, x.reshape(-1, 8))[0].reshape(shape))


def test_masked_tokens_count_neither_in_the_load_nor_in_the_balancing_loss():
    layer = kd.layers.MixtureOfExperts(6, 2, 5, balance_loss_weight=0.3)
    x, mask = normal(3, 4, 8), np.arange(4) < [[4], [1], [2]]
    layer(x, mask=mask, training=True)
    _, probabilities, chosen = token_by_token(layer, x[mask])
    load = np.bincount(chosen.ravel(), minlength=6) / chosen.size
    assert_close(layer.load.numpy(), load)
    assert_close(layer.losses, [0.3 * 6 * load @ probabilities.mean(0)])


@pytest.mark.parametrize("distribution", [None, kd.FullySharded])
def test_the_load_is_logged(distribution):
    model, callbacks = mixture(is_skewed=True), [kd.callbacks.ExpertLoad()]
    given = {"distribution": distribution()} if distribution else {}
    history = model.fit(*data(), batch_size=8, verbose=0, callbacks=callbacks, **given).history
    assert history["expert_load"] == [4]


def test_it_saves_and_loads(tmp_path):
    options = {"num_shared_experts": 1, "use_bias": True, "kernel_initializer": "he_normal"}
    model, (x, _) = mixture(top_k=3, gated=False, activation="gelu", **options), data()
    expected = model(x)
    kd.distribute(model, kd.HybridParallel(expert=4)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("m0").get_config() == model.get_layer("m0").get_config()
    assert_close(loaded(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k is at most num_experts, 4"),
        ({"num_experts": 2.5}, "num_experts is a whole number"),
        ({"balance_loss_weight": -1}, "balance_loss_weight is 0 or more"),
        ({"activation": keras.layers.PReLU}, "not a layer"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    with pytest.raises(ValueError, match=message):
        kd.layers.MixtureOfExperts(
            **{"num_experts": 4, "top_k": 2, "intermediate_dim": 8} | options
        )
