"""DTensor's `Layout`, as a plain value that prints and compares as TensorFlow's does."""

from __future__ import annotations

from collections.abc import Sequence

from .. import sharding
from ..sharding import LayoutError
from ..sharding.native import MATCH, UNSHARDED
from .meshes import Mesh, TextValue, described


class Layout(TextValue):
    """For each dimension of a tensor, a dimension of the mesh or `UNSHARDED`.

    Args:
        sharding_specs: For each dimension, the name of one of the mesh's, or `UNSHARDED`.
        mesh: A `dtensor.Mesh`.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x", dtensor.UNSHARDED], mesh)
    ```
    """

    def __init__(self, sharding_specs: list[str], mesh: Mesh) -> None:
        self._mesh, self._specs = described(mesh), list(sharding_specs)
        if not all(isinstance(spec, str) for spec in self._specs):
            raise LayoutError(f"a spec is a mesh dimension or UNSHARDED; got {self._specs}.")
        grid = sharding.Mesh(dict(zip(self._mesh.dim_names, self._mesh.shape(), strict=True)))
        sharding.Layout(
            [None if spec in (UNSHARDED, MATCH) else spec for spec in self._specs], grid
        )

    @classmethod
    def replicated(cls, mesh: Mesh, rank: int) -> Layout:
        return cls([UNSHARDED] * rank, mesh)

    @classmethod
    def batch_sharded(cls, mesh: Mesh, batch_dim: str, rank: int, axis: int = 0) -> Layout:
        if not 0 <= axis < rank:
            raise LayoutError(f"a tensor of rank {rank} has no axis {axis}.")
        return cls([batch_dim if d == axis else UNSHARDED for d in range(rank)], mesh)

    @classmethod
    def inner_sharded(cls, mesh: Mesh, inner_dim: str, rank: int) -> Layout:
        return cls.batch_sharded(mesh, inner_dim, rank, rank - 1)

    @classmethod
    def from_string(cls, layout_str: str) -> Layout:
        specs, found, mesh = layout_str.removeprefix("sharding_specs:").partition(" mesh:")
        if not found:
            raise LayoutError(f"{layout_str!r:.200} is not what Layout.to_string() gives.")
        return cls([spec for spec in specs.split(",") if spec], Mesh.from_string(mesh))

    def to_string(self) -> str:
        specs = "".join(f"{spec}," for spec in self._specs)
        return f"sharding_specs:{specs} mesh:{self._mesh.to_string()}"

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def sharding_specs(self) -> list[str]:
        return list(self._specs)

    @property
    def rank(self) -> int:
        return len(self._specs)

    @property
    def shape(self) -> list[int]:
        return self._mesh.shape()

    def num_shards(self, idx: int) -> int:
        spec = self._specs[idx]
        return -1 if spec == MATCH else 1 if spec == UNSHARDED else self._mesh.dim_size(spec)

    def is_fully_replicated(self) -> bool:
        return all(spec == UNSHARDED for spec in self._specs)

    def is_batch_parallel(self) -> bool:
        return not self.is_fully_replicated() and self.delete([0]).is_fully_replicated()

    def is_single_device(self) -> bool:
        return False

    def delete(self, dims: list[int]) -> Layout:
        dropped = dims if isinstance(dims, list) else [dims]
        return Layout([spec for d, spec in enumerate(self._specs) if d not in dropped], self._mesh)

    def local_shape_from_global_shape(self, global_shape: Sequence[int]) -> list[int]:
        return [size // self.num_shards(d) for d, size in enumerate(global_shape)]

    def global_shape_from_local_shape(self, local_shape: Sequence[int]) -> list[int]:
        return [size * self.num_shards(d) for d, size in enumerate(local_shape)]

    def offset_to_shard(self) -> list[tuple[int, ...]]:
        places = self._mesh.unravel_index().values()
        return [tuple(place.get(spec, 0) for spec in self._specs) for place in places]

    def offset_tuple_to_global_index(self, offset_tuple: Sequence[int]) -> int:
        index = 0
        for dimension, offset in enumerate(offset_tuple):
            index = index * self.num_shards(dimension) + offset
        return index
