"""What the planner sees of attention: ops that keep the same arrays, and claim its arithmetic.

The real thing is a loop or a kernel, which the planner can't look into.
"""

from __future__ import annotations

import math

from keras import ops

from ..backends.aliases import Tensor
from ..backends.passes.graph import Graph, Kind, Op
from ..backends.protocols import Trace
from .blockwise import spread_evenly
from .masks import KEYS, Mask, for_rows

_NAME = "attention of FLOPs "
# Only the rows and the heads can be split.
_LABELS = ["rows", None, "heads", None]


def attend(
    trace: Trace, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Mask
) -> Tensor:
    flops, rows = 4 * math.prod(query.shape) * key.shape[1], query.shape[0]
    if bias is not None:  # a maximum's gradient, too, reads the bias and is of its size
        highest = ops.swapaxes(ops.max(bias, KEYS, keepdims=True), 1, 2)
        query = query + for_rows(highest, rows)
    mixed = trace.mark(key, f"{_NAME}0") * trace.mark(value, f"{_NAME}0")
    is_read = False
    if mask.is_dense:
        is_read = for_rows(ops.any(mask.tensors[0], (1, 2, 3), keepdims=True), rows)
    return trace.mark(query * spread_evenly(query, mixed, is_read), f"{_NAME}{flops}")


def count(graph: Graph) -> None:
    """Turn their marks into products. A gradient takes twice the arithmetic."""
    for number, op in enumerate(graph.ops):
        if op.note and op.note.name.startswith(_NAME):
            flops = int(op.note.name.removeprefix(_NAME)) * (1 + op.note.backward)
            kind = Kind.PRODUCT if flops else Kind.VIEW
            graph.ops[number] = Op(kind, op.inputs, op.outputs, [_LABELS], [_LABELS], flops)
