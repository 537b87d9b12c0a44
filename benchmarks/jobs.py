"""Tuning jobs on large models without weights, to compile for H100s."""

import large_models

# The vocabulary, query heads, width, hidden units and key heads.
LLAMAS = {
    "1b": (128256, 32, 2048, 8192, 8),
    "7b": (32000, 32, 4096, 11008, 32),
    "8b": (128256, 32, 4096, 14336, 8),
    "70b": (128256, 64, 8192, 28672, 8),
}


def job(name, blocks, rows, length, tuning="full", loss="fused"):
    """A compiled model and the shapes of its batch.

    `tuning` is "full", "lora" or "qlora". `loss` is "fused", "stock", or "accuracy" for Keras's
    own loss with that metric.
    """
    import keras
    from keras_hub import models

    import keras_dtensor as kd

    kd.initialize(virtual_cpus=1)
    dtype = "mixed_bfloat16" if tuning == "full" else "bfloat16"
    with kd.weightless():
        if name == "qwen3-30b":
            vocabulary, _, *sizes = large_models.QWEN3_30B
            model = large_models.qwen(vocabulary, blocks, *sizes, head_dim=128, dtype=dtype)
        elif name == "gpt2":
            backbone = models.GPT2Backbone(50257, blocks, 12, 768, 3072, 0.0, length, dtype=dtype)
            model = models.GPT2CausalLM(backbone)
        else:
            vocabulary, *sizes = LLAMAS[name]
            backbone = models.LlamaBackbone(vocabulary, blocks, *sizes, dtype=dtype)
            model = models.LlamaCausalLM(backbone)
        if tuning == "qlora":
            linear = keras.layers.Dense, keras.layers.EinsumDense
            model.quantize("int4", filters=lambda layer: isinstance(layer, linear))
        if tuning != "full":
            kd.enable_lora(model, 16)
        kind = kd.losses if loss == "fused" else keras.losses
        metrics = [keras.metrics.SparseCategoricalAccuracy()] if loss == "accuracy" else []
        crossentropy = kind.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), crossentropy, weighted_metrics=metrics)
    ids, mask = (keras.KerasTensor((rows, length), kind) for kind in ("int32", "bool"))
    return model, ({"token_ids": ids, "padding_mask": mask}, ids)
