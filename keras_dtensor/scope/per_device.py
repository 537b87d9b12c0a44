"""The ways into a mirrored view's code: which devices it has, and which tensors it can take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from .. import _compat, backends
from ..backends import scopes as backend_scopes
from ..backends import tensors
from ..backends.aliases import Function, Tensor, Tree
from ..backends.protocols import tracing
from ..data import trees
from ..parallel.distributions import active
from ..sharding import Layout, Mesh
from ..sharding.sites import Devices
from ..tensors import relayout, to_numpy
from ..variables import scopes
from ..variables.variable import is_sharded
from . import locating, mirroring


def run(
    function: Callable[[Tree], Tree], tree: Tree, devices: Devices | None, variables: Sequence[Any]
) -> Tree:
    """`function(tree)` once per device. It may use `variables`."""
    mesh = mesh_for(devices, tree)
    is_eager = tracing.current is None and not backends.current().is_tracing()
    if not is_eager or backend_scopes.current().MAPS_SHARDED:
        return mirroring.run(function, tree, mesh)
    skeleton, arrays = trees.split(tree, lambda leaf: leaf, masks=True)
    with tensors.off_mesh():
        values = {id(v): ops.convert_to_tensor(v) for v in variables if is_sharded(v)}
        results = mirroring.run(function, skeleton.fill(list(map(_whole, arrays))), mesh, values)
    return locating.brought(results, mesh) if any(map(locating.mesh_of, arrays)) else results


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
    if mirroring.running.device or _compat.in_symbolic_scope():
        return function(*args, **kwargs)
    leaves = keras.tree.flatten(args)
    if any(isinstance(x, keras.KerasTensor) for x in leaves):
        return function(*args, **kwargs)  # its layers and ops remember the view
    shapes = [tuple(x.shape) for x in leaves if mirroring.has_rows(x)]
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"a mirrored view splits its positional arguments by rows, but their shapes are "
            f"{shapes}. Pass what every device needs whole by keyword."
        )
    whole = keras.tree.flatten((function, kwargs))
    variables = [v for x in (*leaves, *whole) for v in getattr(x, "variables", [x])]

    def on_device(parts: Tree) -> Tree:
        return function(*parts, **kwargs)

    return run(on_device, args, scopes.current().devices, variables)


def mesh_for(devices: Devices | None, tree: Tree = ()) -> Mesh:
    """The placement's devices, else the distribution's, else the tensors', else all."""
    if active.value is not None:
        return scopes.mesh_for(devices, active.value)
    if devices:
        return locating.site_of(devices)
    found = filter(None, map(locating.mesh_of, keras.tree.flatten(tree)))
    return next(found, tensors.default.mesh) or Mesh({"batch": -1})


def _whole(value: Tensor) -> Tensor:
    """An ordinary tensor, through which gradients go back to the mesh."""
    at = None if isinstance(value, keras.Variable) else tensors.current().where(value)
    if at is None:
        return value
    layout: Layout = at.layout
    return tensors.current().linear(
        lambda x: ops.convert_to_tensor(to_numpy(x)), lambda x: relayout(x, layout), value
    )
