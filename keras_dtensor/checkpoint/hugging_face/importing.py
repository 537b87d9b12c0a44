"""Tensors with the names of transformers, seen as a checkpoint of a KerasHub model."""

from __future__ import annotations

import functools
import pathlib
import re
from collections.abc import Callable, Mapping

import keras
import numpy as np

from ...backends.protocols import Spec
from ...sharding import blocks
from ...sharding.layout import Index
from ...variables.scopes import bare_path
from ...variables.structure import walk
from ...variables.variable import dtype_of, is_sharded, shape_of
from .. import tensor_files
from ..errors import CheckpointError
from ..manifest import Manifest, Variable
from ..reading import Pending
from . import adapters, families
from .families import Part, Tensor

Files = Mapping[str, tensor_files.File]

# Older releases of transformers saved these, which follow from the config.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


def recognise(path: pathlib.Path, files: Files, model: keras.Model) -> Imported | None:
    """None unless the model is of a known family, and the tensors have that family's names."""
    backbone = families.backbone_of(model)
    if (family := families.family_of(backbone)) is None:
        return None
    tensors = families.tensors_of(backbone, family)
    if not any(_name_in(files, tensor) for tensor in tensors):
        return None
    if layer := families.quantized_layer(backbone):
        raise CheckpointError(
            f"can't restore {path} into {model.name}, whose layer {layer.name} is quantised. "
            "Restore first, and quantise afterwards."
        )
    return Imported(path, files, model, tensors)


def _name_in(files: Files, tensor: Tensor) -> str | None:
    """A model that was saved without its head has names without their first word."""
    return next((n for n in (tensor.name, tensor.name.partition(".")[2]) if n in files), None)


class Imported:
    def __init__(
        self, path: pathlib.Path, files: Files, model: keras.Model, tensors: list[Tensor]
    ) -> None:
        self._path, self._files = path, files
        self._keys = {id(entry.variable): entry.key for entry in walk(model).entries}
        self._readers: dict[str, Callable[[Index], np.ndarray]] = {}
        self._variables: list[Variable] = []
        left = {name: file for name, file in files.items() if not _BUFFERS.fullmatch(name)}
        for tensor in tensors:
            if name := _name_in(files, tensor):
                self._add_tensor(tensor, name, left.pop(name).spec(name))
        if families.HEAD in left and self._is_head(_name_in(files, tensors[0])):
            del left[families.HEAD]
        left |= self._add_lora(tensors)
        for name, file in left.items():
            shape, dtype = file.spec(name)
            self._variables.append(Variable(name, name, "weight", shape, dtype.name))
        self.manifest = Manifest(self._variables, [], {})

    def __str__(self) -> str:
        return str(self._path)

    def start(self, variable: Variable, where: Index) -> Pending:
        return self._readers[variable.key](where).view

    def _add(self, own: keras.Variable, spec: Spec, read: Callable[[Index], np.ndarray]) -> None:
        key = self._keys[id(own)]
        self._readers[key] = read
        self._variables.append(Variable(key, bare_path(own), "weight", spec.shape, spec.dtype.name))

    def _add_tensor(self, tensor: Tensor, name: str, spec: Spec) -> None:
        start = 0
        for part in tensor.parts:
            # Any other shape is then reported as one that does not fit.
            shape = shape_of(part.variable) if spec.shape == tensor.shape else spec.shape
            if spec.shape != tensor.shape and shape == shape_of(part.variable):
                shape = (1, *shape)
            read = functools.partial(self._read, name, part, start)
            self._add(part.variable, Spec(shape, spec.dtype), read)
            start += part.size(part.columns)

    def _read(self, name: str, part: Part, start: int, where: Index) -> np.ndarray:
        view = self._files[name].get_tensor(name)[..., start : start + part.size(part.columns)]
        view = view.reshape([shape_of(part.variable)[d] for d in part.order])
        return tensor_files.copy_block(view.transpose(np.argsort(part.order)), where, view.dtype)

    def _is_head(self, embedding: str | None) -> bool:
        """Whether the saved head is a copy of the embedding, as some files of tied models have."""
        if embedding is None:
            return False
        one, other = (self._files[name].get_tensor(name) for name in (embedding, families.HEAD))
        return one.shape == other.shape and all(map(np.array_equal, one, other))

    def _add_lora(self, tensors: list[Tensor]) -> dict[str, tensor_files.File]:
        """Take LoRA's factors from the folder's adapter. Returns its tensors that don't fit."""
        path = self._path.parent / adapters.FOLDER / adapters.WEIGHTS
        left = tensor_files.open_all(path) if path.is_file() else {}
        for adapter in adapters.of(tensors):
            if not left.keys() >= set(adapter.names):
                # The weights are all there is, so what the model's factors add must be zero.
                for a, b, _ in adapter.loras:
                    self._add(a, _spec(a), functools.partial(_unchanged, a))
                    self._add(b, _spec(b), blocks.from_array(np.zeros(*_spec(b)), dtype_of(b)))
            elif found := adapter.factors(*(left[n].get_tensor(n) for n in adapter.names)):
                for lora, values in zip(adapter.loras, found, strict=True):
                    for own, value in zip(lora[:2], values, strict=True):
                        self._add(own, _spec(own), blocks.from_array(value.copy(), dtype_of(own)))
                left = {name: file for name, file in left.items() if name not in adapter.names}
        return left


def _spec(variable: keras.Variable) -> Spec:
    return Spec(shape_of(variable), dtype_of(variable))


def _unchanged(variable: keras.Variable, where: Index) -> np.ndarray:
    """One of this process's blocks, with no help from the others."""
    if not is_sharded(variable):
        return np.array(variable.numpy()[where])
    shards = (blocks.Shard(index, block.view) for index, block in variable.local_shards())
    return blocks.assemble(where, dtype_of(variable), shards)
