"""The linear layer that makes a model's logits, and its cross-entropy without whole logits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from .. import _compat
from ..backends.aliases import Function, Tensor, Tree

# A chunk has about this many tokens for each hidden unit. With fewer, adding up the kernel's
# gradient would take longer than the logits do.
TOKENS_PER_UNIT, MAX_CHUNKS = 4, 16
# A chunk is smaller if it would have more logits than this, since they then outweigh all else.
MAX_LOGITS = 2**29
# An accelerator's matrix units want the classes in multiples of this.
ALIGNMENT = 128


class Head(NamedTuple):
    """A model's last product: `hidden @ kernel + bias` in `dtype`.

    A `tied` kernel is an embedding table, of shape (classes, units).
    """

    hidden: Tensor
    kernel: Tensor
    bias: Tensor
    tied: bool
    dtype: str


def head_of(layer: keras.Layer, args: Any, kwargs: dict[str, Any], output: Tensor) -> Head | None:
    """Return the `Head` for a call of a layer, or None if the call is more than such a product."""
    hidden = args[0] if args else None
    is_dense = ops.is_tensor(hidden) and not hasattr(hidden, "indices")
    if not is_dense or getattr(layer, "quantization_mode", None):
        return None
    if _runs_code_of(keras.layers.Dense, layer) and layer.activation is keras.activations.linear:
        names, tied = ["kernel", "bias"], False
    elif _runs_code_of(keras.layers.ReversibleEmbedding, layer):
        if kwargs.get("reverse", args[1] if len(args) > 1 else False) is not True:
            return None
        if layer.logit_soft_cap is not None:
            return None
        tied = layer.tie_weights
        names = ["embeddings" if tied else "reverse_embeddings"]
    else:
        return None
    with _compat.autocast_as_in(layer):
        # Copies, made now: they have the values that the layer saw, and are on the same tapes.
        given = [hidden, *(getattr(layer, name) for name in names)]
        hidden, kernel, *bias = (ops.copy(x) for x in given if x is not None)
    # Not the layer's compute dtype: under mixed precision, a table's logits may be float32.
    dtype = keras.backend.standardize_dtype(output.dtype)
    return Head(hidden, kernel, bias[0] if bias else None, tied, dtype)


def _runs_code_of(stock: type, layer: keras.Layer) -> bool:
    """Return whether `layer` is a `stock` layer that overrides neither its call nor its weights."""
    names = ("call", "kernel", "bias", "embeddings", "reverse_embeddings")
    if not isinstance(layer, stock) or "call" in vars(layer):
        return False
    return all(getattr(type(layer), name, None) is getattr(stock, name, None) for name in names)


class Chunking(NamedTuple):
    """The tokens are taken as `groups` equal parts, which `constrain` puts on their devices.

    Each group sums its own gradient of the kernel, so that the devices add theirs up only once.
    """

    groups: int = 1
    constrain: Callable[[Tensor], Tensor] = lambda tensor: tensor
    chunks: int | None = None
    # Whether the classes are padded to a multiple of `ALIGNMENT`.
    align: bool = False
    with_gradients: bool = True
    # The dtype in which the groups' gradients of the kernel are added up, if not their own.
    reduce_dtype: str | None = None
    # A GPU's compiler would overlap unrolled chunks, and keep all their products.
    in_a_loop: bool = False


def crossentropy(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss, the probabilities, and the labels one-hot.

    The classes are only ever summed over, so they may be split. An unknown label costs nothing.
    """
    shifted = logits - ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True))
    powers = ops.exp(shifted)
    totals = ops.sum(powers, axis=-1, keepdims=True)
    classes = ops.reshape(ops.arange(logits.shape[-1]), [*[1] * len(labels.shape), -1])
    hits = ops.equal(ops.expand_dims(labels, -1), classes)
    losses = ops.log(totals[..., 0]) - ops.sum(ops.where(hits, shifted, 0), axis=-1)
    return ops.where(is_known(labels, logits.shape[-1]), losses, 0), powers / totals, hits


