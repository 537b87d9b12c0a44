"""Keeps each query of an attention call to its own document, at that document's positions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from keras import ops

from .. import context
from ..backends.aliases import Tensor
from ..data.sample import Sample
from ..documents import Packed
from . import masks, parts
from .blockwise import repeat_heads
from .calls import Call
from .masks import HEADS, KEYS, QUERIES, Term

# The bounds on a row's documents that a step is compiled for. cuDNN keeps a logsumexp for each
# possible document and each token, so rows with more go in tiles.
BOUNDS = 32, 128


def fits(call: Call, packed: Packed) -> bool:
    """Return whether the call has the packed rows as both its queries and its keys."""
    shapes = {tuple(x.shape[:2]) for x in (call.query, call.key, packed.ids)}
    return len(shapes) == 1 and not _dense_inputs(call)


def at_positions(call: Call, packed: Packed) -> Call:
    """Read each constant that tells the places apart at the positions within the documents."""
    mask = call.mask

    def moved(term: Term) -> Term | None:
        nonlocal mask
        if term.op == "uniform" or parts.follows_offset(term):
            return term
        if term.op != "constant":
            return None
        own = ops.take(ops.convert_to_tensor(term.detail.ravel(), term.dtype), packed.positions, 0)
        mask, new = mask.with_tensor(_along(own, QUERIES if term.shape[QUERIES] > 1 else KEYS))
        return new

    term, *terms = masks.rewritten([mask.term, *call.scoring.terms], moved)
    # The mean of the values would be that of all the documents.
    scoring = call.scoring.with_terms(terms)._replace(zeroes_blind=True)
    return call._replace(mask=mask._replace(term=term), scoring=scoring)


def apart(call: Call, packed: Packed) -> tuple[Call, Term]:
    """Mask other documents' keys. Also return the term for the number of each key's document."""
    mask, queries = call.mask.with_tensor(_along(packed.segments, QUERIES))
    mask, keys = mask.with_tensor(_along(packed.segments, KEYS))
    term = masks.all_of([mask.term, masks.apply("equal", "bool", queries, keys)])
    return call._replace(mask=mask._replace(term=term)), keys


def most_documents(packed: Packed) -> int:
    """Return a bound on the documents in a row, which the host then checks, or else 0."""
    sample = context.find(Sample)
    if sample is None or (position := sample.position(packed.ids)) is None:
        return 0

    def rating(arrays: Sequence[np.ndarray]) -> int:
        most = 1 + np.count_nonzero(np.diff(arrays[position], axis=1), axis=1).max()
        return int(np.searchsorted(BOUNDS, most))

    return (*BOUNDS, 0)[sample.rate(("documents", position), rating)]


def proxy(call: Call, packed: Packed) -> Tensor:
    """Stand in for the call in a proof, by ops that join all that it reads token by token."""
    heads, dtype = call.query.shape[2], call.query.dtype
    vectors = [call.mask.tensors[term.detail] for term in _inputs(call)]
    vectors += [] if call.bias is None else [call.bias]
    flat = (ops.reshape(x, (x.shape[0], x.shape[HEADS], -1, 1)) for x in vectors)
    by_token = (ops.swapaxes(x, 1, 2) for x in flat)
    read = *(repeat_heads(x, heads) for x in call[:3]), packed.ids[:, :, None, None], *by_token
    return functools.reduce(ops.add, (ops.cast(x, dtype) for x in read))


def _inputs(call: Call) -> list[Term]:
    """Return the inputs of the call's formulas, but for tables and what random values need."""
    roots = list(filter(None, [call.mask.term, *call.scoring.terms]))
    terms = [x for root in roots for x in root.walk(lambda term: term.op != "uniform")]
    tables = {term.inputs[1].detail for term in terms if term.op == "take"}
    return [term for term in terms if term.op == "input" and term.detail not in tables]


def _dense_inputs(call: Call) -> bool:
    """Return whether the call reads an array of queries by keys, of which nothing is known."""
    is_biased = call.bias is not None and 1 not in call.bias.shape[QUERIES:]
    return is_biased or any(term.is_square for term in _inputs(call))


def _along(vector: Tensor, place: int) -> Tensor:
    return vector[:, None, :, None] if place == QUERIES else vector[:, None, None]
