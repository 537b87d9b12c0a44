"""Recognises attention that a model writes with two products and a softmax.

At the second product, the ops that made its weights are read back through the softmax to the first
product. What lies between, such as a scale, a soft cap, biases, masks and dropout, becomes the
formulas of a `Call`. The model goes on with that call's result, and unless something else reads the
ops of all queries by all keys, the compiler drops them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from keras import ops

from ..backends.aliases import Tensor
from ..backends.attention import Origin, Value
from . import formulas
from .calls import Call, Scoring
from .masks import HEADS, KEYS, QUERIES, ROWS, Mask, Term, all_of, apply, constant
from .products import Product
from .reading import GROUP, Places, Reader, Unknown, in_order, kept

# The place of a head's own dimension.
WIDTH = 5
# A table of biases is looked up block by block if it has at most this many entries.
LARGEST_TABLE = 128
# The ops that may lie between the softmax and the second product, and how many of them.
_LINEAR = "cast", "corner", "divide", "multiply", "reshape", "spread", "where"
_MOST_LINEAR = 24


class Roles(NamedTuple):
    """What each dimension of a product would be, if that were attention's second one."""

    product: Product
    # Which operand has the weights.
    side: int
    places: Mapping[Hashable, int]
    sizes: Mapping[int, int]

    @classmethod
    def of(cls, product: Product, side: int) -> Roles | None:
        weights, values = product.sizes(side), product.sizes(1 - side)
        first, written = product.reads[side][0], product.writes
        places: dict[Hashable, int] = {}
        if first in written and first in product.reads[1 - side]:
            places = {first: ROWS} if weights.get(first) == values.get(first) else {}
        rest = [label for label in weights | values if label not in places]
        shared = [x for x in rest if x in weights and x in values]
        own = sorted((x for x in rest if x not in values), key=weights.__getitem__)
        found = {
            KEYS: [x for x in shared if x not in written],
            HEADS: [x for x in shared if x in written],
            WIDTH: [x for x in rest if x not in weights],
            QUERIES: own[-1:],
            GROUP: own[:-1],
        }
        if not places or any(len(labels) > 1 for labels in found.values()):
            return None
        places |= {labels[0]: place for place, labels in found.items() if labels}
        if any(label not in written for label, place in places.items() if place != KEYS):
            return None
        sizes = {place: (weights | values).get(label, 1) for label, place in places.items()}
        is_whole = {KEYS, QUERIES, WIDTH} <= sizes.keys()
        return cls(product, side, places, {HEADS: 1, GROUP: 1} | sizes) if is_whole else None

    @property
    def heads(self) -> int:
        return self.sizes[HEADS] * self.sizes[GROUP]

    def places_of(self, side: int) -> Places:
        labels = map(self.places.get, self.product.reads[side])
        return kept(list(labels), self.product.operands[side].shape)

    def result(self, output: Tensor, like: Tensor) -> Tensor:
        """Give a call's output the shape and the dtype of the product's own result."""
        order = ROWS, QUERIES, HEADS, GROUP, WIDTH
        output = ops.reshape(output[..., : self.sizes[WIDTH]], [self.sizes[p] for p in order])
        wanted = [self.places[label] for label in self.product.writes if label in self.places]
        wanted += [place for place in order if place not in wanted]
        output = ops.transpose(output, list(map(order.index, wanted)))
        return ops.cast(ops.reshape(output, like.shape), like.dtype)


def follows_softmax(value: Value, depth: int = _MOST_LINEAR) -> bool:
    """Return whether `value` may be linear in a softmax. This is quick, and adds no ops."""
    if not depth or "float" not in value.dtype or (origin := value.origin()) is None:
        return False
    sources = (x for x in origin.inputs if len(x.shape) > 2)
    is_linear = origin.op in _LINEAR and any(follows_softmax(x, depth - 1) for x in sources)
    return is_linear or origin.op == "softmax"


