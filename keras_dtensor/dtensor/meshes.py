"""DTensor's `Mesh`, and making one from devices or from any other kind of mesh."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import backends, cluster, sharding
from ..backends import system
from ..backends.aliases import DeviceLike, MeshLike
from ..sharding import LayoutError, native
from . import clients
from .system import start

Dimensions = Sequence[tuple[str, int]] | Mapping[str, int]


class MeshDimension(NamedTuple):
    name: str
    size: int


class TextValue:
    """A value that is equal to any other with the same text, TensorFlow's included."""

    def to_string(self) -> str:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return hasattr(other, "to_string") and self.to_string() == other.to_string()

    def __hash__(self) -> int:
        return hash(self.to_string())

    def __repr__(self) -> str:
        return f"{type(self).__name__}.from_string({self.to_string()})"


class Mesh(TextValue):
    """A named grid of devices, as one client sees it. `create_mesh` is the easy way to one.

    Args:
        dim_names: A name for each dimension.
        global_device_ids: The numbers from 0 up, in the mesh's shape.
        local_device_ids: Those of this client's devices.
        local_devices: The names of those devices.
        mesh_name: A name.
        global_devices: The names of all the devices.
        use_xla_spmd: Kept in the mesh's description.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.Mesh(["x"], np.arange(4), [0, 1, 2, 3], dtensor.local_devices("CPU"))
    ```
    """

    # Where the mesh stands for a `kd.Mesh` whose devices the library has ordered.
    origin: sharding.Mesh | None = None

    def __init__(
        self,
        dim_names: list[str],
        global_device_ids: np.ndarray,
        local_device_ids: list[int],
        local_devices: list[DeviceLike],
        mesh_name: str = "",
        global_devices: list[DeviceLike] | None = None,
        use_xla_spmd: bool = False,
    ) -> None:
        ids = np.asarray(global_device_ids)
        if ids.ndim != len(dim_names) or len(set(dim_names)) != len(dim_names):
            raise LayoutError(
                f"a mesh of shape {ids.shape} needs {ids.ndim} different names; got {dim_names}."
            )
        self._sizes = dict(sharding.Mesh(dict(zip(dim_names, ids.shape, strict=True))).shape)
        if ids.ravel().tolist() != list(range(ids.size)):
            raise LayoutError(f"global_device_ids must count up from 0; got {ids.tolist()}.")
        self._local_ids, self._local = list(map(int, local_device_ids)), _names(local_devices)
        valid_ids = {*self._local_ids} & {*ids.flat}
        if not 0 < len(self._local) == len(self._local_ids) == len(valid_ids):
            raise LayoutError(
                f"each of the local devices {self._local} needs its own id below {ids.size}; got "
                f"{self._local_ids}."
            )
        kinds = {d.kind for d in sharding.Mesh({"local": -1}, self._local).devices or ()}
        if len(kinds) > 1:
            raise LayoutError(f"a mesh has one kind of device; got {self._local}.")
        self._kind = str(kinds.pop()).upper()
        if use_xla_spmd and self._kind != "TPU":
            raise LayoutError("use_xla_spmd is for TPUs. Choose with kd.initialize(engine=...).")
        self._name, self._global = mesh_name, _names(global_devices or ())
        self._uses_xla = bool(use_xla_spmd)

    @classmethod
    def from_string(cls, mesh_str: str) -> Mesh:
        try:
            name, *fields = mesh_str.split("|")
            sizes, _, ids, local, *rest = (field.split(",") for field in fields)
            names, shape = zip(*(size.split("=") for size in sizes), strict=True)
            grid = np.arange(sharding.Mesh(dict(zip(names, map(int, shape), strict=True))).size)
            grid, local_ids = grid.reshape(list(map(int, shape))), list(map(int, ids))
        except ValueError:
            raise LayoutError(f"{mesh_str!r:.200} is not what Mesh.to_string() gives.") from None
        others = next((field for field in rest if field != ["use_xla_spmd"]), None)
        return cls(list(names), grid, local_ids, local, name, others, ["use_xla_spmd"] in rest)

    def to_string(self) -> str:
        sizes = [f"{name}={size}" for name, size in self._sizes.items()]
        fields: list[Any] = [[self._name], sizes, range(self.size), self._local_ids, self._local]
        fields += filter(None, [self._global, ["use_xla_spmd"] * self._uses_xla])
        return "|".join(",".join(map(str, field)) for field in fields)

    @property
    def name(self) -> str:
        return self._name

    @property
    def dim_names(self) -> list[str]:
        return list(self._sizes)

    @property
    def size(self) -> int:
        return math.prod(self.shape())

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape()[after + 1 :]) for after in range(len(self._sizes))]

    def shape(self) -> list[int]:
        return list(self._sizes.values())

    def contains_dim(self, dim_name: str) -> bool:
        return dim_name in self._sizes

    __contains__ = contains_dim

    def dim_size(self, dim_name: str) -> int:
        if dim_name not in self:
            raise LayoutError(f"the mesh has no dimension {dim_name!r}, only {self.dim_names}.")
        return self._sizes[dim_name]

    def __getitem__(self, dim_name: str) -> MeshDimension:
        return MeshDimension(dim_name, self.dim_size(dim_name))

    def device_type(self) -> str:
        return self._kind

    def local_devices(self) -> list[str]:
        return list(self._local)

    def local_device_ids(self) -> list[int]:
        return list(self._local_ids)

    def num_local_devices(self) -> int:
        return len(self._local)

    def global_devices(self) -> list[str]:
        return list(self._global)

    def global_device_ids(self) -> np.ndarray:
        return np.arange(self.size).reshape(self.shape())

    def min_global_device_id(self) -> int:
        return 0

    def is_remote(self) -> bool:
        return False

    def is_single_device(self) -> bool:
        return False

    def use_xla_spmd(self) -> bool:
        return self._uses_xla

    def device_location(self, device_id: int) -> list[int]:
        return [int(n) for n in np.unravel_index(device_id, self.shape())]

    def coords(self, device_idx: int) -> np.ndarray:
        return np.array(self.device_location(device_idx))

    def unravel_index(self) -> dict[int, dict[str, int]]:
        places = enumerate(np.ndindex(*self.shape()))
        return {number: dict(zip(self._sizes, place, strict=True)) for number, place in places}

    def local_device_locations(self) -> list[dict[str, int]]:
        return list(map(self.unravel_index().__getitem__, self._local_ids))

    def host_mesh(self) -> Mesh:
        cpus = [name.replace(f"{self._kind}:", "CPU:") for name in self._local]
        return Mesh(self.dim_names, self.global_device_ids(), self._local_ids, cpus)


