"""Makes plans of the solver's layouts, within a memory limit."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ...planner.problem import Grid
from ...sharding import Layout, LayoutError, Plan
from ...sharding.decisions import Decider, Decision
from ...sharding.records import layer_of
from ...variables.structure import Structure
from .. import planning
from ..distributions import Planned
from .costing import Costing, constrained, nearest
from .distribution import AutoParallel, is_the_users, own_plans

if TYPE_CHECKING:
    from ...planner.search import Limits
    from ...planner.solving import Solution

# A batch may be split unevenly if each part has this many rows.
MIN_UNEVEN_ROWS = 8


class Chooser:
    """Makes plans for one step: the best that is expected to fit, then ever smaller ones."""

    # How far above the limit an estimate may be, and still be worth showing to the compiler.
    DOUBT = 1.15
    ATTEMPTS = 10

    def __init__(
        self, auto: AutoParallel, structure: Structure, costing: Costing, limit: int
    ) -> None:
        from ...planner.search import Search  # SciPy's solvers are slow to import

        self._auto, self._structure, self._costing, self.limit = auto, structure, costing, limit
        problem = self._problem = costing.problem
        self._own = {plan.mesh: plan for plan in own_plans(auto, structure, problem.engine)}
        first = next(iter(self._own.values()))
        # Every mesh has the same annotations.
        fixed = [p for p in first.placements if is_the_users(p)]
        self._fixed, self.has_fixed = {p.key for p in fixed}, bool(fixed or first.outputs)
        self._search = Search(constrained(problem, first, fixed), self._grids(), auto.profile)
        self._last: Solution | None = None
        self._limits: Limits = {}
        self._attempts = 0

    def fitting(self, checked: bool) -> Plan | None:
        """Return the best plan that is expected to fit, if there is one.

        If it will be `checked` against the compiler's figure, its estimate may be a little over the
        limit.
        """
        budget = allowed = self.limit * self.DOUBT**checked
        for _ in range(self.ATTEMPTS):
            if (found := self._search.best(self._auto.objective, budget)) is None:
                break
            if (needed := _memory(plan := self._plan(found))) <= allowed:
                return plan
            budget = found.memory_bytes * min(allowed / needed, 0.98)
        return None

    def best(self, checked: bool) -> Plan:
        """Return the best plan that fits, or else the smallest, unless that is hopeless."""
        if plan := self.fitting(checked):
            return plan
        plan, self._attempts = self._plan(self._search.smallest()), self.ATTEMPTS
        if _memory(plan) > self.limit * self.DOUBT ** (2 * checked):
            raise self._refusal(plan)
        return plan

    def smaller(self, needed: int) -> Plan:
        """The next plan to try, since the compiler says that the last one `needed` too much."""
        last, found = self._last, None
        assert last is not None
        if self._attempts >= self.ATTEMPTS:
            raise self._refusal(self._plan(last), needed)
        self._attempts += 1
        # The estimate errs differently on each mesh, so the others lose only some of the doubt.
        own = last.memory_bytes * min(self.limit / needed, 1 - 0.01 * self._attempts)
        self._limits[last.grid, last.remat] = own
        if self._attempts < self.ATTEMPTS:
            budget = self.limit * (self.DOUBT - 0.005 * self._attempts**2)
            found = self._search.best(self._auto.objective, budget, self._limits)
        if found is None:
            found, self._attempts = self._search.smallest(), self.ATTEMPTS
        return self._plan(found)

    def _grids(self) -> list[Grid]:
        rows, on_xla = self._problem.rows or 1, self._problem.engine == "xla"
        grids = [Grid(mesh, plan.batch_axes) for mesh, plan in self._own.items()]
        mesh = grids[0].mesh
        if self._auto._shape_is_given and not grids[0].model:
            grids.append(Grid(mesh, ()))  # the one axis may as well split the model
        elif self._auto._shape_is_given and on_xla and not self.has_fixed:
            grids.insert(0, Grid(mesh, self._auto.batch_axes))

        def suits(grid: Grid) -> bool:
            parts = grid.parts(grid.batch)
            return rows % parts == 0 or (on_xla and rows >= MIN_UNEVEN_ROWS * parts)

        return list(filter(suits, grids)) or grids

    def _plan(self, solution: Solution) -> Plan:
        self._last, mesh = solution, solution.grid.mesh
        own, weights = self._own[mesh], []
        for placement in (p for p in own.placements if p.role == "weight"):
            layout, slots, gradient = (Layout(x, mesh) for x in solution.weights[placement.key])
            decision = (
                placement.decision if placement.key in self._fixed else Decision(Decider.AUTO)
            )
            stored = dataclasses.replace(
                placement, layout=layout, compute=layout, decision=decision
            )
            weights.append(dataclasses.replace(stored, slots=slots, gradient=gradient))
        theirs, options = dict(own.outputs), self._auto._options()
        ours = [(key, x) for key, x in solution.outputs.items() if layer_of(key) not in theirs]
        draft = dataclasses.replace(
            own,
            batch_axes=solution.grid.batch_axes,
            roles=(),
            options=dataclasses.replace(options, finds_remat=False),
            placements=tuple(weights),
            outputs=(*own.outputs, *ours),
            remat=self._costing.load.marks if options.finds_remat else solution.remat,
            memory_limit=self.limit,
        )
        planned = Planned(draft, self._auto._is_default)
        return self._costing.estimated(planning.make_plan(self._structure, planned, own.engine))

    def _refusal(self, plan: Plan, compiled: int | None = None) -> LayoutError:
        from ...planner import advice

        about = self._costing.model_for(plan), nearest(plan), compiled or _memory(plan), self.limit
        error = advice.refusal("no plan fits", f"on {plan.mesh}", *about, compiled is not None)
        if self._fixed or self._auto._shape_is_given:
            error.args = (f"{error}\n  - leave the mesh and more of the layouts to the planner",)
        return error


def _memory(plan: Plan) -> int:
    assert plan.estimate is not None
    return plan.estimate.memory_bytes
