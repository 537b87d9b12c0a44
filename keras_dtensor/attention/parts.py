"""Takes a mask's formula apart into a band and paddings, which is what a fused kernel takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .masks import KEYS, QUERIES, Mask, Term, evaluate

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
# On zeros and ones, these give the product of their inputs.
_PRODUCTS = ("logical_and", "minimum", "multiply", "cast")
# Whole numbers up to this size are exact in all of these dtypes.
_EXACT, _EXACT_DTYPES = 2**24, ("int32", "int64", "float32", "float64")


class Parts(NamedTuple):
    """A mask as the product of a band, `vectors` and `others`, provided that all are 0 or 1.

    The band lets a query see up to `before` earlier keys and `after` later ones; None is no limit.
    `vectors` are paddings of the queries or the keys, and `others` any other square terms.
    """

    before: int | None
    after: int | None
    vectors: Sequence[Term]
    others: Sequence[Term]
    # For packed rows, the number of each key's document. A query sees only its own.
    documents: Term | None = None

    @property
    def pads_keys(self) -> bool:
        return any(vector.shape[KEYS] > 1 for vector in self.vectors)

    def __str__(self) -> str:
        found = {
            "causal": self.after == 0,
            "window": self.before is not None or self.after not in (0, None),
            "padding": self.vectors,
            "documents": self.documents,
            "another pattern": self.others,
        }
        return ", ".join(name for name, is_there in found.items() if is_there) or "none"


def of(mask: Mask, queries: int, keys: int) -> Parts:
    """Factor `mask`. Factors that depend only on the key's offset from the query make the band."""
    allowed, vectors, others = np.ones(queries + keys - 1, bool), [], []
    for factor in _factors(mask.term):
        if factor.op == "constant" and (factor.detail == 1).all():
            continue
        if not factor.is_square:
            vectors.append(factor)
        elif (diagonals := diagonals_of(factor)) is not None:
            allowed &= diagonals
        else:
            others.append(factor)
    offsets = np.flatnonzero(allowed) - queries + 1
    if 0 not in offsets or len(offsets) != np.ptp(offsets) + 1:
        return Parts(None, None, vectors, [mask.term])
    before, after = -int(offsets[0]), int(offsets[-1])
    return Parts(None if allowed[0] else before, None if allowed[-1] else after, vectors, others)


def _factors(term: Term) -> Iterator[Term]:
    """Yield the factors of `term`, looking through each op that is a product on zeros and ones."""
    inputs = term.inputs
    is_plain = term.op in _PRODUCTS
    is_zero = bool(inputs) and inputs[-1].op == "constant" and not inputs[-1].detail.any()
    is_rounding = (
        term.op == "greater" and inputs[1].scalar in (0, 0.5) and inputs[0].op in _PRODUCTS
    )
    if not (is_plain or is_rounding or (term.op in ("not_equal", "where") and is_zero)):
        yield term
        return
    for factor in inputs if is_plain else inputs[:-1]:
        yield from _factors(factor)


def diagonals_of(term: Term) -> np.ndarray | None:
    """Return the term's value on each diagonal, lowest first.

    Return None unless it is the same along each diagonal, and 0 or 1.
    """
    if term.shape[:QUERIES] != (1, 1) or not term.is_static or not follows_offset(term):
        return None
    column = evaluate(term, lambda x: x.detail[..., :1]).ravel()
    row = evaluate(term, lambda x: x.detail[:, :, :1]).ravel()
    values = np.concatenate([column[:0:-1], row])
    return values == 1 if np.isin(values, (0, 1)).all() else None


def follows_offset(term: Term) -> bool:
    """Return whether the term stays the same when the query and the key both move on by one."""
    if term.op == "constant" and term.detail.size == 1:
        return True
    if term.op in _COMPARISONS:
        left, right = map(_line, term.inputs)
        if left and right and left[0] == right[0]:
            return True
    if line := _line(term):
        return line[0] == 0
    return bool(term.inputs) and all(map(follows_offset, term.inputs))


def _line(term: Term) -> tuple[float, float] | None:
    """Return by how much the term grows when the query and the key both move on by one.

    The second result is a bound on the term's magnitude. Return None unless the growth is the same
    everywhere, and exact in the term's dtype.
    """
    if term.dtype not in _EXACT_DTYPES:
        return None
    if term.op == "constant":
        values = term.detail.ravel().astype(float)
        steps, size = np.unique(np.diff(values)), float(np.abs(values).max())
        if len(steps) > 1 or (values % 1).any() or term.shape[:QUERIES] != (1, 1):
            return None
        return (float(steps.sum()), size) if size <= _EXACT else None
    lines = list(map(_line, term.inputs))
    signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "cast": (1,)}.get(term.op)
    known = [line for line in lines if line is not None]
    if signs is None or len(known) < len(lines) or sum(size for _, size in known) > _EXACT:
        return None
    growth = sum(sign * line[0] for sign, line in zip(signs, known, strict=True))
    return growth, sum(size for _, size in known)
