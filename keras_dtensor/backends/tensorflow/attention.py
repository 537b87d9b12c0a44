"""`Kernels` for TensorFlow, where Keras has no fused attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..aliases import Function, Tensor
from ..attention import Origin, vectorized
from . import arrays, graphs, streams
from .scopes import COLLECTIVE

MASKED_SCORE = -0.7 * 3.38953e38
FUSED_CALLS: Sequence[tuple[Any, str]] = ()
MATMUL = tf.Tensor, "__matmul__"

_ELEMENTWISE = {
    "Abs": "abs",
    "AddV2": "add",
    "Cast": "cast",
    "Equal": "equal",
    "Exp": "exp",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "Log": "log",
    "LogicalAnd": "logical_and",
    "LogicalNot": "logical_not",
    "LogicalOr": "logical_or",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Mul": "multiply",
    "Neg": "negative",
    "NotEqual": "not_equal",
    "PreventGradient": "stop_gradient",
    "RealDiv": "divide",
    "SelectV2": "where",
    "StopGradient": "stop_gradient",
    "Sub": "subtract",
    "Tanh": "tanh",
}
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", *graphs.PASS_THROUGH)


class GraphValue:
    """A `Value` for a tensor of a TensorFlow graph."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype.name
        self.shape = tuple(tensor.shape) if tensor.shape.rank is not None else (None,)

    def origin(self) -> Origin | None:
        tensor = self.tensor
        if not tensor.shape.is_fully_defined():
            return None
        if not tf.is_symbolic_tensor(tensor) or tensor.op.type == "Const" or not self.shape:
            known = tf.get_static_value(tensor)
            if known is not None:
                return Origin("constant", (), np.asarray(known))
        kind, inputs = tensor.op.type, list(map(GraphValue, tensor.op.inputs))
        if kind in _ELEMENTWISE:
            return Origin(_ELEMENTWISE[kind], inputs)
        if kind == "IdentityN" and tensor.dtype.is_floating:  # a custom gradient, or else our mark
            source = inputs[tensor.value_index]
            return Origin("reshape", [source]) if source.tensor.op.type == "Relayout" else None
        if known := _of_scores(tensor.op, inputs):
            return known
        if kind in _RESHAPES or (kind == "Relayout" and not graphs.is_host_mark(tensor.op)):
            return Origin("reshape", [inputs[tensor.value_index]])
        if kind in ("BroadcastTo", "Fill"):
            source = inputs[kind == "Fill"]
            return Origin("spread", [source], range(len(self.shape))[-len(source.shape) :])
        if kind not in ("Range", "Cumsum", "MatrixBandPart", "Transpose", "Slice", "StridedSlice"):
            return None
        given = [_static(x.tensor) for x in inputs[kind != "Range" :]]
        if any(x is None for x in given):
            return None
        return _with_settings(tensor.op, inputs[:1], given)


def _static(tensor: tf.Tensor) -> Any:
    """Return a tensor's value if it is known. TensorFlow folds no minimum, as of Gemma's window."""
    known = tf.get_static_value(tensor)
    if known is not None or tensor.op.type not in ("Cast", "Maximum", "Minimum"):
        return known
    given = list(map(_static, tensor.op.inputs))
    if any(x is None for x in given):
        return None
    result = given[0] if len(given) == 1 else getattr(np, _ELEMENTWISE[tensor.op.type])(*given)
    return np.asarray(result).astype(tensor.dtype.as_numpy_dtype)


def _of_scores(op: tf.Operation, inputs: list[GraphValue]) -> Origin | None:
    """Return the origin for an op that only written attention's formulas have."""
    if op.type in ("Softmax", "Max"):
        return Origin(op.type.lower(), inputs[:1], -1)
    if op.type == "ConcatV2":
        return Origin("concatenate", inputs[:-1])
    if op.type == "GatherV2" and not op.get_attr("batch_dims"):
        return Origin("take", inputs[:2]) if tf.get_static_value(op.inputs[2]) == 0 else None
    if op.type == "StatelessRandomUniformV2" and op.inputs[1].op.type.endswith("GetKeyCounter"):
        return Origin("uniform", (), streams.words_of(op.inputs[1].op.inputs[0]))
    return None


def _with_settings(op: tf.Operation, first: list[GraphValue], given: list[Any]) -> Origin | None:
    """Return the origin for an op whose inputs, after `first`, are the constants `given`."""
    if op.type == "Range":
        return Origin("constant", (), np.arange(*given, dtype=given[0].dtype))
    if op.type == "MatrixBandPart":
        return Origin("band", first, tuple(map(int, given)))
    if op.type == "Transpose":
        return Origin("spread", first, np.argsort(given[0]).tolist())
    if op.type == "Cumsum":
        is_usual = not (op.get_attr("exclusive") or op.get_attr("reverse"))
        return Origin("cumsum", first, int(given[0])) if is_usual else None
    if op.type != "Slice" and not np.all(given[2] == 1):
        return None
    if op.inputs[0].shape.num_elements() == op.outputs[0].shape.num_elements():  # as `x[:, None]`
        return Origin("reshape", first)
    is_corner = op.inputs[0].shape.rank == op.outputs[0].shape.rank and not given[0].any()
    return Origin("corner", first) if is_corner else None


def value(tensor: Tensor) -> GraphValue:
    return GraphValue(tf.convert_to_tensor(tensor))


def record_origins(is_on: bool) -> None:
    """Do nothing: a graph has all its ops."""


def uniform(*given: Tensor, columns: int, dtype: str) -> Tensor:
    return streams.uniform_at(*given, dtype=tf.as_dtype(dtype))


def reaches_stacks() -> bool:
    """Return False inside a loop or a branch, whose ops are vectorised apart."""
    return [x.graph for x in vectorized.outer] == [tf.compat.v1.get_default_graph()]


def on_stacks(function: Function, *tensors: Tensor) -> Tensor:
    ((across, own, _),) = vectorized.outer
    floats = [n for n, x in enumerate(tensors) if x.dtype.is_floating]
    as_written = tf.autograph.experimental.do_not_convert

    def pull(upstream: Tensor, *stacks: Tensor) -> list[Tensor]:
        sources = [stacks[n] for n in floats]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = function(*stacks)
        return tape.gradient(result, sources, upstream, tf.UnconnectedGradients.ZERO)

    # A tape outside sees the vectorised ops. One inside needs to be told the gradient.
    @tf.custom_gradient
    def entry(*given: Tensor) -> tuple[Tensor, Function]:
        def backward(upstream: Tensor) -> list[Tensor]:
            gradients = across(as_written(pull), tf.identity(upstream), *given)
            found = dict(zip(floats, map(own, gradients), strict=True))
            return [found.get(n) for n in range(len(given))]

        return own(across(as_written(function), *given)), backward

    with tf.name_scope(COLLECTIVE):  # `across` takes only tensors that the per-device code made
        return entry(*map(tf.identity, tensors))


def must_avoid_fused(width: int) -> bool:
    return False


def runs_on_accelerator() -> bool:
    return arrays.device_type() != "CPU"


def fused(*args: Any, **options: Any) -> Tensor:
    raise NotImplementedError("Keras has no fused attention on TensorFlow.")


def has_splash() -> bool:
    return False


takes_offsets = has_one_device = has_splash
fused_forward = fused_backward = fused_packed = splash = with_gradients = fused
