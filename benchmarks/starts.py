"""How long a deep model takes to start, beside stock Keras and beside an earlier commit.

`llama_8b` and `llama_70b` are compiled for H100s and need no GPU. `smollm2` is run on CPUs, on JAX
and on TensorFlow, and `gpt2` on one GPU. The earlier commit is taken from this repository.
"""

import contextlib
import math
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import time
from unittest import mock

import language_models
import large_models
import numpy as np
from common import (
    DEVICES,
    data_parallel_of,
    device_parts,
    in_own_process,
    measured,
    peak_host_bytes,
    print_groups,
    require,
    show,
)

# The last commit that compiled each block by itself.
BEFORE = "ec20e94"
GIB = 2**30
# The query heads, width and hidden units.
LLAMA_8B, LLAMA_70B, TOKENS = (32, 4096, 14336), (64, 8192, 28672), 8192
# The vocabulary, blocks, query heads, width, hidden units and key heads; and a batch.
SMOLLM2, SMOLLM2_BATCH, STEPS = (49152, 30, 9, 576, 1536, 3), (4, 64), 6


@contextlib.contextmanager
def as_before():
    """The workers that start inside import the package as it was at `BEFORE`."""
    with tempfile.TemporaryDirectory() as folder:
        parts, root = ("keras_dtensor", "layers", "callbacks"), pathlib.Path(__file__).parents[1]
        archive = subprocess.check_output(["git", "archive", BEFORE, *parts], cwd=root)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        for part in parts[1:]:
            shutil.move(f"{folder}/{part}", f"{folder}/keras_dtensor")
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            yield


def llama(blocks, sizes, fsdp, text_file):
    """One row for each pair of devices."""
    import keras_dtensor as kd

    model, batch = large_models.llama(blocks, *sizes, fsdp, TOKENS)
    distribution = kd.HybridParallel(fsdp=fsdp, tensor=2, remat=True)
    cpu, wall = time.process_time(), time.perf_counter()
    step = kd.plan(model, distribution, batch, compile_for="h100").compiled
    times = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
    require({one.kernel for one in step.attention} == {"fused"}, "attention is not fused")
    pathlib.Path(text_file).write_text(step.text)
    sizes = {"memory": step.memory_bytes, "traffic": step.traffic_bytes}
    return times | sizes | {"flops": getattr(step, "flops", None)}


def compiled(blocks, sizes=LLAMA_8B, fsdp=4):
    from keras_dtensor.backends.xla import arithmetic

    with tempfile.NamedTemporaryFile("r") as file:
        got = measured("llama", blocks, sizes, fsdp, file.name)
        text = file.read()
    return got | {"flops": got["flops"] or arithmetic.flops(text), "hidden": hidden(text)}


def hidden(text):
    """The share of the blocks' gathers, and of their gradient sums, that run beside a product."""
    from keras_dtensor.backends.xla import arithmetic, hlo

    found = {"all-gather": [], "reduce-scatter": []}
    for module, runs in hlo.programs(text):
        if arithmetic.ATTENTION not in module:
            continue
        *_, entry = hlo.parsed(module).values()
        products, started = 0, {}
        for name, one in entry.items():
            products += bool(re.search(r"__cublas|gemm|__cudnn|conditional\(", one.string))
            op, _, phase = one[4].rpartition("-")
            if op in found and phase == "start":
                started[name] = products
            elif op in found and phase == "done":
                size = sum(
                    math.prod(map(int, x.split(","))) for x in re.findall(r"\[([\d,]+)\]", one[3])
                )
                found[op].append((runs * size, products > started[hlo.NAME.findall(one[5])[0]]))
    return {
        op: sum(size for size, is_hidden in own if is_hidden) / sum(size for size, _ in own)
        for op, own in found.items()
    }


