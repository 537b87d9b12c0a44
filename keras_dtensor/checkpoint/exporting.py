"""Writes a checkpoint's weights as safetensors, a bounded part at a time."""

from __future__ import annotations

import collections
import json
import os
import pathlib
from collections.abc import Callable

from ..sharding.blocks import Spec
from . import manifest, tensor_files
from .manifest import Variable
from .reading import Reader

# In the file's metadata: for each tensor's name, its variable's key.
KEYS = "keras_dtensor.keys.v1"
# Likewise, the manifest's `layers`.
LAYERS = "keras_dtensor.layers.v1"


def weights(reader: Reader) -> list[Variable]:
    return [variable for variable in reader.manifest.variables if variable.role == "weight"]


def export(reader: Reader, path: pathlib.Path, advance: Callable[[int], object]) -> None:
    """Write a checkpoint's weights to `path`, without the safetensors library.

    The safetensors library would need every tensor in memory at once.
    """
    # The widest types first keep every tensor aligned.
    variables = sorted(weights(reader), key=lambda v: -manifest.dtype(v.dtype).itemsize)
    counts = collections.Counter(variable.path for variable in variables)
    specs, keys = {}, {}
    for variable in variables:
        name = variable.path if counts[variable.path] == 1 else f"{variable.path}@{variable.key}"
        specs[name], keys[name] = Spec(variable.shape, manifest.dtype(variable.dtype)), variable.key
    metadata = {KEYS: json.dumps(keys), LAYERS: json.dumps(reader.manifest.layers)}
    header = tensor_files.header(specs, metadata)

    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(header)
            for slab in (slab for variable in variables for slab in reader.slabs(variable)):
                advance(file.write(tensor_files.as_bytes(slab)))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
