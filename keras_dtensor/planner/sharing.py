"""How a plan shares a step among its devices, which is all that `model.py` needs of the layouts.

`BySizes` works it out from the sizes of a `HybridParallel`, fast enough to try thousands. For any
other plan, `ByLayouts` has the solver follow each weight's and each output's own layout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..backends.passes.remat import PREFETCH
from ..sharding.estimate import Collective
from ..sharding.hybrid import AXES, Sizes
from ..sharding.options import SELECTIVE
from . import links, options
from .profiles import DeviceProfile
from .solving import Solution
from .workload import VOCABULARY, Work, Workload, parts_of

MODEL = "(the whole model)"


class Shards(NamedTuple):
    """For each weight, into how many parts it is split as it is stored and while it is used."""

    stored: np.ndarray
    slots: np.ndarray
    gradient: np.ndarray
    in_use: np.ndarray


class ByLayouts:
    """One plan's layouts, with any of the options that save memory.

    `follow` solves the step for the calls to recompute between, and whether that is selective.
    Those calls are the plan's own `marks`, if it has any.
    """

    def __init__(
        self,
        load: Workload,
        profile: DeviceProfile,
        follow: Callable[[tuple[str, ...], bool], Solution],
        marks: tuple[str, ...],
    ) -> None:
        self._load, self._profile, self._follow, self._marks = load, profile, follow, marks
        self._solved = functools.cache(self._solve)

    def _solve(self, remat: bool | str) -> tuple[Solution, Work, Shards]:
        marks = (self._marks or self._load.marks) if remat else ()
        solution = self._follow(marks, remat == SELECTIVE)
        grid = solution.grid
        storages = (solution.weights[weight.key] for weight in self._load.problem.weights)
        parts = [
            [options.parts(grid, axes, grid.mesh.axis_names) for axes in storage]
            + [options.parts(grid, storage.layout, grid.model)]
            for storage in storages
        ]
        shards = Shards(*np.reshape(parts, (-1, len(Shards._fields))).T)
        return solution, Work(self._load, list(solution.splits), solution), shards

    def work(self, sizes: Sizes) -> Work:
        return self._solved(sizes.remat)[1]

    def shards(self, sizes: Sizes) -> Shards:
        return self._solved(sizes.remat)[2]

    def tensor(self, sizes: Sizes) -> int:
        """Return by how many devices the figures of `work` are still to be divided."""
        return 1

    def repeated(self, sizes: Sizes) -> tuple[str, ...]:
        return self._solved(sizes.remat)[0].repeated

    def collectives(self, sizes: Sizes) -> list[Collective]:
        """Return one for each kind, axes and layer."""
        solution, parts = self._solved(sizes.remat)[0], self._load.parts(sizes)
        totals: dict[tuple[object, ...], Collective] = {}
        for transfer in solution.transfers:
            one = links.priced(self._profile, solution.grid.mesh.shape, transfer, parts)
            if (old := totals.get(one[:3])) is not None:
                sums = old.times + one.times, old.bytes + one.bytes, old.seconds + one.seconds
                one = Collective(*one[:3], *sums)
            totals[one[:3]] = one
        return list(totals.values())


class BySizes:
    """The layouts of a `HybridParallel` of any sizes. Its methods are those of `ByLayouts`."""

    def __init__(self, load: Workload, profile: DeviceProfile) -> None:
        self._load, self._profile = load, profile
        self._shards, self._totals = functools.cache(self._split), functools.cache(self._total)

    def work(self, sizes: Sizes) -> Work:
        return self._load.work(sizes.remat)

    def shards(self, sizes: Sizes) -> Shards:
        return self._shards(sizes.state, sizes.expert, sizes.tensor)

    def tensor(self, sizes: Sizes) -> int:
        return sizes.tensor

    def repeated(self, sizes: Sizes) -> tuple[str, ...]:
        return ()

    def _split(self, state: int, expert: int, tensor: int) -> Shards:
        w = self._load.weights
        in_use = parts_of(w.extent, tensor) * np.where(w.experts, expert, 1)
        stored = state * np.where(w.is_matrix, tensor, in_use)
        return Shards(stored, stored, stored, in_use)

    def _total(self, tensor: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a device's bytes of gathered weights and of gradients.

        Each has one entry for ordinary weights and one for stacks of experts.
        """
        w = self._load.weights
        kinds, parts = (w.experts > 0).astype(int), parts_of(w.extent, tensor)
        # The backward pass gathers a kernel again, but for the head, with which it begins.
        gathered = w.cast * (1 + self._load.trains * (w.extent != VOCABULARY))
        is_summed = w.is_trained * ((w.cast > 0) | (w.extent != VOCABULARY))
        summed = np.maximum(w.bytes, 4 * w.size) * is_summed
        return np.bincount(kinds, gathered / parts, 2), np.bincount(kinds, summed / parts, 2)

    def collectives(self, sizes: Sizes) -> list[Collective]:
        """Return those of the busiest stage."""
        load, work, w, found = self._load, self.work(sizes), self._load.weights, []
        parts, tokens = load.parts(sizes), load.share_of_tokens(sizes)
        ends, share = load.virtual_stages(sizes.schedule)
        again, mesh = parts > 1 and work.passes > 1, sizes.mesh

        def send(op: str, roles: Sequence[str], size: float, count: float) -> None:
            """Add a collective over `size` bytes: all the arrays of all devices in a step."""
            axes = tuple(AXES[role] for role in roles if getattr(sizes, role) > 1)
            if axes and size:
                times = max(round(count * parts * share), 1)
                transfer = links.Transfer(op, axes, MODEL, times, size * share)
                found.append(links.priced(self._profile, mesh, transfer))

        (cast, summed), kernels = self._totals(sizes.tensor), np.count_nonzero(w.cast)
        gathers = (1 + again / 2) * parts
        for kind, roles in enumerate((("fsdp", "expert", "context"), ("fsdp", "context"))):
            own = sizes.expert if kind else 1
            count = 0 if kind else kernels / PREFETCH  # the others overlap with these
            send("all-gather", roles, cast[kind] / own * gathers, count * (1 + load.trains))
            # XLA makes no reduce-scatter of the sum over the experts' replicas.
            op = "reduce-scatter" if self._profile.reduce_scatter and not kind else "all-reduce"
            send(op, roles, summed[kind] / own * parts, count)
        send("all-reduce", ["data"], summed.sum() / sizes.state * parts, 1)
        # A whole table's gradient from its lookups is summed apart from that of its product.
        tables = w.size[(w.extent == VOCABULARY) & (w.is_trained > 0) & (w.first == 0)].sum()
        send("all-reduce", ["data"], 4 * tables / sizes.state / sizes.tensor * parts, 1)

        sums = sum(size for extent, size in work.summed.items() if extent % sizes.tensor == 0)
        # A split sequence is gathered again, and the compiler leaves some all-reduces whole.
        passes = 2 + (sizes.remat is True)
        more = (1 + again / passes) * (1 + sizes.sequence_parallel / passes)
        sums += 6 * work.dispatches * load.width  # the experts' three, in float32
        send("all-reduce", ["tensor"], sums * tokens * more, work.sums)

        for extent, queries in work.queries.items():
            own = queries * tokens / parts_of(extent, sizes.tensor)
            ring = sizes.context // math.gcd(
                extent // parts_of(extent, sizes.tensor), sizes.context
            )
            send("all-to-all", ["context"], 4 * own * sizes.context, work.sums)
            send("collective-permute", ["context"], 2 * own * (ring - 1), work.sums * ring)
        send("all-gather", ["context"], work.keys * tokens * sizes.context, work.sums)

        # The experts end their block, so recomputing it does not need their results.
        trips = 2 + 3 * load.trains + 2 * again
        sent = work.dispatched * tokens * trips * sizes.expert
        send("all-to-all", ["expert"], sent, work.dispatches * trips)

        width = load.segments.widths[ends[:-1]].max(initial=0) * tokens
        width /= sizes.tensor if sizes.sequence_parallel else 1
        sends = (1 + load.trains + again) * sizes.pipeline_pieces / share
        send("send", ["pipeline"], width * sends, sends)
        return found
