"""Meets a distribution's `memory_limit`, by the fastest options with which a step fits."""

from __future__ import annotations

import dataclasses
import functools

from ...planner import savings, sizing
from ...sharding import LayoutError, Plan, sites
from ...sharding.estimate import Estimate
from ...sharding.hybrid import Sizes
from ...sharding.options import SELECTIVE
from ...sharding.stages import Stage
from .costing import Costing, nearest

# How far the working memory's estimate is taken to err, for options that were not compiled.
DOUBT = 1.15
# The last of this many compiled steps is the smallest that there is.
ATTEMPTS = 6


class Fitter:
    """Gives one step ever leaner options, as long as the compiler finds it over the `limit`.

    `plan` has the user's options, which are kept. So are the savings of an `earlier` step, which
    must still fit. The layouts never change.
    """

    def __init__(
        self, plan: Plan, costing: Costing, limit: int, earlier: Fitter | None = None
    ) -> None:
        self._plan, self._model, self.limit = plan, costing.model_for(plan), limit
        self._given = nearest(plan)
        self.sizes: Sizes = earlier.sizes if earlier else self._given
        # Only a train step has any, and it needs them still if another step now saves more.
        self._marks: tuple[str, ...] = costing.load.marks or (earlier._marks if earlier else ())
        self._estimate = functools.cache(self._explained)
        meshes = {type(p.layout.mesh) for p in plan.placements}
        is_placed = any(issubclass(x, sites.Site) and x is not Stage for x in meshes)
        # Inexact parts would change the numbers, so only the user may ask for them.
        may_cut = plan.options.exact_micro_batches
        found = () if is_placed else savings.mixes(self._model, self._given, self.sizes, may_cut)
        self._left = sizing.fastest_first(self._model, (x for x in found if x != self.sizes))
        self._attempts = 0

    def applied(self, plan: Plan) -> Plan:
        """Return `plan` with the options that are chosen so far."""
        sizes = self.sizes
        if sizes == self._given:
            return plan
        if sizes.remat and not self._given.remat:
            plan = plan.with_remat(self._marks)
        options = dataclasses.replace(
            plan.options,
            selective_remat=sizes.remat == SELECTIVE,
            micro_batches=sizes.micro_batches,
            tile_tokens=sizes.tile_tokens,
            offload=sizes.offload,
            saves_memory=True,
        )
        return dataclasses.replace(plan, options=options, estimate=self._estimate(sizes))

    def _explained(self, sizes: Sizes) -> Estimate:
        chosen = savings.chosen(self._model, self._given, sizes)
        return dataclasses.replace(self._model.estimate(sizes), savings=chosen)

    def best(self, checked: bool) -> Plan:
        """Return the first plan to try, by the estimate alone.

        If it will be `checked` by the compiler, that is the plan as it is, unless it is far too
        large. Such a step is also slow to compile.
        """
        memory = self._model.memory_bytes
        if memory(self.sizes) > (1 + checked) * self.limit:
            self._attempts += 1
            fitting = next((x for x in self._left if memory(x) <= self.limit), None)
            self.sizes = fitting or min([self.sizes, *self._left], key=memory)
        return self.applied(self._plan)

    def smaller(self, needed: int, working: int) -> Plan:
        """Return the next plan to try, since the compiler found that the last `needed` too much.

        Raises `LayoutError` if there is none.
        """
        self.sizes = self._leaner(needed, working)
        return self.applied(self._plan)

    def _leaner(self, needed: int, working: int) -> Sizes:
        state = self._model.state_bytes

        def work(sizes: Sizes) -> int:
            return max(self._model.memory_bytes(sizes) - state(sizes), 1)

        last, ratio = self.sizes, working / work(self.sizes)
        if not self._attempts:  # its error says little about those of very different options
            ratio = min(max(ratio, 1 / DOUBT), DOUBT)

        def expected(sizes: Sizes) -> float:
            return needed - working + state(sizes) - state(last) + ratio * work(sizes)

        self._attempts += 1
        # Each miss asks for more of a margin.
        wanted = expected(last) - 0.02 * self._attempts * ratio * work(last)
        untried, self._left = self._left, [x for x in self._left if expected(x) < wanted]
        if not self._left:
            if untried and self._attempts == 1 and needed - working < self.limit:
                return untried[-1]  # the estimate sees no saving, but the compiler may
            raise self._refusal(last, needed, is_compiled=True)
        least = min(map(expected, self._left))
        smallest = next(x for x in self._left if expected(x) <= least + 0.01 * ratio * work(x))
        if expected(smallest) - ratio * work(smallest) * (1 - DOUBT**-4) > self.limit:
            raise self._refusal(smallest, round(expected(smallest)), is_compiled=False)
        fitting = (x for x in self._left if expected(x) <= self.limit)
        return smallest if self._attempts >= ATTEMPTS else next(fitting, smallest)

    def without_parts(self) -> Plan | None:
        """Start again without micro-batches, if they were our idea."""
        given = self._given
        if self.sizes.micro_batches == given.micro_batches:
            return None
        self.sizes = self.sizes._replace(micro_batches=given.micro_batches)
        found = savings.mixes(self._model, given, self.sizes, may_cut=False)
        self._left = sizing.fastest_first(self._model, (x for x in found if x != self.sizes))
        return self.applied(self._plan)

    def _refusal(self, smallest: Sizes, needed: int, is_compiled: bool) -> LayoutError:
        from ...planner import advice  # SciPy is slow to import

        chosen = savings.chosen(self._model, self._given, smallest)
        options = f"with {' and '.join(one.option for one in chosen)}" if chosen else "as it is"
        about = self._model, smallest, needed, self.limit, is_compiled
        return advice.refusal("the step does not fit", options, *about)
