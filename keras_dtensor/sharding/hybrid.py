"""The arguments of a `HybridParallel`, as the planner weighs and prints them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .schedules import PipelineSchedule

# Each role's mesh axis, outermost first.
AXES = {
    "pipeline": "pipeline",
    "data": "batch",
    "fsdp": "fsdp",
    "expert": "expert",
    "context": "context",
    "tensor": "model",
}


class Sizes(NamedTuple):
    pipeline: int = 1
    data: int = 1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1
    pipeline_pieces: int = 1
    micro_batches: int = 1
    remat: bool | str = False
    sequence_parallel: bool = False
    tile_tokens: int | None = None
    offload: tuple[str, ...] = ()

    @property
    def mesh(self) -> dict[str, int]:
        return {axis: getattr(self, role) for role, axis in AXES.items()}

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def rows(self) -> int:
        """The number of shards into which the batch's rows are split."""
        return self.data * self.fsdp * self.expert

    @property
    def state(self) -> int:
        """The number of shards in which a weight is stored, and which are gathered for its use."""
        return self.fsdp * self.expert * self.context

    @property
    def schedule(self) -> PipelineSchedule:
        return PipelineSchedule(self.pipeline, self.pipeline_pieces)

    def arguments(self) -> dict[str, Any]:
        """Return the keywords that are not at their defaults, and `data`."""
        pairs = self._asdict().items()
        return {k: v for k, v in pairs if v != self._field_defaults[k] or k == "data"}

    def __str__(self) -> str:
        return f"HybridParallel({', '.join(f'{k}={v!r}' for k, v in self.arguments().items())})"


class Candidate(NamedTuple):
    """Sizes with their estimated time and memory."""

    sizes: Sizes
    step_seconds: float
    memory_bytes: int
