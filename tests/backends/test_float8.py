"""Keras's float8 layers multiply in float8 on the GPUs that can, with Keras's own numbers."""

import re

import keras
import pytest

import keras_dtensor as kd

from ..support import assert_fits_like_stock, normal


def quantized(width=16, dtype=None):
    layers = [
        keras.layers.Dense(width, "tanh", dtype=dtype),
        keras.layers.EinsumDense("btd,dnh->btnh", (None, 2, width), dtype=dtype),
    ]
    model = keras.Sequential([keras.Input((4, width)), *layers])
    model.quantize("float8")
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.engines("jax", "tf-xla")
@pytest.mark.parametrize("is_direct", [True, False])
def test_the_rewritten_step_gives_the_numbers_of_keras(monkeypatch, is_direct):
    from keras_dtensor.backends.xla import float8

    rewritten, stock = [], float8._multiply_directly
    monkeypatch.setattr(float8, "needs_help", lambda: True)
    monkeypatch.setattr(float8, "has_products", lambda: is_direct)
    monkeypatch.setattr(float8, "_multiply_directly", lambda *x: rewritten.append(stock(*x)))
    data, distribution = (normal(8, 4, 16), normal(8, 4, 2, 16)), kd.FullySharded()
    model = assert_fits_like_stock(quantized, distribution, *data, epochs=3, tolerance=1e-4)
    assert len(rewritten) == 5 * is_direct
    gathers = {c.dtype for c in kd.plan(model).compiled.collectives if c.op == "all-gather"}
    assert "uint8" in gathers


@pytest.mark.engines("jax")
def test_products_that_fail_their_first_use_are_not_taken(monkeypatch):
    from keras_dtensor.backends.xla import float8

    assert float8._passes_trial.__wrapped__()
    monkeypatch.setattr(float8, "_product", lambda a, b, stock=float8._product: 1.1 * stock(a, b))
    with pytest.warns(UserWarning, match="float8 products failed their check: one is off by 10%"):
        assert not float8._passes_trial.__wrapped__()


@pytest.mark.cuda
@pytest.mark.engines("jax")
@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_on_gpus_kernels_are_gathered_in_float8_and_hopper_multiplies_in_it(gpu):
    with kd.weightless():
        model = quantized(512, "mixed_bfloat16")
    batch = keras.KerasTensor((256, 4, 512)), keras.KerasTensor((256, 4, 2, 512))
    step = kd.plan(model, kd.HybridParallel(fsdp=2, devices=2), batch, compile_for=gpu).compiled
    gathers = [c for c in step.collectives if c.op == "all-gather" and c.bytes > 2**12]
    assert {c.dtype for c in gathers} == {"uint8"}
    assert "f8e4m3" in step.text and "f8e5m2" in step.text
    kinds = dict(re.findall(r"(%\S+) = (\w+)\[", step.text))
    products = re.findall(r"(?: dot|custom-call)\((%[^,]+), (%[^,)]+)", step.text)
    is_narrow = [all(kinds.get(x, "").startswith("f8") for x in pair) for pair in products]
    assert is_narrow == [gpu == "h100"] * 5