def read(
    roles: Roles, weights: Value, earlier: Callable[[Tensor], Product | None], takes_tables: bool
) -> tuple[Call, list[Tensor]] | None:
    """Return the call that a product completes, and the tensors that this call goes around.

    `earlier` gives the product that made a tensor. The result is None unless this is attention.
    """
    reader = _Reader(roles.sizes, earlier, takes_tables)
    after = reader.term(weights, roles.places_of(roles.side))
    if reader.scores is None or reader.operands is None or not formulas.is_linear(after):
        return None
    if not reader.scores.has_given:
        return None
    value = _heads(roles.product.operands[1 - roles.side], roles.places_of(1 - roles.side), KEYS)
    operands = [*reader.operands, value]
    width, dtype = max(x.shape[3] for x in operands), operands[0].dtype
    if any(x.dtype != dtype for x in operands):
        return None
    query, key, value = (_widened(x, width) for x in operands)
    scoring = Scoring(1.0, None, reader.scores, after, reader.sink)
    call = Call(query, key, value, None, Mask(all_of([]), reader.tensors), scoring)
    return formulas.simplified(call), reader.passed


def _heads(tensor: Tensor, places: Places, tokens: int) -> Tensor:
    """Give an operand the shape (rows, tokens, heads, width)."""
    array = in_order(ops, tensor, places, (ROWS, tokens, HEADS, GROUP, WIDTH))
    return ops.reshape(array, (*array.shape[:2], -1, array.shape[-1]))


def _widened(array: Tensor, width: int) -> Tensor:
    spare = width - array.shape[3]
    return ops.pad(array, [(0, 0), (0, 0), (0, 0), (0, spare)]) if spare else array


