"""`AutoParallel`, and the plans that it leads to."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ... import backends, cluster
from ...backends import pool
from ...planner.problem import Grid, Problem, Solution, Storage
from ...planner.profiles import DeviceProfile, name_for
from ...sharding import Layout, LayoutError, LayoutMap, Mesh, Placement, Plan
from ...sharding.decisions import Decider, Decision
from ...sharding.layout import names_in
from ...sharding.options import AUTO, Options
from ...sharding.records import layer_of
from ...sharding.sizes import parse_bytes, show_bytes
from ...variables import annotating
from ...variables.structure import Structure
from ...variables.variable import OWN_AXES
from .. import planning
from ..distributions import Choice, Distribution, FullySharded, ModelParallel, Planned, Weight
from ..keywords import takes_options
from .costing import nearest, sizing_of

if TYPE_CHECKING:
    from ...planner.search import Limits, Search

OBJECTIVES = ("time", "traffic")
# A batch may be split unevenly if each part has this many rows.
MIN_UNEVEN_ROWS = 8


@takes_options(without=("memory_limit", "sequence_parallel", "reduce_dtype", "pipeline_pieces"))
class AutoParallel(FullySharded):
    """Picks the mesh's shape and every layout from the traced step, when the model first runs.

    It weighs all the sizes of `HybridParallel`, with micro-batches and recomputation, unless a mesh
    or any layout is given. Until then all is fully sharded. Annotations are kept. With
    `micro_batches=1`, the planner may take more.

    Args:
        mesh: A `Mesh` whose shape is kept. By default the planner picks one.
        memory_limit: Per device: bytes, or text such as "40GiB". By default what a device has.
        layout_map: A `LayoutMap` of layouts that are kept.
        objective: What to minimise within the limit: "time" or "traffic".
        profile: A `DeviceProfile`, or a name such as "h100". By default the devices' own.
        devices: How many devices to plan for, if there is no mesh. By default all.
        **options: Listed here by `takes_options`.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((16, 8)), np.ones((16, 4))
    model.fit(x, y, distribution=kd.AutoParallel(memory_limit="1GiB"))
    print(kd.plan(model).summary())
    ```
    """

    _provisional = True

    def __init__(
        self,
        mesh: Mesh | None = None,
        memory_limit: int | str | None = None,
        layout_map: LayoutMap | None = None,
        objective: str = "time",
        *,
        profile: DeviceProfile | str | None = None,
        devices: int | None = None,
        **options: Any,
    ) -> None:
        if objective not in OBJECTIVES:
            raise ValueError(f'objective is "time" or "traffic"; got {objective!r}.')
        if devices is not None and (not isinstance(devices, Integral) or devices < 1):
            raise ValueError(f"devices is how many to plan for, such as 256; got {devices!r}.")
        rules = None if layout_map is None else ModelParallel(layout_map)
        given = mesh or (rules and rules.mesh)
        super().__init__(given or Mesh({"batch": devices or -1}), **options)
        if rules and rules.mesh != self.mesh:
            raise LayoutError(
                f"the layout_map is on {rules.mesh}, but mesh= is {self.mesh}. Leave mesh= out."
            )
        if devices not in (None, self.mesh.size):
            raise LayoutError(f"{self.mesh} does not have {devices} devices. Leave devices= out.")
        self._shape_is_given = given is not None
        self.layout_map, self.objective = layout_map, objective
        self.memory_limit: int | None = None
        if memory_limit not in (None, AUTO):
            self.memory_limit = parse_bytes(memory_limit, "memory_limit")
        self._profile = profile
        self.profile = profile_for(profile)

    def _slots(self, weight: Weight, layout: Layout | None = None) -> Choice | None:
        choice = super()._slots(weight, layout)
        return choice and choice._replace(decision=Decision(Decider.AUTO, " (provisional)"))

    def _options(self) -> Options:
        return dataclasses.replace(super()._options(), fits_within=None)  # it plans for its limit

    def _limit(self, runs_here: bool = True) -> int:
        own = super()._options().fits_within
        return limit_of(own, self.profile, self._profile is not None, runs_here)

    def _candidates(self, structure: Structure) -> Iterator[Distribution]:
        """Yield, for each mesh to try, a distribution with the user's own layouts alone."""
        if self.layout_map is not None:
            yield ModelParallel(self.layout_map)
            return
        if self._shape_is_given:
            yield Distribution(self.mesh)
            return
        named = _annotated_axes(structure)
        batch = "data" if "data" in named and "batch" not in named else "batch"
        others = sorted(named - {batch}, key=lambda name: (name != "model", name))
        if len(others) > 1 and not self._is_default:
            raise LayoutError(
                f"the model's annotations name the axes {', '.join(others)}, and AutoParallel "
                "picks the sizes of two. Give it a mesh."
            )
        size, model = self.mesh.size, others[0] if others else "model"
        for parts in range(2 if others and size > 1 else 1, size + 1):
            if size % parts == 0:
                candidate = Distribution(Mesh({batch: size // parts, model: parts}))
                yield candidate._as_default() if self._is_default else candidate

    def _settings(self) -> tuple[object, ...]:
        """A snapshot of the attributes that a plan depends on."""
        rules = [(key, tuple(x.axes)) for key, x in (self.layout_map or {}).items()]
        return self.memory_limit, self.objective, self.profile, rules, self._options()


def limit_of(
    given: int | str | None, profile: DeviceProfile, is_named: bool, runs_here: bool
) -> int:
    """Return the memory limit of a device: the user's, or else the least that is known.

    If the step `runs_here`, a profile can't promise more than these devices have.
    """
    backend = backends.current()
    named = profile.memory if is_named else None
    own = given if isinstance(given, int) else None
    device = backend.device_memory() if runs_here else None
    if own and device and own > device:
        warnings.warn(
            f"memory_limit is {show_bytes(own)}, but a device offers only "
            f"{show_bytes(device)}, so the step may run out of memory. Lower the limit, or on "
            f"GPUs under XLA raise {pool.VARIABLES[0]}.",
            stacklevel=2,
        )
    least = min(filter(None, (named, device)), default=None)
    if found := own or least or profile.memory:
        return found
    return pool.physical() * cluster.size() // backend.device_count()


def profile_for(given: DeviceProfile | str | None) -> DeviceProfile:
    if isinstance(given, DeviceProfile):
        return given
    if given is None:
        given = name_for(backends.current().device_kind(), backends.current().device_name())
    return DeviceProfile.named(given)


def own_plans(auto: AutoParallel, structure: Structure, engine: str) -> list[Plan]:
    """Return a plan with the user's own layouts alone, for each mesh that can take them."""
    plans, errors = [], []
    for candidate in auto._candidates(structure):
        try:
            plans.append(planning.make_plan(structure, candidate, engine))
        except LayoutError as error:
            errors.append(error)
    if not plans:
        raise errors[0]
    # A default distribution passes over the annotations that a mesh can't take.
    kept = [([p.key for p in plan.placements if _is_the_users(p)], plan.outputs) for plan in plans]
    most = max(kept, key=lambda own: sum(map(len, own)))
    return [p for p, own in zip(plans, kept, strict=True) if own == most or not auto._is_default]


def estimated(plan: Plan, problem: Problem, profile: DeviceProfile) -> Plan:
    """Add the solver's estimate to a plan that the planner did not make."""
    fixed = _constrained(problem, plan, plan.placements)
    # Only with sequence parallelism does the step lay out outputs that the plan does not list.
    fixed = dataclasses.replace(fixed, whole=True, constrains=plan.options.sequence_parallel)
    search = _search(fixed, _grids_of(plan), profile)
    outdated = plan.estimate.repeated if plan.estimate else ()
    return dataclasses.replace(
        plan,
        replicated=tuple(note for note in plan.replicated if note not in outdated),
        estimate=dataclasses.replace(search.estimate(plan.remat).estimate, capacity=profile.memory),
        compiled=None,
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


def blocks_of(problem: Problem) -> tuple[str, ...]:
    """The layer calls between which a whole model is recomputed."""
    from ...planner import dataflow, recomputing

    nodes = dataflow.follow(problem, dataflow.live_ops(problem), (), False)
    return next(reversed(recomputing.choices(nodes)), ())


class Chooser:
    """Makes plans for one step: the best that is expected to fit, then ever smaller ones."""

    # How far above the limit an estimate may be, and still be worth showing to the compiler.
    DOUBT = 1.15
    ATTEMPTS = 10

    def __init__(
        self, auto: AutoParallel, structure: Structure, problem: Problem, limit: int
    ) -> None:
        self._auto, self._structure, self._problem, self.limit = auto, structure, problem, limit
        self._own = {plan.mesh: plan for plan in own_plans(auto, structure, problem.engine)}
        first = next(iter(self._own.values()))
        # Every mesh has the same annotations.
        fixed = [p for p in first.placements if _is_the_users(p)]
        constrained = _constrained(problem, first, fixed)
        self._fixed, self.has_fixed = {p.key for p in fixed}, bool(fixed or first.outputs)
        self._search = _search(constrained, self._grids(self.has_fixed), auto.profile)
        self._last: Solution | None = None
        self._limits: Limits = {}
        self._attempts = 0

    def fitting(self, checked: bool) -> Plan | None:
        """Return the best plan that is expected to fit, if there is one.

        If it will be `checked` against the compiler's figure, its estimate may be a little over the
        limit.
        """
        found = self._search.best(self._auto.objective, self.limit * self.DOUBT**checked)
        return self._plan(found) if found else None

    def best(self, checked: bool) -> Plan:
        """Return the best plan that fits, or else the smallest, unless that is hopeless."""
        if plan := self.fitting(checked):
            return plan
        found, self._attempts = self._search.smallest(), self.ATTEMPTS
        if found.estimate.memory_bytes > self.limit * self.DOUBT ** (2 * checked):
            raise self._refusal(found)
        return self._plan(found)

    def smaller(self, needed: int) -> Plan:
        """The next plan to try, since the compiler says that the last one `needed` too much."""
        last, found = self._last, None
        assert last is not None
        if self._attempts >= self.ATTEMPTS:
            raise self._refusal(last, needed)
        self._attempts += 1
        # The estimate errs differently on each mesh, so the others lose only some of the doubt.
        own = last.estimate.memory_bytes * min(self.limit / needed, 1 - 0.01 * self._attempts)
        self._limits[last.grid, last.remat] = own
        if self._attempts < self.ATTEMPTS:
            budget = self.limit * (self.DOUBT - 0.005 * self._attempts**2)
            found = self._search.best(self._auto.objective, budget, self._limits)
        if found is None:
            found, self._attempts = self._search.smallest(), self.ATTEMPTS
        return self._plan(found)

    def _grids(self, constrained: bool) -> list[Grid]:
        rows, on_xla = self._problem.rows or 1, self._problem.engine == "xla"
        grids = [Grid(mesh, plan.batch_axes) for mesh, plan in self._own.items()]
        mesh = grids[0].mesh
        if self._auto._shape_is_given and not grids[0].model:
            grids.append(Grid(mesh, ()))  # the one axis may as well split the model
        elif self._auto._shape_is_given and on_xla and not constrained:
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
        theirs = dict(own.outputs)
        ours = [(key, x) for key, x in solution.outputs.items() if layer_of(key) not in theirs]
        draft = dataclasses.replace(
            own,
            batch_axes=solution.grid.batch_axes,
            roles=(),
            options=dataclasses.replace(self._auto._options(), finds_remat=False),
            placements=tuple(weights),
            outputs=(*own.outputs, *ours),
            remat=solution.remat,
            memory_limit=self.limit,
            estimate=solution.estimate,
        )
        return planning.make_plan(
            self._structure, Planned(draft, self._auto._is_default), own.engine
        )

    def _refusal(self, smallest: Solution, compiled: int | None = None) -> LayoutError:
        from ...planner import advice

        sizing, plan = sizing_of(self._problem, self._auto.profile), self._plan(smallest)
        about = sizing, nearest(plan), compiled or smallest.estimate.memory_bytes, self.limit
        error = advice.refusal("no plan fits", f"on {plan.mesh}", *about, compiled is not None)
        if self._fixed or self._auto._shape_is_given:
            error.args = (f"{error}\n  - leave the mesh and more of the layouts to the planner",)
        return error


def _search(problem: Problem, grids: list[Grid], profile: DeviceProfile) -> Search:
    from ...planner.search import Search  # SciPy's solvers are slow to import

    return Search(problem, grids, profile)


def _is_the_users(placement: Placement) -> bool:
    """Whether the planner must keep this weight's layout."""
    decider = placement.decision.by
    follows_whole = decider is Decider.FOLLOWS and not placement.layout.is_split
    return placement.role == "weight" and decider is not Decider.REPLICATION and not follows_whole


def _constrained(problem: Problem, plan: Plan, fixed: Any) -> Problem:
    storages = {
        p.key: Storage(p.layout.axes, p.slots.axes, p.gradient.axes) for p in fixed if p.slots
    }
    given = dict(plan.outputs)
    outputs = {name: given.get(name, given.get(layer_of(name))) for name in problem.layers}
    return dataclasses.replace(
        problem,
        weights=[weight._replace(fixed=storages.get(weight.key)) for weight in problem.weights],
        outputs={name: axes for name, axes in outputs.items() if axes is not None},
    )


def _annotated_axes(structure: Structure) -> set[str]:
    layouts = [
        x for layer in structure.layers.values() for x in annotating.layouts_of(layer).values()
    ]
    layouts += [getattr(entry.variable, OWN_AXES, ()) for entry in structure.entries]
    return {name for axes in layouts for axis in axes for name in names_in(axis)}
