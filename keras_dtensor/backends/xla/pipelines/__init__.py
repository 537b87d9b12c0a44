"""Cuts a step into one-mesh programs, for pipeline parallelism and for repeated blocks.

As in GPipe, the model is cut into stages and the batch into micro-batches, so that each stage works
on another micro-batch. In 1F1B, a stage alternates one forward and one backward pass, which bounds
the activations that it holds. The time that stages wait while the pipeline fills and drains is the
bubble. Interleaving, as in Megatron-LM, shrinks it: each mesh runs several virtual stages.

This is the one way in which XLA's steps are cut. Placements without micro-batches are a pipeline of
one micro-batch, and a deep model on one mesh is a pipeline of one stage. The step is lowered to
StableHLO as if one mesh held it all, and then:

1. `locating` gives each op a mesh, by its layer's tag or by its inputs.
2. `micro_batches.schedule` decides which ops run for each micro-batch, and which run once.
3. `grouping` gathers the ops into groups. Where blocks repeat, `sharing` cuts each group by block,
   `boundaries` mends the cuts, and `canonical` sorts the ops so that alike groups read the same.
4. `programs` compiles each group for its mesh, once for all those with the same text and layouts.
5. `building` orders the programs, and the sends and receives between them, as a list of `actions`.
6. `offloading` adds the transfers of what waits in host memory, if anything does.

No op is changed, so the numbers are those of the uncut step.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir

from .... import cluster
from ....sharding import Layout, Mesh
from ....sharding.blocks import padded_shape
from ....sharding.options import ACTIVATIONS
from ....sharding.schedules import StageTask
from ... import progress, staging
from ...aliases import Function, Tree
from ...blocks import LEAST_BLOCKS, Blocks
from ...protocols import Batch, Input, Listing, Program, PureStep, Spec
from ...results import Result
from ...storage import transfer
from ...storage.cell import Cell
from .. import arrays, debugging, executor, hosts, offload
from .. import targets as gpus
from ..micro_batches import reading, tiles
from ..stores import XlaStore
from . import costs, offloading
from .actions import Run, Values
from .building import EVERYWHERE, FED, STORED, Argument, Builder, Target, for_host
from .programs import LoweredStep, is_here
from .send_recv import Dispatcher
from .sharing import LittleToShare


class _Memory(NamedTuple):
    """A device's bytes at the peak, the part of them that is not state, and those on its host."""

    peak: int
    working: int
    host: int


def compile_step(
    step: PureStep, batch: Batch, precision: executor.Precision = contextlib.nullcontext
) -> Program:
    """Compile a step by blocks if many are alike, and otherwise by stages or as one program."""
    least = 2 if batch.options.offload else LEAST_BLOCKS  # transfers fall between programs
    if batch.calls and batch.anchored is None and (blocks := batch.calls.blocks(least)):
        stages = batch.stages or staging.Staging(
            batch.mesh, batch.axes, step.cells, 1, is_pipelined=True, has_tags=False
        )
        progress.doing(f"comparing {len(blocks.layers)} blocks")
        with contextlib.suppress(LittleToShare):
            return Pipeline(step, dataclasses.replace(batch, stages=stages), precision, blocks)
    if batch.stages:
        return Pipeline(step, batch, precision, Blocks())
    return executor.XlaProgram(step, batch, precision)


@contextlib.contextmanager
def _noting_losses(stores: Sequence[XlaStore | None]) -> Iterator[None]:
    """Add to an error whether the programs before it had updated any of `stores` in place."""
    try:
        yield
    except Exception as error:
        if any(store and store.array.is_deleted() for store in stores):
            error.add_note(
                "The step failed after it had begun to update the model, whose state is lost. "
                "Restore a checkpoint."
            )
        raise


