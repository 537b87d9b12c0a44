"""Checkpoints of tensors and variables by name, in the same format as a model's."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping

from .. import cluster, tensors
from ..backends.aliases import Tensor
from ..backends.protocols import Spec
from ..backends.tensor_bundles import Bundle
from ..sharding import blocks
from ..sharding.blocks import Source
from ..variables.variable import is_sharded
from . import api, manifest, snapshot
from .errors import CheckpointError
from .manifest import Manifest
from .matching import LISTED, is_whole_number
from .reading import Checkpoint, Reader, in_every_process
from .storage import Folder


def save(values: Mapping[str, Tensor], path: str) -> None:
    """Every process calls this, and writes its own shards."""
    specs = {name: tensors.spec_of(value) for name, value in values.items()}
    for name, spec in specs.items():
        if not isinstance(name, str) or spec.dtype.kind in "OSU":
            raise TypeError(f"can't save {name!r}. Names are strings, and values are numbers.")
    cluster.agree("what to save", specs, "Save the same names in every process.")
    taker = snapshot.Taker(rounds=False, keeps_rest=False)
    for name, (shape, dtype) in sorted(specs.items()):
        value, about = values[name], manifest.Variable(name, name, "weight", shape, dtype.name)
        held = value.cell if is_sharded(value) else tensors.shards_of(value)
        taker.add(about, held, frozen=False, as_bf16=getattr(value, "save_as_bf16", False))
    api.commit(snapshot.Snapshot(Manifest(taker.variables, [], {}), taker.finish()), Folder(path))


class Saved:
    """The checkpoint at a path: ours, or TensorFlow's with that prefix. The newer one wins."""

    def __init__(self, path: str) -> None:
        self.path, folder = path, Folder(path)
        ours, index = manifest.read(folder), f"{folder}.index"
        self._source: Callable[[str], Source]
        if os.path.isfile(index) and (
            ours is None or os.path.getmtime(index) > os.path.getmtime(f"{folder}/{manifest.NAME}")
        ):
            bundle = Bundle(str(folder))
            self.specs = {name: Spec(*spec) for name, spec in bundle.specs.items()}
            self._source = lambda name: blocks.from_array(bundle.read(name), self.specs[name].dtype)
        elif ours is not None:
            reader, found = Reader(Checkpoint(folder, ours)), {v.key: v for v in ours.variables}
            self.specs = {name: Spec(v.shape, manifest.dtype(v.dtype)) for name, v in found.items()}
            self._source = lambda name: functools.partial(reader.read, found[name])
        else:
            raise FileNotFoundError(f"there is no complete checkpoint at {path}. Check the path.")
        facts = {"its data": ours.arrays[-1].path if ours and ours.arrays else None}
        cluster.agree("the checkpoint", facts, "Give every process the same, shared, path.")

    def read(self, likes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each name, the saved value with the dtype and the layout of the one given."""
        specs = {name: tensors.spec_of(like) for name, like in likes.items()}
        faults = [f"{name} {fault}" for name in specs if (fault := self._fault(name, specs[name]))]
        if faults:
            raise CheckpointError(
                f"{self.path} does not fit, so nothing was restored:\n  "
                + "\n  ".join(faults[:LISTED])
                + f"\nIt holds {', '.join(sorted(self.specs)[:LISTED])}."
            )

        def filled(name: str) -> Tensor:
            source, dtype = self._source(name), specs[name].dtype
            return tensors.filled_like(likes[name], lambda at: source(at).astype(dtype, copy=False))

        return in_every_process("restoring named tensors", lambda: {n: filled(n) for n in likes})

    def _fault(self, name: str, wanted: Spec) -> str:
        if name not in self.specs:
            return "is not in the checkpoint"
        shape, dtype = self.specs[name]
        if shape != wanted.shape or is_whole_number(dtype) != is_whole_number(wanted.dtype):
            return f"is {dtype} {shape} in the checkpoint, but {wanted.dtype} {wanted.shape} here"
        return ""
