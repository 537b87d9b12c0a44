"""Rewrites the lowered step of a whole batch so that it works through the rows in parts.

Nothing is traced again, so every mean, mask and random draw is the whole batch's. An op that keeps
rows apart moves into a loop, a sum over rows is added up there, and any other op waits for all the
parts. The result is thus equal by construction, for both backends and for custom steps. What
waiting costs is another pass through the batch, and a step that needs too many is refused.
"""

from __future__ import annotations

import jax
from jax.extend.mlir import ir, passmanager

from ...cuts import Cut
from ...passes import tags
from . import reading
from .schedule import Schedule
from .writing import write


def marked(rows: jax.Array) -> jax.Array:
    """An array of the batch, in a way that `apply` will find."""
    with jax.named_scope(tags.ROWS):
        return jax.lax.optimization_barrier(rows)


def apply(lowered: jax.stages.Lowered, cut: Cut) -> list[str]:
    """Returns the work that is repeated, or is not split. It may raise `RowsMeet`."""
    module = lowered.compiler_ir()
    with module.context, ir.Location.unknown():
        entry, block = reading.read(module)
        schedule = Schedule(block, cut)
        *old, end = entry.operations
        with ir.InsertionPoint(end):
            for position, result in enumerate(write(schedule, entry.arguments)):
                end.operands[position] = result
        for operation in reversed(old):
            operation.erase()
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    return schedule.notes
