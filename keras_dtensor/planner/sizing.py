"""Searches the sizes of `HybridParallel`, and the options that go with them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..sharding.hybrid import AXES, Candidate, Sizes

if TYPE_CHECKING:
    from .model import CostModel

# As `backends.xla.micro_batches.schedule.MAX_COSTLY_PASSES`.
_MAX_PASSES = 2
# The fewest tokens that are worth a device of the context axis.
_LEAST_TOKENS = 512
_PIECES = 1, 2, 4
# Of like times, the one with fewer moving parts wins.
_SIMPLER = 1.002


def ranked(model: CostModel, devices: int, given: Sizes, may_cut: bool) -> list[Sizes]:
    """List the sizes that suit the step, the fastest first. `given` has the user's options."""
    meshes = (x for x in itertools.starmap(Sizes, _factors(devices, len(AXES))) if suits(model, x))
    found = (x for mesh in meshes for x in _with_options(model, mesh, given, may_cut))
    return fastest_first(model, found)


def fastest_first(model: CostModel, found: Iterable[Sizes]) -> list[Sizes]:
    """Sort by time. Those that offload more than the host has come last."""

    def rank(sizes: Sizes) -> tuple[bool, float]:
        seconds = model.seconds(sizes) * _SIMPLER ** len(sizes.arguments())
        return model.host_bytes(sizes) > model.host_limit, seconds

    return sorted(found, key=rank)


def fitting(
    model: CostModel, ranked: Sequence[Sizes], fits: Callable[[int], bool]
) -> Iterator[Candidate]:
    """Pick, for each mesh, the fastest of the `ranked` sizes that `fits`."""
    seen, state = set(), model.load.weights.bytes.sum() + model.load.weights.slots.sum()
    for sizes in ranked:
        least = 0 if sizes.offload else int(state * sizes.data / sizes.devices)
        if sizes[: len(AXES)] in seen or not fits(least):
            continue
        if fits(memory := model.memory_bytes(sizes)):
            seen.add(sizes[: len(AXES)])
            yield Candidate(sizes, model.seconds(sizes), memory)


def suits(model: CostModel, sizes: Sizes) -> bool:
    """Return whether the step can be split along each axis of a mesh."""
    load = model.load
    experts, extents = load.weights.experts, load.weights.extent
    return bool(
        (sizes.expert == 1 or (experts.any() and not (experts % sizes.expert).any()))
        and (sizes.context == 1 or sizes.context * _LEAST_TOKENS <= load.length)
        and (sizes.tensor == 1 or not (extents % sizes.tensor).all())
        and load.rows % sizes.rows == 0
    )


def part_counts(model: CostModel, sizes: Sizes, may_cut: bool) -> list[int]:
    """List the numbers of micro-batches to choose from: the given one, or else any."""
    if not may_cut or sizes.micro_batches > 1 or model.load.work(False).passes > _MAX_PASSES:
        return [sizes.micro_batches]
    return _divisors(-(-model.load.rows // sizes.rows))


def _with_options(model: CostModel, mesh: Sizes, given: Sizes, may_cut: bool) -> Iterator[Sizes]:
    load = model.load
    mesh = mesh._replace(
        micro_batches=given.micro_batches, tile_tokens=given.tile_tokens, offload=given.offload
    )
    has_sequences = mesh.tensor > 1 and load.length % (mesh.tensor * mesh.context) == 0
    for virtual, count, remat, sequence in itertools.product(
        _PIECES if mesh.pipeline > 1 else [1],
        part_counts(model, mesh, may_cut),
        [given.remat] if given.remat else {False, load.trains},
        {False, has_sequences},
    ):
        sizes = mesh._replace(
            pipeline_pieces=virtual, micro_batches=count, remat=remat, sequence_parallel=sequence
        )
        is_cut = len(load.virtual_stages(sizes.schedule).ends) == sizes.schedule.depth
        if is_cut and (virtual == 1 or count % mesh.pipeline == 0):
            yield sizes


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
