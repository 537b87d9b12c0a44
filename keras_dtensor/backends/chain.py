"""Compiles the stages of a step, and runs them one after another."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from .. import cluster
from ..sharding import Layout, LayoutError, Mesh, blocks, sites
from ..sharding.blocks import Source
from . import effects
from .passes.partition import Flat, Key, Stage, cut
from .protocols import Batch, Input, Result, Spec
from .storage import transfer
from .storage.cell import Cell


class Port(NamedTuple):
    """An input or output of a stage. Without a layout, it stays on its mesh as the engine likes."""

    key: Key
    spec: Spec
    layout: Layout | None


class Runner(Protocol):
    """An engine's arrays and programs. It hears only of meshes with a device in this process."""

    replicated: set[str]
    # Moves an array from device to device, or gives None if it must pass through the host.
    send: Callable[[Any, Spec, Layout], Any] | None

    def layout(self, spec: Spec, wanted: Layout) -> Layout:
        """The nearest layout that a stage can take. This alone is asked about any mesh."""

    def compile(
        self, stage: Stage, inputs: Sequence[Port], outputs: Sequence[Port], donated: Sequence[int]
    ) -> Callable[[list[Any]], Sequence[Any]]:
        """The program may overwrite the inputs at the positions `donated`."""

    def load(self, cell: Cell, donated: bool) -> Any: ...

    def commit(self, cell: Cell, array: Any) -> None: ...

    def place(self, spec: Spec, layout: Layout, source: Source) -> Any: ...

    def fetchers(self, array: Any, layout: Layout) -> Mapping[int, Callable[[], np.ndarray]]:
        """For each local position in the mesh, a function that gives its block."""


