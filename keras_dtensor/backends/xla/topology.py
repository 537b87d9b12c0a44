"""Orders accelerators by how they are wired."""

from __future__ import annotations

import jax
import numpy as np
from jax.experimental import mesh_utils

from ...sharding import LayoutError, Mesh
from ...sharding.mesh import usual_batch_axis


def arrange(mesh: Mesh, chosen: list[jax.Device]) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in chosen})
    if slices == 1:
        return mesh_utils.create_device_mesh(mesh.sizes, chosen, allow_split_physical_axes=True)
    batch = usual_batch_axis(mesh)
    if mesh.shape[batch] % slices:
        raise LayoutError(
            f'the axis "{batch}" of {mesh} must span the {slices} TPU slices. Make its size a '
            f"multiple of {slices}."
        )
    between = [slices if name == batch else 1 for name in mesh.axis_names]
    inside = [size // parts for size, parts in zip(mesh.sizes, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        inside, between, chosen, allow_split_physical_axes=True
    )
