"""Keeps the options that meet one model's `memory_limit`, from step to step."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ... import cluster
from ...planner.problem import Problem
from ...sharding import Plan
from ...sharding.hybrid import Sizes
from ...variables.structure import Structure
from ..distributions import Distribution
from .costing import Costing
from .devices import host_limit, limit_of, profile_for
from .fitting import Fitter
from .replanning import identity


class Saver:
    """Its options hold for as long as the model's weights and the distribution stay as they are."""

    def __init__(self) -> None:
        self._fitter: Fitter | None = None
        self._purpose: Hashable = None

    def fitter(self, structure: Structure, distribution: Distribution) -> Fitter | None:
        is_valid = self._fitter and self._purpose == _purpose(structure, distribution)
        return self._fitter if is_valid else None

    def compiled(
        self,
        structure: Structure,
        distribution: Distribution,
        memory: tuple[int, int],
        asked: Callable[[], tuple[Plan, Problem]],
        is_first: bool,
    ) -> bool:
        """Record a compiled step's whole and working memory. Returns whether it must be leaner.

        `asked` gives the plan without any savings, and the step's trace. A step `is_first` unless
        the last call has led to it. If nothing fits, this raises and the savings are dropped.
        """
        profile = profile_for(None)
        own = limit_of(distribution._options().fits_within, profile, False, True), memory[0]
        limits, sizes = zip(*cluster.exchange("a step's memory", list(own)), strict=True)
        if max(sizes) <= min(limits):
            return False
        fitter, self._fitter = self.fitter(structure, distribution), None
        if is_first or fitter is None:
            plan, problem = asked()
            fitter = Fitter(plan, Costing(problem, profile, host_limit()), min(limits), fitter)
        fitter.smaller(max(sizes), memory[1])
        # Unlike processors may round a tie differently.
        *others, offload = cluster.of_process_0("the options that save memory", list(fitter.sizes))
        fitter.sizes = Sizes._make([*others, tuple(offload)])
        self._fitter, self._purpose = fitter, _purpose(structure, distribution)
        return True


def _purpose(structure: Structure, distribution: Distribution) -> Hashable:
    return distribution, distribution._options(), identity(structure)
