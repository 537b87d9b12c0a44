"""Routed experts beside KerasHub's dense ones. `large` is compiled for H100s, and needs no GPU."""

import contextlib
import math
import re
import statistics
import time

import numpy as np
from common import DEVICES, TOY, device_parts, measured, print_groups, require, show, stock_devices
from large_models import GIB, QWEN3_30B, qwen, qwen3_30b, qwen_with_a_shared_expert

# The sizes are those of `qwen`.
SMALL, SMALL_BATCH = (1000, 2, 4, 256, 512, 32, 2), (16, 128)
ON_A_GPU, GPU_BATCH = (32000, 2, 16, 2048, 768, 64, 4), (4, 2048)
if TOY:
    ON_A_GPU, GPU_BATCH = (100, 1, 4, 32, 16, 8, 2), (2, 16)
LARGE, GPUS, TOKENS = QWEN3_30B, 16, 4096


def speed(contender, is_skewed, on_a_gpu=False, family="Qwen3Moe"):
    """Steps per second. If it `is_skewed`, all scores tie, so all tokens pick the same experts."""
    import keras

    if contender == "stock":
        scope = contextlib.nullcontext()
        if not on_a_gpu and keras.backend.backend() == "jax":
            stock_devices(keras)
            scope = keras.distribution.DataParallel().scope()
    else:
        import keras_dtensor as kd

        kd.initialize(virtual_cpus=None if on_a_gpu else DEVICES)
        scope = kd.HybridParallel(expert=1 if on_a_gpu else DEVICES).scope()
    sizes, (rows, length) = (ON_A_GPU, GPU_BATCH) if on_a_gpu else (SMALL, SMALL_BATCH)
    random, steps, ends = np.random.default_rng(0), 5 if on_a_gpu else 1, []
    ids = random.integers(0, sizes[0], (rows * steps, length + 1), "int32")
    x = {"token_ids": ids[:, :-1], "padding_mask": ids[:, 1:] >= 0}
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    with scope:
        make = qwen if family == "Qwen3Moe" else qwen_with_a_shared_expert
        model = make(*sizes, dtype="mixed_bfloat16" if on_a_gpu else None)
        for weight in model.weights:  # the same on both sides
            if weight.ndim > 1:
                weight.assign(0.02 * random.standard_normal(weight.shape, "float32"))
            if is_skewed and "sparse_feedforward_gate" in weight.path:
                weight.assign(np.zeros(weight.shape, "float32"))
                weight.trainable = False
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss, weighted_metrics=[], jit_compile=True)
        history = keras.Model.fit(model, x, ids[:, 1:], rows, 4, 0, [clock], shuffle=False).history
    if contender != "stock":
        require(all(call.capacity for call in kd.plan(model).compiled.experts), "it is not routed")
    if contender != "stock" and not on_a_gpu:
        stacks = [w for w in model.weights if "expert_feedforward" in w.path]
        require({len(device_parts(w)[0]) for w in stacks} == {sizes[5] // DEVICES}, "not split")
    return {"speed": steps / np.diff(ends).min(), "loss": history["loss"][-1]}


def large(blocks):
    """Qwen3-30B-A3B's shape, with one row a device."""
    import keras_dtensor as kd

    *_, width, units, experts, top_k = LARGE
    model, batch = qwen3_30b(blocks, GPUS, TOKENS)
    distribution = kd.HybridParallel(expert=GPUS, devices=GPUS, remat=True)
    plan = kd.plan(model, distribution, batch, compile_for="h100")
    step, stacks = plan.compiled, [p for p in plan.placements if "expert_feedforward" in p.path]
    require({p.layout.axes[0] for p in stacks} == {"expert"}, "the experts are not split")
    (capacity,) = {call.capacity for call in step.experts}
    rounds = math.ceil(TOKENS * top_k / experts / capacity)
    # Three kernels, each in one product forward and two backward.
    least = blocks * TOKENS * top_k * 9 * 2 * width * units
    ratio = rounds * expert_flops(step.text) / least
    require(ratio >= 1, "some of the experts' products were not found")
    return {"memory": step.memory_bytes, "arithmetic": ratio, "rounds": rounds}


def expert_flops(text):
    """Of one round, on one device: the compiled products that come of the experts' einsums."""
    from keras_dtensor.backends.xla import arithmetic, hlo

    return sum(
        runs * arithmetic.of_instruction(found, known)
        for program, runs in hlo.programs(text)
        for known in hlo.parsed(program).values()
        for found in known.values()
        if re.search("aetd,aedh|aeth,aehd", found.string)
    )


def ratio_of_speeds(count, *setting, engine="jax"):
    rounds = [
        [measured("speed", name, *setting, engine=engine) for name in ("ours", "stock")]
        for _ in range(count)
    ]
    ours, stock = (side["loss"] for side in rounds[0])
    require(math.isclose(ours, stock, rel_tol=1e-3), f"the losses are {ours} and {stock}")
    return f"{statistics.median(ours['speed'] / stock['speed'] for ours, stock in rounds):.2f}"


def speed_rows():
    show("Speed over stock Keras's, 2 of 32 experts", ratio_of_speeds(3, False), "≥ 3")
    show("When all tokens pick the same two", ratio_of_speeds(3, True), "≥ 0.8")


def tensorflow_rows():
    """Stock Keras has no data parallelism under XLA there, so it has one device with all cores."""
    ratio = ratio_of_speeds(3, False, False, "QwenMoe", engine="tf-xla")
    show("QwenMoe on TensorFlow under XLA: speed over stock Keras's", ratio, "≥ 2.5")


def large_rows():
    got = measured("large", LARGE[1])
    show("Qwen3-30B-A3B on 16 H100s: memory", f"{got['memory'] / GIB:.1f} GiB", "≤ 72")
    figure = f"{got['arithmetic']:.2f}, in {got['rounds']} rounds"
    show("The experts' arithmetic at an even load, over the least", figure, "≤ 1.5")


def gpu_rows():
    show("On a GPU: speed over stock Keras's, 4 of 64 experts", ratio_of_speeds(1, False, True), "")


WORKERS = {"speed": speed, "large": large}
GROUPS = {"speed": speed_rows, "tensorflow": tensorflow_rows, "large": large_rows, "gpu": gpu_rows}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", WORKERS, GROUPS, ["gpu"])
