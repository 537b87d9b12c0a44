"""The record of an op that the passes work on, whichever backend traced it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...sharding.sites import Devices
from .graph import Note

# The backend's own op, such as a jaxpr's equation or a `tf.Operation`. No pass looks inside it.
NativeOp: TypeAlias = Any
# Names a value of the traced step.
Key = Hashable


class Op(NamedTuple):
    native: NativeOp
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    # Whether it has no side effect, so that it may be repeated.
    pure: bool = True
    # Set on the marks to recompute between.
    note: Note | None = None
    # Those of the placement that it was traced in.
    devices: Devices | None = None
