"""Searches the mesh shapes, and how much to recompute, for the best plan."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Sequence

from . import dataflow, recomputing
from .costs import Costs
from .folding import Folded, fold
from .options import Options
from .problem import Grid, Problem, Solution
from .profiles import DeviceProfile
from .solving import Program

# A later candidate must win by this much, so that simpler plans win ties.
MARGIN = 1e-4

# For a grid and the marks to recompute between.
Limits = dict[tuple[Grid, tuple[str, ...]], float]


class Search:
    """Finds plans for one step. It keeps its analysis, for attempts with different limits."""

    def __init__(self, problem: Problem, grids: Sequence[Grid], profile: DeviceProfile) -> None:
        self._problem, self._grids, self._profile = problem, grids, profile
        self._ops = dataflow.live_ops(problem)
        self._steps: dict[tuple[str, ...], Folded] = {}

    def best(self, objective: str, limit: float, limits: Limits | None = None) -> Solution | None:
        """The cheapest solution within the memory `limit`, or None if nothing fits.

        Candidates are solved in the order of their lower bounds, until none can win. `limits` has
        lower ones for single candidates.
        """
        order = itertools.count()
        waiting: list[tuple[float, int, Grid, tuple[str, ...], Program | None]]
        waiting = [(0.0, next(order), grid, (), None) for grid in self._grids]
        best = None
        while waiting and (best is None or waiting[0][0] < best.cost * (1 - MARGIN)):
            _, number, grid, remat, program = heapq.heappop(waiting)
            if program is None:
                own = min(limit, (limits or {}).get((grid, remat), limit))
                program = self._program(grid, objective, own, remat)
                if (bound := program.bound()) < math.inf:
                    heapq.heappush(waiting, (bound, number, grid, remat, program))
                for choice in self._recomputations if program.is_tight and not remat else ():
                    heapq.heappush(waiting, (program.floor, next(order), grid, choice, None))
            elif (found := program.solve()) and (not best or found.cost < best.cost * (1 - MARGIN)):
                best = found
        return best

    def smallest(self) -> Solution:
        """The plan that needs the least memory."""
        tensors = self._problem.graph.tensors
        state = sum(tensors[w.tensor].bytes + w.slot_bytes for w in self._problem.weights)
        found = self.best("memory", max(state / self._grids[0].mesh.size, 1))
        assert found is not None
        return found

    def estimate(self, remat: tuple[str, ...]) -> Solution:
        """Estimate a step whose weights are all fixed, split as the compiler probably will."""
        found = (self._program(grid, "time", math.inf, remat).solve() for grid in self._grids)
        return min(filter(None, found), key=lambda solution: solution.cost)

    @functools.cached_property
    def _nodes(self) -> list[dataflow.Node]:
        return self._follow(())

    @functools.cached_property
    def _recomputations(self) -> list[tuple[str, ...]]:
        return recomputing.choices(self._nodes)

    def _follow(self, remat: tuple[str, ...]) -> list[dataflow.Node]:
        return dataflow.follow(self._problem, self._ops, remat, not self._profile.reduce_scatter)

    def _program(self, grid: Grid, objective: str, limit: float, remat: tuple[str, ...]) -> Program:
        if remat not in self._steps:
            self._steps[remat] = fold(self._problem, self._follow(remat) if remat else self._nodes)
        options = Options(self._problem, self._steps[remat], grid, self._profile.reduce_scatter)
        return Program(Costs(options, self._profile), objective, limit, remat)
