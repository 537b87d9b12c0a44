"""Finds the formula of a traced value, by walking back through the ops that made it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backends.attention import Origin, Value
from ..sharding.layout import Shape
from .masks import HEADS, KEYS, QUERIES, ROWS, Mask, Term, all_of, apply, constant, evaluate

# Where the heads take two dimensions, `HEADS` is that of the key heads, and this that of the query
# heads which share one.
GROUP = 4
# No usual formula takes nearly this many ops.
MAX_OPS = 400

# For each dimension of a value, the scores' dimension that it runs along. None if its size is 1.
Places = tuple[int | None, ...]
# The size at each place.
Sizes = Mapping[int, int]

_EXACT = """abs add cast equal greater greater_equal less less_equal logical_and logical_not
    logical_or maximum minimum multiply negative not_equal subtract where""".split()  # noqa: SIM905
_ROUNDED = "divide", "exp", "log", "tanh"


def recognise(mask: Value | None, is_causal: bool, scores: Shape) -> Mask:
    """Return the formula of a boolean `mask` that broadcasts to the shape `scores`.

    A mask that is built by unknown ops becomes the formula's one dense input.
    """
    reader, terms = Reader(dict(enumerate((*scores, 1)))), []
    if mask is not None:
        places = kept(range(4 - len(mask.shape), 4), mask.shape)
        try:
            terms.append(reader.term(mask, places))
        except Unknown:
            reader = Reader(reader.sizes)
            terms.append(reader.input(mask, places))
    if is_causal:
        terms.append(reader.band(-math.inf, 0))
    return Mask(all_of(terms), reader.tensors)


class Unknown(Exception):
    """A value was made by an op that no formula can express."""


class Reader:
    """Turns traced values into terms, and collects the `tensors` that are their inputs."""

    def __init__(self, sizes: Sizes) -> None:
        self.tensors: list[Any] = []
        self.sizes, self._left = sizes, MAX_OPS
        # Holding the tensors keeps their ids from being reused.
        self._terms: dict[tuple[int, Places], tuple[Any, Term]] = {}

    def term(self, value: Value, places: Places, static: bool = False) -> Term:
        """Return the term for `value`. With `static`, raise `Unknown` unless it needs no input."""
        if static or value.tensor is None:
            return self.opened(value, places, static)
        if (key := (id(value.tensor), places)) not in self._terms:
            self._terms[key] = value.tensor, self.new_term(value, places)
        return self._terms[key][1]

    def new_term(self, value: Value, places: Places) -> Term:
        """Read a value that has a tensor. A vector is an input as it stands, or a constant."""
        if {QUERIES, KEYS} <= set(places):
            return self.opened(value, places, static=False)
        left, self._left = self._left, MAX_OPS
        try:
            return self.opened(value, places, static=True)
        except Unknown:
            return self.input(value, places)
        finally:
            self._left = left

    def input(self, value: Value, places: Places) -> Term:
        tensor = self.arranged(ops, ops.convert_to_tensor(value.tensor), places)
        return self.added(tensor)._replace(source=(value, places))

    def added(self, tensor: Any) -> Term:
        """Return the term for a tensor that has the scores' four dimensions."""
        self.tensors.append(tensor)
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        return Term("input", dtype, tuple(tensor.shape), (), len(self.tensors) - 1)

    def band(self, low: float, high: float) -> Term:
        """Return a term that is true where the key is `low` to `high` places after the query."""
        offset = apply("subtract", "int32", self.index(KEYS), self.index(QUERIES))
        limits = (constant(np.array(np.clip(x, -(2**30), 2**30), "int32")) for x in (low, high))
        tests = zip(("greater_equal", "less_equal"), limits, strict=True)
        return all_of([apply(op, "bool", offset, x) for op, x in tests])

    def index(self, place: int | None, dtype: str = "int32") -> Term:
        if place in (ROWS, HEADS, GROUP):  # a device has only some, so it must be an input
            raise Unknown
        size = 1 if place is None else self.sizes[place]
        return constant(self.arranged(np, np.arange(size).astype(dtype), (place,)))

    def arranged(self, numpy: Any, array: Any, places: Places) -> Any:
        """Give `array` the scores' four dimensions. `numpy` is NumPy or `keras.ops`."""
        array = in_order(numpy, array, places, (ROWS, HEADS, GROUP, QUERIES, KEYS))
        rows, *heads, queries, keys = array.shape
        if heads not in ([1, 1], both := [self.sizes[HEADS], self.sizes[GROUP]]):
            array = numpy.broadcast_to(array, (rows, *both, queries, keys))
        return numpy.reshape(array, (rows, -1, queries, keys))

    def opened(self, value: Value, places: Places, static: bool) -> Term:
        """Return the term for the op that made `value`."""
        self._left -= 1
        if self._left < 0 or None in value.shape or (origin := value.origin()) is None:
            raise Unknown
        if any(None in x.shape for x in origin.inputs[: 1 if origin.op == "reshape" else None]):
            raise Unknown
        return self.made_by(origin, value, places, static)

    def made_by(self, origin: Origin, value: Value, places: Places, static: bool) -> Term:
        op, inputs, detail = origin

        def read(source: Value, dimensions: Sequence[int]) -> Term:
            return self.term(source, kept([places[d] for d in dimensions], source.shape), static)

        if op == "constant":
            return self._constant(np.asarray(detail, value.dtype), places)
        if op == "iota":
            return self.index(places[detail], value.dtype)
        if op == "spread":
            return read(inputs[0], detail[: len(inputs[0].shape)])
        if op in ("reshape", "stop_gradient"):
            term = self.term(inputs[0], reshaped(places, value.shape, inputs[0].shape), static)
            is_plain = op == "reshape" or not term.is_float or term.is_static
            return term if is_plain else apply(op, term.dtype, term)
        if op not in (*_EXACT, "cumsum", "band") and (static or op not in _ROUNDED):
            raise Unknown
        given = [read(x, range(-len(x.shape), 0)) for x in inputs]
        if op == "cumsum":
            return self._count(given[0], places[detail])
        if op == "band":
            if set(places[-2:]) != {QUERIES, KEYS}:
                raise Unknown
            counts = detail if places[-1] == KEYS else reversed(detail)
            below, above = (math.inf if count < 0 else count for count in counts)
            zero = constant(np.zeros((), value.dtype))
            return apply("where", value.dtype, self.band(-below, above), given[0], zero)
        if value.dtype == "bool" and op in ("minimum", "maximum"):
            op = "logical_and" if op == "minimum" else "logical_or"
        return apply(op, value.dtype, *given)

    def _count(self, step: Term, place: int | None) -> Term:
        """Return the term for a running sum of ones, by which Keras numbers the positions."""
        exact = step.dtype in ("int32", "int64", "float32", "float64")
        if step.op != "constant" or step.detail.size > 1 or step.detail.item() != 1 or not exact:
            raise Unknown
        return apply("add", step.dtype, self.index(place, step.dtype), step)

    def _constant(self, array: np.ndarray, places: Places) -> Term:
        """Return the term for a constant array. A square one must be uniform, or a band."""
        if array.size and (array == array.flat[0]).all():
            return constant(array.ravel()[:1].copy())
        term = constant(self.arranged(np, array, places))
        if term.shape[:QUERIES] != (1, 1) and not term.is_square:
            raise Unknown
        if not term.is_square:
            return term
        matrix = term.detail[0, 0]
        offsets = np.flatnonzero(np.concatenate([matrix[:0:-1, 0], matrix[0]])) - len(matrix) + 1
        if not offsets.size:
            raise Unknown
        band = apply("cast", term.dtype, self.band(offsets[0], offsets[-1]))
        if (evaluate(band, lambda x: x.detail) != term.detail).any():
            raise Unknown
        return band


def kept(places: Sequence[int | None], shape: Shape) -> Places:
    return tuple(place if size != 1 else None for place, size in zip(places, shape, strict=True))


def reshaped(places: Places, shape: Shape, other: Shape) -> Places:
    """Return the places for an `other` shape, which may differ only in its sizes of 1."""
    if [size for size in shape if size != 1] != [size for size in other if size != 1]:
        raise Unknown
    supply = (place for place in places if place is not None)
    return tuple(next(supply) if size != 1 else None for size in other)


def in_order(numpy: Any, array: Any, places: Places, order: Sequence[int]) -> Any:
    """Give `array` a dimension for each place in `order`, of size 1 for those that it lacks."""
    pairs = zip(places, array.shape, strict=True)
    sizes = {order.index(place): size for place, size in pairs if place is not None}
    if list(sizes) != sorted(sizes):
        permutation = np.argsort(list(sizes)).tolist()
        array = numpy.transpose(numpy.reshape(array, tuple(sizes.values())), permutation)
    return numpy.reshape(array, tuple(sizes.get(number, 1) for number in range(len(order))))
