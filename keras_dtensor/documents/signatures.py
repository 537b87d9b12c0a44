"""Tells from a layer's signature and code whether it takes a padding mask, or positions."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from ..backends.aliases import Function, Tree

TOKEN_IDS, DOCUMENT_IDS, PADDING_MASK = "token_ids", "document_ids", "padding_mask"


def gets_documents(layer: keras.Layer, args: Sequence[Tree]) -> bool:
    """Return whether this call has `document_ids` where the layer takes a `padding_mask`."""
    if not args or not isinstance(args[0], Mapping) or DOCUMENT_IDS not in args[0]:
        return False
    names = _input_names(layer) or _strings(inspect.unwrap(type(layer).call))
    if PADDING_MASK not in names or DOCUMENT_IDS in names:
        return False
    if PADDING_MASK in args[0]:
        raise ValueError(
            f"{layer.name} got both {DOCUMENT_IDS} and a {PADDING_MASK}, and would attend across "
            f"the documents. Leave the {PADDING_MASK} out: the id 0 marks the padding."
        )
    return True


def refuse_unread(batch: Tree, layers: Iterable[keras.Layer]) -> None:
    """Raise if a batch has packed rows, and no layer of the model knows of them."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(inputs, Mapping) or not {TOKEN_IDS, DOCUMENT_IDS} <= inputs.keys():
        return
    for layer in layers:
        methods = (x for kind in type(layer).__mro__ for x in vars(kind).values())
        if DOCUMENT_IDS in _input_names(layer) or any(DOCUMENT_IDS in _strings(x) for x in methods):
            return
    raise ValueError(
        f"the batch has {DOCUMENT_IDS}, but the model takes no {PADDING_MASK} for them to stand "
        "in for, so it would train across the documents. Call it on a dict, and read "
        f'inputs["{PADDING_MASK}"] in its call() or make that an input.'
    )


def first_position(layer: keras.Layer, args: Sequence[Tree], kwargs: dict[str, Tree]) -> Any:
    """Return a call's `start_index`, or None unless its `positions` are left to their default."""
    signature = _signature(type(layer).call)
    if (
        positions := signature.parameters.get("positions")
    ) is None or positions.default is not None:
        return None
    given = dict(zip(list(signature.parameters)[1:], args, strict=False))
    if "positions" in given or kwargs.get("positions") is not None:
        return None
    start = (given | kwargs).get("start_index")
    return 0 if start is None else start


@functools.cache
def _signature(call: Function) -> inspect.Signature:
    return inspect.signature(call)


def _input_names(layer: keras.Layer) -> set[str]:
    """Return the names of a Functional model's inputs."""
    if not isinstance(layer, keras.Function):
        return set()
    return set(layer.input) if isinstance(layer.input, Mapping) else {x.name for x in layer.inputs}


def _strings(function: Any) -> set[str]:
    """Return the strings that are written in a function's code."""

    def within(constant: Any) -> Iterator[str]:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from within(constant.co_consts)
        elif isinstance(constant, tuple):
            for inner in constant:
                yield from within(inner)

    return set(within(function.__code__)) if inspect.isfunction(function) else set()
