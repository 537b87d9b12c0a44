"""Splits a train step at its optimizers: first the gradients, and then the update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras

from .. import _compat
from ..backends.aliases import Tensor
from ..backends.protocols import Trace
from ..context import Interceptor, Update


class HeldUpdates(Interceptor):
    """Takes the gradients in the optimizers' place, so that a step leaves the weights as they are.

    It comes first among the interceptors. The step can then be repeated, as micro-batches need, or
    go without any update, as the planner's trace does.
    """

    per_device = True

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._held: list[Update] = []

    def end(self) -> None:
        self._held.clear()

    def update(self, trace: Trace, apply: Callable[[Update], Any], update: Update) -> Any:
        optimizer, gradients, weights, state = update
        if weights is None or state is not None:
            known = _compat.optimized_variables(optimizer)
            weights = known if optimizer.built else self._model.trainable_variables
        self._held.append(Update(optimizer, list(gradients), list(weights), state))
        return None if state is None else (update.weights, state)

    def take(self) -> list[Update]:
        """The updates held since the last time. Their `weights` are variables."""
        held, self._held = self._held, []
        return held


def apply(update: Update, gradients: Sequence[Tensor]) -> None:
    """Make an update that was held, with these gradients."""
    optimizer, weights = update.optimizer, update.weights or []
    if update.state is None:
        optimizer.apply(gradients, weights)
        return
    state, values = ([v.value for v in group] for group in (optimizer.variables, weights))
    new = optimizer.stateless_apply(state, gradients, values)
    pairs = zip((*weights, *optimizer.variables), (*values, *state), strict=True)
    for (variable, old), value in zip(pairs, (*new[0], *new[1]), strict=True):
        if value is not old:
            variable.assign(value)
