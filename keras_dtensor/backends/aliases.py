"""Names for what passes through the code. The frameworks give these no common type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

# A tensor of the Keras backend, traced or eager.
Tensor: TypeAlias = Any
# A tensor, a NumPy array, or anything else that converts to one.
ArrayLike: TypeAlias = Any
# Lists, tuples and dicts, nested in any way, with arrays or tensors among their leaves.
Tree: TypeAlias = Any
# What `fit` takes as `x`: a tree of arrays, a dataset or a generator.
Data: TypeAlias = Any
# A dtype, or its name.
DTypeLike: TypeAlias = Any
# A mesh or a layout of any kind: ours, Keras's, JAX's or DTensor's.
MeshLike: TypeAlias = Any
LayoutLike: TypeAlias = Any
# A device, its name, or TensorFlow's `DeviceSpec`.
DeviceLike: TypeAlias = Any
# A path as a string, a `Path`, bytes or a string tensor.
PathLike: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]
