"""Costs the sizes of `HybridParallel` for a step, and searches them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends import cuts
from ..backends.blocks import LEAST_BLOCKS
from ..backends.passes.remat import PREFETCH
from ..sharding import options
from ..sharding.estimate import Collective, Estimate
from ..sharding.hybrid import AXES, Candidate, Sizes
from . import links
from .costs import ACTIVATIONS, GATHERED, GRADIENTS, OTHER, SLOTS, WEIGHTS
from .profiles import DeviceProfile
from .solving import too_few_rows
from .workload import NONE, VOCABULARY, Work, Workload

MODEL = "(the whole model)"
# As `backends.xla.micro_batches.schedule.MAX_COSTLY_PASSES`.
_MAX_PASSES = 2
# The fewest tokens that are worth a device of the context axis.
_LEAST_TOKENS = 512
_PIECES = 1, 2, 4
# Of like times, the one with fewer moving parts wins.
_SIMPLER = 1.002
# The blocks whose offloaded arrays are on a device at once.
_AT_HAND = 2
_STATE = {options.WEIGHTS: WEIGHTS, options.OPTIMIZER: SLOTS}


class _VirtualStages(NamedTuple):
    """The last segment of each virtual stage, and the busiest stage's share of the work."""

    ends: np.ndarray
    busiest: float


