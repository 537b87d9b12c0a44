"""The ops that take one part out of a whole array, and that join the parts' results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from .forms import SUM, Form, Partial, Rows
from .reading import Value

# An MLIR value.
Native: TypeAlias = Any


class Part(NamedTuple):
    """`taken` of a cut's `pieces`, from the one whose number is the scalar `first`."""

    pieces: int
    taken: int
    first: Native

    def share(self, size: int) -> int:
        return size // self.pieces * self.taken

    def type_of(self, value: Value, form: Form) -> Any:
        if not isinstance(form, Rows):
            return value.type
        return _like(value, _with(value.shape, form, self.share(value.shape[form.dimension])))

    def cut(self, whole: Native, rows: Rows) -> Native:
        shape, pieces = whole.type.shape, _unfolded(whole, rows, self.pieces)
        sizes = list(pieces.type.shape)
        sizes[rows.dimension + 1] = self.taken
        own = stablehlo.dynamic_slice(pieces, self._corner(pieces, rows), sizes)
        return _reshaped(own, _with(shape, rows, self.share(shape[rows.dimension])))

    def places(self, iota: Value, rows: Rows) -> Native:
        """This part of an iota along the rows."""
        line = stablehlo.iota(_like(iota, [iota.shape[rows.dimension]]), 0)
        own = self.cut(line, rows._replace(dimension=0))
        return stablehlo.broadcast_in_dim(self.type_of(iota, rows), own, [rows.dimension])

    def counted_once(self, whole: Native) -> Native:
        """A whole value as a sum over the parts."""
        equal = stablehlo.ComparisonDirectionAttr.get("EQ")
        is_first = stablehlo.compare(self.first, integer(0), equal)
        return stablehlo.select(is_first, whole, zeros(whole.type))

    @staticmethod
    def total_type(value: Value, form: Form) -> Any:
        """That of what the parts are joined to. Narrow floats are added up in float32."""
        kind = value.type.element_type
        if form == SUM and isinstance(kind, ir.FloatType) and kind.width < 32:
            return ir.RankedTensorType.get(value.shape, ir.F32Type.get())
        return value.type

    def joined(self, total: Native, own: Native, form: Form) -> Native:
        if isinstance(form, Rows):
            pieces, own = _unfolded(total, form, self.pieces), _unfolded(own, form, self.taken)
            pieces = stablehlo.dynamic_update_slice(pieces, own, self._corner(pieces, form))
            return _reshaped(pieces, total.type.shape)
        assert isinstance(form, Partial)
        if form == SUM:
            return stablehlo.add(total, stablehlo.convert(total.type, own))
        later = stablehlo.compare(
            self.first, integer(0), stablehlo.ComparisonDirectionAttr.get("GT")
        )
        both = ir.Operation.create(f"stablehlo.{form.combiner}", [own.type], [total, own]).result
        return stablehlo.select(later, both, own)

    def _corner(self, pieces: Native, rows: Rows) -> list[Native]:
        return [
            self.first if d == rows.dimension + 1 else integer(0) for d in range(pieces.type.rank)
        ]


def integer(number: int) -> Native:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.array(number, np.int32)))


def recounted(indices: Native, dimension: int, vector: int, entry: int) -> Native:
    """With one entry of each index vector replaced by its place in the part, along `dimension`."""
    entries = stablehlo.iota(
        ir.RankedTensorType.get(indices.type.shape, integer(0).type.element_type), vector
    )
    wanted = stablehlo.broadcast_in_dim(entries.type, integer(entry), [])
    is_it = stablehlo.compare(entries, wanted, stablehlo.ComparisonDirectionAttr.get("EQ"))
    return stablehlo.select(is_it, stablehlo.iota(indices.type, dimension), indices)


def zeros(kind: Any) -> Native:
    scalar = stablehlo.convert(ir.RankedTensorType.get([], kind.element_type), integer(0))
    return stablehlo.broadcast_in_dim(kind, scalar, [])


def _unfolded(array: Native, rows: Rows, pieces: int) -> Native:
    """With the pieces along a dimension of their own, behind the one that the devices split."""
    shape = array.type.shape
    outer = shape[rows.dimension] // (pieces * rows.run)
    return _reshaped(array, _with(shape, rows, outer, pieces, rows.run))


def _reshaped(array: Native, shape: Sequence[int]) -> Native:
    return stablehlo.reshape(_like(array, shape), array)


def _with(shape: Sequence[int], rows: Rows, *sizes: int) -> list[int]:
    return [*shape[: rows.dimension], *sizes, *shape[rows.dimension + 1 :]]


def _like(array: Native, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, array.type.element_type)
