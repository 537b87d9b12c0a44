"""The `Backend` for TensorFlow: state is `DVariable`s, lent to XLA while that engine runs."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from ... import _compat as keras_compat
from ... import cluster, patching
from ...sharding import Layout, blocks
from ...sharding.blocks import Source
from .. import has_jax
from ..aliases import ArrayLike, Tensor, Tree
from ..cuts import TokenDependency
from ..passes.graph import Graph
from ..protocols import Batch, Program, PureStep, Spec, StepFunction
from ..storage.cell import Cell
from . import _compat, arrays, functions, gpus, to_graph, tracer
from .dtensor import stages
from .dtensor.executor import compile_whole
from .patches import PATCHES
from .programs import GraphProgram, GraphStep
from .stores import Absent, Identity, RemoteStore, VisibleStore, working_kind


class Adapter:
    builds_before_stepping = False
    patches: Sequence[patching.Patch] = PATCHES

    device_count = staticmethod(arrays.device_count)
    owners = staticmethod(arrays.owners)
    is_tracing = staticmethod(tf.inside_function)
    eagerly = staticmethod(tf.init_scope)
    tap = staticmethod(tracer.tap)
    outdate = staticmethod(functions.outdate)

    def __init__(self, engine: str, virtual_cpus: int | None) -> None:
        arrays.start(virtual_cpus, with_jax=engine == "xla")
        self.engines: tuple[str, ...] = (engine,)
        if engine == "auto":
            on_cpus = arrays.device_type() == "CPU"
            self.engines = ("xla", "dtensor") if on_cpus and has_jax() else ("dtensor",)
        if "xla" in self.engines:
            try:
                self._start_xla()
            except RuntimeError as error:
                if engine == "xla":
                    raise
                self.engines = ("dtensor",)
                warnings.warn(f"Using the dtensor engine: {error}", stacklevel=4)

    def _start_xla(self) -> None:
        from ..xla import arrays as xla_arrays
        from ..xla import cache, hosts

        platform = arrays.device_type().lower()
        cpus = arrays.local_device_count() if platform == "cpu" else None
        if platform == "gpu":
            hosts.take_gpus(gpus.chosen())
        xla_arrays.start(platform, cpus, cluster.job.spare if cluster.job else None)
        cache.start()
        self.patches = (*PATCHES, *cache.PATCHES)

    def device_kind(self) -> str:
        return arrays.device_type().lower()

    def device_name(self) -> str:
        gpus = tf.config.get_visible_devices("GPU") if self.device_kind() == "gpu" else []
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return details.get("device_name", self.device_kind())

    def check_target(self, gpu: object) -> NoReturn:
        raise ValueError(
            "compile_for needs the JAX backend, but Keras runs on TensorFlow. Plan in a process "
            "with KERAS_BACKEND=jax, and load the saved plan here."
        )

    def compiling_for(self, gpu: str, count: int, per_host: int) -> NoReturn:
        self.check_target(gpu)

    def device_memory(self) -> int | None:
        if arrays.device_type() == "CPU":
            return None
        if self.engines[0] == "xla":
            return min(_xla_memory("bytes_limit")) or None
        return _compat.memory_limit(arrays.device_type())

    def peak_memory(self) -> int | None:
        if self.engines == ("xla",):
            return max(_xla_memory("peak_bytes_in_use")) or None
        local = tf.config.list_logical_devices("GPU") if self.engines == ("dtensor",) else ()
        peaks = (tf.config.experimental.get_memory_info(device.name)["peak"] for device in local)
        return max(peaks, default=None)

    def new_cell(
        self, variable: keras.Variable, spec: Spec, layout: Layout, source: Source
    ) -> Cell:
        identity = _identity(variable)
        if cluster.rank() not in arrays.owners(layout.mesh):
            return Cell(spec, layout, RemoteStore, source, identity)
        if self.engines[0] == "dtensor":
            return Cell(spec, layout, working_kind(spec.shape, layout), source, identity)
        from ..xla.stores import XlaStore

        return Cell(spec, layout, XlaStore, source, identity)

    def empty_cell(self, variable: keras.Variable, spec: Spec, layout: Layout) -> Cell:
        return Cell.empty(spec, layout, _identity(variable))

    def native(self, cell: Cell) -> Any:
        if RemoteStore in cell.stores:
            if keras_compat.in_symbolic_scope():
                return _for_shapes(cell)
            return Absent(cell)
        if not keras_compat.in_symbolic_scope():  # the user's own ops may follow
            patching.use(patching.TENSORS)
        variable = cell.store(VisibleStore).variable
        variable.cell = weakref.ref(cell)
        return variable

    def operand(self, cell: Cell) -> Tensor:
        if tf.executing_eagerly():
            value = tf.convert_to_tensor(cell.numpy())
        elif keras_compat.in_symbolic_scope():  # Keras only wants shapes
            value = _for_shapes(cell)
            value = tf.convert_to_tensor(value) if _compat.is_recording() else value
        else:
            raise RuntimeError(
                f"the sharded variable {cell.identity.name} is used inside a tf.function or a "
                "tf.data pipeline, where its value would be frozen. Put the code in the model's "
                "train_step or predict_step, or call kd.distribute(model, None) first."
            )
        if _compat.is_recording():
            _compat.record_read(self.native(cell), value)
        return value

    def plain(self, cell: Cell, trainable: bool) -> Any:
        identity = cell.identity
        watched = trainable or identity.trainable
        return identity.give(tf.Variable(cell.numpy(), name=identity.name, trainable=watched))

    def source(self, value: ArrayLike, dtype: np.dtype) -> Source | None:
        if not tf.is_tensor(value):
            return None
        value = tf.convert_to_tensor(value)
        if dtensor.is_dtensor(value):
            return arrays.source(value, dtype)[1]
        return blocks.from_array(arrays.view(value), dtype)

    def input_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(object) if dtype.kind in "SU" else dtype

    def is_traced(self, values: Sequence[Tensor]) -> bool:
        return not tf.executing_eagerly() or _compat.is_recording()

    def trace_settings(self) -> Hashable:
        return tf.config.experimental.tensor_float_32_execution_enabled()

    def step(self, model: keras.Model, kind: str, data: Tree) -> Tree:
        return getattr(model, f"{kind}_step")(data)

    def compile(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], engine: str
    ) -> Program:
        return GraphProgram(GraphStep(function, batch), batch, functools.partial(_compile, engine))

    def trace_graph(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], engine: str
    ) -> Graph:
        return to_graph.read(GraphStep(function, batch), batch, engine)

    def token_dependency(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], length: int
    ) -> TokenDependency | None:
        from . import xla_bridge

        return xla_bridge.token_dependency(GraphStep(function, batch), batch, length)

    def shutdown(self) -> None:
        _compat.clear_kernels()
        if "xla" in self.engines:
            from ..xla import cache

            cache.stop()


def _compile(engine: str, step: PureStep, batch: Batch) -> Program:
    if engine == "dtensor":
        return (compile_whole if batch.anchored is None else stages.compile_step)(step, batch)
    from . import xla_bridge

    return xla_bridge.compile_step(step, batch)


def _for_shapes(cell: Cell) -> tf.Variable:
    """A variable without a value, for a symbolic call."""
    empty = _compat.empty_variable(cell.shape, cell.dtype, cell.identity.name, False)
    return functions.outdate(empty)


def _xla_memory(figure: str) -> list[int]:
    """Read one of JAX's memory figures, since under XLA JAX holds the state and runs the step."""
    from ..xla.arrays import memory

    return memory(figure)


def _identity(variable: keras.Variable) -> Identity:
    if "cell" in vars(variable):
        return variable.cell.identity
    if (plain := keras_compat.plain_value(variable)) is not None:
        return Identity(variable.name, _compat.unique_id(plain), plain.trainable)
    return Identity(variable.name, keras_compat.valueless_key(variable), variable.trainable)
