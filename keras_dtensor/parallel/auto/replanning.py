"""Keeps one model's automatic plan: made for its first step, and made again when it must be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

from ... import cluster
from ...planner.problem import Problem
from ...sharding import Plan
from ...sharding.estimate import Estimate
from ...variables import annotating
from ...variables.structure import Structure
from ...variables.variable import shape_of
from ..distributions import Distribution, Planned
from . import distribution
from .costing import Costing
from .devices import host_limit
from .distribution import AutoParallel
from .sizes import Contest

# The steps that a plan can be made for. One for a later step replaces one for an earlier.
STEPS = ("predict", "test", "train")
# A batch this many times as large gets a plan of its own.
GROWTH = 1.5


class Replanner:
    def __init__(self, auto: AutoParallel) -> None:
        self.auto, self._settings = auto, auto._settings()
        self._plan: Plan | None = None
        self._policy: Distribution = auto
        self._chooser: Contest | None = None
        self._model: Hashable = None
        self._step, self._size = STEPS[0], 0

    @property
    def estimate(self) -> Estimate | None:
        return self._plan.estimate if self._plan else None

    def serves(self, distribution: Distribution) -> bool:
        """Whether its plans are for `distribution`, with the attributes that it has now."""
        return distribution is self.auto and self._settings == self.auto._settings()

    def policy(self, structure: Structure) -> Distribution:
        """The plan, or the provisional layouts if the model has changed since."""
        return self._policy if identity(structure) == self._model else self.auto

    def is_due(self, structure: Structure, step: str, arrays: Sequence[Any]) -> bool:
        if step not in STEPS:
            return False
        if self.policy(structure) is self.auto or STEPS.index(step) > STEPS.index(self._step):
            return True
        return step == self._step and _size(arrays) > GROWTH * self._size

    def laid_out(self, structure: Structure, engine: str) -> list[str]:
        return [key for key, _ in distribution.own_plans(self.auto, structure, engine)[0].outputs]

    def start(
        self, structure: Structure, step: str, arrays: Sequence[Any], problem: Problem
    ) -> None:
        limit = min(cluster.exchange("the memory limit", self.auto._limit()))
        costing = Costing(problem, self.auto.profile, host_limit())
        chooser = Contest(self.auto, structure, costing, limit)
        self._adopt(chooser.best(checked=problem.engine == "xla"))
        self._chooser, self._model = chooser, identity(structure)
        self._step, self._size = step, _size(arrays)

    def compiled(self, step: str, needed: int, working: int) -> bool:
        """Record the compiled step's memory, and return whether a smaller plan was needed."""
        if step != self._step or self._chooser is None or self._plan is None:
            return False
        if needed > self._chooser.limit:
            try:
                self._adopt(self._chooser.smaller(needed, working))
            except BaseException:
                self._model = None
                raise
            return True
        estimate = self._plan.estimate
        if estimate and needed > (estimate.compiled_memory or 0):
            estimate = dataclasses.replace(estimate, compiled_memory=needed)
            self._keep(dataclasses.replace(self._plan, estimate=estimate))
        return False

    def without_parts(self) -> bool:
        """Returns whether the micro-batches were the planner's idea, and it has another."""
        if plan := self._chooser and self._chooser.without_parts():
            self._adopt(plan)
        return bool(plan)

    def _adopt(self, plan: Plan) -> None:
        if cluster.size() > 1:  # unlike processors may round a tie differently
            from ...sharding import files

            text = cluster.of_process_0("the automatic plan", files.dump_plan(plan))
            theirs = files.load_plan(Plan, text.encode(), "the plan of process 0")
            plan = dataclasses.replace(theirs, estimate=plan.estimate)
        self._keep(plan)

    def _keep(self, plan: Plan) -> None:
        self._plan, self._policy = plan, Planned(plan, self.auto._is_default)


def _size(arrays: Sequence[Any]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def identity(structure: Structure) -> Hashable:
    """What a plan is made for, besides the step."""
    weights = [entry.variable for entry in structure.entries if entry.role == "weight"]
    return (
        tuple((id(weight), shape_of(weight), weight.trainable) for weight in weights),
        tuple(tuple(annotating.layouts_of(layer).items()) for layer in structure.layers.values()),
        tuple(map(id, structure.optimizers.values())),
    )
