"""Tags the ops of a placement while a step is traced, so that it can be cut into stages."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ..backends import scopes as backend_scopes
from ..backends.passes import tags
from ..sharding.sites import Devices

T = TypeVar("T")


class _Placed(BaseException):
    """Ends a trace that meets a placement. Keras would reword an ordinary exception."""


class _Step(threading.local):
    # None while no step is being compiled.
    in_stages: bool | None = None


_step = _Step()


def compiled(compile_step: Callable[[bool], T], in_stages: bool) -> T:
    """`compile_step(in_stages)`, or `compile_step(True)` if its trace opens a placement."""
    outer, _step.in_stages = _step.in_stages, in_stages
    try:
        with contextlib.suppress(_Placed):
            return compile_step(in_stages)
        _step.in_stages = True
        return compile_step(True)
    finally:
        _step.in_stages = outer


def tagged(devices: Devices | None) -> AbstractContextManager[Any]:
    """The ops traced inside belong to `devices`."""
    if devices and _step.in_stages is False:
        raise _Placed
    if devices is None or not _step.in_stages:
        return contextlib.nullcontext()
    return backend_scopes.current().named(tags.name(devices))
