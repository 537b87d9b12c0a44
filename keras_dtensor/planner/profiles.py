"""What the cost model knows of the hardware."""

from __future__ import annotations

import dataclasses
import math
import re
from numbers import Integral, Real
from typing import Any

from ..backends import pool
from ..sharding.sizes import parse_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """One device's speeds, for the planner's estimates. Start from `DeviceProfile.named`.

    Args:
        name: For summaries.
        flops: Operations per second.
        memory_bandwidth: Bytes per second.
        bandwidth: Of a collective within a host, in bytes per second and device.
        latency: Of such a collective, in seconds.
        host_bandwidth: One device's share between hosts, in bytes per second.
        host_latency: Between hosts, in seconds.
        devices_per_host: How many devices share a host.
        memory: In bytes: the default limit of an `AutoParallel` that is given this profile. That
            of a built-in GPU fits JAX's pool, and follows `XLA_CLIENT_MEM_FRACTION`.
        reduce_scatter: Whether the compiler emits that collective, or an all-reduce in its place.
        offload_bandwidth: Between one device and its host's memory, in bytes per second each way.

    Example:

    ```python
    profile = kd.DeviceProfile.named("h100", host_bandwidth=25e9)
    distribution = kd.AutoParallel(devices=64, profile=profile)
    ```
    """

    name: str
    flops: float
    memory_bandwidth: float
    bandwidth: float
    latency: float
    host_bandwidth: float
    host_latency: float
    devices_per_host: int
    memory: int | None = None
    reduce_scatter: bool = True
    offload_bandwidth: float = 2.5e10

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("name", "memory", "reduce_scatter"):
                continue
            kind = Integral if name == "devices_per_host" else Real
            finite = isinstance(value, kind) and 0 <= float(value) < math.inf
            if not finite or not (value or name.endswith("latency")):
                raise ValueError(f"a profile's {name} is a positive number; got {value!r}.")
        if self.memory is not None:
            object.__setattr__(self, "memory", parse_bytes(self.memory, "a profile's memory"))

    @classmethod
    def named(cls, name: str, **changes: Any) -> DeviceProfile:
        """A built-in profile with any fields changed: `named("h100", host_bandwidth=25e9)`."""
        key = str(name).strip().lower()
        if key not in _PROFILES:
            raise ValueError(
                f"there is no profile {name!r}. Use one of {', '.join(_PROFILES)}, or make a "
                "kd.DeviceProfile."
            )
        fields = [field.name for field in dataclasses.fields(cls)]
        values: dict[str, Any] = dict(zip(fields, (key, *_PROFILES[key]), strict=False))
        if key in _GPUS:
            values["memory"] = round(values["memory"] * pool.fraction() / pool.DEFAULT_FRACTION)
        return cls(**values | changes)


# "cpu" is eight virtual devices on two cores. The others are rough shares of nominal bf16 rates.
_PROFILES: dict[str, tuple[Any, ...]] = {
    "cpu": (1.2e10, 2e9, 8e8, 2e-4, 1e8, 5e-4, 8, None, False, 1e9),
    "a100": (1.8e14, 1.6e12, 2.3e11, 2e-5, 2e10, 5e-5, 8, 72 * 10**9),
    "h100": (5e14, 2.7e12, 3.5e11, 2e-5, 4e10, 5e-5, 8, 72 * 10**9),
    "h200": (5e14, 3.9e12, 3.5e11, 2e-5, 4e10, 5e-5, 8, 127 * 10**9),
    "b200": (1.1e15, 6.4e12, 7e11, 2e-5, 4e10, 5e-5, 8, 162 * 10**9),
    "tpu-v5e": (1.2e14, 6.5e11, 8e10, 1e-5, 8e10, 1e-5, 8, 15 * 10**9),
}
# Their memory is what a step can count on in JAX's pool, at our default size of that.
_GPUS = "a100", "h100", "h200", "b200"
_FOR_KIND = {"cpu": "cpu", "gpu": "h100", "tpu": "tpu-v5e"}


def name_for(kind: str, device_name: str) -> str:
    """The profile that a device's own name has in it, such as "NVIDIA GH200 480GB"."""
    found = (name for name in _PROFILES if re.search(rf"{name}(?!\d)", device_name.lower()))
    return next(found, _FOR_KIND[kind])
