"""Tells which op made a value of vectorised code. JAX has only recorded those on the stacks."""

from __future__ import annotations

import jax.numpy as jnp

from ..aliases import Function, Tensor
from ..attention import Origin, Value


class Entry:
    """One device's part of `stack`, whose dimension `at` is for the devices."""

    def __init__(self, stack: Value, at: int, own: Function) -> None:
        self._stack, self._at, self._own = stack, at, own
        self.shape, self.dtype = (*stack.shape[:at], *stack.shape[at + 1 :]), stack.dtype
        self.tensor: Tensor = None
        if stack.tensor is not None:
            first = jnp.moveaxis(stack.tensor, at, 0)
            self.tensor = first[0] if len(first) == 1 else own(first)

    def origin(self) -> Origin | None:
        stack, at = self._stack, self._at
        if stack.shape[at] == 1:  # all the devices have the same
            return Origin("reshape", [stack])
        if (found := stack.origin()) is None or found.op in ("constant", "band"):
            return None
        op, inputs, detail = found
        if op == "spread":
            places = list(detail)
            source = self._of(inputs[0], places.index(at)) if at in places else inputs[0]
            return Origin(op, [source], [d - (d > at) for d in places if d != at])
        if op == "reshape":
            old, new = ([d for d, n in enumerate(x.shape) if n != 1] for x in (inputs[0], stack))
            if [inputs[0].shape[d] for d in old] != [stack.shape[d] for d in new]:
                return None
            return Origin(op, [self._of(inputs[0], old[new.index(at)])])
        if op in ("iota", "cumsum"):
            if detail == at:
                return None
            detail -= detail > at
        # The operands of an elementwise op are scalars, or have its rank.
        return Origin(op, [self._of(x, at) if x.shape else x for x in inputs], detail)

    def _of(self, stack: Value, at: int) -> Entry:
        return Entry(stack, at, self._own)
