"""The options that save memory and keep the numbers: which there are, and what each costs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..sharding.estimate import Saving
from ..sharding.hybrid import Sizes
from ..sharding.options import OFFLOADS, SELECTIVE, WEIGHTS
from . import sizing

if TYPE_CHECKING:
    from .model import CostModel

# From the fastest to the leanest.
_REMATS = False, SELECTIVE, True
MEANS = "remat", "micro_batches", "tile_tokens", "offload"
# A device's tokens go into at most 2 to the power of this many tiles.
_HALVINGS = 8
# With fewer blocks, nothing waits long enough to be offloaded.
_LEAST_BLOCKS = 4


def mixes(model: CostModel, given: Sizes, least: Sizes, may_cut: bool) -> Iterator[Sizes]:
    """Yield each mix that keeps the options `given`, and saves in each way as much as `least`."""
    remats = _REMATS[_REMATS.index(least.remat) :] if model.load.trains else [least.remat]
    parts = [
        count for count in sizing.part_counts(model, given, may_cut) if count >= least.micro_batches
    ]
    for remat, count in itertools.product([given.remat] if given.remat else remats, parts):
        yield from beside(model, given, least._replace(remat=remat, micro_batches=count))


def beside(model: CostModel, given: Sizes, least: Sizes) -> Iterator[Sizes]:
    """Yield `least` with each choice of offload and of tiles that `given` leaves open."""
    for offload in _offloads(model, given, least):
        yield (sizes := least._replace(offload=offload))
        if given.tile_tokens is None:
            yield from _tiled(model, sizes)


def _offloads(model: CostModel, given: Sizes, least: Sizes) -> list[tuple[str, ...]]:
    """List what may be offloaded: that which is `given`, or else at least that of `least`."""
    if given.offload or model.load.problem.blocks < _LEAST_BLOCKS:
        return [least.offload]
    kinds = OFFLOADS if model.load.trains else (WEIGHTS,)
    every = (x for size in range(4) for x in itertools.combinations(OFFLOADS, size))
    return [x for x in every if {*least.offload} <= {*x} <= {*least.offload, *kinds}]


def _tiled(model: CostModel, sizes: Sizes) -> Iterator[Sizes]:
    """Yield `sizes` with ever smaller tiles of tokens."""
    tokens = min(model.tokens(sizes), sizes.tile_tokens or 2**62)
    largest = (int(tokens) - 1).bit_length() - 1 if model.load.length > 1 else -1
    for power in range(largest, max(largest - _HALVINGS, -1), -1):
        yield sizes._replace(tile_tokens=2**power)


def chosen(model: CostModel, given: Sizes, sizes: Sizes) -> tuple[Saving, ...]:
    """Return what each option that `sizes` adds to `given` saves and costs, beside the others."""

    def saving(name: str) -> Saving:
        without = sizes._replace(**{name: getattr(given, name)})
        saved = model.memory_bytes(without) - model.memory_bytes(sizes)
        seconds = model.seconds(sizes) - model.seconds(without)
        return Saving(f"{name}={getattr(sizes, name)!r}", max(saved, 0), max(seconds, 0))

    return tuple(saving(name) for name in MEANS if getattr(sizes, name) != getattr(given, name))
