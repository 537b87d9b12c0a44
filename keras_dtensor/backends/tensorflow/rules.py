"""How the ops that read shapes or variables, draw numbers, or can fail are functionalized."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from ...sharding import EngineError
from ..aliases import Tensor
from . import graphs, streams

# Keys in `Functionalizer.state`, beside the variables.
FAULT, STREAM = "fault", "stream"

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


class Functionalizer(Protocol):
    """What a rule may ask of the functionalizer that applies it."""

    state: dict[Any, Tensor]

    def copy(self, op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def require(self, holds: tf.Tensor, message: str) -> None: ...

    def refuse(self, op: tf.Operation, reason: str) -> EngineError: ...


def constant(value: Any) -> np.ndarray | None:
    """A value that is known while tracing."""
    return value.numpy() if hasattr(value, "numpy") else tf.get_static_value(value)


def known(value: Any, dtype: tf.DType) -> tf.Tensor:
    """An eager tensor, which the functionalizer can go on folding."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(value, dtype)


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


# Shapes


@_rule("Shape", "ShapeN", "Size", "Rank", "VariableShape")
def _shape(functionalizer: Functionalizer, op: tf.Operation, *inputs: Any) -> Any:
    if op.type == "VariableShape":
        inputs = (functionalizer.state[inputs[0].key],)
    if not all(x.shape.is_fully_defined() for x in inputs):
        return functionalizer.copy(op, inputs)
    measure: Any = {"Size": np.prod, "Rank": len}.get(op.type, list)
    return [known(measure(x.shape.as_list()), op.outputs[0].dtype) for x in inputs]


# Variables


@_rule("ReadVariableOp")
def _read(functionalizer: Functionalizer, op: tf.Operation, handle: Any) -> Any:
    return functionalizer.state[handle.key]


@_rule("VarIsInitializedOp")
def _is_initialized(functionalizer: Functionalizer, op: tf.Operation, handle: Any) -> Any:
    return known(True, tf.bool)


