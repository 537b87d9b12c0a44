"""From a function to a `Program`, in the steps that both TensorFlow engines share."""

from __future__ import annotations

import dataclasses
import hashlib
import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from ... import cluster
from ..protocols import Batch, Input, Program, Result, Spec, StepFunction
from ..storage.cell import Cell
from ..storage.transfer import digest
from . import arrays, graphs, tracer
from .functionalize import Functionalizer, Handle, lift
from .graphs import Graphs
from .rules import FAULT, STREAM, known


class GraphStep:
    """A traced step, seen as a function of the cells' values and a list of arrays.

    The arrays are the batch's numbers, what the host made of it, the values of the ordinary
    `tf.Variable`s that the step captured, and a seed if it uses TensorFlow's global stream.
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

        self.patched, self.checks = list(traced.effects.patches), traced.effects.checks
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
        self.faults: list[str] = []

    @property
    def has_live_inputs(self) -> bool:
        """Whether some arrays must be taken when the step runs, not a step ahead."""
        return bool(self._foreign) or self._draws

    def fingerprint(self) -> str:
        """Of the ops and numbers, without names and order, which depend on earlier traces."""
        parts = [graphs.describe(op) for op in self._graphs.all_ops(self._traced.graph)]
        parts += [str(digest(np.asarray(x))) for x in self._captured if not isinstance(x, Handle)]
        return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:12]

    def batch_arrays(self, batch: Sequence[Input]) -> list[Input]:
        if self._host is None:
            return [batch[i] for i in self._fed]
        whole = [np.asarray(array) for array in batch]
        return [*(whole[i] for i in self._fed), *self._host(whole)]

    def live_arrays(self, draw: bool = True) -> list[np.ndarray]:
        values = [arrays.to_numpy(variable.read_value()) for variable in self._foreign]
        if values and cluster.job:
            cluster.announce(f"reading tf.Variables with checksums {list(map(digest, values))}")
        if self._draws:
            # From Python's generator, whose state a checkpoint can hold.
            seed = [random.getrandbits(30) if draw else 0 for _ in range(2)]
            values.append(np.array(cluster.of_process_0("drawing a seed", seed), np.int32))
        return values

    def apply(
        self, make: Callable[..., Functionalizer], values: Sequence[Any], inputs: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """As `PureStep.apply`. The outputs go on with `foreign_written`, then any fault code."""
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
        if self.checks:
            functionalizer.require(outputs[0] < 0, "an alarm was raised.")

        changed = [id(owner) for owner in (*self.written, *self.foreign_written)]
        new = [functionalizer.state[key] for key in changed]
        self.faults = functionalizer.faults
        if self.faults:
            new = functionalizer.keep_if_faulty([old[key] for key in changed], new) if new else []
            new.append(functionalizer.state[FAULT])
            patches[::2] = [functionalizer.idle_if_faulty(ids) for ids in patches[::2]]
        return new[: len(self.written)] + patches, outputs + new[len(self.written) :]


class GraphResult:
    def __init__(self, step: GraphStep, result: Result) -> None:
        self._result, self._faults = result, step.faults
        self._end = -(len(step.foreign_written) + bool(step.faults)) or None
        if step.foreign_written:
            for variable, value in zip(
                step.foreign_written, result.lazy()[self._end :], strict=False
            ):
                variable.assign(np.asarray(value))

    def check(self) -> None:
        self._result.check()
        if self._faults and (code := int(self._result.lazy()[-1])):
            message = f"{self._faults[code - 1]} The step has changed nothing."
            raise tf.errors.InvalidArgumentError(None, None, message)

    def lazy(self) -> list[Any]:
        return self._result.lazy()[: self._end]

    def numpy(self) -> list[np.ndarray]:
        return self._result.numpy()[: self._end]

    def tensors(self) -> list[Any]:
        return [tf.convert_to_tensor(array) for array in self.numpy()]


class Executor(Protocol):
    def __call__(self, step: GraphStep, batch: Batch) -> Program: ...


class GraphProgram:
    """Compiles once for each set of shapes that the host's preprocessing gives."""

    def __init__(self, step: GraphStep, batch: Batch, executor: Executor) -> None:
        self.cells: Sequence[Cell] = [*step.written, *step.read]
        self.replicated: set[str] = set()
        self._step, self._executor = step, executor
        self._batch = dataclasses.replace(batch, sample=())
        self._programs: dict[tuple[Spec, ...], Program] = {}
        self.first = self._program_for([*step.batch_arrays(batch.sample), *step.live_arrays(False)])

    def fingerprint(self) -> str:
        return self._step.fingerprint()

    def temporary_bytes(self) -> int | None:
        return self.first.temporary_bytes()

    def memory_bytes(self) -> int | None:
        return self.first.memory_bytes()

    def stage(self, batch: Sequence[Input]) -> Callable[[], Result]:
        fed = self._step.batch_arrays(batch)
        early = None if self._step.has_live_inputs else self._program_for(fed).stage(fed)

        def run() -> Result:
            if early is not None:
                return GraphResult(self._step, early())
            everything = [*fed, *self._step.live_arrays()]
            return GraphResult(self._step, self._program_for(everything).stage(everything)())

        return run

    def _program_for(self, inputs: Sequence[Input]) -> Program:
        specs = tuple(Spec(array.shape, array.dtype) for array in inputs)
        if specs not in self._programs:
            program = self._executor(self._step, dataclasses.replace(self._batch, specs=specs))
            self._programs[specs] = program
            self.replicated |= program.replicated
        return self._programs[specs]
