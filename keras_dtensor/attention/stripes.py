"""Deals a sequence out in stripes, and makes each stripe of each head a head of its own.

Token t goes to stripe t mod n. So under a causal mask or a window, any stripe's queries have about
as much to do with any stripe's keys, and no device waits for another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from ..backends.aliases import Tensor
from . import masks
from .masks import KEYS, QUERIES, Mask, Term


class Stripes(NamedTuple):
    """The heads are `outer` runs, and in each run the `parts` stripes follow each other.

    The sequence is padded until `unit` divides the length of a stripe. In turn n of a ring, the
    queries of stripe s meet the keys of stripe s - n, modulo `parts`.
    """

    parts: int
    outer: int
    unit: int

    def length(self, tokens: int) -> int:
        """That of a stripe."""
        return -(-tokens // (self.parts * self.unit)) * self.unit

    def numbers(self, heads: int) -> np.ndarray:
        """For each of `heads` heads that `fold` has made, its stripe."""
        each = np.arange(self.parts, dtype="int32").repeat(heads // self.parts // self.outer)
        return np.tile(each, self.outer)

    def fold(self, array: Tensor) -> Tensor:
        """For one of the shape (rows, tokens, heads, width)."""
        rows, tokens, _, width = array.shape
        split = rows, self.length(tokens), self.parts, self.outer, -1, width
        array = ops.swapaxes(ops.reshape(self._padded(array, 1), split), 2, 3)
        return ops.reshape(array, (*split[:2], -1, width))

    def unfold(self, array: Tensor, tokens: int) -> Tensor:
        rows, length, _, width = array.shape
        array = ops.reshape(array, (rows, length, self.outer, self.parts, -1, width))
        whole = ops.reshape(ops.swapaxes(array, 2, 3), (rows, length * self.parts, -1, width))
        return whole[:, :tokens]

    def fold_scores(self, array: Tensor, heads: int) -> Tensor:
        """For one that broadcasts to the scores. Each stripe has the keys in the order it meets."""
        rows, own_heads, *sizes = array.shape
        count, turns = self.parts, self.parts if sizes[1] > 1 else 1
        queries, keys = (self.length(size) if size > 1 else 1 for size in sizes)
        first, second = (count if size > 1 else 1 for size in sizes)
        for dimension in (d for d in (QUERIES, KEYS) if array.shape[d] > 1):
            array = self._padded(array, dimension)
        array = ops.reshape(array, (rows, own_heads, queries, first, keys, second))
        array = ops.reshape(ops.swapaxes(array, 3, 4), (rows, own_heads, queries, keys, -1))
        stripe, turn = np.indices((count, turns), "int32")
        array = ops.take(array, (stripe % first * second + (stripe - turn) % second).ravel(), 4)
        array = ops.broadcast_to(array, (rows, heads, *array.shape[2:]))
        array = ops.reshape(array, (rows, self.outer, -1, queries, keys, count, turns))
        array = ops.transpose(array, (0, 1, 5, 2, 3, 6, 4))
        return ops.reshape(array, (rows, count * heads, queries, turns * keys))

    def fold_mask(
        self, mask: Mask, scores: tuple[int, ...], fold: Callable[[Tensor], Tensor]
    ) -> tuple[Mask, Term | None]:
        """With a term that says which keys are no padding, if any are.

        `fold` is `fold_scores` with a layout. The constants become tensors, since
        they now differ between the heads.
        """
        tensors: list[Tensor] = []

        def given(array: Tensor, dtype: str) -> Term:
            tensors.append(fold(array))
            return Term("input", dtype, tuple(tensors[-1].shape), (), len(tensors) - 1)

        def folded(term: Term) -> Term:
            if term.inputs:
                return masks.apply(term.op, term.dtype, *map(folded, term.inputs))
            is_scalar = term.is_static and max(term.shape) == 1
            return term if is_scalar else given(mask.evaluate(term), term.dtype)

        term, exists = folded(mask.term), None
        for place in (d for d in (QUERIES, KEYS) if scores[d] % (self.parts * self.unit)):
            shape = [scores[d] if d == place else 1 for d in range(4)]
            is_real = given(ops.ones(shape, "bool"), "bool")
            term = masks.apply("logical_and", "bool", term, is_real)
            exists = is_real if place == KEYS else None
        return Mask(term, tensors), exists

    def _padded(self, array: Tensor, dimension: int) -> Tensor:
        spare = self.length(array.shape[dimension]) * self.parts - array.shape[dimension]
        widths = [(0, spare * (d == dimension)) for d in range(4)]
        return ops.pad(array, widths) if spare else array
