"""Marks on layers' outputs, and the recomputation between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..passes import remat
from ..xla.arrays import devices

# The primitives that only call a jaxpr. From JAX 0.11 on, "closed_call" is "eval_jaxpr".
CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")

mark = Primitive("keras_dtensor_mark")
mark.def_impl(lambda x, note: x)
mark.def_abstract_eval(lambda x, note: x)
ad.deflinear2(mark, lambda x, _, note: [mark.bind(x, note=note._replace(backward=True))])
batching.defvectorized(mark)
mlir.register_lowering(mark, lambda _, x, note: [x])


def evaluate(graph: Any, arguments: Sequence[Any]) -> list[Any]:
    """Call a closed jaxpr, recomputing between any marks that it has."""
    jaxpr = graph.jaxpr
    if not any(equation.primitive is mark for equation in jaxpr.eqns):
        return jaxpr_as_fun(graph)(*arguments)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*graph.consts, *arguments], strict=True))
    steps = [
        remat.Op(
            equation,
            [v for v in equation.invars if not isinstance(v, Literal)],
            equation.outvars,
            not equation.effects,
            equation.params["note"] if equation.primitive is mark else None,
        )
        for equation in jaxpr.eqns
    ]
    barrier, is_accelerator = jax.lax.optimization_barrier, devices()[0].platform != "cpu"
    remat.run(steps, values, _in_its_scope, barrier, in_turn=True, limits_prefetch=is_accelerator)
    return [v.val if isinstance(v, Literal) else values[v] for v in jaxpr.outvars]


def _in_its_scope(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    """So that the compiled program still names the layer."""
    source = equation.source_info
    stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=stack):
        return apply(equation, inputs)


def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    supply, primitive = iter(inputs), equation.primitive
    given = [v.val if isinstance(v, Literal) else next(supply) for v in equation.invars]
    with equation.ctx.manager:
        results = primitive.bind(*given, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
