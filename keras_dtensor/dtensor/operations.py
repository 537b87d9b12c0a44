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
from ..tensors import pack as _pack  # `pack` has a parameter named `tensors`
from .layouts import Layout
from .meshes import Mesh, described
from .system import start

# A tensor does not carry its mesh's name, so this has the mesh last used on the same devices.
_latest: dict[sharding.Mesh, Mesh] = {}


@without_autograph
def relayout(tensor: Tensor, layout: Layout, name: str | None = None) -> Tensor:
    """Lay a tensor out anew, as `kd.relayout` does.

    Args:
        tensor: A tensor or variable that is on a mesh.
        layout: A dimension that is `MATCH` in it stays split as it is.
        name: Ignored.

    Returns:
        A tensor with the same value.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    whole = dtensor.relayout(x, dtensor.Layout.replicated(mesh, 1))
    ```
    """
    return tensors.relayout(tensor, _noted(layout))


@without_autograph
def relayout_like(tensor: Tensor, layout_tensor: Tensor, name: str | None = None) -> Tensor:
    """Lay a tensor out as another is. It is called eagerly.

    Args:
        tensor: A tensor or variable that is on a mesh.
        layout_tensor: The other.
        name: Ignored.

    Returns:
        A tensor with the same value.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    whole = dtensor.relayout(x, dtensor.Layout.replicated(mesh, 1))
    split = dtensor.relayout_like(whole, x)
    ```
    """
    return tensors.relayout(tensor, tensors.fetch_layout(layout_tensor))


@without_autograph
def copy_to_mesh(tensor: Tensor, layout: Layout, source_layout: Layout | None = None) -> Tensor:
    """Put a whole value on a mesh, as `kd.copy_to_mesh` does.

    Args:
        tensor: An array or tensor, the same in every client.
        layout: Its layout there.
        source_layout: Ignored, as in TensorFlow.

    Returns:
        A tensor on the mesh.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.copy_to_mesh(np.ones(8, "float32"), rows)
    ```
    """
    return relayout(tensor, layout)


@without_autograph
def call_with_layout(fn: Function, layout: Layout | None, *args: Any, **kwargs: Any) -> Tensor:
    """Compute a tensor in a layout, as `kd.call_with_layout` does.

    Args:
        fn: A function that returns one tensor.
        layout: Its layout, or `None` to leave it as it is.
        *args: For `fn`.
        **kwargs: For `fn`.

    Returns:
        The tensor.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    ```
    """
    return tensors.call_with_layout(fn, _noted(layout), *args, **kwargs)


@without_autograph
def pack(tensors: Sequence[Tensor], layout: Layout) -> Tensor:
    """Make one tensor of its components, as `kd.pack` does.

    Args:
        tensors: One for each of this client's devices.
        layout: The layout in which they lie.

    Returns:
        A tensor on the mesh.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.pack([keras.ops.ones((2,))] * 4, rows)
    ```
    """
    return _pack(tensors, _noted(layout))


@without_autograph
def unpack(tensor: Tensor) -> Sequence[Tensor]:
    """Take a tensor apart, as `kd.unpack` does.

    Args:
        tensor: Any tensor. An ordinary one is its own one component.

    Returns:
        The components on this client's devices.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    assert len(dtensor.unpack(x)) == 4
    ```
    """
    return tensors.unpack(tensor) if is_dtensor(tensor) else [tensor]


@without_autograph
def is_dtensor(tensor: Tensor) -> bool:
    """Return whether a value is on a mesh.

    Args:
        tensor: Anything.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    assert dtensor.is_dtensor(x)
    ```
    """
    return tensors.is_dtensor(tensor)


@without_autograph
def fetch_layout(tensor: Tensor) -> Layout:
    """Ask how a tensor is laid out.

    Args:
        tensor: A tensor or variable that is on a mesh.

    Returns:
        A `dtensor.Layout`.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    assert dtensor.fetch_layout(x) == rows
    ```
    """
    ours = tensors.fetch_layout(tensor)
    if any(isinstance(axis, tuple) for axis in ours.axes):
        raise LayoutError(f"DTensor has no layout like {ours}. Use kd.fetch_layout.")
    return Layout([str(axis or native.UNSHARDED) for axis in ours.axes], _mesh_for(ours.mesh))


@without_autograph
def check_layout(tensor: Tensor, layout: Layout) -> None:
    """Raise `kd.LayoutError` unless a tensor has a layout.

    Args:
        tensor: A tensor or variable that is on a mesh.
        layout: The layout that it should have.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    dtensor.check_layout(x, rows)
    ```
    """
    tensors.check_layout(tensor, as_layout(layout, len(tensor.shape)))


@without_autograph
@contextlib.contextmanager
def default_mesh(mesh: Mesh) -> Iterator[None]:
    """Open a scope in which ops with no sharded input run on a mesh.

    Args:
        mesh: The mesh on which their results are replicated.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    with dtensor.default_mesh(mesh):
        ones = keras.ops.ones((4,))
    ```
    """
    _note(mesh)
    with tensors.default_mesh(mesh):  # type: ignore[arg-type]
        yield


run_on = default_mesh


def get_default_mesh() -> Mesh | None:
    """The mesh of the innermost `default_mesh`.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    with dtensor.default_mesh(mesh):
        assert dtensor.get_default_mesh() == mesh
    ```
    """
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
