"""What is known of the devices: their profile, and the memory that a step may use."""

from __future__ import annotations

import warnings

from ... import backends, cluster
from ...backends import pool
from ...planner.profiles import DeviceProfile, name_for
from ...sharding.sizes import show_bytes


def limit_of(
    given: int | str | None, profile: DeviceProfile, is_named: bool, runs_here: bool
) -> int:
    """Return the memory limit of a device: the user's, or else the least that is known.

    If the step `runs_here`, a profile can't promise more than these devices have.
    """
    named = profile.memory if is_named else None
    own = given if isinstance(given, int) else None
    device = backends.current().device_memory() if runs_here else None
    if own and device and own > device:
        warnings.warn(
            f"memory_limit is {show_bytes(own)}, but a device offers only "
            f"{show_bytes(device)}, so the step may run out of memory. Lower the limit, or on "
            f"GPUs under XLA raise {pool.VARIABLES[0]}.",
            stacklevel=2,
        )
    least = min(filter(None, (named, device)), default=None)
    if found := own or least or profile.memory:
        return found
    return _per_device(pool.physical())


def host_limit() -> int:
    """Return the host memory that each of this process's devices may offload to."""
    return _per_device(pool.pinnable())


def _per_device(host_bytes: int) -> int:
    return host_bytes * cluster.size() // backends.current().device_count()


def profile_for(given: DeviceProfile | str | None) -> DeviceProfile:
    if isinstance(given, DeviceProfile):
        return given
    if given is None:
        given = name_for(backends.current().device_kind(), backends.current().device_name())
    return DeviceProfile.named(given)
