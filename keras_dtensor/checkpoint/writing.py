"""Writes a snapshot and commits it. Every process does this together, on any thread."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import json
import math
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import cluster
from ..sharding import blocks
from . import divergence, manifest, zarr
from .errors import CheckpointError, failure
from .manifest import Array
from .snapshot import Snapshot, Unwritten
from .storage import Folder, Listing

# Chunks on their way to storage, which bounds the memory beside the snapshot.
WRITES_IN_FLIGHT = 8
# How long another host's file may take to show. NFS may cache a folder for 60 s, whatever is done.
SHARING_SECONDS, NETWORK_SHARING_SECONDS = 4.0, 70.0


class Earlier(NamedTuple):
    """By digest, the arrays that need not be written again, and the directory that has them."""

    arrays: Mapping[str, Array]
    listing: Listing


def new_token(label: str) -> str:
    return cluster.of_process_0(label, secrets.token_hex(8))


def together(label: str, work: Callable[[], Any]) -> list[Any]:
    """Every process's result of `work`. If it fails in one, all raise. `label` is used once."""
    try:
        outcome, error = {"result": work()}, None
    except Exception as caught:
        outcome, error = {"error": str(caught)}, caught
    told = cluster.exchange(label, outcome, in_turn=False)
    if error is not None:
        raise error
    for rank, theirs in enumerate(told):
        if "error" in theirs:
            raise OSError(f"the checkpoint failed in process {rank}: {theirs['error']}")
    return [theirs["result"] for theirs in told]


def in_process_0(label: str, work: Callable[[], Any]) -> Any:
    return together(label, (lambda: None) if cluster.rank() else work)[0]


def check_shared(folder: Folder) -> None:
    """Raise unless the folder can be written, and is the same in every process."""
    token = new_token("checking the checkpoints' folder")
    name = f".probe-{token}"

    def is_visible() -> bool:
        patience = NETWORK_SHARING_SECONDS if folder.is_on_network() else SHARING_SECONDS
        deadline = time.monotonic() + patience
        while not (seen := name in folder.find(".probe-*")) and time.monotonic() < deadline:
            time.sleep(0.2)
        return seen

    in_process_0(f"{token} probe", lambda: folder.write(name, b"probe"))
    try:
        seen = together(f"{token} look", lambda: not cluster.rank() or is_visible())
    finally:
        if cluster.rank() == 0:
            folder.delete(name)
    if not all(seen):
        raise CheckpointError(
            f"process {seen.index(False)} does not see what process 0 writes in {folder}. "
            "Checkpoints need shared storage: a network file system, or a gs:// or s3:// URL."
        )


def write(snapshot: Snapshot, folder: Folder, token: str, earlier: Earlier | None = None) -> None:
    """Write a snapshot's arrays, and commit them with its manifest.

    Only process 0's `earlier` counts.
    """
    data = f"data-{token}"
    arrays = snapshot.manifest.arrays = [
        Array(f"{data}/{n}", a.shape, a.dtype.name, f"{data}/{n}-rest" if a.keeps_rest else None)
        for n, a in enumerate(snapshot.arrays)
    ]
    try:
        shared = set() if earlier is None else _share(snapshot, token, earlier)
        todo = [
            (a, u)
            for n, (a, u) in enumerate(zip(arrays, snapshot.arrays, strict=True))
            if n not in shared
        ]
        together(f"{token} data", lambda: _write_arrays(folder, todo))
        if snapshot.allowed is not None:
            findings = divergence.merge(together(f"{token} values", lambda: snapshot.findings))
            diverged = set(divergence.unexpected(findings, snapshot.allowed))
            listed = snapshot.manifest
            listed.non_finite = [v.key for v in listed.variables if v.key in diverged]
    except Exception:
        if cluster.rank() == 0:
            with contextlib.suppress(Exception):
                folder.delete(data)
        raise
    finally:
        snapshot.arrays.clear()
    # If this fails, it may still have taken effect, so the data stays until the next clean-up.
    in_process_0(f"{token} commit", lambda: manifest.write(folder, snapshot.manifest))


