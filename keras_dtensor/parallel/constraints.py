"""Sharding constraints on activations and gradients, added while a step is traced.

Weight layouts alone leave the compiler free to move activations instead of weights, at several
times the memory and traffic.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

import keras

from .. import _compat, context
from ..backends.aliases import Tensor
from ..backends.passes.remat import SELECTIVE
from ..backends.protocols import FREE, Trace, tracing
from ..context import Interceptor, Output
from ..sharding import Axes, Layout, Plan
from ..sharding.decisions import Decider, Decision
from ..sharding.layout import names_in
from ..sharding.records import layer_of
from ..variables.structure import Structure
from .distributions import Choice
from .planning import checked


class PlannedOutputs(Interceptor):
    """Layouts for single calls are made for one step, so another takes what suits its shapes."""

    def __init__(self, plan: Plan, training: bool) -> None:
        self._plan, self._outputs, self._training = plan, dict(plan.outputs), training

    def layer_output(self, trace: Trace, output: Output) -> None:
        axes = self._axes(output.layer, output.name, output.tensor) if output.name else None
        if axes is not None:
            output.tensor, output.is_laid_out = trace.constrain(output.tensor, axes), True

    def _axes(self, layer: keras.Layer, name: str, tensor: Tensor) -> Axes | None:
        once, mesh = self._outputs.get(name), self._plan.mesh
        axes = self._outputs.get(layer_of(name), once)
        if axes is None or (axes is once and len(axes) != len(tensor.shape) and not self._training):
            return None
        path = f"{_compat.layer_path(layer)}/output"
        choice = Choice(axes, Decision(Decider.OTHER, "output layout"))
        layout = checked(path, tensor.shape, choice, mesh, range(len(axes)))
        if axes is not once:
            return layout.axes
        suited = []
        for axis, size, parts in zip(layout.axes, tensor.shape, layout.parts, strict=True):
            is_vocabulary = size == getattr(layer, "input_dim", None)
            even = size is not None and size % parts == 0
            by_rows = [name for name in names_in(axis) if name in self._plan.batch_axes]
            suited.append(axis if even or is_vocabulary else by_rows)
        return Layout(suited, mesh).axes


class Rows(Interceptor):
    """Keeps every other output that has the batch's rows split as the batch is."""

    def __init__(self, plan: Plan, rows: int | None) -> None:
        self._layout, self._rows = Layout((plan.batch_axes,), plan.mesh), rows

    def layer_output(self, trace: Trace, output: Output) -> None:
        shape = output.tensor.shape
        if output.is_laid_out or not self._layout.is_split or not shape or shape[0] != self._rows:
            return
        if keras.backend.is_float_dtype(output.tensor.dtype):
            axes = (*self._layout.axes, *[FREE] * (len(shape) - 1))
            output.tensor = trace.constrain(output.tensor, axes)


class Remat(Interceptor):
    """Marks the outputs between which the backward pass recomputes."""

    def __init__(self, plan: Plan) -> None:
        self._names, self._ending = set(plan.remat), SELECTIVE * plan.options.selective_remat
        # Each mark needs a name of its own, also if the model runs once for each micro-batch.
        self._numbers = itertools.count()

    def begin(self) -> None:
        self._numbers = itertools.count()

    def layer_output(self, trace: Trace, output: Output) -> None:
        if output.name and output.name in self._names:
            name = f"{output.name} {next(self._numbers)}{self._ending}"
            output.tensor = trace.mark(output.tensor, name)


class Gradients(Interceptor):
    def __init__(self, plan: Plan, structure: Structure) -> None:
        self._dtype = plan.options.reduce_dtype
        # Left open beside a split weight, a whole weight's update would be split and gathered.
        any_split = any(placement.layout.is_split for placement in plan.placements)
        self._axes = {
            id(entry.variable): placement.gradient.axes
            for entry, placement in zip(structure.entries, plan.placements, strict=True)
            if placement.gradient is not None and any_split
        }

    def gradient(self, trace: Trace, weight: keras.Variable, gradient: Tensor) -> Tensor:
        is_summed = not _is_sparse(gradient) and not is_overwritten(weight)
        if self._dtype and is_summed and weight.ndim > 1:
            # The engines move this rounding in front of the sum over the devices.
            gradient = keras.ops.cast(keras.ops.cast(gradient, self._dtype), gradient.dtype)
        axes = self._axes.get(id(weight))
        return gradient if axes is None else trace.constrain(gradient, axes)


def is_overwritten(weight: keras.Variable) -> bool:
    """Whether a weight's "gradient" is its next value, as with float8's scales and maxima."""
    return getattr(weight, "overwrite_with_gradient", False)


def _is_sparse(gradient: Tensor) -> bool:
    return type(gradient).__name__ == "IndexedSlices"


def densified(weight: keras.Variable, gradient: Tensor) -> Tensor:
    """Return a gradient of the weight's shape. On TensorFlow, a lookup's has only some rows."""
    if _is_sparse(gradient):  # its ids may repeat
        return keras.ops.segment_sum(gradient.values, gradient.indices, weight.shape[0])
    return keras.ops.convert_to_tensor(gradient, sparse=False)


def whole(tensor: Tensor) -> Tensor:
    """Replicate `tensor` on every device, if this is in a step with sharding constraints."""
    trace = tracing.current if context.find(Rows) else None
    return trace.constrain(tensor, (None,) * len(tensor.shape)) if trace else tensor


@contextlib.contextmanager
def paused() -> Iterator[bool]:
    """Pause sharding constraints for per-device code, and yield whether the step has any."""
    constrains = context.find(Rows) is not None
    with context.per_device():
        yield constrains
