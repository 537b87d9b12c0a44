"""Values that are kept split, gathered for a product, and gathered again for its gradient."""

from __future__ import annotations

from typing import Any

import keras

from .. import _compat
from ..backends.passes.remat import GATHER_KERNEL, GATHER_SEQUENCE
from ..backends.protocols import FREE, Batch, Trace
from ..sharding import Axes, Layout, Plan
from ..sharding.layout import names_in
from ..variables.structure import Structure
from .distributions import Distribution, FullySharded

_PRODUCTS = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv3D,
)
_OTHER_NORMS = (keras.layers.BatchNormalization, keras.layers.GroupNormalization)


def gathered(trace: Trace, tensor: Any, split: Axes, whole: Axes, mark: str | None) -> Any:
    """The gradient goes the other way, which makes a reduce-scatter of its sum."""
    tensor = trace.constrain(tensor, split)
    return trace.constrain(trace.mark(tensor, mark) if mark else tensor, whole)


class Kernels:
    """Under `FullySharded`, a layer's kernel is gathered after its cast to the compute dtype."""

    def __init__(self, policy: Distribution, plan: Plan, structure: Structure, again: bool) -> None:
        self._mark, self._axes = GATHER_KERNEL if again else None, {}
        for entry, placed in zip(structure.entries, plan.placements, strict=True):
            is_kernel = entry.variable.name == "kernel" and entry.role == "weight"
            if not (isinstance(policy, FullySharded) and is_kernel and placed.layout.is_split):
                continue
            if placed.source == "FullySharded" and isinstance(entry.layers[-1], _PRODUCTS):
                self._axes[id(entry.variable)] = placed.layout.axes

    def read(self, trace: Trace, variable: keras.Variable, value: Any) -> Any:
        axes = self._axes.get(id(variable))
        if axes is None or not _compat.inside_layer_call():
            return value
        whole = (None,) * len(axes)
        return gathered(trace, keras.ops.convert_to_tensor(value), axes, whole, self._mark)


class Sequences:
    """Between tensor-parallel blocks, the model's axes split the sequence instead."""

    def __init__(self, plan: Plan, structure: Structure, batch: Batch, again: bool) -> None:
        others = [name for name in plan.mesh.axis_names if name not in plan.batch_axes]
        self._split = Layout((plan.batch_axes, others, None), plan.mesh)
        self._rows, self._mark = batch.rows, GATHER_SEQUENCE if again else None
        # The layers whose output is a sum over those axes, and so ends a block.
        self._ends = {
            id(entry.layers[-1])
            for entry, placed in zip(structure.entries, plan.placements, strict=True)
            if entry.role == "weight"
            and entry.variable.name in ("kernel", "embeddings")
            and set(names_in(placed.layout.axes[0] if placed.shape else None)) & set(others)
        }

    def laid_out(self, trace: Trace, layer: keras.Layer, tensor: Any) -> Any:
        """None for any output that is not at a block's edge."""
        shape, (rows, *_) = tuple(tensor.shape), self._split.axes
        if len(shape) != 3 or shape[0] != self._rows or self._split.parts[1] == 1:
            return None
        if shape[1] is None or shape[1] % self._split.parts[1]:
            return None
        if "Norm" in type(layer).__name__ and not isinstance(layer, _OTHER_NORMS):
            return gathered(trace, tensor, self._split.axes, (rows, None, FREE), self._mark)
        if id(layer) not in self._ends or shape[2] == getattr(layer, "input_dim", None):
            return None  # a tied table's logits are split by class
        return trace.constrain(trace.constrain(tensor, (rows, None, None)), self._split.axes)
