"""The tensor API under DTensor's signatures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .. import sharding, tensors
from ..backends._compat import without_autograph
from ..backends.aliases import Function, LayoutLike, MeshLike, Tensor
from ..backends.tensors import default
from ..sharding import LayoutError, native
from ..sharding.layout import as_layout
from .layouts import UNSHARDED, Layout
from .meshes import Mesh, described
from .system import start

# A tensor does not carry its mesh's name, so this has the mesh last used on the same devices.
_latest: dict[sharding.Mesh, Mesh] = {}


@without_autograph
def relayout(tensor: Tensor, layout: Layout, name: str | None = None) -> Tensor:
    """`kd.relayout`. A dimension given as `MATCH` stays split as it is."""
    return tensors.relayout(tensor, _noted(layout))


@without_autograph
def relayout_like(tensor: Tensor, layout_tensor: Tensor, name: str | None = None) -> Tensor:
    """`tensor` with the layout of `layout_tensor`. It is called eagerly."""
    return tensors.relayout(tensor, tensors.fetch_layout(layout_tensor))


@without_autograph
def copy_to_mesh(tensor: Tensor, layout: Layout, source_layout: Layout | None = None) -> Tensor:
    """`kd.copy_to_mesh`. As in TensorFlow, `source_layout` is ignored."""
    return relayout(tensor, layout)


@without_autograph
def call_with_layout(fn: Function, layout: Layout | None, *args: Any, **kwargs: Any) -> Tensor:
    """`kd.call_with_layout`."""
    return tensors.call_with_layout(fn, _noted(layout), *args, **kwargs)


def _pack(components: Sequence[Tensor], layout: Layout) -> Tensor:
    return tensors.pack(components, _noted(layout))


@without_autograph
def pack(tensors: Sequence[Tensor], layout: Layout) -> Tensor:
    """`kd.pack`."""
    return _pack(tensors, layout)


@without_autograph
def unpack(tensor: Tensor) -> Sequence[Tensor]:
    """`kd.unpack`. An ordinary tensor is its own one component."""
    return tensors.unpack(tensor) if is_dtensor(tensor) else [tensor]


@without_autograph
def is_dtensor(tensor: Tensor) -> bool:
    """`kd.is_dtensor`."""
    return tensors.is_dtensor(tensor)


@without_autograph
def fetch_layout(tensor: Tensor) -> Layout:
    """`kd.fetch_layout`, as a DTensor layout."""
    ours = tensors.fetch_layout(tensor)
    if any(isinstance(axis, tuple) for axis in ours.axes):
        raise LayoutError(f"DTensor has no layout like {ours}. Use kd.fetch_layout.")
    return Layout([str(axis or UNSHARDED) for axis in ours.axes], _mesh_for(ours.mesh))


@without_autograph
def check_layout(tensor: Tensor, layout: Layout) -> None:
    """`kd.check_layout`."""
    tensors.check_layout(tensor, as_layout(layout, len(tensor.shape)))


@without_autograph
@contextlib.contextmanager
def default_mesh(mesh: Mesh) -> Iterator[None]:
    """`kd.default_mesh`."""
    _note(mesh)
    with tensors.default_mesh(mesh):  # type: ignore[arg-type]
        yield


run_on = default_mesh


def get_default_mesh() -> Mesh | None:
    """The mesh of the innermost `default_mesh`."""
    return None if default.mesh is None else _mesh_for(default.mesh)


def _note(mesh: MeshLike) -> None:
    start()
    if hasattr(mesh, "dim_names"):
        _latest[native.as_mesh(mesh)] = described(mesh)


def _noted(layout: LayoutLike) -> LayoutLike:
    _note(getattr(layout, "mesh", None))
    return layout


def _mesh_for(ours: sharding.Mesh) -> Mesh:
    return _latest.get(ours) or described(ours)
