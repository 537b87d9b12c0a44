"""Hands a TensorFlow step to XLA's partitioner. JAX serves only as compiler and runtime."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence

import jax
import numpy as np
import tensorflow as tf

from ...sharding import Axes, EngineError
from ..aliases import Tensor
from ..cuts import TokenDependency
from ..passes import tags
from ..protocols import Batch, Program, PureStep, Spec
from ..xla import pipelines
from ..xla._compat import call_hlo
from ..xla.constraints import CONSTRAINT_TARGET
from ..xla.micro_batches import independence
from . import _compat, arrays
from .functionalize import Functionalizer
from .programs import GraphStep, flat_function


class XlaFunctionalizer(Functionalizer):
    """Writes sharding constraints and barriers as the ops that XLA's HLO has for them."""

    engine = "xla"

    def constrain(self, tensor: tf.Tensor, axes: Axes) -> tf.Tensor:
        return _compat.custom_call(tensor, CONSTRAINT_TARGET, json.dumps(axes))

    def _apply(
        self, op: tf.Operation, inputs: list[Tensor], wanted: list[bool]
    ) -> Sequence[Tensor]:
        """Copy an op under its tags, so that the HLO has them too."""
        if not (scope := tags.only(op.name)):
            return super()._apply(op, inputs, wanted)
        with tf.compat.v1.get_default_graph().name_scope(scope):
            return super()._apply(op, inputs, wanted)

    def barrier(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.name_scope(tags.ORDERS):
            return _compat.optimization_barrier(tensors)


def compile_step(step: PureStep, batch: Batch) -> Program:
    """Lower a TensorFlow step to HLO, and compile that as a JAX step is compiled."""
    # TensorFlow's programs hold 64-bit values, which JAX would otherwise narrow.
    x64 = functools.partial(jax.enable_x64, True)
    return pipelines.compile_step(_bridged(step, batch.specs), batch, x64)


def token_dependency(step: GraphStep, batch: Batch, length: int) -> TokenDependency | None:
    """Act as `Backend.token_dependency`."""
    zeros = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in batch.specs]
    specs = [Spec(x.shape, x.dtype) for x in (*step.batch_arrays(zeros), *step.live_arrays(False))]
    with jax.enable_x64(True):
        return independence.find(_bridged(step.pure(), specs), specs, (batch.rows, length))


def _bridged(step: PureStep, specs: Sequence[Spec]) -> PureStep:
    """Return `step` with an `apply` that JAX can trace."""
    call = _as_jax_function(*flat_function(step, XlaFunctionalizer, specs))
    written = len(step.written) + 2 * len(step.patched)

    def apply(state: list[Tensor], inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        flat = list(call([*state, *inputs]))
        return flat[:written], flat[written:]

    return dataclasses.replace(step, apply=apply)


def _as_jax_function(
    pure: tf.types.experimental.PolymorphicFunction, specs: Sequence[tf.TensorSpec]
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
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