def _share(snapshot: Snapshot, token: str, earlier: Earlier) -> set[int]:
    """Point to the frozen arrays that have not changed, and return their numbers."""
    frozen = {n: array for n, array in enumerate(snapshot.arrays) if array.frozen}
    told = together(f"{token} digests", lambda: list(map(_digest, frozen.values())))
    arrays = snapshot.manifest.arrays
    for number, parts in zip(frozen, zip(*told, strict=True), strict=True):
        arrays[number].digest = hashlib.sha256("".join(parts).encode()).hexdigest()

    def choose() -> list[int]:
        chosen = []
        for number, unwritten in frozen.items():
            old = earlier.arrays.get(arrays[number].digest or "")
            serves = old and (old.rest or not unwritten.keeps_rest)
            if old and serves and _is_there(earlier.listing, old, unwritten):
                rest = old.rest if unwritten.keeps_rest else None
                arrays[number] = dataclasses.replace(old, rest=rest)
                chosen.append(number)
        return chosen

    return set(in_process_0(f"{token} sharing", choose))


def _digest(array: Unwritten) -> str:
    digest = hashlib.sha256(f"{array.shape} {array.shard_shape} {array.dtype}".encode())
    for shard in array.blocks:
        digest.update(str(blocks.key(shard.where)).encode())
        digest.update(np.ascontiguousarray(shard.fetch()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _is_there(listing: Listing, old: Array, array: Unwritten) -> bool:
    """Whether all files of an earlier array still exist. Someone may have deleted its folder."""
    chunk = zarr.chunk_shape(array.shape, array.shard_shape, array.dtype.itemsize)
    files = 1 + math.prod(-(-size // n) for size, n in zip(array.shape, chunk, strict=True))
    return all(len(listing.names(path.removeprefix("../"))) == files for path in old.paths())


def _write_arrays(folder: Folder, todo: list[tuple[Array, Unwritten]]) -> None:
    in_flight: collections.deque[tuple[str, Any]] = collections.deque()

    def settle(allowed: int) -> None:
        while len(in_flight) > allowed:
            label, future = in_flight.popleft()
            try:
                future.result()
            except ValueError as error:
                raise failure(f"write {label} to {folder}", error) from None

    def start(target: Any, values: np.ndarray) -> None:
        settle(WRITES_IN_FLIGHT - 1)
        future = target.write(values, can_reference_source_data_indefinitely=True)
        in_flight.append((unwritten.label, future))

    try:
        for number, (array, unwritten) in enumerate(todo):
            chunk = zarr.chunk_shape(array.shape, unwritten.shard_shape, unwritten.dtype.itemsize)
            targets = []
            for path, dtype in zip(array.paths(), (unwritten.dtype, zarr.REST), strict=False):
                about = zarr.metadata(array.shape, chunk, dtype, packed=path == array.rest)
                if number % cluster.size() == cluster.rank():
                    future = folder.start_write(
                        f"{path}/{zarr.METADATA}", json.dumps(about).encode()
                    )
                    in_flight.append((unwritten.label, future))
                targets.append(zarr.open_array(folder / path, about).result())
            while unwritten.blocks:  # each is let go once it is written
                shard = unwritten.blocks.pop()
                block, real = shard.fetch(), blocks.overlap(shard.where, blocks.whole(array.shape))
                for where in zarr.chunks_in(real, chunk):
                    exact = block[blocks.within(where, shard.where)]
                    with np.errstate(all="ignore"):
                        values = exact.astype(unwritten.dtype, copy=False)
                    start(targets[0][where], values)
                    if array.rest:
                        start(targets[1][where], zarr.rest_of(exact, values))
        settle(0)
    finally:
        for _, future in in_flight:  # nothing may still be written when the data is deleted
            future.exception()
