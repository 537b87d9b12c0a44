"""Hands a TensorFlow step to XLA's partitioner. JAX serves only as compiler and runtime."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence

import tensorflow as tf

from ...sharding import Axes, EngineError
from ..aliases import Tensor
from ..execution import Executable, Ports
from ..passes import tags
from ..protocols import Batch, PureStep, Spec
from ..xla._compat import call_hlo
from ..xla.constraints import CONSTRAINT_TARGET
from ..xla.executor import XlaExecutor
from . import _compat, arrays
from .functionalize import Functionalizer
from .programs import flat_function


class XlaFunctionalizer(Functionalizer):
    engine = "xla"

    def constrain(self, tensor: tf.Tensor, axes: Axes) -> tf.Tensor:
        return _compat.custom_call(tensor, CONSTRAINT_TARGET, json.dumps(axes))

    def _apply(
        self, op: tf.Operation, inputs: list[Tensor], wanted: list[bool]
    ) -> Sequence[Tensor]:
        """A copied op keeps its tags, which the compiled program then has too."""
        if not (scope := tags.only(op.name)):
            return super()._apply(op, inputs, wanted)
        with tf.compat.v1.get_default_graph().name_scope(scope):
            return super()._apply(op, inputs, wanted)

    def barrier(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return _compat.optimization_barrier(tensors)


class BridgedExecutor(XlaExecutor):
    """Takes TensorFlow's steps, which it lowers to HLO and calls from JAX."""

    def __init__(self, batch: Batch) -> None:
        # TensorFlow's programs hold 64-bit values, which JAX would otherwise narrow.
        super().__init__(batch, x64=True)

    def compile(self, step: PureStep, ports: Ports) -> Executable:
        return super().compile(bridged(step, [port.spec for port in ports.inputs]), ports)


def bridged(step: PureStep, specs: Sequence[Spec]) -> PureStep:
    """`step` as one that JAX can trace."""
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
