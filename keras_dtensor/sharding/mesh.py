"""A named grid of devices."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .errors import LayoutError, brief

MAX_DEVICES, MAX_AXES = 2**20, 64
# DTensor gives these words a meaning of its own inside a layout.
_RESERVED = ("unsharded", "match", "any", "scalar")
_DEVICE = re.compile(r"(?:.*[/:])?(cpu|gpu|cuda|tpu)\s*:\s*(\d{1,9})")

# Set while the runtime is up; gives -1 its value.
count_devices: Callable[[], int] | None = None


class Device(NamedTuple):
    """A device by kind ("cpu", "gpu", "tpu", or None for the default kind) and number."""

    kind: str | None
    number: int

    def __repr__(self) -> str:
        return f"'{self.kind}:{self.number}'" if self.kind else str(self.number)


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """A grid of devices with named axes.

    Args:
        axes: A mapping of names to sizes. One size may be -1, for all the remaining devices.
        devices: Fixes the order: numbers, names like "gpu:0" or the framework's device objects,
            nested or flat. By default the first devices of each process, once something is put on
            the mesh.

    Example:

    ```python
    mesh = kd.Mesh({"batch": -1, "model": 2})
    print(mesh.shape, mesh.size)
    ```
    """

    axis_names: tuple[str, ...]
    sizes: tuple[int, ...]
    devices: tuple[Device, ...] | None

    def __init__(self, axes: Mapping[str, int], devices: Any = None) -> None:
        _check_axes(axes)
        chosen = None if devices is None else _parse_devices(devices)
        sizes = _resolve_sizes(axes, chosen)
        object.__setattr__(self, "axis_names", tuple(axes))
        object.__setattr__(self, "sizes", sizes)
        object.__setattr__(self, "devices", chosen)

    @property
    def shape(self) -> Mapping[str, int]:
        """Axis name to size, read-only."""
        return MappingProxyType(dict(zip(self.axis_names, self.sizes, strict=True)))

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.sizes)

    def pick(self, kind: str, owners: Sequence[int]) -> list[int]:
        """The mesh's device numbers in row-major order, given the process of each device."""
        available, processes = len(owners), len(set(owners))
        remedy = "or, to try it on this machine, call kd.initialize(virtual_cpus={})"
        if self.devices is None:
            if self.size > available:
                raise LayoutError(
                    f"{self} needs {self.size} devices, but there are {available} ({kind}). "
                    f"Use a smaller mesh {remedy.format(self.size)}."
                )
            return self._spread(owners, processes)
        for device in self.devices:
            if device.number >= available or device.kind not in (None, kind):
                raise LayoutError(
                    f"{self} names device {device}, but the devices in use are {kind}:0 to "
                    f"{kind}:{available - 1}. Choose among those "
                    f"{remedy.format(device.number + 1)}."
                )
        counts = collections.Counter(owners[device.number] for device in self.devices)
        if len(counts) != processes or len(set(counts.values())) > 1:
            raise LayoutError(
                f"{self} does not take equally many devices from each of the {processes} "
                f"processes. Each has {available // processes}, numbered in turn."
            )
        return [device.number for device in self.devices]

    def _spread(self, owners: Sequence[int], processes: int) -> list[int]:
        """The first devices of each process. The batch axis is the first to cross processes."""
        if self.size % processes:
            raise LayoutError(
                f"{self} has {self.size} devices, which {processes} processes can't share evenly. "
                "Give the batch axis the size -1, or start another number of processes."
            )
        by_process = np.argsort(owners, kind="stable").reshape(processes, -1)
        batch = self.axis_names.index(usual_batch_axis(self))
        sizes = [self.sizes[batch], *self.sizes[:batch], *self.sizes[batch + 1 :]]
        grid = by_process[:, : self.size // processes].reshape(sizes)
        return np.moveaxis(grid, 0, batch).ravel().tolist()

    def __repr__(self) -> str:
        devices = "" if self.devices is None else f", devices={list(self.devices)}"
        return f"Mesh({dict(self.shape)}{devices})"


def usual_batch_axis(mesh: Mesh) -> str:
    return next((name for name in ("batch", "data") if name in mesh.axis_names), mesh.axis_names[0])


def _check_axes(axes: Mapping[str, int]) -> None:
    if not isinstance(axes, Mapping) or not axes:
        raise LayoutError(
            f'a mesh needs a mapping of axis names to sizes, such as {{"batch": 2, "model": 4}}; '
            f"got {brief(axes)}."
        )
    if len(axes) > MAX_AXES:
        raise LayoutError(f"a mesh has at most {MAX_AXES} axes; got {len(axes)}.")
    for name, size in axes.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise LayoutError(
                f"can't name a mesh axis {name!r}. Use letters, digits and underscores."
            )
        if name in _RESERVED:
            raise LayoutError(f"the axis name {name!r} is reserved by DTensor. Choose another.")
        if isinstance(size, bool) or not isinstance(size, Integral) or (size < 1 and size != -1):
            raise LayoutError(
                f'mesh axis "{name}" has size {brief(size)}. Give a positive integer, or -1 for '
                "all remaining devices."
            )
    if list(axes.values()).count(-1) > 1:
        raise LayoutError(f"only one mesh axis may have size -1; got {dict(axes)}.")


def _resolve_sizes(axes: Mapping[str, int], devices: tuple[Device, ...] | None) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in axes.values())
    known = abs(math.prod(sizes))
    if known > MAX_DEVICES:
        raise LayoutError(f"mesh {dict(axes)} has {known} devices; the limit is {MAX_DEVICES}.")
    if -1 not in sizes:
        if devices is not None and len(devices) != known:
            raise LayoutError(
                f"mesh {dict(axes)} needs {known} devices, but {len(devices)} were given. "
                "Change the sizes or the list."
            )
        return sizes
    if devices is not None:
        total = len(devices)
    elif count_devices is not None:
        total = count_devices()
    else:
        raise RuntimeError("a mesh size of -1 needs the device count. Call kd.initialize() first.")
    if total % known or not total:
        raise LayoutError(
            f"can't resolve -1 in mesh {dict(axes)}: {total} devices is not a multiple of "
            f"{known}. Change the other sizes so that they divide {total}."
        )
    return tuple(total // known if size == -1 else size for size in sizes)


def _parse_devices(devices: Any) -> tuple[Device, ...]:
    parsed = tuple(itertools.islice(_flatten(devices), MAX_DEVICES + 1))
    if len(parsed) > MAX_DEVICES:
        raise LayoutError(f"a mesh has at most {MAX_DEVICES} devices, and more were given.")
    if len({device.number for device in parsed}) != len(parsed):
        raise LayoutError(f"the devices {brief(list(parsed))} repeat one. List each device once.")
    return parsed


def _flatten(item: Any, depth: int = 0) -> Iterator[Device]:
    # TensorFlow's LogicalDevice is a tuple too.
    is_one = isinstance(item, Device) or hasattr(item, "device_type")
    if is_one or not isinstance(item, list | tuple | range | np.ndarray):
        yield _device(item)
    elif depth > MAX_AXES:
        raise LayoutError(f"the devices are nested over {MAX_AXES} deep. Give a flat list.")
    else:
        for part in item:
            yield from _flatten(part, depth + 1)


def _device(item: Any) -> Device:
    if isinstance(item, Device):
        return item
    if hasattr(item, "to_string"):  # TensorFlow's DeviceSpec
        item = item.to_string()
    if hasattr(item, "device_type"):  # TensorFlow's LogicalDevice
        item = item.name
    if isinstance(item, Integral) and int(item) >= 0:
        return Device(None, int(item))
    if hasattr(item, "platform"):  # jax.Device
        item = f"{item.platform}:{item.id}"
    found = _DEVICE.fullmatch(str(item).strip().lower())
    if not found:
        raise LayoutError(
            f'can\'t read the device {brief(item)}. Give a number or a name like "gpu:0".'
        )
    return Device(found[1].replace("cuda", "gpu"), int(found[2]))
