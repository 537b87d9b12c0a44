"""Hands a TensorFlow step to XLA's partitioner. JAX serves only as compiler and runtime."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...sharding import Axes, EngineError
from ..protocols import Batch, PureStep
from ..xla._compat import call_hlo
from ..xla.constraints import CONSTRAINT_TARGET
from ..xla.executor import XlaProgram
from . import _compat, arrays
from .functionalize import Functionalizer
from .programs import GraphStep


class XlaFunctionalizer(Functionalizer):
    engine = "xla"

    def constrain(self, tensor: tf.Tensor, axes: Axes) -> tf.Tensor:
        return _compat.custom_call(tensor, CONSTRAINT_TARGET, json.dumps(axes))

    def barrier(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return _compat.optimization_barrier(tensors)


def compile_step(step: GraphStep, batch: Batch) -> XlaProgram:
    cells, written = [*step.written, *step.read], len(step.written) + 2 * len(step.patched)
    specs = [tf.TensorSpec(cell.shape, cell.dtype) for cell in cells]
    specs += [tf.TensorSpec(*spec) for spec in batch.specs]

    def pure(*values: Any) -> list[Any]:
        new, outputs = step.apply(XlaFunctionalizer, values[: len(cells)], values[len(cells) :])
        return [*new, *outputs]

    call = as_jax_function(pure, specs)

    def apply(state: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        flat = call([*state, *inputs])
        return flat[:written], flat[written:]

    # TensorFlow's programs hold 64-bit values, which JAX would otherwise narrow.
    pure_step = PureStep(step.written, step.read, apply, step.patched, step.checks)
    return XlaProgram(pure_step, batch, x64=True)


def as_jax_function(
    function: Callable[..., list[Any]], specs: Sequence[tf.TensorSpec]
) -> Callable[[Sequence[Any]], list[Any]]:
    pure = tf.function(function, jit_compile=True, autograph=False)
    outputs = pure.get_concrete_function(*specs).outputs
    if not all(tensor.shape.is_fully_defined() for tensor in outputs):
        raise EngineError("the xla engine can't give an output whose shape depends on the data.")
    try:
        compiler = pure.experimental_get_compiler_ir(*specs)
        hlo = compiler(stage="hlo_serialized", platform_name=arrays.device_type())
    except (ValueError, tf.errors.OpError) as error:
        raise EngineError(
            f'the xla engine can\'t compile this step, though engine="dtensor" may: {error!s:.600}'
        ) from error
    results = [(tuple(tensor.shape), tensor.dtype.as_numpy_dtype) for tensor in outputs]
    return lambda values: call_hlo(hlo, values, results)
