"""`DVariable`: TensorFlow's own class there, and a `keras.Variable` on JAX."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from .. import _compat, backends, tensors
from ..backends import system
from ..backends._compat import without_autograph
from ..backends.aliases import ArrayLike, DTypeLike, LayoutLike, Tensor
from ..backends.tensors import off_mesh
from ..sharding import LayoutError
from ..variables.variable import OWN_AXES, is_sharded
from . import operations


class _KerasVariable(keras.Variable):
    """Takes `tf.Variable`'s arguments, and has its ways of being read."""

    save_as_bf16 = False

    def __init__(self, value: ArrayLike, trainable: bool | None = None, *, name: str | None = None):
        super().__init__(value, dtype=value.dtype.name, trainable=trainable is not False, name=name)
        setattr(self, OWN_AXES, tensors.fetch_layout(value).axes)

    def read_value(self) -> Tensor:
        return self.value

    def assign(self, value: ArrayLike) -> Any:
        if backends.current().is_traced([value]) and not (
            _compat.in_stateless_scope() or is_sharded(self)
        ):
            raise RuntimeError(
                f"{self.name} can't be assigned inside a function that JAX traces. Return the new "
                "value, and assign it outside."
            )
        return super().assign(value)


class DVariable(system.current().variable_class or _KerasVariable):  # type: ignore[misc]
    """A variable on a mesh.

    Args:
        initial_value: A tensor on a mesh, any value with `layout=`, or a function that makes one.
        *args: As for `tf.Variable`.
        dtype: By default the value's.
        **kwargs: `layout`, `trainable` and `name`.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    variable = dtensor.DVariable(x)
    variable.assign(x)
    ```
    """

    def __init__(
        self, initial_value: ArrayLike, *args: Any, dtype: DTypeLike = None, **kwargs: Any
    ) -> None:
        layout, shape = kwargs.pop("layout", None), kwargs.pop("shape", None)
        value = initial_value
        if callable(value):
            value = operations.call_with_layout(value, layout)
        if not operations.is_dtensor(value):
            if layout is None:
                raise LayoutError("a DVariable needs layout=, or a first value that is on a mesh.")
            value = operations.relayout(_with_dtype(value, dtype), layout)
        elif layout is not None:
            operations.check_layout(value, layout)
        if shape is not None and tuple(shape) != tuple(value.shape):
            raise ValueError(f"shape= is {shape}, but the first value has {tuple(value.shape)}.")
        super().__init__(keras.ops.convert_to_tensor(_with_dtype(value, dtype)), *args, **kwargs)
        self._place = tensors.fetch_layout(value)
        self._described = operations.fetch_layout(value)

    @property
    def layout(self) -> LayoutLike:
        # A distributed model takes its variables over, and then keeps their layouts itself.
        return self.cell.layout if is_sharded(self) else self._described

    @layout.setter
    def layout(self, layout: LayoutLike) -> None:
        self._described = layout

    def numpy(self) -> np.ndarray:
        return super().numpy() if is_sharded(self) else tensors.to_numpy(self)

    @without_autograph
    def assign(self, value: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        return super().assign(self._laid_out(value), *args, **kwargs)

    @without_autograph
    def assign_add(self, delta: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        return super().assign_add(self._laid_out(delta), *args, **kwargs)

    @without_autograph
    def assign_sub(self, delta: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        return super().assign_sub(self._laid_out(delta), *args, **kwargs)

    def _laid_out(self, value: ArrayLike) -> Tensor:
        if is_sharded(self) or backends.current().is_tracing():
            return value
        value = _with_dtype(value, self.dtype)
        if tuple(value.shape) != tuple(self.shape):
            raise ValueError(
                f"can't assign shape {tuple(value.shape)} to {self.name} {tuple(self.shape)}."
            )
        if tensors.is_dtensor(value) and tensors.fetch_layout(value) == self._place:
            return value
        return tensors.relayout(value, self._place)


def _with_dtype(value: ArrayLike, dtype: DTypeLike) -> Tensor:
    if dtype is None:
        return value
    name = keras.backend.standardize_dtype(dtype)
    with off_mesh():
        if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
            return keras.ops.cast(value, name)
        return np.asarray(value, name)
