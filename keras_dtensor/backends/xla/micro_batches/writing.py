"""Emits a `Schedule` as StableHLO: a loop for each pass, and the whole ops between the loops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from .. import cudnn
from . import reading, rules
from .backward_slice import BackwardSlice, PlacedValue
from .placements import HINT, SUM, BlockPlacements, Placement, Rows, Split
from .reading import BARRIER, BRANCHES, MANUAL, Block, Op, Value
from .schedule import Pass, Schedule
from .slicing import MicroBatch, Native, integer, recounted, zeros


@contextlib.contextmanager
def replacing_main(module: ir.Module, entry: Any) -> Iterator[list[Native]]:
    """What is emitted inside replaces the main function's ops. Fill the list with its results."""
    *old, end = entry.operations
    results: list[Native] = []
    with ir.InsertionPoint(end):
        yield results
    for position, result in enumerate(results):
        end.operands[position] = result
    for operation in reversed(old):
        operation.erase()
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def write(schedule: Schedule, arguments: Sequence[Native], zero: Native = None) -> list[Native]:
    """Emit the step at the current insertion point, and return its results.

    With a scalar `zero`, the loops' totals start from that.
    """
    block = schedule.block
    given: dict[PlacedValue, Native] = {
        (x, None): native for x, native in zip(block.arguments, arguments, strict=True)
    }
    outside = Writer(schedule, MicroBatch(schedule.cut.chunks, schedule.cut.chunks, None), given)
    for ops, following in itertools.zip_longest(schedule.whole_ops, schedule.passes):
        outside.run((op, Split.whole(op)) for op in ops)
        if following and following.results:
            results = _write_pass(schedule, following, given, zero)
            given.update(zip(((x, None) for x in following.results), results, strict=True))
    return [given[x, None] for x in block.results]


def _write_pass(
    schedule: Schedule, one: Pass, outside: dict[PlacedValue, Native], zero: Native
) -> list[Native]:
    """Emit one pass as a `while` loop. A short last micro-batch gets its own copy of the body."""
    (chunks, _, step), placements = schedule.cut, schedule.placed.of(one.results)
    taken: dict[PlacedValue, Native] = {
        (x, None): outside[x, None] for x in (*schedule.block.arguments, *one.backward_slice.taken)
    }

    def add_micro_batch(micro_batch: MicroBatch, totals: Sequence[Native]) -> list[Native]:
        writer = Writer(schedule, micro_batch, dict(taken))
        writer.run(one.backward_slice.in_order(schedule.block))
        triples = zip(totals, one.results, placements, strict=True)
        return [
            micro_batch.joined(total, writer.get(x, placement), placement)
            for total, x, placement in triples
        ]

    types = map(MicroBatch.total_type, one.results, placements)
    start = [integer(0), *(zeros(kind, zero) for kind in types)]
    end, kinds = chunks - chunks % step, [x.type for x in start]
    loop = stablehlo.WhileOp(kinds, start)
    test, body = (region.blocks.append(*kinds) for region in loop.regions)
    with ir.InsertionPoint(test):
        below = stablehlo.ComparisonDirectionAttr.get("LT")
        stablehlo.return_([stablehlo.compare(test.arguments[0], integer(end), below)])
    with ir.InsertionPoint(body):
        first, *totals = body.arguments
        totals = add_micro_batch(MicroBatch(chunks, step, first), totals)
        stablehlo.return_([stablehlo.add(first, integer(step)), *totals])
    totals = list(loop.results)[1:]
    if end < chunks:
        totals = add_micro_batch(MicroBatch(chunks, chunks - end, integer(end)), totals)
    return [
        total if total.type == x.type else stablehlo.convert(x.type, total)
        for total, x in zip(totals, one.results, strict=True)
    ]


