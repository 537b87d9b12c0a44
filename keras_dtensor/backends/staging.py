"""Describes the stages of a step that runs on several meshes: a pipeline's, or placements'."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence

from ..sharding import EngineError, LayoutError, Mesh, sites
from ..sharding.schedules import PipelineSchedule
from ..sharding.sites import Devices, Site
from ..sharding.stages import Pipelined
from .storage.cell import Cell


class Staging:
    """Maps the tags on a step's ops to meshes, and numbers those meshes as stages, for XLA.

    `anchored` are the weights and optimizer slots, which stay on their own meshes. `home` is the
    distribution's mesh, which holds the other state. `is_pipelined` is False for placements
    without micro-batches, whose stages run one after another on the whole batch. Without
    `has_tags`, the step has only the one mesh, and is cut by blocks alone.
    """

    def __init__(
        self,
        home: Mesh,
        batch_axes: Sequence[str],
        anchored: Sequence[Cell],
        virtual_stages: int,
        is_pipelined: bool,
        has_tags: bool = True,
    ) -> None:
        self.home, self.anchored, self._batch_axes = home, frozenset(anchored), batch_axes
        self.is_pipelined, self.has_tags = is_pipelined, has_tags
        self._meshes: list[Mesh] = list(dict.fromkeys(cell.layout.mesh for cell in anchored))
        if isinstance(home, Pipelined):
            self._meshes = list(home.stages)
        # The mesh of an op that has no tag and no input on any mesh.
        self.first = next(iter(self._meshes), home)
        self.schedule = PipelineSchedule(max(len(self._meshes), 1), virtual_stages)
        self.mesh_of = functools.cache(self._mesh_of)

    def _mesh_of(self, devices: Devices) -> Mesh:
        if devices:
            return sites.site(devices, self.home, self._batch_axes)
        return self.home if self.computes_on(self.home) else self.first

    def computes_on(self, mesh: Mesh) -> bool:
        """Whether programs run on `mesh`. They run on a pipeline's stages, never on all of it."""
        return not isinstance(mesh, Pipelined)

    def number_of(self, mesh: Mesh) -> int:
        """Return a mesh's stage number. A mesh without weights gets the next free one."""
        if mesh not in self._meshes:
            self._meshes.append(mesh)
        return self._meshes.index(mesh)

    def devices_of(self, mesh: Mesh) -> Collection[Hashable]:
        """Return enough of a mesh's devices to tell whether it overlaps another stage's mesh."""
        if isinstance(mesh, Site):
            return mesh.devices[:1] if isinstance(self.home, Pipelined) else mesh.devices
        own = (other for other in self._meshes if isinstance(other, Site))
        return [mesh, *(device for other in own for device in self.devices_of(other))]


def require_no_tables(patched: Sequence[Cell]) -> None:
    """Refuse a step with placed layers that updates the rows of a `ShardedEmbedding`."""
    if patched:
        raise LayoutError(
            "a model with a ShardedEmbedding can't have placed layers. Use keras.layers.Embedding "
            "in a placement, or give the whole model one distribution."
        )


def spanning_loop() -> EngineError:
    """Return the error for a compiled loop over several placements that are not pipelined."""
    return EngineError(
        "one compiled loop calls layers that are placed on different devices, and a loop can't be "
        "cut into stages. Put those layers in one placement, or write the loop in Python."
    )


def copied_weight(cell: Cell) -> str:
    """Return the line of `plan.replicated` for a weight that each step copies to another mesh."""
    return f"a weight of shape {cell.shape}, used on two meshes"
