"""Formulas for an attention mask, or for the scores, from which any block can be computed alone.

Keras builds a mask of all queries by all keys, for example from `arange` and a padding vector. A
formula is a tree of `Term`s with the very same ops, whose leaves are vectors.

Every array here has the scores' four dimensions (rows, heads, queries, keys), with a size of 1
along those that it does not depend on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ..backends import attention as kernels
from ..backends.aliases import Tensor
from ..sharding.layout import Shape

ROWS, HEADS, QUERIES, KEYS = range(4)

_OPERATORS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": operator.add,
    "equal": operator.eq,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "multiply": operator.mul,
    "negative": operator.neg,
    "not_equal": operator.ne,
    "subtract": operator.sub,
}

# NumPy may round these differently, so they are always left to the devices.
_ON_DEVICES: dict[str, Callable[..., Any]] = {
    "divide": operator.truediv,
    "exp": ops.exp,
    "log": ops.log,
    "stop_gradient": ops.stop_gradient,
    "tanh": ops.tanh,
}
# The ops that NumPy computes exactly as the devices do.
STATIC = {*_OPERATORS, "constant", "cast", "where", "minimum", "maximum"}


class Term(NamedTuple):
    """A node of a formula.

    | `op` | Is | `detail` |
    |---|---|---|
    | "constant" | | The array |
    | "input" | A tensor of the step | Its index in `Mask.tensors` |
    | "given" | What the formula is applied to: the products, or the probabilities | |
    | "take" | A lookup of its first input in the second, a table (1, heads, entries, 1) | |
    | "uniform" | A random value, from a seed's two words, a row and a column | The columns |
    | Any other | That elementwise op on `inputs` | |
    """

    op: str
    dtype: str
    shape: Shape
    inputs: Sequence[Term] = ()
    detail: Any = None
    # Of an input: the traced value that it is, and the places of that value's dimensions.
    source: Any = None

    @property
    def is_square(self) -> bool:
        """Whether the term varies with both the query and the key."""
        return self.shape[QUERIES] > 1 and self.shape[KEYS] > 1

    @property
    def is_static(self) -> bool:
        """Whether NumPy can compute the term, since it depends on no tensor of the step."""
        return all(term.op in STATIC for term in self.walk())

    @property
    def is_float(self) -> bool:
        return keras.backend.is_float_dtype(self.dtype)

    @property
    def has_given(self) -> bool:
        return any(term.op == "given" for term in self.walk())

    @property
    def scalar(self) -> Any:
        """The term's value if it is one constant number, or else None."""
        return self.detail.item() if self.op == "constant" and self.detail.size == 1 else None

    def walk(self, enters: Callable[[Term], bool] = lambda _: True) -> Iterator[Term]:
        """Yield the term and each one below it once, leaving out those that `enters` refuses."""
        waiting, seen = [self], set()
        while waiting:
            if id(term := waiting.pop()) not in seen and enters(term):
                seen.add(id(term))
                yield term
                waiting += term.inputs

    def with_inputs(self, inputs: Sequence[Term]) -> Term:
        shapes = [x.shape for x in inputs]
        if self.op == "take":
            shapes[1] = *shapes[1][:QUERIES], 1, 1
        return self._replace(shape=np.broadcast_shapes(*shapes), inputs=tuple(inputs))


class Mask(NamedTuple):
    """A mask as a boolean `term` over `tensors`. It is dense if one of those is itself square.

    A device may have only some rows and heads of the tensors, so no constant varies along those.
    The formulas of a call's `Scoring` are over the same tensors.
    """

    term: Term
    tensors: Sequence[Tensor]

    @property
    def is_dense(self) -> bool:
        return any(x.shape[QUERIES] > 1 and x.shape[KEYS] > 1 for x in self.tensors)

    def evaluate(
        self, term: Term, cut: Callable[[Tensor], Tensor] = lambda x: x, given: Tensor = None
    ) -> Tensor:
        """Compute a term, on the part of each leaf that `cut` takes."""
        return compute(term, lambda number: cut(self.tensors[number]), cut, given, self.tensors)

    def with_tensor(self, tensor: Tensor) -> tuple[Mask, Term]:
        """Return the mask with one more tensor, and the term for that."""
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        term = Term("input", dtype, tuple(tensor.shape), (), len(self.tensors))
        return self._replace(tensors=[*self.tensors, tensor]), term


