"""Saving and restoring tensors by name."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from .. import tensors
from ..backends.aliases import ArrayLike, PathLike, Tensor
from ..checkpoint import named
from ..sharding import LayoutError
from .meshes import Mesh
from .system import start


def enable_save_as_bf16(variables: list[Any]) -> None:
    """From now on, every way of saving writes some variables in bfloat16.

    They come back as float32.

    Args:
        variables: A list, of which the float32 variables that are on a mesh are affected.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    dtensor.enable_save_as_bf16([dtensor.DVariable(x)])
    ```
    """
    for variable in variables:
        is_on_mesh = hasattr(variable, "assign") and tensors.is_dtensor(variable)
        if is_on_mesh and tensors.spec_of(variable).dtype == np.float32:
            variable.save_as_bf16 = True


def name_based_save(
    mesh: Mesh, checkpoint_prefix: PathLike, name_tensor_dict: Mapping[str, Tensor]
) -> None:
    """Write tensors and variables to a folder. Every client calls this.

    Args:
        mesh: A mesh. The tensors have their own.
        checkpoint_prefix: The folder.
        name_tensor_dict: The values, by name.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    dtensor.name_based_save(mesh, "saved", {"x": x})
    ```
    """
    start()
    named.save(name_tensor_dict, text_of(checkpoint_prefix))


def sharded_save(
    mesh: Mesh,
    file_prefix: PathLike,
    tensor_names: ArrayLike,
    shape_and_slices: ArrayLike,
    tensors: list[Tensor],
) -> None:
    """`name_based_save` for a list of names and one of tensors.

    Args:
        mesh: A mesh. The tensors have their own.
        file_prefix: The folder.
        tensor_names: A different name for each tensor.
        shape_and_slices: "" for each, since whole tensors are saved.
        tensors: Tensors or variables.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    dtensor.sharded_save(mesh, "saved", ["x"], [""], [x])
    ```
    """
    names, slices = _texts(tensor_names), _texts(shape_and_slices)
    if not len(set(names)) == len(names) == len(slices) == len(tensors):
        raise ValueError(
            f"{len(tensors)} tensors need as many different names and slices; got {names} and "
            f"{len(slices)} slices."
        )
    if any(slices):
        raise ValueError('whole tensors are saved, so each of shape_and_slices must be "".')
    name_based_save(mesh, file_prefix, dict(zip(names, tensors, strict=True)))


def name_based_restore(
    mesh: Mesh, checkpoint_prefix: str, name_tensor_dict: Mapping[str, Tensor]
) -> collections.OrderedDict[str, Tensor]:
    """Read tensors that `name_based_save` wrote, or TensorFlow's own functions.

    Args:
        mesh: A mesh. The tensors have their own.
        checkpoint_prefix: Where they were written.
        name_tensor_dict: By name, a tensor with the layout that each is to have. It stays as it is.

    Returns:
        The saved tensors, by name.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    dtensor.name_based_save(mesh, "saved", {"x": x})
    x = dtensor.name_based_restore(mesh, "saved", {"x": x})["x"]
    ```
    """
    start()
    for name, like in name_tensor_dict.items():
        if not tensors.is_dtensor(like):
            raise LayoutError(f"{name} is not on a mesh, so it has no layout to restore to.")
    return collections.OrderedDict(named.Saved(text_of(checkpoint_prefix)).read(name_tensor_dict))


def text_of(value: ArrayLike) -> str:
    return os.fsdecode(tensors.to_numpy(value).item() if keras.ops.is_tensor(value) else value)


def _texts(values: Any) -> Sequence[str]:
    return list(map(text_of, tensors.to_numpy(values) if keras.ops.is_tensor(values) else values))
