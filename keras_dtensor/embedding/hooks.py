"""Lets a model's optimizer hold the slots of tables, and update their rows."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras

from .. import _compat
from ..backends.protocols import tracing
from ..integration.patches import Function, patch
from ..variables.tables import SLOT_OF
from . import optimizers, updates
from .stacks import ANCHOR_OF


class _Applying(threading.local):
    on = False


_applying = _Applying()


def install() -> None:
    """Before the other hooks, so that the planner's traces stop short of these."""
    patch(keras.Optimizer, "build", _builder)
    for kind in (keras.Optimizer, keras.optimizers.LossScaleOptimizer):
        patch(kind, "apply", _updater)
        patch(kind, "stateless_apply", _stateless_updater)


def _builder(stock: Function) -> Function:
    def build(self: keras.Optimizer, variables: Any) -> None:
        if not isinstance(self, keras.optimizers.LossScaleOptimizer):
            for tables in filter(None, (getattr(v, ANCHOR_OF, None) for v in variables)):
                for stack in tables.stacks.values():
                    if stack.optimizer is None:
                        optimizers.add_slots(self, stack.variable)
        stock(self, variables)

    return build


def _is_due() -> bool:
    """Whether the trace has looked rows up, and this is not a wrapped optimizer's call."""
    return bool(tracing.current and tracing.current.effects.notes) and not _applying.on


@contextlib.contextmanager
def _outermost() -> Iterator[Any]:
    _applying.on = True
    try:
        yield tracing.current
    finally:
        _applying.on = False


def _updater(stock: Function) -> Function:
    def apply(self: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        if not _is_due() or (trainable_variables is None and not self.built):
            return stock(self, grads, trainable_variables)
        given = trainable_variables
        grads, weights = list(grads), _compat.optimized_variables(self) if given is None else given
        weights = list(weights)
        with _outermost() as trace:
            if not self.built:
                self.build(weights)
            updates.with_model(trace, self, grads, weights)
            return stock(self, grads, weights)

    return apply


def _stateless_updater(stock: Function) -> Function:
    def stateless_apply(
        self: keras.Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if not _is_due() or not self.built:
            return stock(self, optimizer_variables, grads, trainable_variables)
        state = list(zip(self.variables, optimizer_variables, strict=True))
        with _outermost() as trace:
            with keras.StatelessScope(state):
                updates.with_model(trace, self, grads, _compat.optimized_variables(self))
            weights, new = stock(self, optimizer_variables, grads, trainable_variables)
        # Loss scaling passes every slot through a branch, which would count as a new value.
        pairs = zip(state, new, strict=True)
        return weights, [old if hasattr(v, SLOT_OF) else value for (v, old), value in pairs]

    return stateless_apply