class Pipeline(Program):
    """A step on several meshes, or with repeated blocks, compiled as a list of actions.

    Every process goes through the whole list, so that all send and receive in one order. A process
    compiles and runs only the programs of meshes in which it has a device.
    """

    def __init__(
        self,
        step: PureStep,
        batch: Batch,
        precision: executor.Precision,
        blocks: Blocks,
    ) -> None:
        assert batch.stages is not None
        self.shares_blocks = bool(blocks)
        if batch.anchored is not None:
            staging.require_no_tables(step.patched)
        self.cells, self._step, self._batch, self._precision = step.cells, step, batch, precision
        self._stages, self._dispatcher = batch.stages, Dispatcher()
        self._changed, kept = executor.split_state(step)
        self._state = [*self._changed, *kept]
        self._in_flight: collections.deque[list[jax.Array]] = collections.deque()
        with precision(), debugging.unchecked():
            lowered = executor.lowered_on_one_mesh(step, batch)
            block = tiles.apply(lowered, batch)
            self._fingerprint = executor.digest(lowered) if cluster.job else ""
            uncut = LoweredStep(lowered, batch, self._dispatcher, blocks)
            with uncut.module.context, ir.Location.unknown():
                block = block or reading.read(uncut.module)[1]
                if len(block.arguments) > len(self._state) + len(batch.specs):  # it takes a token
                    if blocks:
                        raise LittleToShare
                    raise ValueError("ordered effects are not supported in a pipeline")
                specs = [uncut.spec(x.type) for x in block.arguments]
                arguments = [
                    *map(self._argument, self._state),
                    *(Argument(FED, batch.layout(spec)) for spec in batch.specs),
                ]
                targets = [self._target(cell, n) for n, cell in enumerate(self._changed)]
                outputs = block.results[len(targets) :]
                targets += [for_host(self._stages.home, len(x.shape)) for x in outputs]
                built = Builder(uncut, block, arguments, targets, batch.cut, is_outermost=True)
        self.replicated = set(built.notes)
        if not self._stages.is_pipelined:
            copied = (self._state[number] for number in built.copied_weights())
            self.replicated.update(map(staging.copied_weight, copied))
        self.action_list, numbers = (
            built.action_list(),
            {key: n for n, key in enumerate(built.arguments)},
        )
        self._on_host = self._offload(specs)
        # For each of the batch's arrays on each mesh that reads it: number, padded spec, layout.
        self._fed = {
            slot: (numbers[slot[0]] - len(self._state), specs[numbers[slot[0]]], layout)
            for slot, layout in built.fed.items()
        }
        self._feeder = functools.cache(executor.feeder)
        self._memory = self._local_memory(specs)
        if not gpus.current.get():  # a dry run has compiled every stage, and may be alone
            told = list(map(_Memory._make, cluster.exchange("the stages' memory", self._memory)))
            self._memory = max(told)._replace(host=max(own.host for own in told))
            offload.require_room(self._memory.host * len(arrays.memory("bytes_limit")))
        self.host_bytes = self._memory.host

    def _offload(self, specs: Sequence[Spec]) -> list[bool]:
        """Add the transfers to the actions, and return whether each cell rests on the host."""
        given, sizes, cells = self.action_list, {}, []
        if not self._batch.options.offload:
            return [False] * len(self._state)
        if ACTIVATIONS in self._batch.options.offload:
            made = costs.results_of_programs(given)
            sizes = {slot: size for slot, size in made if size >= offload.LEAST_BYTES}
            sizes = {slot: size for slot, size in sizes.items() if slot not in given.results}
        state, changed = set(), set()
        for number, (key, cell) in enumerate(zip(given.arguments, self._state, strict=False)):
            size, slots = costs.share(specs[number], cell.layout), [(key, cell.layout.mesh)]
            is_asked = cell in self._batch.offloaded and cell not in self._step.patched
            cells.append(is_asked and size >= offload.LEAST_BYTES)
            if cells[-1] and number < len(self._changed):
                changed.add(slots[0])
                slots.append(given.results[number])
            if cells[-1]:
                sizes |= dict.fromkeys(slots, size)
                state.update(slots)
        self.action_list = offloading.offloaded(given, sizes, state, changed)
        return cells

    def _argument(self, cell: Cell) -> Argument:
        is_stored = cell in self._stages.anchored and self._stages.computes_on(cell.layout.mesh)
        return Argument(STORED if is_stored else EVERYWHERE, cell.layout)

    def _target(self, cell: Cell, number: int) -> Target:
        """Update a weight or a split value on its own mesh. Other state is sent there whole."""
        is_direct = cell in self._stages.anchored or cell.layout.is_split
        return Target(cell.layout, is_direct and self._stages.computes_on(cell.layout.mesh), number)

    def _local_memory(self, specs: Sequence[Spec]) -> _Memory:
        """Return the memory of this process's fullest stage."""
        held: collections.Counter[Any] = collections.Counter()
        for spec, cell, on_host in zip(specs, self._state, self._on_host, strict=False):
            mesh = cell.layout.mesh
            held[offloading.Host(mesh) if on_host else mesh] += costs.share(spec, cell.layout)
        for _, spec, layout in self._fed.values():
            held[layout.mesh] += costs.share(spec, layout)
        peaks = costs.peaks(self.action_list, held)
        meshes = [mesh for mesh in peaks if isinstance(mesh, Mesh) and is_here(mesh)]
        on_hosts = [size for mesh, size in peaks.items() if not isinstance(mesh, Mesh)]
        fullest = max(((peaks[mesh], peaks[mesh] - held[mesh]) for mesh in meshes), default=(0, 0))
        return _Memory(*fullest, max(on_hosts, default=0))

    def fingerprint(self) -> str:
        return self._fingerprint

    def memory_bytes(self) -> int | None:
        return self._memory.peak

    def temporary_bytes(self) -> int | None:
        return self._memory.working

    def listing(self) -> Listing:
        runs = [x for x in self.action_list.actions if isinstance(x, Run) and not x.part]
        if not self._stages.has_tags:
            return costs.listing(self.action_list)
        main = collections.Counter(x.section for x in runs).most_common(1)
        turns: list[StageTask] = [x.task for x in runs if x.section == main[0][0]]
        return costs.listing(self.action_list)._replace(turns=turns)

    def bind(self, arrays: Sequence[Input]) -> Callable[[], Result]:
        with self._precision():
            fed = {
                slot: self._feed(arrays[n], spec, to) for slot, (n, spec, to) in self._fed.items()
            }
        via_host = not self._stages.is_pipelined
        return lambda: Result(self._run(dict(fed), arrays), self._step.checks, via_host)

    def _feed(self, array: Input, spec: Spec, layout: Layout) -> jax.Array | None:
        """Start copying one of the batch's arrays to a stage. A remote stage gives None."""
        if array.shape != spec.shape and padded_shape(array.shape, layout) != spec.shape:
            array = arrays.pad(np, np.asarray(array), spec.shape)
        if is_here(layout.mesh):
            return self._feeder(Spec(array.shape, spec.dtype), layout)(array)
        if not isinstance(array, np.ndarray):
            transfer.supply(array.shape, layout, array, arrays.owners(layout.mesh))
        return None

    def _run(self, values: Values, batch: Sequence[Input]) -> list[jax.Array]:
        """Start one step, put the new state in the cells, and return the outputs."""
        debugging.require_jit()
        if len(self._in_flight) == executor.STEPS_IN_FLIGHT:
            jax.block_until_ready(self._in_flight.popleft())
        stores = [x.store(XlaStore) if is_here(x.layout.mesh) else None for x in self._state]
        pairs = zip(stores, self._on_host, strict=True)
        misplaced = [(store, to) for store, to in pairs if store and store.is_on_host != to]
        # What leaves the devices goes first, and makes room.
        for moving, to_host in sorted(misplaced, key=lambda pair: not pair[1]):
            moving.rest(to_host)
        hosts.order.wait(self)
        count = len(self._changed)
        with self._precision(), _noting_losses(stores[:count]):
            for number, (key, cell, store) in enumerate(
                zip(self.action_list.arguments, self._state, stores, strict=False)
            ):
                array = store and (store.surrender() if number < count else store.array)
                slot = key, cell.layout.mesh
                values[offloading.on_host(slot) if self._on_host[number] else slot] = array
            replay = None if cluster.job else functools.partial(self._replay, batch)
            if self._stages.is_pipelined or not debugging.forbidden():
                results = self.action_list.run(values)
                debugging.check(results, None if self._stages.has_tags else replay)
            else:
                results = self.action_list.run(values, lambda made: debugging.check(made, replay))
        for store, array in zip(stores[:count], results, strict=False):
            if store:
                store.array = array
        self._in_flight.append(self._dispatcher.latest())
        hosts.order.started(self, self._in_flight[-1])
        return results[count:]

    def _replay(self, batch: Sequence[Input]) -> tuple[Function, Sequence[Tree]]:
        """Return the uncut step and host copies of its arguments, to find the op behind a NaN."""
        state = (
            [np.asarray(cell.store(XlaStore).array) for cell in cells]
            for cells in executor.split_state(self._step)
        )
        inputs = (
            arrays.pad(np, np.asarray(x), padded_shape(spec.shape, self._batch.layout(spec)))
            for x, spec in zip(batch, self._batch.specs, strict=True)
        )
        return executor.on_padded_arrays(self._step, self._batch), [*state, *inputs]
