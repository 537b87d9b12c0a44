"""What a plan holds, apart from what can be done with it, so that `files` can make one."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import schedules
from .compiled import CompiledStep
from .decisions import Decision
from .estimate import COMPILER, Estimate
from .layout import Axes, Layout, Shape
from .mesh import Mesh
from .options import Options
from .stages import Pipelined, Stages

# What a mesh axis is for.
ROLES = PIPELINE, DATA, FSDP, EXPERT, CONTEXT, TENSOR = (
    "pipeline",
    "data",
    "fsdp",
    "expert",
    "context",
    "tensor",
)
SPLIT_ROWS = DATA, FSDP, EXPERT
# These split a weight while it is stored, and not while it is used, unless it is of experts.
SPLIT_STATE = FSDP, EXPERT, CONTEXT


@dataclass(frozen=True)
class Placement:
    """One variable's line in a plan.

    `key` is its place in the model's structure, which survives renaming; `role` is "weight",
    "optimizer", "metric" or "seed"; `decision` says what chose the layout. A weight is stored in
    `layout`, and its layer computes with it in `compute`. `gradient` and `slots` are the layouts of
    its gradient and its optimizer state, and a slot `follows` the key of its weight.
    """

    key: str
    path: str
    role: str
    shape: Shape
    dtype: str
    itemsize: int
    layout: Layout
    decision: Decision
    gradient: Layout | None = None
    slots: Layout | None = None
    compute: Layout | None = None
    follows: str | None = None
    variable: weakref.ref[Any] | None = field(default=None, compare=False, repr=False)

    @property
    def source(self) -> str:
        """The text of `decision`, as summaries and files show it."""
        return str(self.decision)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def bytes_per_device(self) -> int:
        return math.prod(self.layout.shard_shape(self.shape)) * self.itemsize


def layer_of(output: str) -> str:
    """The layer's key in a key of `Plan.outputs`."""
    return output.partition("#")[0]


@dataclass(frozen=True, repr=False)
class PlanRecord:
    """The fields of `Plan`, which describes them."""

    mesh: Mesh
    batch_axes: tuple[str, ...]
    placements: tuple[Placement, ...]
    outputs: tuple[tuple[str, Axes], ...]
    engine: str
    replicated: tuple[str, ...] = field(default=(), compare=False)
    remat: tuple[str, ...] = ()
    memory_limit: int | None = None
    estimate: Estimate | None = field(default=None, compare=False)
    layer_paths: Mapping[str, str] = field(default_factory=dict, compare=False)
    roles: tuple[str, ...] = ()
    options: Options = field(default_factory=Options)
    compiled: CompiledStep | None = field(default=None, compare=False)
    stages: Stages = ()

    def __post_init__(self) -> None:
        if not self.roles:
            roles = (DATA if name in self.batch_axes else TENSOR for name in self.mesh.axis_names)
            object.__setattr__(self, "roles", tuple(roles))
        if isinstance(self.options.fits_within, int):
            object.__setattr__(self, "memory_limit", self.options.fits_within)
        if self.estimate is not None:
            notes = dict.fromkeys((*self.estimate.repeated, *self.replicated))
            object.__setattr__(self, "replicated", tuple(notes))

    @property
    def own_estimate(self) -> Estimate | None:
        """The planner's estimate, or None if `estimate` only repeats the compiler's figures."""
        return self.estimate if self.estimate and self.estimate.profile != COMPILER else None

    @property
    def schedule(self) -> schedules.PipelineSchedule:
        """The schedule of its pipeline, which has one stage if there is none."""
        count = self.mesh.sizes[0] if isinstance(self.mesh, Pipelined) else 1
        return schedules.PipelineSchedule(count, self.options.pipeline_pieces)

    def path_of(self, output: str) -> str:
        """The path of the layer behind a key of `outputs`."""
        return self.layer_paths.get(layer_of(output), "")