class _Reader(Reader):
    """Reads the weights' formula, and on its way through the softmax that of the `scores`.

    Whatever no formula can express is an input as it stands, and so is still computed right.
    """

    def __init__(
        self,
        sizes: Mapping[int, int],
        earlier: Callable[[Tensor], Product | None],
        takes_tables: bool,
    ) -> None:
        super().__init__(sizes)
        self._earlier, self._takes_tables = earlier, takes_tables
        self.scores: Term | None = None
        self.sink: Term | None = None
        self.operands: tuple[Tensor, Tensor] | None = None
        self.passed: list[Tensor] = []
        self._is_in_softmax = False

    def new_term(self, value: Value, places: Places) -> Term:
        is_square = {QUERIES, KEYS} <= set(places)
        # ALiBi's slopes times its positions must come apart, since documents have other positions.
        if not is_square and not (KEYS in places and HEADS in places and ROWS not in places):
            return super().new_term(value, places)
        try:
            product = self._earlier(value.tensor) if is_square and self._is_in_softmax else None
            term = self._product(product, value, places) if product else None
            term = term or self.opened(value, places, static=False)
        except Unknown:
            return self.input(value, places)
        self.passed.append(value.tensor)
        return term

    def made_by(self, origin: Origin, value: Value, places: Places, static: bool) -> Term:
        op, inputs, detail = origin
        if static or op not in ("softmax", "corner", "take", "uniform"):
            return super().made_by(origin, value, places, static)
        if op == "take":
            return self._lookup(value, inputs[0], inputs[1], places)
        if op == "uniform":
            return self._random(value, detail, places)
        if self.scores or self._is_in_softmax or not self._is_whole(places):
            raise Unknown
        self._is_in_softmax = True
        try:
            if op == "corner":
                self.scores, self.sink = self._beside_a_sink(inputs[0], value, places)
            elif places[detail] == KEYS:
                self.scores = self.term(_unshifted(inputs[0], detail), places)
            else:
                raise Unknown
        finally:
            self._is_in_softmax = False
        return self._given(value)

    def _is_whole(self, places: Places) -> bool:
        return all(place in places for place in range(WIDTH) if self.sizes[place] > 1)

    def _given(self, value: Value) -> Term:
        rows, heads, queries, keys, group = map(self.sizes.__getitem__, range(WIDTH))
        return Term("given", value.dtype, (rows, heads * group, queries, keys))

    def _product(self, product: Product, value: Value, places: Places) -> Term | None:
        """Take the first product's operands as the query and the key, if they can be."""
        known = dict(zip(product.writes, places, strict=True))
        summed = [set(product.sizes(side)) - set(known) for side in (0, 1)]
        if self.operands or len(summed[0]) != 1 or summed[0] != summed[1]:
            return None
        own = [
            kept([known.get(label, WIDTH) for label in labels], x.shape)
            for labels, x in zip(product.reads, product.operands, strict=True)
        ]
        q = int(QUERIES in own[1])
        wanted = {QUERIES: (ROWS, HEADS, GROUP, QUERIES), KEYS: (ROWS, HEADS, KEYS)}
        for side, needs in zip((q, 1 - q), wanted.values(), strict=True):
            if set(own[side]) - {None, WIDTH} != {p for p in needs if self.sizes[p] > 1}:
                return None
        self.operands = (
            _heads(product.operands[q], own[q], QUERIES),
            _heads(product.operands[1 - q], own[1 - q], KEYS),
        )
        return self._given(value)

    def _beside_a_sink(self, source: Value, value: Value, places: Places) -> tuple[Term, Term]:
        """Read a softmax over the scores and one more, whose own probability is then dropped."""
        axis = places.index(KEYS)
        wider = tuple(size + (d == axis) for d, size in enumerate(value.shape))
        softmax = _plain_origin(source)
        if source.shape != wider or softmax.op != "softmax" or softmax.detail % len(wider) != axis:
            raise Unknown
        joined = _plain_origin(_unshifted(softmax.inputs[0], axis))
        if joined.op != "concatenate" or [x.shape for x in joined.inputs[:-1]] != [value.shape]:
            raise Unknown
        scores, sink = joined.inputs
        if sink.tensor is None:
            raise Unknown
        return self.term(scores, places), self.input(sink, kept(places, sink.shape))

    def _lookup(self, value: Value, table: Value, indices: Value, places: Places) -> Term:
        """Read a lookup of each head's bias in a table of shape (entries, heads)."""
        is_small = len(table.shape) == 2 and table.shape[0] <= LARGEST_TABLE
        if not self._takes_tables or not is_small or table.tensor is None:
            raise Unknown
        if places[-1] not in (HEADS, None) or self.sizes[GROUP] > 1 or HEADS in places[:-1]:
            raise Unknown
        index, entries = self.term(indices, places[:-1]), table.shape[0]
        zero, size = (constant(np.array(x, index.dtype)) for x in (0, entries))
        wrapped = apply("add", index.dtype, index, size)
        index = apply("where", index.dtype, apply("less", "bool", index, zero), wrapped, index)
        own = self.added(ops.reshape(ops.transpose(table.tensor), (1, -1, entries, 1)))
        return Term("take", value.dtype, ()).with_inputs([index, own])

    def _random(self, value: Value, seed: Tensor, places: Places) -> Term:
        """Read an array of random values, each of which depends on the seed and its own index."""
        *outer, columns = value.shape
        if math.prod(outer) >= 2**32 or places[-1] not in (QUERIES, KEYS):
            raise Unknown
        by_heads, by_token = np.zeros((1, 1, 1, 1), "uint32"), constant(np.array(0, "uint32"))
        for dimension, place in enumerate(places[:-1]):
            steps = np.arange(outer[dimension], dtype="uint32") * math.prod(outer[dimension + 1 :])
            if place in (QUERIES, KEYS):
                by_token = constant(self.arranged(np, steps, (place,)))
            else:
                by_heads = by_heads + self.arranged(np, steps, (place,))
        row = apply("add", "uint32", self.added(ops.convert_to_tensor(by_heads)), by_token)
        words = [self.added(ops.reshape(seed[n], (1, 1, 1, 1))) for n in (0, 1)]
        inputs = *words, row, self.index(places[-1], "uint32")
        return Term("uniform", value.dtype, (), (), columns).with_inputs(inputs)


def _plain_origin(value: Value) -> Origin:
    """Return the op that made `value`, past those that only copy it or change its float type."""
    while (origin := value.origin()) is not None:
        is_copy = origin.op in ("reshape", "cast") and origin.inputs[0].shape == value.shape
        if not is_copy or "float" not in origin.inputs[0].dtype:
            return origin
        value = origin.inputs[0]
    return Origin("")


def _unshifted(value: Value, axis: int) -> Value:
    """Return the scores from before their maximum was subtracted, which the softmax undoes."""
    origin = _plain_origin(value)
    if origin.op != "subtract" or origin.inputs[0].shape != value.shape:
        return value
    shift = origin.inputs[1]
    if len(shift.shape) != len(value.shape) or shift.shape[axis] != 1:
        return value
    while (source := shift.origin()) and source.op in ("reshape", "spread", "stop_gradient"):
        shift = source.inputs[0]
    return origin.inputs[0] if source and source.op == "max" else value
