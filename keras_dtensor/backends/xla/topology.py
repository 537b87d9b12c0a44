"""Orders accelerators by how they are wired."""

from __future__ import annotations

import jax
import numpy as np
from jax.experimental import mesh_utils

from ...sharding import LayoutError, Mesh
from ...sharding.mesh import usual_batch_axis


def arrange(mesh: Mesh, chosen: list[jax.Device]) -> np.ndarray:
    try:
        grid = _by_wiring(mesh, chosen)
    except (AssertionError, NotImplementedError) as error:  # how JAX refuses
        raise LayoutError(
            f"can't lay {mesh} out along the wiring of these {len(chosen)} chips, which must fill "
            "a rectangular block. Use all the chips, or name the ones you want, as in "
            f"kd.Mesh({dict(mesh.shape)}, range({mesh.size}))."
        ) from error
    return _host_by_host(grid, mesh.axis_names.index(usual_batch_axis(mesh)))


def _host_by_host(grid: np.ndarray, batch: int) -> np.ndarray:
    """Keep each host's chips together, as `Mesh.pick` does, and otherwise keep the order.

    A host's rows of a batch are then one range, whichever further axes split them, so the rows
    that it reads itself are those that its chips need.
    """
    grid = np.moveaxis(grid, batch, 0)
    hosts: dict[int, list[jax.Device]] = {}
    for device in grid.flat:
        hosts.setdefault(device.process_index, []).append(device)
    devices = [device for own in hosts.values() for device in own]
    return np.moveaxis(np.reshape(devices, grid.shape), 0, batch)


def _by_wiring(mesh: Mesh, chosen: list[jax.Device]) -> np.ndarray:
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
