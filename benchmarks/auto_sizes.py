"""`AutoParallel` beside sizes picked by hand, for large models. All is compiled for H100s."""

import functools
import math
import time

import compiled_time
import large_models
from common import measured, print_groups, require, show
from large_models import GIB

LIMIT = 72 * GIB
SEQUENCE, REMAT = {"sequence_parallel": True}, {"remat": True}
LLAMA_8B, LLAMA_70B = (32, 32, 4096, 14336), (80, 64, 8192, 28672)
# The model, its arguments, the devices, and five settings. These are the peers: never weaken one.
CASES = {
    "8b": (
        "Llama 8B, 8 rows of 8,192",
        ("llama", (*LLAMA_8B, 8, 8192), 8),
        {"fsdp": 8},
        {"fsdp": 8} | REMAT,
        {"fsdp": 4, "tensor": 2} | SEQUENCE,
        {"tensor": 8} | SEQUENCE,
        {"pipeline": 2, "tensor": 4, "micro_batches": 8} | SEQUENCE,
    ),
    "long": (
        "Llama 8B, one row of 262,144",
        ("llama", (*LLAMA_8B, 1, 262144), 8),
        {"context": 8} | REMAT,
        {"context": 4, "tensor": 2} | REMAT | SEQUENCE,
        {"context": 4, "tensor": 2} | REMAT,
        {"context": 2, "tensor": 4} | REMAT | SEQUENCE,
        {"tensor": 8} | REMAT | SEQUENCE,
    ),
    "70b": (
        "Llama 70B, 64 rows of 8,192",
        ("llama", (*LLAMA_70B, 64, 8192), 64),
        {"pipeline": 4, "fsdp": 2, "tensor": 8, "micro_batches": 32} | SEQUENCE,
        {"pipeline": 8, "tensor": 8, "micro_batches": 64, "pipeline_pieces": 2} | SEQUENCE,
        {"fsdp": 64} | REMAT,
        {"fsdp": 16, "tensor": 4} | REMAT | SEQUENCE,
        {"fsdp": 8, "tensor": 8} | REMAT | SEQUENCE,
    ),
    "qwen": (
        "Qwen3-30B-A3B, 16 rows of 4,096",
        ("qwen3_30b", (48, 16, 4096), 16),
        {"pipeline": 2, "expert": 8, "micro_batches": 2, "pipeline_pieces": 2},
        {"pipeline": 4, "expert": 4, "micro_batches": 4},
        {"expert": 16},
        {"fsdp": 2, "expert": 8},
        {"fsdp": 16} | REMAT,
    ),
}


def compiled(name, arguments, devices, sizes):
    """Without `sizes`, those that `AutoParallel` finds."""
    import keras_dtensor as kd
    from keras_dtensor.training import compiler

    model, batch = getattr(large_models, name)(*arguments)
    distribution = kd.AutoParallel(devices=devices, memory_limit=LIMIT, profile="h100")
    profile, stock, steps, starts = distribution.profile, compiler.compile_step, [], []
    if sizes:
        distribution = kd.HybridParallel(**sizes, devices=devices)

    def compile_step(*args, **kwargs):
        starts.append(time.perf_counter())
        steps.append(stock(*args, **kwargs))
        return steps[-1]

    compiler.compile_step, start = compile_step, time.perf_counter()
    plan = kd.plan(model, distribution, batch, compile_for="h100")
    require(plan.bytes_per_device * 3 < sum(p.bytes for p in plan.placements), "it is not split")
    require({one.kernel for one in plan.compiled.attention} == {"fused"}, "attention is not fused")
    busy = compiled_time.of_step(steps[-1].program, plan, profile, rounds(plan, *arguments[-2:]))
    has_chosen_sizes = not sizes and "pipeline" in plan.mesh.shape  # and not the solver's layouts
    return {
        "sizes": str(plan.estimate.nearest),
        "arguments": plan.estimate.nearest.arguments() if has_chosen_sizes else None,
        "seconds": (busy[0] + busy[1]) / (1 - busy[2]),
        "parts": busy,
        "memory": plan.compiled.memory_bytes,
        "estimate": plan.estimate.memory_bytes,
        "planning": starts[0] - start,
    }


def rounds(plan, rows, length):
    """How many the experts take at an even load."""
    if not plan.compiled.experts:
        return 1
    *_, experts, top_k = large_models.QWEN3_30B
    groups = math.prod(plan.mesh.shape[name] for name in (*plan.batch_axes, "context"))
    tokens = rows * length / groups / plan.options.micro_batches
    return math.ceil(tokens * top_k / experts / plan.compiled.experts[0].capacity)


def rows_of(title, model, *settings):
    def figure(got):
        arithmetic, sending, idle = got["parts"]
        time = f"{got['seconds']:.2f} s ({arithmetic:.2f} + {sending:.2f}, {idle:.0%} idle)"
        return f"{time}, {got['memory'] / GIB:.1f} GiB (estimated: {got['estimate'] / GIB:.1f})"

    ours, fitting = measured("compiled", *model, None), []
    show(f"{title}: `{ours['sizes']}`", figure(ours), "≤ 72 GiB")
    show("Its estimate over that memory", f"{ours['estimate'] / ours['memory']:.2f}", "1 ± 0.15")
    show("Planning", f"{ours['planning']:.0f} s", "< 120")
    for sizes in settings:
        is_ours = ours["arguments"] == {"data": 1} | sizes
        theirs = ours if is_ours else measured("compiled", *model, sizes)
        show(f"`{sizes}`", "The same plan" if is_ours else figure(theirs), "")
        fitting += [theirs["seconds"]] * (theirs["memory"] <= LIMIT)
    show("Its time over the best that fits", f"{ours['seconds'] / min(fitting):.2f}", "≤ 1")


GROUPS = {name: functools.partial(rows_of, *case) for name, case in CASES.items()}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", {"compiled": compiled}, GROUPS)
