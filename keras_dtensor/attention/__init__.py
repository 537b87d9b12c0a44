"""Computes `keras.ops.dot_product_attention` in a step, without an array of all the scores.

The algorithm is FlashAttention: scores are computed a block at a time with an online softmax, and
computed again in the backward pass. If the sequence is split over devices, Ulysses (an all-to-all
from tokens to heads) and ring attention bring each query its keys. `Attentions.attend` chooses:

| Module | Job |
|---|---|
| `masks`, `parts` | Recognise the dense mask as a formula, and as causal, window and padding |
| `fused`, `first_use` | Call cuDNN's kernel, after checking it once against `dense` |
| `blockwise` | FlashAttention in Keras's ops, for what the kernel can't take |
| `per_device` | Run either on each device's own rows and heads |
| `split`, `load_balancing` | Ulysses, and ring attention with the blockwise loop |
| `fused_ring` | Ring attention with cuDNN's kernels |
| `placeholder` | What the planner sees instead |
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import _compat, backends, context, shortcuts
from ..backends import attention as kernels
from ..backends import scopes
from ..backends.aliases import Function, Tensor
from ..backends.grids import Names
from ..backends.passes import tags
from ..backends.passes.remat import CATCH_UP
from ..backends.protocols import Trace, tracing
from ..parallel.context import Split
from ..sharding import Plan
from ..sharding.compiled import Attention, SplitAttention
from . import blockwise, dense, first_use, fused, fused_ring, masks, parts, per_device, placeholder
from .blockwise import Scoring
from .masks import Mask
from .split import Exchange

# With fewer queries or keys than this, all the scores at once are small, and faster.
LONG = 512


def wrapper(stock: Function) -> Function:
    """Wrap the backend's `dot_product_attention`, so that a step's `Attentions` gets each call."""
    signature = inspect.signature(stock)

    def dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        found, trace = context.find(Attentions), tracing.current
        if found is None or trace is None or _compat.in_symbolic_scope():
            return stock(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return found.attend(trace, stock, call.arguments)

    return dot_product_attention


class Attentions(shortcuts.Shortcuts):
    """Chooses how each attention call is computed, and records that for the plan.

    In the planner's trace there is no `plan`, and a placeholder is computed instead.
    """

    def __init__(self, engine: str, plan: Plan | None = None, is_off: bool = False) -> None:
        super().__init__(engine, is_off)
        self._plan = plan
        # Whether attention is recognised where it is written with products and a softmax.
        self.reads_products = True
        self.calls: list[Attention] = []
        self.splits: list[SplitAttention] = []

    def begin(self) -> None:
        super().begin()
        self.calls, self.splits = [], []

    def attend(self, trace: Trace, stock: Function, given: dict[str, Any]) -> Tensor:
        """Compute one call with the arguments `given`, or leave it to Keras's `stock` function."""
        operands = [ops.convert_to_tensor(given[name]) for name in ("query", "key", "value")]
        dtype = keras.backend.result_type(*(x.dtype for x in operands))
        query, key, value = operands = [ops.cast(x, dtype) for x in operands]
        if (mask := given["mask"]) is not None:
            is_array = isinstance(mask, np.ndarray)  # which a conversion would hide in the trace
            mask = kernels.current().value(mask if is_array else ops.convert_to_tensor(mask))
        if (bias := given["bias"]) is not None:
            bias = ops.convert_to_tensor(bias, dtype)
        scale, cap, flash = given["scale"], given["attn_logits_soft_cap"], given["flash_attention"]
        # Keras's kernel on TPUs is causal when it has no mask, and can't be split.
        is_tpu = backends.current().device_kind() == "tpu"
        if is_tpu or kernels.current().must_avoid_fused(query.shape[-1]):
            flash = given["flash_attention"] = False
        has_kernel = flash is not False and _compat.can_fuse_attention(query, key, value, bias)

        def is_sound(**features: bool) -> bool:
            """Check this variant of the kernel, unless the trace is the planner's.

            That trace never runs, and may be made by one process alone.
            """
            sizes = query.shape[3], max(query.shape[2] // key.shape[2], 1)
            variant = first_use.Variant(dtype, *sizes, bias=bias is not None, **features)
            return self._plan is None or first_use.is_sound(variant)

        def keras_may_fuse() -> bool:
            causal = bool(given["is_causal"])
            return has_kernel and is_sound(causal=causal, dense_mask=mask is not None)

        def plain(why: str) -> Tensor:
            """Leave the call to Keras, and record why."""
            if has_kernel and not keras_may_fuse():
                given["flash_attention"] = False
            shown = "dense" if mask else "causal" if given["is_causal"] else "none"
            self._record("fused" if keras_may_fuse() else "plain", shown, why)
            if len(query.shape) == 4 and self._is_split(query):
                self.splits.append(SplitAttention(shortcuts.caller(), "the compiler's own choice"))
            return stock(**given) if cap is None else _with_soft_cap(operands, bias, given)

        if why := self.why_plain() or _obstacle(operands, mask, bias, flash and not has_kernel):
            return plain(why)
        (rows, queries, heads, width), keys = query.shape, key.shape[1]
        if min(queries, keys) < LONG and cap is None:
            return plain("the sequence is short")
        if bias is not None and len(bias.shape) < 4:
            bias = ops.reshape(bias, (1, 1, 1, 1, *bias.shape)[-4:])
        formula = masks.recognise(mask, given["is_causal"], (rows, heads, queries, keys))
        if formula.is_dense and keras_may_fuse():
            return plain("the mask was not recognised")
        found = parts.of(formula, queries, keys)
        is_fused = has_kernel and fused.takes(found, queries, keys, bias is not None)
        exchange = None
        if self._plan and self._is_split(query) and keys > 1:
            exchange = Exchange.of(trace, self._plan, heads)
            self.splits.append(SplitAttention(shortcuts.caller(), str(exchange)))
        is_ring = exchange is not None and exchange.ring_size > 1
        if is_ring:
            is_fused &= bias is None and kernels.per_device_batch(rows) is not None
        shown, why = str(found), ""
        if is_fused:
            is_padded = is_ring or any(term.shape[masks.KEYS] > 1 for term in found.vectors)
            band = {"causal": found.after == 0, "window": found.before is not None}
            is_fused = is_sound(**band, lengths=is_padded, logsumexp=is_ring)
            why = "" if is_fused else "the kernel failed its check"
        if formula.is_dense:
            shown, why = "dense", "the mask was not recognised"
        if bias is not None:
            shown = "a bias" if shown == "none" else f"{shown}, a bias"
        self._record("fused" if is_fused else "blockwise", shown, why)
        self.is_taken |= self._plan is not None
        if scale is not None and not isinstance(scale, Real):
            query, scale = query * ops.cast(scale, dtype), 1
        scoring = Scoring(1 / math.sqrt(width) if scale is None else float(scale), cap)
        count = len(formula.tensors)

        def unpack(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor, Mask]:
            query, key, value, *rest = tensors
            own = ops.cast(rest[count], dtype) if rest[count:] else None
            return query, key, value, own, formula._replace(tensors=rest[:count])

        def compute(in_blocks: Function, kernel: Function, *tensors: Tensor) -> Tensor:
            own = unpack(tensors)
            loop = functools.partial(in_blocks, *own, scoring, self._retrace)
            return fused.attend(*own, found, scoring.scale, loop, kernel) if is_fused else loop()

        on_device = functools.partial(compute, blockwise.attend, kernels.current().fused)

        def attend_locally(*tensors: Tensor, head_axes: Names | None = None) -> Tensor:
            if self._plan is None:
                return placeholder.attend(trace, *unpack(tensors))
            head_dimensions = [2, 2, 2, *[masks.HEADS] * len(tensors[3:])]
            with scopes.current().named(tags.ROWS_APART):
                return per_device.run(on_device, tensors, head_dimensions, head_axes)

        tensors = [query, key, value, *formula.tensors]
        if bias is not None:  # the devices add up a shared one's gradients in the wider dtype
            wide = keras.backend.result_type(dtype, "float32")
            tensors.append(ops.cast(bias, wide) if bias.shape[0] < rows else bias)
        if exchange is None:
            return _as_one_batch(attend_locally, tensors)
        tensors[1:3] = map(exchange.enough_heads, tensors[1:3])
        if is_ring:
            kernel = functools.partial(fused_ring.attend, exchange, self._retrace)
            with scopes.current().named(tags.ROWS_APART):
                result = compute(exchange.in_blocks, kernel, *tensors)
        else:
            shared = [*map(exchange.to_heads, tensors[:3]), *map(exchange.like_scores, tensors[3:])]
            result = attend_locally(*shared, head_axes=exchange.head_axes)
            result = exchange.to_tokens(result, queries)
        # Or the feed-forward part's hidden units would be held through this backward pass.
        return trace.mark(result, CATCH_UP) if self._plan and self._plan.remat else result

    def _is_split(self, query: Tensor) -> bool:
        if self._plan is None or context.is_per_device():
            return False
        return Split.of(self._plan).takes(query.shape[1])

    def _record(self, kernel: str, mask: str, why: str) -> None:
        self.calls.append(Attention(shortcuts.caller(), kernel, mask, why))


def _with_soft_cap(operands: Sequence[Tensor], bias: Tensor, given: dict[str, Any]) -> Tensor:
    """Compute plain attention with a soft cap, which Keras applies only in its kernel for TPUs."""
    (query, key, value), mask, scale = operands, given["mask"], given["scale"]
    if given["is_causal"]:
        causal = ops.arange(key.shape[1]) <= ops.arange(query.shape[1])[:, None]
        mask = causal if mask is None else ops.logical_and(mask, causal)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return dense.attend(
        query, key, value, bias, mask, Scoring(scale, given["attn_logits_soft_cap"])
    )


def _as_one_batch(function: Function, tensors: Sequence[Tensor]) -> Tensor:
    """Call `function`. In vectorised per-device code, join the devices' rows into one batch for it.

    TensorFlow can't vectorise the loops, and JAX would make each step of them copy its arrays.
    """
    if not kernels.vectorized.outer:
        return function(*tensors)

    def on_stacks(*stacks: Tensor) -> Tensor:
        joined = (ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in stacks)
        return ops.reshape(function(*joined), stacks[0].shape)

    return kernels.current().on_stacks(on_stacks, *tensors)


def _obstacle(
    operands: list[Tensor], mask: kernels.Value | None, bias: Tensor, refused: bool
) -> str:
    """Return why a call is left to Keras, or "".

    That includes every call that Keras refuses, so that it raises its own errors.
    """
    query, key, value = shapes = [tuple(x.shape) for x in operands]
    if kernels.vectorized.outer and not kernels.current().reaches_stacks():
        return "it is nested within per-device code"
    if any(len(shape) != 4 or not all(shape) for shape in shapes) or key != value or refused:
        return "its operands are unusual"
    if (query[0], query[3]) != (key[0], key[3]) or query[2] % key[2]:
        return "its operands are unusual"

    def broadcasts(shape: Sequence[int]) -> bool:
        pairs = zip(reversed(shape), (key[1], query[1], query[2], query[0]), strict=False)
        return len(shape) <= 4 and all(n in (1, m) for n, m in pairs)

    if bias is not None and not broadcasts(tuple(bias.shape)):
        return "its bias is not of a known shape"
    if mask is not None and (mask.dtype != "bool" or not broadcasts(mask.shape)):
        return "its mask is not booleans of a known shape"
    return "" if keras.backend.is_float_dtype(operands[0].dtype) else "its operands are unusual"