class _Link(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    donated: set[Key]
    # None if the stage has no device in this process.
    call: Callable[[list[Any]], Sequence[Any]] | None


def require_no_tables(step: Any) -> None:
    if step.patched:
        raise LayoutError(
            "a model with a ShardedEmbedding can't have placed layers. Use keras.layers.Embedding "
            "in a placement, or give the whole model one distribution."
        )


class HostResult:
    def __init__(self, values: list[np.ndarray], checks: Sequence[str]) -> None:
        self._checks = checks
        self._bad_values, self._values = values[: bool(checks)], values[bool(checks) :]

    def check(self) -> None:
        if self._checks:
            effects.raise_failed(self._checks, *self._bad_values)

    def numpy(self) -> list[np.ndarray]:
        return self._values

    lazy = numpy

    def tensors(self) -> list[Any]:
        return list(map(keras.ops.convert_to_tensor, self._values))


class Chain:
    """A `Program`. Every process goes through all its stages, to send and receive in one order."""

    def __init__(
        self,
        flat: Flat,
        batch: Batch,
        runner: Runner,
        owners: Callable[[Mesh], list[int]],
        checks: Sequence[str],
    ) -> None:
        self._checks = checks
        anchored = batch.anchored or frozenset()
        self.cells: Sequence[Cell] = list(flat.state.values())
        self.replicated = runner.replicated
        self._flat, self._batch, self._runner = flat, batch, runner
        self._owners = functools.cache(owners)
        mesh_of = functools.cache(
            lambda d: sites.site(d, batch.mesh, batch.axes) if d else batch.mesh
        )
        self.stages = cut(flat, anchored, mesh_of, batch.mesh)

        self._last_use = {key: n for n, stage in enumerate(self.stages) for key in stage.inputs}
        made_on = {key: stage.mesh for stage in self.stages for key in stage.outputs}
        self._leaving = {*flat.state, *flat.batch, *flat.new, *flat.outputs}
        for stage in self.stages:
            self._leaving.update(key for key in stage.inputs if made_on.get(key) != stage.mesh)
            for cell in map(flat.state.get, stage.inputs):
                if cell in anchored and cell.layout.mesh != stage.mesh:
                    self.replicated.add(f"a weight of shape {cell.shape}, used on two meshes")
        self._links = [self._link(number, stage) for number, stage in enumerate(self.stages)]

    def _link(self, number: int, stage: Stage) -> _Link:
        inputs, outputs = (
            [self._port(key, stage.mesh) for key in keys] for keys in (stage.inputs, stage.outputs)
        )
        written = {self._flat.new.get(port.key) for port in outputs}
        donated = [
            position
            for position, port in enumerate(inputs)
            if (cell := self._flat.state.get(port.key)) is not None
            and cell in written
            and cell.layout == port.layout
            and self._last_use[port.key] == number
        ]
        here = cluster.rank() in self._owners(stage.mesh)
        call = self._runner.compile(stage, inputs, outputs, donated) if here else None
        return _Link(inputs, outputs, {inputs[position].key for position in donated}, call)

    def _port(self, key: Key, mesh: Mesh) -> Port:
        spec = self._flat.specs[key]
        if key not in self._leaving:
            return Port(key, spec, None)
        cell = self._flat.state.get(key) or self._flat.new.get(key)
        axes = (cell.layout if cell else self._batch.layout(spec)).axes
        return Port(key, spec, self._runner.layout(spec, Layout(axes, mesh)))

    def fingerprint(self) -> str:
        """Of what passes between the stages, on which the processes must agree."""
        numbers: dict[Key, int] = {}
        ports = [port for link in self._links for port in (*link.inputs, *link.outputs)]
        told = [(numbers.setdefault(key, len(numbers)), *rest) for key, *rest in ports]
        return hashlib.sha256(repr(told).encode()).hexdigest()[:12]

    def temporary_bytes(self) -> int | None:
        return None

    memory_bytes = temporary_bytes

    def stage(self, arrays: Sequence[Input]) -> Callable[[], Result]:
        return functools.partial(self._run, dict(zip(self._flat.batch, arrays, strict=True)))

    def _run(self, batch: dict[Key, Input]) -> Result:
        values = _Values(self._flat, batch, self._runner, self._owners)
        for number, link in enumerate(self._links):
            given = [values.take(port, port.key in link.donated) for port in link.inputs]
            results = link.call(given) if link.call else [None] * len(link.outputs)
            values.add(link.outputs, results)
            values.drop(port.key for port in link.inputs if self._last_use[port.key] == number)
            del given, results
        for key, cell in self._flat.new.items():
            values.commit(key, cell)
        return HostResult([values.numpy(key) for key in self._flat.outputs], self._checks)


class _Values:
    """What one run has on the devices. An array is None where this process has no part of it."""

    def __init__(
        self,
        flat: Flat,
        batch: dict[Key, Input],
        runner: Runner,
        owners: Callable[[Mesh], list[int]],
    ) -> None:
        self._flat, self._batch, self._runner, self._owners = flat, batch, runner, owners
        # Each value's copies, the one that a stage made first.
        self._held: dict[Key, dict[Any, Any]] = {}

    def add(self, ports: Sequence[Port], arrays: Sequence[Any]) -> None:
        self._held |= {port.key: {port.layout: x} for port, x in zip(ports, arrays, strict=True)}

    def drop(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self._held[key]

    def take(self, port: Port, donated: bool = False) -> Any:
        key, spec, layout = port
        copies = self._held.setdefault(key, {})
        if layout in copies and not donated:
            return copies[layout]
        assert layout is not None
        owners, cell = self._owners(layout.mesh), self._flat.state.get(key)
        here = cluster.rank() in owners
        if cell is not None and cell.layout == layout:
            array = self._runner.load(cell, donated) if here else None
        elif not here:
            transfer.supply(spec.shape, layout, self._source(key), owners)
            array = None
        elif (array := self._sent(key, spec, layout)) is None:
            array = self._runner.place(spec, layout, self._source(key))
        copies[layout] = array
        return array

    def commit(self, key: Key, cell: Cell) -> None:
        spec = self._flat.specs[key]
        if self._runner.layout(spec, cell.layout) != cell.layout:
            cell.write(self._source(key))
        elif (array := self.take(Port(key, spec, cell.layout))) is not None:
            self._runner.commit(cell, array)

    def numpy(self, key: Key) -> np.ndarray:
        return self._source(key)(blocks.whole(self._flat.specs[key].shape))

    def _sent(self, key: Key, spec: Spec, layout: Layout) -> Any:
        send = self._runner.send
        if send is None or cluster.job or key in self._batch:
            return None
        cell = self._flat.state.get(key)
        array = self._runner.load(cell, False) if cell else next(iter(self._held[key].values()))
        return send(array, spec, layout)

    def _source(self, key: Key) -> Source:
        spec = self._flat.specs[key]
        if key in self._flat.state:
            return self._flat.state[key].source()
        if (rows := self._batch.get(key)) is not None:
            return blocks.from_array(rows, spec.dtype) if isinstance(rows, np.ndarray) else rows
        layout, array = next(iter(self._held[key].items()))
        local = {} if array is None else self._runner.fetchers(array, layout)
        shards = transfer.owned(spec.shape, layout, local, self._owners(layout.mesh))
        return transfer.source(*spec, shards)
