"""`AutoParallel`, and the layouts that the user has fixed for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from ...planner.profiles import DeviceProfile
from ...sharding import Layout, LayoutError, LayoutMap, Mesh, Placement, Plan
from ...sharding.decisions import Decider, Decision
from ...sharding.layout import names_in
from ...sharding.options import AUTO, Options
from ...sharding.sizes import parse_bytes
from ...variables import annotating
from ...variables.structure import Structure
from ...variables.variable import OWN_AXES
from .. import planning
from ..distributions import Choice, Distribution, FullySharded, ModelParallel, Weight
from ..keywords import takes_options
from .devices import limit_of, profile_for

OBJECTIVES = ("time", "traffic")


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
    kept = [([p.key for p in plan.placements if is_the_users(p)], plan.outputs) for plan in plans]
    most = max(kept, key=lambda own: sum(map(len, own)))
    return [p for p, own in zip(plans, kept, strict=True) if own == most or not auto._is_default]


def is_the_users(placement: Placement) -> bool:
    """Whether the planner must keep this weight's layout."""
    decider = placement.decision.by
    follows_whole = decider is Decider.FOLLOWS and not placement.layout.is_split
    return placement.role == "weight" and decider is not Decider.REPLICATION and not follows_whole


def _annotated_axes(structure: Structure) -> set[str]:
    layouts = [
        x for layer in structure.layers.values() for x in annotating.layouts_of(layer).values()
    ]
    layouts += [getattr(entry.variable, OWN_AXES, ()) for entry in structure.entries]
    return {name for axes in layouts for axis in axes for name in names_in(axis)}
