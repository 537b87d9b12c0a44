"""One distributed model: joins its state to the steps that are compiled for it."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Hashable

import keras

from .. import _compat, backends, cluster, context
from ..backends import progress
from ..backends.aliases import Function, Tree
from ..backends.protocols import Result
from ..backends.tensors import off_mesh
from ..context import Local
from ..data import keys, sample, trees
from ..data.rows import Comparison
from ..lora import switch
from ..parallel.auto.replanning import STEPS
from ..parallel.distributions import Distribution
from ..sharding import EngineError, LayoutError, Plan
from ..sharding.sizes import show_bytes
from ..variables import heap, scopes
from ..variables.structure import walk
from . import compiler, retracing
from .compiler import Compiled, Given, Task
from .micro_batches import Indivisible
from .state import ModelState, uninterrupted

_SESSION = "_dtensor_session"
_INFERENCE = "predict", "generate", "call"

# While this is true, every model runs stock code.
suspended = Local(False)
# Each gives the attributes that take the place of some models' methods while they are distributed.
overrides: list[Callable[[keras.Model], dict[str, Function]]] = []


class PendingStep:
    """A step whose batch is on its way to the devices."""

    # When fetching and sending the batch began and ended.
    fetched = 0.0, 0.0

    def __init__(self, session: Session, task: Task, data: Tree, comparison: Comparison) -> None:
        self._session = session
        skeleton, arrays = trees.split(data, trees.to_host, task.masks)
        self.given: Given = task, skeleton, comparison.check(arrays)
        self._bind()

    def _bind(self) -> None:
        self.compiled = self._session.compiled(self.given)
        self._generation = self._session.generation
        self._run = self.compiled.program.bind(self.given[2])

    def run(self) -> tuple[trees.Skeleton, Result]:
        if self.compiled.captures.are_outdated():
            self._session.forget_programs()
        if self._generation != self._session.generation:
            self._bind()
        cluster.announce(f"a {self.compiled.name} step")
        with uninterrupted():
            self.compiled.captures.load()
            result = self._run()
            self.compiled.captures.store()
        return self.compiled.outputs, result


class Session:
    """Decides when to plan again, and when a compiled step may be used again."""

    def __init__(self, model: keras.Model, distribution: Distribution, whole: bool) -> None:
        self.model, self.state = model, ModelState(model, distribution, whole)
        self.programs: dict[Hashable, Compiled] = {}
        # Counts the times that the compiled steps were dropped.
        self.generation = 0
        # The validation data of the `fit` under way.
        self.validation: _compat.Epochs | None = None
        self._backend = backends.current()
        self._trainables = retracing.Trainables()
        _sessions.add(self)

    @property
    def distribution(self) -> Distribution:
        return self.state.distribution

    def next_plan(self, afresh: bool = False) -> Plan:
        """The plan of the next step. Nothing moves, so one process may ask for it alone.

        With `afresh`, it is the plan that passing the same distribution again would give.
        """
        state, structure = self.state, walk(self.model)
        if afresh or not state.is_current(structure):
            plan = state.make_plan(structure, state.distribution, state.whole)
        else:
            plan = state.running_plan
        replicated = {op for c in self.programs.values() for op in c.program.replicated}
        plan = dataclasses.replace(plan, replicated=tuple(sorted(replicated)))
        if self.programs and state.is_current(structure) and plan == state.plan:
            return plan.with_compiled(max(self.programs.values(), key=_weight).report)
        return plan

    def use(self, distribution: Distribution, whole: bool) -> None:
        """Plan for `distribution` and move there. If the plan is refused, nothing changes."""
        before = self.state.for_inference if self.programs else None
        if self.state.place(walk(self.model), distribution, whole):
            kept = {key: x for key, x in self.programs.items() if x.name in _INFERENCE}
            self.forget_programs()
            # Training adds slots, metrics and marks for remat, which these steps don't depend on.
            if before and before.is_same_as(now := self.state.for_inference):
                self.programs |= {k: x for k, x in kept.items() if now.has_all(x.program.cells)}
        self._attach_parts()

    def refresh(self) -> None:
        """Plan again if variables were added, frozen or moved since the last time."""
        if self._backend is not backends.current():
            self._backend, self.state.engine = backends.current(), backends.current().engines[0]
        if retracing.is_requested(self.model):
            self.start_afresh()
        if not self.state.is_current(walk(self.model)):
            self._plan_again()
        elif any(cell.retired for c in self.programs.values() for cell in c.program.cells):
            self.forget_programs()

    def forget_programs(self) -> None:
        self.programs.clear()
        self.generation += 1

    def start_afresh(self) -> None:
        """Trace every step again, as Keras does after `compile`."""
        self.forget_programs()
        self._trainables = retracing.Trainables()
        retracing.acknowledge(self.model)

    def run(self, task: Task, data: Tree) -> tuple[trees.Skeleton, Result]:
        with off_mesh():
            outputs, result = PendingStep(self, task, data, Comparison(self.distribution)).run()
        result.check()
        return outputs, result

    def compiled(self, given: Given) -> Compiled:
        task, skeleton, arrays = given
        specs = tuple((array.shape, array.dtype) for array in arrays)
        arguments, settings = skeleton.key(), self._backend.trace_settings()
        key = task.name, task.variant, arguments, specs, scopes.current(), settings, switch.key()
        compiled = self.programs.get(key)
        is_current = compiled is not None and compiled.attributes == self._attributes(task)
        if compiled and is_current and sample.is_within(compiled.bounds, arrays):
            return compiled
        with progress.starting(task.name):
            compiled = self.plan_and_compile(given)
            first = compiled
            while self._needs_smaller_plan(given, compiled, compiled is first):  # this is bounded
                self._plan_again()
                compiled = self.compile(given)
        self._check_device(compiled)
        compiler.check_short_batch(compiled, self.programs.values())
        if cluster.size() > 1:  # this also keeps a slow compile from timing a collective out
            cluster.agree(
                f"what a {task.name} step computes",
                {"its checksum": compiled.program.fingerprint()},
                "Give every process the same layers, loss, metrics and optimizer settings.",
            )
        if arguments is None:
            warnings.warn(
                "An argument can't be pickled, so nothing tells whether it has changed, and each "
                "call compiles anew. Pass arrays, numbers and strings, or objects made of them.",
                stacklevel=2,
            )
        else:
            compiled.attributes, self.programs[key] = self._attributes(task), compiled
        return compiled

    def _attributes(self, task: Task) -> Hashable:
        """Stock Keras runs `model(x)` eagerly, so there a changed attribute counts at once."""
        layers = self.state.structure.layers
        return keys.of_attributes(layers.values()) if task.name == "call" else None

    def _plan_again(self) -> None:
        self.use(self.distribution, self.state.whole)

    def _attach_parts(self) -> None:
        structure = self.state.structure
        for_parts = self.state.policy(structure, self.distribution)._for_parts()
        for layer in structure.layers.values():
            if isinstance(layer, keras.Model) and layer is not self.model:
                attach(layer, for_parts, whole=False)

    @heap.collected_rarely()
    def plan_and_compile(self, given: Given) -> Compiled:
        """Complete the plan from a trace of the step, and compile that. Nothing is kept."""
        for decide in (self.state.learn, self.state.replan):
            if decide(given):
                self._plan_again()
        if given[0].name == "train":
            self._trainables.check(self.model)
        compiled = self.compile(given)
        if is_outdated := self.state.place_what_a_trace_built():
            self.forget_programs()
        self._attach_parts()
        if is_outdated or compiled.captures.needs_another_trace:
            compiled = self.compile(given)
        return compiled

    def compile(self, given: Given) -> Compiled:
        """Compile a step by the plan as it is, or by the next best if it can't run that."""
        state, last = self.state, self._backend.engines[-1]

        def attempt() -> Compiled:
            try:
                with state.policy(state.structure, state.distribution).scope():  # for new variables
                    return compiler.compile_step(state.running_plan, state.structure, given)
            except Indivisible:
                if not state.drop_parts():
                    raise
                self._plan_again()
            except EngineError as error:
                if state.engine == last:
                    raise
                state.engine = last
                self.forget_programs()
                warnings.warn(f"Using the {last} engine, because {error}", stacklevel=2)
            raise context.Retrace

        return context.retracing(attempt)

    def _check_device(self, compiled: Compiled) -> None:
        """Refuse a step that the compiler says can't fit, since its failure may lose the state."""
        there = compiled.capacity
        if there and (needed := compiled.program.memory_bytes() or 0) > there:
            is_open = compiled.name in STEPS and not self.state.plan.options.fits_within
            remedy = 'Give the distribution memory_limit="auto", or use' if is_open else "Use"
            raise LayoutError(
                f"a {compiled.name} step needs {show_bytes(needed)} per device, and the "
                f"{compiled.device} offers {show_bytes(there)}. The model is unchanged. {remedy} a "
                "smaller batch or more devices."
            )

    def _needs_smaller_plan(self, given: Given, compiled: Compiled, is_first: bool) -> bool:
        """Raises if the step is over the memory limit, and no other plan can be made."""
        plan, step = self.state.plan, compiled.name
        is_limited = step in STEPS and (plan.memory_limit or plan.options.fits_within)
        if not is_limited or (needed := compiled.program.memory_bytes()) is None:
            return False
        if self.state.shrink(given, compiled.program, is_first):
            return True
        if (limit := plan.memory_limit) and needed > limit and not plan.options.fits_within:
            raise LayoutError(
                f"a {step} step on {compiled.batch.rows} rows needs {show_bytes(needed)} per "
                f"device, and the plan's memory_limit is {show_bytes(limit)}. Use a smaller batch, "
                "raise the limit, or let a new kd.AutoParallel plan for this step."
            )
        return False


def _weight(compiled: Compiled) -> tuple[int, int, int]:
    """A plan shows the training step if there is one, on the batch that needs the most."""
    rank = STEPS.index(compiled.name) if compiled.name in STEPS else -1
    return rank, compiled.program.memory_bytes() or 0, compiled.batch.rows or 0


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def forget_all_programs() -> None:
    for session in _sessions:
        session.forget_programs()
        if session_of(session.model) is session:
            retracing.request(session.model)


def session_of(model: keras.Model) -> Session | None:
    return None if suspended.value else vars(model).get(_SESSION)


def attach(model: keras.Model, distribution: Distribution, whole: bool) -> Session:
    """Make `distribution` the model's own. Nothing moves until the session is refreshed."""
    session = session_of(model)
    if session is None:
        session = vars(model)[_SESSION] = Session(model, distribution, whole)
        for override in overrides:
            vars(model).update(override(model))
    elif session.distribution is not distribution:
        session.state.give(distribution, whole)
    return session


def detach(model: keras.Model) -> None:
    for name in (_SESSION, *(name for override in overrides for name in override(model))):
        vars(model).pop(name, None)
    # Keras's own compiled functions have captured variables that no longer exist.
    retracing.request(model)
