"""Packed rows: an input `document_ids` in place of a model's `padding_mask`.

The model is given a padding mask of ones, and a row's padding is one more document. Attention then
keeps each query to its own document, and a layer that takes `positions` gets them counted from each
document's start. `training/independence.py` proves that nothing else tells the documents apart or
joins them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from .. import _compat, context
from ..backends import attention as kernels
from ..backends import routing
from ..backends.aliases import Function, Tensor
from ..backends.protocols import Spec
from ..context import Arguments
from ..data import trees
from ..sharding import EngineError
from . import signatures
from .signatures import DOCUMENT_IDS, PADDING_MASK


class Packed(NamedTuple):
    """The documents of one call of a model. Each tensor has the shape (rows, tokens)."""

    ids: Tensor
    # Counts a row's documents from 0. A document is a run of equal ids.
    segments: Tensor
    positions: Tensor

    @classmethod
    def of(cls, ids: Tensor) -> Packed:
        places = ops.arange(ids.shape[1], dtype="int32")[None]
        is_start = (places == 0) | ops.not_equal(ids, ops.pad(ids[:, :-1], [(0, 0), (1, 0)]))
        segments = ops.cumsum(ops.cast(is_start, "int32"), 1) - 1
        starts = routing.current().argsort(ops.where(is_start, places, places + ids.shape[1]))
        positions = places - routing.current().take(starts, segments)
        return cls(ids, segments, ops.where(ops.equal(ids, 0), 0, positions))


class Call(NamedTuple):
    """A call of a model on packed rows, as much of it as a proof needs."""

    layer: keras.Layer
    skeleton: trees.Skeleton
    specs: tuple[Spec, ...]
    shape: tuple[int, ...]
    # The layers in which attention kept the documents apart.
    attending: set[str]


class Documents(context.Interceptor):
    """Holds the documents of the model that is being called, and records such `calls`."""

    per_device = True

    def __init__(self, engine: str, is_proof: bool = False) -> None:
        self._engine, self.is_proof = engine, is_proof
        self.begin()

    def begin(self) -> None:
        self.calls: list[Call] = []
        self.current: Packed | None = None

    @contextlib.contextmanager
    def opened(self, layer: keras.Layer, given: Arguments) -> Iterator[None]:
        if self._engine != "xla":
            raise EngineError(
                f"the {self._engine} engine can't keep packed documents apart. Use the engine "
                '"xla", or give each document a row of its own, with a padding_mask.'
            )
        ids = _checked(given[0][0])
        training = {"training": given[1].get("training", _compat.is_called_for_training())}
        skeleton, tensors = trees.split((given[0], given[1] | training), ops.convert_to_tensor)
        dtypes = (np.dtype(keras.backend.standardize_dtype(x.dtype)) for x in tensors)
        specs = tuple(map(Spec, (tuple(x.shape) for x in tensors), dtypes))
        self.calls.append(Call(layer, skeleton, specs, tuple(ids.shape), set()))
        # For a proof, any values will do that depend on each token alone.
        own = Packed(ids, *[ops.cast(ids, "int32")] * 2) if self.is_proof else Packed.of(ids)
        outer, self.current = self.current, own
        try:
            yield
        finally:
            self.current = outer


@contextlib.contextmanager
def unpacked(layer: keras.Layer, given: Arguments) -> Iterator[Arguments]:
    """Around a call of any layer in a step. Yields the arguments to call it with."""
    found = context.find(Documents)
    if found is None or _compat.in_symbolic_scope():
        yield for_shapes(layer, given)
    elif signatures.gets_documents(layer, given[0]):
        with found.opened(layer, given):
            yield _with_mask(given)
    else:
        yield given if found.current is None else _with_positions(layer, given, found.current)


def for_shapes(layer: keras.Layer, given: Arguments) -> Arguments:
    """Return the arguments for a call outside a step, which takes documents only for its shapes."""
    if not signatures.gets_documents(layer, given[0]):
        return given
    if not _compat.in_symbolic_scope():
        raise ValueError(
            f"{layer.name} got {DOCUMENT_IDS} in place of its {PADDING_MASK}, which only a "
            "distributed step can keep apart. Pass a distribution, such as kd.DataParallel(), "
            "also for one device."
        )
    return _with_mask(given)


def stateless_caller(stock: Function) -> Function:
    """Wrap `stateless_call`, by which Keras's steps on JAX go around the model's `__call__`."""

    def stateless_call(
        self: keras.Layer,
        trainable_variables: Any,
        non_trainable_variables: Any,
        *args: Any,
        return_losses: bool = False,
        **kwargs: Any,
    ) -> Any:
        state = trainable_variables, non_trainable_variables
        with unpacked(self, (args, kwargs)) as given:
            return stock(self, *state, *given[0], return_losses=return_losses, **given[1])

    return stateless_call


def _checked(inputs: Mapping[str, Tensor]) -> Tensor:
    ids = inputs[DOCUMENT_IDS]
    shape, dtype = tuple(ids.shape), keras.backend.standardize_dtype(ids.dtype)
    others = [tuple(x.shape)[:2] for x in inputs.values() if x is not ids and hasattr(x, "shape")]
    if len(shape) != 2 or None in shape or "int" not in dtype or (others and shape not in others):
        raise ValueError(
            f"{DOCUMENT_IDS} must be integers of the tokens' shape (rows, length), as "
            f"kd.pack_documents gives them; got {dtype} of shape {shape}."
        )
    return ops.convert_to_tensor(ids)


def _with_mask(given: Arguments) -> Arguments:
    (inputs, *rest), kwargs = given
    others = {name: x for name, x in inputs.items() if name != DOCUMENT_IDS}
    ids = inputs[DOCUMENT_IDS]
    # A step's mask is a constant. While Keras infers shapes, the rows may be unknown.
    mask = ops.ones_like(ids, "int32") if None in tuple(ids.shape) else ops.ones(ids.shape, "int32")
    return (others | {PADDING_MASK: mask}, *rest), kwargs


def _with_positions(layer: keras.Layer, given: Arguments, packed: Packed) -> Arguments:
    """Give a layer that numbers a row's tokens the positions within their documents."""
    args, kwargs = given
    if not args or not ops.is_tensor(args[0]):
        return given
    (rows, length), shape = packed.ids.shape, tuple(args[0].shape)
    is_table = isinstance(layer, keras.layers.Embedding)
    if is_table and shape in ((length,), (1, length), (rows, length)):
        counts = _counts(kernels.current().value(args[0]), length)
        return ((packed.positions, *args[1:]), kwargs) if counts else given
    if shape[:1] != (rows,) or length not in shape[1:]:
        return given
    if (start := signatures.first_position(layer, args, kwargs)) is None:
        return given
    return args, kwargs | {"positions": packed.positions + start}


def _counts(value: kernels.Value, length: int) -> bool:
    """Return whether a value is `arange(length)` along its last dimension."""
    if value.shape[-1:] != (length,) or (origin := value.origin()) is None:
        return False
    op, inputs, detail = origin
    last, again = len(value.shape) - 1, functools.partial(_counts, length=length)
    if op == "iota":
        return detail == last
    if op == "constant":
        return bool(np.all(detail == np.arange(length)))
    if op == "spread":
        return list(detail)[-1:] == [last] and again(inputs[0])
    is_exact = op == "cast" and value.dtype in ("int32", "int64")
    return (op == "reshape" or is_exact) and again(inputs[0])
