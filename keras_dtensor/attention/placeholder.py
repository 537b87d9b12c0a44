"""A placeholder for attention in the planner's trace.

The real thing is a loop or a kernel, which the planner can't look into. These ops keep the same
arrays for the backward pass, and are marked with attention's FLOPs. Their numbers mean nothing.
"""

from __future__ import annotations

import math

from keras import ops

from ..backends.aliases import Tensor
from ..backends.passes import placeholders
from ..backends.protocols import Trace
from .blockwise import fill_fully_masked
from .calls import Call, Scoring
from .masks import KEYS, QUERIES, expand_rows

# Only the rows and the heads can be split.
_WHOLE = 1, 3


def attend(trace: Trace, call: Call) -> Tensor:
    query, key, value, bias, mask, scoring = call
    flops, rows = 4 * math.prod(query.shape) * key.shape[1], query.shape[0]
    if bias is not None:  # a maximum's gradient, too, reads the bias and is of its size
        highest = ops.swapaxes(ops.max(bias, KEYS, keepdims=True), 1, 2)
        query = query + expand_rows(highest, rows)
    for number in scoring.trained:
        highest = ops.max(mask.tensors[number], (QUERIES, KEYS), keepdims=True)
        query = query + ops.cast(ops.swapaxes(highest, 1, 2), query.dtype)
    free, costly = (placeholders.name(own, _WHOLE) for own in (0, flops))
    mixed = trace.mark(key, free) * trace.mark(value, free)
    is_read = False
    for dense in (x for x in mask.tensors if 1 not in x.shape[QUERIES:]):
        is_read = expand_rows(ops.any(dense, (1, 2, 3), keepdims=True), rows) | is_read
    by_mean = call._replace(value=mixed, scoring=Scoring(1))
    return trace.mark(query * fill_fully_masked(query, by_mean, is_read), costly)
