"""Tiles of tokens: the rules of micro-batches, applied along the sequence to one region at a time.

A language model's logits are its widest array by far. The head, all that reads the logits and their
gradients treat each token by itself, whatever the loss and the metrics are. So they can run in a
loop over tiles of the sequence, and the whole logits never exist. If a gradient needs sums over all
tiles first, as DPO's does, there are two loops, and the second computes the logits again.

An MLP is such a region too, once recomputation has freed its hidden units after each pass.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ... import cuts
from ...cuts import CrossExampleDependency, Cut
from ...passes import tags
from ...protocols import Batch
from .. import _compat
from . import reading, regions, rules
from .placements import Rows, Split
from .reading import Block, Op, Value
from .schedule import Schedule
from .slicing import MicroBatch, Native, integer
from .writing import Writer, replacing_main, write

_PRODUCTS = "dot_general", "dot"


class _Tiled(NamedTuple):
    """A region's schedule, with the step's own values for its arguments and results."""

    schedule: Schedule
    inputs: list[Value]
    outputs: list[Value]
    # The inputs that are cut into tiles.
    tokens: list[Value]


def apply(lowered: Any, batch: Batch) -> Block | None:
    """Rewrite `lowered` in place, and add what is tiled to the batch's `tiled`.

    With the option `tile_tokens`, that is every region in which a device would have more tokens.
    If the step was read and stays as it is, the record is returned, to spare a second reading.
    """
    if batch.tiled is None or not batch.lengths:
        return None
    most_tokens = batch.options.tile_tokens
    least = 0 if most_tokens else cuts.LARGE_LOGITS * batch.parts * batch.context_parts
    products = _compat.operations(lowered, [f"stablehlo.{name}" for name in _PRODUCTS])
    if not [op for op in products if op.result.type.has_static_shape and _size(op) > least]:
        return None
    module = lowered.compiler_ir()
    with module.context, ir.Location.unknown():
        entry, block = reading.read(module)
        ops, tiled = _with_tiles(block, batch, most_tokens)
        for op, (schedule, *_) in tiled.items():
            count = -(-schedule.cut.chunks // schedule.cut.step)
            batch.tiled[tags.read_layer(str(op.location))] = count
        if tiled:
            with replacing_main(module, entry) as results:
                results += _written(block, ops, tiled, entry.arguments)
    return None if tiled else block


def _size(product: Any) -> int:
    return math.prod(product.result.type.shape)


def _with_tiles(
    block: Block, batch: Batch, most_tokens: int | None
) -> tuple[list[Op], dict[Op, _Tiled]]:
    """Return the block's ops with one in place of each region, and what those stand for."""
    users = collections.defaultdict(list)
    for op in block.ops:
        for value in op.inputs:
            users[value].append(op)
    ops, tiled, seen = block.ops, {}, set[Op]()
    for first in (op for op in block.ops if op.name in _PRODUCTS and op not in seen):
        for rows, cut, narrow in _ways(first, batch, most_tokens):
            region = regions.flood(first.outputs[0], rows, narrow, users.__getitem__, cut.chunks)
            if region is None or not region.ops.isdisjoint(seen):
                continue
            seen |= region.ops
            before, inside, after = regions.separated(ops, region.ops)
            if found := _scheduled(region, inside, block, users, cut):
                stand_in = Op(None, "tiles", first.location, found.inputs, found.outputs)
                ops, tiled[stand_in] = [*before, stand_in, *after], found
                seen.update(inside)
            break
    return ops, tiled


def _ways(product: Op, batch: Batch, most_tokens: int | None) -> Iterator[tuple[Rows, Cut, int]]:
    """Yield each dimension of a widening product that may be the tokens', if it is worth tiles.

    Also yield how the tokens are cut, and the size of the product's narrow operand.
    """
    (result,), signature = product.outputs, rules.signature(product)
    assert signature is not None and batch.rows
    devices, parts = batch.parts * batch.context_parts, batch.cut.chunks if batch.cut else 1
    for (dimension, label), length in itertools.product(enumerate(signature[1][0]), batch.lengths):
        sources = [x for x, own in zip(product.inputs, signature[0], strict=True) if label in own]
        size, narrow = result.shape[dimension], sources[0].size
        has_rows = size == batch.rows * length or batch.rows in (1, *result.shape)
        if len(sources) > 1 or size % length or not has_rows or _is_weight(sources[0]):
            continue
        if most_tokens and result.size > narrow:
            count = math.ceil(batch.rows * length / (devices * parts * most_tokens))
        else:
            count = cuts.tiles_of_head(result.size / (devices * parts), result.size / narrow)
        if cut := Cut.of(length, batch.context_parts, count):
            yield Rows(dimension, cut.run), cut, narrow


def _is_weight(value: Value) -> bool:
    """Return whether a value is an argument of the step, but for casts, views and constraints."""
    while value.maker is not None and len(value.maker.inputs) == 1:
        value = value.maker.inputs[0]
    return value.maker is None and len(value.shape) == 2 and "f" in str(value.type.element_type)


def _scheduled(
    region: regions.Region, ops: Sequence[Op], block: Block, users: dict[Value, list[Op]], cut: Cut
) -> _Tiled | None:
    """Arrange a region's `ops` in loops, or return None if a wide value would be whole anyway."""
    if any(
        op.has_effect or op.native is None or (op.has_product and op not in region.ops)
        for op in ops
    ):
        return None
    own, returned = set(ops), set(block.results)
    outputs = [x for op in ops for x in op.outputs if x in returned or not own.issuperset(users[x])]
    inner, copies = regions.as_block(ops, outputs)
    inputs = list(copies)[: len(inner.arguments)]
    starts = {copies[x]: region.starts[x] for x in inputs if x in region.starts}
    try:
        schedule = Schedule(inner, cut, starts=starts)
    except CrossExampleDependency:
        return None
    whole = {x for group in schedule.whole_ops for op in group for x in op.outputs}
    whole.update(x for one in schedule.passes for x in one.results)
    is_saved = whole.isdisjoint(copies[value] for value in region.wide)
    return (
        _Tiled(schedule, inputs, outputs, [x for x in inputs if x in region.starts])
        if is_saved
        else None
    )


def _written(
    block: Block, ops: Sequence[Op], tiled: dict[Op, _Tiled], arguments: Sequence[Native]
) -> list[Native]:
    made: dict[Any, Native] = {
        (x, None): y for x, y in zip(block.arguments, arguments, strict=True)
    }
    writer = Writer(next(iter(tiled.values())).schedule, MicroBatch(1, 1, None), made)
    for found, run in itertools.groupby(ops, lambda op: op if op in tiled else None):
        if found is None:
            writer.run((op, Split.whole(op)) for op in run)
            continue
        schedule, inputs, outputs, tokens = tiled[found]
        given = {x: made[x, None] for x in inputs}
        with found.location:
            # XLA would otherwise fill the totals of all the regions at once, when the step begins.
            barrier = stablehlo.OptimizationBarrierOp([integer(0), *(given[x] for x in tokens)])
            zero, *late = barrier.results
            given.update(zip(tokens, late, strict=True))
            results = write(schedule, list(given.values()), zero)
        made.update(zip(((x, None) for x in outputs), results, strict=True))
    return [made[x, None] for x in block.results]
