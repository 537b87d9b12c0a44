"""The `Runner` for XLA: each stage is a program of its own, on its own devices."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import cluster
from ...sharding import Layout, blocks
from ...sharding.blocks import Source
from ..chain import Port
from ..passes.partition import Key, Stage
from ..protocols import Batch, Spec
from ..storage.cell import Cell
from . import arrays, constraints, debugging, executor, hosts
from .arrays import XlaStore

# Gives the function from a stage's inputs to its outputs, which JAX can trace.
Evaluator = Callable[[Stage], Callable[[Sequence[Any]], Sequence[Any]]]


class XlaRunner:
    def __init__(self, evaluator: Evaluator, batch: Batch, *, x64: bool = False) -> None:
        self.replicated: set[str] = set()
        self._evaluator, self._batch = evaluator, batch
        self._precision = functools.partial(jax.enable_x64, True) if x64 else contextlib.nullcontext
        # What the compiler made of the values that stay on their mesh.
        self._chosen: dict[Key, Any] = {}
        self.send: Callable[[Any, Spec, Layout], Any] | None = self._send

    def layout(self, spec: Spec, wanted: Layout) -> Layout:
        return wanted

    def compile(
        self, stage: Stage, inputs: Sequence[Port], outputs: Sequence[Port], donated: Sequence[int]
    ) -> Callable[[list[Any]], Sequence[Any]]:
        evaluate = self._evaluator(stage)
        given = [
            executor.stored(*spec, layout)
            if layout
            else jax.ShapeDtypeStruct(*spec, sharding=self._chosen[key])
            for key, spec, layout in inputs
        ]
        made = [executor.stored(*spec, to) if to else None for _, spec, to in outputs]

        def one_stage(*values: Any) -> list[Any]:
            pairs = zip(values, inputs, strict=True)
            results = evaluate(
                [executor.trim(x, port.spec.shape, port.layout) for x, port in pairs]
            )
            return [
                x if to is None else executor.pad(jnp, x, to.shape)
                for x, to in zip(results, made, strict=True)
            ]

        with self._precision(), debugging.unchecked():
            shardings = [None if to is None else to.sharding for to in made]
            # Unused inputs are kept, since they may be all that names the stage's devices.
            jitted = jax.jit(
                one_stage, donate_argnums=donated, out_shardings=shardings, keep_unused=True
            )
            lowered = jitted.lower(*given)
            constraints.apply(lowered, dataclasses.replace(self._batch, mesh=stage.mesh), given)
            compiled = lowered.compile(executor.options())
        self._chosen |= zip(stage.outputs, compiled.output_shardings, strict=True)

        def call(values: list[Any]) -> Sequence[Any]:
            hosts.turn.take(None)
            with self._precision():
                results = debugging.run(compiled, one_stage, values, donated)
            return jax.block_until_ready(results) if cluster.job else results

        return call

    def load(self, cell: Cell, donated: bool) -> Any:
        store = cell.store(XlaStore)
        with self._precision():
            return store.surrender() if donated else store.array

    def commit(self, cell: Cell, array: Any) -> None:
        cell.store(XlaStore).array = array

    def place(self, spec: Spec, layout: Layout, source: Source) -> Any:
        with self._precision():
            return arrays.from_shards(spec.shape, layout, source)

    def fetchers(self, array: Any, layout: Layout) -> dict[int, Callable[[], np.ndarray]]:
        return arrays.fetchers(array, layout.mesh)

    def _send(self, array: Any, spec: Spec, layout: Layout) -> Any:
        if array.shape != blocks.padded_shape(spec.shape, layout):
            return None
        with self._precision():
            return jax.device_put(array, arrays.sharding(layout.mesh, layout.axes), may_alias=False)
