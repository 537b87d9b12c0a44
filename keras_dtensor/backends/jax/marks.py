"""Marks on layers' outputs, and the recomputation between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from ..passes import placeholders, remat, tags
from ..passes.graph import Note
from ..xla.arrays import devices

# The primitives that only call a jaxpr. From JAX 0.11 on, "closed_call" is "eval_jaxpr".
_PLAIN_CALLS = "jit", "closed_call", "eval_jaxpr"
CALLS = (*_PLAIN_CALLS, "remat2", "custom_jvp_call", "custom_vjp_call")


def _run(x: Any, note: Note) -> Any:
    placeholders.refuse(note)
    return x


mark = Primitive("keras_dtensor_mark")
mark.def_impl(_run)
mark.def_abstract_eval(lambda x, note: x)
ad.deflinear2(mark, lambda x, _, note: [mark.bind(x, note=note._replace(backward=True))])
batching.defvectorized(mark)
mlir.register_lowering(mark, lambda _, x, note: [_run(x, note)])


def evaluate(graph: Any, arguments: Sequence[Any]) -> list[Any]:
    """Call a closed jaxpr, recomputing between any marks that it has."""
    if any(map(_hides_marks, graph.jaxpr.eqns)):
        graph = jax.make_jaxpr(functools.partial(_inline, graph))(arguments)
    jaxpr = graph.jaxpr
    if not any(equation.primitive is mark for equation in jaxpr.eqns):
        return jaxpr_as_fun(graph)(*arguments)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*graph.consts, *arguments], strict=True))
    steps = [
        remat.Op(
            equation,
            variables_of(equation),
            equation.outvars,
            not equation.effects,
            equation.params["note"] if equation.primitive is mark else None,
            is_costly=_is_costly(equation),
        )
        for equation in jaxpr.eqns
    ]
    is_accelerator = devices()[0].platform != "cpu"
    remat.run(steps, values, _in_its_scope, _barrier, in_turn=True, limits_prefetch=is_accelerator)
    return [v.val if isinstance(v, Literal) else values[v] for v in jaxpr.outvars]


def _barrier(arrays: list[Any]) -> list[Any]:
    with jax.named_scope(tags.ORDERS):
        return jax.lax.optimization_barrier(arrays)


def _is_costly(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "dot_general":
        summed, shape = equation.params["dimension_numbers"][0][0], equation.invars[0].aval.shape
        return math.prod(shape[d] for d in summed) > remat.CHEAP_TERMS
    if name in ("conv_general_dilated", "pallas_call") or name.startswith("dot_product_attention"):
        return True
    inner = (x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return any(
        _is_costly(x) or (name == "while" and x.primitive.name == "dot_general") for x in inner
    )


def _hides_marks(equation: Any) -> bool:
    """Whether this is a call, such as of a user's `jax.jit`, that has marks inside."""
    if equation.primitive.name not in _PLAIN_CALLS:
        return False
    body = next(jaxprs_in_params(equation.params))
    return any(inner.primitive is mark or _hides_marks(inner) for inner in body.eqns)


def _inline(graph: Any, arguments: Sequence[Any]) -> list[Any]:
    """Call a jaxpr, and open the calls that hide marks."""
    jaxpr, given = getattr(graph, "jaxpr", graph), [*getattr(graph, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        with _scope_of(equation):
            if _hides_marks(equation):
                results: Sequence[Any] = _inline(body_of(equation), read(equation.invars))
            else:
                results = apply(equation, read(variables_of(equation)))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def body_of(call: Any) -> Any:
    return call.params.get("jaxpr") or call.params["call_jaxpr"]


def variables_of(equation: Any) -> list[Any]:
    return [v for v in equation.invars if not isinstance(v, Literal)]


def _scope_of(equation: Any) -> AbstractContextManager[None]:
    """Re-enter an equation's name scope, so that the compiled program still names its layer."""
    source = equation.source_info
    stack = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=stack)


def _in_its_scope(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    with _scope_of(equation):
        return apply(equation, inputs)


def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    supply, primitive = iter(inputs), equation.primitive
    given = [v.val if isinstance(v, Literal) else next(supply) for v in equation.invars]
    with equation.ctx.manager:
        results = primitive.bind(*given, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
