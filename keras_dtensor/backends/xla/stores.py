"""The `jax.Array`s behind cells."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np

from ...sharding import Layout
from ...sharding.blocks import Shard, Source
from ...sharding.sites import Site
from ..protocols import Spec
from ..storage import transfer
from . import debugging, offload
from .arrays import fetchers, from_shards, owners, sharding, shards


class _Lease:
    def call(self, rounded: bool, fetch: Callable[[], np.ndarray]) -> np.ndarray:
        return fetch().astype(ml_dtypes.bfloat16) if rounded else fetch()


class XlaStore:
    """A cell's value as a padded `jax.Array`. Programs swap `array` at each step.

    The array is on its devices or in their host memory, where the last program wanted it.
    """

    def __init__(self, spec: Spec, layout: Layout, identity: object) -> None:
        (self._shape, self._dtype), self._layout = spec, layout
        self.array: Any = None
        self.updated = self.is_on_host = False
        # Alive while a snapshot reads `array`.
        self._lease: weakref.ref[_Lease] | None = None

    def fill(self, source: Source) -> None:
        if self.array is None:
            local = sharding(self._layout.mesh, ()).addressable_devices
            size = math.prod(self._layout.shard_shape(self._shape)) * self._dtype.itemsize
            self.is_on_host = bool(local) and offload.spills(next(iter(local)), size)
        self.array = from_shards(self._shape, self._layout, source, self._dtype, self.is_on_host)
        self._lease = None
        if self.array.dtype != self._dtype:
            self.array = self.array.astype(self._dtype).block_until_ready()

    def snapshot(self, rounded: bool, frozen: bool) -> list[Shard]:
        if not frozen and not self.is_on_host:
            with jax.enable_x64(True):
                return self._shards(self.array.astype("bfloat16") if rounded else self.array.copy())
        lease = (self._lease and self._lease()) or _Lease()
        self._lease = weakref.ref(lease)
        fetch = functools.partial(lease.call, rounded and not frozen)
        return [s._replace(fetch=functools.partial(fetch, s.fetch)) for s in self.shards()]

    def rest(self, on_host: bool) -> XlaStore:
        """Move the array to the host or to its devices, unless it is there."""
        if self.is_on_host != on_host:
            self.array = offload.copied(self.array, on_host).block_until_ready()
            self._lease, self.is_on_host = None, on_host
        return self

    def surrender(self) -> jax.Array:
        """Return an array that a step may donate: a copy, if a snapshot still reads this one."""
        self.updated = True
        if self._lease is None or debugging.forbidden():  # a checked step works on copies
            return self.array
        lease, self._lease = self._lease(), None
        if lease is None:
            return self.array
        return offload.copied(self.array, True) if self.is_on_host else self.array.copy()

    def shards(self) -> list[Shard]:
        return self._shards(self.array)

    def _shards(self, array: jax.Array) -> list[Shard]:
        mesh = self._layout.mesh
        if not isinstance(mesh, Site):
            return shards(array)
        # Even if they are all in one process, the others may ask for them.
        return transfer.owned(self._shape, self._layout, fetchers(array, mesh), owners(mesh))

    def release(self) -> None:
        self.array = None