class Writer:
    """Emits one block's ops for one micro-batch. `made` holds the MLIR values emitted so far.

    Only ops with blocks need the `schedule`.
    """

    def __init__(
        self, schedule: Schedule | None, micro_batch: MicroBatch, made: dict[PlacedValue, Native]
    ) -> None:
        self._schedule, self._micro_batch, self._made = schedule, micro_batch, made

    def get(self, value: Value, placement: Placement) -> Native:
        """Return a value in a placement, and derive that from the whole value if necessary."""
        if (value, placement) not in self._made:
            own = HINT if (value, HINT) in self._made else None
            whole = zeros(value.type) if value.is_idle else self._made[value, own]
            if isinstance(placement, Rows):
                whole = self._micro_batch.cut(whole, placement)
            self._made[value, placement] = (
                self._micro_batch.counted_once(whole) if placement == SUM else whole
            )
        return self._made[value, placement]

    def run(self, steps: Iterable[tuple[Op, Split]]) -> None:
        """Emit the ops in order. Those that were read from one barrier become one barrier again."""
        for _, alike in itertools.groupby(steps, _barrier_of):
            group = list(alike)
            op, split = group[0]
            with op.location:
                operands = [
                    n for one, how in group for n in zip(one.inputs, how.inputs, strict=True)
                ]
                inputs = [self.get(*operand) for operand in operands]
                if op.name == BARRIER:
                    results = stablehlo.OptimizationBarrierOp(inputs).results
                else:
                    results = self._one(op, split, inputs)
            made = (n for one, how in group for n in zip(one.outputs, how.outputs, strict=True))
            self._made.update(zip(made, results, strict=True))

    def _one(self, op: Op, split: Split, inputs: list[Native]) -> Sequence[Native]:
        """Clone one op with the micro-batch's shapes, and return its results."""
        kinds = list(map(self._micro_batch.type_of, op.outputs, split.outputs))
        if op.blocks:
            return self._nested(op, split, inputs, kinds)
        rows = next((placement for placement in split.outputs if isinstance(placement, Rows)), None)
        if rows and op.name == "iota" and op["iota_dimension"].value == rows.dimension:
            return [self._micro_batch.places(op.outputs[0], rows)]
        table, indices = (*split.inputs, None, None)[:2]
        if isinstance(table, Rows) and (entry := rules.counted_entry(op, table.dimension)):
            assert isinstance(indices, Rows)
            inputs[1] = recounted(inputs[1], indices.dimension, *entry)
        new, count = op.native.clone(), len(op.native.operands)
        new.operation.location = op.location
        for position in range(count):
            new.operands[position] = inputs[position]
        captured = dict(zip(op.captured, inputs[count:], strict=True))
        for inner in reading.inside(new) if captured else ():
            for position, operand in enumerate(inner.operands):
                inner.operands[position] = captured.get(operand, operand)
        for result, kind in zip(new.results, kinds, strict=True):
            result.set_type(kind)
        if rows:
            self._resize(op, new, split, rows)
        return list(new.results)

    def _resize(self, op: Op, new: Any, split: Split, rows: Rows) -> None:
        """Correct the attributes of a cloned op that hold the number of rows."""
        first = split.inputs[0] if split.inputs else None
        if op.name == "constant":
            splat = op["value"].get_splat_value()
            new.attributes["value"] = ir.DenseElementsAttr.get_splat(new.results[0].type, splat)
        elif op.name.startswith(cudnn.ATTENTION):
            cudnn.update_rows(new)
        elif isinstance(first, Rows):
            for name in ("start_indices", "limit_indices", "slice_sizes"):
                sizes = op.numbers(name)
                if sizes and sizes[first.dimension] > 1:
                    sizes[first.dimension] = self._micro_batch.share(sizes[first.dimension])
                    new.attributes[name] = ir.DenseI64ArrayAttr.get(sizes)

    def _nested(self, op: Op, split: Split, inputs: list[Native], kinds: list[Any]) -> Any:
        """Emit a loop, a branch or per-device code, with each of its blocks emitted anew."""
        count, micro_batch = len(op.native.operands), self._micro_batch
        operands, attributes = inputs[:count], {n: op[n] for n in op.native.attributes}
        # Per-device code sees nothing from outside, so it is told which micro-batch this is.
        is_told = op.name == MANUAL and bool(split.per_block)
        if is_told:
            operands.append(micro_batch.first)
            attributes["in_shardings"] = _with_a_scalar(op["in_shardings"])
        new = ir.Operation.create(op.native.name, kinds, operands, attributes, None, len(op.blocks))
        given = split.inputs[op.name in BRANCHES :]
        for number, (block, region) in enumerate(zip(op.blocks, new.regions, strict=True)):
            own = list(map(micro_batch.type_of, block.arguments, given))[
                : len(given) - len(op.captured)
            ]
            native = region.blocks.append(*own, *[x.type for x in operands[count:]])
            values = [*list(native.arguments)[: len(own)], *inputs[count:]]
            made = dict(zip(zip(block.arguments, given, strict=True), values, strict=True))
            placed = split.per_block[number] if split.per_block else BlockPlacements()
            placements = split.result_placements(op, block)
            inner = (
                micro_batch._replace(first=native.arguments[len(own)]) if is_told else micro_batch
            )
            with ir.InsertionPoint(native):
                results = Writer(self._schedule, inner, made)._block(block, placed, placements)
                end = "sdy.return" if op.name == MANUAL else "stablehlo.return"
                ir.Operation.create(end, operands=results)
        return list(new.results)

    def _block(
        self, block: Block, placed: BlockPlacements, placements: Sequence[Placement]
    ) -> list[Native]:
        wanted = list(zip(block.results, placements, strict=True))
        effects = [op for op in block.ops if op.has_effect]
        assert self._schedule is not None
        backward = self._schedule.propagator.backward
        self.run(BackwardSlice(placed, backward, wanted, effects=effects).in_order(block))
        return [self.get(*result) for result in wanted]


def _barrier_of(step: tuple[Op, Split]) -> object:
    return step[0].group if step[0].name == BARRIER else object()


def _with_a_scalar(shardings: Any) -> Any:
    """Return a manual computation's input shardings, with one more for a replicated scalar."""
    text = str(shardings)
    mesh = text[text.index("[<") + 2 : text.index(", [")]
    return ir.Attribute.parse(f"{text.removesuffix(']>')}, <{mesh}, []>]>")