def create_mesh(
    mesh_dims: Dimensions | None = None,
    mesh_name: str = "",
    devices: list[DeviceLike] | None = None,
    device_type: str | None = None,
    use_xla_spmd: bool = False,
) -> Mesh:
    """A mesh of this client's `devices`; by default all of the kind in use, along "x".

    Args:
        mesh_dims: Pairs of a name and a size, or a mapping.
        mesh_name: A name.
        devices: Their names, in the mesh's order.
        device_type: By default the kind in use.
        use_xla_spmd: Kept in the mesh's description.

    Returns:
        A `dtensor.Mesh`.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 2), ("y", 2)])
    ```
    """
    start()
    if cluster.size() > 1:
        raise LayoutError("create_mesh is for one client. In a job, use create_distributed_mesh.")
    dimensions = {"x": -1} if mesh_dims is None else mesh_dims
    return create_distributed_mesh(dimensions, mesh_name, devices, device_type, use_xla_spmd)


def create_distributed_mesh(
    mesh_dims: Dimensions,
    mesh_name: str = "",
    local_devices: list[DeviceLike] | None = None,
    device_type: str | None = None,
    use_xla_spmd: bool = False,
) -> Mesh:
    """A mesh of the same `local_devices` of every client, in the clients' order.

    Args:
        mesh_dims: Pairs of a name and a size, or a mapping.
        mesh_name: A name.
        local_devices: Each client's devices. By default all.
        device_type: By default the kind in use.
        use_xla_spmd: Kept in the mesh's description.

    Returns:
        A `dtensor.Mesh`.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_distributed_mesh([("x", dtensor.num_global_devices("CPU"))])
    ```
    """
    start()
    kind = clients.kind_of(device_type) if device_type else clients.preferred_device_type()
    if len(sizes := dict(mesh_dims)) != len(mesh_dims):
        raise LayoutError(f"the mesh dimensions {mesh_dims} repeat a name. Give each its own.")
    if kind == "TPU" and local_devices is None:
        return create_tpu_mesh(
            list(sizes), list(sizes.values()), mesh_name, use_xla_spmd=use_xla_spmd
        )
    if local_devices is None:
        local_devices = clients.local_devices(kind)
    if not len(local_devices):
        raise LayoutError(f"there are no {kind}s to make a mesh of.")
    local = sharding.Mesh({"local": -1}, local_devices).devices or ()
    if device_type and any(device.kind not in (None, kind.lower()) for device in local):
        raise LayoutError(f"the devices {list(local)} are not {kind}s. Leave device_type out.")
    shape = sharding.Mesh(sizes, range(len(local) * cluster.size())).sizes
    first = len(local) * cluster.rank()
    mesh = Mesh(
        list(sizes),
        np.arange(math.prod(shape)).reshape(shape),
        list(range(first, first + len(local))),
        [clients.full_name(device.kind or kind, device.number) for device in local],
        mesh_name,
        use_xla_spmd=use_xla_spmd,
    )
    backends.current().owners(native.as_mesh(mesh))
    return mesh


