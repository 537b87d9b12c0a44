"""`kd.plan`: where a distribution would put a model, and what a step would cost."""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import Any

import keras
import numpy as np

from .. import _compat, backends
from ..backends.aliases import ArrayLike, DistributionLike, Tree
from ..data import ragged, trees
from ..parallel import planning
from ..parallel.auto import devices, sizes
from ..parallel.auto.costing import Costing
from ..parallel.auto.distribution import AutoParallel, own_plans
from ..parallel.auto.fitting import Fitter
from ..parallel.distributions import resolve
from ..planner.problem import Problem
from ..planner.profiles import DeviceProfile
from ..sharding import Plan
from ..sharding.records import layer_of
from ..variables import heap
from ..variables.structure import walk
from . import building, micro_batches, targets, tracing
from .api import inherited_session, require_model
from .compiler import Given, Task
from .session import Session, session_of


@heap.collected_rarely()
def plan(
    model: keras.Model,
    distribution: DistributionLike = None,
    data: Tree = None,
    *,
    profile: DeviceProfile | str | None = None,
    compile_for: str | None = None,
) -> Plan:
    """Say where a distribution would put a model's state. It needs neither values nor devices.

    Args:
        model: A `keras.Model`.
        distribution: By default the one in use, whose plan without `data` is the one that runs.
        data: One global batch such as `(x, y)`, of arrays or `keras.KerasTensor`s. It builds an
            unbuilt model, and gives the plan an estimate.
        profile: The `DeviceProfile` of that estimate, or its name. An `AutoParallel` has its own.
        compile_for: "a100", "h100", "h200" or "b200". The step on `data` is compiled for as many of
            these GPUs as the mesh has, on hosts of the profile's `devices_per_host`, and the plan
            has the compiler's figures. It needs the JAX backend and the `cuda` extra, but no GPU.

    Returns:
        A `Plan`.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    batch = keras.KerasTensor((64, 8)), keras.KerasTensor((64, 4))
    print(kd.plan(model, kd.FullySharded(), batch, profile="h100").summary())
    ```
    """
    require_model(model)
    session = session_of(model) or inherited_session(model)
    if session is None and distribution is None:
        raise ValueError(f"{model.name} is not distributed. Call kd.plan(model, distribution).")
    chosen = session.distribution if session and distribution is None else resolve(distribution)
    gpu = None if compile_for is None else backends.current().check_target(compile_for)
    if gpu and data is None:
        raise ValueError("compile_for compiles a step. Pass one batch as data=(x, y).")
    if profile is not None and isinstance(chosen, AutoParallel):
        raise ValueError(
            "AutoParallel plans for its own profile. Give it AutoParallel(profile=...)."
        )
    if data is not None:
        data = step_batch(model, data)
        _build(model, session, data)
    if not _compat.has_weights_or_needs_none(model):
        raise ValueError(f"{model.name} has no weights yet. Pass one batch as data=(x, y).")

    given = None if data is None else step_for(model, data)
    if isinstance(chosen, AutoParallel) and given is not None:
        return _automatic(model, chosen, given, gpu)
    if session and chosen is session.distribution:
        found = session.next_plan(afresh=distribution is not None)
    elif isinstance(chosen, AutoParallel):
        raise ValueError("AutoParallel plans from a step. Pass one batch as data=(x, y).")
    else:
        found = planning.make_plan(walk(model), chosen, backends.current().engines[0])
    if given is None:
        return found
    costs = devices.profile_for(gpu if profile is None else profile)
    is_here = profile is None and gpu is None
    with targets.as_on(gpu, found.mesh.size, costs):
        costing = _costing(_trace(model, given, found), costs, is_here)
        found = sizes.completed(found, walk(model), costing, chosen._options().finds_remat)
        found = costing.estimated(found)
        if not found.options.fits_within or found.engine != "xla":
            return targets.compiled(model, found, given, chosen._is_default) if gpu else found
        limit = devices.limit_of(found.options.fits_within, costs, not is_here, is_here)
        return _fitted(Fitter(found, costing, limit), model, given, gpu, chosen._is_default)


