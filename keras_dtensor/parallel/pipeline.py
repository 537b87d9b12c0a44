"""Pipeline parallelism: the plan that puts each layer on its stage, and the tags that say so."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from contextlib import AbstractContextManager
from typing import Any

import keras

from .. import context
from ..backends import scopes as backend_scopes
from ..backends.passes import tags
from ..planner.problem import Problem
from ..sharding import Layout, Plan, stages
from ..sharding.stages import Pipelined, Stage, Stages
from ..variables.structure import Structure
from . import planning
from .distributions import Planned


def cut(plan: Plan, problem: Problem, recomputes: bool) -> Stages:
    """The stages for a traced step."""
    from ..planner.stages import Segments, pieces

    count = plan.schedule.stages
    found, shares = pieces(Segments(problem, recomputes), plan.schedule.depth)
    if len(shares) < count:
        warnings.warn(
            f"The model can be cut into {len(shares)} parts only, so {count - len(shares)} of the "
            f"{count} stages are idle. A cut falls between two layers' calls. Use a smaller "
            "pipeline.",
            stacklevel=2,
        )
    return stages.compact({key: piece % count for key, piece in found.items()}) or (("", 0),)


def staged(plan: Plan, structure: Structure, found: Stages) -> Plan:
    """`plan`, with each weight on its stage."""
    options = dataclasses.replace(plan.options, finds_stages=False)
    draft = dataclasses.replace(plan, stages=found, options=options)
    return planning.make_plan(structure, Planned(draft), plan.engine)


def as_one_stage(plan: Plan) -> Plan:
    """The plan that a step is traced by: the first stage's, if that had the whole model."""
    if not isinstance(plan.mesh, Pipelined):
        return plan
    first = plan.mesh.stages[0]

    def moved(layout: Layout | None) -> Any:
        return layout and stages.on_mesh(layout, first)

    names = "layout", "gradient", "slots", "compute"
    placements = tuple(
        dataclasses.replace(p, **{name: moved(getattr(p, name)) for name in names})
        for p in plan.placements
    )
    return dataclasses.replace(plan, mesh=first, placements=placements)


class Tags(context.Interceptor):
    """Gives the ops of each layer's call their stage. Other ops follow their inputs."""

    def __init__(self, plan: Plan) -> None:
        assert isinstance(plan.mesh, Pipelined)
        self._meshes, self._stages = plan.mesh.stages, dict(plan.stages)
        self.last: Stage | None = None

    def layer_scope(self, layer: keras.Layer, name: str) -> str | None:
        if (number := stages.find(self._stages, name)) is None:
            return None
        self.last = self._meshes[number]
        return tags.name(self.last.devices)


def with_the_head() -> AbstractContextManager[Any]:
    """The ops traced inside are on the stage of the last layer that was called."""
    found = context.find(Tags)
    if found is None or found.last is None:
        return contextlib.nullcontext()
    return backend_scopes.current().named(tags.name(found.last.devices))
