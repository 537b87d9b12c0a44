"""Writes a checkpoint's weights as safetensors, a bounded part at a time."""

from __future__ import annotations

import collections
import json
import os
import pathlib
import struct
from collections.abc import Callable

import numpy as np

from . import manifest
from .manifest import Variable
from .reading import Reader

# In the file's metadata: for each tensor's name, its variable's key.
KEYS = "keras_dtensor.keys.v1"
# Likewise, the manifest's `layers`.
LAYERS = "keras_dtensor.layers.v1"
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def weights(reader: Reader) -> list[Variable]:
    return [variable for variable in reader.manifest.variables if variable.role == "weight"]


def export(reader: Reader, path: pathlib.Path, advance: Callable[[int], object]) -> None:
    """Write a checkpoint's weights to `path`, without the safetensors library.

    The safetensors library would need every tensor in memory at once.
    """
    # The widest types first keep every tensor aligned.
    variables = sorted(weights(reader), key=lambda v: -manifest.dtype(v.dtype).itemsize)
    counts = collections.Counter(variable.path for variable in variables)
    header, keys, end = {}, {}, 0
    for variable in variables:
        if variable.dtype not in DTYPES:
            raise ValueError(f"safetensors has no type for {variable.path} ({variable.dtype}).")
        name = variable.path if counts[variable.path] == 1 else f"{variable.path}@{variable.key}"
        offsets, end, keys[name] = [end, end + variable.bytes], end + variable.bytes, variable.key
        about = {"dtype": DTYPES[variable.dtype], "shape": variable.shape}
        header[name] = about | {"data_offsets": offsets}
    metadata = {KEYS: json.dumps(keys), LAYERS: json.dumps(reader.manifest.layers)}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)

    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for slab in (slab for variable in variables for slab in reader.slabs(variable)):
                advance(file.write(slab.reshape(-1).view(np.uint8).data))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
