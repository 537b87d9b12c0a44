"""Variables that a step uses although the model does not list them, such as an RNN's states.

TensorFlow captures these by itself. JAX would freeze their values, and leak its tracers into them.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from .. import _compat, backends, cluster, context
from ..backends.aliases import Tensor
from ..backends.protocols import Spec, tracing
from ..backends.storage import transfer
from ..sharding import Layout, Mesh, blocks

# On a variable that has been seen to change. Steps then take it as an input.
_CHANGES = "_dtensor_changes"


class _Copy:
    """An ordinary variable's value, replicated on a step's mesh."""

    def __init__(self, variable: keras.Variable, mesh: Mesh) -> None:
        self.variable, self.is_assigned = variable, False
        # JAX's arrays never change, so their identity tells whether the copy is up to date.
        self._value = _compat.plain_value(variable)
        spec, backend = Spec(self._value.shape, self._value.dtype), backends.current()
        with backend.eagerly():
            source = blocks.from_array(np.array(self._value), spec.dtype)
            layout = Layout.replicated(mesh, len(spec.shape))
            self.cell = backend.new_cell(variable, spec, layout, source)

    def load(self) -> None:
        if (value := _compat.plain_value(self.variable)) is not self._value:
            array, self._value = np.array(value), value
            if cluster.job:
                cluster.announce(f"reading a variable with checksum {transfer.digest(array):08x}")
            self.cell.write(blocks.from_array(array, self.cell.dtype))

    def store(self) -> None:
        if self.is_assigned:
            self._value = backends.current().plain(self.cell, False)
            _compat.set_plain_value(self.variable, self._value)


class Captures(context.Interceptor):
    """The ordinary variables of one step. Without a `mesh`, the step is only traced.

    Each is a constant of the program until it changes, and from then on a part of its state.
    """

    per_device = True

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = mesh
        self._copies: dict[int, _Copy] = {}
        self._constants: dict[int, tuple[keras.Variable, Any]] = {}
        # What the trace has made, with the value that it has there.
        self._local: dict[int, tuple[keras.Variable, Any]] = {}
        # Whether the trace assigned a variable that it made. If that lives on, so must the value.
        self.needs_another_trace = False

    def begin(self) -> None:
        self._constants.clear()
        self.needs_another_trace = False

    def end(self) -> None:
        self._local.clear()

    def read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if (trace := tracing.current) is None or value is None:
            return value
        if id(variable) in self._local:
            return self._local[id(variable)][1]
        if self._mesh is not None and hasattr(variable, _CHANGES):
            return trace.read(self._copy(variable, self._mesh).cell, False)
        self._constants[id(variable)] = variable, value
        return value

    def write(self, variable: keras.Variable, value: Tensor) -> bool:
        """Returns whether the trace has taken the value, so that the variable must not."""
        if (trace := tracing.current) is None:  # it is being initialised
            self._local[id(variable)] = variable, value
            return False
        if self._mesh is None or id(variable) in self._local:
            self._local[id(variable)], self.needs_another_trace = (variable, value), True
            return True
        setattr(variable, _CHANGES, True)
        copy = self._copy(variable, self._mesh)
        copy.is_assigned = True
        trace.write(copy.cell, value)
        return True

    def _copy(self, variable: keras.Variable, mesh: Mesh) -> _Copy:
        if id(variable) not in self._copies:
            self._copies[id(variable)] = _Copy(variable, mesh)
        return self._copies[id(variable)]

    def are_outdated(self) -> bool:
        """Whether a constant has changed, or a variable has been put on a mesh."""
        changed = [v for v, old in self._constants.values() if _compat.plain_value(v) is not old]
        for variable in changed:
            setattr(variable, _CHANGES, True)
        held = (_compat.plain_value(copy.variable) for copy in self._copies.values())
        return bool(changed) or any(value is None for value in held)

    def load(self) -> None:
        for copy in self._copies.values():
            copy.load()

    def store(self) -> None:
        for copy in self._copies.values():
            copy.store()


def _get(variable: keras.Variable) -> Tensor:
    value, captures = _compat.plain_value(variable), context.find(Captures)
    return value if captures is None else captures.read(variable, value)


def _set(variable: keras.Variable, value: Tensor) -> None:
    if (captures := context.find(Captures)) is None or not captures.write(variable, value):
        _compat.set_plain_value(variable, value)


# Takes the place of the attribute in which Keras stores a variable's value.
stored_value = property(_get, _set)
