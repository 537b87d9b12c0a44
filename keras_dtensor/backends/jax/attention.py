"""`Kernels` for JAX, which are cuDNN's and splash, and cuDNN's LSTM on each device's own rows.

Left to the partitioner, that LSTM would compute all rows on every device.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import rnn
from jax.extend.random import threefry2x32_p

from ...patching import Patch
from ..aliases import Function, Tensor, Tree
from ..attention import Band, Value, pad_rows, per_device_batch, vectorized
from ..protocols import tracing
from ..xla import _compat, manual, targets
from . import origins, stacked_values
from .tracer import JaxTrace

MASKED_SCORE = float(-0.7 * jnp.finfo("float32").max)
FUSED_CALLS: Sequence[tuple[Any, str]] = [(jax.nn, "dot_product_attention")]
MATMUL = jax.core.Tracer, "__matmul__"
record_origins = origins.record


def value(tensor: Tensor) -> Value:
    if not (isinstance(tensor, jax.core.Tracer) and reaches_stacks()):
        return origins.value(tensor)
    (stacks,) = vectorized.outer
    return stacked_values.Entry(stacks.across(origins.value, tensor), 0, stacks.own)


def reaches_stacks() -> bool:
    return len(vectorized.outer) == 1


def on_stacks(function: Function, *tensors: Tensor) -> Tensor:
    ((across, own, _),) = vectorized.outer
    if not any(map(_compat.is_differentiated_in_vmap, tensors)):
        return own(across(function, *tensors))

    # Or every device would run the backward pass of all, which cuDNN's kernel refuses.
    @jax.custom_vjp
    def entry(*given: Tensor) -> Tensor:
        return own(across(function, *given))

    def forward(*given: Tensor) -> tuple[Tensor, Function]:
        result, pull = across(functools.partial(jax.vjp, function), *given)
        return own(result), pull

    def backward(pull: Function, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(None if x.dtype == jax.float0 else own(x) for x in across(pull, upstream))

    entry.defvjp(forward, backward)
    return entry(*tensors)


def must_avoid_fused(width: int) -> bool:
    """Avoid the kernel if it is turned off, lacks this width, or is in a pipeline of placements.

    Among placed layers the kernel is a callback to the partitioner, which a pipeline can't cut.
    """
    if not isinstance(trace := tracing.current, JaxTrace):
        return False
    batch = trace.batch
    is_pipelined_by_hand = bool(batch.anchored and batch.stages and batch.stages.is_pipelined)
    return not batch.takes_kernels or is_pipelined_by_hand or _is_too_wide(width)


def _is_too_wide(width: int) -> bool:
    """Return whether these are heads that JAX accepts on Blackwell, but cuDNN can't train.

    cuDNN has a backward kernel for them from 9.23 on.
    """
    is_blackwell, version = (getattr(*x) for x in (_compat.HAS_CAPABILITY, _compat.CUDNN_VERSION))
    return width > 128 and is_blackwell("10.0") and version() < 92300


def runs_on_accelerator() -> bool:
    return targets.current.get() is None and jax.local_devices()[0].platform != "cpu"


def with_gradients(function: Function, operands: Tree, upstream: Tensor) -> list[Tensor]:
    def both(operands: Tree, upstream: Tensor) -> list[Tensor]:
        result, pull = jax.vjp(function, *operands)
        return [result, *pull(upstream.astype(result.dtype))]

    return jax.jit(both)(operands, upstream)


def fused(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **options)


def fused_forward(
    band: Band, query_ends: Tensor, key_ends: Tensor, *given: Tensor, bias: Tensor = None
) -> Tree:
    result, logsumexp = _compat.cudnn_attention(*band, (query_ends, key_ends), *given, bias)
    return result, logsumexp.swapaxes(1, 2)[..., None]


def fused_backward(
    band: Band, query_ends: Tensor, key_ends: Tensor, *given: Tensor, bias: Tensor = None
) -> Tree:
    *operands, result, logsumexp, upstream = given
    kept = logsumexp[..., 0].swapaxes(1, 2), result
    return _compat.cudnn_gradients(*band, (query_ends, key_ends), operands, kept, upstream, bias)


def fused_packed(band: Band, lengths: Tensor, offsets: Tensor, *given: Tensor) -> Tensor:
    return _compat.cudnn_packed(*band, lengths, offsets, *given)


def has_one_device() -> bool:
    trace = tracing.current
    return isinstance(trace, JaxTrace) and trace.batch.mesh.size == 1 and not trace.batch.anchored


def takes_offsets() -> bool:
    """cuDNN's packed layout needs Hopper. JAX joins all rows' offsets, so they can't be cut."""
    is_cut = isinstance(trace := tracing.current, JaxTrace) and trace.batch.cut is not None
    return not is_cut and getattr(*_compat.HAS_CAPABILITY)("9.0")


