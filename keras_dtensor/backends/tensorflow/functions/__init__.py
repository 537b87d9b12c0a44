"""Keeps the traces of a user's `tf.function` from being used where they would be wrong.

A step's traces hold its marks and its proxy variables, so they are cached apart, and go with it.
Other traces are dropped once they capture a `tf.Variable` that no longer holds a variable's value.
A step's custom gradients go with it too. TensorFlow would keep them, and so its graph, for ever.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ....patching import Patch
from ...aliases import Function
from ...attention import vectorized
from ...protocols import tracing
from . import _compat

# Each holds a value of the count below: a handle's as it was outdated, and a trace's when it was
# last known to be good.
_OUTDATED, _CHECKED = "_dtensor_outdated", "_dtensor_checked"
_outdated_handles = 0


class _Caches(threading.local):
    def __init__(self) -> None:
        # Inside `own_traces`, the cache that takes the place of each function's own.
        self.replacing: dict[Any, Any] | None = None
        # The names of the custom gradients that steps have registered since the outermost began.
        self.gradients: list[str] = []


_caches = _Caches()


@contextlib.contextmanager
def own_traces() -> Iterator[None]:
    outer, _caches.replacing = _caches.replacing, {}
    try:
        yield
    finally:
        _caches.replacing = outer
        while outer is None and _caches.gradients:
            _compat.forget_gradient(_caches.gradients.pop())


def outdate(variable: tf.Variable) -> tf.Variable:
    """Have every function that has captured `variable` traced again before its next call."""
    global _outdated_handles
    _outdated_handles += 1
    for copy in getattr(variable, "values", [variable]):  # a strategy's has one for each device
        setattr(copy.handle, _OUTDATED, _outdated_handles)
    return variable


def _is_outdated(concrete: Any) -> bool:
    checked = getattr(concrete, _CHECKED, 0)
    return checked < _outdated_handles and any(
        getattr(captured, _OUTDATED, 0) > checked for captured in concrete.captured_inputs
    )


def _finder(stock: Function) -> Function:
    """Wraps what looks a function's trace up in its cache, or else makes one."""

    def find(args: Any, kwargs: Any, options: Any) -> Any:
        if (cache := _compat.cache_of(options)) is None:
            return stock(args, kwargs, options)
        if (replacing := _caches.replacing) is not None:
            own = replacing.setdefault(cache, type(cache)())
            return stock(args, kwargs, _compat.with_cache(options, own))
        count = _outdated_handles  # before the trace, which may outdate what it captures
        if _is_outdated(concrete := stock(args, kwargs, options)):
            cache.clear()
            concrete = stock(args, kwargs, options)
        setattr(concrete, _CHECKED, count)
        return concrete

    return find


def _vectorizer(stock: Function) -> Function:
    """Lets a step know that it is in a map, which can convert neither its marks nor its loops."""

    def vectorize(*args: Any, **kwargs: Any) -> Any:
        if tracing.current is None:
            return stock(*args, **kwargs)
        vectorized.maps += 1
        try:
            with own_traces():
                return stock(*args, **kwargs)
        finally:
            vectorized.maps -= 1

    return vectorize


def _registrar(stock: Function) -> Function:
    def register(registration: Any, gradient: Function) -> Any:
        is_in_step = tracing.current is not None and _caches.replacing is not None
        if is_in_step and (name := _compat.custom_gradient_name(registration)):
            _caches.gradients.append(name)
        return stock(registration, gradient)

    return register


PATCHES = (
    Patch(*_compat.FIND_TRACE, _finder),
    Patch(*_compat.VECTORIZE, _vectorizer),
    Patch(*_compat.REGISTER_GRADIENT, _registrar),
)
