"""One long row under `HybridParallel(context=...)`, compiled for H100s. It needs no GPU."""

import functools

import large_models
from common import measured, print_groups, require, show

GIB = 2**30
# Llama 3 8B's heads, width and hidden units.
SHAPE, BLOCKS, LIMIT = (32, 4096, 14336), 32, 72 * GIB
# The longest row is sought among the multiples of `STEP`.
STEP, LEAST = 2**15, 2**19


def llama(blocks, length, parts):
    import keras_dtensor as kd

    model, batch = large_models.llama(blocks, *SHAPE, 1, length)
    distribution = kd.HybridParallel(context=parts, devices=parts, remat=True)
    plan = kd.plan(model, distribution, batch, compile_for="h100")
    step = plan.compiled
    require({one.kernel for one in step.attention} == {"fused"}, "attention is not fused")
    require(len(plan.remat) >= blocks, "the blocks are not recomputed")
    require(f"s32[1,{length // parts}]" in step.text, "the sequence is not split")
    (method,) = {one.method for one in step.context}
    return {"memory": step.memory_bytes, "working": step.working_bytes, "method": method}


def longest_rows():
    @functools.cache
    def memory(length):
        size = measured("llama", BLOCKS, length, 8)["memory"]
        target = "≤ 72" if length == LEAST else ""
        show(f"Llama 8B on 8 H100s, one row of {length:,} tokens", f"{size / GIB:.1f} GiB", target)
        return size

    # Memory is about linear in the length, so two figures say where to look.
    spare, growth = LIMIT - memory(LEAST), memory(2 * LEAST) - memory(LEAST)
    length = LEAST + LEAST * spare // growth // STEP * STEP
    while memory(length) > LIMIT:
        length -= STEP
    show("The longest that fits", f"{length:,} tokens", f"≥ {LEAST:,}")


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
