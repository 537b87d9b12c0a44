"""What a collective costs on a mesh whose last axes lie within a host."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..sharding.estimate import Collective
from .profiles import DeviceProfile

PERMUTES = "collective-permute", "send"


class Transfer(NamedTuple):
    """A collective that runs `times` times, on `size` bytes in all those runs and devices."""

    op: str
    axes: tuple[str, ...]
    layer: str
    times: int
    size: float
    # Whether each micro-batch sends all of it again, as a weight, and not only its own tokens.
    repeats: bool = False
    # Whether it goes together with others, and adds no latency of its own.
    is_combined: bool = False


def priced(
    profile: DeviceProfile, mesh: Mapping[str, int], transfer: Transfer, parts: int = 1
) -> Collective:
    """Return what a device sends for a transfer in `parts` micro-batches, and in what time."""
    op, axes, layer, times, size, repeats, is_combined = transfer
    sent = _sent(op, math.prod(mesh[name] for name in axes), size * parts**repeats)
    bandwidth, latency = _rates(profile, op, mesh, axes)
    seconds = sent / bandwidth + (0 if is_combined else times * parts * latency)
    return Collective(op, axes, layer, times * parts, round(sent), float(seconds))


def _sent(op: str, members: int, size: float) -> float:
    """Return the bytes that a device sends in a collective of `size` bytes over all `members`.

    In a permute, each member holds `size` bytes.
    """
    if op in PERMUTES:
        return size
    return size * {"all-reduce": 2, "all-to-all": 1 / members}.get(op, 1) * (members - 1) / members


def _rates(
    profile: DeviceProfile, op: str, mesh: Mapping[str, int], axes: Sequence[str]
) -> tuple[float, float]:
    """The bytes a second that a device sends over these axes, and the latency."""
    members = neighbours = stride = 1
    for name, size in reversed(list(mesh.items())):
        if name in axes:
            members *= size
            neighbours *= min(size, max(profile.devices_per_host // stride, 1))
        stride *= size
    if members == neighbours:
        return profile.bandwidth, profile.latency
    # A ring leaves a host once, over all its members' links. Else each device uses its own.
    links = 1 if op in PERMUTES else neighbours
    share = (members - 1) / (members - neighbours) if op == "all-to-all" else links
    return min(profile.bandwidth, profile.host_bandwidth * share), profile.host_latency
