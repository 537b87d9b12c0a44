"""Emits the StableHLO that slices a micro-batch out of an array, and that accumulates results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from .placements import SUM, Partial, Placement, Rows
from .reading import Value

# An MLIR value.
Native: TypeAlias = Any


class MicroBatch(NamedTuple):
    """One micro-batch: `taken` of the batch's `chunks`, from the chunk with the number `first`.

    `first` is an MLIR scalar, so the same code serves every micro-batch.
    """

    chunks: int
    taken: int
    first: Native

    def share(self, size: int) -> int:
        """Return the micro-batch's part of a dimension of this size."""
        return size // self.chunks * self.taken

    def type_of(self, value: Value, placement: Placement) -> Any:
        """Return the MLIR type of what the micro-batch holds of a value."""
        if not isinstance(placement, Rows):
            return value.type
        return _like(
            value, _with(value.shape, placement, self.share(value.shape[placement.dimension]))
        )

    def cut(self, whole: Native, rows: Rows) -> Native:
        """Slice the micro-batch's rows out of a whole array."""
        shape, chunks = whole.type.shape, _unfolded(whole, rows, self.chunks)
        sizes = list(chunks.type.shape)
        sizes[rows.dimension + 1] = self.taken
        own = stablehlo.dynamic_slice(chunks, self._corner(chunks, rows), sizes)
        return _reshaped(own, _with(shape, rows, self.share(shape[rows.dimension])))

    def places(self, iota: Value, rows: Rows) -> Native:
        """Return the micro-batch's slice of an iota along the rows."""
        line = stablehlo.iota(_like(iota, [iota.shape[rows.dimension]]), 0)
        own = self.cut(line, rows._replace(dimension=0))
        return stablehlo.broadcast_in_dim(self.type_of(iota, rows), own, [rows.dimension])

    def counted_once(self, whole: Native) -> Native:
        """Turn a whole value into a partial sum, which is zero after the first micro-batch."""
        equal = stablehlo.ComparisonDirectionAttr.get("EQ")
        is_first = stablehlo.compare(self.first, integer(0), equal)
        return stablehlo.select(is_first, whole, zeros(whole.type))

    @staticmethod
    def total_type(value: Value, placement: Placement) -> Any:
        """Return the type of a value's accumulator. Narrow floats are summed in float32."""
        kind = value.type.element_type
        if placement == SUM and isinstance(kind, ir.FloatType) and kind.width < 32:
            return ir.RankedTensorType.get(value.shape, ir.F32Type.get())
        return value.type

    def joined(self, total: Native, own: Native, placement: Placement) -> Native:
        """Return the accumulator `total`, with this micro-batch's `own` value joined in."""
        if isinstance(placement, Rows):
            chunks, own = (
                _unfolded(total, placement, self.chunks),
                _unfolded(own, placement, self.taken),
            )
            chunks = stablehlo.dynamic_update_slice(chunks, own, self._corner(chunks, placement))
            return _reshaped(chunks, total.type.shape)
        assert isinstance(placement, Partial)
        if placement == SUM:
            return stablehlo.add(total, stablehlo.convert(total.type, own))
        later = stablehlo.compare(
            self.first, integer(0), stablehlo.ComparisonDirectionAttr.get("GT")
        )
        both = ir.Operation.create(
            f"stablehlo.{placement.combiner}", [own.type], [total, own]
        ).result
        return stablehlo.select(later, both, own)

    def _corner(self, chunks: Native, rows: Rows) -> list[Native]:
        """Return the start indices of the micro-batch in an array that `_unfolded` gave."""
        return [
            self.first if d == rows.dimension + 1 else integer(0) for d in range(chunks.type.rank)
        ]


def integer(number: int) -> Native:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.array(number, np.int32)))


def recounted(indices: Native, dimension: int, vector: int, entry: int) -> Native:
    """Replace one `entry` of each index vector by an `arange` along `dimension`.

    An index that counted the batch's rows then counts the micro-batch's.
    """
    entries = stablehlo.iota(
        ir.RankedTensorType.get(indices.type.shape, integer(0).type.element_type), vector
    )
    wanted = stablehlo.broadcast_in_dim(entries.type, integer(entry), [])
    is_it = stablehlo.compare(entries, wanted, stablehlo.ComparisonDirectionAttr.get("EQ"))
    return stablehlo.select(is_it, stablehlo.iota(indices.type, dimension), indices)


def zeros(kind: Any, zero: Native = None) -> Native:
    """Return an array of zeros, which is spread from the scalar `zero` if that is given."""
    zero = integer(0) if zero is None else zero
    scalar = stablehlo.convert(ir.RankedTensorType.get([], kind.element_type), zero)
    return stablehlo.broadcast_in_dim(kind, scalar, [])


def _unfolded(array: Native, rows: Rows, chunks: int) -> Native:
    """Reshape the rows' dimension to (outer, chunks, run). The devices split only the outer one."""
    shape = array.type.shape
    outer = shape[rows.dimension] // (chunks * rows.run)
    return _reshaped(array, _with(shape, rows, outer, chunks, rows.run))


def _reshaped(array: Native, shape: Sequence[int]) -> Native:
    return stablehlo.reshape(_like(array, shape), array)


def _with(shape: Sequence[int], rows: Rows, *sizes: int) -> list[int]:
    return [*shape[: rows.dimension], *sizes, *shape[rows.dimension + 1 :]]


def _like(array: Native, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, array.type.element_type)
