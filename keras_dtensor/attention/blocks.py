"""Cuts a sequence into blocks, and finds the pairs of blocks that attention has to compute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from .. import backends
from ..backends import attention as kernels
from ..backends.aliases import Tensor
from ..shortcuts import repeat, wide
from .calls import MASKED_BELOW, Call
from .masks import HEADS, KEYS, QUERIES, Term, expand_rows

# A block is about a quarter of the sequence, within these bounds. On a CPU it should fit the cache.
SMALLEST_BLOCK, LARGEST_BLOCK, LARGEST_ON_CPUS = 128, 1024, 128


class Block(NamedTuple):
    """`size` positions of a sequence, from `start` on.

    The last block starts early, so that all have one size. `is_own` is false where it overlaps the
    block before it.
    """

    start: Tensor
    size: int
    is_own: Tensor

    def of(self, array: Tensor, dimension: int) -> Tensor:
        """Slice this block out of `array`. A dimension that is broadcast stays as it is."""
        if array.shape[dimension] in (1, self.size):
            return array
        shape = [self.size if d == dimension else size for d, size in enumerate(array.shape)]
        return ops.slice(array, self._corner(array, dimension), shape)

    def put(self, array: Tensor, dimension: int, part: Tensor) -> Tensor:
        return update(array, self._corner(array, dimension), part)

    def add(self, array: Tensor, dimension: int, part: Tensor) -> Tensor:
        return self.put(array, dimension, self.of(array, dimension) + part)

    def _corner(self, array: Tensor, dimension: int) -> list[Tensor]:
        return [self.start if d == dimension else 0 for d in range(len(array.shape))]


class Blocks(NamedTuple):
    """Cuts a sequence of `length` tokens into `parts` blocks of one `size`."""

    length: int

    @property
    def size(self) -> int:
        quarter = 1 << max(self.length // 4, 1).bit_length() - 1
        largest = LARGEST_ON_CPUS if backends.current().device_kind() == "cpu" else LARGEST_BLOCK
        return min(max(quarter, SMALLEST_BLOCK), largest, self.length)

    @property
    def parts(self) -> int:
        return -(-self.length // self.size)

    def block(self, number: Tensor) -> Block:
        start = ops.minimum(number * self.size, self.length - self.size)
        return Block(
            start, self.size, start + ops.arange(self.size, dtype="int32") >= number * self.size
        )


def schedule(call: Call, steps: int) -> tuple[Tensor, Tensor]:
    """Find the pairs of blocks that must be computed, and the queries that see any key.

    The schedule has a row for each of a ring's `steps`, with an entry for each pair in row-major
    order: how many pairs up to that one are needed. The batch's rows and heads stay apart until the
    loop is over, so that it has no collective.
    """
    queries, keys = Blocks(call.query.shape[1]), Blocks(call.key.shape[1])
    mask = call.mask._replace(tensors=list(map(ops.stop_gradient, call.mask.tensors)))
    hides_nothing = mask.term.op == "constant" and mask.term.detail.all()
    bias = None if call.bias is None or hides_nothing else ops.stop_gradient(call.bias)
    formula = call.scoring.scores if _only_shifts(call.scoring.scores) else None
    terms = (x for root in filter(None, (mask.term, formula)) for x in root.walk())
    given = [mask.tensors[x.detail] for x in terms if x.op == "input"]
    given += [] if bias is None else [bias]
    rows = call.query.shape[0] if any(x.shape[0] > 1 for x in given) else 1
    heads = max([1, *(x.shape[HEADS] for x in given)])

    def step(number: Tensor, needed: Tensor, sees_any: Tensor) -> tuple[Tensor, ...]:
        block = queries.block(number)

        def cut(array: Tensor) -> Tensor:
            return expand_rows(block.of(array, QUERIES), rows)

        allowed = mask.evaluate(mask.term, cut)
        by_key, by_query = ops.any(allowed, QUERIES), ops.any(allowed, KEYS, keepdims=True)
        if formula is not None:  # a model's own way to mask shows in the scores of a zero product
            offsets = ops.cast(mask.evaluate(formula, cut, ops.zeros((1, 1, 1, 1))), "float32")
            offsets = ops.where(allowed, offsets, -math.inf)
            is_negligible = offsets < ops.max(offsets, KEYS, keepdims=True) - MASKED_BELOW
            by_key = ops.any(allowed & ~is_negligible, QUERIES)
        if bias is not None:
            # If a query's keys all have a bias as low as a masked score, the masked keys count.
            is_above = ops.cast(cut(bias), wide(bias)) > kernels.current().MASKED_SCORE / 2
            is_sunk = by_query & ~ops.any(allowed & is_above, KEYS, keepdims=True)
            by_key = by_key | ops.any(is_sunk, QUERIES)
        by_key = ops.broadcast_to(by_key, (rows, heads, steps * keys.length))
        by_key = ops.reshape(by_key, (rows, heads, steps, keys.length))
        by_key = ops.pad(by_key, [*[(0, 0)] * 3, (0, -keys.length % keys.size)])
        by_block = ops.any(ops.reshape(by_key, (rows, heads, steps, 1, keys.parts, keys.size)), -1)
        by_query = ops.broadcast_to(by_query, (rows, heads, block.size, 1))
        needed = update(needed, [0, 0, 0, number, 0], by_block)
        return number + 1, needed, block.put(sees_any, QUERIES, by_query)

    shapes = (steps, queries.parts, keys.parts), (queries.length, 1)
    start = [ops.zeros((rows, heads, *shape), "bool") for shape in shapes]
    needed, sees_any = repeat(queries.parts, step, start)
    needed = ops.reshape(ops.any(needed, (0, 1)), (steps, -1))
    return ops.cumsum(ops.cast(needed, "int32"), 1), sees_any


def _only_shifts(formula: Term | None) -> bool:
    """Return whether the products decide nothing in a formula, such as which keys it masks."""
    return formula is not None and not any(x.has_given for x in formula.walk() if not x.is_float)


def update(array: Tensor, corner: Sequence[Tensor], part: Tensor) -> Tensor:
    corner = [ops.cast(x, "int32") for x in corner]
    return ops.reshape(ops.slice_update(array, corner, part), array.shape)  # TensorFlow forgets it