def smollm2(contender):
    """Its shapes with random weights, and Keras's own LoRA on every linear layer."""
    import keras
    from keras_hub import models

    distribution = data_parallel_of(contender, keras)
    random, (rows, length), ends = np.random.default_rng(0), SMOLLM2_BATCH, []
    ids = random.integers(0, SMOLLM2[0], (rows, length + 1), "int32")
    x = {"token_ids": ids[:, :-1], "padding_mask": ids[:, 1:] >= 0}
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    with distribution.scope():
        model = models.LlamaCausalLM(models.LlamaBackbone(*SMOLLM2, tie_word_embeddings=True))
        language_models.adapt(model, random)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(1e-4), loss, weighted_metrics=[])
        start = time.perf_counter()
        history = keras.Model.fit(model, x, ids[:, 1:], rows, STEPS, 0, [clock], shuffle=False)
    peak = peak_host_bytes()
    first, *others = device_parts(model.trainable_weights[0])
    require(sum(np.array_equal(part, first) for part in others) == DEVICES - 1, "replicas differ")
    times = {"first": ends[0] - start, "step": np.diff(ends).min()}
    return times | {"peak": peak, "loss": history.history["loss"][-1]}


def ratio(now, then, unit="s", scale=1):
    return f"{now / then:.2f} ({now / scale:.1f} and {then / scale:.1f} {unit})"


def llama_8b_rows():
    few, many = compiled(4), compiled(32)
    with as_before():
        before = compiled(32)
    what = "Llama 8B's width, `fsdp=4, tensor=2`, remat: CPU time to compile 32 blocks"
    show(f"{what}, over 4 blocks", ratio(many["cpu"], few["cpu"]), "≤ 1.5")
    show(f"The same, over {BEFORE}", ratio(many["cpu"], before["cpu"]), "≤ 0.17")
    units = {"flops": ("TFLOP", 1e12), "traffic": ("GiB", GIB), "memory": ("GiB", GIB)}
    for name, unit in units.items():
        show(f"Its {name}, over {BEFORE}", ratio(many[name], before[name], *unit), "≤ 1.03")
    for op, share in many["hidden"].items():
        show(
            f"Its blocks' {op}s that run beside a product",
            f"{share:.0%}",
            f"{before['hidden'][op]:.0%} in {BEFORE}",
        )


def llama_70b_rows():
    got = compiled(80, LLAMA_70B, 32)
    figure = f"{got['wall']:.0f} s ({got['cpu']:.0f} s of CPU time)"
    show("Llama 70B on 64, `fsdp=32, tensor=2`, remat: time to compile", figure, "< 40 s")


def smollm2_rows(engine="jax"):
    def run(contender):
        return in_own_process(
            __file__, engine, "smollm2", repr((contender,)), devices=None, retries=2
        )

    ours = run("ours")
    with as_before():
        before = run("ours")
    require(math.isclose(ours["loss"], before["loss"], rel_tol=1e-4), "the losses differ")
    what = f"SmolLM2-135M's shapes with LoRA, run on four CPUs, {engine}: time to the first step"
    show(f"{what}, over {BEFORE}", ratio(ours["first"], before["first"]), "")
    if engine == "jax":
        stock = run("stock")
        require(math.isclose(ours["loss"], stock["loss"], rel_tol=1e-4), "the losses differ")
        show("The same, over stock Keras's", ratio(ours["first"], stock["first"]), "≤ 0.33")
    peaks = f"{ours['peak'] / 1e9:.1f} GB ({before['peak'] / 1e9:.1f} in {BEFORE})"
    show("Its peak host memory", peaks, "< 2.5 GB")
    show(f"Its steady step, over {BEFORE}", ratio(ours["step"], before["step"], "ms", 1e-3), "≤ 1")


def gpt2_rows():
    ours = measured("gpt2", "ours")
    with as_before():
        before = measured("gpt2", "ours")
    figure = ratio(1 / ours["speed"], 1 / before["speed"], "ms", 1e-3)
    show(f"GPT-2's steady step, run on one GPU, over {BEFORE}", figure, "≤ 1")


WORKERS = {"llama": llama, "smollm2": smollm2, "gpt2": language_models.gpt2}
GROUPS = {
    "llama_8b": llama_8b_rows,
    "llama_70b": llama_70b_rows,
    "smollm2": smollm2_rows,
    "smollm2_tf": lambda: smollm2_rows("tf-xla"),
    "gpt2": gpt2_rows,
}

if __name__ == "__main__":
    os.environ["KERAS_DTENSOR_CACHE"] = "0"  # a cached program would start at once
    print_groups(__doc__, "Starting", WORKERS, GROUPS, ["gpt2"])
