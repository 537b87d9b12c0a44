"""Sharding constraints written into a lowered program, before it is partitioned."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

from ...sharding import Axes, EngineError, Layout, Mesh
from ...sharding.layout import names_in
from ..protocols import FREE, Batch
from . import _compat, cudnn, float8, sums
from .arrays import devices

# The custom call for a sharding constraint in HLO from TensorFlow. Its configuration is JSON axes.
CONSTRAINT_TARGET = "keras_dtensor.constraint"


def apply(lowered: Any, batch: Batch, state: Sequence[Any]) -> None:
    """`state` has the shapes and shardings of the program's arguments that may be kernels."""
    mesh = batch.mesh
    split = {math.prod(x.shape) for x in state if x.ndim > 2 and not x.sharding.is_fully_replicated}
    names = ("custom_call", "convolution", "scatter", "set_dimension_size")
    per_device = functools.cache(lambda: _compat.per_device_operations(lowered))
    for operation in _compat.operations(lowered, [f"stablehlo.{name}" for name in names]):
        if operation.name.endswith(("convolution", "scatter")) and operation in per_device():
            continue
        if operation.name == "stablehlo.convolution":
            # Only a kernel gradient sums over the leading dimension.
            if _compat.contracted_dimensions(operation)[0] == 0:
                _guard_kernel_gradient(operation, mesh)
            elif mesh.size > 1:
                _guard_convolution(operation, mesh, split)
        elif operation.name == "stablehlo.scatter":
            if not _scatter_by_columns(operation, batch):
                _guard_scatter(operation, batch)
        elif operation.name == "stablehlo.set_dimension_size":
            if not _compat.has_static_result(operation):
                raise EngineError(
                    "the xla engine can't run a step in which a shape depends on the data, as it "
                    "does after tf.boolean_mask or tf.unique. Multiply by the mask instead."
                )
            _compat.bypass(operation)
        else:
            target, axes = _compat.custom_call(operation)
            if target == CONSTRAINT_TARGET:
                _compat.constrain_operand(operation, 0, _shardy(mesh, json.loads(axes)))
                _compat.bypass(operation)
            elif target.startswith(cudnn.ATTENTION) and batch.anchored is not None:
                cudnn.split_rows(operation, batch, functools.partial(_shardy, mesh))
    if batch.options.reduce_dtype:
        for convert in _compat.operations(lowered, ["stablehlo.convert"]):
            for product in _compat.products_rounded_by(convert):
                _compat.narrow_result(product)
    # The CPU's collectives are in float32 anyway.
    elif mesh.size > 1 and devices()[0].platform != "cpu":
        sums.widen_gradients(lowered, batch.gradients)
    float8.apply(lowered, batch.takes_float8)


def _guard_kernel_gradient(convolution: Any, mesh: Mesh) -> None:
    """Split a kernel gradient's examples over every mesh axis.

    Left alone, the partitioner multiplies the gradient by the size of an axis that it does not
    use for the examples, if the convolution is grouped or its image is split.
    """
    for position, dimension in enumerate(_compat.contracted_dimensions(convolution)):
        rank = len(_compat.operand_shape(convolution, position))
        axes = tuple(mesh.axis_names if d == dimension else None for d in range(rank))
        _compat.constrain_operand(convolution, position, _shardy(mesh, axes))


def _guard_convolution(convolution: Any, mesh: Mesh, split_sizes: set[int]) -> None:
    """Keep the kernel whole, or else the image.

    With both split, or a split kernel in groups, the partitioner may add the result up over devices
    that hold the same part. Either guard is right; the sizes of split weights say which is cheaper.
    """
    kernel = _compat.operand_shape(convolution, 1)
    if _compat.is_grouped(convolution) or math.prod(kernel) not in split_sizes:
        _compat.constrain_operand(convolution, 1, _shardy(mesh, (None,) * len(kernel)))
        return
    *operands, result = (
        _shardy(mesh, tuple(None if d in spatial else FREE for d in range(len(kernel))))
        for spatial in _compat.spatial_dimensions(convolution)
    )
    for position, sharding in enumerate(operands):
        _compat.constrain_operand(convolution, position, sharding)
    _compat.constrain_result(convolution, result)


def _scatter_by_columns(scatter: Any, batch: Batch) -> bool:
    """Each device adds all the rows to its own columns of a table, as it has looked them up.

    Left alone, TensorFlow's sparse update would gather the whole batch's gradients.
    """
    if len(scatter.operands) != 3:
        return False
    table, indices, rows = (_compat.operand_shape(scatter, n) for n in range(3))
    axes, listed = dict(batch.tables).get(table), _compat.scattered_dimensions(scatter)[1][1]
    if axes is None or listed != list(range(len(rows) - 1)) or rows[-1:] != table[1:]:
        return False
    # Each copy of the table takes its own examples.
    others = tuple(name for name in batch.axes if name not in names_in(axes[1]))
    is_even = bool(listed) and rows[0] % Layout((others,), batch.mesh).parts[0] == 0
    ids, gradients = (
        [others if is_even and d == 0 else None for d in range(len(shape))]
        for shape in (indices, rows)
    )
    by_columns = _shardy(batch.mesh, axes)
    _compat.constrain_operand(scatter, 0, by_columns)
    _compat.constrain_operand(scatter, 1, _shardy(batch.mesh, tuple(ids)))
    _compat.constrain_operand(scatter, 2, _shardy(batch.mesh, (*gradients[:-1], axes[1])))
    _compat.constrain_result(scatter, by_columns)
    return True


def _guard_scatter(scatter: Any, batch: Batch) -> None:
    """Keep a scatter's list of updates from being split unevenly.

    The partitioner would add the padding's leftovers to the result, which spoils the gradient of
    an embedding table on a short batch.
    """
    rows = Layout((batch.axes,), batch.mesh)
    for position, dimensions in _compat.scattered_dimensions(scatter):
        shape = _compat.operand_shape(scatter, position)
        axes: list[Any] = [FREE] * len(shape)
        for dimension in dimensions:
            if shape[dimension] % batch.mesh.size:
                by_rows = dimension == dimensions[0] and shape[dimension] % rows.parts[0] == 0
                axes[dimension] = rows.axes[0] if by_rows else None
        if any(axis != FREE for axis in axes):
            _compat.constrain_operand(scatter, position, _shardy(batch.mesh, tuple(axes)))


def _shardy(mesh: Mesh, axes: Axes) -> str:
    def dimension(axis: Any) -> str:
        if axis == FREE:
            return "{?}"
        return "{" + ", ".join(f'"{n}"' for n in names_in(axis) if mesh.shape[n] > 1) + "}"

    grid = ", ".join(f'"{name}"={size}' for name, size in mesh.shape.items())
    return f"mesh<[{grid}]>, [{', '.join(map(dimension, axes))}]"
