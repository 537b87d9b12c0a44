"""What `kd.initialize` changes in Keras for tensors on a mesh."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import ml_dtypes

from .. import _compat, backends, tensors
from ..backends.tensors import default, off_mesh
from ..training.session import session_of
from .patches import patch

Function = Callable[..., Any]


def install() -> None:
    for name in ("fit", "evaluate", "predict"):
        patch(keras.Model, name, _array_taker)
        patch(keras.Model, name, _loop_runner)
    for name in ("train_on_batch", "test_on_batch", "predict_on_batch", "export"):
        patch(keras.Model, name, _loop_runner)
    patch(keras.ops, "convert_to_numpy", _reader)
    for store in _compat.WEIGHT_STORES:
        patch(store, "__setitem__", _entry_writer)
    patch(keras.Optimizer, "save_own_variables", _optimizer_saver)


def _loop_runner(stock: Function) -> Function:
    """A model runs where its own distribution says, whatever `run_on` does."""

    def run(*args: Any, **kwargs: Any) -> Any:
        outer, default.in_model = default.in_model, True
        try:
            with off_mesh():
                return stock(*args, **kwargs)
        finally:
            default.in_model = outer

    return run


def _array_taker(stock: Function) -> Function:
    """Keras cuts arrays into batches on the host."""

    def gathered(argument: Any) -> Any:
        if not any(map(_is_placed, keras.tree.flatten(argument))):
            return argument
        return keras.tree.map_structure(
            lambda x: tensors.to_numpy(x) if _is_placed(x) else x, argument
        )

    def run(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("distribution") is None and session_of(self) is None:
            return stock(self, *args, **kwargs)
        return stock(self, *map(gathered, args), **{k: gathered(v) for k, v in kwargs.items()})

    return run


def _is_placed(value: Any) -> bool:
    return keras.ops.is_tensor(value) and tensors.is_dtensor(value)


def _reader(stock: Function) -> Function:
    """Neither framework reads a value whose parts it would have to fetch."""

    def convert_to_numpy(x: Any) -> Any:
        try:
            return stock(x)
        except Exception:
            if backends.current().is_tracing() or not _is_placed(x):
                raise
        return tensors.to_numpy(x)

    return convert_to_numpy


def _is_marked(value: Any) -> bool:
    return isinstance(value, keras.Variable) and getattr(value, "save_as_bf16", False)


def _entry_writer(stock: Function) -> Function:
    """Makes Keras's own files obey `enable_save_as_bf16`."""

    def write(self: Any, key: str, value: Any) -> None:
        stock(self, key, value.numpy().astype(ml_dtypes.bfloat16) if _is_marked(value) else value)

    return write


def _optimizer_saver(stock: Function) -> Function:
    """An optimizer hands its values to the file, which then can't see that they are marked."""

    def save(self: keras.Optimizer, store: Any) -> None:
        if not any(map(_is_marked, self.variables)):
            stock(self, store)
            return
        for number, variable in enumerate(self.variables):
            store[str(number)] = variable if _is_marked(variable) else variable.numpy()

    return save
