"""Restores weights from safetensors and from Keras's `.weights.h5`."""

from __future__ import annotations

import collections
import json
from typing import Any

import keras
import numpy as np
import safetensors

from ..sharding import blocks
from ..sharding.layout import Index
from ..variables.scopes import bare_path
from ..variables.structure import walk
from ..variables.variable import shape_of
from .errors import CheckpointError
from .exporting import DTYPES, KEYS, LAYERS
from .manifest import Manifest, Variable, parse_layers
from .reading import Pending


class Safetensors:
    """A file seen as a checkpoint of weights. Unless it is our export, they are found by path."""

    def __init__(self, path: str, model: keras.Model) -> None:
        self._path = path
        try:
            self._file = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} is not a whole safetensors file ({error}).") from None
        metadata = self._file.metadata() or {}
        keys = json.loads(metadata[KEYS]) if KEYS in metadata else _keys_by_path(model)
        dtypes = {theirs: ours for ours, theirs in DTYPES.items()}
        self._names: dict[str, str] = {}
        variables = []
        for name in self._file.offset_keys():
            tensor, key = self._file.get_slice(name), keys.get(name, name)
            key = name if key in self._names else key  # a second name for one weight is an extra
            dtype = dtypes.get(tensor.get_dtype())
            if dtype is None:
                raise CheckpointError(f"{name} in {path} has the type {tensor.get_dtype()}.")
            self._names[key] = name
            shown = name.removesuffix(f"@{key}")
            variables.append(Variable(key, shown, "weight", tuple(tensor.get_shape()), dtype))
        layers = json.loads(metadata.get(LAYERS, "null"))
        self.manifest = Manifest(variables, [], {}, layers=layers and parse_layers(layers))

    def __str__(self) -> str:
        return self._path

    def start(self, variable: Variable, where: Index) -> Pending:
        name = self._names[variable.key]
        if 0 in blocks.extent(where):
            return np.empty(blocks.extent(where), variable.dtype).view
        return (self._file.get_slice(name)[where] if where else self._file.get_tensor(name)).view


def _keys_by_path(model: keras.Model) -> dict[str, str]:
    """Paths with and without the model's name, where only one weight has them."""
    keys = collections.defaultdict(set)
    for entry in walk(model).entries:
        if entry.role == "weight":
            for path in (entry.variable.path, bare_path(entry.variable)):
                for name in (path, path.removeprefix(f"{model.name}/")):
                    keys[name].add(entry.key)
    return {name: found.pop() for name, found in keys.items() if len(found) == 1}


class _Rehearsal(keras.StatelessScope):
    """Lets Keras read and check every value, and keeps none."""

    def __init__(self) -> None:
        super().__init__()
        self.assigned: set[int] = set()

    def add_update(self, update: Any) -> None:
        self.assigned.add(id(update[0]))


def rehearse_h5(model: keras.Model, path: str, strict: bool) -> list[str]:
    """Read a `.weights.h5` file without assigning, and describe the weights that don't fit.

    `load_weights` on its own would fail with the model half loaded.
    """
    with _Rehearsal() as rehearsal:
        model.load_weights(path, skip_mismatch=not strict)
    left = [weight for weight in model.weights if id(weight) not in rehearsal.assigned]
    return [f"{weight.path} {shape_of(weight)} does not fit the file" for weight in left]