def is_known(labels: Tensor, classes: int) -> Tensor:
    return ops.logical_and(labels >= 0, labels < classes)


def fused_sum(head: Head, labels: Tensor, weights: Tensor, how: Chunking) -> Tensor:
    """Return the weighted sum of the tokens' losses.

    The sum's gradient is known but for the upstream factor, so each chunk's gradients are computed
    in the forward pass, while its logits exist.
    """
    units, classes = head.hidden.shape[-1], head.kernel.shape[0 if head.tied else 1]
    weights = ops.where(is_known(labels, classes), weights, 0)
    hidden = how.constrain(ops.reshape(ops.cast(head.hidden, head.dtype), (how.groups, -1, units)))
    labels, weights = (ops.reshape(x, hidden.shape[:2]) for x in (labels, weights))
    kernel = ops.cast(head.kernel, head.dtype)
    bias = None if head.bias is None else ops.cast(head.bias, head.dtype)
    if how.align and (spare := -classes % ALIGNMENT):
        kernel = ops.pad(kernel, [(0, spare), (0, 0)] if head.tied else [(0, 0), (0, spare)])
        bias = None if bias is None else ops.pad(bias, [(0, spare)])
    given = hidden, weights, kernel, *([] if bias is None else [bias])
    if not how.with_gradients:
        return _chunked(head.tied, classes, how, labels, *given)[0]

    # The labels are an argument, since in a loop or a branch JAX can't close over them.
    @ops.custom_gradient
    def total(labels: Tensor, *given: Any) -> Tensor:
        value, unscaled = _chunked(head.tied, classes, how, labels, *given)

        def gradients(*args: Any, upstream: Tensor = None) -> Tensor:
            factor = args[0] if upstream is None else upstream
            pairs = zip(unscaled, given, strict=True)
            return None, *(ops.cast(ops.cast(s, value.dtype) * factor, x.dtype) for s, x in pairs)

        return value, gradients

    return total(labels, *given)


def usual_chunks(tokens: int, units: int, classes: int, in_a_loop: bool = False) -> int:
    """Return the default number of chunks for one device's `tokens`."""
    free, needed = tokens // (TOKENS_PER_UNIT * units), math.ceil(tokens * classes / MAX_LOGITS)
    # Unrolled chunks each take their time to compile.
    return max(min(max(free, needed, 1), MAX_CHUNKS), needed * in_a_loop)


