"""Distributions: policies that give each weight a layout."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras

from .. import _compat, backends
from ..sharding import Axes, Layout, LayoutError, LayoutMap, Mesh, Placement, Plan, native
from ..sharding.layout import Shape
from ..sharding.layout_map import idle_rule_message, is_catch_all
from ..sharding.mesh import usual_batch_axis
from ..sharding.patterns import Patterns
from ..sharding.plan import layer_of

# FullySharded pads a weight that no dimension divides, if it has at least this many values.
MIN_PADDED_SIZE = 1024


class Weight(NamedTuple):
    """What a distribution may know of a weight. `key` is unknown while the model is being built."""

    key: str | None
    path: str
    shape: Shape
    # The path without the prefix of a namespace.
    bare_path: str | None = None


class Choice(NamedTuple):
    axes: Axes
    source: str
    may_pad: bool = False


class _Scope(threading.local):
    distribution: Distribution | None = None


active = _Scope()


class Distribution:
    """The base of all distributions. On its own, it replicates every weight.

    With `remat`, the backward pass recomputes what lies inside each of the model's blocks.
    """

    sequence_parallel = False
    reduce_dtype: str | None = None

    # Whether the layouts only serve until there is a plan, so that annotations don't count yet.
    _provisional = False
    # Whether the library made it up. Annotations were then written for some other mesh.
    _is_default = False

    def __init__(
        self, mesh: Mesh | None, batch_axis: str | None = None, *, remat: bool = False
    ) -> None:
        backends.current()
        self.remat = _flag("remat", remat)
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
        """Weights made inside are born sharded, and models made inside keep this distribution."""
        backends.current().owners(self.mesh)
        outer, active.distribution = active.distribution, self
        try:
            yield self
        finally:
            active.distribution = outer

    def _as_default(self) -> Self:
        """Mark a new distribution, and the one for its parts, as not the user's."""
        self._is_default = self._for_parts()._is_default = True
        return self

    def _weight(self, weight: Weight) -> Choice | None:
        return None

    def _adapter(self, weight: Weight) -> Choice | None:
        """A choice for a LoRA adapter, which otherwise follows its kernel."""
        return self._weight(weight)

    def _slots(self, weight: Weight, layout: Layout | None = None) -> Choice | None:
        """A choice for the optimizer's state of a weight that has `layout`."""
        return None

    def _gradient(self, weight: Weight, layout: Layout) -> Axes | None:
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


class DataParallel(Distribution):
    """Every device holds all the weights and takes a share of each batch."""

    def __init__(self, mesh: Mesh | None = None, *, remat: bool = False) -> None:
        super().__init__(mesh, remat=remat)


