"""Checks that a function treats each token by itself, and each place in the sequence alike.

This is the propagation of micro-batches, with each token as a chunk. An op that can't be split so
joins tokens. A whole value that the split would have to slice tells the places apart, unless it is
the same at all of them, or random.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from ...cuts import TokenDependency
from ...passes import tags
from ...protocols import PureStep, Spec
from .. import _compat
from . import reading
from .placements import BlockPlacements, Partial, Rows, Split
from .propagation import Propagator
from .reading import Block, Op, Value
from .slicing import MicroBatch
from .writing import Writer

# A whole value, and how it is laid along the tokens that it meets.
_Laid = tuple[Value, Rows]


def find(step: PureStep, specs: Sequence[Spec], shape: tuple[Any, int]) -> TokenDependency | None:
    """Return what makes the step's outputs depend on other tokens or on places, if anything does.

    The inputs whose shapes begin with `shape` have an entry for each token. A scalar output, such
    as an added loss, may depend on sums over the tokens.
    """
    state = [jax.ShapeDtypeStruct(cell.shape, cell.dtype) for cell in step.cells]
    inputs = [jax.ShapeDtypeStruct(*spec) for spec in specs]
    function = jax.jit(lambda *given: step.apply(*given)[1], keep_unused=True)
    module = function.lower(state, inputs).compiler_ir()
    with module.context, ir.Location.unknown():
        block = reading.read(module)[1]
        tokens = [x for x in block.arguments[-len(inputs) :] if x.shape[:2] == shape]
        placed, propagator = (
            BlockPlacements(dict.fromkeys(tokens, Rows(1, 1))),
            Propagator(shape[1]),
        )
        if joining := _joining(block, placed, propagator):
            return _dependency(joining, is_positional=False)
        seeds = {x for x in block.arguments if _is_seed(x)}
        suspects = {
            laid: op
            for op, laid in _sliced(placed)
            if not _is_uniform(laid, propagator) and seeds.isdisjoint(_backward_slice([laid[0]]))
        }
        varying = _varying(module, list(suspects), shape[1])
        return _dependency(suspects[varying], is_positional=True) if varying else None


def _dependency(op: Op, is_positional: bool) -> TokenDependency:
    return TokenDependency(tags.read_layer(str(op.location)), op.name, is_positional)


def _is_seed(argument: Value) -> bool:
    return argument.shape == (2,) and isinstance(argument.type.element_type, ir.IntegerType)


def _joining(block: Block, placed: BlockPlacements, propagator: Propagator) -> Op | None:
    """Propagate the tokens through a block, and return an op that joins those of a result."""
    # For each value that depends on several tokens: whether only through sums, and the first op.
    joined: dict[Value, tuple[bool, Op]] = {}
    for op in block.ops:
        causes = [joined[x] for x in op.inputs if x in joined]
        if any(given := placed.of(op.inputs)):
            split = propagator.forward(op, given)
            if split is None or any(isinstance(x, Partial) for x in split.outputs):
                causes.append((split is not None, op))
            else:
                placed.add(op, split)
        if causes:
            joined.update(dict.fromkeys(op.outputs, min(causes, key=lambda cause: cause[0])))
    faulty = (joined[x][1] for x in block.results if x in joined and (x.shape or not joined[x][0]))
    return next(faulty, None)


def _sliced(placed: BlockPlacements) -> Iterator[tuple[Op, _Laid]]:
    """Yield each whole value that meets the tokens place by place, with the op where it does."""
    for op, split in placed.splits.items():
        for value, needed in zip(op.inputs, split.inputs, strict=True):
            if isinstance(needed, Rows) and placed.values.get(value) is None:
                yield op, (value, needed)
        for inner in split.per_block:
            yield from _sliced(inner)


def _is_uniform(laid: _Laid, propagator: Propagator) -> bool:
    """Return whether the ops that make a value give it the same entries for every token."""
    waiting, seen = [laid], {laid}
    while waiting:
        value, rows = waiting.pop()
        if (op := value.maker) is None or op.blocks:
            return False
        if op.name == "iota" and op["iota_dimension"].value == rows.dimension:
            return False
        if (split := propagator.backward(value, rows, [None] * len(op.inputs))) is None:
            return False
        pairs = zip(op.inputs, split.inputs, strict=True)
        sources = {(x, placement) for x, placement in pairs if isinstance(placement, Rows)}
        waiting += sources - seen
        seen |= sources
    return True


def _backward_slice(values: Sequence[Value]) -> dict[Value, None]:
    """Return `values` and all that they are computed from, each after its own inputs."""
    found: dict[Value, None] = {}
    waiting = [(value, False) for value in values]
    while waiting:
        value, is_ready = waiting.pop()
        if is_ready or value.maker is None:
            found[value] = None
        elif value not in found:
            waiting += [(value, True), *((x, False) for x in value.maker.inputs)]
    return found


def _varying(module: ir.Module, suspects: Sequence[_Laid], length: int) -> _Laid | None:
    """Return a suspect that may differ between tokens. Constants are computed to find that out.

    Gemma, for one, asks of its causal mask whether each query sees any key.
    """
    for laid in suspects:
        if any(x.maker is None or x.maker.blocks for x in _backward_slice([laid[0]])):
            return laid
    if not suspects:
        return None
    values = [value for value, _ in suspects]
    kinds = [ir.RankedTensorType.get(x.shape, ir.F32Type.get()) for x in values]
    symbols = ir.SymbolTable(module.operation)
    ir.SymbolTable.set_symbol_name(symbols["main"], "traced")
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ([], kinds))
    with ir.InsertionPoint(main.add_entry_block()):
        writer = Writer(None, MicroBatch(1, 1, None), {})
        ops = dict.fromkeys(x.maker for x in _backward_slice(values) if x.maker)
        writer.run((op, Split.whole(op)) for op in ops)
        func.ReturnOp(list(map(stablehlo.convert, kinds, (writer.get(x, None) for x in values))))
    module.operation.write_bytecode(code := io.BytesIO())

    def differ() -> list[jax.Array]:
        results = _compat.call_stablehlo(
            code.getvalue(), [], [(x.shape, "float32") for x in values]
        )
        by_token = (
            x.reshape(
                *x.shape[: rows.dimension], -1, length, rows.run, *x.shape[rows.dimension + 1 :]
            ).swapaxes(0, rows.dimension + 1)
            for x, (_, rows) in zip(results, suspects, strict=True)
        )
        return [jnp.any(x != x[:1]) for x in by_token]

    return next((laid for laid, x in zip(suspects, jax.jit(differ)(), strict=True) if x), None)
