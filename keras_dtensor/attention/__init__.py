"""Computes attention in a step, without an array of all the scores.

The algorithm is FlashAttention: scores are computed a block at a time with an online softmax, and
computed again in the backward pass. If the sequence is split over devices, Ulysses (an all-to-all
from tokens to heads) and ring attention bring each query its keys. `Attentions` chooses:

| Module | Job |
|---|---|
| `hooks` | Sends `keras.ops.dot_product_attention` and the model's products here |
| `written`, `products`, `formulas` | Recognise attention by products and a softmax |
| `calls` | One call, however it was written |
| `masks`, `reading`, `parts` | Recognise a mask as a formula, and as band and padding |
| `packed`, `padding` | Keep packed documents apart, and find where the padding lies |
| `fused`, `tiles`, `first_use` | Call a kernel, after checking it once against `dense` |
| `blockwise`, `blocks` | FlashAttention in Keras's ops, for what a kernel can't take |
| `per_device` | Run either on each device's own rows and heads |
| `split`, `load_balancing` | Ulysses, and ring attention with the blockwise loop |
| `fused_ring` | Ring attention with cuDNN's kernels |
| `placeholder` | What the planner sees instead |
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import _compat, backends, context, patching, shortcuts
from ..backends import attention as kernels
from ..backends import scopes
from ..backends.aliases import Function, Tensor
from ..backends.grids import Names
from ..backends.passes import tags
from ..backends.passes.remat import CATCH_UP
from ..backends.protocols import Trace
from ..documents import Documents
from ..parallel.context import Split
from ..sharding import Plan
from ..sharding.compiled import Attention, SplitAttention
from . import (
    blocks,
    blockwise,
    dense,
    first_use,
    fused,
    fused_ring,
    masks,
    packed,
    padding,
    parts,
    per_device,
    placeholder,
    reading,
    written,
)
from .calls import Call, Scoring
from .products import Product
from .split import Exchange

__all__ = ["Attentions", "blocks"]

# With fewer queries or keys than this, all the scores at once are small, and faster.
LONG = 512
# On an accelerator the blockwise loop is slower than a model's own products, so it replaces them
# only from this many times `LONG` on, where the memory matters.
LONGER = 4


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
        # The products so far, by their results' ids. Holding a result keeps its id from reuse.
        self._products: dict[int, tuple[Tensor, Product]] = {}
        self._is_attending = False

    def begin(self) -> None:
        super().begin()
        self.calls, self.splits = [], []
        kernels.current().record_origins(True)

    def end(self) -> None:
        self._products.clear()
        kernels.current().record_origins(False)

    def attend(self, trace: Trace, stock: Function, given: dict[str, Any]) -> Tensor:
        """Compute `dot_product_attention` with the arguments `given`, or leave it to `stock`."""
        operands = [ops.convert_to_tensor(given[name]) for name in ("query", "key", "value")]
        dtype = keras.backend.result_type(*(x.dtype for x in operands))
        query, key, value = operands = [ops.cast(x, dtype) for x in operands]
        if (mask := given["mask"]) is not None:
            is_array = isinstance(mask, np.ndarray)  # which a conversion would hide in the trace
            mask = kernels.current().value(mask if is_array else ops.convert_to_tensor(mask))
        if (bias := given["bias"]) is not None:
            bias = ops.convert_to_tensor(bias, dtype)
        scale, cap, flash = given["scale"], given["attn_logits_soft_cap"], given["flash_attention"]
        has_kernel = flash is not False and _has_kernel(query, key, value, bias)
        # Keras's own kernel on TPUs is causal when it has no mask, and can't be split.
        is_tpu = backends.current().device_kind() == "tpu"
        if is_tpu or kernels.current().must_avoid_fused(query.shape[-1]):
            flash = given["flash_attention"] = False

        def keras_may_fuse() -> bool:
            features = {"causal": bool(given["is_causal"]), "dense_mask": mask is not None}
            return has_kernel and not is_tpu and self._is_sound(query, key, bias, **features)

        def plain(why: str) -> Tensor:
            """Leave the call to Keras, and record why."""
            if has_kernel and not keras_may_fuse():
                given["flash_attention"] = False
            shown = "dense" if mask else "causal" if given["is_causal"] else "none"
            self._record_plain(query, "fused" if keras_may_fuse() else "plain", shown, why)
            with self._attending():
                return stock(**given)

        if why := _obstacle(operands, mask, bias, flash and not has_kernel):
            return plain(why)
        (rows, queries, heads, width), keys = query.shape, key.shape[1]
        why = self._why_dense() or "the sequence is short" * (min(queries, keys) < LONG and not cap)
        if why and cap is None and not _documents():  # Keras applies a cap only on TPUs
            return plain(why)
        if bias is not None and len(bias.shape) < 4:
            bias = ops.reshape(bias, (1, 1, 1, 1, *bias.shape)[-4:])
        formula = reading.recognise(mask, given["is_causal"], (rows, heads, queries, keys))
        if formula.is_dense and cap is None and keras_may_fuse():
            return plain("the mask was not recognised")
        if scale is not None and not isinstance(scale, Real):
            query, scale = query * ops.cast(scale, dtype), 1
        scoring = Scoring(1 / math.sqrt(width) if scale is None else float(scale), cap)
        return self._compute(
            trace, Call(query, key, value, bias, formula, scoring), has_kernel, why
        )

    def multiplied(self, trace: Trace, product: Product, result: Tensor) -> Tensor:
        """Take note of a product's `result`. If it completes attention, return that instead."""
        is_packed = _documents() is not None
        is_off = not self.reads_products or kernels.vectorized.outer or kernels.vectorized.by_user
        if is_off or self._is_attending or (self._why_dense() and not is_packed):
            return result
        self._products[id(result)] = result, product
        for roles in filter(None, (written.Roles.of(product, side) for side in (0, 1))):
            length = min(roles.sizes[masks.QUERIES], roles.sizes[masks.KEYS])
            weights = kernels.current().value(product.operands[roles.side])
            if (length < LONG and not is_packed) or not written.follows_softmax(weights):
                continue
            exchange = self._exchange(trace, roles.sizes[masks.QUERIES], roles.heads)
            is_ring = exchange is not None and exchange.ring_size > 1
            if (found := written.read(roles, weights, self._product_of, not is_ring)) is None:
                continue
            call, passed = found
            has_kernel = not any(call.scoring.terms[:2]) and _has_kernel(*call[:4])
            is_small = backends.current().device_kind() != "cpu" and length < LONG * LONGER
            why = self._why_dense() or "the sequence is short" * (length < LONG)
            why = why or "its own products are faster" * (is_small and not has_kernel)
            if why and not is_packed:
                self._record_plain(call.query, "plain", "written", why)
                return result
            patching.use(patching.BYPASSES)
            trace.effects.bypassed += passed
            return roles.result(self._compute(trace, call, has_kernel, why), result)
        return result

    def _product_of(self, tensor: Tensor) -> Product | None:
        return self._products.get(id(tensor), (None, None))[1]

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        """Inside, products and softmaxes are part of a call that has been seen to."""
        outer, self._is_attending = self._is_attending, True
        try:
            yield
        finally:
            self._is_attending = outer

    def _why_dense(self) -> str:
        if kernels.vectorized.outer and not kernels.current().reaches_stacks():
            return self.why_plain() or "it is nested within per-device code"
        return self.why_plain()

    def _compute(self, trace: Trace, call: Call, has_kernel: bool, why_dense: str) -> Tensor:
        """Keep any packed documents apart, and compute a call, with all its scores if need be."""
        documents, own = _documents(), None
        with self._attending():
            if documents and documents.current and packed.fits(call, documents.current):
                documents.calls[-1].attending.add(shortcuts.caller())
                if documents.is_proof:
                    return packed.proxy(call, documents.current)
                call = packed.at_positions(call, own := documents.current)
            elif documents:
                why_dense = why_dense or "it is not over the packed rows"
            found = parts.of(call.mask, call.query.shape[1], call.key.shape[1])
            if own:
                call, segments = packed.apart(call, own)
                found = found._replace(documents=segments)
            if why_dense:
                self._record_plain(call.query, "plain", _shown(call, found), why_dense)
                return dense.attend(call)
            most = functools.partial(packed.most_documents, own) if own else int
            return self._without_squares(trace, call, found, has_kernel, most)

    def _without_squares(
        self, trace: Trace, call: Call, found: parts.Parts, has_kernel: bool, most: Function
    ) -> Tensor:
        """Compute a call by a kernel or by the blockwise loop, on each device's share."""
        (rows, queries, heads, _), keys = call.query.shape, call.key.shape[1]
        exchange = self._exchange(trace, queries, heads) if keys > 1 else None
        if exchange:
            self.splits.append(SplitAttention(shortcuts.caller(), str(exchange)))
        is_ring = exchange is not None and exchange.ring_size > 1
        method, why = None, "the mask was not recognised" * call.mask.is_dense
        if has_kernel and self._plan is not None:
            is_split = kernels.per_device_batch(rows) is not None
            is_local = not is_ring and (is_split or kernels.current().has_one_device())
            method = fused.choose(call, found, padding.of_batch(call, found), is_local, most)
            if is_ring and (call.bias is not None or not is_split):
                method = None
        if method and not first_use.is_sound(first_use.Variant.of(call, found, method, is_ring)):
            method, why = None, "the kernel failed its check"
        kernel = "splash" if method and method.name == fused.SPLASH else "fused"
        why = why or (
            f"by {method.name}" if method and method.name in (fused.OFFSETS, fused.TILES) else ""
        )
        self._record(kernel if method else "blockwise", _shown(call, found), why)
        self.is_taken |= self._plan is not None

        def compute(in_blocks: Function, kernel: Function, *tensors: Tensor) -> Tensor:
            own = call.on(tensors)
            loop = functools.partial(in_blocks, own, self._retrace)
            return (
                fused.attend(own, found, method, loop, kernel, self._retrace) if method else loop()
            )

        on_device = functools.partial(compute, blockwise.attend, kernels.current().fused)

        def attend_locally(*tensors: Tensor, head_axes: Names | None = None) -> Tensor:
            if self._plan is None:
                return placeholder.attend(trace, call.on(tensors))
            head_dimensions = [2, 2, 2, *[masks.HEADS] * len(tensors[3:])]
            with scopes.current().named(tags.ROWS_APART):
                return per_device.run(on_device, tensors, head_dimensions, head_axes)

        tensors = call.tensors
        if call.bias is not None and call.bias.shape[0] < rows:
            # The devices add up a shared bias's gradients in the wider dtype.
            tensors[-1] = ops.cast(call.bias, shortcuts.wide(call.query))
        if exchange is None:
            return _as_one_batch(attend_locally, tensors)
        tensors[1:3] = map(exchange.enough_heads, tensors[1:3])
        if is_ring:
            ring = functools.partial(fused_ring.attend, exchange, self._retrace)
            with scopes.current().named(tags.ROWS_APART):
                result = compute(exchange.in_blocks, ring, *tensors)
        else:
            shared = [*map(exchange.to_heads, tensors[:3]), *map(exchange.like_scores, tensors[3:])]
            result = attend_locally(*shared, head_axes=exchange.head_axes)
            result = exchange.to_tokens(result, queries)
        # Or the feed-forward part's hidden units would be held through this backward pass.
        return trace.mark(result, CATCH_UP) if self._plan and self._plan.remat else result

    def _is_sound(self, query: Tensor, key: Tensor, bias: Tensor, **features: Any) -> bool:
        """Check the kernel that Keras would call, unless the trace is the planner's.

        That trace never runs, and may be made by one process alone.
        """
        variant = first_use.Variant.like(query, key)._replace(bias=bias is not None, **features)
        return self._plan is None or first_use.is_sound(variant)

    def _exchange(self, trace: Trace, queries: int, heads: int) -> Exchange | None:
        if self._plan is None or not self._is_split(queries):
            return None
        return Exchange.of(trace, self._plan, heads)

    def _is_split(self, queries: int) -> bool:
        if self._plan is None or context.is_per_device():
            return False
        return Split.of(self._plan).takes(queries)

    def _record_plain(self, query: Tensor, kernel: str, mask: str, why: str) -> None:
        self._record(kernel, mask, why)
        if len(query.shape) == 4 and self._is_split(query.shape[1]):
            self.splits.append(SplitAttention(shortcuts.caller(), "the compiler's own choice"))

    def _record(self, kernel: str, mask: str, why: str) -> None:
        self.calls.append(Attention(shortcuts.caller(), kernel, mask, why))


def _documents() -> Documents | None:
    """Return the step's `Documents`, if the model is being called on packed rows."""
    found = context.find(Documents)
    return found if found and found.current else None


def _has_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> bool:
    if kernels.current().must_avoid_fused(query.shape[-1]):
        return False
    if backends.current().device_kind() == "tpu":
        return kernels.current().has_splash() and query.dtype in ("bfloat16", "float32")
    return _compat.can_fuse_attention(query, key, value, bias)


def _shown(call: Call, found: parts.Parts) -> str:
    """Describe a call's mask, and what else it does to the scores, for the plan."""
    scoring = call.scoring
    more = {"a bias": call.bias is not None, "a sink": scoring.sink}
    more["a formula"] = scoring.scores or scoring.weights
    names = ["dense" if call.mask.is_dense else str(found), *filter(more.get, more)]
    return ", ".join(name for name in names if name != "none") or "none"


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
