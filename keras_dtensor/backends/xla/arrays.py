"""Meshes and sharded `jax.Array`s."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec

from ...sharding import Axes, Layout, Mesh, blocks
from ...sharding.blocks import Shard, Source
from ...sharding.layout import Shape
from ..protocols import FREE, Spec

# The kind of device in use; None until `start`.
_platform: str | None = None


def start(platform: str | None, cpus: int | None) -> None:
    """Use devices of `platform` (JAX's default if None), making sure of `cpus` CPU devices."""
    global _platform
    if not jax.config.jax_use_shardy_partitioner:
        raise RuntimeError("keras_dtensor needs JAX's Shardy partitioner. Leave it turned on.")
    if cpus is not None:
        try:
            jax.config.update("jax_num_cpu_devices", cpus)
        except RuntimeError:
            if (found := len(jax.devices("cpu"))) != cpus:
                raise RuntimeError(
                    f"can't make {cpus} virtual CPUs: JAX has already started with {found}. Call "
                    "kd.initialize() before creating any layer, model or array."
                ) from None
    _platform = platform or jax.default_backend()
    jax_mesh.cache_clear()
    sharding.cache_clear()


def devices() -> list[Any]:
    return jax.devices(_platform)


@functools.cache
def jax_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    available = devices()
    platform = available[0].platform
    chosen = [available[number] for number in mesh.pick(platform, len(available))]
    if mesh.devices is None and platform != "cpu":
        grid = mesh_utils.create_device_mesh(mesh.sizes, chosen, allow_split_physical_axes=True)
    else:
        grid = np.reshape(chosen, mesh.sizes)
    return jax.sharding.Mesh(grid, mesh.axis_names)


@functools.cache
def sharding(mesh: Mesh, axes: Axes) -> NamedSharding:
    spec = [PartitionSpec.UNCONSTRAINED if axis == FREE else axis for axis in axes]
    return NamedSharding(jax_mesh(mesh), PartitionSpec(*spec))


def from_shards(shape: Shape, layout: Layout, source: Source) -> jax.Array:
    targets = list(jax_mesh(layout.mesh).devices.flat)
    parts = []
    for block, positions in blocks.cut(shape, layout, source):
        with jax.enable_x64(True):  # the dtype is already settled; TensorFlow's may be 64-bit
            copies = [jax.device_put(block, targets[position]) for position in positions]
        # Waiting lets the host block go before the next one is made.
        parts += jax.block_until_ready(copies)
        del block
    return jax.make_array_from_single_device_arrays(
        blocks.padded_shape(shape, layout), sharding(layout.mesh, layout.axes), parts
    )


def local_shards(array: jax.Array) -> list[Shard]:
    return [
        Shard(
            tuple(
                slice(*part.indices(n)[:2]) for part, n in zip(s.index, array.shape, strict=True)
            ),
            functools.partial(_to_host, s.data),
        )
        for s in array.addressable_shards
    ]


def _to_host(data: jax.Array) -> np.ndarray:
    # JAX keeps the host copy of an accelerator's array for as long as that array lives.
    return np.asarray(data if _platform == "cpu" else jax.device_put(data, may_alias=False))


class XlaStore:
    """A cell's value as a padded `jax.Array`. Programs swap `array` at each step."""

    def __init__(self, spec: Spec, layout: Layout, identity: Any) -> None:
        self._shape, self._layout = spec.shape, layout
        self.array: Any = None

    def fill(self, source: Source) -> None:
        self.array = from_shards(self._shape, self._layout, source)

    def shards(self) -> list[Shard]:
        return local_shards(self.array)

    def release(self) -> None:
        self.array = None