def has_splash() -> bool:
    """Exact micro-batches have no rule for the splash kernel's call."""
    is_cut = isinstance(trace := tracing.current, JaxTrace) and trace.batch.cut is not None
    return not is_cut and jax.devices()[0].platform == "tpu"


def splash(*given: Any) -> Tensor:
    from . import splash_kernel  # Pallas is slow to import

    return splash_kernel.attend(*given)


def uniform(*given: Tensor, columns: int, dtype: str) -> Tensor:
    """Hash each entry's 64-bit index, and make a float of the result as `jax.random` does."""
    first, second, row, column = jnp.broadcast_arrays(*given)
    (high, low), half = divmod(columns, 2**16), jnp.uint32(0xFFFF)
    middle = (row >> 16) * low + ((row & half) * low >> 16)
    carried = (row & half) * high + (middle & half)
    upper = (row >> 16) * high + (middle >> 16) + (carried >> 16)
    lower = row * jnp.uint32(columns) + column
    words = threefry2x32_p.bind(first, second, upper + (lower < column), lower)
    return jax.lax.bitcast_convert_type((words[0] ^ words[1]) >> 9 | 0x3F800000, "float32") - 1


def _lstm(stock: Function) -> Function:
    """Wrap `jax.experimental.rnn.lstm`, so that each device runs it on its own rows."""

    def lstm(
        x: Tensor,
        h_0: Tensor,
        c_0: Tensor,
        weights: Tensor,
        seq_lengths: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        step = trace.batch if isinstance(trace := tracing.current, JaxTrace) else None
        if step and (step.cut or not step.takes_kernels):
            raise RuntimeError("this step can't use cuDNN's LSTM")  # Keras then takes its own loop
        if targets.current.get() and jax.local_devices()[0].platform != "gpu":
            reason = "cuDNN can't size an LSTM's memory without a GPU"
            warnings.warn(f"{reason}, so compile_for counts Keras's own loop.", stacklevel=2)
            raise RuntimeError(reason)  # which sends Keras there
        if (batch := per_device_batch(rows := len(x))) is None:
            return stock(x, h_0, c_0, weights, seq_lengths, *args, **kwargs)

        # The states have their rows second.
        def on_device(x: Tensor, h: Tensor, c: Tensor, lengths: Tensor, w: Tensor) -> Any:
            y, h, c = stock(x, h.swapaxes(0, 1), c.swapaxes(0, 1), w, lengths, *args, **kwargs)
            return y, h.swapaxes(0, 1), c.swapaxes(0, 1)

        split = (batch.axes or None,)
        given = (
            pad_rows(a, batch) for a in (x, h_0.swapaxes(0, 1), c_0.swapaxes(0, 1), seq_lengths)
        )
        y, h, c = manual.shard_map(on_device, batch.mesh, [*[split] * 4, ()], split)(
            *given, weights
        )
        return y[:rows], h[:rows].swapaxes(0, 1), c[:rows].swapaxes(0, 1)

    return lstm


PATCHES = (Patch(rnn, "lstm", _lstm), *origins.PATCHES)
