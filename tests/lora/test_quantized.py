"""QLoRA: kernels stay quantised as they travel and between the passes."""

import keras
import numpy as np
import pytest
from keras import layers, quantizers

import keras_dtensor as kd
from keras_dtensor import _compat

from ..support import assert_close, assert_fits_like_stock, normal

CONFIGS = {
    "int8": lambda: quantizers.Int8QuantizationConfig(activation_quantizer=None),
    "int4": lambda: quantizers.Int4QuantizationConfig(block_size=8),
}


def quantized(mode, *middle, width=16):
    model = keras.Sequential([keras.Input((4, width)), *middle])
    model.quantize(config=CONFIGS[mode]())
    for layer in middle:
        layer.enable_lora(2)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.parametrize(
    ("mode", "options"),
    [("int4", {"fsdp": 2, "tensor": 2, "remat": True}), ("int8", {"fsdp": 4, "micro_batches": 2})],
    ids=["int4", "int8"],
)
def test_training_equals_one_device(mode, options):
    def make():
        heads = layers.EinsumDense("btd,dnh->btnh", (4, 4, 8), "tanh", "nh")
        joined = layers.EinsumDense("btnh,nhd->btd", (4, 16))
        return quantized(mode, layers.Dense(16, "tanh"), heads, joined, layers.Dense(16))

    data = normal(8, 4, 16), normal(8, 4, 16, seed=1)
    assert_fits_like_stock(make, kd.HybridParallel(**options), *data, epochs=3)


@pytest.mark.engines("jax", "tf-xla")
def test_no_kernel_is_kept_or_sent_expanded():
    def compiled(depth):
        dense = (layers.Dense(256, "tanh", False) for _ in range(depth))
        model = quantized("int4", *dense, width=256)
        model.train_on_batch(*[normal(4, 4, 256)] * 2, distribution=kd.FullySharded())
        return kd.plan(model).compiled

    few, many, expanded = compiled(2), compiled(5), 4 * 256 * 256
    assert (many.working_bytes - few.working_bytes) / 3 < expanded / 2
    # Two gathers of an eighth of those bytes, and of the scales and zeros of 32 blocks.
    assert (many.traffic_bytes - few.traffic_bytes) / 3 < expanded / 2


@pytest.mark.parametrize("mode", CONFIGS)
def test_a_weightless_model_is_quantised_without_values(mode, tmp_path):
    def make():
        ids = keras.Input((4,), dtype="int32")
        table = layers.ReversibleEmbedding(12, 16, tie_weights=False)
        x = layers.EinsumDense("btd,de->bte", (4, 16))(layers.Dense(16)(table(ids)))
        model = keras.Model(ids, table(x + layers.Embedding(12, 16)(ids), reverse=True))
        model.quantize(config=CONFIGS[mode]())
        return model

    reference, ids = make(), np.arange(16).reshape(4, 4) % 12
    with kd.weightless():
        model = make()
    assert all(_compat.is_valueless(weight) for weight in model.weights if weight.ndim > 1)
    assert [x.dtype_policy for x in model.layers] == [x.dtype_policy for x in reference.layers]
    kd.save(reference, tmp_path)
    kd.restore(model, tmp_path, kd.FullySharded())
    assert_close(model.predict_on_batch(ids), reference(ids))


def test_enabling_lora_reads_no_quantised_kernel(monkeypatch):
    with kd.weightless():
        model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(7)])
        model.quantize("int4")
        read, stock = [], keras.KerasTensor.__getitem__
        monkeypatch.setattr(
            keras.KerasTensor, "__getitem__", lambda *x: read.append(x) or stock(*x)
        )
        kd.enable_lora(model, 2)
    assert read  # Keras has unpacked a symbolic tensor
    assert [tuple(w.shape) for w in model.trainable_weights] == [(256, 2), (2, 7)]
