"""Tuning every weight of Llama 8B's blocks on one GPU, with and without offload. With TOY=1, a CPU.

A step has 32,768 tokens, AdamW, mixed bfloat16 and recomputation.
"""

import time

import numpy as np
from common import TOY, measured, peak_device_bytes, print_groups, require, require_one_gpu, show

# The vocabulary, blocks, query heads, width, hidden units and key heads; and a batch.
SIZES, BATCH = (32000, 6, 32, 4096, 14336, 8), (8, 4096)
if TOY:
    SIZES, BATCH = (100, 4, 4, 128, 256, 2), (2, 16)


def step(offload):
    import keras
    from keras_hub import models

    import keras_dtensor as kd

    kd.initialize()
    require_one_gpu()
    keras.utils.set_random_seed(0)
    with kd.HybridParallel(remat=True, offload=offload).scope():
        model = models.LlamaCausalLM(models.LlamaBackbone(*SIZES, dtype="mixed_bfloat16"))
    loss, ends = kd.losses.SparseCategoricalCrossentropy(from_logits=True), []
    model.compile(keras.optimizers.AdamW(1e-5), loss, weighted_metrics=[])
    ids = np.random.default_rng(0).integers(0, SIZES[0], (2 * BATCH[0], BATCH[1]), "int32")
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.time()))
    run = {"epochs": 3, "verbose": 0, "shuffle": False, "callbacks": [clock]}
    x = {"token_ids": ids, "padding_mask": ids >= 0}
    history = keras.Model.fit(model, x, ids, BATCH[0], **run).history  # KerasHub's needs Grain
    compiled = kd.plan(model).compiled
    require(bool(compiled.host_bytes) == bool(offload), "the state is not where it was asked for")
    peak = peak_device_bytes() / compiled.memory_bytes
    return {"seconds": np.diff(ends).min(), "loss": history["loss"][-1], "peak": peak}


def rows():
    kept, moved = (measured("step", offload) for offload in ((), ("optimizer", "weights")))
    require(abs(moved["loss"] / kept["loss"] - 1) < 0.01, "the losses differ")
    show("Speed, over that without offload", f"{kept['seconds'] / moved['seconds']:.2f}", "≥ 0.7")
    show("The allocator's peak, over the compiled figure", f"{moved['peak']:.2f}", "0.95 to 1.05")


if __name__ == "__main__":
    print_groups(__doc__, "Measure", {"step": step}, {"gpu": rows})
