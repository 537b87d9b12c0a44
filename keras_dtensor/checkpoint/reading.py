"""Reads blocks of a checkpoint's variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import cluster
from ..sharding import blocks
from ..sharding.blocks import Shard
from ..sharding.layout import Index
from . import manifest, zarr
from .errors import DamagedError, T, retried
from .manifest import Manifest, Variable
from .storage import Folder, tensorstore

SLAB_BYTES = 2**27

# Waits for a block that is being read.
Pending = Callable[[], np.ndarray]


class Checkpoint(NamedTuple):
    folder: Folder
    manifest: Manifest


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self.manifest = checkpoint
        self._opened: dict[str, Any] = {}
        self._packs: dict[int, np.ndarray] = {}

    def __str__(self) -> str:
        return str(self._folder)

    def start(self, variable: Variable, where: Index) -> Pending:
        """Begin to read a block. That of a large, rounded variable stays in bfloat16."""
        dtype = manifest.dtype(variable.dtype)
        if variable.array is not None:
            return self._start(variable, variable.array, where)
        pieces = [
            p for p in variable.pieces if 0 not in blocks.extent(blocks.overlap(p.where, where))
        ]
        return lambda: blocks.assemble(where, dtype, (self._piece(variable, p) for p in pieces))

    def read(self, variable: Variable, where: Index) -> np.ndarray:
        return self.start(variable, where)().astype(manifest.dtype(variable.dtype), copy=False)

    def slabs(self, variable: Variable) -> Iterator[np.ndarray]:
        """All of a variable, in row-major order and a bounded part at a time."""
        whole = blocks.whole(variable.shape)
        if variable.bytes <= SLAB_BYTES:
            yield self.read(variable, whole)
            return
        rows = max(1, SLAB_BYTES * variable.shape[0] // variable.bytes)
        for (part,) in zarr.chunks_in(whole[:1], (rows,)):
            yield self.read(variable, (part, *whole[1:]))

    def _piece(self, variable: Variable, piece: manifest.Piece) -> Shard:
        if piece.array not in self._packs:
            whole = blocks.whole(self.manifest.arrays[piece.array].shape)
            self._packs[piece.array] = self._start(variable, piece.array, whole)()
        values = self._packs[piece.array][piece.offset : piece.offset + math.prod(piece.shape)]
        return Shard(piece.where, values.reshape(piece.shape).view)

    def _start(self, variable: Variable, number: int, where: Index) -> Pending:
        ts, _ = tensorstore()
        array = self.manifest.arrays[number]
        values = blocks.aligned(
            blocks.extent(where), manifest.dtype(variable.dtype if array.rest else array.dtype)
        )
        if values.size == 0:
            return values.view

        def begin() -> tuple[Any, Any]:
            stored = self._open(array.path, array.shape, array.dtype, damage)
            rest: Any = array.rest and self._open(array.rest, array.shape, zarr.REST.name, damage)
            target = ts.array(values, copy=False, write=True)
            reading = target.write(ts.cast(stored, target.dtype)[where])
            return reading, rest[where].read() if array.rest else None

        def finish() -> np.ndarray:
            reading, rest = begun.pop() if begun else begin()
            reading.result()
            if rest is not None:
                zarr.add_rest(values, rest.result())
            return values

        others = " and the small variables packed with it" if variable.pieces else ""
        action = f"read {variable.path} from {self._folder}"
        damage = f"{self._folder} is damaged: can't read {variable.path}{others}"
        begun = [retried(action, begin, damage)]
        return lambda: retried(action, finish, damage)

    def _open(self, path: str, shape: tuple[int, ...], dtype: str, damage: str) -> Any:
        if path not in self._opened:
            (folder := self._folder / path).revalidate()
            array = zarr.open_array(folder).result()
            if (array.shape, array.dtype.name) != (shape, dtype):
                raise DamagedError(
                    f"{damage} ({path} is not the {dtype} {shape} that the manifest lists)."
                )
            self._opened[path] = array
        return self._opened[path]


def in_every_process(label: str, read: Callable[[], T]) -> T:
    """This process's result of `read`. If any process finds damage or can't read, all raise."""
    error = None
    try:
        result = read()
    except (DamagedError, OSError) as caught:
        error = caught
    told = cluster.exchange(label, error and [isinstance(error, OSError), str(error)])
    if isinstance(error, OSError):
        raise error
    faults = [(rank, *fault) for rank, fault in enumerate(told) if fault]
    for rank, is_failure, message in faults:
        if is_failure:
            raise OSError(f"reading the checkpoint failed in process {rank}: {message}")
    if faults:
        raise DamagedError(faults[0][2])
    return result
