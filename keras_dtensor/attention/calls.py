"""One attention call, however the model wrote it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from ..backends.aliases import Tensor
from .masks import Mask, Term

# A score that lies this far below another of its query's counts as masked. Models mask with -1e4
# or less, and their products are far smaller.
MASKED_BELOW = 8192


class Scoring(NamedTuple):
    """Turns a query's product with a key into its value's weight.

    The product is scaled, and goes through any tanh soft cap and then any formula `scores`. The
    call's bias and mask follow, and the softmax, in which a `sink` is one more score without a
    value. The formula `weights`, such as dropout, is linear in the probabilities.
    """

    scale: float
    soft_cap: float | None = None
    scores: Term | None = None
    weights: Term | None = None
    sink: Term | None = None
    # Whether a query that sees no key gets zeros, and not the mean of the values.
    zeroes_blind: bool = False

    @property
    def terms(self) -> list[Term | None]:
        return [self.scores, self.weights, self.sink]

    def with_terms(self, terms: Sequence[Term | None]) -> Scoring:
        return self._replace(scores=terms[0], weights=terms[1], sink=terms[2])

    @property
    def trained(self) -> list[int]:
        """The indices of the mask's tensors that a gradient can reach through these formulas."""
        roots = (term for term in self.terms if term)
        found = (x for root in roots for x in root.walk(_passes_gradients) if x.op == "input")
        return sorted({term.detail for term in found})


def _passes_gradients(term: Term) -> bool:
    return term.is_float and term.op != "stop_gradient"


class Call(NamedTuple):
    """The query, the key and the value have the shape (rows, tokens, heads, width).

    The mask's tensors and the bias broadcast to the scores, and may have fewer rows than the
    query: see `masks.expand_rows`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    mask: Mask
    scoring: Scoring

    @property
    def tensors(self) -> list[Tensor]:
        bias = [] if self.bias is None else [self.bias]
        return [self.query, self.key, self.value, *self.mask.tensors, *bias]

    def on(self, tensors: Sequence[Tensor]) -> Call:
        """Return the same call on other `tensors`, such as one device's parts of its own."""
        query, key, value, *rest = tensors
        bias = None if self.bias is None else ops.cast(rest.pop(), query.dtype)
        return Call(query, key, value, bias, self.mask._replace(tensors=rest), self.scoring)
