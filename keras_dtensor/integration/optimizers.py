"""The wrappers of `keras.Optimizer`, which hand its gradients and updates to the step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import keras

from .. import _compat, context
from ..backends.aliases import Function, Tensor
from ..context import Update
from ..variables.variable import is_sharded


def updater(stock: Function) -> Function:
    def apply(self: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        given = Update(self, grads, trainable_variables)
        return context.update(given, lambda u: stock(self, u.gradients, u.weights))

    return apply


def stateless_updater(stock: Function) -> Function:
    def stateless_apply(
        self: keras.Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        given = Update(self, grads, trainable_variables, optimizer_variables)
        return context.update(given, lambda u: stock(self, u.state, u.gradients, u.weights))

    return stateless_apply


def gradient_applier(stock: Function) -> Function:
    """Wraps the optimizer's method that receives the gradients with their weights."""

    def apply(self: keras.Optimizer, gradients: Sequence[Tensor], weights: Sequence[Any]) -> Any:
        return stock(self, list(map(context.gradient, weights, gradients)), weights)

    return apply


def key_finder(stock: Function) -> Function:
    # On TensorFlow, Keras would fetch the value only to read its id.
    def key(self: keras.Optimizer, variable: Any) -> Hashable:
        identity = variable.cell.identity if is_sharded(variable) else None
        if identity is None and _compat.is_valueless(variable):
            return _compat.valueless_key(variable)
        return stock(self, variable) if identity is None else identity.key

    return key
