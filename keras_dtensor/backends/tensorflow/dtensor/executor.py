"""Runs a step on native DTensor, updating the cells' `DVariable`s in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from ....sharding import EngineError, Layout, blocks
from ....sharding.layout import names_in
from ... import effects
from ...protocols import Batch, Input, Spec
from ...storage.cell import Cell
from .. import _compat, arrays
from ..programs import GraphStep
from ..stores import VisibleStore, working_store
from . import buckets
from .flows import Flows
from .layouts import Propagation
from .rewrites import DTensorFunctionalizer
from .rows import StoredRows


class DTensorResult:
    def __init__(self, values: list[np.ndarray], checks: Sequence[str] = ()) -> None:
        self._checks = checks
        self._bad_values, self._values = values[: bool(checks)], values[bool(checks) :]

    def check(self) -> None:
        if self._checks:
            effects.raise_failed(self._checks, *self._bad_values)

    def numpy(self) -> list[np.ndarray]:
        return self._values

    lazy = tensors = numpy


class DTensorProgram:
    def __init__(self, step: GraphStep, batch: Batch) -> None:
        if batch.narrow_sums:
            raise EngineError(
                "the dtensor engine adds gradients up in their own dtype. Leave reduce_dtype out, "
                'compute in "mixed_bfloat16", or use engine="xla".'
            )
        self.cells: Sequence[Cell] = [*step.written, *step.read]
        self.replicated: set[str] = set()
        self._mesh = arrays.native_mesh(batch.mesh)
        self._patched, self._checks = step.patched, step.checks
        self._layouts = [self._input_layout(batch, spec) for spec in batch.specs]
        self._call, self._flows = self._traced(step, batch), Flows()

    def _traced(self, step: GraphStep, batch: Batch) -> Callable[[list[Any]], Any]:
        stores = [working_store(cell) for cell in self.cells]

        @tf.function(autograph=False)
        def run(*inputs: Any) -> list[Any]:
            layouts = Propagation(batch.mesh, self.replicated)
            state = [
                self._load(layouts, store, cell in step.gathered)
                for cell, store in zip(self.cells, stores, strict=True)
            ]
            given = [
                layouts.relayout(x, _specs(to)) for x, to in zip(inputs, self._layouts, strict=True)
            ]
            new, outputs = step.apply(
                functools.partial(DTensorFunctionalizer, layouts), state, given
            )
            new, patches = new[: len(step.written)], new[len(step.written) :]
            stored = layouts.settle([_to_stored(x, to) for x, to in zip(new, stores, strict=False)])
            stored = [
                layouts.relayout(x, _specs(to.unfolded))
                for x, to in zip(stored, stores, strict=False)
            ]
            outputs = [layouts.relayout(x, layouts.specs(x)) for x in layouts.settle(outputs)]
            outputs += [layouts.relayout(x, [None] * x.shape.rank) for x in layouts.settle(patches)]
            buckets.combine(layouts)
            # Nothing is assigned until everything is computed, so a failed step changes nothing.
            with tf.control_dependencies([*stored, *outputs]):
                done = tf.no_op()
            with tf.control_dependencies([done]):
                for value, store in zip(stored, stores, strict=False):
                    store.variable.assign(value, read_value=False)
            return outputs

        concrete = run.get_concrete_function(*(tf.TensorSpec(*spec) for spec in batch.specs))
        if not concrete.outputs and not step.written:
            return lambda _: []  # DTensor refuses a program that does nothing
        return _compat.flat_caller(concrete)

    def _input_layout(self, batch: Batch, spec: Spec) -> Layout:
        layout = batch.layout(spec)
        if not layout.is_split:
            return Layout.replicated(batch.mesh, len(spec.shape))
        name = next(name for name in batch.axes if batch.mesh.shape[name] > 1)
        if spec.shape[0] % batch.mesh.shape[name]:
            self.replicated.add(f"the batch of {spec.shape[0]} rows")
            return Layout.replicated(batch.mesh, len(spec.shape))
        return Layout((name, *layout.axes[1:]), batch.mesh)

    def _load(self, layouts: Propagation, store: VisibleStore, by_rows: bool) -> Any:
        """A variable's value in its true shape, gathered as far as that takes."""
        value = layouts.relayout(store.variable.read_value(), _specs(store.unfolded))
        if by_rows and store.layout.is_split:
            return StoredRows(value, store)
        shape = store.spec.shape
        padded = blocks.padded_shape(shape, store.layout)
        if value.shape != padded:
            value = tf.reshape(value, padded)
        if padded != shape:
            self.replicated.add(f"the padded {store.identity.name} {shape}")
            value = tf.slice(value, [0] * len(shape), shape)
        return value

    def fingerprint(self) -> str:
        return ""  # `GraphProgram` has the traced graph's

    def temporary_bytes(self) -> int | None:
        return None

    memory_bytes = temporary_bytes

    def stage(self, inputs: Sequence[Input]) -> Callable[[], DTensorResult]:
        placed = [
            arrays.from_shards(x.shape, layout, x.__getitem__ if isinstance(x, np.ndarray) else x)
            for x, layout in zip(inputs, self._layouts, strict=True)
        ]
        return functools.partial(self._run, placed)

    def _run(self, inputs: list[Any]) -> DTensorResult:
        for cell in self.cells:
            working_store(cell)
        with self._flows.present(inputs):
            outputs = attempt(self._mesh, self._call, inputs)
        values = [arrays.to_numpy(output) for output in outputs]
        for cell in reversed(self._patched):  # DTensor has no scatter into a variable
            rows, ids = values.pop(), values.pop()
            working_store(cell).put_rows(ids, rows)
        return DTensorResult(values, self._checks)


def attempt(mesh: dtensor.Mesh, call: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
    with dtensor.default_mesh(mesh):  # which does not survive an exception
        try:
            outputs = call(inputs)
            _compat.wait()
            return outputs
        except tf.errors.OpError as error:
            fault = error.message.split("<unknown>")[0]  # the rest is the whole program
    raise EngineError(f"the dtensor engine can't run this step: {fault:.800}")


def _specs(layout: Layout) -> list[str | None]:
    return [next(iter(names_in(axis)), None) for axis in layout.axes]


def _to_stored(value: tf.Tensor, store: VisibleStore) -> tf.Tensor:
    shape = store.spec.shape
    padded = blocks.padded_shape(shape, store.layout)
    if padded != shape:
        value = tf.pad(value, [(0, n - m) for n, m in zip(padded, shape, strict=True)])
    if value.shape != store.variable.shape:
        value = tf.reshape(value, store.variable.shape)
    return value
