"""Compiles a pure step for a mesh and runs it on the cells' arrays."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import cluster
from ...sharding import Layout, blocks
from ...sharding.layout import Shape
from .. import effects
from ..protocols import Batch, Input, PureStep
from ..storage.cell import Cell
from . import _compat, constraints, debugging, hosts, rows
from .arrays import XlaStore, from_shards, sharding
from .settings import options

# Enough to keep the devices busy, and few enough that Ctrl-C is prompt and memory is bounded.
STEPS_IN_FLIGHT = 2


class XlaResult:
    def __init__(self, arrays: list[jax.Array], checks: Sequence[str] = ()) -> None:
        self._checks = checks
        self._bad_values, self._arrays = arrays[: bool(checks)], arrays[bool(checks) :]

    def check(self) -> None:
        if self._checks:
            effects.raise_failed(self._checks, *self._bad_values)

    def lazy(self) -> list[Any]:
        return self._arrays

    def numpy(self) -> list[np.ndarray]:
        return [np.array(array) for array in self._arrays]

    def tensors(self) -> list[Any]:
        # A process may go on to compute with its copy alone.
        return list(map(jnp.asarray, self.numpy())) if cluster.job else self._arrays


class XlaProgram:
    def __init__(self, step: PureStep, batch: Batch, *, x64: bool = False) -> None:
        self.replicated: set[str] = set()
        self.cells: Sequence[Cell] = [*step.written, *step.read]
        self._step = step
        self._donated = list(dict.fromkeys([*step.written, *step.patched]))
        self._kept = [cell for cell in step.read if cell not in step.patched]
        self._chain = object() if self._donated else None
        self._precision = functools.partial(jax.enable_x64, True) if x64 else contextlib.nullcontext
        self._in_flight: collections.deque[Any] = collections.deque()
        layouts = [batch.layout(spec) for spec in batch.specs]
        inputs = [stored(*s, to) for s, to in zip(batch.specs, layouts, strict=True)]
        written, read = (
            [stored(cell.shape, cell.dtype, cell.layout) for cell in cells]
            for cells in (self._donated, self._kept)
        )

        def whole_step(written: list[Any], read: list[Any], inputs: list[Any]) -> Any:
            held = dict(zip([*self._donated, *self._kept], [*written, *read], strict=True))
            new, outputs = step.apply(
                [trim(held[cell], cell.shape, cell.layout) for cell in self.cells],
                [
                    trim(x, s.shape, to)
                    for x, s, to in zip(inputs, batch.specs, layouts, strict=True)
                ],
            )
            supply = iter(new)
            for cell in step.written:
                held[cell] = pad(jnp, next(supply), held[cell].shape)
            for cell in step.patched:
                held[cell] = rows.put(held[cell], cell.layout, next(supply), next(supply))
            return [held[cell] for cell in self._donated], outputs

        results = sharding(batch.mesh, ()) if cluster.job else None  # every process reads them
        self._function = whole_step
        with self._precision(), debugging.unchecked():
            shardings = [s.sharding for s in written], results
            jitted = jax.jit(whole_step, donate_argnums=0, out_shardings=shardings)
            lowered = jitted.lower(written, read, inputs)
            self._placers = list(map(_placer, inputs, layouts))
            constraints.apply(lowered, batch, [*written, *read])
            self._fingerprint = _digest(lowered) if cluster.job else ""
            self.compiled = lowered.compile(options(batch))

    def fingerprint(self) -> str:
        return self._fingerprint

    def temporary_bytes(self) -> int | None:
        return self.compiled.memory_analysis().temp_size_in_bytes

    def memory_bytes(self) -> int | None:
        sizes = self.compiled.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return held + sizes.temp_size_in_bytes

    def stage(self, arrays: Sequence[Input]) -> Callable[[], XlaResult]:
        with self._precision():
            placed = [place(array) for place, array in zip(self._placers, arrays, strict=True)]
        return functools.partial(self._run, placed)

    def _run(self, inputs: list[jax.Array]) -> XlaResult:
        if len(self._in_flight) == STEPS_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        written = [cell.store(XlaStore) for cell in self._donated]
        read = [cell.store(XlaStore).array for cell in self._kept]
        hosts.turn.take(self._chain)
        with self._precision():
            arguments = [store.surrender() for store in written], read, inputs
            new, outputs = debugging.run(self.compiled, self._function, arguments, (0,))
        for store, array in zip(written, new, strict=True):
            store.array = array
        if outputs:
            self._in_flight.append(outputs[0])
            hosts.turn.started(self._chain, outputs[0])
        else:
            jax.block_until_ready(new)
        return XlaResult(outputs, self._step.checks)


def _digest(lowered: Any) -> str:
    # The call of `jax.debug.inspect_array_sharding` holds an address.
    text = re.sub("@InspectSharding.*", "", lowered.as_text())
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _placer(spec: jax.ShapeDtypeStruct, layout: Layout) -> Callable[[Input], jax.Array]:
    # `device_put` would compare the array between processes, and wait for them.
    put = _compat.block_putter(spec)
    indices = spec.sharding.addressable_devices_indices_map(spec.shape)

    def place(array: Input) -> jax.Array:
        if not isinstance(array, np.ndarray):
            return from_shards(array.shape, layout, array)
        padded = pad(np, array, spec.shape)
        return put([padded[index] for index in indices.values()], list(indices))

    return place


def stored(shape: Shape, dtype: np.dtype, layout: Layout) -> jax.ShapeDtypeStruct:
    placed = sharding(layout.mesh, layout.axes)
    return jax.ShapeDtypeStruct(blocks.padded_shape(shape, layout), dtype, sharding=placed)


def trim(array: Any, shape: Shape, layout: Layout | None) -> Any:
    """Drop the padding, so that the step never sees it.

    XLA stores an unevenly split array with this same padding, so no data moves.
    """
    if array.shape == shape or layout is None:
        return array
    trimmed = array[blocks.whole(shape)]
    return jax.lax.with_sharding_constraint(trimmed, sharding(layout.mesh, layout.axes))


def pad(numpy: Any, array: Any, shape: Shape) -> Any:
    if array.shape == shape:
        return array
    return numpy.pad(array, [(0, n - m) for n, m in zip(shape, array.shape, strict=True)])
