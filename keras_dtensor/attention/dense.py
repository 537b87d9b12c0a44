"""Plain attention, with all the scores at once: the reference, and what Keras's own op lacks."""

from __future__ import annotations

from keras import ops

from ..backends import attention as kernels
from ..backends.aliases import Tensor
from ..shortcuts import wide
from .blockwise import fill_fully_masked, repeat_heads
from .calls import Call
from .masks import KEYS


def scores(call: Call) -> Tensor:
    """Compute the masked scores in at least float32, of shape (rows, heads, queries, keys)."""
    mask, scoring, dtype = call.mask, call.scoring, wide(call.query)
    query, key = (ops.cast(repeat_heads(x, call.query.shape[2]), dtype) for x in call[:2])
    result = ops.einsum("btnh,bsnh->bnts", query, key) * scoring.scale
    if (cap := scoring.soft_cap) is not None:
        result = ops.tanh(result / cap) * cap
    if scoring.scores:
        result = ops.cast(mask.evaluate(scoring.scores, given=result), dtype)
    if call.bias is not None:
        result = result + ops.cast(call.bias, dtype)
    return ops.where(mask.evaluate(mask.term), result, kernels.current().MASKED_SCORE)


def attend(call: Call) -> Tensor:
    mask, scoring, masked = call.mask, call.scoring, scores(call)
    if scoring.sink:
        sink = ops.broadcast_to(mask.evaluate(scoring.sink), (*masked.shape[:KEYS], 1))
        masked = ops.concatenate([masked, ops.cast(sink, masked.dtype)], KEYS)
    weights = ops.softmax(masked)[..., : call.key.shape[1]]
    if scoring.weights:
        weights = ops.cast(mask.evaluate(scoring.weights, given=weights), weights.dtype)
    values = ops.cast(repeat_heads(call.value, call.query.shape[2]), weights.dtype)
    result = ops.cast(ops.einsum("bnts,bsnh->btnh", weights, values), call.query.dtype)
    if not scoring.zeroes_blind:
        return result
    sees_any = ops.any(mask.evaluate(mask.term), KEYS, keepdims=True)
    return fill_fully_masked(result, call, ops.swapaxes(sees_any, 1, 2))
