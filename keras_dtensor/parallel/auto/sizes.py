"""Lets the sizes of `HybridParallel` compete with the solver's layouts."""

from __future__ import annotations

import dataclasses
import itertools

from ...planner import savings, sizing
from ...sharding import LayoutError, Plan
from ...sharding.hybrid import Candidate, Sizes
from ...variables import scopes
from ...variables.structure import Structure
from .. import pipeline, planning, tensor
from ..hybrid import HybridParallel
from .costing import Costing, nearest
from .distribution import AutoParallel
from .solving import Chooser

RUNNERS_UP = 4
# Sizes win if they take less than this share of the time of the solver's layouts. On accelerators
# their gathers and sums run beside the arithmetic, which no estimate counts. On CPUs they don't.
ON_ACCELERATORS, ON_CPUS = 1.1, 0.8


def completed(plan: Plan, structure: Structure, costing: Costing, remat: bool) -> Plan:
    """Fill in what `plan` leaves to a trace: layouts, a pipeline's cuts, and recomputation."""
    if plan.options.finds_layouts:
        plan = tensor.derived(plan, structure, tensor.splits(plan, costing.problem, True))
    if plan.options.finds_stages:
        plan = pipeline.staged(plan, structure, pipeline.cut(plan, costing.problem, remat))
    return plan.with_remat(costing.load.marks) if remat else plan


class Contest:
    """Makes plans for one step, as `Chooser` does, from the solver or from the best sizes."""

    def __init__(
        self, auto: AutoParallel, structure: Structure, costing: Costing, limit: int
    ) -> None:
        self._auto, self._structure, self._costing, self.limit = auto, structure, costing, limit
        self._problem, self._solver = costing.problem, Chooser(auto, structure, costing, limit)
        model = self._model = costing.by_sizes
        self._options = options = auto._options()
        self._ranked: list[Sizes] = []
        # The sizes that were last given out, if they were, and the solver's latest plan.
        self._last: Candidate | None = None
        self._solved: Plan | None = None
        # By how much the compiler has found the sizes' memory above its estimate.
        self._excess = 1.0
        if self._is_free():
            keywords = options.keywords()
            given = Sizes(**{name: keywords[name] for name in savings.MEANS})
            # Inexact parts would change the numbers, so only the user may ask for them.
            self._ranked = sizing.ranked(model, auto.mesh.size, given, options.exact_micro_batches)
            if not self._fitting():  # only then are tiles and offload worth the search
                leanest = (x for x in self._ranked if x.remat is True and x.data == 1)
                found = (y for x in leanest for y in savings.beside(model, given, x))
                self._ranked = sizing.fastest_first(model, dict.fromkeys([*self._ranked, *found]))

    def _is_free(self) -> bool:
        auto, model = self._auto, self._structure.layers["."]
        is_open = not (auto._shape_is_given or self._solver.has_fixed or scopes.found_in(model))
        return is_open and auto.objective == "time" and self._problem.engine == "xla"

    def best(self, checked: bool) -> Plan:
        """Return the first plan to try. It may be `checked` against the compiler's figure."""
        if not self._fitting():
            return self._from_solver(self._solver.best(checked))
        # The solver takes routed experts for dense ones, which it could split in more ways.
        if not any(weight.is_stack for weight in self._problem.weights):
            self._solved = self._solver.fitting(checked)
        return self._winner()

    def smaller(self, needed: int, working: int) -> Plan:
        """The next plan to try, since the compiler says that the last one `needed` too much."""
        if self._last:
            self._excess = max(self._excess, needed / self._last.memory_bytes)
            self._ranked.remove(self._last.sizes)
        else:
            try:
                self._solved = self._solver.smaller(needed)
            except LayoutError:
                if not self._fitting():
                    raise
                self._solved = None
        return self._winner()

    def without_parts(self) -> Plan | None:
        """The next plan to try, if the step can't be cut into micro-batches that were our idea."""
        given = self._options.micro_batches
        if self._last is None or self._last.sizes.micro_batches == given:
            return None
        self._ranked = [sizes for sizes in self._ranked if sizes.micro_batches == given]
        return self._winner()

    def _fitting(self) -> list[Candidate]:
        if not self._ranked:
            return []
        found = sizing.fitting(
            self._model, self._ranked, lambda size: size * self._excess <= self.limit
        )
        return list(itertools.islice(found, RUNNERS_UP + 1))

    def _winner(self) -> Plan:
        fitting, solved = self._fitting(), self._solved
        if not fitting:
            return self._from_solver(solved or self._solver.best(checked=True))
        share = ON_ACCELERATORS if self._auto.profile.reduce_scatter else ON_CPUS
        own = solved and solved.estimate
        if solved and own and fitting[0].step_seconds >= share * own.step_seconds:
            return self._from_solver(solved)
        self._last, sizes = fitting[0], fitting[0].sizes
        hybrid = HybridParallel(**self._options.keywords() | sizes._asdict(), devices=sizes.devices)
        plan = planning.make_plan(self._structure, hybrid, self._problem.engine)
        plan = completed(plan, self._structure, self._costing, bool(sizes.remat))
        estimate = self._model.estimate(sizes)
        return self._told(dataclasses.replace(plan, estimate=estimate, memory_limit=self.limit))

    def _from_solver(self, plan: Plan) -> Plan:
        self._last, self._solved = None, plan
        return self._told(plan)

    def _told(self, plan: Plan) -> Plan:
        assert plan.estimate is not None
        sizes = nearest(plan)
        others = tuple(one for one in self._fitting() if one.sizes != sizes)[:RUNNERS_UP]
        estimate = dataclasses.replace(plan.estimate, nearest=sizes, runners_up=others)
        return dataclasses.replace(plan, estimate=estimate)
