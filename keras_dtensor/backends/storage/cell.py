"""The storage behind one sharded variable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ...sharding import Layout
from ...sharding.blocks import Shard, Source
from ..protocols import Spec, Store
from . import leading, transfer

S = TypeVar("S", bound=Store)


class NoStore:
    """Stands in for the store of a variable that is only traced."""

    def __init__(self, *_: Any) -> None:
        pass

    def fill(self, source: Any) -> None:
        pass


class Cell:
    """A value on a mesh, held by one engine's store at a time and moved when another asks."""

    def __init__(
        self, spec: Spec, layout: Layout, kind: type[Store], source: Source, identity: Any = None
    ) -> None:
        self.shape, self.dtype = spec
        self.layout = layout
        # What the backend must keep constant over the variable's life.
        self.identity = identity
        self.stores: dict[type[Store], Store] = {}
        self.retired = False
        self._live = self._made(kind)
        self._live.fill(source)

    @classmethod
    def empty(cls, spec: Spec, layout: Layout, identity: Any = None) -> Cell:
        return cls(spec, layout, cast(Any, NoStore), cast(Any, None), identity)

    def store(self, kind: type[S]) -> S:
        """The store of this kind, up to date. The previous one gives up its memory."""
        if self.retired:
            raise RuntimeError(
                "this value was used after its variable was resharded. Read it again."
            )
        previous = self._live
        if type(previous) is not kind:
            store = self._made(kind)
            store.fill(self.source())
            self._live = store
            previous.release()
        return cast(S, self._live)

    def shards(self) -> list[Shard]:
        return self._live.shards()

    def snapshot(self, rounded: bool, frozen: bool) -> list[Shard]:
        return self._live.snapshot(rounded, frozen)

    def source(self, dtype: np.dtype | None = None) -> Source:
        return transfer.source(self.shape, self.dtype if dtype is None else dtype, self.shards())

    def numpy(self) -> np.ndarray:
        return leading.read(self)

    def write(self, source: Source) -> None:
        self._live.fill(source)

    def retire(self) -> None:
        """Free the memory of a cell that its variable has left."""
        self.retired = True
        self._live.release()

    def _made(self, kind: type[Store]) -> Store:
        if kind not in self.stores:
            make = cast(Callable[[Spec, Layout, Any], Store], kind)
            self.stores[kind] = make(Spec(self.shape, self.dtype), self.layout, self.identity)
        return self.stores[kind]
