"""Chooses the layouts of values that pass between meshes, or between micro-batches.

A process compiles only its own stages, so it can't ask which layout the compiler chose in another
process. Every process takes the layout from the nearest sharding constraint instead.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ....sharding import Layout, Mesh
from ....sharding.layout import Shape
from ...protocols import FREE, Batch
from ..constraints import CONSTRAINT_TARGET
from ..micro_batches.placements import Placement, Rows
from ..micro_batches.reading import BARRIER, Block, Op, Value

CONSTRAINTS = "sdy.sharding_constraint", CONSTRAINT_TARGET
# Ops that leave each element in its place.
_IN_PLACE = {
    *(*CONSTRAINTS, BARRIER, "copy", "convert", "add", "subtract", "multiply"),
    *("divide", "select", "negate", "scatter", "tanh", "maximum"),
}
_REACH = 64


class Layouts:
    """Looks for each value's layout among the constraints and the arguments near the value."""

    def __init__(self, block: Block, arguments: Mapping[Value, Layout], batch: Batch) -> None:
        self._arguments, self._batch = arguments, batch
        self._users: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in block.ops:
            for value in op.inputs if op.name in _IN_PLACE else ():
                self._users[value].append(op)

    def of(self, value: Value, placement: Placement, shapes: Sequence[Shape], mesh: Mesh) -> Layout:
        """Return a layout that divides all `shapes`: the value's, in micro-batches of each size."""
        axes = self._nearest(value)
        if axes is None:
            has_rows = isinstance(placement, Rows) or value.shape[:1] == (self._batch.rows,)
            rows = placement.dimension if isinstance(placement, Rows) else 0
            axes = [
                self._batch.axes if has_rows and d == rows else None for d in range(len(shapes[0]))
            ]
        return even(Layout(axes, mesh), shapes)

    def _nearest(self, value: Value) -> Sequence[Any] | None:
        """Search through elementwise ops for a constraint or an argument, and return its axes."""
        waiting, seen = collections.deque([value]), {value}
        while waiting and len(seen) < _REACH:
            current = waiting.popleft()
            if current in self._arguments:
                return self._arguments[current].axes
            for op in (current.maker, *self._users[current]):
                if op is None or op.name not in _IN_PLACE:
                    continue
                if op.name in CONSTRAINTS:
                    return axes_of(op)
                near = (x for x in (*op.inputs, *op.outputs) if x.shape == value.shape)
                waiting.extend(new := [x for x in near if x not in seen])
                seen.update(new)
        return None


def even(layout: Layout, shapes: Sequence[Shape]) -> Layout:
    """Return `layout`, with each dimension left whole that it does not divide in all `shapes`."""
    pairs = enumerate(zip(layout.axes, layout.parts, strict=True))
    axes = [None if any(s[d] % parts for s in shapes) else axis for d, (axis, parts) in pairs]
    return Layout(axes, layout.mesh)


def arriving(layout: Layout, mesh: Mesh) -> Layout:
    """Return a value's layout after it is sent to `mesh`: the same shards, or else replicated."""
    there = Layout(layout.axes, mesh)
    return there if there.parts == layout.parts else Layout.replicated(mesh, len(layout.axes))


def axes_of(constraint: Op) -> list[Any]:
    """Return the mesh axes that a sharding constraint names for each dimension."""
    if constraint.name == CONSTRAINT_TARGET:
        return [None if x == FREE else x for x in json.loads(constraint["backend_config"].value)]
    dimensions = re.findall(r"\{([^{}]*)\}", str(constraint["sharding"]))
    return [re.findall(r'"(\w+)"', text) for text in dimensions[: len(constraint.outputs[0].shape)]]
