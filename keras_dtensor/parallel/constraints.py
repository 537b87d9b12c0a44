"""Lays out activations and gradients while a step is traced.

Weight layouts alone leave the compiler free to move activations instead of weights, at several
times the memory and traffic.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from .. import _compat, backends
from ..backends.protocols import FREE, Batch, Trace, tracing
from ..losses import heads
from ..sharding import Axes, Layout, Plan
from ..sharding.layout import names_in
from ..variables import variable
from ..variables.captures import Captures
from ..variables.structure import Structure
from .distributions import Choice, Distribution
from .fsdp import Kernels, Sequences
from .planning import checked

# The losses that look for a head. Without any, no trace spends time on noting them.
head_users: weakref.WeakSet[keras.Loss] = weakref.WeakSet()


class Watcher:
    """Sees each layer's outputs and each optimizer's gradients in a trace."""

    def __init__(self, structure: Structure) -> None:
        self.keys = {id(layer): key for key, layer in structure.layers.items()}
        self._calls: collections.Counter[str] = collections.Counter()
        # Holding the tensors keeps their ids from being reused.
        self._done: dict[int, Any] = {}
        self.heads: dict[int, tuple[Any, heads.Head]] = {}
        self.captures = Captures()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        _active.watcher, variable.reading.through = self, _read
        try:
            with self.captures.recording():
                yield
        finally:
            _active.watcher = variable.reading.through = None
            self.heads.clear()
            self._done.clear()
            self._calls.clear()

    def outputs(self, trace: Trace, layer: keras.Layer, outputs: Any) -> Any:
        name = None
        if (key := self.keys.get(id(layer))) is not None:
            name = f"{key}#{self._calls[key]}"
            self._calls[key] += 1
        flat = keras.tree.flatten(outputs)
        results = list(flat)
        for position, tensor in enumerate(flat):
            if not keras.ops.is_tensor(tensor) or isinstance(tensor, keras.Variable):
                continue
            new = results[position] = self.output(trace, layer, None if position else name, tensor)
            if new is not tensor:
                self._done[id(new)] = new
                if id(tensor) in self.heads:
                    self.heads[id(new)] = new, self.heads[id(tensor)][1]
                if (mask := _compat.get_mask(tensor)) is not None:
                    _compat.set_mask(new, mask)
        if all(new is old for new, old in zip(results, flat, strict=True)):
            return outputs
        return keras.tree.pack_sequence_as(outputs, results)

    def is_done(self, tensor: Any) -> bool:
        """Whether this is what `output` gave for an inner layer."""
        return id(tensor) in self._done

    def output(self, trace: Trace, layer: keras.Layer, name: str | None, tensor: Any) -> Any:
        """A layer's first output has a `name`: the layer's key, "#" and the number of the call."""
        raise NotImplementedError

    def gradient(self, trace: Trace, gradient: Any, weight: keras.Variable) -> Any:
        return gradient

    def takes_update(self, optimizer: keras.Optimizer, gradients: Any, weights: Any) -> bool:
        """Whether the optimizer is to skip this update."""
        return False


class Constraints(Watcher):
    """Layouts for single calls are made for one step, so another takes what suits its shapes."""

    def __init__(
        self, policy: Distribution, plan: Plan, structure: Structure, batch: Batch, training: bool
    ) -> None:
        super().__init__(structure)
        self._plan, self._rows, self._training = plan, batch.rows, training
        self.captures = Captures(plan.mesh)
        # Whether a loss may compute the logits again for itself.
        self.fuses = True
        self._reduce_dtype = policy.reduce_dtype
        over_rows = Layout((plan.batch_axes,), plan.mesh)
        self._batch_axis = over_rows.axes[0] if over_rows.is_split else None
        self._batch_parts = over_rows.parts[0]
        again = training and all(p.layout.mesh == plan.mesh for p in plan.placements)
        self.kernels = Kernels(policy, plan, structure, again)
        self._sequences = None
        if policy.sequence_parallel:
            self._sequences = Sequences(plan, structure, batch, again)
        self._outputs = dict(plan.outputs)
        self._remat = set(plan.remat if training else ())
        # Left open beside a split weight, a whole weight's update would be split and gathered.
        any_split = any(placement.layout.is_split for placement in plan.placements)
        self._gradients = {
            id(entry.variable): placement.gradient.axes
            for entry, placement in zip(structure.entries, plan.placements, strict=True)
            if placement.gradient is not None and any_split
        }

    def output(self, trace: Trace, layer: keras.Layer, name: str | None, tensor: Any) -> Any:
        axes = self._wanted(layer, name, tensor) if name else None
        edge = None
        if axes is None and self._sequences and not self.is_done(tensor):
            edge = self._sequences.laid_out(trace, layer, tensor)
        if edge is not None:
            tensor = edge
        elif (axes := self._by_rows(tensor) if axes is None else axes) is not None:
            tensor = trace.constrain(tensor, axes)
        return trace.mark(tensor, name) if name and name in self._remat else tensor

    def gradient(self, trace: Trace, gradient: Any, weight: keras.Variable) -> Any:
        axes = self._gradients.get(id(weight))
        if self._reduce_dtype and type(gradient).__name__ != "IndexedSlices" and weight.ndim > 1:
            # The engines move this rounding in front of the sum over the devices.
            gradient = keras.ops.cast(keras.ops.cast(gradient, self._reduce_dtype), gradient.dtype)
        return gradient if axes is None else trace.constrain(gradient, axes)

    def chunking(self, trace: Trace, head: heads.Head, chunks: int | None) -> heads.Chunking:
        rows, axis = head.hidden.shape[0], self._batch_axis
        align = self._plan.mesh.size == self._batch_parts and _is_accelerator()
        how = heads.Chunking(chunks=chunks, align=align, with_gradients=self._training)
        if axis is None or rows != self._rows or rows % self._batch_parts:
            return how

        def constrain(tensor: Any) -> Any:
            return trace.constrain(tensor, (axis, FREE, FREE))

        return how._replace(groups=self._batch_parts, constrain=constrain)

    def _wanted(self, layer: keras.Layer, name: str, tensor: Any) -> Axes | None:
        once, mesh = self._outputs.get(name), self._plan.mesh
        axes = self._outputs.get(self.keys[id(layer)], once)
        if axes is None or (axes is once and len(axes) != len(tensor.shape) and not self._training):
            return None
        path, choice = f"{_compat.layer_path(layer)}/output", Choice(axes, "output layout")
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

    def _by_rows(self, tensor: Any) -> Axes | None:
        if self._batch_axis is None or self.is_done(tensor) or not tensor.shape:
            return None
        if tensor.shape[0] != self._rows or not keras.backend.is_float_dtype(tensor.dtype):
            return None
        return (self._batch_axis, *[FREE] * (len(tensor.shape) - 1))


class _Active(threading.local):
    watcher: Watcher | None = None


_active = _Active()


@contextlib.contextmanager
def paused() -> Iterator[bool]:
    """Leave the layers inside unwatched. Gives whether outputs would have been constrained."""
    watcher, _active.watcher = _active.watcher, None
    try:
        yield isinstance(watcher, Constraints)
    finally:
        _active.watcher = watcher


def after_layer(trace: Trace, layer: keras.Layer, inputs: Any, outputs: Any) -> Any:
    outputs = trace.layer_called(layer, inputs, outputs)
    if (watcher := _active.watcher) is None:
        return outputs
    fuses = head_users and isinstance(watcher, Constraints) and watcher.fuses
    if fuses and (head := heads.head_of(layer, inputs[0], inputs[1], outputs)):
        watcher.heads[id(outputs)] = outputs, head
    return watcher.outputs(trace, layer, outputs)


def take_head(logits: Any) -> heads.Head | None:
    """What made `logits`, for a loss that will not read them."""
    known = _active.watcher.heads if _active.watcher else {}
    if id(logits) not in known or tracing.current is None:
        return None
    head = known[id(logits)][1]
    tracing.current.effects.bypassed += [tensor for tensor, made in known.values() if made is head]
    return head


def chunking(head: heads.Head, chunks: int | None) -> heads.Chunking:
    if isinstance(_active.watcher, Constraints) and tracing.current is not None:
        return _active.watcher.chunking(tracing.current, head, chunks)
    return heads.Chunking(chunks=chunks)


def _is_accelerator() -> bool:
    return backends.current().device_kind() != "cpu"


def _read(weight: keras.Variable, value: Any) -> Any:
    if isinstance(_active.watcher, Constraints) and tracing.current is not None:
        return _active.watcher.kernels.read(tracing.current, weight, value)
    return value


def gradient_applier(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the optimizer's method that receives the gradients with their weights."""

    def apply(self: keras.Optimizer, gradients: list[Any], weights: list[Any]) -> Any:
        if _active.watcher is not None and tracing.current is not None:
            constrain = functools.partial(_active.watcher.gradient, tracing.current)
            gradients = list(map(constrain, gradients, weights))
        return stock(self, gradients, weights)

    return apply


def updater(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Optimizer.apply`."""

    def apply(self: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        if _active.watcher and _active.watcher.takes_update(self, grads, trainable_variables):
            return None
        return stock(self, grads, trainable_variables)

    return apply


def stateless_updater(stock: Callable[..., Any]) -> Callable[..., Any]:
    def stateless_apply(
        self: keras.Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if _active.watcher and _active.watcher.takes_update(self, grads, None):
            return trainable_variables, optimizer_variables
        return stock(self, optimizer_variables, grads, trainable_variables)

    return stateless_apply
