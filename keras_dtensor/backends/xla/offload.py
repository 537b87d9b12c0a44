"""Copies arrays between their devices and those devices' pinned host memory."""

from __future__ import annotations

import jax

from ...sharding import LayoutError
from ...sharding.sizes import show_bytes
from .. import pool

HOST = "pinned_host"
# A smaller array is not worth a transfer.
LEAST_BYTES = 2**16


def copied(array: jax.Array, to_host: bool) -> jax.Array:
    """Start a copy of each local shard. No other process takes part, and the host does not wait."""
    kind, shards = HOST if to_host else "device", array.addressable_shards
    with jax.enable_x64(True):  # TensorFlow's dtypes may be 64-bit
        places = [place(shard.device, to_host) for shard in shards]
        own = jax.device_put([shard.data for shard in shards], places, may_alias=False)
        placed = array.sharding.with_memory_kind(kind)
        return jax.make_array_from_single_device_arrays(array.shape, placed, own, dtype=array.dtype)


def place(device: jax.Device, on_host: bool) -> jax.sharding.Sharding:
    kind = HOST if on_host else "device"
    return jax.sharding.make_single_device_sharding(device, memory_kind=kind)


def spills(device: jax.Device, size: int) -> bool:
    """Return whether new state of `size` bytes should start on the host, since `device` is full.

    The first step moves it to where that step wants it.
    """
    if size < LEAST_BYTES:
        return False
    known, ceiling = device.memory_stats() or {}, pool.ceiling.get()
    room = min(x for x in (ceiling, known.get("bytes_limit"), float("inf")) if x is not None)
    return bool(known.get("bytes_in_use", 0) + size > pool.FOR_STATE * room)


def require_room(size: int) -> None:
    """Raise unless this host can pin `size` bytes."""
    if size > (there := pool.pinnable()):
        is_capped = there < pool.physical()
        remedy = (
            f"Raise {pool.PINNED}, or offload less"
            if is_capped
            else "Offload less, or use more hosts"
        )
        raise LayoutError(
            f"the step offloads {show_bytes(size)} to a host that has {show_bytes(there)} for it. "
            f"The model is unchanged. {remedy}."
        )
