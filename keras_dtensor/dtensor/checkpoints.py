"""`DTensorCheckpoint`: the variables that some objects hold, saved under their paths."""

from __future__ import annotations

import inspect
import os
import posixpath
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from .. import _compat
from ..backends.aliases import PathLike
from ..backends.tensors import off_mesh
from ..checkpoint import manifest, named
from ..checkpoint.errors import CheckpointError
from ..checkpoint.storage import Folder
from ..training import api
from ..variables.structure import walk
from .meshes import Mesh
from .saving import text_of
from .system import start

_COUNTER = "save_counter"
# Within a model. Keras makes these when it first runs, and resets them at every epoch.
_METRIC = re.compile(r"(layers/\d+/)*(compile_)?metrics(/\d+){1,2}")


class Status:
    """What a restore left in the checkpoint. It warns of that, unless it is asked about it."""

    def __init__(self, path: str, unused: list[str]) -> None:
        self._fault = unused and f"Nothing was restored from {', '.join(unused[:20])} in {path}."
        self._warning = weakref.finalize(self, warnings.warn, f"{self._fault} See expect_partial.")
        if not unused:
            self._warning.detach()

    def expect_partial(self) -> Status:
        self._warning.detach()
        return self

    def assert_consumed(self) -> Status:
        if self.expect_partial()._fault:
            raise AssertionError(self._fault)
        return self

    def assert_existing_objects_matched(self) -> Status:
        """This always holds, since a restore that lacks a value raises."""
        return self

    assert_nontrivial_match = assert_existing_objects_matched


class DTensorCheckpoint:
    """Saves and restores variables, Keras objects, and the lists, dicts and objects with them.

    Args:
        mesh: A mesh. The variables have their own.
        root: An object whose variables are saved.
        **kwargs: More such objects, by name.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    x = dtensor.call_with_layout(keras.ops.ones, rows, (8,))
    checkpoint = dtensor.DTensorCheckpoint(mesh, v=dtensor.DVariable(x))
    checkpoint.restore(checkpoint.save("saved"))
    ```
    """

    def __init__(self, mesh: Mesh, root: object = None, **kwargs: Any) -> None:
        start()
        for name, thing in {**kwargs, **({} if root is None else {"root": root})}.items():
            held = (found for _, found in _things(name, thing, set()))
            if not isinstance(thing, keras.Layer) and not any(map(_is_variable, held)):
                raise ValueError(f"{name} holds no variable, so there is nothing to checkpoint.")
        vars(self).update(kwargs)
        self._root = root
        with off_mesh():
            self._counter = keras.Variable(0, dtype="int32", trainable=False, name=_COUNTER)

    @property
    def save_counter(self) -> keras.Variable:
        return self._counter

    def save(self, file_prefix: PathLike, options: Any = None) -> str:
        """Write the folder `{file_prefix}-{save_counter}`, and return its path."""
        number = int(self._counter.numpy()) + 1
        path = f"{text_of(file_prefix)}-{number}"
        named.save(self._state() | {_COUNTER: number}, path)
        self._counter.assign(number)
        return path

    def write(self, file_prefix: PathLike, options: Any = None) -> str:
        """Write the folder `file_prefix`, and return its path."""
        named.save(self._state(), path := text_of(file_prefix))
        return path

    def restore(self, save_path: PathLike, options: Any = None) -> Status:
        """Load a checkpoint, or the last that `save` wrote with this prefix."""
        if save_path is None:
            raise ValueError(
                "there is no path to restore. tf.train.latest_checkpoint does not see these "
                "checkpoints: pass the prefix that save() was given."
            )
        return self.read(_last(text_of(save_path)))

    def read(self, save_path: PathLike, options: Any = None) -> Status:
        """Load one checkpoint. Nothing is assigned unless every variable is in it."""
        saved = named.Saved(text_of(save_path))
        layers = {name: x for name, x in self._things() if isinstance(x, keras.Layer)}
        for layer in layers.values():
            if not _compat.has_weights_or_needs_none(layer):
                raise ValueError(
                    f"{layer.name} has no weights yet. Build it, or call it on a batch."
                )
        self._build_optimizers(saved)

        def is_optional(name: str) -> bool:
            starts = (f"{key}/" if key else "" for key in layers)
            inside = (name.removeprefix(start) for start in starts if name.startswith(start))
            return name == _COUNTER or any(map(_METRIC.fullmatch, inside))

        state = self._state() | {_COUNTER: self._counter}
        state = {n: v for n, v in state.items() if n in saved.specs or not is_optional(n)}
        for name, value in saved.read(state).items():
            with off_mesh():
                state[name].assign(value)
        unused = sorted(saved.specs.keys() - state.keys())
        return Status(saved.path, [name for name in unused if not is_optional(name)])

    def _things(self) -> Iterator[tuple[str, Any]]:
        seen = {id(self)}
        yield from _things("", self._root, seen)
        for name, thing in sorted(vars(self).items()):
            if not name.startswith("_"):
                yield from _things(name, thing, seen)

    def _state(self) -> dict[str, Any]:
        return {name: thing for name, thing in self._things() if _is_variable(thing)}

    def _build_optimizers(self, saved: named.Saved) -> None:
        """Build the optimizers whose slots are in the checkpoint, so that those can be restored."""
        things = dict(self._things())
        models = [thing for thing in things.values() if isinstance(thing, keras.Model)]
        for name, thing in things.items():
            is_bare = isinstance(thing, keras.Optimizer) and not thing.built
            if is_bare and posixpath.join(name, str(len(thing.variables))) in saved.specs:
                owner = next((m for m in models if getattr(m, "optimizer", None) is thing), None)
                if owner is None:
                    raise CheckpointError(
                        f"{name} has no slots to restore yet. Call its build(variables) first."
                    )
                thing.build(owner.trainable_variables)
                api.settle(owner)