def _automatic(model: keras.Model, auto: AutoParallel, given: Given, gpu: str | None) -> Plan:
    is_for_these = auto._profile is None or auto.profile.name == devices.profile_for(None).name
    if gpu and auto._profile is None:
        auto = copy.copy(auto)
        auto.profile = devices.profile_for(gpu)
    limit = auto._limit(is_here := is_for_these and not gpu)
    own = own_plans(auto, walk(model), backends.current().engines[0])[0]
    with targets.as_on(gpu, auto.mesh.size, auto.profile):
        problem = _trace(model, given, dataclasses.replace(own, options=auto._options()))
        contest = sizes.Contest(auto, walk(model), _costing(problem, auto.profile, is_here), limit)
        return _fitted(contest, model, given, gpu, auto._is_default)


def _costing(problem: Problem, profile: DeviceProfile, is_here: bool) -> Costing:
    return Costing(problem, profile, devices.host_limit() if is_here else math.inf)


def _fitted(
    search: Fitter | sizes.Contest,
    model: keras.Model,
    given: Given,
    gpu: str | None,
    is_default: bool,
) -> Plan:
    """Return the first plan within the search's limit: by the compiler, if there is a `gpu`."""
    found = search.best(checked=gpu is not None)
    while gpu:
        try:
            found = targets.compiled(model, found, given, is_default)
        except micro_batches.Indivisible:
            if (other := search.without_parts()) is None:
                raise
            found = other
            continue
        assert found.compiled is not None
        if (needed := found.compiled.memory_bytes or 0) <= search.limit:
            break
        found = search.smaller(needed, found.compiled.working_bytes or 0)
    return found


def step_batch(model: keras.Model, data: Tree) -> tuple[Any, ...]:
    """The batch as `fit` would hand it to the step."""

    def zeros(leaf: ArrayLike) -> Any:
        if not isinstance(leaf, keras.KerasTensor):
            return leaf
        if None in leaf.shape:
            raise ValueError(f"a batch needs every size, but one of its shapes is {leaf.shape}.")
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    if _compat.is_tf_dataset(data) or isinstance(data, keras.utils.PyDataset):
        raise ValueError("data= is one batch such as (x, y). Pass the dataset's first.")
    is_text = isinstance(data, list) and all(isinstance(item, str) for item in data)
    parts = keras.utils.unpack_x_y_sample_weight((data,) if is_text else data)
    if getattr(model, "preprocessor", None) is not None:  # KerasHub
        parts = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(*parts))
    parts = ragged.Padder(model)(parts[0]), *parts[1:]
    parts = keras.tree.map_structure(zeros, parts, none_is_leaf=False)
    return tuple(parts[: 3 if parts[2] is not None else 2 if parts[1] is not None else 1])


def _build(model: keras.Model, session: Session | None, batch: tuple[Any, ...]) -> None:
    if not any(map(_compat.may_add_weights, walk(model).layers.values())):
        return
    if session is not None:
        building.build_layers(session, batch[:1], {})
        return
    with _compat.pending_hidden():
        _compat.build_layers(model, building.symbolic(batch[0]))
        if not _compat.in_stateless_scope():
            _compat.initialize_pending()


def step_for(model: keras.Model, batch: tuple[Any, ...]) -> Given:
    """Return the train step, or the predict step if there is no optimizer or no labels."""
    backend = backends.current()
    is_stock = not building.has_custom_step(model, "train")
    lacks_labels = len(batch) == 1 and is_stock and getattr(model, "loss", None) is not None
    kind = "train" if model.compiled and model.optimizer and not lacks_labels else "predict"
    with _compat.outside_stateless_scope():
        if kind == "train" and (is_stock or backend.builds_before_stepping):
            with _compat.pending_hidden():
                _compat.build_loss_and_metrics(model, building.symbolic(batch))
        task = Task(kind, lambda data: backend.step(model, kind, data))
        return task, *trees.split(
            batch if len(batch) > 1 or isinstance(batch[0], list | tuple) else batch[0],
            trees.to_host,
        )


def _trace(model: keras.Model, given: Given, own: Plan) -> Problem:
    laid_out = {layer_of(key) for key, _ in own.outputs}
    with _compat.outside_stateless_scope():
        count, parts = own.mesh.size // own.schedule.stages, micro_batches.count_of(own)
        return tracing.trace_step(model, given, own.engine, laid_out, count, parts)
