"""Steps per second and peak memory of KerasHub's language models, with and without this library.

`speed.py` runs these workers.
"""

import contextlib
import time

import numpy as np
from common import (
    DEVICES,
    TOY,
    data_parallel_of,
    device_parts,
    held_bytes,
    peak_device_bytes,
    require,
    require_one_gpu,
    stock_devices,
)

# The vocabulary, blocks, heads, width and hidden units.
GPT2_SIZES, GPT2_BATCH, GPT2_STEPS = (50257, 12, 12, 768, 3072), (16, 1024), 30
if TOY:
    GPT2_SIZES, GPT2_BATCH, GPT2_STEPS = (512, 1, 2, 16, 32), (2, 512), 1


def _trained(keras, model, loss, shape, steps, **more):
    vocabulary = model.backbone.vocabulary_size
    ids = np.random.default_rng(0).integers(
        0, vocabulary, (shape[0] * steps, shape[1] + 1), "int32"
    )
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:], bool)}
    model.compile(keras.optimizers.Adam(1e-4), loss(from_logits=True), weighted_metrics=[])
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    more |= {"batch_size": shape[0], "epochs": 3, "verbose": 0, "shuffle": False}
    # The ids are ready, so both sides skip the input pipeline of KerasHub's own `fit`.
    losses = keras.Model.fit(model, x, ids[:, 1:], callbacks=[clock], **more).history
    require(list(losses) == ["loss"], "a metric reads the logits")
    return {"speed": steps / np.diff(ends).min(), "loss": losses["loss"][0]}


def gpt2_model():
    from keras_hub import models

    return models.GPT2CausalLM(models.GPT2Backbone(*GPT2_SIZES, dropout=0, dtype="mixed_bfloat16"))


def gpt2(contender):
    """124M parameters in bfloat16, on one GPU."""
    if contender == "torch":
        import torch_gpt2

        return torch_gpt2.trained(*GPT2_SIZES, GPT2_BATCH, GPT2_STEPS)
    import keras

    loss, scope = keras.losses.SparseCategoricalCrossentropy, contextlib.nullcontext()
    if contender != "stock":
        import keras_dtensor as kd

        kd.initialize()
        loss = kd.losses.SparseCategoricalCrossentropy
        scope = kd.DataParallel(remat=contender == "remat").scope()
    require_one_gpu()
    keras.utils.set_random_seed(0)
    with scope:
        result = _trained(keras, gpt2_model(), loss, GPT2_BATCH, GPT2_STEPS)
    return result | {"memory": peak_device_bytes()}


def llama(contender):
    """Four blocks in Llama 3's proportions, on a 2x4 mesh of virtual CPUs."""
    import keras
    import keras_hub

    hub, loss = keras_hub.models, keras.losses.SparseCategoricalCrossentropy
    if contender == "stock":
        stock_devices(keras, 8)
        mesh = keras.distribution.DeviceMesh((2, 4), ["batch", "model"])
        layouts = hub.LlamaBackbone.get_layout_map(mesh)
        distribution = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    else:
        import keras_dtensor as kd

        kd.initialize(virtual_cpus=8)
        rules = {
            "token_embedding/embeddings": ("model", None),
            "(query|key|value)/kernel": (None, "model", None),
            "attention_output/kernel": ("model", None, None),
            "(reverse_embeddings|(.*gate|.*intermediate)_dense/kernel)": (None, "model"),
            ".*output_dense/kernel": ("model", None),
        }
        layouts = kd.LayoutMap(kd.Mesh({"batch": 2, "model": 4}), rules)
        distribution = kd.ModelParallel(layouts, sequence_parallel=True)
        loss = kd.losses.SparseCategoricalCrossentropy
    keras.utils.set_random_seed(0)
    with distribution.scope():
        model = hub.LlamaCausalLM(hub.LlamaBackbone(8016, 4, 8, 256, 896, 4))
        result = _trained(keras, model, loss, (16, 256), 2)
    for weight in model.weights:
        parts = device_parts(weight)
        # KerasHub's map has no rule for the output head.
        if weight.ndim > 1 and (contender, weight.name) != ("stock", "reverse_embeddings"):
            require(parts[0].size * 4 <= np.prod(weight.shape), f"{weight.path} is not split")
        else:
            require(all(np.array_equal(part, parts[0]) for part in parts), "replicas differ")
    return result | {"memory": _largest_program()}


def _largest_program():
    """The compiler's count of the bytes that a device needs."""
    import jax.extend

    programs = jax.extend.backend.get_backend().live_executables()
    return max(map(held_bytes, (program.get_compiled_memory_stats() for program in programs)))


def first_step(contender):
    """A GPT-2 of twelve narrow blocks, from its first layer's making to its first step's end."""
    import keras
    import keras_hub

    start = time.perf_counter()
    distribution = data_parallel_of(contender, keras)
    ids = np.random.default_rng(0).integers(0, 1000, (8, 32), "int32")
    with distribution.scope():
        backbone = keras_hub.models.GPT2Backbone(1000, 12, 4, 128, 512, dropout=0)
        model = keras_hub.models.GPT2CausalLM(backbone)
        model.fit({"token_ids": ids, "padding_mask": ids >= 0}, ids, verbose=0)
    seconds = time.perf_counter() - start
    require(len(device_parts(model.weights[0])) == DEVICES, "the model is not on every device")
    return {"seconds": seconds}


def adapt(model, random):
    """Put Keras's own LoRA on every linear layer, and draw the matrices from `random`."""
    linear = [w.path.split("/")[-2] for w in model.weights if w.name == "kernel"]
    model.backbone.enable_lora(8, sorted(set(linear)))
    for weight in model.weights:  # the same on both sides
        if weight.ndim > 1:
            weight.assign(0.02 * random.standard_normal(weight.shape, "float32"))