class FullySharded(Distribution):
    """Data parallelism over all the mesh's devices, with the state split among them (ZeRO).

    Stage 1 splits the optimizer's state, stage 2 the gradients too, and stage 3 the weights too.
    `reduce_dtype="bfloat16"` halves what the devices send to add up float32 gradients.
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        stage: int = 3,
        *,
        remat: bool = False,
        reduce_dtype: str | None = None,
    ) -> None:
        super().__init__(mesh, remat=remat)
        if reduce_dtype not in (None, "bfloat16"):
            raise ValueError(f'reduce_dtype is "bfloat16" or None; got {reduce_dtype!r}.')
        self.reduce_dtype = reduce_dtype
        if stage not in (1, 2, 3):
            raise ValueError(
                f"stage is 1 (slots), 2 (and gradients) or 3 (and weights); got {stage!r}."
            )
        self.stage = stage
        others = (name for name in self.mesh.axis_names if name not in self.batch_axes)
        self.batch_axes = (*self.batch_axes, *others)

    def _weight(self, weight: Weight) -> Choice | None:
        return self._slots(weight) if self.stage == 3 else None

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
            return Choice((None,) * len(shape), "FullySharded (too small)")
        longest = max(candidates, key=shape.__getitem__)
        axes = [names if dim == longest else None for dim in range(len(shape))]
        return Choice(Layout(axes, self.mesh).axes, "FullySharded", may_pad=True)

    def _gradient(self, weight: Weight, layout: Layout) -> Axes | None:
        choice = self._slots(weight, layout) if self.stage > 1 else None
        return None if choice is None else choice.axes


class ModelParallel(Distribution):
    """Weights and outputs are split as a `LayoutMap` says, and batches over `batch_axis`.

    With `sequence_parallel`, the other axes split the sequence between tensor-parallel blocks.
    """

    def __init__(
        self,
        layout_map: LayoutMap,
        batch_axis: str | None = None,
        *,
        remat: bool = False,
        sequence_parallel: bool = False,
    ) -> None:
        self.sequence_parallel = _flag("sequence_parallel", sequence_parallel)
        self._stock = isinstance(layout_map, keras.distribution.LayoutMap)
        if not self._stock and not isinstance(layout_map, LayoutMap):
            raise LayoutError(
                f"ModelParallel needs kd.LayoutMap(mesh, rules); got a {type(layout_map).__name__}."
            )
        mesh = getattr(layout_map, "device_mesh" if self._stock else "mesh")
        super().__init__(mesh, batch_axis, remat=remat)
        self.layout_map = layout_map
        self._stock_keys = Patterns()
        self._decided: set[str] = set()
        self._warned: set[str] = set()

    def _matches(self, path: str, output: bool = False) -> list[str]:
        if not self._stock:
            return self.layout_map.matches(path, output=output)
        # Keras's own lookup, but with a limit on time.
        if list(self._stock_keys) != (keys := list(self.layout_map)):
            self._stock_keys = Patterns(keys)
        found = [path] if path in keys else self._stock_keys.matching(path, [path])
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
        self._decided.add(keys[0])
        return Choice(tuple(self.layout_map[keys[0]].axes), f'rule "{keys[0]}"')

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
        self._decided |= deciding
        keys = list(self.layout_map)
        if keys and is_catch_all(keys[-1]):
            keys.pop()
        for key in keys:
            if key in (deciding if whole else self._decided) or key in self._warned:
                continue
            taken = {path: found[0] for path, found in matches.items() if key in found}
            message = idle_rule_message(key, taken.values(), list(taken or matches))
            if not self._stock:
                raise LayoutError(message)
            self._warned.add(key)
            warnings.warn(message, stacklevel=2)


class _Planned(Distribution):
    """A `Plan` given as `distribution=`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.mesh)
        self.batch_axes = plan.batch_axes
        self._plan = plan
        self._weights = {p.key: p for p in plan.placements if p.role == "weight"}
        self._parts = Distribution(plan.mesh)
        self._parts.batch_axes = plan.batch_axes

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
        return Choice(planned.layout.axes, planned.source, may_pad=True)

    def _adapter(self, weight: Weight) -> Choice | None:
        return self._weight(weight) if weight.key in self._weights else None

    def _kept(self, weight: Weight, layout: Layout | None) -> Placement | None:
        """The plan's line for a weight, unless an annotation has overruled it."""
        planned = self._weights.get(weight.key or "")
        return planned if planned and layout and planned.layout.axes == layout.axes else None

    def _slots(self, weight: Weight, layout: Layout | None = None) -> Choice | None:
        planned = self._kept(weight, layout)
        return Choice(planned.slots.axes, "plan", True) if planned and planned.slots else None

    def _gradient(self, weight: Weight, layout: Layout) -> Axes | None:
        planned = self._kept(weight, layout)
        return planned.gradient.axes if planned and planned.gradient else None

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
            memory_limit=given.memory_limit,
            estimate=given.estimate,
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


def resolve(distribution: Any) -> Distribution:
    """One of our distributions, for anything accepted as `distribution=`."""
    if isinstance(distribution, Distribution):
        return distribution
    if isinstance(distribution, Plan):
        return _Planned(distribution)
    if isinstance(distribution, keras.distribution.ModelParallel):
        return ModelParallel(_compat.stock_layout_map(distribution), distribution.batch_dim_name)
    if isinstance(distribution, keras.distribution.DataParallel):
        return Distribution(distribution.device_mesh, distribution.batch_dim_name)
    raise TypeError(
        "distribution= takes kd.DataParallel(), kd.ModelParallel(layout_map), kd.FullySharded(), "
        f"kd.AutoParallel(), a kd.Plan or a keras.distribution object; got {distribution!r}."
    )


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is True or False; got {value!r}.")
    return value


def _from_stock_mesh(mesh: Any) -> Mesh:
    return Mesh(dict(zip(mesh.axis_names, mesh.shape, strict=True)), mesh.devices)
