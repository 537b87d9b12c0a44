"""Runs cuDNN's fused attention on each device's own rows and heads.

Left to the partitioner, the kernel refuses operands that happen to be split in different ways, and
its call holds an address, which keeps processes and the compile cache from agreeing on a program.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable
from typing import Any

import jax

from ..aliases import Function, Tensor
from ..protocols import Batch, tracing
from ..xla import manual
from .tracer import JaxTrace

# Where each operand has its heads. All have their rows first.
_HEADS = {"query": 2, "key": 2, "value": 2, "bias": 1, "mask": 1}
_UNSUPPORTED = ("query_seq_lengths", "key_value_seq_lengths", "return_residual")


def per_device(stock: Function) -> Function:
    """Wraps `jax.nn.dot_product_attention`."""

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        trace = tracing.current
        if isinstance(trace, JaxTrace) and kwargs.get("implementation") == "cudnn":
            return _by_parts(stock, trace.batch, inspect.signature(stock).bind(*args, **kwargs))
        return stock(*args, **kwargs)

    return attention


def _by_parts(stock: Function, batch: Batch, call: inspect.BoundArguments) -> Tensor:
    given = {k: v for k, v in call.arguments.items() if v is not None and v is not False}
    shape, mesh = given["query"].shape, batch.mesh
    is_global = batch.rows and len(shape) == 4 and shape[0] % batch.rows == 0
    if not (is_global and manual.is_possible(batch)) or given.keys() & _UNSUPPORTED:
        return stock(**given)

    def dividing(size: int, names: Iterable[str]) -> tuple[str, ...] | None:
        taken: list[str] = []
        for name in names:
            if size % math.prod(mesh.shape[n] for n in (*taken, name)) == 0:
                taken.append(name)
        return tuple(taken) or None

    rows = dividing(shape[0], batch.axes)
    heads = dividing(given["key"].shape[2], (n for n in mesh.axis_names if n not in batch.axes))
    operands, splits = {}, []
    for name in [name for name in _HEADS if name in given]:
        x = operands[name] = jax.lax.broadcast_to_rank(given.pop(name), 4)
        axes = {0: rows, _HEADS[name]: heads}
        splits.append(tuple(axes.get(d) if size > 1 else None for d, size in enumerate(x.shape)))

    def on_device(*shards: Tensor) -> Tensor:
        return stock(**dict(zip(operands, shards, strict=True)), **given)

    return manual.shard_map(on_device, mesh, splits, splits[0])(*operands.values())
