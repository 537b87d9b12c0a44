"""Turns the formulas of written attention into a scale and a mask, where that is all they are."""

from __future__ import annotations

import numpy as np
from keras import ops

from . import parts
from .calls import MASKED_BELOW, Call, Scoring
from .masks import Mask, Term, all_of, apply, constant


def is_linear(term: Term) -> bool:
    """Return whether a formula is what it is applied to, times a factor."""
    varying = [x for x in term.inputs if x.has_given]
    if len(varying) != 1 or not term.is_float:
        return term.op == "given"
    if term.op == "where":
        is_kept = any(x.scalar == 0 for x in term.inputs[1:]) and varying[0] is not term.inputs[0]
    else:
        is_kept = term.op in ("cast", "multiply")
        is_kept |= term.op == "divide" and varying[0] is term.inputs[0]
    return is_kept and is_linear(varying[0])


def simplified(call: Call) -> Call:
    """Return a call without formulas, which a kernel can take, or else `call` itself."""
    scores, weights = call.scoring.scores, call.scoring.weights
    assert scores is not None and weights is not None
    if _uncast(weights).op == "given":
        call = call._replace(scoring=call.scoring._replace(weights=None))
    scale, lows = 1.0, set[object]()
    factors: list[tuple[str, Term]] = []
    conditions: list[Term] = []
    while (scores := _uncast(scores)).op != "given":
        varying = [x for x in scores.inputs if x.has_given]
        if len(varying) != 1 or scores.op not in ("where", "add", "multiply", "divide"):
            return call
        if not varying[0].is_float:
            return call
        other = next(x for x in reversed(scores.inputs) if x is not varying[0])
        if scores.op == "where" and not factors and (other.scalar or 0) * scale <= -MASKED_BELOW:
            condition = scores.inputs[0]
            is_kept = varying[0] is scores.inputs[1]
            conditions.append(condition if is_kept else apply("logical_not", "bool", condition))
            lows.add(other.scalar * scale)
        elif scores.op == "add" and not factors and (band := _additive_band(other, scale)):
            conditions.append(band)
            lows.add(object())
        elif not _is_factor(scores, other):
            return call
        elif (other.scalar or 0) > 0:
            scale *= other.scalar ** (1 if scores.op == "multiply" else -1)
        else:
            factors.append((scores.op, other))
        scores = varying[0]
    # With several ways to mask, a query that sees nothing gets some mix of the values.
    zeroes = _zeroes(weights, conditions)
    if zeroes is None or (len(lows) > 1 and not call.scoring.sink):
        return call
    query = call.query
    for op, factor in factors:
        query = getattr(ops, op)(query, ops.cast(call.mask.evaluate(factor), query.dtype))
    sink = call.scoring.sink
    scoring = Scoring(scale, sink=sink, zeroes_blind=zeroes or sink is not None)
    return call._replace(
        query=query, mask=Mask(all_of(conditions), call.mask.tensors), scoring=scoring
    )


def _is_factor(term: Term, other: Term) -> bool:
    """Return whether `term` scales its input by the single number `other`."""
    is_scaling = term.op == "multiply" or (term.op == "divide" and other is term.inputs[1])
    return is_scaling and other.shape == (1, 1, 1, 1)


def _uncast(term: Term) -> Term:
    while term.op == "cast" and term.is_float and term.inputs[0].is_float:
        term = term.inputs[0]
    return term


def _zeroes(weights: Term, conditions: list[Term]) -> bool | None:
    """Return whether the weights are masked again, or None if they are changed in another way."""
    if (weights := _uncast(weights)).op == "given":
        return False
    if weights.op != "where" or len(conditions) != 1 or weights.inputs[0] is not conditions[0]:
        return None
    return _uncast(weights.inputs[1]).op == "given" or None


def _additive_band(bias: Term, scale: float) -> Term | None:
    """Return where a static bias is 0, if it masks everywhere else and each query sees its key."""
    if not bias.is_square or not bias.is_static or bias.shape[2] != bias.shape[3]:
        return None
    zero, low = (constant(np.array(x, bias.dtype)) for x in (0, -MASKED_BELOW / scale))
    is_zero = apply("equal", "bool", bias, zero)
    either = apply("logical_or", "bool", is_zero, apply("less_equal", "bool", bias, low))
    zeros, known = map(parts.diagonals_of, (is_zero, either))
    if zeros is None or known is None or not known.all() or not zeros[bias.shape[2] - 1]:
        return None
    return is_zero