def _is_variable(thing: object) -> bool:
    return hasattr(thing, "assign_add") and hasattr(thing, "shape")


def _things(name: str, thing: object, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """`thing` and all that it holds, each under the first path that leads to it."""
    if id(thing) in seen or inspect.ismodule(thing) or inspect.isclass(thing):
        return
    seen.add(id(thing))
    yield name, thing
    children: Any = ()
    if isinstance(thing, keras.Layer):
        structure = walk(thing)
        children = [
            *structure.optimizers.items(),
            *((e.key, e.variable) for e in structure.entries),
            *_untracked(structure.layers),
        ]
    elif isinstance(thing, keras.Optimizer | keras.Metric):
        children = enumerate(thing.variables)
    elif isinstance(thing, Mapping):
        children = sorted(thing.items(), key=lambda item: str(item[0]))
    elif isinstance(thing, list | tuple):
        children = enumerate(thing)
    elif not _is_variable(thing) and not keras.ops.is_tensor(thing):
        attributes = sorted(getattr(thing, "__dict__", {}).items())
        # TensorFlow's own lists of the attributes start with "_self_".
        children = [item for item in attributes if not item[0].startswith("_self_")]
    for key, child in children:
        yield from _things(f"{name}/{key}" if name else str(key), child, seen)


def _untracked(layers: Mapping[str, keras.Layer]) -> Iterator[tuple[str, Any]]:
    """The TensorFlow variables in layers' attributes, which Keras does not track."""
    for key, layer in layers.items():
        for name, value in sorted(vars(layer).items()):
            if not name.startswith("_") and isinstance(value, list | tuple | dict):
                found = [(f"{name}/{n}", x) for n, x in enumerate(keras.tree.flatten(value))]
            else:
                found = [(name, value)]
            for path, thing in found:
                if _is_variable(thing) and not isinstance(thing, keras.Variable):
                    yield posixpath.normpath(f"{key}/{path}"), thing


def _last(path: str) -> str:
    folder = Folder(path)
    if os.path.isfile(f"{folder}.index") or manifest.read(folder):
        return path
    parent, prefix = posixpath.split(str(folder))
    found = map(
        re.compile(rf"{re.escape(prefix)}-(\d+)/.*").fullmatch,
        Folder(parent).find(f"*/{manifest.NAME}"),
    )
    numbers = [int(match[1]) for match in found if match]
    return f"{folder}-{max(numbers)}" if numbers else path
