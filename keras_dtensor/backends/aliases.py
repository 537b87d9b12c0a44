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
# An initialiser, its name, or a function of a shape and a dtype.
InitializerLike: TypeAlias = Any
# One of our distributions, a `Plan`, or a distribution of Keras's own.
DistributionLike: TypeAlias = Any
# A list of callbacks, a `CallbackList` or None.
Callbacks: TypeAlias = Any
# What a step or an epoch reports, by name.
Logs: TypeAlias = Any