def create_tpu_mesh(
    mesh_dim_names: list[str],
    mesh_shape: list[int],
    mesh_name: str,
    ring_dims: int | None = None,
    ring_axes: list[str] | None = None,
    ring_bounds: list[int] | None = None,
    can_split_host_across_rings: bool = True,
    build_ring_across_rings: bool = False,
    rotate_ring_across_rings: bool = False,
    use_xla_spmd: bool = False,
) -> Mesh:
    """A mesh of all the TPUs, which the backend orders by their topology.

    Args:
        mesh_dim_names: A name for each dimension.
        mesh_shape: A size for each.
        mesh_name: A name.
        ring_dims: Ignored, with a warning.
        ring_axes: Ignored, with a warning.
        ring_bounds: Ignored, with a warning.
        can_split_host_across_rings: Ignored.
        build_ring_across_rings: Ignored.
        rotate_ring_across_rings: Ignored.
        use_xla_spmd: Kept in the mesh's description.

    Returns:
        A `dtensor.Mesh`.

    Example:

    ```python
    from keras_dtensor import dtensor

    if dtensor.preferred_device_type() == "TPU":
        mesh = dtensor.create_tpu_mesh(["x"], [dtensor.num_global_devices("TPU")], "all")
    ```
    """
    start()
    if (kind := clients.preferred_device_type()) != "TPU":
        raise RuntimeError(f"there are no TPUs: the devices in use are {kind}s. Use create_mesh.")
    sizes = dict(zip(mesh_dim_names, mesh_shape, strict=True))
    shape = sharding.Mesh(sizes, range(backends.current().device_count())).shape
    tuned = ring_dims, ring_axes, ring_bounds, build_ring_across_rings, rotate_ring_across_rings
    if any(tuned) or not can_split_host_across_rings:
        warnings.warn("The ring options are ignored; they change no number.", stacklevel=2)
    return _standing_for(sharding.Mesh(shape), mesh_name, use_xla_spmd)


def described(mesh: MeshLike) -> Mesh:
    """Any kind of mesh as DTensor's."""
    if isinstance(mesh, Mesh):
        return mesh
    if hasattr(mesh, "dim_names"):
        return Mesh.from_string(mesh.to_string())
    if not isinstance(ours := native.as_mesh(mesh), sharding.Mesh):
        raise LayoutError(f"expected a mesh, such as create_mesh gives; got {mesh!r}.")
    start()
    return _standing_for(ours)


def _standing_for(ours: sharding.Mesh, name: str = "", use_xla_spmd: bool = False) -> Mesh:
    owners, kind = backends.current().owners(ours), clients.preferred_device_type()
    mesh = Mesh(
        list(ours.axis_names),
        np.arange(ours.size).reshape(ours.sizes),
        [position for position, owner in enumerate(owners) if owner == cluster.rank()],
        [clients.full_name(kind, number) for number in system.current().local_numbers(ours)],
        name,
        use_xla_spmd=use_xla_spmd,
    )
    mesh.origin = ours
    return mesh


def _names(devices: Sequence[DeviceLike]) -> list[str]:
    return [device if type(device) is str else device.to_string() for device in devices]
