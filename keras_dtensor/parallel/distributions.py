"""Distributions: policies that give each weight a layout."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras

from .. import _compat, backends
from ..backends import pool
from ..backends.aliases import DistributionLike
from ..context import Local
from ..sharding import Axes, Layout, LayoutError, LayoutMap, Mesh, Placement, Plan, native
from ..sharding.decisions import Decider, Decision
from ..sharding.layout import Shape, names_in
from ..sharding.layout_map import idle_rule_message, is_catch_all
from ..sharding.mesh import usual_batch_axis
from ..sharding.options import Options
from ..sharding.patterns import Patterns
from ..sharding.records import FSDP, SPLIT_STATE, TENSOR, layer_of
from ..sharding.stages import Pipelined, Stage, find, on_mesh
from .keywords import takes_options

# FullySharded pads a weight that no dimension divides, if it has at least this many values.
MIN_PADDED_SIZE = 1024


class Weight(NamedTuple):
    """What a distribution may know of a weight. `key` is unknown while the model is being built."""

    key: str | None
    path: str
    shape: Shape
    # The path without the prefix of a namespace.
    bare_path: str | None = None
    # Whether its layer uses it in one product, before which it can be gathered.
    is_kernel: bool = False
    # Whether its layer looks rows up in it.
    is_table: bool = False
    # The dimension of an embedding layer's weight that may be padded.
    vocabulary: int | None = None
    # Whether its first dimension numbers experts.
    is_stack: bool = False


class Choice(NamedTuple):
    """Axes for an array, what chose them, and whether they may split it unevenly."""

    axes: Axes
    decision: Decision
    may_pad: bool = False


# The distribution whose `scope()` is open.
active: Local[Distribution | None] = Local(None)


class Distribution:
    """The base of all distributions. On its own, it replicates every weight.

    The library never changes one. Its attributes are the user's, and each planning reads them anew.
    Each keyword of `Options` is such an attribute.
    """

    # Whether the layouts only serve until there is a plan, so that annotations don't count yet.
    _provisional = False
    # Whether the library made it up. Annotations were then written for some other mesh.
    _is_default = False
    # Whether it stands for the placements and views of `kd.scope`.
    _is_implied = False

    def __init__(
        self,
        mesh: Mesh | None,
        batch_axis: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        backends.current()
        vars(self).update(Options().keywords(), **options or {})
        Options.from_keywords(vars(self))  # refuses a bad value now, and not at the first step
        if isinstance(mesh, keras.distribution.DeviceMesh):
            mesh = _from_stock_mesh(mesh)
        mesh = native.as_mesh(mesh)
        if mesh is None:
            mesh = Mesh({"batch": -1})
        if not isinstance(mesh, Mesh):
            raise LayoutError(f"{type(self).__name__} needs a kd.Mesh; got {mesh!r}.")
        if batch_axis is None:
            batch_axis = usual_batch_axis(mesh)
        if batch_axis not in mesh.axis_names:
            raise LayoutError(
                f"the batch axis {batch_axis!r} is not in {mesh}. Use one of {mesh.axis_names}."
            )
        self.mesh = mesh
        self.batch_axes: tuple[str, ...] = (batch_axis,)

    @contextlib.contextmanager
    def scope(self) -> Iterator[Distribution]:
        """Shard new weights from the start, and give new models this distribution."""
        self._check_devices()
        with active.set_to(self), pool.within(self._options().ceiling):
            yield self

    def _check_devices(self) -> None:
        backends.current().owners(self.mesh)

    def _as_default(self, implied: bool = False) -> Self:
        """A copy that is marked as not the user's."""
        marked = copy.copy(self)
        marked._is_default, marked._is_implied = True, implied
        return marked

    def _roles(self) -> tuple[str, ...]:
        """Return each mesh axis's role, or nothing for the usual data and tensor roles."""
        return ()

    def _options(self) -> Options:
        options = Options.from_keywords(vars(self))
        if (pieces := options.pipeline_pieces) > 1 and not isinstance(self.mesh, Pipelined):
            raise ValueError(f"pipeline_pieces={pieces} needs stages. Give pipeline=2 or more.")
        return options

    def _weight(self, weight: Weight) -> Choice | None:
        return None

    def _table(self, weight: Weight) -> Choice | None:
        """A choice for a `ShardedEmbedding`'s table, which is otherwise split over all devices."""
        return self._weight(weight)

    def _adapter(self, weight: Weight) -> Choice | None:
        """A choice for a LoRA adapter, which otherwise follows its kernel."""
        return self._weight(weight)

    def _annotated(self, weight: Weight, asked: Layout, current: Layout | None) -> Axes:
        """Return the axes to store a weight in, whose annotation `asked` for a layout.

        `current` is its layout now, if the distribution is meant for a larger model.
        """
        return asked.axes

    def _stage(self, key: str | None) -> Stage | None:
        """Return a weight's stage, once a pipeline is cut."""
        return None

    def _slots(self, weight: Weight, layout: Layout | None = None) -> Choice | None:
        """A choice for the optimizer's state of a weight that has `layout`."""
        return None

    def _gradient(self, weight: Weight, layout: Layout) -> Axes | None:
        return None

    def _compute(self, weight: Weight, layout: Layout, decider: Decider) -> Axes | None:
        """How a weight is laid out while its layer uses it, if not as it is stored."""
        return None

    def _output(self, key: str, path: str) -> Choice | None:
        return None

    def _check(self, weights: Sequence[Weight], outputs: Sequence[str], whole: bool) -> None:
        """Refuse what decided nothing. `whole` is false for a model that is part of another."""

    def _finish(self, plan: Plan, is_built: bool) -> Plan:
        """Add what is not decided variable by variable."""
        return plan

    def _for_parts(self) -> Distribution:
        """The distribution for a model that is made of some of the same layers."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mesh})"


@takes_options(without=("sequence_parallel", "pipeline_pieces"))
class DataParallel(Distribution):
    """Every device holds all the weights and takes a share of each batch.

    Args:
        mesh: A `Mesh`. By default all the devices, along the axis "batch".
        **options: Listed here by `takes_options`.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((16, 8)), np.ones((16, 4))
    model.fit(x, y, distribution=kd.DataParallel())
    ```
    """

    def __init__(self, mesh: Mesh | None = None, **options: Any) -> None:
        super().__init__(mesh, options=options)

    def _options(self) -> Options:
        options = super()._options()
        saves_memory = options.finds_remat or options.micro_batches > 1
        return dataclasses.replace(options, saves_memory=saves_memory)


@takes_options(without=("sequence_parallel", "pipeline_pieces"))
class FullySharded(Distribution):
    """Data parallelism over all the mesh's devices, with the state split among them (ZeRO).

    Args:
        mesh: A `Mesh`. By default all the devices, along the axis "batch".
        stage: 1 splits the optimizer's state, 2 the gradients too, and 3 the weights too.
        **options: Listed here by `takes_options`.

    Example:

    ```python
    with kd.FullySharded().scope():  # so that no weight is ever whole
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((16, 8)), np.ones((16, 4))
    model.fit(x, y)
    ```
    """

    def __init__(self, mesh: Mesh | None = None, stage: int = 3, **options: Any) -> None:
        super().__init__(mesh, options=options)
        if stage not in (1, 2, 3):
            raise ValueError(
                f"stage is 1 (slots), 2 (and gradients) or 3 (and weights); got {stage!r}."
            )
        self.stage = stage
        others = (name for name in self.mesh.axis_names if name not in self.batch_axes)
        self.batch_axes = (*self.batch_axes, *others)

    def _roles(self) -> tuple[str, ...]:
        return (FSDP,) * len(self.mesh.axis_names)

    def _compute(self, weight: Weight, layout: Layout, decider: Decider) -> Axes | None:
        if decider is not Decider.FULLY_SHARDED or not layout.is_split:
            return None
        if weight.is_table:
            return None, layout.axes[0] or layout.axes[1]
        return (None,) * len(weight.shape) if weight.is_kernel else None

    def _weight(self, weight: Weight) -> Choice | None:
        return self._slots(weight) if self.stage == 3 else None

    def _table(self, weight: Weight) -> Choice | None:
        return None

    def _slots(self, weight: Weight, layout: Layout | None = None) -> Choice | None:
        if layout is not None and layout.is_split:
            return None
        shape = weight.shape
        names = tuple(name for name in self.batch_axes if self.mesh.shape[name] > 1)
        parts = self.mesh.size
        candidates = [dim for dim, size in enumerate(shape) if size % parts == 0]
        if not candidates and math.prod(shape) >= MIN_PADDED_SIZE:
            candidates = list(range(len(shape)))
        if not candidates:
            return Choice((None,) * len(shape), Decision(Decider.FULLY_SHARDED, " (too small)"))
        longest = max(candidates, key=shape.__getitem__)
        axes = [names if dim == longest else None for dim in range(len(shape))]
        return Choice(Layout(axes, self.mesh).axes, Decision(Decider.FULLY_SHARDED), may_pad=True)

    def _gradient(self, weight: Weight, layout: Layout) -> Axes | None:
        choice = self._slots(weight, layout) if self.stage > 1 else None
        return None if choice is None else choice.axes


class _RuleUse(NamedTuple):
    """The rules that have decided something, and the idle ones that were warned of."""

    decided: set[str]
    warned: set[str]


# Models that are made in one `scope()` share its rules, and no one of them need use them all.
_rule_use: weakref.WeakKeyDictionary[Distribution, _RuleUse] = weakref.WeakKeyDictionary()
_stock_patterns = functools.lru_cache(8)(Patterns)


@takes_options(without=("reduce_dtype", "pipeline_pieces"))
class ModelParallel(Distribution):
    """Splits weights and outputs as a `LayoutMap` says.

    Args:
        layout_map: A `kd.LayoutMap`, or one of `keras.distribution`.
        batch_axis: The mesh axis that splits the batch. By default "batch" or "data", or else the
            first.
        **options: Listed here by `takes_options`.

    Example:

    ```python
    mesh = kd.Mesh({"batch": 2, "model": 2})
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((16, 8)), np.ones((16, 4))
    layouts = kd.LayoutMap(mesh, {"kernel": (None, "model")})
    model.fit(x, y, distribution=kd.ModelParallel(layouts))
    ```
    """

    def __init__(
        self, layout_map: LayoutMap, batch_axis: str | None = None, **options: Any
    ) -> None:
        self.layout_map = layout_map
        if not self._stock and not isinstance(layout_map, LayoutMap):
            raise LayoutError(
                f"ModelParallel needs kd.LayoutMap(mesh, rules); got a {type(layout_map).__name__}."
            )
        mesh = getattr(layout_map, "device_mesh" if self._stock else "mesh")
        super().__init__(mesh, batch_axis, options)

    @property
    def _stock(self) -> bool:
        return isinstance(self.layout_map, keras.distribution.LayoutMap)

    @property
    def _use(self) -> _RuleUse:
        return _rule_use.setdefault(self, _RuleUse(set(), set()))

    def _matches(self, path: str, output: bool = False) -> list[str]:
        if not self._stock:
            return self.layout_map.matches(path, output=output)
        # Keras's own lookup, but with a limit on time.
        keys = tuple(self.layout_map)
        found = [path] if path in keys else _stock_patterns(keys).matching(path, [path])
        if len(found) > 1:
            raise LayoutError(
                f"{path} matches multiple keys of a Keras layout map: {found}. Let only one "
                "match, or use a kd.LayoutMap, where the first wins."
            )
        return found

    def _rules_for(self, weight: Weight) -> list[str]:
        found = self._matches(weight.path)
        if weight.bare_path in (None, weight.path):
            return found
        found += self._matches(weight.bare_path or "")
        return [key for key in self.layout_map if key in found]

    def _choose(self, keys: Sequence[str]) -> Choice | None:
        if not keys:
            return None
        self._use.decided.add(keys[0])
        return Choice(tuple(self.layout_map[keys[0]].axes), Decision(Decider.RULE, keys[0]))

    def _weight(self, weight: Weight) -> Choice | None:
        return self._choose(self._rules_for(weight))

    def _adapter(self, weight: Weight) -> Choice | None:
        return self._choose([key for key in self._rules_for(weight) if "lora" in key])

    def _output(self, key: str, path: str) -> Choice | None:
        return self._choose(self._matches(f"{path}/output", output=True))

    def _check(self, weights: Sequence[Weight], outputs: Sequence[str], whole: bool) -> None:
        matches = {weight.path: self._rules_for(weight) for weight in weights}
        matches |= {f"{path}/output": self._matches(f"{path}/output", True) for path in outputs}
        deciding = {keys[0] for keys in matches.values() if keys}
        decided, warned = self._use
        decided |= deciding
        keys = list(self.layout_map)
        if keys and is_catch_all(keys[-1]):
            keys.pop()
        for key in keys:
            if key in (deciding if whole else decided) or key in warned:
                continue
            taken = {path: found[0] for path, found in matches.items() if key in found}
            message = idle_rule_message(key, taken.values(), list(taken or matches))
            if not self._stock:
                raise LayoutError(message)
            warned.add(key)
            warnings.warn(message, stacklevel=2)


class _Parts(Distribution):
    """The distribution of a model made of some of a plan's layers. No weight moves."""

    def __init__(self, plan: Plan, is_default: bool) -> None:
        # A part is not cut again, so it has no virtual stages.
        options = dataclasses.replace(plan.options, pipeline_pieces=1)
        super().__init__(plan.mesh, options=options.keywords())
        self._plan, self.batch_axes, self._is_default = plan, plan.batch_axes, is_default

    def _roles(self) -> tuple[str, ...]:
        return self._plan.roles if isinstance(self.mesh, Pipelined) else ()

    def _annotated(self, weight: Weight, asked: Layout, current: Layout | None) -> Axes:
        return _with_planned_fsdp(self._plan, asked, current)


class Planned(Distribution):
    """A `Plan` given as `distribution=`."""

    def __init__(self, plan: Plan, is_default: bool = False) -> None:
        super().__init__(plan.mesh, options=plan.options.keywords())
        self._plan, self.batch_axes, self._is_default = plan, plan.batch_axes, is_default
        self._weights = {p.key: p for p in plan.placements if p.role == "weight"}
        self._stages = dict(plan.stages)
        self._parts = _Parts(plan, is_default)

    def _roles(self) -> tuple[str, ...]:
        return self._plan.roles

    def _options(self) -> Options:
        return self._plan.options

    def _weight(self, weight: Weight) -> Choice | None:
        if weight.key is None:
            return None
        planned = self._weights.get(weight.key)
        if planned is None or planned.shape != weight.shape:
            there = "nothing" if planned is None else f"{planned.path} {planned.shape}"
            raise LayoutError(
                f"the plan does not fit this model: in the place of {weight.path} {weight.shape} "
                f"it has {there}. Make a plan for this model with kd.plan()."
            )
        return Choice(planned.layout.axes, planned.decision, may_pad=True)

    def _stage(self, key: str | None) -> Stage | None:
        if key is None or not (self._stages and isinstance(self.mesh, Pipelined)):
            return None
        return Stage(self.mesh, find(self._stages, key) or 0)

    def _adapter(self, weight: Weight) -> Choice | None:
        return self._weight(weight) if weight.key in self._weights else None

    def _annotated(self, weight: Weight, asked: Layout, current: Layout | None) -> Axes:
        planned = self._weights.get(weight.key or "")
        return _with_planned_fsdp(self._plan, asked, planned.layout if planned else None)

    def _kept(self, weight: Weight, layout: Layout | None) -> Placement | None:
        """The plan's line for a weight, unless an annotation has overruled it."""
        planned = self._weights.get(weight.key or "")
        if planned is None or layout is None:
            return None
        return planned if on_mesh(planned.layout, layout.mesh).axes == layout.axes else None

    def _slots(self, weight: Weight, layout: Layout | None = None) -> Choice | None:
        planned = self._kept(weight, layout)
        if planned is None or planned.slots is None:
            return None
        return Choice(planned.slots.axes, planned.decision, may_pad=True)

    def _gradient(self, weight: Weight, layout: Layout) -> Axes | None:
        planned = self._kept(weight, layout)
        return planned.gradient.axes if planned and planned.gradient else None

    def _compute(self, weight: Weight, layout: Layout, decider: Decider) -> Axes | None:
        planned = self._kept(weight, layout)
        return planned.compute.axes if planned and planned.compute else None

    def _finish(self, plan: Plan, is_built: bool) -> Plan:
        given, annotated = self._plan, dict(plan.outputs)
        for key in (*dict(given.outputs), *given.remat):
            if is_built and layer_of(key) not in plan.layer_paths:
                raise LayoutError(
                    f'the plan does not fit this model, which has no layer at "{key}". Make a plan '
                    "for this model with kd.plan()."
                )
        others = [(key, axes) for key, axes in given.outputs if layer_of(key) not in annotated]
        return dataclasses.replace(
            plan,
            outputs=(*plan.outputs, *others),
            remat=given.remat,
            stages=given.stages,
            memory_limit=given.memory_limit,
            estimate=given.own_estimate,
        )

    def _for_parts(self) -> Distribution:
        return self._parts

    def _check(self, weights: Sequence[Weight], outputs: Sequence[str], whole: bool) -> None:
        missing = self._weights.keys() - {weight.key for weight in weights}
        if missing and whole:
            paths = ", ".join(sorted(self._weights[key].path for key in missing)[:5])
            raise LayoutError(
                f"the plan does not fit this model, which lacks {paths}. Make a plan for this "
                "model with kd.plan()."
            )


def names_only(layout: Layout, names: Collection[str]) -> bool:
    """Whether `layout` names a mesh axis, and none but these."""
    named = {name for axis in layout.axes for name in names_in(axis)}
    return bool(named) and named.issubset(names)


def _with_planned_fsdp(plan: Plan, asked: Layout, planned: Layout | None) -> Axes:
    """Return the planned axes if they only add FSDP's to a tensor-parallel annotation's."""
    if planned is None or not names_only(asked, plan.axes_for(TENSOR)):
        return asked.axes
    fsdp = plan.axes_for(*SPLIT_STATE)
    rest = [[name for name in names_in(axis) if name not in fsdp] for axis in planned.axes]
    return planned.axes if Layout(rest, planned.mesh).axes == asked.axes else asked.axes


def resolve(distribution: DistributionLike) -> Distribution:
    """One of our distributions, for anything accepted as `distribution=`."""
    if isinstance(distribution, Distribution):
        return distribution
    if isinstance(distribution, Plan):
        return Planned(distribution)
    if isinstance(distribution, keras.distribution.ModelParallel):
        return ModelParallel(_compat.stock_layout_map(distribution), distribution.batch_dim_name)
    if isinstance(distribution, keras.distribution.DataParallel):
        return Distribution(distribution.device_mesh, distribution.batch_dim_name)
    raise TypeError(
        "distribution= takes kd.DataParallel(), kd.ModelParallel(layout_map), kd.FullySharded(), "
        "kd.HybridParallel(...), kd.AutoParallel(), a kd.Plan or a keras.distribution object; got "
        f"{distribution!r}."
    )


def _from_stock_mesh(mesh: Any) -> Mesh:
    return Mesh(dict(zip(mesh.axis_names, mesh.shape, strict=True)), mesh.devices)
