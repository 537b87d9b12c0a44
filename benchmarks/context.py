"""One long row under `HybridParallel(context=...)`, compiled for H100s. It needs no GPU."""

import pathlib
import runpy

from common import measured, print_groups, require, show

GIB = 2**30
# Llama 3 8B's heads, width and hidden units.
SHAPE, BLOCKS, LIMIT = (32, 4096, 14336), 32, 72 * GIB
# The longest row is sought among the multiples of this.
STEP = 2**16


def llama(blocks, length, parts):
    import keras_dtensor as kd

    kd.initialize(virtual_cpus=1)
    make = runpy.run_path(f"{pathlib.Path(__file__).parents[1]}/examples/llama.py")["llama"]
    with kd.weightless():
        model, batch = make(blocks, *SHAPE, 1, length)
        loss = kd.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(model.optimizer, loss, weighted_metrics=[])
    distribution = kd.HybridParallel(context=parts, devices=parts, remat=True)
    plan = kd.plan(model, distribution, batch, compile_for="h100")
    step = plan.compiled
    require({one.kernel for one in step.attention} == {"fused"}, "attention is not fused")
    require(f"s32[1,{length // parts}]" in step.text, "the sequence is not split")
    (method,) = {one.method for one in step.context}
    return {"memory": step.memory_bytes, "working": step.working_bytes, "method": method}


def longest_rows():
    def memory(length):
        size = measured("llama", BLOCKS, length, 8)["memory"]
        show(f"Llama 8B on 8 H100s, one row of {length:,} tokens", f"{size / GIB:.1f} GiB", "≤ 72")
        return size

    length = 2**19
    step = STEP if memory(length) <= LIMIT else -STEP
    while (memory(length + step) <= LIMIT) == (step > 0):
        length += step
    show("The longest that fits", f"{min(length, length + step):,} tokens", "≥ 524,288")


def doubling_rows():
    before = None
    for parts in (4, 8, 16, 32, 64, 128):
        got = measured("llama", 2, parts * 2**15, parts)
        if before:
            figure = f"{got['working'] / before:.2f} ({got['working'] / GIB:.1f} GiB)"
            label = f"Working memory with `context={parts}` ({got['method']}), over half of both"
            show(label, figure, "≤ 1.1")
        before = got["working"]


WORKERS = {"llama": llama}
GROUPS = {"doubling": doubling_rows, "longest": longest_rows}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", WORKERS, GROUPS)
