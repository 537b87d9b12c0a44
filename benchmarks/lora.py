"""LoRA on every linear layer. `large` is compiled for H100s and needs no GPU; `speed` is run."""

import math
import time

import language_models
import large_models
import numpy as np
from common import (
    DEVICES,
    data_parallel_of,
    device_parts,
    measured,
    print_groups,
    require,
    show,
    speed_over_stock,
)

LLAMA_8B, GPUS, TOKENS, RANK = (32, 32, 4096, 14336), 8, 4096, 16
# The vocabulary, blocks, query heads, width, hidden units and key heads; and a batch.
WIDE, WIDE_BATCH = (1000, 2, 8, 1024, 2816, 4), (8, 128)


def large(blocks):
    """Data parallel, with one row a device."""
    import keras

    import keras_dtensor as kd

    model, batch = large_models.llama(blocks, *LLAMA_8B[1:], GPUS, TOKENS)
    with kd.weightless():
        kd.enable_lora(model, RANK)
        model.compile(keras.optimizers.AdamW(), model.loss, weighted_metrics=[])
    distribution = kd.DataParallel(kd.Mesh({"batch": GPUS}))
    step = kd.plan(model, distribution, batch, compile_for="h100").compiled
    require({one.kernel for one in step.attention} == {"fused"}, "attention is not fused")

    def size(weights):
        return sum(math.prod(weight.shape) for weight in weights)

    kernels = size(w for w in model.weights if w.name in ("kernel", "reverse_embeddings"))
    adapters = size(model.trainable_weights)
    first = size(w for w in model.weights if "_0/self_attention/" in w.path and w.name == "kernel")
    # A frozen kernel has two products and an adapter three, of two FLOPs a parameter and token.
    # The first block's queries, keys and values pass no gradient on. Causal attention has seven
    # products of half the scores.
    unneeded = first - LLAMA_8B[2] ** 2
    least = TOKENS * (4 * kernels - 2 * unneeded + 6 * adapters + 7 * blocks * TOKENS * LLAMA_8B[2])
    all_reduce = 2 * (GPUS - 1) / GPUS * 4 * adapters
    return {"flops": step.flops / least, "sent": step.traffic_bytes, "adapters": all_reduce}


def speed(contender):
    """Steps per second of a wide Llama with Keras's own LoRA, data parallel on four CPUs."""
    import keras
    from keras_hub import models

    distribution = data_parallel_of(contender, keras)
    random, (rows, length), ends = np.random.default_rng(0), WIDE_BATCH, []
    ids = random.integers(0, WIDE[0], (rows, length + 1), "int32")
    x = {"token_ids": ids[:, :-1], "padding_mask": ids[:, 1:] >= 0}
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    with distribution.scope():
        model = models.LlamaCausalLM(models.LlamaBackbone(*WIDE))
        language_models.adapt(model, random)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss, weighted_metrics=[])
        history = keras.Model.fit(model, x, ids[:, 1:], rows, 5, 0, [clock], shuffle=False).history
    first, *others = device_parts(model.trainable_weights[0])
    require(sum(np.array_equal(part, first) for part in others) == DEVICES - 1, "replicas differ")
    return {"speed": 1 / np.diff(ends).min(), "loss": history["loss"][-1]}


def large_rows():
    got = measured("large", LLAMA_8B[0])
    show("Llama 8B, 4,096 tokens: arithmetic over the least", f"{got['flops']:.3f}", "≤ 1.03")
    figure = (
        f"{got['sent'] / got['adapters']:.2f} ({got['sent'] / LLAMA_8B[0] / 2**20:.1f} MiB a block)"
    )
    show("Bytes sent on 8, over one all-reduce of the adapters", figure, "1")


def speed_rows():
    ratio = speed_over_stock()
    show("Run on four CPUs: a wide Llama's speed over stock Keras's", f"{ratio:.2f}", "≥ 1.3")


WORKERS = {"large": large, "speed": speed}
GROUPS = {"large": large_rows, "speed": speed_rows}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", WORKERS, GROUPS)
