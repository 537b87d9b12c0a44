"""What an engine's executor does. It compiles and runs whole steps and stages alike.

A whole step updates its cells itself. A stage has none: `chain` hands it every value, and assigns
the new state once all stages have run.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..sharding import Layout, Mesh
from ..sharding.blocks import Source
from .protocols import Batch, Input, Program, PureStep, Spec
from .results import Result
from .storage.cell import Cell

# A value on an engine's devices: a `jax.Array` or a DTensor.
Array: TypeAlias = Any
# Starts moving values from the host to the devices.
Feeder = Callable[[Sequence[Input | Source]], list[Array]]


class Port(NamedTuple):
    """An input or an output. Without a layout, it stays on its mesh as the engine likes."""

    key: Hashable
    spec: Spec
    layout: Layout | None


class Ports(NamedTuple):
    """Where a step runs, and what passes in and out besides the values of its cells."""

    mesh: Mesh
    inputs: Sequence[Port]
    # None for a whole step, whose outputs are for the host to read in every process.
    outputs: Sequence[Port] | None = None
    # The positions of the inputs that may be overwritten.
    donated: Collection[int] = ()


class Executable(Program):
    """A compiled stage, or a compiled whole step, which has all that a `Program` has."""

    def __init__(self, executor: Executor, step: PureStep, ports: Ports) -> None:
        self.cells, self.replicated = step.cells, executor.replicated
        self._step, self._is_whole = step, ports.outputs is None
        fed = [(spec, to) for _, spec, to in ports.inputs if to]
        # Made when it is needed, since devices that only compile have none.
        self._feeder = functools.cache(functools.partial(executor.feeder, fed))

    @abc.abstractmethod
    def run(self, inputs: list[Array]) -> list[Array]:
        """Update the cells, and return the outputs."""

    def bind(self, arrays: Sequence[Input]) -> Callable[[], Result]:
        inputs = self._feeder()(arrays)
        return lambda: Result(self.run(inputs), self._step.checks)


class Executor(Protocol):
    """An engine's arrays and compiler, for one step. It is given only meshes with a device here."""

    replicated: set[str]

    @property
    def send(self) -> Callable[[Array, Spec, Layout], Array | None] | None:
        """Moves an array from device to device, or gives None if it must pass through the host."""

    def layout(self, spec: Spec, wanted: Layout) -> Layout:
        """The nearest layout that a port can have. This alone is asked about any mesh."""

    def compile(self, step: PureStep, ports: Ports) -> Executable:
        """An input without a layout is an output of a stage that this executor has compiled."""

    def load(self, cell: Cell, donated: bool) -> Array: ...

    def commit(self, cell: Cell, array: Array) -> None: ...

    def feeder(self, targets: Sequence[tuple[Spec, Layout]]) -> Feeder: ...

    def fetchers(self, array: Array, layout: Layout) -> Mapping[int, Callable[[], np.ndarray]]:
        """For each local position in the mesh, a function that gives its block."""


def compile_whole(executor: Executor, step: PureStep, batch: Batch) -> Program:
    inputs = [
        Port(number, spec, executor.layout(spec, batch.layout(spec)))
        for number, spec in enumerate(batch.specs)
    ]
    return executor.compile(step, Ports(batch.mesh, inputs))
