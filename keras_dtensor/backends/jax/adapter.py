"""The `Backend` for JAX: state is sharded `jax.Array`s, and steps run under XLA."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import keras
import numpy as np

from ... import _compat as keras_compat
from ... import cluster
from ...patching import Patch
from ...sharding import Layout, blocks
from ...sharding.blocks import Source
from ..aliases import ArrayLike, Tensor
from ..cuts import TokenDependency
from ..passes.graph import Graph
from ..protocols import Batch, Program, Spec, StepFunction
from ..storage import transfer
from ..storage.cell import Cell
from ..xla import _compat, arrays, cache, debugging, pipelines, targets
from ..xla.micro_batches import independence
from ..xla.stores import XlaStore
from . import attention, derivatives, to_graph, tracer


class Adapter:
    engines: tuple[str, ...] = ("xla",)
    builds_before_stepping = True
    patches: Sequence[Patch] = (
        *attention.PATCHES,
        *derivatives.PATCHES,
        *targets.PATCHES,
        *cache.PATCHES,
    )
    check_target = staticmethod(targets.check)
    compiling_for = staticmethod(targets.compiling_for)

    owners = staticmethod(arrays.owners)
    is_tracing = staticmethod(_compat.is_tracing)
    eagerly = staticmethod(jax.core.eval_context)
    tap = staticmethod(tracer.tap)
    step = staticmethod(tracer.step)

    def __init__(self, engine: str, virtual_cpus: int | None) -> None:
        if keras.config.is_nnx_enabled():
            raise RuntimeError("keras_dtensor does not support NNX. Unset KERAS_NNX_ENABLED.")
        if not jax.config.jax_threefry_partitionable:
            raise RuntimeError(
                "random values would depend on the mesh. Leave jax_threefry_partitionable on."
            )
        coordinator = cluster.job.servers[0] if cluster.job else None
        arrays.start("cpu" if virtual_cpus else None, virtual_cpus, coordinator)
        cache.start()

    def device_count(self) -> int:
        return len(arrays.devices())

    def device_kind(self) -> str:
        return arrays.devices()[0].platform

    def device_name(self) -> str:
        return arrays.devices()[0].device_kind

    def device_memory(self) -> int | None:
        return arrays.memory("bytes_limit")[0] or None

    def peak_memory(self) -> int | None:
        return max(arrays.memory("peak_bytes_in_use")) or None

    def new_cell(
        self, variable: keras.Variable, spec: Spec, layout: Layout, source: Source
    ) -> Cell:
        return Cell(Spec(spec.shape, self.input_dtype(spec.dtype)), layout, XlaStore, source)

    def empty_cell(self, variable: keras.Variable, spec: Spec, layout: Layout) -> Cell:
        return Cell.empty(Spec(spec.shape, self.input_dtype(spec.dtype)), layout)

    def native(self, cell: Cell) -> Any:
        store = cell.store(XlaStore)
        if store.is_on_host and keras_compat.in_symbolic_scope():
            zeros = jax.numpy.zeros(cell.shape, cell.dtype)
            if isinstance(zeros, jax.core.Tracer):  # Keras only wants shapes, so fetch nothing
                return zeros
        if store.array.shape == cell.shape and not store.is_on_host:
            return store.array
        layout = blocks.even_layout(cell.shape, cell.layout)
        with self.eagerly():
            return arrays.from_shards(cell.shape, layout, cell.source())

    operand = native

    def plain(self, cell: Cell, trainable: bool) -> Any:
        return jax.numpy.asarray(cell.numpy())

    def outdate(self, plain: Any) -> None:
        """Do nothing: a `jax.jit` holds values, and no variable that could go out of date."""

    def source(self, value: ArrayLike, dtype: np.dtype) -> Source | None:
        if isinstance(value, jax.Array):
            return transfer.source(value.shape, dtype, arrays.shards(value))
        return None

    def input_dtype(self, dtype: np.dtype) -> np.dtype:
        if dtype.kind in "OSU":
            raise ValueError(
                "a batch holds strings, which models on JAX can't take. Turn them into numbers "
                "in the input pipeline, for example with dataset.map(vectorizer)."
            )
        return jax.dtypes.canonicalize_dtype(dtype)

    def is_traced(self, values: Sequence[Tensor]) -> bool:
        return any(isinstance(value, jax.core.Tracer) for value in values)

    def trace_settings(self) -> Hashable:
        return jax.config.jax_default_matmul_precision

    def compile(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], engine: str
    ) -> Program:
        with _refusing_debuggers():
            step = tracer.trace(function, batch, cells)
            return pipelines.compile_step(step, batch)

    def trace_graph(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], engine: str
    ) -> Graph:
        with _refusing_debuggers():
            return to_graph.read(*tracer.record(function, batch, cells)[:2])

    def token_dependency(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], length: int
    ) -> TokenDependency | None:
        step = tracer.trace(function, batch, cells)
        return independence.find(step, batch.specs, (batch.rows, length))

    def shutdown(self) -> None:
        jax.clear_caches()
        cache.stop()


@contextmanager
def _refusing_debuggers() -> Iterator[None]:
    """Raise an error with the remedy if a debugging tool of JAX can't work in this step."""
    debugging.require_jit()
    if jax.config.jax_check_tracer_leaks:  # it would find the variables' values, which we hold
        raise ValueError(
            "a distributed step can't be traced under jax.checking_leaks. Turn it off, or "
            f"{debugging.ON_ONE_DEVICE}."
        )
    try:
        yield
    except ValueError as error:
        if "ordered effects are not supported" not in str(error):
            raise
        raise ValueError(
            "JAX can't order prints or callbacks across devices. Leave out ordered=True, or "
            f"{debugging.ON_ONE_DEVICE}."
        ) from error
