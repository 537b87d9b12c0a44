"""One zarr array: its chunks, its checksums, and bfloat16 with or without the dropped bits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from ..sharding.layout import Index, Shape
from .storage import Folder, Json, tensorstore

if TYPE_CHECKING:
    from tensorstore import Future

METADATA = "zarr.json"
CHUNK_BYTES = 2**23
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# The dropped bits take one value more than 16 bits hold, because a tie may round either way.
REST = np.dtype(np.uint32)
_HALF = 0x8000


def chunk_shape(shape: Shape, shard: Shape, itemsize: int) -> Shape:
    """Chunks that each lie within one shard, and are small and square enough to read in part."""
    chunk = [max(1, size) for size in shard]

    def smaller(dim: int) -> int:
        if shard[dim] >= shape[dim]:
            return -(-chunk[dim] // 2)
        return chunk[dim] // next((n for n in range(2, 17) if chunk[dim] % n == 0), 1)

    while math.prod(chunk) * itemsize > CHUNK_BYTES:
        dims = [dim for dim in range(len(chunk)) if smaller(dim) < chunk[dim]]
        if not dims:
            break
        longest = max(dims, key=chunk.__getitem__)
        chunk[longest] = smaller(longest)
    return tuple(chunk)


def chunks_in(where: Index, chunk: Shape) -> Iterator[Index]:
    """The chunks of a block that begins on the grid."""
    sides = [
        [slice(start, min(start + size, part.stop)) for start in range(part.start, part.stop, size)]
        for part, size in zip(where, chunk, strict=True)
    ]
    return itertools.product(*sides)


def metadata(shape: Shape, chunk: Shape, dtype: np.dtype, packed: bool = False) -> dict[str, Json]:
    codecs: list[Json] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if packed:  # drops the two bytes of `REST` that are nearly always zero
        blosc = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 4, "blocksize": 0}
        codecs.append({"name": "blosc", "configuration": blosc})
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if dtype.kind == "b" else [0, 0] if dtype.kind == "c" else 0,
        "codecs": [*codecs, {"name": "crc32c"}],
    }


def open_array(folder: Folder, known: dict[str, Json] | None = None) -> Future:
    """A future of the array. With its metadata `known`, nothing is read."""
    ts, context = tensorstore()
    spec = {
        "driver": "zarr3",
        "kvstore": folder.spec(),
        # Or a lost chunk would read as zeros.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }
    if known is None:
        return ts.open(spec, open=True, read=True, context=context)
    return ts.open(spec | {"metadata": known}, open=True, assume_metadata=True, context=context)


def rest_of(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    rest = exact.view(REST) - (rounded.view(np.uint16).astype(REST) << 16)
    rest += _HALF
    return rest


def add_rest(values: np.ndarray, rest: np.ndarray) -> None:
    """Make rounded float32 `values` exact again."""
    bits = values.view(REST)
    bits += rest
    bits -= _HALF
