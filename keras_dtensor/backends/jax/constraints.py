"""A pin that names axes but no mesh, for a step that has yet to be cut into stages."""

from __future__ import annotations

import json
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...sharding import Axes
from ..protocols import FREE
from ..xla.constraints import PIN_TARGET

pin = Primitive("keras_dtensor_pin")
pin.def_impl(lambda x, axes: x)
pin.def_abstract_eval(lambda x, axes: x)
ad.deflinear2(pin, lambda x, _, axes: [pin.bind(x, axes=axes)])


def _batched(arrays: Any, dimensions: Any, axes: Axes) -> Any:
    (x,), (at,) = arrays, dimensions
    return pin.bind(x, axes=(*axes[:at], FREE, *axes[at:])), at


def _lower(context: Any, x: Any, axes: Axes) -> Any:
    return jax.ffi.ffi_lowering(PIN_TARGET, backend_config=json.dumps(axes), api_version=2)(
        context, x
    )


batching.primitive_batchers[pin] = _batched
mlir.register_lowering(pin, _lower)
