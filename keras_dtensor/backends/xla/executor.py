"""Compiles and runs a step as one XLA program, for both backends.

A step on several meshes is lowered here too, and then cut into programs by `pipelines`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ... import cluster
from ...sharding import Layout, blocks
from ...sharding.layout import Shape
from ..aliases import Tree
from ..protocols import Batch, Input, Listing, Program, PureStep, Spec
from ..results import Result
from ..storage.cell import Cell
from . import (
    _compat,
    arithmetic,
    arrays,
    constraints,
    debugging,
    hlo,
    hosts,
    micro_batches,
    rows,
    settings,
    sums,
)
from .arrays import pad, sharding
from .micro_batches import tiles
from .stores import XlaStore

# Enough to keep the devices busy, and few enough that Ctrl-C is prompt and memory is bounded.
STEPS_IN_FLIGHT = 2

# Opens the scope in which a step is lowered, fed and run. TensorFlow's turns 64-bit types on.
Precision = Callable[[], contextlib.AbstractContextManager[object]]


class XlaProgram(Program):
    """A step on one mesh. Each run donates the state that it changes, and does not wait."""

    def __init__(
        self, step: PureStep, batch: Batch, precision: Precision = contextlib.nullcontext
    ) -> None:
        self.cells, self.replicated = step.cells, set()
        self._precision, self._mesh, self._checks = precision, batch.mesh, step.checks
        self._changed, self._kept = split_state(step)
        self._chain = object() if self._changed else None
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._inputs = [(spec, batch.layout(spec)) for spec in batch.specs]

        changed, kept = (
            [_stored(cell.shape, cell.dtype, cell.layout) for cell in cells]
            for cells in (self._changed, self._kept)
        )
        inputs = [_stored(*spec, layout) for spec, layout in self._inputs]
        # The compiler might split uneven outputs in a way that JAX has no name for.
        outputs = None if batch.is_even and not arrays.spans_hosts() else sharding(batch.mesh, ())
        self._function = on_padded_arrays(step, batch)
        with precision(), debugging.unchecked():
            lowered = jax.jit(
                self._function,
                donate_argnums=0,
                out_shardings=([x.sharding for x in changed], outputs),
            ).lower(changed, kept, *inputs)
            sums.count_initial_values_once(lowered)
            tiles.apply(lowered, batch)
            if batch.cut:
                self.replicated.update(micro_batches.apply(lowered, batch.cut))
            constraints.apply(lowered, batch, [*changed, *kept])
            self._fingerprint = digest(lowered) if cluster.job else ""
            self.compiled = settings.compiled(lowered, batch)

    def fingerprint(self) -> str:
        return self._fingerprint

    def temporary_bytes(self) -> int | None:
        return self.compiled.memory_analysis().temp_size_in_bytes

    def memory_bytes(self) -> int | None:
        sizes = self.compiled.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return held + sizes.temp_size_in_bytes

    def listing(self) -> Listing:
        text = self.compiled.as_text() or ""
        return Listing(text, list(hlo.collectives(text, self._mesh)), arithmetic.flops(text))

    @functools.cached_property
    def _feeders(self) -> list[Callable[[Input], jax.Array]]:
        """Made at the first batch, since devices that only compile can't be fed."""
        return [feeder(spec, layout) for spec, layout in self._inputs]

    def bind(self, arrays: Sequence[Input]) -> Callable[[], Result]:
        with self._precision():
            inputs = [feed(array) for feed, array in zip(self._feeders, arrays, strict=True)]
        return lambda: Result(self.run(inputs), self._checks)

    def run(self, inputs: list[jax.Array]) -> list[jax.Array]:
        """Start one step, put the new state in the cells, and return the outputs."""
        if len(self._in_flight) == STEPS_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        changed = [cell.store(XlaStore).rest(False) for cell in self._changed]
        kept = [cell.store(XlaStore).rest(False).array for cell in self._kept]
        hosts.order.wait(self._chain)
        with self._precision():
            arguments = [store.surrender() for store in changed], kept, *inputs
            new, outputs = debugging.run(self.compiled, self._function, arguments)
        for store, array in zip(changed, new, strict=True):
            store.array = array
        if outputs:
            self._in_flight.append(outputs[0])
            hosts.order.started(self._chain, outputs[0])
        else:
            jax.block_until_ready(new)
        return outputs


