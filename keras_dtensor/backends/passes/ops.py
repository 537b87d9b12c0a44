"""The record of an op that the passes work on, and tables of rules for ops, for both backends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...sharding.sites import Devices
from ..aliases import Function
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
    # Whether it is attention or a large product, which selective recomputation does not repeat.
    is_costly: bool = False


class Rules(dict[str, Function]):
    """A function for each kind of op, by the backend's name for that kind."""

    def add(self, kinds: str) -> Callable[[Function], Function]:
        """Return a decorator that registers a rule for `kinds`, which spaces separate."""

        def register(rule: Function) -> Function:
            self.update(dict.fromkeys(kinds.split(), rule))
            return rule

        return register
