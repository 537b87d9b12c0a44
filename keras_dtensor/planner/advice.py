"""What a user can change when no option makes a step fit, and the bytes that each change saves."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from ..sharding import LayoutError
from ..sharding.hybrid import Sizes
from ..sharding.sizes import show_bytes
from . import sizing
from .model import ACTIVATIONS, GATHERED, GRADIENTS, SLOTS, WEIGHTS, CostModel

# A way is named if it saves this share of what is missing.
_WORTHWHILE = 0.05
# What int4 takes for a weight, with its scales.
_INT4_BYTES = 0.53
# LoRA's adapters are far less than this share of the weights.
_FEW = 0.1
# Those along which more devices may save memory.
_AXES = "fsdp", "tensor", "context"


def refusal(
    what: str, how: str, model: CostModel, sizes: Sizes, needed: int, limit: int, is_compiled: bool
) -> LayoutError:
    """Return the error for a step whose smallest form, with `sizes`, is over its `limit`."""
    problem, size = model.load.problem, show_bytes(needed)
    held = {weight.path: problem.graph.tensors[weight.tensor].bytes for weight in problem.weights}
    largest = (f"{path} {show_bytes(n)}" for path, n in collections.Counter(held).most_common(3))
    return LayoutError(
        f"{what} in {show_bytes(limit)} per device. The smallest, {how}, needs "
        f"{f'{size}, says the compiler' if is_compiled else f'about {size}'}: "
        f"{model.estimate(sizes).show_memory()}. The largest weights are "
        f"{', '.join(largest) or 'none'}. Ways out:\n"
        + "\n".join(f"  - {way}" for way in _ways_out(model, sizes, needed, limit))
    )


def _ways_out(model: CostModel, sizes: Sizes, needed: int, limit: int) -> list[str]:
    missing = max(needed - limit, 1)
    ways = [*_of_state(model, sizes), *_of_batch(model, sizes), *_of_devices(model, sizes)]
    return [
        f"{way}: saves about {show_bytes(saved)}{', which is enough' * bool(saved >= missing)}"
        for way, saved in sorted(ways, key=lambda pair: -pair[1])
        if saved >= _WORTHWHILE * missing
    ] + [f"raise memory_limit to {show_bytes(needed)}, if the devices have that"]


def _of_state(model: CostModel, sizes: Sizes) -> Iterator[tuple[str, float]]:
    w, memory = model.load.weights, model.memory(sizes)
    share, trained = memory[WEIGHTS] / max(w.bytes.sum(), 1), w.is_trained > 0
    itemsizes, is_kernel = w.bytes / np.maximum(w.size, 1), (w.cast > 0) & (w.is_matrix > 0)

    def narrowed(which: np.ndarray, itemsize: float) -> float:
        return share * float((w.bytes - itemsize * w.size)[which].sum())

    yield 'store the frozen weights in "bfloat16"', narrowed(~trained & (itemsizes > 2), 2)
    in_floats = is_kernel & (itemsizes > 1)
    yield 'quantize the frozen kernels to "int4"', narrowed(in_floats & ~trained, _INT4_BYTES)
    if w.size[trained].sum() > _FEW * w.size.sum():
        training = memory[SLOTS] + memory[GRADIENTS]
        yield "train adapters alone, with kd.enable_lora", training
        if in_floats.any():
            saved = training + narrowed(in_floats, _INT4_BYTES)
            yield 'train adapters on kernels that are quantized to "int4"', saved
    if (slots := w.slots.sum()) > (once := w.bytes[trained].sum()):
        yield "use an optimizer with less state, such as Lion", memory[SLOTS] * (1 - once / slots)
    if w.cast.sum() > 3 * w.size[w.cast > 0].sum():
        yield 'compute in "mixed_bfloat16"', (memory[ACTIVATIONS] + memory[GATHERED]) / 2


def _of_batch(model: CostModel, sizes: Sizes) -> Iterator[tuple[str, float]]:
    activations, load = model.memory(sizes)[ACTIVATIONS], model.load
    rows = load.rows
    if rows >= 2 * sizes.rows * sizes.micro_batches:
        yield f"take {rows // 2} rows in a batch, and not {rows}", activations / 2
    if load.length > 1:
        yield f"take {load.length // 2} tokens in a row, and not {load.length}", activations / 2


def _of_devices(model: CostModel, sizes: Sizes) -> Iterator[tuple[str, float]]:
    model = CostModel(model.load, model.profile)  # a plan's own layouts suit no other mesh

    def saved(other: Sizes) -> int:
        return model.memory_bytes(sizes) - model.memory_bytes(other)

    if sizes.data > 1:
        other = sizes._replace(data=1, fsdp=sizes.fsdp * sizes.data)
        yield f"split the state too, with HybridParallel(fsdp={other.fsdp})", saved(other)
    doubled = {axis: sizes._replace(**{axis: 2 * getattr(sizes, axis)}) for axis in _AXES}
    suitable = {axis: other for axis, other in doubled.items() if sizing.suits(model, other)}
    for axis in sorted(suitable, key=lambda axis: -saved(suitable[axis]))[:1]:
        way = f"use {2 * sizes.devices} devices, with {axis}={getattr(suitable[axis], axis)}"
        yield way, saved(suitable[axis])
