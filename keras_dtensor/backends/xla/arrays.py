"""Starts JAX's devices, and converts our meshes, layouts and shards to JAX's and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ... import cluster
from ...cluster.environment import Address
from ...sharding import Axes, Layout, Mesh, blocks
from ...sharding.blocks import Shard, Source
from ...sharding.layout import Shape
from ...sharding.mesh import Device
from ...sharding.sites import Site
from .. import pool
from ..aliases import ArrayLike, DTypeLike, Function
from ..protocols import FREE
from ..storage import transfer
from . import _compat, control_dependencies, hosts, offload, targets, threads, topology

# An array of up to this many values goes to all its devices in one call.
SMALL_SIZE = 2**18
# XLA copies a host array whose address is not a multiple of this.
_CPU_ALIGNMENT = 64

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
    with threads.enough_for_cpus(), pool.sized():
        _platform = jax.local_devices(backend=platform)[0].platform
    if _platform == "cpu":
        threads.warn_if_too_few(jax.local_device_count("cpu"))
        if len(devices()) > 1:
            control_dependencies.install()
    hosts.learn_ranks(_platform)
    transfer.all_gather = functools.partial(hosts.all_gather, _platform)
    jax_mesh.cache_clear()
    owners.cache_clear()
    sharding.cache_clear()


def devices() -> list[jax.Device]:
    target = targets.current.get()
    return target.devices if target else jax.devices(_platform)


def memory(figure: str) -> list[int]:
    """Return one of JAX's memory statistics for each local device, or 0 where it has none."""
    local = jax.local_devices(backend=_platform)
    return [(device.memory_stats() or {}).get(figure, 0) for device in local]


def spans_hosts() -> bool:
    target = targets.current.get()
    return target.hosts > 1 if target else bool(cluster.job)


def _cached(function: Function) -> Any:
    """Cache a function for the real devices. Its results under `compile_for` are not kept."""
    real = functools.cache(function)

    @functools.wraps(function)
    def cached(*args: Any) -> Any:
        return function(*args) if targets.current.get() else real(*args)

    vars(cached)["cache_clear"] = real.cache_clear
    return cached


@_cached
def jax_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    available = devices()
    if target := targets.current.get():
        numbers = (mesh if isinstance(mesh, Site) else type(mesh)(mesh.shape)).pick(
            "gpu", target.owners
        )
        grid = np.reshape([available[n] for n in numbers], mesh.sizes)
        return jax.sharding.Mesh(grid, mesh.axis_names)
    platform = available[0].platform
    if mesh.devices is not None and not isinstance(mesh, Site):
        # The ids of other processes' CPUs leave gaps.
        places = {device.id: number for number, device in enumerate(available)}
        named = [Device(kind, places.get(number, number)) for kind, number in mesh.devices]
        mesh = type(mesh)(mesh.shape, named)
    chosen = [available[n] for n in mesh.pick(platform, list(map(hosts.owner, available)))]
    # TPU hosts share one interconnect; GPU hosts don't, and `pick` has allowed for that.
    if mesh.devices is None and (platform == "tpu" or (platform == "gpu" and not cluster.job)):
        return jax.sharding.Mesh(topology.arrange(mesh, chosen), mesh.axis_names)
    return jax.sharding.Mesh(np.reshape(chosen, mesh.sizes), mesh.axis_names)


@_cached
def owners(mesh: Mesh) -> list[int]:
    """Return the rank of the process that has each of a mesh's devices."""
    if targets.current.get():  # this process compiles for all of them
        return [cluster.rank()] * mesh.size
    return [hosts.owner(device) for device in jax_mesh(mesh).devices.flat]


@_cached
def sharding(mesh: Mesh, axes: Axes) -> NamedSharding:
    spec = [PartitionSpec.UNCONSTRAINED if axis == FREE else axis for axis in axes]
    return NamedSharding(jax_mesh(mesh), PartitionSpec(*spec))


def from_shards(
    shape: Shape, layout: Layout, source: Source, dtype: DTypeLike = None, on_host: bool = False
) -> jax.Array:
    """Build a padded, sharded array from `source`, reading only the local shards.

    `dtype` is for a process that has no device of the mesh, and so reads no shard.
    """
    targets = list(jax_mesh(layout.mesh).devices.flat)
    padded, placed = blocks.padded_shape(shape, layout), sharding(layout.mesh, layout.axes)
    pieces, parts = transfer.cut(shape, layout, source, owners(layout.mesh)), []
    if on_host:
        placed = placed.with_memory_kind(offload.HOST)
    elif math.prod(padded) <= SMALL_SIZE and placed.addressable_devices:
        held = {n: block for block, positions in pieces for n in positions}
        own = [held[n] for n in sorted(held)]
        with jax.enable_x64(True):
            put = _compat.block_putter(jax.ShapeDtypeStruct(padded, own[0].dtype, sharding=placed))
            return put(own, [targets[n] for n in sorted(held)]).block_until_ready()
    for block, positions in pieces:
        block = block.astype(dtype, copy=False) if on_host else block
        if len(positions) > 1 and targets[0].platform == "cpu":
            block = _aligned(block)
        with jax.enable_x64(True):  # the dtype is already settled; TensorFlow's may be 64-bit
            places = (offload.place(targets[n], True) if on_host else targets[n] for n in positions)
            copies = [jax.device_put(block, place) for place in places]
        # Waiting lets the host block go before the next one is made.
        parts += jax.block_until_ready(copies)
        del block
    return jax.make_array_from_single_device_arrays(
        padded, placed, parts, dtype=None if parts else dtype
    )


def _aligned(block: np.ndarray) -> np.ndarray:
    """Return a copy that CPU devices use in place, so that a frozen weight's replicas share it."""
    space = np.empty(block.nbytes + _CPU_ALIGNMENT, np.uint8)
    start = -space.ctypes.data % _CPU_ALIGNMENT
    aligned = space[start : start + block.nbytes].view(block.dtype).reshape(block.shape)
    aligned[...] = block
    return aligned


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
    """Map each local position in the mesh to a function that copies its shard to the host."""
    held = {shard.device: shard.data for shard in array.addressable_shards}
    places = enumerate(jax_mesh(mesh).devices.flat)
    return {n: functools.partial(_to_host, held[device]) for n, device in places if device in held}


def _in_one_order(shards: list[jax.Shard]) -> list[jax.Shard]:
    return sorted(shards, key=lambda shard: shard.device.id)


def _to_host(data: jax.Array) -> np.ndarray:
    # JAX keeps the host copy of an accelerator's array for as long as that array lives.
    return np.asarray(data if _platform == "cpu" else jax.device_put(data, may_alias=False))