def expand_rows(array: Tensor, rows: int) -> Tensor:
    """Repeat each row of `array` for an equal run of `rows` rows. One row is left to broadcast.

    In vectorised per-device code, each device may have one mask or bias for all its rows. Once the
    devices' rows are joined into one batch, such an array has a row for each device.
    """
    count, *rest = array.shape
    if count in (1, rows):
        return array
    runs = ops.broadcast_to(ops.expand_dims(array, 1), (count, rows // count, *rest))
    return ops.reshape(runs, (rows, *rest))


def compute(
    term: Term,
    tensor: Callable[[int], Tensor],
    cut: Callable[[Tensor], Tensor],
    given: Tensor,
    tables: Any,
) -> Tensor:
    """Compute `term` with Keras's ops.

    `tensor` and `tables` give an input by its index, and `cut` takes the part of a constant.
    """

    def leaf(term: Term) -> Tensor:
        if term.op == "input":
            return tensor(term.detail)
        if term.op == "given":
            return ops.cast(given, term.dtype)
        return cut(ops.convert_to_tensor(term.detail, term.dtype))

    return evaluate(term, leaf, ops.where, ops.cast, tables)


def evaluate(
    term: Term,
    leaf: Callable[[Term], Any],
    where: Callable[..., Any] = np.where,
    cast: Callable[[Any, str], Any] = np.asarray,
    tables: Any = (),
) -> Any:
    """Compute `term` with NumPy or Keras's ops, taking each leaf's value from `leaf`.

    Python's operators keep the dtypes as they are, where Keras's ops might narrow them.
    """
    known: dict[int, Any] = {}

    def value(term: Term) -> Any:
        if id(term) not in known:
            known[id(term)] = made(term) if term.inputs else leaf(term)
        return known[id(term)]

    def made(term: Term) -> Any:
        if term.op == "take":
            return _take(value(term.inputs[0]), tables[term.inputs[1].detail])
        given = list(map(value, term.inputs))
        if term.op in ("minimum", "maximum"):
            a, b = given
            takes_a = a < b if term.op == "minimum" else a > b
            return where(takes_a | (a != a), a, b)  # a NaN wins
        if term.op == "cast":
            return cast(given[0], term.dtype)
        if term.op == "uniform":
            return kernels.current().uniform(*given, columns=term.detail, dtype=term.dtype)
        return (where if term.op == "where" else (_OPERATORS | _ON_DEVICES)[term.op])(*given)

    return value(term)


def _take(indices: Tensor, table: Tensor) -> Tensor:
    """Look up each head's entries by a product, whose gradient is one too, and no scatter."""
    rows, _, entries, _ = table.shape
    hits = ops.equal(indices[:, 0, :, :, None], ops.arange(entries, dtype=indices.dtype))
    hits = ops.cast(
        ops.broadcast_to(hits, (max(rows, hits.shape[0]), *hits.shape[1:])), table.dtype
    )
    table = ops.broadcast_to(table[..., 0], (hits.shape[0], *table.shape[1:3]))
    found = ops.einsum("btse,bne->bnts", hits, table)
    return ops.where((indices >= 0) & (indices < entries), found, ops.cast(np.nan, table.dtype))


def rewritten(terms: Sequence[Term | None], change: Callable[[Term], Term | None]) -> list[Any]:
    """Rebuild `terms`, with each term replaced for which `change` gives another."""
    known: dict[int, Term] = {}

    def new(term: Term) -> Term:
        if id(term) not in known:
            changed = change(term)
            if changed is None and term.inputs:
                changed = term.with_inputs(list(map(new, term.inputs)))
            known[id(term)] = changed or term
        return known[id(term)]

    return [term and new(term) for term in terms]


def all_of(terms: Sequence[Term]) -> Term:
    both = functools.partial(apply, "logical_and", "bool")
    return functools.reduce(both, terms) if terms else constant(np.array(True))


def constant(array: np.ndarray) -> Term:
    array = array if array.ndim == 4 else array.reshape(1, 1, 1, 1)
    return Term("constant", array.dtype.name, array.shape, detail=array)


def apply(op: str, dtype: str, *inputs: Term) -> Term:
    """Make the term for an op, folded into a constant if it is static and not square."""
    term = Term(op, dtype, np.broadcast_shapes(*(x.shape for x in inputs)), inputs)
    if term.is_square or not term.is_static:
        return term
    with np.errstate(all="ignore"):
        return constant(np.asarray(evaluate(term, lambda x: x.detail), dtype))
