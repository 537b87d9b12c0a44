"""A sharding constraint that names axes but no mesh, for a step not yet cut into stages."""

from __future__ import annotations

import json
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...sharding import Axes
from ..protocols import FREE
from ..xla.constraints import CONSTRAINT_TARGET

constraint = Primitive("keras_dtensor_constraint")
constraint.def_impl(lambda x, axes: x)
constraint.def_abstract_eval(lambda x, axes: x)
ad.deflinear2(constraint, lambda x, _, axes: [constraint.bind(x, axes=axes)])


def _batched(arrays: Any, dimensions: Any, axes: Axes) -> Any:
    (x,), (at,) = arrays, dimensions
    return constraint.bind(x, axes=(*axes[:at], FREE, *axes[at:])), at


def _lower(context: Any, x: Any, axes: Axes) -> Any:
    return jax.ffi.ffi_lowering(CONSTRAINT_TARGET, backend_config=json.dumps(axes), api_version=2)(
        context, x
    )


batching.primitive_batchers[constraint] = _batched
mlir.register_lowering(constraint, _lower)
