"""Tells which op made a value, while the step is still being traced.

A tracer knows its equation, unless a derivative is being taken through it. For those, a step keeps
a record of the primitives that are bound.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive, jaxprs_in_params

from ...patching import Patch
from ..aliases import Function, Tensor
from ..attention import Origin
from ..xla import _compat
from .constraints import constraint
from .marks import mark

_NAMES = {
    **{name: name for name in ("abs", "add", "exp", "log", "tanh", "stop_gradient")},
    **{name: f"logical_{name}" for name in ("and", "or", "not")},
    "sub": "subtract",
    "mul": "multiply",
    "neg": "negative",
    "min": "minimum",
    "max": "maximum",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "convert_element_type": "cast",
    "reduce_max": "max",
    "concatenate": "concatenate",
}
_RESHAPES = "reshape", "squeeze", "copy", "sharding_constraint"


class _Bound(NamedTuple):
    """A primitive that was bound, in the form of an equation."""

    primitive: Any
    invars: Sequence[Tensor]
    outvars: Sequence[Tensor]
    params: dict[str, Any]


class _Records(threading.local):
    # By a tensor's id, what made it and which result it is. None outside a step.
    made: dict[int, tuple[_Bound, int]] | None = None


_records = _Records()
_softmax_p = Primitive("softmax")


def record(is_on: bool) -> None:
    _records.made = {} if is_on else None


def _binder(stock: Function) -> Function:
    def bind(self: Primitive, *args: Any, **params: Any) -> Any:
        result = stock(self, *args, **params)
        if (made := _records.made) is not None:
            results = result if self.multiple_results else [result]
            for position, x in enumerate(results):
                # A call may hand one of its arguments back.
                if _compat.has_gradient(x) and not any(x is given for given in args):
                    made[id(x)] = _Bound(self, args, results, params), position
        return result

    return bind


def _softmax(stock: Function) -> Function:
    def softmax(x: Tensor, axis: Any = -1, *args: Any, **kwargs: Any) -> Tensor:
        result = stock(x, axis, *args, **kwargs)
        if _records.made is not None and isinstance(axis, int) and not args and not kwargs:
            _records.made[id(result)] = _Bound(_softmax_p, [x], [result], {"axis": axis}), 0
        return result

    return softmax


PATCHES = Patch(Primitive, "bind", _binder), Patch(jax.nn, "softmax", _softmax)


class JaxValue:
    def __init__(self, aval: Any, tensor: Tensor, origin: Callable[[], Origin | None]) -> None:
        self.shape, self.dtype = tuple(aval.shape), str(aval.dtype)
        self.tensor, self._origin = tensor, origin

    def origin(self) -> Origin | None:
        return self._origin()


def value(tensor: Tensor) -> JaxValue:
    def origin() -> Origin | None:
        known = _compat.literal_of(tensor) if isinstance(tensor, jax.core.Tracer) else tensor
        if known is not None:
            return Origin("constant", (), np.asarray(known))
        if (made := (_records.made or {}).get(id(tensor)) or _compat.equation_of(tensor)) is None:
            return None
        equation, position = made
        return _origin(equation, list(map(value, equation.invars)), position)

    return JaxValue(jax.typeof(tensor), tensor, origin)


def _origin(equation: Any, inputs: Sequence[JaxValue], position: int) -> Origin | None:
    name, params = equation.primitive.name, equation.params
    if name == "jit" and (known := _called(params, inputs)):
        return known
    if name == "softmax":
        return Origin(name, inputs, params["axis"])
    if name == "div" and "float" in inputs[0].dtype:
        return Origin("divide", inputs)
    if name == "jit":
        return Origin("reshape", [_results(next(jaxprs_in_params(params)), inputs)[position]])
    if name in _NAMES:
        return Origin(_NAMES[name], inputs)
    if name == "select_n" and inputs[0].dtype == "bool":
        return Origin("where", [inputs[0], inputs[2], inputs[1]])
    if name == "iota":
        return Origin("iota", (), params["dimension"])
    if name == "cumsum" and not params["reverse"]:
        return Origin("cumsum", inputs, params["axis"])
    if name == "broadcast_in_dim":
        return Origin("spread", inputs, params["broadcast_dimensions"])
    if name == "transpose":
        return Origin("spread", inputs, np.argsort(params["permutation"]).tolist())
    is_whole = (
        name in ("slice", "dynamic_slice") and inputs[0].shape == equation.outvars[0].aval.shape
    )
    is_plain = name in _RESHAPES or equation.primitive in (mark, constraint)
    if is_whole or (is_plain and (name != "reshape" or params["dimensions"] is None)):
        return Origin("reshape", inputs[:1])
    if (
        name == "slice"
        and not any(params["start_indices"])
        and set(params["strides"] or [1]) == {1}
    ):
        return Origin("corner", inputs)
    return None


def _called(params: dict[str, Any], inputs: Sequence[JaxValue]) -> Origin | None:
    """Return the origin for a call of `jax.random.uniform` from 0 to 1, or of `jnp.take`."""
    jaxpr = next(jaxprs_in_params(params))
    if params["name"] == "_uniform" and len(inputs) == 3:
        key, is_plain = inputs[0], str(jaxpr.outvars[0].aval.dtype) == "float32"
        is_plain &= key.dtype == "key<fry>" and not key.shape and key.tensor is not None
        if is_plain and list(map(_number, inputs[1:])) == [0, 1]:
            return Origin("uniform", (), jax.random.key_data(key.tensor))
    if params["name"] == "_take" and len(inputs) == 2 and jaxpr.eqns[-1].primitive.name == "gather":
        gather = jaxpr.eqns[-1]
        is_first = gather.params["dimension_numbers"].start_index_map == (0,)
        is_plain = (
            gather.invars[0] is jaxpr.invars[0] and gather.params["mode"].name == "FILL_OR_DROP"
        )
        if is_first and is_plain and np.isnan(gather.params["fill_value"]):
            return Origin("take", inputs)
    return None


def _number(scalar: Any) -> Any:
    origin = scalar.origin()
    if origin and origin.op in ("cast", "reshape"):
        return _number(origin.inputs[0])
    return origin.detail.tolist() if origin and origin.op == "constant" else None


def _results(jaxpr: Any, inputs: Sequence[JaxValue]) -> list[JaxValue]:
    """Describe the outputs of a called function, such as `jnp.tril`, in terms of its inputs."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> JaxValue:
        if isinstance(variable, Literal):
            return value(np.asarray(variable.val, variable.aval.dtype))
        return known.get(variable) or JaxValue(variable.aval, None, lambda: None)

    def made_by(equation: Any, given: list[JaxValue], position: int) -> JaxValue:
        aval = equation.outvars[position].aval
        return JaxValue(aval, None, lambda: _origin(equation, given, position))

    for equation in jaxpr.eqns:
        given = list(map(read, equation.invars))
        known |= {v: made_by(equation, given, n) for n, v in enumerate(equation.outvars)}
    return list(map(read, jaxpr.outvars))
