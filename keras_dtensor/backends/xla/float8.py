"""Makes the products of Keras's float8 layers really float8, in a step that is lowered for GPUs.

Keras rounds each operand to float8, widens it, multiplies it by its scale, and takes a 16-bit
product. XLA drops that round trip as needless, rounding and all. Here the product takes the float8
values themselves, in both passes, and its result is scaled.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ... import cluster
from . import _compat, targets
from .arrays import devices

# Of the trial product, by its norm. The GPU sums in fewer bits than float32 has.
TOLERANCE = 0.02

_CONSTRAINT, _CONVERT = "sdy.sharding_constraint", "stablehlo.convert"
_MOVES = "stablehlo.transpose", "stablehlo.reshape", _CONSTRAINT
# As far as Keras's rounding lies from the value that it rounds.
_REACH = 8


class _Rounded(NamedTuple):
    """A product's operand as float8 `values` times a `scale`, followed by `moves`, last first."""

    values: Any
    scale: Any
    moves: Sequence[Any]


def apply(lowered: Any, is_allowed: bool) -> None:
    """Rewrite the products, or else keep XLA from dropping the rounding."""
    if not needs_help():
        return
    roundings = [x for x in _compat.operations(lowered, [_CONVERT]) if _is_float8(x.result)]
    if not roundings:
        return
    is_direct = is_allowed and has_products()
    with lowered.compiler_ir().context:
        for product in _compat.operations(lowered, ["stablehlo.dot_general", "stablehlo.dot"]):
            a, b = map(_rounded, product.operands)
            if a and b and is_direct:
                _multiply_directly(product, a, b)
        for rounding in roundings:
            _round_for_good(rounding)


def needs_help() -> bool:
    """XLA's compiler for CPUs keeps the rounding, and has no float8 products."""
    return devices()[0].platform == "gpu"


def has_products() -> bool:
    """Return whether the GPUs multiply float8, as Ada, Hopper and later ones do."""
    is_capable = getattr(*_compat.HAS_CAPABILITY)("8.9")
    return is_capable and (targets.current.get() is not None or _passes_trial())


@functools.cache
def _passes_trial() -> bool:
    """Check one product of each pair of types before its first use. All processes must agree."""
    fault = next(filter(None, cluster.exchange("the check of float8 products", _fault())), "")
    if fault:
        warnings.warn(
            f"float8 products failed their check: {fault}. Steps round to float8 and multiply in "
            "16 bits, which is slower, and gives the right numbers.",
            stacklevel=2,
        )
    return not fault


def _fault() -> str:
    drawn = np.random.default_rng(0).normal(size=(2, 128, 128))
    for kind in (jnp.float8_e4m3fn, jnp.float8_e5m2):
        a, b = drawn[0].astype(kind), drawn[1].astype(jnp.float8_e4m3fn)
        expected = a.astype("float32") @ b.astype("float32")
        try:
            actual = np.asarray(_product(a, b), "float32")
        except jax.errors.JaxRuntimeError as error:
            return f"one raised {error!s:.300}"
        if not (off := np.linalg.norm(actual - expected) / np.linalg.norm(expected)) <= TOLERANCE:
            return f"one is off by {off:.0%}"
    return ""


@jax.jit
def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.lax.dot(a, b, preferred_element_type=jnp.bfloat16)


def _is_float8(value: Any) -> bool:
    return isinstance(value.type.element_type, ir.Float8E4M3FNType | ir.Float8E5M2Type)


def _maker(value: Any) -> Any:
    return getattr(value.owner, "operation", None)  # an argument's owner is a block


def _name(value: Any) -> str:
    return "" if (maker := _maker(value)) is None else maker.name


def _rounded(operand: Any) -> _Rounded | None:
    moves = []
    while (name := _name(operand)) in (*_MOVES, _CONVERT):
        moves += [_maker(operand)] * (name != _CONVERT)
        operand = _maker(operand).operands[0]
        if not isinstance(operand.type.element_type, ir.FloatType):
            return None
    factors = list(_maker(operand).operands) if name == "stablehlo.multiply" else []
    for wide, scale in zip(factors, reversed(factors), strict=True):
        while _name(scale) in ("stablehlo.broadcast_in_dim", "stablehlo.reshape"):
            scale = _maker(scale).operands[0]
        if _name(wide) == _CONVERT and _is_float8(values := _maker(wide).operands[0]):
            return None if scale.type.shape else _Rounded(values, scale, moves)
    return None


def _multiply_directly(product: Any, *operands: _Rounded) -> None:
    kind, wide = product.result.type, ir.F32Type.get()
    with ir.InsertionPoint(product), product.location:
        new = product.clone()
        for position, (values, _, moves) in enumerate(operands):
            for move in reversed(moves):
                with ir.InsertionPoint(new):
                    values = _copy(move, values)
            new.operands[position] = values
        if isinstance(kind.element_type, ir.F16Type):  # which the unscaled sums would overflow
            new.result.set_type(_as(kind, wide))
        scales = (stablehlo.convert(_as(x.scale.type, wide), x.scale) for x in operands)
        scale = stablehlo.broadcast_in_dim(_as(kind, wide), stablehlo.multiply(*scales), [])
        scaled = stablehlo.multiply(stablehlo.convert(scale.type, new.result), scale)
        product.result.replace_all_uses_with(stablehlo.convert(kind, scaled))
    product.erase()


def _round_for_good(rounding: Any) -> None:
    """Put a barrier behind a rounding. If it rounds a gathered value, gather the rounded one.

    The values travel as bytes, since XLA would widen float8 for some collectives.
    """
    values, (split, whole) = rounding.result, _gather_before(rounding)
    uses = [(use.owner, use.operand_number) for use in values.uses]
    with ir.InsertionPoint.after(rounding), rounding.location:
        if whole is not None:
            whole.result.replace_all_uses_with(whole.operands[0])
            raw = stablehlo.bitcast_convert(
                _as(values.type, ir.IntegerType.get_unsigned(8)), values
            )
            values = stablehlo.bitcast_convert(values.type, _copy(whole, _copy(split, raw)))
        (values,) = stablehlo.OptimizationBarrierOp([values]).results
    for user, position in uses:
        user.operands[position] = values


def _gather_before(rounding: Any) -> tuple[Any, Any]:
    """Return the two sharding constraints between which a rounding's input is gathered, if any."""
    value, found = rounding.operands[0], []
    for _ in range(_REACH):
        if (maker := _maker(value)) is None:
            break
        found += [maker] * (maker.name == _CONSTRAINT)
        if len(found) == 2:
            return found[1], found[0]
        sources = [x for x in maker.operands if _name(x) != "stablehlo.broadcast_in_dim"]
        if maker.name == "stablehlo.optimization_barrier":
            sources = [maker.operands[value.result_number]]
        sources = [x for x in sources if x.type.shape == value.type.shape]
        if len(sources) != 1:
            break
        (value,) = sources
    return None, None


def _copy(op: Any, operand: Any) -> Any:
    """Apply an op that only moves values to another `operand`, which may have another type."""
    new = op.clone()
    new.operands[0] = operand
    new.result.set_type(_as(op.result.type, operand.type.element_type))
    return new.result


def _as(kind: Any, element: Any) -> Any:
    return ir.RankedTensorType.get(kind.shape, element)
