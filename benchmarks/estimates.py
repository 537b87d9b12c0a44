"""The planner's estimates over the compiler's figures, on twenty jobs compiled for H100s."""

from common import measured, print_groups, show
from jobs import job

ONE = {"devices": 1}
# The arguments of `job`, and those of `HybridParallel`.
JOBS = [
    (("gpt2", 4, 16, 1024), ONE),
    (("gpt2", 4, 128, 1024, "full", "stock"), {"devices": 8}),
    (("1b", 4, 4, 4096), ONE | {"remat": True}),
    (("1b", 4, 4, 4096), ONE | {"remat": "selective"}),
    (("1b", 4, 16, 4096), ONE | {"micro_batches": 4}),
    (("1b", 4, 32, 2048), {"data": 2, "fsdp": 4}),
    (("7b", 2, 16, 4096, "full", "stock"), ONE | {"remat": True}),
    (("8b", 2, 1, 65536, "full", "accuracy"), ONE | {"remat": True}),
    (("8b", 4, 1, 8192, "lora"), ONE),
    (("8b", 4, 8, 4096, "lora"), {"devices": 8}),
    (("8b", 4, 8, 8192, "lora"), {"fsdp": 8, "remat": True}),
    (("8b", 4, 2, 8192, "qlora"), ONE | {"remat": True}),
    (("8b", 4, 1, 131072, "qlora"), ONE | {"remat": True, "tile_tokens": 8192}),
    (("8b", 4, 8, 8192), {"fsdp": 8, "remat": True}),
    (("8b", 4, 8, 4096), {"fsdp": 4, "tensor": 2}),
    (("8b", 4, 1, 131072), {"context": 8, "remat": True}),
    (("8b", 4, 16, 4096), {"fsdp": 2, "pipeline": 2, "micro_batches": 4}),
    (("70b", 2, 8, 8192), {"fsdp": 2, "tensor": 8, "remat": True, "sequence_parallel": True}),
    (("qwen3-30b", 2, 16, 4096), {"fsdp": 16, "remat": True}),
    (("qwen3-30b", 2, 16, 4096), {"fsdp": 2, "expert": 8, "remat": True}),
]


def planned(number):
    import math

    import keras_dtensor as kd

    (model, batch), given = job(*JOBS[number][0]), JOBS[number][1]
    axes = "data", "fsdp", "tensor", "context", "expert", "pipeline"
    devices = math.prod(given.get(axis, 1) for axis in axes)
    distribution = kd.HybridParallel(**{"devices": devices} | given)
    return kd.plan(model, distribution, batch, compile_for="h100")


def ratios(number):
    plan = planned(number)
    estimate, step = plan.estimate, plan.compiled
    traffic = estimate.traffic_bytes / step.traffic_bytes if step.traffic_bytes else None
    return estimate.memory_bytes / step.memory_bytes, traffic


def rows():
    for number, (model, sizes) in enumerate(JOBS):
        found = zip(("memory", "traffic"), measured("ratios", number), strict=True)
        figures = ", ".join(f"{what} {ratio:.2f}" for what, ratio in found if ratio is not None)
        show(" ".join(map(str, model)) + f", `{sizes}`", figures, "0.85 to 1.15")


if __name__ == "__main__":
    print_groups(__doc__, "Job", {"ratios": ratios}, {"jobs": rows})