def _chunked(
    tied: bool,
    classes: int,
    how: Chunking,
    labels: Tensor,
    hidden: Tensor,
    weights: Tensor,
    kernel: Tensor,
    bias: Tensor = None,
) -> tuple[Any, list[Tensor]]:
    """Return the sum, and the gradients of `hidden`, `weights`, `kernel` and any `bias`."""
    (_, tokens, units), wide = hidden.shape, weights.dtype
    count = how.chunks or usual_chunks(tokens, units, classes, how.in_a_loop)
    size, matrix = math.ceil(tokens / count), "vd" if tied else "dv"
    # No loss scale has reached these gradients, so float16 would underflow or overflow.
    safe = wide if keras.backend.standardize_dtype(kernel.dtype) == "float16" else kernel.dtype

    is_looped, used, offset, shared = how.in_a_loop and size < tokens, kernel, bias, matrix
    if is_looped:  # each group gets its copy now, or the kernel would be gathered for each chunk
        used = how.constrain(ops.broadcast_to(kernel, (how.groups, *kernel.shape)))
        shared = f"g{matrix}"
        if bias is not None:
            offset = how.constrain(ops.broadcast_to(bias, (how.groups, 1, *bias.shape)))

    def chunk(sums: list[Tensor], given: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Add a chunk's dkernel and dbias to `sums`, and return its losses and dhidden too."""
        part, own, share = given
        logits = how.constrain(ops.einsum(f"gmd,{shared}->gmv", part, used))
        logits = ops.cast(logits if offset is None else logits + offset, wide)
        if logits.shape[-1] > classes:
            is_class = ops.reshape(ops.arange(logits.shape[-1]) < classes, (1, 1, -1))
            logits = ops.where(is_class, logits, -math.inf)
        loss, probabilities, hits = crossentropy(own, logits)
        if not how.with_gradients:
            return [], [loss]
        d_logits = (probabilities - ops.cast(hits, wide)) * ops.expand_dims(share, -1)
        d_bias = [] if bias is None else [ops.sum(d_logits, axis=1)]
        d_logits = how.constrain(ops.cast(d_logits, safe))
        d_hidden = how.constrain(ops.einsum(f"gmv,{shared}->gmd", d_logits, ops.cast(used, safe)))
        product = how.constrain(ops.einsum(f"gmv,gmd->g{matrix}", d_logits, ops.cast(part, safe)))
        added = [ops.cast(product, wide), *d_bias]
        return list(map(operator.add, sums, added)) if sums else added, [loss, d_hidden]

    if is_looped:
        trained = [x for x in (kernel, bias) if x is not None and how.with_gradients]
        zeros = [ops.zeros((how.groups, *x.shape), wide) for x in trained]
        zeros[:1] = map(how.constrain, zeros[:1])
        sums, (each, *d_hidden) = _looped(chunk, zeros, (hidden, labels, weights), size)
    else:
        sums, (each, *d_hidden) = _unrolled(chunk, (hidden, labels, weights), size)
    totals = [ops.sum(x, axis=0) for x in sums]
    if sums and how.reduce_dtype and safe == kernel.dtype:
        ones = ops.ones((how.groups,), how.reduce_dtype)  # since `sum` would widen it again
        totals[0] = ops.einsum("g,gab->ab", ones, how.constrain(ops.cast(sums[0], ones.dtype)))
    return ops.sum(each * weights), [*d_hidden, each, *totals]


def _unrolled(chunk: Function, given: Sequence[Tensor], size: int) -> tuple[Tree, Tree]:
    """Call `chunk` on each `size` tokens in turn, without a compiled loop."""
    sums: list[Tensor] = []
    results, latest = [], None
    for start in range(0, given[0].shape[1], size):
        part, *rest = (x[:, start : start + size] for x in given)
        if latest is not None:
            # Always zero, but it keeps a compiler from starting all the chunks at once.
            part = part + ops.cast(latest > math.inf, part.dtype)
        sums, (loss, *d_hidden) = chunk(sums, (part, *rest))
        results.append((loss, *d_hidden))
        latest = ops.expand_dims(ops.max(loss, axis=1, keepdims=True), -1)
        if sums:
            latest += sums[0][:, :1, :1] + ops.cast(d_hidden[0][:, :1, :1], loss.dtype)
    return sums, [ops.concatenate(list(parts), axis=1) for parts in zip(*results, strict=True)]


def _looped(chunk: Function, zeros: Tree, given: Sequence[Tensor], size: int) -> tuple[Tree, Tree]:
    """Scan `chunk` over each `size` tokens. Tokens of weight zero fill the last chunk up."""
    groups, tokens = given[0].shape[:2]

    def stacked(x: Tensor) -> Tensor:
        x = ops.pad(x, [(0, 0), (0, -tokens % size), *[(0, 0)] * (len(x.shape) - 2)])
        return ops.swapaxes(ops.reshape(x, (groups, -1, size, *x.shape[2:])), 0, 1)

    def joined(x: Tensor) -> Tensor:
        return ops.reshape(ops.swapaxes(x, 0, 1), (groups, -1, *x.shape[3:]))[:, :tokens]

    sums, results = ops.scan(chunk, zeros, list(map(stacked, given)))
    return sums, list(map(joined, results))
