"""Differentiates each distinct op of a step once.

JAX derives an op's forward and linear parts from its JVP rule each time that it meets the op. A
deep model's blocks have the same ops on the same shapes, so the first block's parts serve them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun, jaxprs_in_params

from ...patching import Patch
from ..aliases import Function, Tensor
from ..protocols import tracing
from ..xla import _compat

# An op's parameters by name. The type tells 1 from 1.0 and from True.
_Params = tuple[tuple[str, Any, type], ...]
# The rules of other primitives may be a user's, and depend on more than their arguments.
_BUILT_IN = frozenset(x for x in vars(jax.lax).values() if isinstance(x, Primitive))


def _reusing(stock: Function) -> Function:
    def rule(
        primitive: Primitive, is_vjp: bool, nonzeros: Sequence[bool], *given: Tensor, **params: Any
    ) -> Any:
        key = tuple((name, value, type(value)) for name, value in params.items())
        is_plain = primitive in _BUILT_IN and not any(jaxprs_in_params(params))
        if tracing.current is None or not is_plain or not _is_hashable(key):
            return stock(primitive, is_vjp, nonzeros, *given, **params)
        kinds = tuple(map(jax.typeof, given))
        return _traced(stock, (primitive, is_vjp, tuple(nonzeros)), kinds, key)(given)

    return rule


@_compat.cached_for_traces
def _traced(rule: Function, first: Sequence[Any], kinds: Sequence[Any], key: _Params) -> Function:
    """Trace JAX's `rule` on operands of these `kinds`, and return a function that replays it.

    The rule gives the op's results, which have gradients, the residuals, and the linear part as a
    function of residuals and tangents. That function holds no value of the trace.
    """
    params, static = {name: value for name, value, _ in key}, list[Any]()

    def forward(*given: Tensor) -> Any:
        results, nonzeros, *residuals, linear = rule(*first, *given, **params)
        static[:] = nonzeros, linear
        return results, residuals

    graph, shapes = jax.make_jaxpr(forward, return_shape=True)(*kinds)
    function, tree, (nonzeros, linear) = jaxpr_as_fun(graph), jax.tree.structure(shapes), static

    def replay(given: Sequence[Tensor]) -> Any:
        results, residuals = tree.unflatten(function(*given))
        return results, nonzeros, *residuals, linear

    return replay


def _is_hashable(key: _Params) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


PATCHES = (Patch(*_compat.LINEARIZE_RULE, _reusing),)
