"""Turns a step function into a `Program`, as far as both TensorFlow engines do the same."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from ... import cluster
from ..protocols import Batch, Input, Listing, Program, PureStep, Spec, StepFunction
from ..results import UNCHANGED, Check, Result
from ..storage.cell import Cell
from ..storage.transfer import digest
from . import arrays, graphs, tracer
from .functionalize import Functionalizer, Handle, lift
from .graphs import Graphs
from .rules import FAULT, STREAM, known


class GraphStep:
    """A traced step, seen as a function of the cells' values and a list of arrays.

    The arrays are the batch's numeric ones, the results of preprocessing on the host, the values of
    the ordinary `tf.Variable`s that the step captured, and a seed if the step draws from
    TensorFlow's global random stream.
    """

    def __init__(self, function: StepFunction, batch: Batch) -> None:
        self._graphs = Graphs()
        traced = self._traced = tracer.trace(function, batch)
        self._captured = [
            known(arrays.to_numpy(x), x.dtype)
            if isinstance(x, tf.Tensor) and x.dtype != tf.resource
            else Handle(id(x))
            for x in traced.captured
        ]
        graph = traced.graph
        used = self._graphs.needed(graph, graph.outputs)[1]
        count = len(batch.specs)
        self._fed = [i for i in range(count) if graph.inputs[i].name in used]
        self._fed = [i for i in self._fed if graph.inputs[i].dtype != tf.string]
        self._count = count

        assigned = self._graphs.assigned(graph)
        owners = {
            position: owner
            for position, owner in enumerate(traced.captured, count)
            if graph.inputs[position].name in used and isinstance(owner, Cell | tf.Variable)
        }
        self.written = [o for p, o in owners.items() if isinstance(o, Cell) and p in assigned]
        self.read = [o for p, o in owners.items() if isinstance(o, Cell) and p not in assigned]
        self._foreign = [o for o in owners.values() if not isinstance(o, Cell)]
        self.foreign_written = [
            o for p, o in owners.items() if not isinstance(o, Cell) and p in assigned
        ]

        self.patched = list(traced.effects.patches)
        # The matrices of which the step only takes rows.
        self.gathered = [
            owner
            for position, owner in owners.items()
            if isinstance(owner, Cell) and graphs.is_only_gathered(graph.inputs[position], used)
        ]

        self._draws = any(map(graphs.is_random, self._graphs.all_ops(graph)))
        wanted = [i for i, tensor in enumerate(traced.on_host) if tensor.name in used]
        self._host_names = [traced.on_host[i].name for i in wanted]
        self._host = tracer.host_function(function, batch, wanted) if wanted else None

    @property
    def has_live_inputs(self) -> bool:
        """Whether some arrays must be read when the step runs, and so can't be prefetched."""
        return bool(self._foreign) or self._draws

    def fingerprint(self) -> str:
        """Return a hash of the ops and constants. Names and order depend on earlier traces."""
        parts = [graphs.describe(op) for op in self._graphs.all_ops(self._traced.graph)]
        parts += [str(digest(np.asarray(x))) for x in self._captured if not isinstance(x, Handle)]
        return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:12]

    def batch_arrays(self, batch: Sequence[Input]) -> list[Input]:
        """Return the batch's arrays that the step uses, and the results of host preprocessing."""
        if self._host is None:
            return [batch[i] for i in self._fed]
        whole = [np.asarray(array) for array in batch]
        return [*(whole[i] for i in self._fed), *self._host(whole)]

    def live_arrays(self, draw: bool = True) -> list[np.ndarray]:
        """Return the captured variables' values, and a seed, which is zero without `draw`."""
        values = [arrays.to_numpy(variable.read_value()) for variable in self._foreign]
        if values and cluster.job:
            cluster.announce(f"reading tf.Variables with checksums {list(map(digest, values))}")
        if self._draws:
            # From Python's generator, whose state a checkpoint can hold.
            seed = [random.getrandbits(30) if draw else 0 for _ in range(2)]
            values.append(np.array(cluster.of_process_0("drawing a seed", seed), np.int32))
        return values

    def pure(self) -> PureStep:
        """Return a `PureStep` for one compilation, since its checks depend on the shapes."""
        checks: list[Check] = []
        apply = functools.partial(self.apply, checks=checks)
        return PureStep(self.written, self.read, apply, self.patched, checks, self.gathered)

    def apply(
        self,
        make: Callable[..., Functionalizer],
        values: Sequence[tf.Tensor],
        inputs: Sequence[tf.Tensor],
        checks: list[Check] | None = None,
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Act as `PureStep.apply`. The outputs end with the new values of `foreign_written`."""
        supply = iter(inputs)
        fed = {position: next(supply) for position in self._fed}
        from_host = {name: next(supply) for name in self._host_names}
        old = dict(zip(map(id, [*self.written, *self.read]), values, strict=True))
        old |= {id(variable): next(supply) for variable in self._foreign}
        functionalizer = make(
            self._graphs, old | ({STREAM: next(supply)} if self._draws else {}), from_host
        )

        given = [fed.get(position) for position in range(self._count)]
        outputs = [lift(x) for x in functionalizer.run(self._traced.graph, given + self._captured)]

        patches, outputs = outputs[: 2 * len(self.patched)], outputs[2 * len(self.patched) :]
        if found := self._traced.effects.joined_checks():
            functionalizer.require(outputs[0] < 0, "a run-time check failed.")

        changed = [id(owner) for owner in (*self.written, *self.foreign_written)]
        new = [functionalizer.state[key] for key in changed]
        effects, code = self._traced.effects, functionalizer.state[FAULT]
        if effects.has_veto:
            functionalizer.state[FAULT] = code + outputs[-1]
            code *= 1 - outputs[-1]  # a NaN may also fail a check, but the veto reports it
        if functionalizer.faults or effects.has_veto:
            kept = functionalizer.keep_if_faulty([old[key] for key in changed], new) if new else []
            pairs = zip(changed, new, kept, strict=True)
            new = [value if key == id(effects.exempt) else safe for key, value, safe in pairs]
            patches[::2] = [functionalizer.idle_if_faulty(ids) for ids in patches[::2]]
        if functionalizer.faults:
            outputs.insert(len(found), code)
            found.append(functools.partial(_raise_fault, functionalizer.faults))
        if checks is not None:
            checks[:] = found
        return new[: len(self.written)] + patches, outputs + new[len(self.written) :]


def flat_function(
    step: PureStep, make: Callable[..., Functionalizer], inputs: Iterable[Spec]
) -> tuple[tf.types.experimental.PolymorphicFunction, list[tf.TensorSpec]]:
    """Return `step` as a `tf.function` over flat lists, and the specs of its arguments.

    The function takes the state and the inputs, and gives the new state and the outputs.
    """
    cells = step.cells

    @tf.function(autograph=False, jit_compile=True)  # as in `tracer.trace`
    def pure(*values: tf.Tensor) -> list[tf.Tensor]:
        new, outputs = step.apply(make, values[: len(cells)], values[len(cells) :])
        return [*new, *outputs]

    specs = *((cell.shape, cell.dtype) for cell in cells), *inputs
    return pure, [tf.TensorSpec(*spec) for spec in specs]


def _raise_fault(faults: Sequence[str], code: np.ndarray) -> None:
    if code:
        raise tf.errors.InvalidArgumentError(None, None, f"{faults[int(code) - 1]} {UNCHANGED}")


class GraphProgram(Program):
    """A step that is compiled once for each set of shapes that host preprocessing gives."""

    def __init__(
        self, step: GraphStep, batch: Batch, compile: Callable[[PureStep, Batch], Program]
    ) -> None:
        self.cells: Sequence[Cell] = [*step.written, *step.read]
        self.replicated: set[str] = set()
        self._step, self._compile = step, compile
        self._batch = dataclasses.replace(batch, sample=())
        self._programs: dict[tuple[Spec, ...], Program] = {}
        self.first = self._program_for([*step.batch_arrays(batch.sample), *step.live_arrays(False)])
        self.shares_blocks, self.host_bytes = self.first.shares_blocks, self.first.host_bytes

    def fingerprint(self) -> str:
        return self._step.fingerprint()

    def temporary_bytes(self) -> int | None:
        return self.first.temporary_bytes()

    def memory_bytes(self) -> int | None:
        return self.first.memory_bytes()

    def listing(self) -> Listing:
        return self.first.listing()

    def bind(self, batch: Sequence[Input]) -> Callable[[], Result]:
        fed = self._step.batch_arrays(batch)
        if not self._step.has_live_inputs:
            return self._program_for(fed).bind(fed)

        def run() -> Result:
            everything = [*fed, *self._step.live_arrays()]
            result = self._program_for(everything).bind(everything)()
            for variable in reversed(self._step.foreign_written):
                variable.assign(np.asarray(result.outputs.pop()))
            return result

        return run

    def _program_for(self, inputs: Sequence[Input]) -> Program:
        specs = tuple(Spec(array.shape, array.dtype) for array in inputs)
        if specs not in self._programs:
            program = self._compile(
                self._step.pure(), dataclasses.replace(self._batch, specs=specs)
            )
            self._programs[specs] = program
            self.replicated |= program.replicated
        return self._programs[specs]
