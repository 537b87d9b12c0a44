"""Packed rows, run on CPUs, and attention that a model writes itself, compiled for an H100."""

import math
import re
import time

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

# The vocabulary, blocks, query heads, width, hidden units and key heads; and a batch.
SMALL, ROWS, LENGTH = (1000, 2, 4, 256, 704, 2), 4, 1024
CONVERSATIONS, LONG = 64, 32768


def conversations():
    """Log-normal lengths with a median of 200 tokens, cut at the row's length."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(math.log(200), 1, CONVERSATIONS), 8, LENGTH).astype(int)
    return [random.integers(1, SMALL[0], length, "int32") for length in lengths]


def speed(contender):
    """Real tokens a second, and the first weights' loss over all the conversations."""
    import keras
    from keras_hub import models

    distribution, documents, ends = data_parallel_of(contender, keras), conversations(), []
    if contender == "stock":
        ids = np.stack([np.pad(one, (0, LENGTH + 1 - len(one))) for one in documents])
        x = {"token_ids": ids[:, :-1], "padding_mask": ids[:, :-1] > 0}
        data = x, ids[:, 1:], (ids[:, 1:] > 0).astype("float32")
    else:
        import keras_dtensor as kd

        data = kd.pack_documents(documents, LENGTH, verbose=False)
        data = keras.tree.map_structure(lambda x: np.pad(x, [(0, -len(x) % ROWS), (0, 0)]), data)
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    with distribution.scope():
        model, random = models.LlamaCausalLM(models.LlamaBackbone(*SMALL)), np.random.default_rng(0)
        for weight in model.weights:  # the same on both sides
            if weight.ndim > 1:
                weight.assign(0.05 * random.standard_normal(weight.shape, "float32"))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")
        model.compile(keras.optimizers.SGD(0.0), loss, weighted_metrics=[])
        given = {"sample_weight": data[2], "shuffle": False}
        history = keras.Model.fit(model, *data[:2], ROWS, 2, 0, [clock], **given).history
    first, *others = device_parts(model.weights[0])
    require(sum(np.array_equal(part, first) for part in others) == DEVICES - 1, "replicas differ")
    tokens = sum(map(len, documents))
    return {"speed": tokens / np.diff(ends).min(), "loss": history["loss"][0] * len(data[1]) / ROWS}


def gemma():
    """One block of Gemma 2 9B, whose attention has a soft cap, and so is written with products."""
    from keras_hub import models

    import keras_dtensor as kd

    def make():
        sizes = 1024, 1, 16, 8, 3584, 28672, 256
        more = {"attention_logit_soft_cap": 50, "use_sliding_window_attention": True}
        return models.GemmaCausalLM(models.GemmaBackbone(*sizes, **more, dtype="mixed_bfloat16"))

    model, batch = large_models.weightless(make, 1, LONG)
    step = kd.plan(model, kd.HybridParallel(devices=1), batch, compile_for="h100").compiled
    # A fusion's inner values are never stored, so only what the entry computation holds counts.
    stored = re.search(rf"{LONG},{LONG}[\],]", step.text[step.text.index("\nENTRY") :])
    return {"working": step.working_bytes, "has_square": bool(stored)}


def packed_rows():
    ratio = speed_over_stock()
    show("Packed: real tokens a second, over stock Keras's padded rows", f"{ratio:.2f}", "≥ 2.5")


def gemma_rows():
    got = measured("gemma")
    figure = f"{got['working'] / 2**30:.1f} GiB, {'a' if got['has_square'] else 'no'} T x T array"
    show("Gemma 2's block at 32,768 tokens: working memory", figure, "None")


WORKERS = {"speed": speed, "gemma": gemma}
GROUPS = {"packed": packed_rows, "gemma": gemma_rows}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", WORKERS, GROUPS)
