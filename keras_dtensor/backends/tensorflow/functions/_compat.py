"""The private parts of TensorFlow's tracing. `tests/training/test_helpers.py` has the contracts."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.framework import ops
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

# Every call of a `tf.function` gets its trace here, from its arguments and some options.
FIND_TRACE = tracing_compilation, "_maybe_define_function"
# Every `tf.vectorized_map` traces and converts its body here.
VECTORIZE = parallel_for, "_pfor_impl"
# Every call of a `tf.custom_gradient` in a graph leaves its gradient here, under a new name.
REGISTER_GRADIENT = ops.RegisterGradient, "__call__"


def custom_gradient_name(registration: Any) -> str | None:
    name = registration._op_type
    return name if name.startswith("CustomGradient-") else None


def forget_gradient(name: str) -> None:
    del ops.gradient_registry._registry[name]


def cache_of(options: Any) -> Any:
    return options.function_cache


def with_cache(options: Any, cache: Any) -> Any:
    return dataclasses.replace(options, function_cache=cache)
