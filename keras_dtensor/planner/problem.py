"""What the planner is asked, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.passes.graph import Graph
from ..sharding import Axes, Mesh


class Storage(NamedTuple):
    """The axes of a weight, of its optimizer's state and of its gradient."""

    layout: Axes
    slots: Axes
    gradient: Axes


class Weight(NamedTuple):
    """A weight as the planner sees it.

    `slot_bytes` is the optimizer's state for it. A `vocabulary` dimension may be padded.
    """

    key: str
    path: str
    tensor: int
    gradients: tuple[int, ...]
    slot_bytes: int
    vocabulary: int | None
    fixed: Storage | None = None
    # Whether its first dimension numbers experts.
    is_stack: bool = False


@dataclass(frozen=True)
class Problem:
    """A traced step and its weights, with the layouts that are already fixed.

    `layers` has the path for each mark's name, and `outputs` the axes that are fixed for it. With
    `whole`, the optimizer's state and the gradients are fixed along with their weights.
    `constrains` says whether the outputs that are not fixed will be laid out as the solution says.
    """

    graph: Graph
    rows: int | None
    weights: Sequence[Weight]
    layers: Mapping[str, str]
    other_bytes: int
    engine: str
    outputs: Mapping[str, Axes]
    whole: bool = False
    constrains: bool = True
    # How many micro-batches hold their activations in turn.
    parts: int = 1
    # For a device's share of the tokens, by how much the fused loss's chunk of them is larger.
    chunk_growth: Callable[[float], float] | None = None
    # Whether the update waits for all the gradients, as to clip them by their global norm.
    updates_last: bool = False
    # The number of repeated blocks by which the step can be cut, or 1.
    blocks: int = 1

    def row_parts(self, devices: int) -> float:
        """All rows over one device's. XLA pads an uneven batch, and DTensor replicates it."""
        rows = self.rows or 1
        return 1 if rows % devices and self.engine != "xla" else rows / -(-rows // devices)


@dataclass(frozen=True)
class Grid:
    """A mesh as the planner sees it: axes that split the batch, and the others as one.

    Those that are `idle` split stored weights, and no work.
    """

    mesh: Mesh
    batch_axes: tuple[str, ...]
    idle: tuple[str, ...] = ()

    @property
    def batch(self) -> tuple[str, ...]:
        return tuple(name for name in self.batch_axes if self.mesh.shape[name] > 1)

    @property
    def storing(self) -> tuple[str, ...]:
        """The axes over which a weight is gathered before it is used."""
        return *self.batch, *self.idle

    @property
    def model(self) -> tuple[str, ...]:
        return tuple(n for n, size in self.mesh.shape.items() if size > 1 and n not in self.storing)

    def parts(self, names: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)