class Sizing:
    def __init__(self, load: Workload, profile: DeviceProfile) -> None:
        self.load, self._profile, self._weights = load, profile, load.weights
        self._rows = load.problem.rows or 1
        self.trains = bool(load.weights.is_trained.any())
        self._virtual_stages = functools.cache(self._cut)
        self._totals = functools.cache(self._weight_totals)
        self.memory = functools.cache(self._memory)

    # The search

    def ranked(self, devices: int, given: Sizes, may_cut: bool) -> list[Sizes]:
        """List the sizes that suit the step, the fastest first.

        `given` has what the user has fixed.
        """
        meshes = filter(self.suits, itertools.starmap(Sizes, _factors(devices, len(AXES))))
        return self.fastest_first(x for m in meshes for x in self._with_options(m, given, may_cut))

    def fastest_first(self, found: Iterable[Sizes]) -> list[Sizes]:
        return sorted(found, key=lambda x: self.seconds(x) * _SIMPLER ** len(x.arguments()))

    def fitting(self, ranked: Sequence[Sizes], fits: Callable[[int], bool]) -> Iterator[Candidate]:
        """Pick, for each mesh, the fastest of the `ranked` sizes that `fits`."""
        seen = set()
        for sizes in ranked:
            if sizes[: len(AXES)] in seen or not fits(self._least_memory(sizes)):
                continue
            if fits(memory := self.memory_bytes(sizes)):
                seen.add(sizes[: len(AXES)])
                yield Candidate(sizes, self.seconds(sizes), memory)

    def suits(self, sizes: Sizes) -> bool:
        """Return whether the step can be split along each axis of a mesh."""
        experts, extents = self._weights.experts, self._weights.extent
        return bool(
            (sizes.expert == 1 or (experts.any() and not (experts % sizes.expert).any()))
            and (sizes.context == 1 or sizes.context * _LEAST_TOKENS <= self.load.length)
            and (sizes.tensor == 1 or not (extents % sizes.tensor).all())
            and self._rows % sizes.rows == 0
        )

    def part_counts(self, sizes: Sizes, may_cut: bool) -> list[int]:
        """List the numbers of micro-batches to choose from: the given one, or else any."""
        if not may_cut or sizes.micro_batches > 1 or self.load.work(False).passes > _MAX_PASSES:
            return [sizes.micro_batches]
        return _divisors(-(-self._rows // sizes.rows))

    def tokens(self, sizes: Sizes) -> float:
        """Return the number of tokens that a device has in one micro-batch."""
        return self._rows * self.load.length * self._share_of_tokens(sizes) / self._parts(sizes)

    def _with_options(self, mesh: Sizes, given: Sizes, may_cut: bool) -> Iterator[Sizes]:
        mesh = mesh._replace(
            micro_batches=given.micro_batches, tile_tokens=given.tile_tokens, offload=given.offload
        )
        parts = self.part_counts(mesh, may_cut)
        has_sequences = mesh.tensor > 1 and self.load.length % (mesh.tensor * mesh.context) == 0
        for virtual, count, remat, sequence in itertools.product(
            _PIECES if mesh.pipeline > 1 else [1],
            parts,
            [given.remat] if given.remat else {False, self.trains},
            {False, has_sequences},
        ):
            sizes = mesh._replace(
                pipeline_pieces=virtual,
                micro_batches=count,
                remat=remat,
                sequence_parallel=sequence,
            )
            is_cut = len(self._virtual_stages(sizes.schedule).ends) == sizes.schedule.depth
            if is_cut and (virtual == 1 or count % mesh.pipeline == 0):
                yield sizes

    def _cut(self, shape: tuple[int, int]) -> _VirtualStages:
        (stages, virtual), costs = shape, self.load.segments.costs
        ends = [*(self.load.segments.ends(stages * virtual) if stages > 1 else ()), len(costs) - 1]
        own = np.add.reduceat(costs, [0, *(end + 1 for end in ends[:-1])])
        busiest = np.bincount(np.arange(len(own)) % stages, own).max() / max(own.sum(), 1)
        return _VirtualStages(np.array(ends), busiest if stages > 1 else 1)

    # Time

    def estimate(self, sizes: Sizes) -> Estimate:
        memory = sorted(self.memory(sizes).items(), key=lambda item: -item[1])
        return Estimate(
            self._profile.name,
            self.seconds(sizes),
            tuple((what, size) for what, size in memory if size),
            tuple(sorted(self._collectives(sizes), key=lambda one: -one.seconds)),
            repeated=too_few_rows(self.load.problem.rows, sizes.rows),
            capacity=self._profile.memory,
        )

    def seconds(self, sizes: Sizes) -> float:
        work, parts, profile = self.load.work(sizes.remat), self._parts(sizes), self._profile

        def share(amounts: Mapping[tuple[int, bool], float], by_tokens: bool) -> float:
            """Sum a device's share. With `by_tokens`, sequence parallelism splits the rest."""
            return sum(
                amount
                / _split(extent * (not (by_tokens and of_tokens)), sizes.tensor)
                * (tokens if of_tokens else parts * self._tiles(sizes, extent))
                for (extent, of_tokens), amount in amounts.items()
            )

        tokens, again = self._share_of_tokens(sizes), parts > 1 and work.passes > 1
        # The experts' backward pass computes their hidden units again.
        more = work.forward_flops * again + work.expert_flops * 2 / 3 * (sizes.remat is not True)
        flops = share(work.flops, False) + more * tokens / sizes.tensor
        state = self._totals(sizes.tensor)[2] / sizes.state
        moved = share(work.moved, sizes.sequence_parallel) + state
        busy = (flops / profile.flops + moved / profile.memory_bandwidth) * self._busiest(sizes)
        busy += sum(one.seconds for one in self._collectives(sizes))
        if sizes.offload:  # the transfers run beside the arithmetic, and slow it a little
            transfers = self._offloaded(sizes) / profile.offload_bandwidth
            busy = max(busy, transfers) + min(busy, transfers) / 10
        waiting = self._starts(sizes) * profile.latency
        return float(busy / (1 - sizes.schedule.idle_share(parts)) + waiting)

    def _offloaded(self, sizes: Sizes) -> float:
        """Return the bytes that a device fetches from its host in a step."""
        whole, parts = self.memory(sizes._replace(offload=())), self._parts(sizes)
        kept = sum(x.sum() for x in self.load.work(sizes.remat).kept.values())
        fetched = {
            options.OPTIMIZER: whole[SLOTS],
            options.WEIGHTS: whole[WEIGHTS] * parts * (1 + self.trains),
            options.ACTIVATIONS: kept * self._share_of_tokens(sizes) + whole[GRADIENTS],
        }
        return float(sum(fetched[kind] for kind in sizes.offload))

    def _tiles(self, sizes: Sizes, extent: int) -> int:
        """Return the number of tiles of tokens in which values of this extent are computed."""
        values, ratio = self.load.work(False).widest.get(extent, (0, 0))
        if sizes.tile_tokens and (ratio >= cuts.HEAD_RATIO or (ratio > 1 and sizes.remat is True)):
            return math.ceil(self.tokens(sizes) / sizes.tile_tokens)
        return cuts.tiles_of_head(values * self._share_of_tokens(sizes) / self._parts(sizes), ratio)

    def _starts(self, sizes: Sizes) -> int:
        """How many programs, or turns of a loop, a device starts."""
        return self._parts(sizes) * (2 * sizes.pipeline_pieces if sizes.pipeline > 1 else 1) - 1

    def _busiest(self, sizes: Sizes) -> float:
        return self._virtual_stages(sizes.schedule).busiest

    def _parts(self, sizes: Sizes) -> int:
        return min(sizes.micro_batches, -(-self._rows // sizes.rows))

    def _share_of_tokens(self, sizes: Sizes) -> float:
        return -(-self._rows // sizes.rows) / self._rows / sizes.context

    def _weight_totals(self, tensor: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return a device's bytes of gathered weights and of gradients, and an update's traffic.

        The first two each have one entry for ordinary weights and one for stacks of experts. The
        third is the bytes that an update reads and writes.
        """
        w, kinds = self._weights, (self._weights.experts > 0).astype(int)
        parts = _split(w.extent, tensor)
        # The backward pass gathers a kernel again, but for the head, with which it begins.
        gathered = w.cast * (1 + self.trains * (w.extent != VOCABULARY))
        is_summed = w.is_trained * ((w.cast > 0) | (w.extent != VOCABULARY))
        cast, summed = (
            np.bincount(kinds, x / parts, 2)
            for x in (gathered, np.maximum(w.bytes, 4 * w.size) * is_summed)
        )
        return cast, summed, float(((3 * w.bytes + 2 * w.slots) * w.is_trained).sum()) / tensor

    def _collectives(self, sizes: Sizes) -> list[Collective]:
        """Return the collectives of the busiest stage."""
        work, parts, found = self.load.work(sizes.remat), self._parts(sizes), []
        tokens, share = self._share_of_tokens(sizes), self._busiest(sizes)
        again, mesh = parts > 1 and work.passes > 1, sizes.mesh

        def send(op: str, roles: Sequence[str], size: float, count: float) -> None:
            """Add a collective over `size` bytes: all the arrays of all devices in a step."""
            axes = tuple(AXES[role] for role in roles if getattr(sizes, role) > 1)
            if axes and size:
                times = max(round(count * parts * share), 1)
                sent = links.sent(op, math.prod(mesh[name] for name in axes), size * share)
                bandwidth, latency = links.rates(self._profile, op, mesh, axes)
                seconds = sent / bandwidth + times * latency
                found.append(Collective(op, axes, MODEL, times, round(sent), float(seconds)))

        (cast, summed, _), kernels = (
            self._totals(sizes.tensor),
            np.count_nonzero(self._weights.cast),
        )
        gathers = (1 + again / 2) * parts
        for kind, roles in enumerate((("fsdp", "expert", "context"), ("fsdp", "context"))):
            own = sizes.expert if kind else 1
            count = 0 if kind else kernels / PREFETCH  # the others overlap with these
            send("all-gather", roles, cast[kind] / own * gathers, count * (1 + self.trains))
            # XLA makes no reduce-scatter of the sum over the experts' replicas.
            send(
                "all-reduce" if kind else "reduce-scatter", roles, summed[kind] / own * parts, count
            )
        send("all-reduce", ["data"], summed.sum() / sizes.state * parts, 1)
        # A whole table's gradient from its lookups is summed apart from that of its product.
        w = self._weights
        tables = w.size[(w.extent == VOCABULARY) & (w.is_trained > 0) & (w.first == 0)].sum()
        send("all-reduce", ["data"], 4 * tables / sizes.state / sizes.tensor * parts, 1)

        sums = sum(size for extent, size in work.summed.items() if extent % sizes.tensor == 0)
        # A split sequence is gathered again, and the compiler leaves some all-reduces whole.
        passes = 2 + (sizes.remat is True)
        more = (1 + again / passes) * (1 + sizes.sequence_parallel / passes)
        sums += 6 * work.dispatches * self.load.width  # the experts' three, in float32
        send("all-reduce", ["tensor"], sums * tokens * more, work.sums)

        for extent, queries in work.queries.items():
            own = queries * tokens / _split(extent, sizes.tensor)
            ring = sizes.context // math.gcd(extent // _split(extent, sizes.tensor), sizes.context)
            send("all-to-all", ["context"], 4 * own * sizes.context, work.sums)
            send("collective-permute", ["context"], 2 * own * (ring - 1), work.sums * ring)
        send("all-gather", ["context"], work.keys * tokens * sizes.context, work.sums)

        trips = 2 + 3 * self.trains + 2 * (passes - 2 + again)
        sent = work.dispatched * tokens * trips * sizes.expert
        send("all-to-all", ["expert"], sent, work.dispatches * trips)

        ends = self._virtual_stages(sizes.schedule).ends[:-1]
        width = self.load.segments.widths[ends].max(initial=0) * tokens
        width /= sizes.tensor if sizes.sequence_parallel else 1
        sends = (1 + self.trains + again) * sizes.pipeline_pieces / share
        send("send", ["pipeline"], width * sends, sends)
        return found

    # Memory

    def _least_memory(self, sizes: Sizes) -> int:
        total = self._weights.bytes.sum() + self._weights.slots.sum()
        return 0 if sizes.offload else int(total * sizes.data / sizes.devices)

    def memory_bytes(self, sizes: Sizes) -> int:
        return sum(self.memory(sizes).values())

    def state_bytes(self, sizes: Sizes) -> int:
        """Return the part of the memory that is there between steps too."""
        away = [_STATE[kind] for kind in sizes.offload if kind in _STATE]
        return sum(self.memory(sizes)[x] for x in (WEIGHTS, SLOTS, OTHER) if x not in away)

    def _memory(self, sizes: Sizes) -> dict[str, int]:
        """What holds how many bytes at the fullest stage's peak."""
        work, w, parts = self.load.work(sizes.remat), self._weights, self._parts(sizes)
        ends, stages = self._virtual_stages(sizes.schedule).ends, sizes.pipeline
        in_use = _split(w.extent, sizes.tensor) * np.where(w.experts, sizes.expert, 1)
        stored = sizes.state * np.where(w.is_matrix, sizes.tensor, in_use)
        stage_of, at_last = (np.searchsorted(ends, x) % stages for x in (w.first, w.last))
        virtual = np.searchsorted(ends, work.segments)

        def by_stage(sizes: np.ndarray, is_copied: bool) -> np.ndarray:
            """Give each node the total of its stage. A tied weight is on two stages."""
            copies = np.bincount(at_last, sizes * (at_last != stage_of) * is_copied, stages)
            return (np.bincount(stage_of, sizes, stages) + copies)[virtual % stages]

        gradients = w.bytes * w.is_trained / stored
        if parts > 1 or stages > 1:
            summed = by_stage(gradients, True)
            if stages > 1:  # a virtual stage makes all its gradients before it accumulates them
                summed += np.bincount(np.searchsorted(ends, w.first), gradients, len(ends))[virtual]
        else:
            summed = np.cumsum(np.bincount(work.finished, gradients, len(virtual) + 1))[:-1]

        def fetched(own: np.ndarray) -> float:
            """Return what the programs in a row need of this: some blocks', or a table's too."""
            return min(own.sum(), _AT_HAND * own.sum() / self.load.blocks + own.max(initial=0))

        is_cut = sizes.offload or self.load.blocks >= LEAST_BLOCKS * stages
        is_early = parts == stages == 1 and not self.load.problem.updates_last
        if is_cut and (is_early or options.ACTIVATIONS in sizes.offload):
            summed = np.minimum(summed, fetched(gradients) / (_AT_HAND if is_early else 1))
        series = {
            WEIGHTS: by_stage(w.bytes / stored, True),
            SLOTS: by_stage(w.slots / stored, False),
            GRADIENTS: summed,
            ACTIVATIONS: self._activations(sizes, work, ends, virtual),
            GATHERED: self._in_use(work, in_use, stored > in_use, len(virtual)),
        }
        for kind, own in ((options.WEIGHTS, w.bytes), (options.OPTIMIZER, w.slots)):
            if kind in sizes.offload:
                series[_STATE[kind]] = np.minimum(series[_STATE[kind]], fetched(own / stored))
        peak = np.argmax(sum(series.values()))
        other = self.load.problem.other_bytes + self.load.batch_bytes * self._share_of_tokens(sizes)
        return {what: int(own[peak]) for what, own in series.items()} | {OTHER: int(other)}

    def _activations(
        self, sizes: Sizes, work: Work, ends: np.ndarray, virtual: np.ndarray
    ) -> np.ndarray:
        parts, stages, growth = self._parts(sizes), sizes.pipeline, self.load.problem.chunk_growth
        share = self._share_of_tokens(sizes) / parts

        def split(extent: int) -> float:
            count = sizes.tensor if extent % sizes.tensor == 0 or sizes.sequence_parallel else 1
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
            away = before + ((in_flight - 1) * own)[virtual] - 2 * kept.sum() / self.load.blocks
            alive = np.maximum(alive - np.maximum(away, 0), 0)
        if sizes.tile_tokens and sizes.remat is True:  # what enters and leaves the tiles' loops
            alive += 4 * self.load.width / split(NONE)
        if sizes.sequence_parallel:  # a product's whole input, and its whole result
            alive += 3 * self.load.width
        alive += 3 * work.dispatched / max(work.dispatches, 1)  # in the experts' loop
        return alive * share

    def _in_use(
        self, work: Work, in_use: np.ndarray, is_gathered: np.ndarray, count: int
    ) -> np.ndarray:
        """Estimate the bytes of kernels that are cast and gathered ahead, with their gradients."""
        w, changes = self._weights, np.zeros(count + 1)
        times, numbers = np.reshape(work.products, (-1, 2)).astype(int).T
        order = np.arange(len(times))
        copies = w.cast / in_use * (is_gathered | (w.cast != w.bytes))
        # A frozen head's two products follow each other, and share their copy.
        is_new = (np.diff(numbers, prepend=-1) != 0) | (w.is_trained[numbers] > 0)
        np.add.at(changes, times[np.maximum(order - PREFETCH, 0)], copies[numbers] * is_new)
        np.add.at(changes, times + 1, -copies[numbers] * is_new)
        made = np.flatnonzero((copies > 0) & (work.finished < count))
        made = made[np.argsort(work.finished[made])]
        later = np.minimum(np.arange(len(made)) + PREFETCH, len(made) - 1)
        np.add.at(changes, work.finished[made], (w.bytes / in_use)[made])
        np.add.at(changes, work.finished[made][later] + 1, -(w.bytes / in_use)[made])
        return np.cumsum(changes)[:-1]


def _split(extent: int | np.ndarray, tensor: int) -> Any:
    return 1 + (extent % tensor == 0) * (tensor - 1)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _factors(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Yield each way to write `number` as a product of `count` factors."""
    if count == 1:
        yield (number,)
        return
    for first in _divisors(number):
        yield from ((first, *rest) for rest in _factors(number // first, count - 1))
