"""Lays out activations and gradients while a step is traced.

Weight layouts alone leave the compiler free to move activations instead of weights, at several
times the memory and traffic.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from .. import _compat
from ..backends.protocols import FREE, Batch, Trace, tracing
from ..sharding import Axes, Layout, Plan
from .distributions import Choice
from .planning import checked
from .structure import Structure


class Pins:
    def __init__(self, plan: Plan, structure: Structure, batch: Batch) -> None:
        self._mesh = plan.mesh
        self._rows = batch.rows
        over_rows = Layout((plan.batch_axes,), plan.mesh)
        self._batch_axis = over_rows.axes[0] if over_rows.is_split else None
        self._outputs = {id(structure.layers[key]): axes for key, axes in plan.outputs}
        self._gradients = {
            id(entry.variable): placement.gradient.axes
            for entry, placement in zip(structure.entries, plan.placements, strict=True)
            if placement.gradient is not None and placement.gradient.is_split
        }
        # Holding the tensors keeps their ids from being reused.
        self._pinned: dict[int, Any] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        _active.pins = self
        try:
            yield
        finally:
            _active.pins = None
            self._pinned.clear()

    def outputs(self, trace: Trace, layer: keras.Layer, outputs: Any) -> Any:
        flat = keras.tree.flatten(outputs)
        wanted = self._outputs.get(id(layer))
        pinned = list(flat)
        for position, tensor in enumerate(flat):
            if not keras.ops.is_tensor(tensor) or isinstance(tensor, keras.Variable):
                continue
            axes = self._by_rows(tensor)
            if wanted is not None and position == 0:
                path, choice = (
                    f"{_compat.layer_path(layer)}/output",
                    Choice(wanted, "output layout"),
                )
                axes = checked(path, tensor.shape, choice, self._mesh, range(len(wanted))).axes
            if axes is not None:
                pinned[position] = new = trace.pin(tensor, axes)
                self._pinned[id(new)] = new
                if (mask := _compat.get_mask(tensor)) is not None:
                    _compat.set_mask(new, mask)
        if all(new is old for new, old in zip(pinned, flat, strict=True)):
            return outputs
        return keras.tree.pack_sequence_as(outputs, pinned)

    def gradient(self, trace: Trace, gradient: Any, weight: keras.Variable) -> Any:
        axes = self._gradients.get(id(weight))
        return gradient if axes is None else trace.pin(gradient, axes)

    def _by_rows(self, tensor: Any) -> Axes | None:
        if self._batch_axis is None or id(tensor) in self._pinned or not tensor.shape:
            return None
        if tensor.shape[0] != self._rows or not keras.backend.is_float_dtype(tensor.dtype):
            return None
        return (self._batch_axis, *[FREE] * (len(tensor.shape) - 1))


class _Active(threading.local):
    pins: Pins | None = None


_active = _Active()


def after_layer(trace: Trace, layer: keras.Layer, inputs: Any, outputs: Any) -> Any:
    outputs = trace.layer_called(layer, inputs, outputs)
    return outputs if _active.pins is None else _active.pins.outputs(trace, layer, outputs)


def gradient_applier(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the optimizer's method that receives the gradients with their weights."""

    def apply(self: keras.Optimizer, gradients: list[Any], weights: list[Any]) -> Any:
        if _active.pins is not None and tracing.current is not None:
            pin = functools.partial(_active.pins.gradient, tracing.current)
            gradients = list(map(pin, gradients, weights))
        return stock(self, gradients, weights)

    return apply
