"""Takes any plan to the cost model, which knows the sizes of `HybridParallel`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...planner.problem import Problem
from ...planner.profiles import DeviceProfile
from ...sharding import Plan, records
from ...sharding.hybrid import AXES, Sizes
from ...sharding.layout import names_in
from ...sharding.options import SELECTIVE

if TYPE_CHECKING:
    from ...planner.sizing import Sizing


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


def sizing_of(problem: Problem, profile: DeviceProfile) -> Sizing:
    from ...planner.sizing import Sizing  # SciPy is slow to import
    from ...planner.workload import Workload

    return Sizing(Workload(problem), profile)
