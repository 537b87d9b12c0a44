"""The one model of a step's time and memory, for any plan and any of the options that save memory.

Every estimate that is shown, and every choice between plans or options, comes from here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from ..backends import cuts
from ..backends.blocks import LEAST_BLOCKS
from ..backends.passes.remat import PREFETCH
from ..sharding import options
from ..sharding.estimate import Estimate
from ..sharding.hybrid import Sizes
from .folding import during
from .profiles import DeviceProfile
from .sharing import ByLayouts, BySizes, Shards
from .workload import NONE, VOCABULARY, Work, Workload, parts_of

WEIGHTS, SLOTS, GRADIENTS = "weights", "optimizer state", "gradients"
ACTIVATIONS, GATHERED, OTHER = "activations", "gathered copies", "batch and other state"
# The blocks whose offloaded arrays are on a device at once.
_AT_HAND = 2
_STATE = {options.WEIGHTS: WEIGHTS, options.OPTIMIZER: SLOTS}


class CostModel:
    """Estimates one step for `Sizes`. With `layouts`, only their options and batch axes count.

    `host_limit` is the host memory that each device may offload to.
    """

    def __init__(
        self,
        load: Workload,
        profile: DeviceProfile,
        layouts: ByLayouts | None = None,
        host_limit: float = math.inf,
    ) -> None:
        self.load, self.profile, self.host_limit = load, profile, host_limit
        self._sharing, self._weights = layouts or BySizes(load, profile), load.weights
        self._is_xla = load.problem.engine == "xla"
        self.memory = functools.cache(self._memory)

    def estimate(self, sizes: Sizes) -> Estimate:
        memory = sorted(self.memory(sizes).items(), key=lambda item: -item[1])
        few = _too_few_rows(self.load.problem.rows, sizes.rows)
        return Estimate(
            self.profile.name,
            self.seconds(sizes),
            tuple((what, size) for what, size in memory if size),
            tuple(sorted(self._sharing.collectives(sizes), key=lambda one: -one.seconds)),
            repeated=(*few, *self._sharing.repeated(sizes)),
            capacity=self.profile.memory,
        )

    def tokens(self, sizes: Sizes) -> float:
        """Return the number of tokens that a device has in one micro-batch."""
        load = self.load
        return load.rows * load.length * load.share_of_tokens(sizes) / load.parts(sizes)

    def _tiles(self, sizes: Sizes, extent: int) -> int:
        """Return the number of tiles of tokens in which values of this extent are computed."""
        load = self.load
        values, ratio = load.work(False).widest.get(extent, (0, 0)) if self._is_xla else (0, 0)
        if sizes.tile_tokens and (ratio >= cuts.HEAD_RATIO or (ratio > 1 and sizes.remat is True)):
            return math.ceil(self.tokens(sizes) / sizes.tile_tokens)
        return cuts.tiles_of_head(values * load.share_of_tokens(sizes) / load.parts(sizes), ratio)

    # Time

    def seconds(self, sizes: Sizes) -> float:
        load, profile, w, sharing = self.load, self.profile, self._weights, self._sharing
        work, parts, tensor = sharing.work(sizes), load.parts(sizes), sharing.tensor(sizes)

        def share(amounts: Mapping[tuple[int, bool], float], by_tokens: bool) -> float:
            """Sum a device's share. With `by_tokens`, sequence parallelism splits the rest."""
            return sum(
                amount
                / parts_of(extent * (not (by_tokens and of_tokens)), tensor)
                * (tokens if of_tokens else parts * self._tiles(sizes, extent))
                for (extent, of_tokens), amount in amounts.items()
            )

        tokens, again = load.share_of_tokens(sizes), parts > 1 and work.passes > 1
        # The experts' backward pass computes their hidden units again.
        more = work.forward_flops * again + work.expert_flops * 2 / 3 * (sizes.remat is not True)
        flops = share(work.flops, False) + more * tokens / tensor
        updated = (3 * w.bytes + 2 * w.slots) * w.is_trained / sharing.shards(sizes).slots
        moved = share(work.moved, sizes.sequence_parallel) + updated.sum()
        busy = flops / profile.flops + moved / profile.memory_bandwidth
        busy *= load.virtual_stages(sizes.schedule).busiest
        busy += sum(one.seconds for one in sharing.collectives(sizes))
        if offloaded := self._offloaded(sizes):  # it runs beside the arithmetic, and slows it a bit
            fetches = {options.WEIGHTS: parts * (1 + load.trains), options.ACTIVATIONS: parts}
            fetched = sum(size * fetches.get(kind, 1) for kind, size in offloaded.items())
            transfers = fetched / profile.offload_bandwidth
            busy = max(busy, transfers) + min(busy, transfers) / 10
        # The programs, or turns of a loop, that a device starts.
        starts = parts * (2 * sizes.pipeline_pieces if sizes.pipeline > 1 else 1) - 1
        return float(busy / (1 - sizes.schedule.idle_share(parts)) + starts * profile.latency)

    # Memory

    def host_bytes(self, sizes: Sizes) -> float:
        return sum(self._offloaded(sizes).values())

    def _offloaded(self, sizes: Sizes) -> dict[str, float]:
        """Return the bytes of each kind that wait on the host for one device."""
        if not sizes.offload:
            return {}
        whole, load = self.memory(sizes._replace(offload=())), self.load
        kept = sum(x.sum() for x in self._sharing.work(sizes).kept.values())
        held = {kind: whole[what] for kind, what in _STATE.items()}
        kept = (kept * load.share_of_tokens(sizes) + whole[GRADIENTS]) / load.parts(sizes)
        return {kind: held.get(kind, kept) for kind in sizes.offload}

    def memory_bytes(self, sizes: Sizes) -> int:
        return sum(self.memory(sizes).values())

    def state_bytes(self, sizes: Sizes) -> int:
        """Return the part of the memory that is there between steps too."""
        away = [_STATE[kind] for kind in sizes.offload if kind in _STATE]
        return sum(self.memory(sizes)[x] for x in (WEIGHTS, SLOTS, OTHER) if x not in away)

    def _memory(self, sizes: Sizes) -> dict[str, int]:
        """What holds how many bytes at the fullest stage's peak."""
        load, w, stages = self.load, self._weights, sizes.pipeline
        work, shards = self._sharing.work(sizes), self._sharing.shards(sizes)
        ends, parts = load.virtual_stages(sizes.schedule).ends, load.parts(sizes)
        stage_of, at_last = (np.searchsorted(ends, x) % stages for x in (w.first, w.last))
        virtual = np.searchsorted(ends, work.segments)

        def by_stage(sizes: np.ndarray, is_copied: bool) -> np.ndarray:
            """Give each node the total of its stage. A tied weight is on two stages."""
            copies = np.bincount(at_last, sizes * (at_last != stage_of) * is_copied, stages)
            return (np.bincount(stage_of, sizes, stages) + copies)[virtual % stages]

        gradients = w.bytes * w.is_trained / shards.gradient
        if parts > 1 or stages > 1:
            summed = by_stage(gradients, True)
            if stages > 1:  # a virtual stage makes all its gradients before it accumulates them
                summed += np.bincount(np.searchsorted(ends, w.first), gradients, len(ends))[virtual]
        else:
            summed = during(work.finished, len(virtual), gradients, len(virtual))
        if not self.profile.reduce_scatter and stages == 1:
            summed = summed + self._unsummed(sizes, work, shards)

        def fetched(own: np.ndarray) -> float:
            """Return what the programs in a row need of this: some blocks', or a table's too."""
            return min(own.sum(), _AT_HAND * own.sum() / load.problem.blocks + own.max(initial=0))

        is_cut = self._is_xla and (sizes.offload or load.problem.blocks >= LEAST_BLOCKS * stages)
        is_early = parts == stages == 1 and not load.problem.updates_last
        if is_cut and (is_early or options.ACTIVATIONS in sizes.offload):
            summed = np.minimum(summed, fetched(gradients) / (_AT_HAND if is_early else 1))
        state = {WEIGHTS: w.bytes / shards.stored, SLOTS: w.slots / shards.slots}
        series = {
            WEIGHTS: by_stage(state[WEIGHTS], True),
            SLOTS: by_stage(state[SLOTS], False),
            GRADIENTS: summed,
            ACTIVATIONS: self._activations(sizes, work, ends, virtual),
            GATHERED: self._in_use(work, shards) + _copies(work) / parts,
        }
        for what in (_STATE[kind] for kind in sizes.offload if kind in _STATE):
            series[what] = np.minimum(series[what], fetched(state[what]))
        peak = np.argmax(sum(series.values()))
        other = load.problem.other_bytes + load.batch_bytes * load.share_of_tokens(sizes)
        return {what: int(own[peak]) for what, own in series.items()} | {OTHER: int(other)}

    def _unsummed(self, sizes: Sizes, work: Work, shards: Shards) -> np.ndarray:
        """Return the gradients' extra bytes if they stay whole until an all-reduce copies them."""
        w, count = self._weights, len(work.segments)
        trained, is_split = w.bytes * w.is_trained, shards.gradient > shards.in_use
        # A split table's lookups give each device its own part.
        whole = trained / np.where(is_split & (w.cast == 0), shards.gradient, shards.in_use)
        counted = trained / shards.gradient * (self.load.parts(sizes) == 1)
        # Split gradients are not combined into one sum, so only a recomputation makes them wait.
        due = work.finished if is_split.any() and not sizes.remat else work.deadlines
        copies = during(due, due, whole * (sizes.rows > 1), count)
        return during(work.finished, due, whole - counted, count) + copies

    def _activations(
        self, sizes: Sizes, work: Work, ends: np.ndarray, virtual: np.ndarray
    ) -> np.ndarray:
        load = self.load
        parts, stages, growth = load.parts(sizes), sizes.pipeline, load.problem.chunk_growth
        share, tensor = load.share_of_tokens(sizes) / parts, self._sharing.tensor(sizes)

        def split(extent: int) -> float:
            count = tensor if sizes.sequence_parallel else parts_of(extent, tensor)
            count *= self._tiles(sizes, extent)
            return count / growth(share) if growth and extent == VOCABULARY else count

        alive = sum((x / split(n) for n, x in work.alive.items()), np.zeros(len(virtual)))
        kept = sum((x / split(n) for n, x in work.kept.items()), np.zeros(ends[-1] + 1))
        # Other stages hold what earlier virtual stages keep. This one holds other micro-batches'.
        upto = np.cumsum(kept)[ends]
        own, numbers = np.diff(upto, prepend=0), np.arange(len(ends))
        in_flight = np.minimum(parts * sizes.pipeline_pieces, len(ends) - numbers % stages)
        alive = np.maximum(alive - (upto - own)[virtual], 0) + ((in_flight - 1) * own)[virtual]
        if options.ACTIVATIONS in sizes.offload:
            before = np.cumsum(kept)[np.maximum(work.segments - 1, 0)] - (upto - own)[virtual]
            at_hand = _AT_HAND * kept.sum() / load.problem.blocks
            away = before + ((in_flight - 1) * own)[virtual] - at_hand
            alive = np.maximum(alive - np.maximum(away, 0), 0)
        if sizes.tile_tokens and sizes.remat is True:  # what enters and leaves the tiles' loops
            alive += 4 * load.width / split(NONE)
        if sizes.sequence_parallel and tensor > 1:
            # A product's whole input and result. A recomputed block also keeps its whole inputs.
            alive += (3 + 2 * (sizes.remat is True)) * load.width
        alive += 3 * work.dispatched / max(work.dispatches, 1)  # in the experts' loop
        return alive * share

    def _in_use(self, work: Work, shards: Shards) -> np.ndarray:
        """Estimate the bytes of kernels that are cast and gathered ahead, with their gradients."""
        w, count = self._weights, len(work.segments)
        times, numbers = np.reshape(work.products, (-1, 2)).astype(int).T
        copies = w.cast / shards.in_use * ((shards.stored > shards.in_use) | (w.cast != w.bytes))
        # A frozen head's two products follow each other, and share their copy.
        is_new = (np.diff(numbers, prepend=-1) != 0) | (w.is_trained[numbers] > 0)
        ahead = PREFETCH if self.profile.reduce_scatter else 0
        starts = times[np.maximum(np.arange(len(times)) - ahead, 0)]
        gathered = during(starts, times, copies[numbers] * is_new, count)
        if not self.profile.reduce_scatter:
            return gathered
        made = np.flatnonzero((copies > 0) & (work.finished < count))
        made = made[np.argsort(work.finished[made])]
        later = np.minimum(np.arange(len(made)) + PREFETCH, len(made) - 1)
        finished = work.finished[made]
        return gathered + during(finished, finished[later], (w.bytes / shards.in_use)[made], count)


def _copies(work: Work) -> np.ndarray:
    """Return the bytes of the values that a plan's own layouts gather or move, at each node."""
    count, total = len(work.segments), np.zeros(len(work.segments))
    for size, spans in work.solution.copies if work.solution else ():
        assert spans is not None
        total += during(np.array(spans.starts) // 2, np.array(spans.ends) // 2, size, count)
    return total


def _too_few_rows(rows: int | None, parts: int) -> tuple[str, ...]:
    if not rows or rows >= parts:
        return ()
    return (f"the batch of {rows} row{'s' * (rows > 1)}, too few for {parts} devices",)
