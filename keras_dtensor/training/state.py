"""A distributed model's state: its plan, and its variables placed as that says."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from .. import _compat, backends
from ..backends import pool
from ..backends.protocols import Program
from ..parallel import pipeline, planning, tensor
from ..parallel.auto.costing import blocks_of
from ..parallel.auto.distribution import AutoParallel
from ..parallel.auto.replanning import STEPS, Replanner
from ..parallel.auto.saving import Saver
from ..parallel.distributions import Distribution
from ..planner.problem import Problem
from ..sharding import LayoutError, Plan
from ..sharding.records import layer_of
from ..sharding.stages import Stages
from ..variables import annotating, scopes
from ..variables import variable as variables
from ..variables.structure import Structure, unlisted_variables, walk
from ..variables.variable import ORIGIN, OWN_AXES, is_sharded
from . import hosts, micro_batches, tracing
from .compiler import Given


class InferenceState(NamedTuple):
    """What a step depends on that neither trains nor logs: the plan and the facts, for weights."""

    plan: Plan
    facts: list[object]

    @classmethod
    def of(cls, plan: Plan, structure: Structure) -> InferenceState:
        roles = "weight", "seed"
        placements = tuple(p for p in plan.placements if p.role in roles)
        own = dataclasses.replace(plan.with_remat(()), placements=placements, estimate=None)
        entries = [entry for entry in structure.entries if entry.role in roles]
        return cls(own, _facts(Structure(entries, structure.layers)))

    def is_same_as(self, other: InferenceState) -> bool:
        return self.plan == other.plan and _same(self.facts, other.facts)

    def has_all(self, cells: Iterable[object]) -> bool:
        return set(map(id, self.facts)).issuperset(map(id, cells))


class ModelState:
    """Makes a model's plan, and keeps its variables placed as that says.

    `whole` is false if the distribution may be meant for a larger model.
    """

    # Set by the first `place`.
    plan: Plan
    for_inference: InferenceState

    def __init__(self, model: keras.Model, distribution: Distribution, whole: bool) -> None:
        self.model, self.distribution, self.whole = model, distribution, whole
        self.engine = backends.current().engines[0]
        self.structure = Structure()
        self._replanner: Replanner | None = None
        self._facts: list[object] = []
        self._traced = False
        # The layer calls to recompute between, once a trace has found them.
        self._blocks: tuple[str, ...] | None = None
        # What traces have told of tensor parallelism, and under which distribution.
        self._splits: tuple[Distribution | None, tensor.Splits] = None, {}
        # Where a trace has cut the pipeline, under which distribution, and whether that is final.
        self._stages: tuple[Distribution | None, Stages, bool] = None, (), False
        self._saver = Saver()
        _states.add(self)

    @property
    def running_plan(self) -> Plan:
        """The plan, for the engine that a step may have had to fall back to."""
        return dataclasses.replace(self.plan, engine=self.engine)

    def give(self, distribution: Distribution, whole: bool) -> None:
        """Take another distribution, without moving yet."""
        self.distribution, self.whole, self._facts = distribution, whole, []

    def is_current(self, structure: Structure) -> bool:
        """Whether no variable was added, frozen or moved since the last `place`."""
        return _same(_facts(structure), self._facts)

    def policy(self, structure: Structure, distribution: Distribution) -> Distribution:
        """What decides the layouts: `distribution`, or the plan that it has led to."""
        replanner = self._replanner_of(distribution)
        return replanner.policy(structure) if replanner else distribution

    def make_plan(self, structure: Structure, distribution: Distribution, whole: bool) -> Plan:
        plan = self._as_asked(structure, distribution, whole)
        fitter = self._saver.fitter(structure, distribution)
        return fitter.applied(plan) if fitter else plan

    def _as_asked(self, structure: Structure, distribution: Distribution, whole: bool) -> Plan:
        """The plan without the options that a `memory_limit` has led to."""
        policy = self.policy(structure, distribution)
        whole = whole or policy is not distribution
        plan = planning.make_plan(structure, policy, self.engine, whole=whole, traced=self._traced)
        if plan.options.finds_layouts and self._splits[0] is distribution:
            plan = tensor.derived(plan, structure, self._splits[1])
        if self._stages[0] is distribution:
            plan = pipeline.staged(plan, structure, self._stages[1])
        return plan.with_remat(self._blocks) if distribution._options().finds_remat else plan

    def place(self, structure: Structure, distribution: Distribution, whole: bool) -> bool:
        """Plan and move, and return whether anything changed. A refused plan changes nothing."""
        distribution._check_devices()
        plan = self.make_plan(structure, distribution, whole)
        for_parts = self.policy(structure, distribution)._for_parts()
        hosts.agree_on(plan)
        self.distribution, self.whole = distribution, whole
        for entry, placement in zip(structure.entries, plan.placements, strict=True):
            with uninterrupted(), pool.within(plan.options.ceiling):
                variables.move(entry.variable, placement.layout)
                setattr(entry.variable, ORIGIN, planning.Origin(for_parts, placement.decision))
        release_unlisted(structure)
        _compat.prune_pending()
        changed = not self.is_current(structure) or plan != self.plan
        self.plan, self.structure, self._facts = plan, structure, _facts(structure)
        self.for_inference = InferenceState.of(plan, structure)
        return changed

    def place_what_a_trace_built(self) -> bool:
        """Place the variables that a trace made. Returns whether the trace is now out of date."""
        structure = walk(self.model)
        if self._traced and self.is_current(structure):
            return False
        cells = [vars(entry.variable).get("cell") for entry in structure.entries]
        before, self._traced = self.plan, True
        self.place(structure, self.distribution, self.whole)
        moved = not _same(cells, [entry.variable.cell for entry in structure.entries])
        return moved or (before.outputs, before.options) != (self.plan.outputs, self.plan.options)

    def trace_step(self, given: Given, laid_out: Collection[str], parts: int = 1) -> Problem:
        with self.policy(self.structure, self.distribution).scope():
            devices = self.plan.mesh.size // self.plan.schedule.stages
            return tracing.trace_step(self.model, given, self.engine, laid_out, devices, parts)

    def learn(self, given: Given) -> bool:
        """Find what the plan needs a trace of this step for. Returns whether there was any."""
        traced = functools.cache(lambda: self.trace_step(given, ()))
        finders = self._find_blocks, self._find_splits, self._find_stages
        return any([find(given, traced) for find in finders])

    def _find_blocks(self, given: Given, traced: Callable[[], Problem]) -> bool:
        """Find what to recompute, if that is asked for. Returns whether it was."""
        if is_due := self.distribution._options().finds_remat and given[0].name == "train":
            self._blocks, graph = blocks_of(traced()), traced().graph
            if graph.has_loops and not self._blocks:
                warnings.warn(
                    "remat=True finds nothing to recompute, since it does not look inside a "
                    "compiled loop. Write the loop in Python, or wrap its body in keras.remat.",
                    stacklevel=2,
                )
        return is_due

    def _find_splits(self, given: Given, traced: Callable[[], Problem]) -> bool:
        """Find the tensor-parallel layouts, if any wait for a trace. Returns whether they did."""
        if is_due := self.plan.options.finds_layouts:
            found = tensor.splits(self.plan, traced(), given[0].name in STEPS)
            known = self._splits[1] if self._splits[0] is self.distribution else {}
            self._splits = self.distribution, {**found, **known}
        return is_due

    def _find_stages(self, given: Given, traced: Callable[[], Problem]) -> bool:
        """Cut the pipeline, if that waits for a trace. Returns whether it did.

        A call may run only a part of the model, so the first of `STEPS` cuts it again.
        """
        is_final, (under, _, was_final) = given[0].name in STEPS, self._stages
        again = under is self.distribution and is_final and not was_final
        if is_due := self.plan.options.finds_stages or again:
            found = pipeline.cut(self.plan, traced(), self.distribution._options().finds_remat)
            self._stages = self.distribution, found, is_final
        return is_due

    def replan(self, given: Given) -> bool:
        """Let an `AutoParallel` plan for this step, if that is due. Returns whether it has."""
        auto, step, arrays = self.distribution, given[0].name, given[2]
        if not isinstance(auto, AutoParallel):
            return False
        replanner = self._replanner_of(auto) or Replanner(auto)
        if is_due := replanner.is_due(self.structure, step, arrays):
            laid_out = replanner.laid_out(self.structure, self.engine)
            asked = dataclasses.replace(self.plan, options=auto._options())
            problem = self.trace_step(given, laid_out, micro_batches.count_of(asked))
            replanner.start(walk(self.model), step, arrays, problem)
            self._replanner = replanner
        return is_due

    def shrink(self, given: Given, step: Program, is_first: bool) -> bool:
        """Hold a compiled step against the memory limit. Returns whether the plan is now smaller.

        The step `is_first` unless the last call has led to it.
        """
        memory = step.memory_bytes() or 0, step.temporary_bytes() or 0
        if self.plan.options.fits_within:
            return self._save_memory(given, memory, is_first)
        replanner = self._replanner_of(self.distribution)
        if replanner is None or replanner.compiled(given[0].name, *memory):
            return replanner is not None
        self.plan = dataclasses.replace(self.plan, estimate=replanner.estimate)
        return False

    def _save_memory(self, given: Given, memory: tuple[int, int], is_first: bool) -> bool:
        def asked() -> tuple[Plan, Problem]:
            plan = self._as_asked(self.structure, self.distribution, self.whole)
            return plan, self.trace_step(given, {layer_of(key) for key, _ in plan.outputs})

        try:
            return self._saver.compiled(self.structure, self.distribution, memory, asked, is_first)
        except LayoutError:
            self.give(self.distribution, self.whole)  # a smaller batch may need none of it
            raise

    def drop_parts(self) -> bool:
        """Plan again without micro-batches, if they were the planner's idea. Returns if it did."""
        if fitter := self._saver.fitter(self.structure, self.distribution):
            return fitter.without_parts() is not None
        replanner = self._replanner_of(self.distribution)
        return replanner is not None and replanner.without_parts()

    def _replanner_of(self, distribution: Distribution) -> Replanner | None:
        return self._replanner if self._replanner and self._replanner.serves(distribution) else None


_states: weakref.WeakSet[ModelState] = weakref.WeakSet()


def release_unlisted(structure: Structure) -> None:
    """Take off its mesh what was made in a scope and is in no plan, so that it suits any mesh."""
    sharded = [
        v for v in unlisted_variables(structure) if is_sharded(v) and not hasattr(v, OWN_AXES)
    ]
    planned = {id(e.variable) for s in _states for e in s.structure.entries} if sharded else ()
    for variable in sharded:
        if id(variable) not in planned:
            variables.make_plain(variable).retire()


def _facts(structure: Structure) -> list[object]:
    """List everything that a plan or a trace depends on, to be compared by identity."""
    facts: list[object] = []
    for entry in structure.entries:
        variable = entry.variable
        facts += [variable, variable.trainable, variable.cell if is_sharded(variable) else None]
    for layer in structure.layers.values():
        facts += [layer, layer.trainable, annotating.layouts_of(layer) or None, scopes.of(layer)]
        facts.append(_compat.own_dtype_policy(layer))
    return facts


def _same(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back while state is between its old and its new arrays."""
    handler = _compat.get_signal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    _compat.set_signal(signal.SIGINT, lambda *args: held.append(args))
    try:
        yield
    finally:
        _compat.set_signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
