"""One distributed model: its plan, and the steps compiled for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import keras

from .. import _compat, backends, cluster
from ..backends.effects import Bypassed
from ..backends.protocols import Batch, Program, Result, Spec
from ..backends.tensors import off_mesh
from ..data import keys, trees
from ..data.rows import Comparison
from ..parallel import placing, planning
from ..parallel.auto import distribution as automatic
from ..parallel.auto.distribution import AutoParallel
from ..parallel.auto.replanning import STEPS, Replanner
from ..parallel.constraints import Constraints
from ..parallel.distributions import DataParallel, Distribution, FullySharded
from ..parallel.planning import ORIGIN, OWN_AXES, Origin
from ..planner.problem import Problem
from ..sharding import EngineError, Layout, LayoutError, Plan
from ..sharding.sizes import show_bytes
from ..variables import annotating, scopes
from ..variables import variable as variables
from ..variables.captures import Captures
from ..variables.structure import Structure, unlisted_variables, walk
from ..variables.variable import is_sharded
from . import hosts, retracing, tracing

# A short batch that needs this much more working memory than a full one is worth a warning.
SHORT_BATCH_RATIO, SHORT_BATCH_BYTES = 1.25, 2**23
_HUB_WRITERS = ("save_to_preset", "save_task_weights", "save_lora_weights")


@dataclasses.dataclass
class Compiled:
    program: Program
    batch: Batch
    outputs: trees.Skeleton
    captures: Captures
    # Of a step that stands for eager code: the layers' attributes, as its trace left them.
    attributes: Hashable = None


@dataclasses.dataclass
class Task:
    """A function of one nested argument. Its programs are kept under `name` and `variant`."""

    name: str
    function: Callable[[Any], Any]
    masks: bool = False
    variant: Hashable = None


Given = tuple[Task, trees.Skeleton, Sequence[Any]]


class Staged:
    """A batch that is on its way to the devices."""

    # When fetching and staging it began and ended.
    fetched = 0.0, 0.0

    def __init__(self, session: Session, task: Task, data: Any, comparison: Comparison) -> None:
        self._session, self._task = session, task
        skeleton, arrays = trees.split(data, trees.to_host, task.masks)
        self.given: Given = task, skeleton, comparison.check(arrays)
        self._stage()

    def _stage(self) -> None:
        self.compiled = self._session.compiled(*self.given)
        self._generation = self._session.generation
        self._run = self.compiled.program.bind(self.given[2])

    def run(self) -> tuple[trees.Skeleton, Result]:
        if self.compiled.captures.are_outdated():
            self._session.forget_programs()
        if self._generation != self._session.generation:
            self._stage()
        cluster.announce(f"a {self._task.name} step")
        with _uninterrupted():
            self.compiled.captures.load()
            result = self._run()
            self.compiled.captures.store()
        return self.compiled.outputs, result


class Session:
    def __init__(self, model: keras.Model, distribution: Distribution, whole: bool) -> None:
        self.model = model
        self.distribution = distribution
        self.whole = whole
        self.engine = backends.current().engines[0]
        # Counts the times that the compiled steps were dropped.
        self.generation = 0
        # The validation data of the `fit` under way.
        self.validation: Any = None
        self._backend = backends.current()
        self._plan: Plan | None = None
        self._replanner: Replanner | None = None
        self._structure = Structure()
        self._facts: list[Any] = []
        self._traced = False
        # The layer calls to recompute between, if the distribution asks for that.
        self._blocks: tuple[str, ...] = ()
        self._programs: dict[Hashable, Compiled] = {}
        self._trainables = retracing.Trainables()
        _sessions.add(self)

    @property
    def plan(self) -> Plan:
        """The plan of the next step. Nothing moves, so one process may ask for it alone."""
        plan = self._make_plan(walk(self.model), self.distribution, self.whole)
        replicated = {op for c in self._programs.values() for op in c.program.replicated}
        return dataclasses.replace(plan, replicated=tuple(sorted(replicated)))

    def use(self, distribution: Distribution, whole: bool) -> None:
        """Plan for `distribution` and move there. If the plan is refused, nothing changes."""
        self._place(walk(self.model), distribution, whole)

    def refresh(self) -> None:
        """Plan again if variables were added, frozen or moved since the last time."""
        if self._backend is not backends.current():
            self._backend, self.engine = backends.current(), backends.current().engines[0]
        if retracing.is_requested(self.model):
            self.start_afresh()
        structure = walk(self.model)
        if not _same(_facts(structure), self._facts):
            self._place(structure, self.distribution, self.whole)
        elif any(cell.retired for c in self._programs.values() for cell in c.program.cells):
            self.forget_programs()

    def forget_programs(self) -> None:
        self._programs.clear()
        self.generation += 1

    def start_afresh(self) -> None:
        """Trace every step again, as Keras does after `compile`."""
        self.forget_programs()
        self._trainables = retracing.Trainables()
        retracing.acknowledge(self.model)

    def run(self, task: Task, data: Any) -> tuple[trees.Skeleton, Result]:
        with off_mesh():
            outputs, result = Staged(self, task, data, Comparison(self.distribution)).run()
        result.check()
        return outputs, result

    def compiled(self, task: Task, skeleton: trees.Skeleton, arrays: Sequence[Any]) -> Compiled:
        specs = tuple(Spec(array.shape, array.dtype) for array in arrays)
        arguments, settings = skeleton.key(), self._backend.trace_settings()
        key = task.name, task.variant, arguments, specs, scopes.current(), settings
        compiled = self._programs.get(key)
        if compiled is not None and compiled.attributes == self._attributes(task):
            return compiled
        self._replan(task, skeleton, arrays)
        if task.name == "train":
            self._trainables.check(self.model)
        compiled = self._compile(task, skeleton, specs, arrays)
        if self._absorb_new_variables() or compiled.captures.needs_another_trace:
            compiled = self._compile(task, skeleton, specs, arrays)
        while self._shrinks(task, compiled):
            compiled = self._compile(task, skeleton, specs, arrays)
        self._check_short_batch(task, compiled)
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
            compiled.attributes, self._programs[key] = self._attributes(task), compiled
        return compiled

    def _attributes(self, task: Task) -> Hashable:
        """Stock Keras runs `model(x)` eagerly, so there a changed attribute counts at once."""
        return keys.of_attributes(self._structure.layers.values()) if task.name == "call" else None

    def trace_step(
        self, task: Task, skeleton: trees.Skeleton, arrays: Sequence[Any], laid_out: Collection[str]
    ) -> Problem:
        with self._policy(self._structure, self.distribution).scope():
            given = task.function, skeleton, arrays, self.engine, laid_out
            return tracing.trace_step(self.model, *given)

    def _policy(self, structure: Structure, distribution: Distribution) -> Distribution:
        """What decides the layouts: `distribution`, or the plan that it has led to."""
        planned = self._replanner is not None and self._replanner.auto is distribution
        return self._replanner.policy(structure) if self._replanner and planned else distribution

    def _make_plan(self, structure: Structure, distribution: Distribution, whole: bool) -> Plan:
        policy = self._policy(structure, distribution)
        whole = whole or policy is not distribution
        plan = planning.make_plan(structure, policy, self.engine, whole=whole, traced=self._traced)
        return dataclasses.replace(plan, remat=self._blocks) if distribution.remat else plan

    def _replan(self, task: Task, skeleton: trees.Skeleton, arrays: Sequence[Any]) -> None:
        """Decide what only a trace of this step can tell, and move there, if that is due."""
        auto = self.distribution
        if auto.remat and task.name == "train":
            self._blocks = automatic.blocks_of(self.trace_step(task, skeleton, arrays, ()))
            self.use(auto, self.whole)
        if not isinstance(auto, AutoParallel):
            return
        replanner = (
            self._replanner if self._replanner and self._replanner.auto is auto else Replanner(auto)
        )
        if replanner.is_due(self._structure, task.name, arrays):
            laid_out = replanner.laid_out(self._structure, self.engine)
            problem = self.trace_step(task, skeleton, arrays, laid_out)
            replanner.start(walk(self.model), task.name, arrays, problem)
            self._replanner = replanner
            self.use(auto, self.whole)

    def _shrinks(self, task: Task, compiled: Compiled) -> bool:
        """Hold a step to the plan's memory limit. Returns whether that took another plan."""
        limit = self._plan and self._plan.memory_limit
        needed = compiled.program.memory_bytes() if limit and task.name in STEPS else None
        if not limit or needed is None:
            return False
        replanner = self._replanner
        if (
            replanner
            and replanner.auto is self.distribution
            and replanner.compiled(task.name, needed)
        ):
            self.use(self.distribution, self.whole)
            return True
        if needed > limit:
            raise LayoutError(
                f"a {task.name} step on {compiled.batch.rows} rows needs {show_bytes(needed)} per "
                f"device, and the plan's memory_limit is {show_bytes(limit)}. Use a smaller batch, "
                "raise the limit, or let a new kd.AutoParallel plan for this step."
            )
        return False

    def _place(
        self, structure: Structure, distribution: Distribution, whole: bool, keep: bool = False
    ) -> None:
        backends.current().owners(distribution.mesh)
        plan = self._make_plan(structure, distribution, whole)
        for_parts = self._policy(structure, distribution)._for_parts()
        hosts.agree_on(plan)
        self.distribution, self.whole = distribution, whole
        for entry, placement in zip(structure.entries, plan.placements, strict=True):
            with _uninterrupted():
                variables.move(entry.variable, placement.layout)
                setattr(entry.variable, ORIGIN, Origin(for_parts, placement.source))
        release_unlisted(structure)
        _compat.prune_pending()
        facts = _facts(structure)
        if not keep and (plan != self._plan or not _same(facts, self._facts)):
            self.forget_programs()
        self._plan, self._structure, self._facts = plan, structure, facts
        for layer in structure.layers.values():
            if isinstance(layer, keras.Model) and layer is not self.model:
                attach(layer, for_parts, whole=False)

    def _absorb_new_variables(self) -> bool:
        """Plan for what a trace built. Returns whether that makes the trace out of date."""
        structure = walk(self.model)
        if self._traced and _same(_facts(structure), self._facts):
            return False
        cells = [vars(entry.variable).get("cell") for entry in structure.entries]
        assert self._plan is not None
        outputs, self._traced = self._plan.outputs, True
        self._place(structure, self.distribution, self.whole, keep=True)
        moved = not _same(cells, [entry.variable.cell for entry in structure.entries])
        if moved or outputs != self._plan.outputs:
            self.forget_programs()
            return True
        return False

    def _compile(
        self, task: Task, skeleton: trees.Skeleton, specs: tuple[Spec, ...], sample: Sequence[Any]
    ) -> Compiled:
        assert self._plan is not None
        rows = next((spec.shape[0] for spec in specs if spec.shape), None)
        batch = Batch(specs, rows, self._plan.mesh, self._plan.batch_axes, sample)
        policy = self._policy(self._structure, self.distribution)
        batch = dataclasses.replace(
            batch,
            narrow_sums=policy.reduce_dtype is not None,
            lean=type(policy) is not DataParallel or policy.remat,
            splits_gradients=type(policy) is FullySharded and policy.stage > 1,
        )
        interceptor = Constraints(policy, self._plan, self._structure, batch, task.name == "train")
        outputs: list[trees.Skeleton] = []

        def function(inputs: Sequence[Any]) -> list[Any]:
            with interceptor.applied():
                result = task.function(skeleton.fill(inputs))
                shape, tensors = trees.split(result, keras.ops.convert_to_tensor, task.masks)
            outputs.append(shape)
            return tensors

        cells = [entry.variable.cell for entry in self._structure.entries]

        def compile_step(in_stages: bool) -> Program:
            staged = self._in_stages(batch) if in_stages else batch
            return self._backend.compile(function, staged, cells, self.engine)

        is_placed = any(cell.layout.mesh != batch.mesh for cell in cells)
        while True:
            try:
                with policy.scope(), _compat.without_stock_distribution():
                    program = placing.compiled(compile_step, is_placed)
                batch = dataclasses.replace(batch, sample=())
                return Compiled(program, batch, outputs[-1], interceptor.captures)
            except Bypassed:
                interceptor.fuses = False
            except EngineError as error:
                if self.engine == self._backend.engines[-1]:
                    raise
                self.engine = self._backend.engines[-1]
                self.forget_programs()
                warnings.warn(f"Using the {self.engine} engine, because {error}", stacklevel=2)
            finally:
                _compat.set_added_losses(self.model, [])  # they are the trace's tensors

    def _in_stages(self, batch: Batch) -> Batch:
        if self._plan and self._plan.remat:
            raise LayoutError(
                "the plan recomputes activations to save memory, which placed layers can't do. "
                "Use a smaller batch, or a distribution such as kd.FullySharded()."
            )
        held = (e for e in self._structure.entries if e.role == "weight" or e.weight is not None)
        return dataclasses.replace(batch, anchored=frozenset(e.variable.cell for e in held))

    def _check_short_batch(self, task: Task, short: Compiled) -> None:
        batch = short.batch
        parts = Layout((batch.axes,), batch.mesh).parts[0]
        if not batch.rows or batch.rows % parts == 0:
            return
        for key, full in self._programs.items():
            assert isinstance(key, tuple)
            if key[0] != task.name or (full.batch.rows or 0) < batch.rows:
                continue
            needed, usual = short.program.temporary_bytes(), full.program.temporary_bytes()
            if needed and usual and needed > usual * SHORT_BATCH_RATIO + SHORT_BATCH_BYTES:
                warnings.warn(
                    f"A batch of {batch.rows} rows needs {needed >> 20} MiB of working memory per "
                    f"device, and one of {full.batch.rows} only {usual >> 20} MiB: {parts} devices "
                    "don't divide it, so the compiler replicated part of the step. If memory is "
                    f"short, give the last batch a multiple of {parts} rows.",
                    stacklevel=2,
                )
                return


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def forget_all_programs() -> None:
    for session in _sessions:
        session.forget_programs()
        if session_of(session.model) is session:
            retracing.request(session.model)