def split_state(step: PureStep) -> tuple[list[Cell], list[Cell]]:
    """Return the cells that a step changes, and the cells that it only reads."""
    changed = list(dict.fromkeys([*step.written, *step.patched]))
    return changed, [cell for cell in step.read if cell not in step.patched]


def lowered_on_one_mesh(step: PureStep, batch: Batch) -> jax.stages.Lowered:
    """Lower a step that has stages as if one mesh held them all."""
    everywhere: jax.sharding.Sharding = sharding(batch.mesh, ())
    if batch.anchored is not None:
        # Placements differ in size from the batch's mesh. For several devices, JAX would lower
        # cuDNN's attention to a callback that partitions it for that mesh alone.
        everywhere = jax.sharding.make_single_device_sharding(arrays.devices()[0])

    def padded(shape: Shape, dtype: np.dtype, layout: Layout) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(blocks.padded_shape(shape, layout), dtype, sharding=everywhere)

    state = ([padded(x.shape, x.dtype, x.layout) for x in cells] for cells in split_state(step))
    inputs = (padded(*spec, batch.layout(spec)) for spec in batch.specs)
    lowered = jax.jit(on_padded_arrays(step, batch), keep_unused=True).lower(*state, *inputs)
    sums.count_initial_values_once(lowered)
    return lowered


def on_padded_arrays(step: PureStep, batch: Batch) -> Callable[..., Tree]:
    """Return `step` as a function of padded arrays: the two lists of `split_state`, and the batch.

    The function gives the changed cells' new arrays, padded again, and the step's outputs.
    """
    changed, kept = split_state(step)

    def on_mesh(layout: Layout) -> Layout | None:
        """Before a step is cut into stages, no op may name the devices of one stage."""
        if batch.stages is None:
            return layout
        return Layout(layout.axes, batch.mesh) if batch.anchored is None else None

    def padded_step(old: list[jax.Array], read: list[jax.Array], *inputs: jax.Array) -> Tree:
        held = dict(zip([*changed, *kept], [*old, *read], strict=True))
        given = [
            _trim(x, spec.shape, on_mesh(batch.layout(spec)))
            for x, spec in zip(inputs, batch.specs, strict=True)
        ]
        if batch.cut:
            given = [micro_batches.marked(x) if x.shape[:1] == (batch.rows,) else x for x in given]
        state = [_trim(held[cell], cell.shape, on_mesh(cell.layout)) for cell in step.cells]
        new, outputs = step.apply(state, given)
        supply = iter(new)
        for cell in step.written:
            held[cell] = pad(jnp, next(supply), held[cell].shape)
        for cell in step.patched:
            table = Layout(cell.layout.axes, batch.mesh)
            held[cell] = rows.put(held[cell], table, next(supply), next(supply))
        return [held[cell] for cell in changed], outputs

    return padded_step


def digest(lowered: jax.stages.Lowered) -> str:
    """Return a hash of a lowered step, which is equal in processes that compute the same."""
    # The call of `jax.debug.inspect_array_sharding` holds an address.
    text = re.sub("@InspectSharding.*", "", lowered.as_text())
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def feeder(spec: Spec, layout: Layout) -> Callable[[Input], jax.Array]:
    """Return a function that pads one of a batch's arrays and starts copying it to the devices."""
    stored = _stored(*spec, layout)
    # `device_put` would compare the array between processes, and wait for them.
    put = _compat.block_putter(stored)
    indices = stored.sharding.addressable_devices_indices_map(stored.shape)

    def place(array: Input) -> jax.Array:
        if not isinstance(array, np.ndarray):
            return arrays.from_shards(spec.shape, layout, array)
        padded = pad(np, array, stored.shape)
        return put([padded[index] for index in indices.values()], list(indices))

    return place


def _stored(shape: Shape, dtype: np.dtype, layout: Layout) -> jax.ShapeDtypeStruct:
    placed = sharding(layout.mesh, layout.axes)
    return jax.ShapeDtypeStruct(blocks.padded_shape(shape, layout), dtype, sharding=placed)


def _trim(array: jax.Array, shape: Shape, layout: Layout | None) -> jax.Array:
    """Drop the padding, so that the step never sees it.

    XLA stores an unevenly split array with this same padding, so no data moves.
    """
    if array.shape == shape:
        return array
    trimmed = array[blocks.whole(shape)]
    if layout is None:
        return trimmed
    return jax.lax.with_sharding_constraint(trimmed, sharding(layout.mesh, layout.axes))
