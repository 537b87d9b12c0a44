"""What an engine is told of a step that it is to pipeline."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence

from ..sharding import Mesh, sites
from ..sharding.schedules import Shape
from ..sharding.sites import Devices, Site
from ..sharding.stages import Pipelined
from .storage.cell import Cell


class Staging:
    """`anchored` are the weights and slots, which stay on their meshes. `home` has other state."""

    def __init__(
        self, home: Mesh, batch_axes: Sequence[str], anchored: Sequence[Cell], pieces: int
    ) -> None:
        self.home, self.anchored, self._batch_axes = home, frozenset(anchored), batch_axes
        self._meshes: list[Mesh] = list(dict.fromkeys(cell.layout.mesh for cell in anchored))
        if isinstance(home, Pipelined):
            self._meshes = list(home.stages)
        # Where an op runs that nothing draws elsewhere.
        self.first = next(iter(self._meshes), home)
        self.shape = Shape(max(len(self._meshes), 1), pieces)
        self.mesh_of = functools.cache(self._mesh_of)

    def _mesh_of(self, devices: Devices) -> Mesh:
        if devices:
            return sites.site(devices, self.home, self._batch_axes)
        return self.home if self.computes_on(self.home) else self.first

    def computes_on(self, mesh: Mesh) -> bool:
        return not isinstance(mesh, Pipelined)

    def number_of(self, mesh: Mesh) -> int:
        if mesh not in self._meshes:
            self._meshes.append(mesh)
        return self._meshes.index(mesh)

    def devices_of(self, mesh: Mesh) -> Collection[Hashable]:
        """Enough of them to tell which meshes must take turns."""
        if isinstance(mesh, Site):
            return mesh.devices[:1] if isinstance(self.home, Pipelined) else mesh.devices
        own = (other for other in self._meshes if isinstance(other, Site))
        return [mesh, *(device for other in own for device in self.devices_of(other))]
