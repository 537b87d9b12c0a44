"""Exact gradient accumulation, as a rewrite of the whole batch's StableHLO.

Ordinary gradient accumulation runs the step on each micro-batch and sums the gradients, which
changes every mean, statistic and random draw. Here the step is traced once, for the whole batch,
and its ops are then moved into a loop over micro-batches wherever that is equal:

1. `reading` turns the module into plain records.
2. `propagation` gives each value a placement, as PyTorch's DTensor does across devices: split by
   rows, a partial sum, or whole. `rules` says how each op treats its dimensions.
3. `schedule` finds the passes over the batch. An op that treats examples independently runs in a
   pass, and a sum over examples is accumulated there. Any other dependency across examples waits
   for the pass to end, and what follows it needs another pass. A step that needs too many is
   refused.
4. `writing` emits each pass as a `while` loop over the backward slice of the pass's results.

The result is equal by construction, for both backends and for custom steps. `tiles` applies the
same rules along the sequence, and `independence` uses them for a proof about packed rows.
"""

from __future__ import annotations

import jax
from jax.extend.mlir import ir

from ...cuts import Cut
from ...passes import tags
from . import reading
from .schedule import Schedule
from .writing import replacing_main, write


def marked(rows: jax.Array) -> jax.Array:
    """Tag one of the batch's arrays, so that `apply` finds it and splits it by rows."""
    with jax.named_scope(tags.ROWS):
        return jax.lax.optimization_barrier(rows)


def apply(lowered: jax.whole_ops.Lowered, cut: Cut) -> list[str]:
    """Rewrite `lowered` in place, and return notes on the work that is repeated or not split.

    Raises `CrossExampleDependency` if the step needs too many passes.
    """
    module = lowered.compiler_ir()
    with module.context, ir.Location.unknown():
        entry, block = reading.read(module)
        schedule = Schedule(block, cut)
        with replacing_main(module, entry) as results:
            results += write(schedule, entry.arguments)
    return schedule.notes
