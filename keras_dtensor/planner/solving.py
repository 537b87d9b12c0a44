"""Picks the cheapest columns that fit in memory, as an integer program for HiGHS."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse

from ..sharding import Axes
from . import anchors
from .costs import Costs, Held
from .dataflow import Node
from .folding import Spans, Unit, during
from .links import Transfer
from .options import Option
from .problem import Grid, Storage

# The least traffic is none, with every device doing all the work. So devices may repeat only this
# share of each other's arithmetic, unless shapes leave no choice.
REPEATED_WORK = 0.1
# A plan reports repeated arithmetic from this share on.
REPORTED_WORK = 0.01
# No time limit, which would make the result depend on the machine.
_OPTIONS = {"mip_rel_gap": 2e-4, "node_limit": 300}


@dataclass(frozen=True)
class Solution:
    """The layouts that the solver has chosen or was given, and how they split each op.

    `cost` and `memory_bytes` are by the solver's own prices.
    """

    grid: Grid
    weights: Mapping[str, Storage]
    outputs: Mapping[str, Axes]
    remat: tuple[str, ...]
    cost: float
    memory_bytes: float
    # All the step's ops, in order.
    splits: Mapping[Node, Option]
    transfers: Sequence[Transfer]
    copies: Sequence[Held]
    # Describes the work that several devices do alike.
    repeated: tuple[str, ...]


class Program:
    """The integer program for one grid and one choice of what to recompute.

    `objective` is "time", "traffic", or "memory" for the least excess over `limit`. Memory must fit
    at every moment of the step, but only the moments that turn out to be peaks become constraints.
    """

    def __init__(self, costs: Costs, objective: str, limit: float, remat: tuple[str, ...]) -> None:
        self._costs, self._limit, self._remat = costs, limit, remat
        self._memory = _Memory(costs)
        self._moments: list[int] = []
        # The cost without a memory limit, once `bound` has been asked for.
        self.floor = 0.0
        columns, groups = costs.columns, costs.options.groups
        seconds, sent = np.array([(column.seconds, column.sent) for column in columns]).T

        caution = np.array([column.caution for column in columns])
        if costs.options.grid.model:  # a plain mesh wins what is too close to call
            caution *= 1.02 if objective == "time" else 1.001
        seconds, sent = seconds * caution, sent * caution

        rows: list[dict[int, float]] = [dict.fromkeys(group, 1.0) for group in groups]
        rows += [{**e, column: -1.0} for column, own in costs.derived.items() for e in own]
        required = anchors.prerequisites(costs.options)
        rows += [
            {number: 1.0, **dict.fromkeys(others, -1.0)} for number, others in required.items()
        ]
        entries = [(x, n, column) for n, row in enumerate(rows) for column, x in row.items()]
        # The last variable is an excess: of memory for that objective, and else of arithmetic.
        matrix = _matrix(entries, len(rows), len(columns) + 1)
        chosen = np.arange(len(rows)) < len(groups)
        self._rows = [optimize.LinearConstraint(matrix, np.where(chosen, 1, -np.inf), chosen * 1)]

        self._may_exceed = float(objective == "memory")
        hint = seconds * costs.profile.bandwidth * 1e-4  # among equals, the fastest
        if objective == "memory":
            self._prices = np.append(hint, limit)
            return
        total = sum(unit.node.flops * len(unit.nodes) for unit in costs.options.of)
        share, profile = max(total / costs.options.grid.mesh.size, 1), costs.profile
        work = np.append([column.flops / share for column in columns], -1)
        self._rows.append(optimize.LinearConstraint(work, -np.inf, 1 + REPEATED_WORK))
        # Repeating more is priced above any collectives that would avoid it.
        self._prices = np.append(sent + hint, 4 * share)
        if objective == "time":
            self._prices = np.append(seconds, 4 * share / profile.bandwidth + 1e3 * profile.latency)

    @property
    def is_tight(self) -> bool:
        """Whether the memory limit has ruled out a cheaper choice."""
        return bool(self._moments)

    def bound(self) -> float:
        """A lower bound on the cost of any solution."""
        values = self._fitting(integral=False)
        return math.inf if values is None else float(self._prices @ values)

    def solve(self) -> Solution | None:
        values = self._fitting(integral=True)
        return None if values is None else self._solution(values)

    def _fitting(self, integral: bool) -> np.ndarray | None:
        integrality = integral * (
            np.arange(len(self._prices)) < self._costs.options.groups[-1].stop
        )
        prices = self._prices * 1e4 / max(self._prices[:-1].max(), 1e-30)
        while True:
            found = optimize.milp(
                prices, constraints=self._rows, integrality=integrality, options=dict(_OPTIONS)
            ).x
            if found is None:
                return None
            values = self._rounded(found) if integral else found
            if not self._moments:
                self.floor = float(self._prices @ values)
            moment, peak = self._memory.peak(values[:-1])
            if peak <= self._limit * (1 + values[-1] * self._may_exceed) or moment in self._moments:
                return values
            self._moments.append(moment)
            row = np.append(self._memory.at(moment) / self._limit, -self._may_exceed)
            self._rows.append(optimize.LinearConstraint(row, -np.inf, 1 - 1e-5))

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        exact = np.append(np.round(values[:-1]), values[-1])
        for column, expressions in self._costs.derived.items():
            sums = (sum(exact[c] * factor for c, factor in e.items()) for e in expressions)
            exact[column] = max(0, *sums)
        return exact

    def _solution(self, values: np.ndarray) -> Solution:
        costs, options = self._costs, self._costs.options
        weights, outputs = {}, {}
        taken = {
            unit: next(option for number, option in own.items() if values[number])
            for unit, own in options.of.items()
        }
        for unit, option in taken.items():
            for node in unit.nodes if unit.twin is None else ():
                if node.weight and option.storage:
                    weights[node.weight.key] = option.storage
                elif node.note and options.is_constrained(node) and options.grid.model:
                    outputs[node.note.name] = options.axes(node, option)
        chosen = [column for column, value in zip(costs.columns, values, strict=False) if value]
        return Solution(
            options.grid,
            weights,
            outputs,
            self._remat,
            float(self._prices @ values),
            self._memory.peak(values[:-1])[1],
            {node: taken[unit] for node, unit in options.step.unit_of.items()},
            [transfer for column in chosen for transfer in column.transfers],
            [copy for column in chosen for copy in column.copies],
            _repeated(costs, taken),
        )


class _Memory:
    """Bytes per device as a function of the columns and of time."""

    def __init__(self, costs: Costs) -> None:
        self._duration = costs.options.step.duration
        always = Spans([0], [self._duration])
        kinds: dict[Spans, int] = {}
        entries = [
            (held.bytes, kinds.setdefault(held.spans or always, len(kinds)), number)
            for number, column in enumerate(costs.columns)
            for held in (*column.held, *column.copies)
        ]
        self._sizes = _matrix(entries, len(kinds), len(costs.columns))
        self._starts = np.concatenate([spans.starts for spans in kinds]).astype(int)
        self._ends = np.concatenate([spans.ends for spans in kinds]).astype(int)
        self._kinds = np.repeat(np.arange(len(kinds)), [len(spans.starts) for spans in kinds])

    def at(self, moment: int) -> np.ndarray:
        alive = (self._starts <= moment) & (moment <= self._ends)
        return np.bincount(self._kinds[alive], minlength=self._sizes.shape[0]) @ self._sizes

    def peak(self, values: np.ndarray) -> tuple[int, float]:
        sizes = (self._sizes @ values)[self._kinds]
        totals = during(self._starts, self._ends, sizes, self._duration + 2)
        return int(totals.argmax()), float(totals.max())


def _repeated(costs: Costs, taken: dict[Unit, Option]) -> tuple[str, ...]:
    """Describes the work that several devices do alike, with the layers that have the most."""
    devices = costs.options.grid.mesh.size
    excess: dict[str, float] = collections.defaultdict(float)
    share = 0.0
    for unit, option in taken.items():
        for node in unit.nodes:
            share += node.flops / devices
            excess[node.layer] += costs.flops(node, option) - node.flops / devices
    if not share or (total := sum(excess.values())) <= REPORTED_WORK * share:
        return ()
    layers = sorted((x for x in excess if excess[x] > 1e-6 * total), key=lambda x: -excess[x])
    more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
    return (
        f"repeated work in {', '.join(layers[:3])}{more} (each of {devices} devices does "
        f"{1 + total / share:.2f} times its share of the arithmetic)",
    )


def _matrix(entries: list[tuple[float, int, int]], *shape: int) -> sparse.csr_array:
    values, rows, columns = zip(*entries, strict=True)
    return sparse.csr_array((values, (rows, columns)), shape, float)
