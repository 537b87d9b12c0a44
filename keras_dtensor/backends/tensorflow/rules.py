"""How the ops that read shapes or variables, draw numbers, or can fail are functionalized."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from ...sharding import EngineError
from ..aliases import ArrayLike, Function, Tensor
from ..passes.ops import Rules
from . import graphs, streams

# Keys in `Functionalizer.state`, beside the variables.
FAULT, STREAM = "fault", "stream"

RULES = Rules()


class Context(Protocol):
    """What a rule may ask of the functionalizer that applies it."""

    state: dict[Hashable, Tensor]

    def copy(self, op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def require(self, holds: tf.Tensor, message: str) -> None: ...

    def refuse(self, op: tf.Operation, reason: str) -> EngineError: ...


def constant(value: Tensor) -> np.ndarray | None:
    """A value that is known while tracing."""
    return value.numpy() if hasattr(value, "numpy") else tf.get_static_value(value)


def known(value: ArrayLike, dtype: tf.DType) -> tf.Tensor:
    """An eager tensor, which the functionalizer can go on folding."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(value, dtype)


# Shapes


@RULES.add("Shape ShapeN Size Rank VariableShape")
def _shape(context: Context, op: tf.Operation, *inputs: Tensor) -> Tensor:
    if op.type == "VariableShape":
        inputs = (context.state[inputs[0].key],)
    if not all(x.shape.is_fully_defined() for x in inputs):
        return context.copy(op, inputs)
    measure: Any = {"Size": np.prod, "Rank": len}.get(op.type, list)
    return [known(measure(x.shape.as_list()), op.outputs[0].dtype) for x in inputs]


# Variables


@RULES.add("ReadVariableOp")
def _read(context: Context, op: tf.Operation, handle: Any) -> Tensor:
    return context.state[handle.key]


@RULES.add("VarIsInitializedOp")
def _is_initialized(context: Context, op: tf.Operation, handle: Any) -> Tensor:
    return known(True, tf.bool)


@RULES.add("AssignVariableOp AssignAddVariableOp AssignSubVariableOp")
def _assign(context: Context, op: tf.Operation, handle: Any, value: Tensor) -> Tensor:
    old = context.state[handle.key]
    if op.type != "AssignVariableOp":
        value = tf.add(old, value) if "Add" in op.type else tf.subtract(old, value)
    value.set_shape(old.shape)
    context.state[handle.key] = value
    return []


@RULES.add("ResourceScatterAdd ResourceScatterSub ResourceScatterUpdate")
def _scatter(
    context: Context, op: tf.Operation, handle: Any, rows: Tensor, updates: Tensor
) -> Tensor:
    old = context.state[handle.key]
    rows = _in_range(context, op, rows, old.shape[0])
    updates = (
        tf.broadcast_to(updates, [*rows.shape, *old.shape[1:]]) if not updates.shape else updates
    )
    scatter = getattr(tf.raw_ops, op.type.replace("Resource", "Tensor"))
    context.state[handle.key] = scatter(
        tensor=old, indices=tf.expand_dims(rows, -1), updates=updates
    )
    return []


# Indices


def _in_range(
    context: Context, op: tf.Operation, indices: Tensor, limit: Any, lowest: int = 0
) -> Tensor:
    """Safe indices, and a fault if the given ones were not."""
    if limit is None or (np.ndim(limit) and None in limit):
        return indices
    top = np.asarray(limit, indices.dtype.as_numpy_dtype) - 1
    values = constant(indices)
    if values is not None and np.all((lowest <= values) & (values <= top)):
        return indices
    safe = tf.maximum(tf.minimum(indices, top), tf.constant(lowest, indices.dtype))
    context.require(
        tf.equal(safe, indices),
        f"an index or label is outside the range [0, {limit}) in {graphs.name_of(op)}. Check "
        "the ids in the data against the size of the vocabulary or the number of classes.",
    )
    return safe


@RULES.add("GatherV2 ResourceGather")
def _gather(
    context: Context, op: tf.Operation, table: Tensor, indices: Tensor, axis: Tensor = None
) -> Tensor:
    batch_dims = op.get_attr("batch_dims")
    if op.type == "ResourceGather":
        table, axis = context.state[table.key], tf.constant(batch_dims)
    if graphs.takes_shard_rows(op) and not (tf.is_tensor(table) and indices.shape[0] == 1):
        return _shard_rows(table, indices)
    if (dimension := constant(axis)) is not None:
        indices = _in_range(context, op, indices, table.shape[int(dimension)])
    return tf.raw_ops.GatherV2(params=table, indices=indices, axis=axis, batch_dims=batch_dims)


