"""Meshes and sharded `jax.Array`s."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec

from ... import cluster
from ...cluster.environment import Address
from ...sharding import Axes, Layout, LayoutError, Mesh, blocks
from ...sharding.blocks import Shard, Source
from ...sharding.layout import Shape
from ...sharding.mesh import Device, usual_batch_axis
from ...sharding.sites import Site
from ..aliases import ArrayLike, DTypeLike
from ..protocols import FREE, Spec
from ..storage import transfer
from . import _compat, debugging, fences, hosts, threads

# An array of up to this many values goes to all its devices in one call.
SMALL_SIZE = 2**18

# The kind of device in use; None until `start`.
_platform: str | None = None


def start(platform: str | None, cpus: int | None, coordinator: Address | None) -> None:
    """Use devices of `platform` (JAX's default if None), making sure of `cpus` local CPUs."""
    global _platform
    if not jax.config.jax_use_shardy_partitioner:
        raise RuntimeError("keras_dtensor needs JAX's Shardy partitioner. Leave it turned on.")
    if cluster.job and coordinator:
        hosts.join(cluster.job, coordinator)
    if cpus is not None:
        try:
            jax.config.update("jax_num_cpu_devices", cpus)
        except RuntimeError:
            if (found := len(jax.local_devices(backend="cpu"))) != cpus:
                raise RuntimeError(
                    f"can't make {cpus} virtual CPUs: JAX has already started with {found}. Call "
                    "kd.initialize() before creating any layer, model or array."
                ) from None
    with threads.enough_for_cpus():
        _platform = jax.local_devices(backend=platform)[0].platform
    if _platform == "cpu":
        threads.warn_if_too_few(jax.local_device_count("cpu"))
        if len(devices()) > 1:
            fences.install()
    hosts.learn_ranks(_platform)
    transfer.all_gather = functools.partial(hosts.all_gather, _platform)
    jax_mesh.cache_clear()
    owners.cache_clear()
    sharding.cache_clear()


def devices() -> list[jax.Device]:
    return jax.devices(_platform)


@functools.cache
def jax_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    available = devices()
    platform = available[0].platform
    if mesh.devices is not None and not isinstance(mesh, Site):
        # The ids of other processes' CPUs leave gaps.
        numbers = {device.id: number for number, device in enumerate(available)}
        named = [Device(kind, numbers.get(number, number)) for kind, number in mesh.devices]
        mesh = Mesh(mesh.shape, named)
    chosen = [available[n] for n in mesh.pick(platform, list(map(hosts.owner, available)))]
    # TPU hosts share one interconnect; GPU hosts don't, and `pick` has allowed for that.
    if mesh.devices is None and (platform == "tpu" or (platform == "gpu" and not cluster.job)):
        return jax.sharding.Mesh(_by_topology(mesh, chosen), mesh.axis_names)
    return jax.sharding.Mesh(np.reshape(chosen, mesh.sizes), mesh.axis_names)


def _by_topology(mesh: Mesh, chosen: list[jax.Device]) -> np.ndarray:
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


@functools.cache
def owners(mesh: Mesh) -> list[int]:
    return [hosts.owner(device) for device in jax_mesh(mesh).devices.flat]


@functools.cache
def sharding(mesh: Mesh, axes: Axes) -> NamedSharding:
    spec = [PartitionSpec.UNCONSTRAINED if axis == FREE else axis for axis in axes]
    return NamedSharding(jax_mesh(mesh), PartitionSpec(*spec))


def from_shards(shape: Shape, layout: Layout, source: Source, dtype: DTypeLike = None) -> jax.Array:
    """`dtype` is for a process that has no device of the mesh, and so sees no block."""
    targets = list(jax_mesh(layout.mesh).devices.flat)
    padded, placed = blocks.padded_shape(shape, layout), sharding(layout.mesh, layout.axes)
    pieces, parts = transfer.cut(shape, layout, source, owners(layout.mesh)), []
    if math.prod(padded) <= SMALL_SIZE and placed.addressable_devices:
        held = {n: block for block, positions in pieces for n in positions}
        own = [held[n] for n in sorted(held)]
        with jax.enable_x64(True):
            put = _compat.block_putter(jax.ShapeDtypeStruct(padded, own[0].dtype, sharding=placed))
            return put(own, [targets[n] for n in sorted(held)]).block_until_ready()
    for block, positions in pieces:
        with jax.enable_x64(True):  # the dtype is already settled; TensorFlow's may be 64-bit
            copies = [jax.device_put(block, targets[position]) for position in positions]
        # Waiting lets the host block go before the next one is made.
        parts += jax.block_until_ready(copies)
        del block
    return jax.make_array_from_single_device_arrays(
        padded, placed, parts, dtype=None if parts else dtype
    )


def pad(numpy: ModuleType, array: ArrayLike, shape: Shape) -> ArrayLike:
    if array.shape == shape:
        return array
    return numpy.pad(array, [(0, n - m) for n, m in zip(shape, array.shape, strict=True)])


def shards(array: jax.Array) -> list[Shard]:
    local = array.is_fully_addressable
    return [
        Shard(
            tuple(
                slice(*part.indices(n)[:2]) for part, n in zip(s.index, array.shape, strict=True)
            ),
            transfer.elsewhere if s.data is None else functools.partial(_to_host, s.data),
            None if local else hosts.owner(s.device),
        )
        for s in (array.addressable_shards if local else _in_one_order(array.global_shards))
    ]


def fetchers(array: jax.Array, mesh: Mesh) -> dict[int, Callable[[], np.ndarray]]:
    """For each local position in the mesh, a function that gives its block."""
    held = {shard.device: shard.data for shard in array.addressable_shards}
    places = enumerate(jax_mesh(mesh).devices.flat)
    return {n: functools.partial(_to_host, held[device]) for n, device in places if device in held}


def _in_one_order(shards: list[jax.Shard]) -> list[jax.Shard]:
    return sorted(shards, key=lambda shard: shard.device.id)


def _to_host(data: jax.Array) -> np.ndarray:
    # JAX keeps the host copy of an accelerator's array for as long as that array lives.
    return np.asarray(data if _platform == "cpu" else jax.device_put(data, may_alias=False))


class _Lease:
    def call(self, fetch: Callable[[], np.ndarray]) -> np.ndarray:
        return fetch()


class XlaStore:
    """A cell's value as a padded `jax.Array`. Programs swap `array` at each step."""

    def __init__(self, spec: Spec, layout: Layout, identity: object) -> None:
        (self._shape, self._dtype), self._layout = spec, layout
        self.array: Any = None
        # Alive while a snapshot reads `array`.
        self._lease: weakref.ref[_Lease] | None = None

    def fill(self, source: Source) -> None:
        self.array, self._lease = from_shards(self._shape, self._layout, source, self._dtype), None
        if self.array.dtype != self._dtype:
            self.array = self.array.astype(self._dtype).block_until_ready()

    def snapshot(self, rounded: bool, frozen: bool) -> list[Shard]:
        if not frozen:
            with jax.enable_x64(True):
                return self._shards(self.array.astype("bfloat16") if rounded else self.array.copy())
        lease = (self._lease and self._lease()) or _Lease()
        self._lease = weakref.ref(lease)
        return [s._replace(fetch=functools.partial(lease.call, s.fetch)) for s in self.shards()]

    def surrender(self) -> jax.Array:
        """An array for a step to overwrite: a copy, if a snapshot still needs this one."""
        if self._lease is None or debugging.forbidden():  # a checked step works on copies
            return self.array
        lease, self._lease = self._lease(), None
        return self.array if lease is None else self.array.copy()

    def shards(self) -> list[Shard]:
        return self._shards(self.array)

    def _shards(self, array: jax.Array) -> list[Shard]:
        mesh = self._layout.mesh
        if not isinstance(mesh, Site):
            return shards(array)
        # Even if they are all in one process, the others may ask for them.
        return transfer.owned(self._shape, self._layout, fetchers(array, mesh), owners(mesh))

    def release(self) -> None:
        self.array = None
