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
    """From now on, every way of saving writes these in bfloat16; they come back as float32.

    It affects the float32 variables that are on a mesh.
    """
    for variable in variables:
        is_on_mesh = hasattr(variable, "assign") and tensors.is_dtensor(variable)
        if is_on_mesh and tensors.spec_of(variable).dtype == np.float32:
            variable.save_as_bf16 = True


def name_based_save(
    mesh: Mesh, checkpoint_prefix: PathLike, name_tensor_dict: Mapping[str, Tensor]
) -> None:
    """Write tensors and variables to the folder `checkpoint_prefix`. Every client calls this."""
    start()
    named.save(name_tensor_dict, text_of(checkpoint_prefix))


def sharded_save(
    mesh: Mesh,
    file_prefix: PathLike,
    tensor_names: ArrayLike,
    shape_and_slices: ArrayLike,
    tensors: list[Tensor],
) -> None:
    """`name_based_save` for a list of names and one of tensors."""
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
    """The saved tensors, laid out like those given, which stay as they are.

    It also reads what TensorFlow's own functions wrote.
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
