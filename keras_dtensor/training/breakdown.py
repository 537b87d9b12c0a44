"""Where a step's time goes, by kind of work and by layer, from the ops of a profiler's trace."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ..sharding import repeats
from .compiler import NO_LAYER, Compiled

if TYPE_CHECKING:
    from ..backends.xla.profiling import Op

KINDS = "products", "attention", "collectives", "copies", "other", "waiting"
LAYERS_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Breakdown:
    """Seconds for one step, as a mean over the steps and over this process's devices.

    Ops that run side by side each count in full, so the parts may add up to more than `seconds`.

    Attributes:
        steps: How many steps were traced.
        seconds: The whole step.
        by_kind: For each of `KINDS`. A device is "waiting" while it runs no op.
        by_layer: For each layer's path, its own ops by kind, in both passes.
    """

    steps: int
    seconds: float
    by_kind: Mapping[str, float]
    by_layer: Mapping[str, Mapping[str, float]]

    def summary(self) -> str:
        """Return the table in milliseconds, with one row for all the layers of repeated blocks."""
        rows = [
            (name, {kind: sum(one.get(kind, 0) for one in alike) for kind in KINDS})
            for name, alike in repeats.fold((path, "", own) for path, own in self.by_layer.items())
        ]
        rows.sort(key=lambda row: -sum(row[1].values()))
        shown = [("All", self.by_kind), *rows[:LAYERS_SHOWN]]
        width = max(len(name) for name, _ in shown)
        lines = [
            f"A step takes {1e3 * self.seconds:.2f} ms, over {self.steps} traced. In ms:",
            " " * width + "".join(f"{kind:>13}" for kind in KINDS),
            *(n.ljust(width) + "".join(f"{1e3 * t[k]:13.2f}" for k in KINDS) for n, t in shown),
        ]
        if len(rows) > LAYERS_SHOWN:
            lines.append(f"and {len(rows) - LAYERS_SHOWN} more layers")
        return "\n".join(lines)


def of(ops: Iterable[Op], compiled: Compiled, steps: int, seconds: float) -> Breakdown:
    """Add up the `ops` of these `steps`, which took `seconds` together."""
    by_device = collections.defaultdict(list)
    for op in ops:
        by_device[op.device].append(op)
    attends = {call.layer for call in compiled.attention}
    by_kind, share = dict.fromkeys(KINDS, 0.0), 1 / (steps * max(len(by_device), 1))
    by_layer: dict[str, dict[str, float]] = {}
    totals: dict[tuple[str, int | None, str], float] = collections.defaultdict(float)
    for op in itertools.chain(*by_device.values()):
        totals[op.program, op.layer, op.kind] += share * (op.end - op.start)
    stands_for = compiled.program.listing().stands_for if compiled.program.shares_blocks else {}
    for (program, layer, own_kind), total in totals.items():
        paths = [NO_LAYER]
        if layer is not None:  # blocks that share a program share its time evenly
            paths = [compiled.layers[n] for n in stands_for.get((program, layer), [layer])]
        for path in paths:
            is_attention = path in attends and own_kind in ("products", "other")
            kind, own = "attention" if is_attention else own_kind, by_layer.setdefault(path, {})
            own[kind] = own.get(kind, 0) + total / len(paths)
            by_kind[kind] += total / len(paths)
    by_kind["waiting"] = max(seconds / steps - share * sum(map(_busy, by_device.values())), 0)
    return Breakdown(steps, seconds / steps, by_kind, by_layer)


def _busy(ops: Iterable[Op]) -> float:
    """Return for how long at least one of the ops ran."""
    total, until = 0.0, -math.inf
    for op in sorted(ops):
        total += max(op.end - max(op.start, until), 0)
        until = max(until, op.end)
    return total