@_rule("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
def _assign(functionalizer: Functionalizer, op: tf.Operation, handle: Any, value: Any) -> Any:
    old = functionalizer.state[handle.key]
    if op.type != "AssignVariableOp":
        value = tf.add(old, value) if "Add" in op.type else tf.subtract(old, value)
    value.set_shape(old.shape)
    functionalizer.state[handle.key] = value
    return []


@_rule("ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterUpdate")
def _scatter(
    functionalizer: Functionalizer, op: tf.Operation, handle: Any, rows: Any, updates: Any
) -> Any:
    old = functionalizer.state[handle.key]
    rows = _in_range(functionalizer, op, rows, old.shape[0])
    updates = (
        tf.broadcast_to(updates, [*rows.shape, *old.shape[1:]]) if not updates.shape else updates
    )
    scatter = getattr(tf.raw_ops, op.type.replace("Resource", "Tensor"))
    functionalizer.state[handle.key] = scatter(
        tensor=old, indices=tf.expand_dims(rows, -1), updates=updates
    )
    return []


# Indices


def _in_range(
    functionalizer: Functionalizer, op: tf.Operation, indices: Any, limit: Any, lowest: int = 0
) -> Any:
    """Safe indices, and a fault if the given ones were not."""
    if limit is None or (np.ndim(limit) and None in limit):
        return indices
    top = np.asarray(limit, indices.dtype.as_numpy_dtype) - 1
    values = constant(indices)
    if values is not None and np.all((lowest <= values) & (values <= top)):
        return indices
    safe = tf.maximum(tf.minimum(indices, top), tf.constant(lowest, indices.dtype))
    functionalizer.require(
        tf.equal(safe, indices),
        f"an index or label is outside the range [0, {limit}) in {op.name}. Check the ids in the "
        "data against the size of the vocabulary or the number of classes.",
    )
    return safe


@_rule("GatherV2", "ResourceGather")
def _gather(
    functionalizer: Functionalizer, op: tf.Operation, table: Any, indices: Any, axis: Any = None
) -> Any:
    batch_dims = op.get_attr("batch_dims")
    if op.type == "ResourceGather":
        table, axis = functionalizer.state[table.key], tf.constant(batch_dims)
    if graphs.takes_shard_rows(op) and not (tf.is_tensor(table) and indices.shape[0] == 1):
        return _shard_rows(table, indices)
    if (dimension := constant(axis)) is not None:
        indices = _in_range(functionalizer, op, indices, table.shape[int(dimension)])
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


@_rule("GatherNd", "ResourceGatherNd")
def _gather_nd(functionalizer: Functionalizer, op: tf.Operation, table: Any, indices: Any) -> Any:
    if op.type == "ResourceGatherNd":
        table = functionalizer.state[table.key]
    indices = _in_range(functionalizer, op, indices, table.shape[: indices.shape[-1]].as_list())
    return tf.gather_nd(table, indices)


@_rule("ScatterNd")
def _scatter_nd(
    functionalizer: Functionalizer, op: tf.Operation, indices: Any, updates: Any, shape: Any
) -> Any:
    limits = op.outputs[0].shape[: indices.shape[-1]].as_list()
    return functionalizer.copy(op, [_in_range(functionalizer, op, indices, limits), updates, shape])


@_rule(*(f"TensorScatter{how}" for how in ("Update", "Add", "Sub", "Min", "Max")))
def _tensor_scatter(
    functionalizer: Functionalizer, op: tf.Operation, into: Any, indices: Any, updates: Any
) -> Any:
    limits = into.shape[: indices.shape[-1]].as_list()
    return functionalizer.copy(op, [into, _in_range(functionalizer, op, indices, limits), updates])


@_rule(*(f"UnsortedSegment{how}" for how in ("Sum", "Prod", "Min", "Max")))
def _segments(
    functionalizer: Functionalizer, op: tf.Operation, data: Any, ids: Any, count: Any
) -> Any:
    if (limit := constant(count)) is not None:
        # A negative id is valid: it drops its row.
        ids = _in_range(functionalizer, op, ids, int(limit), lowest=ids.dtype.min)
    return functionalizer.copy(op, [data, ids, count])


@_rule("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(
    functionalizer: Functionalizer, op: tf.Operation, logits: Any, labels: Any
) -> Any:
    return functionalizer.copy(
        op, [logits, _in_range(functionalizer, op, labels, logits.shape[-1])]
    )


@_rule("Assert")
def _assert(functionalizer: Functionalizer, op: tf.Operation, holds: Any) -> Any:
    texts = [x.op.get_attr("value").string_val for x in op.inputs[1:] if x.op.type == "Const"]
    detail = " ".join(text.decode(errors="replace") for part in texts for text in part)
    functionalizer.require(holds, f"an assertion failed in {op.name}. {detail}".strip())
    return []


@_rule("CheckNumerics", "CheckNumericsV2")
def _check_numerics(functionalizer: Functionalizer, op: tf.Operation, tensor: Any) -> Any:
    functionalizer.require(
        tf.math.is_finite(tensor), f"{op.get_attr('message').decode()}: NaN or Inf."
    )
    return tensor


# Random values


@_rule("StatelessRandomGetKeyCounter")
def _key_counter(functionalizer: Functionalizer, op: tf.Operation, seed: Any) -> Any:
    return [seed, seed]  # the ops below take the seed itself as their key


def _next_seed(functionalizer: Functionalizer) -> tf.Tensor:
    seed = functionalizer.state[STREAM]
    functionalizer.state[STREAM] = seed + tf.constant([0, 1], seed.dtype)
    return seed


def _static_shape(functionalizer: Functionalizer, op: tf.Operation, shape: Any) -> list[int]:
    sizes = constant(shape)
    if sizes is None:
        raise functionalizer.refuse(
            op, "its shape depends on the data. Draw a fixed shape, and mask it."
        )
    return [int(size) for size in np.ravel(sizes)]


def _sampler(draw: Callable[..., Any]) -> Rule:
    def rule(
        functionalizer: Functionalizer, op: tf.Operation, shape: Any, seed: Any = None, *_: Any
    ) -> Any:
        seed = _next_seed(functionalizer) if seed is None else seed
        return draw(seed, _static_shape(functionalizer, op, shape), op.outputs[0].dtype)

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
    _rule(*_kinds.split())(_sampler(_draw))


@_rule("RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def _integers(functionalizer: Functionalizer, op: tf.Operation, shape: Any, *inputs: Any) -> Any:
    seed = _next_seed(functionalizer) if op.type == "RandomUniformInt" else inputs[0]
    return streams.integers(seed, _static_shape(functionalizer, op, shape), *inputs[-2:])


@_rule("Multinomial", "StatelessMultinomial")
def _categorical(
    functionalizer: Functionalizer, op: tf.Operation, logits: Any, count: Any, seed: Any = None
) -> Any:
    seed = _next_seed(functionalizer) if seed is None else seed
    (samples,) = _static_shape(functionalizer, op, count)
    noise = streams.gumbel(seed, [logits.shape[0], samples, logits.shape[1]])
    scores = tf.expand_dims(tf.cast(logits, tf.float32), 1) + noise
    return tf.cast(tf.argmax(scores, axis=2), op.outputs[0].dtype)


@_rule("RandomShuffle")
def _shuffle(functionalizer: Functionalizer, op: tf.Operation, rows: Any) -> Any:
    keys = streams.uniform(_next_seed(functionalizer), rows.shape[:1].as_list(), tf.float32)
    return tf.gather(rows, tf.argsort(keys))


@_rule("StatelessRandomGammaV3")
def _gamma(
    functionalizer: Functionalizer, op: tf.Operation, shape: Any, seed: Any, *inputs: Any
) -> Any:
    return streams.gamma(seed, _static_shape(functionalizer, op, shape), inputs[-1])
