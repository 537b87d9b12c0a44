"""Weights that are stored split, gathered for a product, and gathered again for its gradient."""

from __future__ import annotations

import keras

from .. import _compat
from ..backends.aliases import Tensor
from ..backends.passes.remat import GATHER_KERNEL
from ..backends.protocols import Trace
from ..context import Interceptor
from ..sharding import Axes, Plan
from ..variables.scopes import bare_name
from ..variables.structure import Entry, Structure

_PRODUCTS = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv3D,
)


def is_kernel(entry: Entry) -> bool:
    return bare_name(entry.variable) == "kernel" and isinstance(entry.layers[-1], _PRODUCTS)


def gathered(trace: Trace, tensor: Tensor, split: Axes, whole: Axes, mark: str | None) -> Tensor:
    """The gradient goes the other way, which makes a reduce-scatter of its sum."""
    tensor = trace.constrain(tensor, split)
    return trace.constrain(trace.mark(tensor, mark) if mark else tensor, whole)


class ComputeLayouts(Interceptor):
    """Takes a weight to its compute layout, after its cast to the compute dtype."""

    def __init__(self, plan: Plan, structure: Structure, gathers_again: bool) -> None:
        self._mark = GATHER_KERNEL if gathers_again else None
        self._axes = {
            id(entry.variable): (placed.layout.axes, placed.compute.axes)
            for entry, placed in zip(structure.entries, plan.placements, strict=True)
            if placed.compute and placed.compute != placed.layout
        }

    def weight_read(self, trace: Trace, weight: keras.Variable, value: Tensor) -> Tensor:
        axes = self._axes.get(id(weight))
        if axes is None or not _compat.inside_layer_call():
            return value
        return gathered(trace, keras.ops.convert_to_tensor(value), *axes, self._mark)