def release_unlisted(structure: Structure) -> None:
    """Take off its mesh what was made in a scope and is in no plan, so that it suits any mesh."""
    born = [v for v in unlisted_variables(structure) if is_sharded(v) and not hasattr(v, OWN_AXES)]
    planned = {id(e.variable) for s in _sessions for e in s._structure.entries} if born else ()
    for variable in born:
        if id(variable) not in planned:
            variables.make_plain(variable).retire()


class _Suspension(threading.local):
    on = False


_suspension = _Suspension()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Let every model run stock code for a while."""
    outer, _suspension.on = _suspension.on, True
    try:
        yield
    finally:
        _suspension.on = outer


def is_suspended() -> bool:
    return _suspension.on


def session_of(model: keras.Model) -> Session | None:
    return None if _suspension.on else vars(model).get("_dtensor_session")


def attach(model: keras.Model, distribution: Distribution, whole: bool) -> Session:
    """Make `distribution` the model's own. Nothing moves until the session is refreshed."""
    session = session_of(model)
    if session is None:
        session = vars(model)["_dtensor_session"] = Session(model, distribution, whole)
        if hasattr(type(model), "make_generate_function"):
            vars(model)["make_generate_function"] = lambda: generate_function(model)
        for name in _HUB_WRITERS:
            if hasattr(type(model), name):
                vars(model)[name] = functools.partial(
                    hosts.writer(getattr(type(model), name)), model
                )
    elif session.distribution is not distribution:
        session.distribution, session.whole, session._facts = distribution, whole, []
    return session


def detach(model: keras.Model) -> None:
    for name in ("_dtensor_session", "make_generate_function", *_HUB_WRITERS):
        vars(model).pop(name, None)
    # Keras's own compiled functions have captured variables that no longer exist.
    retracing.request(model)


def generate_function(model: keras.Model) -> Callable[..., Any]:
    """Stands in for KerasHub's compiled `generate_step`."""

    def generate(*args: Any, **kwargs: Any) -> Any:
        session = session_of(model)
        assert session is not None
        session.refresh()
        task = Task(
            "generate",
            lambda given: model.generate_step(*given[0], **given[1]),
            variant=getattr(model, "sampler", None),
        )
        outputs, result = session.run(task, (args, kwargs))
        return outputs.fill(result.tensors())

    return generate


def _facts(structure: Structure) -> list[Any]:
    """Everything that a plan or a trace depends on, to be compared by identity."""
    facts: list[Any] = []
    for entry in structure.entries:
        variable = entry.variable
        facts += [variable, variable.trainable, variable.cell if is_sharded(variable) else None]
    for layer in structure.layers.values():
        facts += [layer, layer.trainable, annotating.layouts_of(layer) or None, scopes.of(layer)]
        facts.append(_compat.own_dtype_policy(layer))
    return facts


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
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
