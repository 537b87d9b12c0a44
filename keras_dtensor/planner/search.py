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
from .problem import Grid, Problem
from .profiles import DeviceProfile
from .solving import Program, Solution

# A later candidate must win by this much, so that simpler plans win ties.
MARGIN = 1e-4

# For a grid and the marks to recompute between.
Limits = dict[tuple[Grid, tuple[str, ...]], float]


class Search:
    """Finds plans for one step. It keeps its analysis, for attempts with different limits."""

    def __init__(self, problem: Problem, grids: Sequence[Grid], profile: DeviceProfile) -> None:
        self._problem, self._grids, self._profile = problem, grids, profile
        self._ops = dataflow.live_ops(problem)
        self._step = functools.cache(self._folded)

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
                program = self._program(self._step(remat), grid, objective, own, remat)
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

    def followed(self, remat: tuple[str, ...], is_selective: bool) -> Solution:
        """Split a step whose weights are all fixed, as the compiler probably will."""
        step = self._step(remat, is_selective)
        found = (self._program(step, grid, "time", math.inf, remat).solve() for grid in self._grids)
        return min(filter(None, found), key=lambda solution: solution.cost)

    @functools.cached_property
    def _recomputations(self) -> list[tuple[str, ...]]:
        return recomputing.choices(list(self._step(()).unit_of))

    def _folded(self, remat: tuple[str, ...], is_selective: bool = False) -> Folded:
        sums_last = not self._profile.reduce_scatter
        nodes = dataflow.follow(self._problem, self._ops, remat, sums_last, is_selective)
        return fold(self._problem, nodes)

    def _program(
        self, step: Folded, grid: Grid, objective: str, limit: float, remat: tuple[str, ...]
    ) -> Program:
        options = Options(self._problem, step, grid, self._profile.reduce_scatter)
        return Program(Costs(options, self._profile), objective, limit, remat)