def _shard_rows(table: Tensor, copies: tf.Tensor) -> tf.Tensor:
    """Every shard gives its rows at the places that the ids have in their owners' shards."""
    (shards, *shape), (rows, width) = copies.shape, table.shape
    height = -(-rows // shards)
    places = tf.reshape(tf.slice(copies, [0] * copies.shape.rank, [1, *shape]), shape) % height
    if not tf.is_tensor(table):  # the engine keeps it as it is stored
        return table.gather(places)
    if shards * height > rows:  # XLA fuses this into the gather
        table = tf.pad(table, [(0, shards * height - rows), (0, 0)])
    table = tf.reshape(table, [shards, height, width])
    return tf.raw_ops.GatherV2(params=table, indices=places, axis=1)


@RULES.add("GatherNd ResourceGatherNd")
def _gather_nd(context: Context, op: tf.Operation, table: Tensor, indices: Tensor) -> Tensor:
    if op.type == "ResourceGatherNd":
        table = context.state[table.key]
    indices = _in_range(context, op, indices, table.shape[: indices.shape[-1]].as_list())
    return tf.gather_nd(table, indices)


@RULES.add("ScatterNd")
def _scatter_nd(
    context: Context, op: tf.Operation, indices: Tensor, updates: Tensor, shape: Tensor
) -> Tensor:
    limits = op.outputs[0].shape[: indices.shape[-1]].as_list()
    return context.copy(op, [_in_range(context, op, indices, limits), updates, shape])


@RULES.add(
    "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax"
)
def _tensor_scatter(
    context: Context, op: tf.Operation, into: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    limits = into.shape[: indices.shape[-1]].as_list()
    return context.copy(op, [into, _in_range(context, op, indices, limits), updates])


@RULES.add("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax")
def _segments(
    context: Context, op: tf.Operation, data: Tensor, ids: Tensor, count: Tensor
) -> Tensor:
    if (limit := constant(count)) is not None:
        # A negative id is valid: it drops its row.
        ids = _in_range(context, op, ids, int(limit), lowest=ids.dtype.min)
    return context.copy(op, [data, ids, count])


@RULES.add("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(context: Context, op: tf.Operation, logits: Tensor, labels: Tensor) -> Tensor:
    return context.copy(op, [logits, _in_range(context, op, labels, logits.shape[-1])])


@RULES.add("Assert")
def _assert(context: Context, op: tf.Operation, holds: Tensor) -> Tensor:
    texts = [x.op.get_attr("value").string_val for x in op.inputs[1:] if x.op.type == "Const"]
    detail = " ".join(text.decode(errors="replace") for part in texts for text in part)
    context.require(holds, f"an assertion failed in {graphs.name_of(op)}. {detail}".strip())
    return []


@RULES.add("CheckNumerics CheckNumericsV2")
def _check_numerics(context: Context, op: tf.Operation, tensor: Tensor) -> Tensor:
    context.require(tf.math.is_finite(tensor), f"{op.get_attr('message').decode()}: NaN or Inf.")
    return tensor


# Random values


@RULES.add("StatelessRandomGetKeyCounter")
def _key_counter(context: Context, op: tf.Operation, seed: Tensor) -> Tensor:
    return [seed, seed]  # the ops below take the seed itself as their key


def _next_seed(context: Context) -> tf.Tensor:
    seed = context.state[STREAM]
    context.state[STREAM] = seed + tf.constant([0, 1], seed.dtype)
    return seed


def _static_shape(context: Context, op: tf.Operation, shape: Tensor) -> list[int]:
    sizes = constant(shape)
    if sizes is None:
        raise context.refuse(op, "its shape depends on the data. Draw a fixed shape, and mask it.")
    return [int(size) for size in np.ravel(sizes)]


def _sampler(draw: Function) -> Function:
    def rule(
        context: Context, op: tf.Operation, shape: Tensor, seed: Tensor = None, *_: Tensor
    ) -> Tensor:
        seed = _next_seed(context) if seed is None else seed
        return draw(seed, _static_shape(context, op, shape), op.outputs[0].dtype)

    return rule


for _draw, _kinds in (
    (streams.uniform, "RandomUniform StatelessRandomUniform StatelessRandomUniformV2"),
    (streams.normal, "RandomStandardNormal StatelessRandomNormal StatelessRandomNormalV2"),
    (
        functools.partial(streams.normal, bound=2),
        "TruncatedNormal StatelessTruncatedNormal StatelessTruncatedNormalV2",
    ),
    (streams.words, "StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2"),
):
    RULES.add(_kinds)(_sampler(_draw))


@RULES.add("RandomUniformInt StatelessRandomUniformInt StatelessRandomUniformIntV2")
def _integers(context: Context, op: tf.Operation, shape: Tensor, *inputs: Tensor) -> Tensor:
    seed = _next_seed(context) if op.type == "RandomUniformInt" else inputs[0]
    return streams.integers(seed, _static_shape(context, op, shape), *inputs[-2:])


@RULES.add("Multinomial StatelessMultinomial")
def _categorical(
    context: Context, op: tf.Operation, logits: Tensor, count: Tensor, seed: Tensor = None
) -> Tensor:
    seed = _next_seed(context) if seed is None else seed
    (samples,) = _static_shape(context, op, count)
    noise = streams.gumbel(seed, [logits.shape[0], samples, logits.shape[1]])
    scores = tf.expand_dims(tf.cast(logits, tf.float32), 1) + noise
    return tf.cast(tf.argmax(scores, axis=2), op.outputs[0].dtype)


@RULES.add("RandomShuffle")
def _shuffle(context: Context, op: tf.Operation, rows: Tensor) -> Tensor:
    keys = streams.uniform(_next_seed(context), rows.shape[:1].as_list(), tf.float32)
    return tf.gather(rows, tf.argsort(keys))


@RULES.add("StatelessRandomGammaV3")
def _gamma(
    context: Context, op: tf.Operation, shape: Tensor, seed: Tensor, *inputs: Tensor
) -> Tensor:
    return streams.gamma(seed, _static_shape(context, op, shape), inputs[-1])
