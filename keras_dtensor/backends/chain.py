"""Compiles the stages of a step, and runs them one after another."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from .. import cluster
from ..sharding import Layout, LayoutError, Mesh, blocks, sites
from ..sharding.blocks import Source
from .aliases import Function
from .execution import Array, Executable, Executor, Port, Ports
from .passes.ops import Key
from .passes.partition import Flat, Stage, cut
from .protocols import Batch, Input, Listing, Program, PureStep, Spec
from .results import Check, Result
from .storage import transfer
from .storage.cell import Cell


def require_no_tables(step: PureStep) -> None:
    if step.patched:
        raise LayoutError(
            "a model with a ShardedEmbedding can't have placed layers. Use keras.layers.Embedding "
            "in a placement, or give the whole model one distribution."
        )


class Chain(Program):
    """Every process goes through all its stages, to send and receive in one order.

    `evaluate(stage, ...)` is the `PureStep.apply` of a stage, which has no cells.
    """

    def __init__(
        self,
        flat: Flat,
        batch: Batch,
        executor: Executor,
        evaluate: Function,
        owners: Callable[[Mesh], list[int]],
        checks: Sequence[Check],
    ) -> None:
        self._evaluate, self._checks = evaluate, checks
        anchored = batch.anchored or frozenset()
        self.cells: Sequence[Cell] = list(flat.state.values())
        self.replicated = executor.replicated
        self._flat, self._batch, self._executor = flat, batch, executor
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
        self._compiled = [self._compile(number, stage) for number, stage in enumerate(self.stages)]

    def _compile(self, number: int, stage: Stage) -> tuple[Ports, Executable | None]:
        """A stage with no device in this process has no executable here."""
        inputs, outputs = (
            [self._port(key, stage.mesh) for key in keys] for keys in (stage.inputs, stage.outputs)
        )
        written = {self._flat.new.get(port.key) for port in outputs}
        donated = {
            position
            for position, port in enumerate(inputs)
            if (cell := self._flat.state.get(port.key)) is not None
            and cell in written
            and cell.layout == port.layout
            and self._last_use[port.key] == number
        }
        step = PureStep((), (), functools.partial(self._evaluate, stage))
        ports = Ports(stage.mesh, inputs, outputs, donated)
        here = cluster.rank() in self._owners(stage.mesh)
        return ports, self._executor.compile(step, ports) if here else None

    def _port(self, key: Key, mesh: Mesh) -> Port:
        spec = self._flat.specs[key]
        if key not in self._leaving:
            return Port(key, spec, None)
        cell = self._flat.state.get(key) or self._flat.new.get(key)
        axes = (cell.layout if cell else self._batch.layout(spec)).axes
        return Port(key, spec, self._executor.layout(spec, Layout(axes, mesh)))

    def fingerprint(self) -> str:
        """Of what passes between the stages, on which the processes must agree."""
        numbers: dict[Key, int] = {}
        ports = [port for own, _ in self._compiled for port in (*own.inputs, *(own.outputs or ()))]
        told = [(numbers.setdefault(key, len(numbers)), *rest) for key, *rest in ports]
        return hashlib.sha256(repr(told).encode()).hexdigest()[:12]

    def listing(self) -> Listing:
        """Of the stages that have a device in this process."""
        own = [executable.listing() for _, executable in self._compiled if executable]
        text = "\n".join(listing.text for listing in own).strip()
        return Listing(text, [sent for listing in own for sent in listing.sent])

    def bind(self, arrays: Sequence[Input]) -> Callable[[], Result]:
        return functools.partial(self._run, dict(zip(self._flat.batch, arrays, strict=True)))

    def _run(self, batch: dict[Key, Input]) -> Result:
        values = _Values(self._flat, batch, self._executor, self._owners)
        for number, ((_, inputs, outputs, donated), executable) in enumerate(self._compiled):
            assert outputs is not None
            given = [values.take(port, n in donated) for n, port in enumerate(inputs)]
            results = executable.run(given) if executable else [None] * len(outputs)
            values.add(outputs, results)
            values.drop(port.key for port in inputs if self._last_use[port.key] == number)
            del given, results
        for key, cell in self._flat.new.items():
            values.commit(key, cell)
        return Result([values.numpy(key) for key in self._flat.outputs], self._checks)


class _Values:
    """What one run has on the devices. An array is None where this process has no part of it."""

    def __init__(
        self,
        flat: Flat,
        batch: dict[Key, Input],
        executor: Executor,
        owners: Callable[[Mesh], list[int]],
    ) -> None:
        self._flat, self._batch, self._executor, self._owners = flat, batch, executor, owners
        # Each value's copies, the one that a stage made first.
        self._held: dict[Key, dict[Layout | None, Array]] = {}

    def add(self, ports: Sequence[Port], arrays: Sequence[Array]) -> None:
        self._held |= {port.key: {port.layout: x} for port, x in zip(ports, arrays, strict=True)}

    def drop(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self._held[key]

    def take(self, port: Port, donated: bool = False) -> Array:
        key, spec, layout = port
        copies = self._held.setdefault(key, {})
        if layout in copies and not donated:
            return copies[layout]
        assert layout is not None
        owners, cell = self._owners(layout.mesh), self._flat.state.get(key)
        here = cluster.rank() in owners
        if cell is not None and cell.layout == layout:
            array = self._executor.load(cell, donated) if here else None
        elif not here:
            transfer.supply(spec.shape, layout, self._source(key), owners)
            array = None
        elif (array := self._sent(key, spec, layout)) is None:
            (array,) = self._executor.feeder([(spec, layout)])([self._source(key)])
        copies[layout] = array
        return array

    def commit(self, key: Key, cell: Cell) -> None:
        spec = self._flat.specs[key]
        if self._executor.layout(spec, cell.layout) != cell.layout:
            cell.write(self._source(key))
        elif (array := self.take(Port(key, spec, cell.layout))) is not None:
            self._executor.commit(cell, array)

    def numpy(self, key: Key) -> np.ndarray:
        return self._source(key)(blocks.whole(self._flat.specs[key].shape))

    def _sent(self, key: Key, spec: Spec, layout: Layout) -> Array:
        send = self._executor.send
        if send is None or cluster.job or key in self._batch:
            return None
        cell = self._flat.state.get(key)
        array = self._executor.load(cell, False) if cell else next(iter(self._held[key].values()))
        return send(array, spec, layout)

    def _source(self, key: Key) -> Source:
        spec = self._flat.specs[key]
        if key in self._flat.state:
            return self._flat.state[key].source()
        if (rows := self._batch.get(key)) is not None:
            return blocks.from_array(rows, spec.dtype) if isinstance(rows, np.ndarray) else rows
        layout, array = next(iter(self._held[key].items()))
        assert layout is not None
        local = {} if array is None else self._executor.fetchers(array, layout)
        shards = transfer.owned(spec.shape, layout, local, self._owners(layout.mesh))
        return transfer.source(*spec, shards)
