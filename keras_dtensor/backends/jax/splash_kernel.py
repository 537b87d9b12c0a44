"""Calls JAX's splash attention, the FlashAttention kernel for TPUs, on one device's rows."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from ..aliases import Tensor

# The kernel takes tokens and widths in multiples of the first, and blocks of up to the second.
LANES, LARGEST_BLOCK = 128, 512
_BLOCKS = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"


def is_interpreted() -> bool:
    """Without a TPU, Pallas can still run the kernel's own code, slowly."""
    return jax.local_devices()[0].platform != "tpu"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_ids: Tensor,
    key_ids: Tensor,
    scale: float,
    soft_cap: float | None,
    window: tuple[int | None, int | None],
) -> Tensor:
    """Act as `Kernels.splash`. The ids are -1 or more."""
    _, queries, heads, width = query.shape
    operands = [_aligned(_aligned(x, 1), 3).swapaxes(1, 2) for x in (query * scale, key, value)]
    ids = splash.SegmentIds(_aligned(query_ids, 1, -2), _aligned(key_ids, 1, -2))
    shape = ids.q.shape[1], ids.kv.shape[1]
    mask = splash.FullMask(shape) if window == (None, None) else splash.LocalMask(shape, window, 0)
    size = math.gcd(*shape, LARGEST_BLOCK)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**{f"block_{name}": size for name in _BLOCKS}),
        attn_logits_soft_cap=soft_cap,
        interpret=is_interpreted(),
    )
    return jax.vmap(kernel)(*operands, ids).swapaxes(1, 2)[:, :queries, :, :width]


def _aligned(array: Tensor, dimension: int, fill: int = 0) -> Tensor:
    widths = [(0, -size % LANES if d == dimension else 0) for d, size in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill)
