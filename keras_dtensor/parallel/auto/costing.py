"""Takes any plan to the planner's cost model. The planner is imported late, as SciPy is slow."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...planner.problem import Grid, Problem, Storage
from ...planner.profiles import DeviceProfile
from ...sharding import Placement, Plan, records
from ...sharding.decisions import HYBRID_DECIDERS
from ...sharding.hybrid import AXES, Sizes
from ...sharding.layout import names_in
from ...sharding.options import SELECTIVE
from ...sharding.records import layer_of

if TYPE_CHECKING:
    from ...planner.model import CostModel


class Costing:
    """Estimates plans for one traced step, on devices that may offload `host_limit` bytes each."""

    def __init__(
        self, problem: Problem, profile: DeviceProfile, host_limit: float = math.inf
    ) -> None:
        from ...planner.model import CostModel
        from ...planner.workload import Workload

        self.problem, self.profile = problem, profile
        self.load = Workload(problem, sums_last=not profile.reduce_scatter)
        self._model = functools.partial(CostModel, self.load, profile, host_limit=host_limit)
        self.by_sizes = self._model()

    def model_for(self, plan: Plan) -> CostModel:
        """Return the model for a plan's layouts. The solver knows only batch and tensor axes."""
        from ...planner.search import Search
        from ...planner.sharing import ByLayouts

        sizes, weights = nearest(plan), (p for p in plan.placements if p.role == "weight")
        is_hybrid = all(p.decision.by in HYBRID_DECIDERS for p in weights)
        if is_hybrid or sizes.pipeline * sizes.context * sizes.expert > 1:
            return self.by_sizes
        # Only with sequence parallelism does the step lay out outputs that the plan does not list.
        fixed = dataclasses.replace(
            constrained(self.problem, plan, plan.placements),
            whole=True,
            constrains=plan.options.sequence_parallel,
            parts=1,
        )
        search = Search(fixed, _grids_of(plan), self.profile)
        return self._model(ByLayouts(self.load, self.profile, search.followed, plan.remat))

    def estimated(self, plan: Plan) -> Plan:
        """Return `plan` with an estimate in place of any that it had."""
        sizes = nearest(plan)
        if plan.engine != "xla":  # where exact micro-batches all run at once
            sizes = sizes._replace(micro_batches=self.problem.parts)
        outdated = plan.estimate.repeated if plan.estimate else ()
        return dataclasses.replace(
            plan,
            replicated=tuple(note for note in plan.replicated if note not in outdated),
            estimate=self.model_for(plan).estimate(sizes),
            compiled=None,
        )


def nearest(plan: Plan) -> Sizes:
    """Return the sizes of the `HybridParallel` that is most like `plan`.

    A batch axis counts as `fsdp` if it splits most of the weights' bytes.
    """
    weights = [p for p in plan.placements if p.role == "weight"]
    found = dict.fromkeys(AXES, 1)
    for (name, size), role in zip(plan.mesh.shape.items(), plan.roles, strict=True):
        split = (p for p in weights if any(name in names_in(axis) for axis in p.layout.axes))
        is_stored = 2 * sum(p.bytes for p in split) > sum(p.bytes for p in weights)
        found[records.FSDP if role == records.DATA and is_stored else role] *= size
    options = plan.options
    recomputes = bool(plan.remat) or options.finds_remat
    remat = SELECTIVE if recomputes and options.selective_remat else recomputes
    more = options.pipeline_pieces, options.micro_batches, remat, options.sequence_parallel
    return Sizes._make((*found.values(), *more, options.tile_tokens, options.offload))


def blocks_of(problem: Problem) -> tuple[str, ...]:
    """The layer calls between which a whole model is recomputed."""
    from ...planner import dataflow, recomputing

    nodes = dataflow.follow(problem, dataflow.live_ops(problem), (), False)
    return recomputing.all_marks(nodes)


def constrained(problem: Problem, plan: Plan, fixed: Iterable[Placement]) -> Problem:
    """Return `problem` with the layouts of these weights, and the plan's outputs, fixed."""
    storages = {
        p.key: Storage(p.layout.axes, p.slots.axes, p.gradient.axes)
        for p in fixed
        if p.slots and p.gradient
    }
    given = dict(plan.outputs)
    outputs = {name: given.get(name, given.get(layer_of(name))) for name in problem.layers}
    return dataclasses.replace(
        problem,
        weights=[weight._replace(fixed=storages.get(weight.key)) for weight in problem.weights],
        outputs={name: axes for name, axes in outputs.items() if axes is not None},
    )


def _grids_of(plan: Plan) -> list[Grid]:
    """Return the grids to cost `plan` on, one for each set of axes that splits some dimension.

    An op is taken to use one such set, while the other axes only split the stored weights.
    """
    grid = Grid(plan.mesh, plan.batch_axes)
    others = grid.model
    used = [p.layout.axes for p in plan.placements] + [axes for _, axes in plan.outputs]
    sets = dict.fromkeys(frozenset(names_in(axis)) & set(others) for axes in used for axis in axes)
    idle = [tuple(name for name in others if name not in own) for own in sets if own]
    return [dataclasses.replace(grid, idle=own) for own in idle or [()]]
