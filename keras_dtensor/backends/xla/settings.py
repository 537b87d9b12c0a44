"""What XLA is told besides a program, wherever the user has not told it otherwise."""

from __future__ import annotations

import os

import jax

from .. import progress
from ..protocols import Batch
from . import targets
from .arrays import devices

# XLA's own thresholds for combining collectives give less memory than fixed ones, so they stay.
_GPU_OPTIONS = {"xla_gpu_enable_latency_hiding_scheduler": True}
# For a program that will never run. They change its machine code, and no buffer or collective.
_UNPOLISHED = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


def compiled(lowered: jax.stages.Lowered, batch: Batch) -> jax.stages.Compiled:
    progress.compiling()
    try:
        return lowered.compile(options(batch))
    except jax.errors.JaxRuntimeError as error:
        # A real GPU would try out other tiles, or give the product to cuBLAS.
        if not targets.current.get() or "tile sizes" not in str(error):
            raise
        return lowered.compile(options(batch) | {"xla_gpu_enable_triton_gemm": False})


def options(batch: Batch | None = None) -> dict[str, str | int]:
    """For compiling one step."""
    platform, wanted = devices()[0].platform, {}
    if platform == "cpu" and (batch is None or batch.options.saves_memory):
        wanted = _lean_cpu_options(batch is not None and batch.splits_gradients)
    elif platform == "gpu" and (batch is None or batch.mesh.size > 1):
        wanted = dict(_GPU_OPTIONS)
    if targets.current.get():
        wanted |= _UNPOLISHED
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in wanted.items() if name not in flags}


def _lean_cpu_options(splits_gradients: bool) -> dict[str, str | int]:
    """Left alone, the CPU's compiler starts every op as early as it can, drops the barriers of a
    recomputation, and keeps all the gradients whole for one all-reduce."""
    passes = ["cse_barrier_expander", *["cpu-all-reduce-combiner"] * splits_gradients]
    return {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_disable_hlo_passes": ",".join(passes),
    }
