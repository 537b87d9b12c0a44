"""Where a batch's padding lies, which decides how a kernel is called.

If the padding is computed from the batch by elementwise ops, the host finds that out before each
step. Otherwise the step does, by a conditional.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from .. import context
from ..backends.aliases import Tensor
from ..backends.attention import Value
from ..data.sample import Sample
from . import masks
from .calls import Call
from .masks import KEYS, Term, expand_rows
from .parts import Parts
from .reading import Places, Reader, Unknown


class Padding(enum.IntEnum):
    """The kinds of padding, from the easiest."""

    AT_THE_END = 0
    ANYWHERE = 1
    # Not all zeros and ones, so that the mask is not the product of its parts.
    ODD = 2


class Vectors(NamedTuple):
    """A call's paddings, as the step computes them."""

    # Of shape (rows, queries or 1, 1, 1).
    real_queries: Tensor
    # Of shape (rows, keys), or None if all are.
    real_keys: Tensor
    is_binary: Tensor

    @classmethod
    def of(cls, call: Call, parts: Parts) -> Vectors:
        rows, length = call.key.shape[:2]
        is_binary, queries, keys = ops.array(True), ops.ones((rows, 1, 1, 1), "bool"), None
        for term in parts.vectors:
            vector = call.mask.evaluate(term, lambda x: expand_rows(x, rows))
            is_binary = is_binary & ops.all((vector == 0) | (vector == 1))
            if term.shape[KEYS] == 1:
                queries = queries & ops.swapaxes(vector != 0, 1, 2)
            else:
                is_real = ops.broadcast_to(vector[:, 0, 0] != 0, (rows, length))
                keys = is_real if keys is None else keys & is_real
        return cls(queries, keys, is_binary)


def of_batch(call: Call, parts: Parts) -> Padding | None:
    """Return the hardest padding that the step will be given, or None if the host can't tell."""
    if not parts.vectors:
        return Padding.AT_THE_END
    if (sample := context.find(Sample)) is None:
        return None
    rows, queries, heads, _ = call.query.shape
    reader = _FromBatch(dict(enumerate((rows, heads, queries, call.key.shape[1], 1))), sample)
    try:
        terms = masks.rewritten(parts.vectors, reader.from_batch)
    except Unknown:
        return None
    rating = functools.partial(_rating, terms, Reader(reader.sizes))
    return Padding(sample.rate(tuple(map(_key, terms)), rating))


class _FromBatch(Reader):
    """Reads formulas whose inputs are the batch's own arrays."""

    def __init__(self, sizes: dict[int, int], sample: Sample) -> None:
        super().__init__(sizes)
        self._sample = sample

    def from_batch(self, term: Term) -> Term | None:
        if term.op == "input" and term.source:
            return self.term(*term.source)
        if term.op not in masks.STATIC:
            raise Unknown
        return None

    def term(self, value: Value, places: Places, static: bool = False) -> Term:
        if (position := self._sample.position(value.tensor)) is None:
            return self.opened(value, places, static=True)
        shape = self.arranged(np, np.broadcast_to(False, value.shape), places).shape
        return Term("input", value.dtype, shape, (), (position, places))


def _key(term: Term) -> Hashable:
    detail = term.detail.tobytes() if term.op == "constant" else term.detail
    return term.op, term.dtype, term.shape, detail, *map(_key, term.inputs)


def _rating(terms: Sequence[Term], reader: Reader, arrays: Sequence[np.ndarray]) -> int:
    def leaf(term: Term) -> np.ndarray:
        if term.op == "constant":
            return term.detail
        return reader.arranged(np, arrays[term.detail[0]], term.detail[1])

    vectors = [masks.evaluate(term, leaf) for term in terms]
    if not all(np.all((x == 0) | (x == 1)) for x in vectors):
        return Padding.ODD
    is_real = np.all(np.broadcast_arrays([True], *(x for x in vectors if x.shape[KEYS] > 1)), 0)
    return Padding.ANYWHERE if np.any(is_real[..., 1:] > is_real[..., :-1]) else Padding.AT_THE_END
