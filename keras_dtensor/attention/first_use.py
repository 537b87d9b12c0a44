"""Compares each variant of the fused kernel with dense attention before a step first uses it.

Drivers, cuDNN's releases and GPUs differ, and a kernel that is wrong on one of them says nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import ml_dtypes
import numpy as np
from keras import ops

from .. import cluster
from ..backends import attention as kernels
from ..backends.aliases import Function, Tensor
from . import dense, fused, masks, tiles
from .calls import Call, Scoring
from .fused import zero_padding
from .parts import Parts

# The trial's sizes. The second row's keys end early, if the variant takes lengths.
LENGTH, SHORT, WINDOW, KEY_HEADS = 128, 75, 20, 2
# Where the later documents of each row start, if it has several.
STARTS = [[1, 30, 100], [64]]
# Of each result, by its norm. Rounding to bfloat16 gives about a tenth of this.
TOLERANCE = 0.04

_RESULTS = "result", *(f"gradient by the {x}" for x in ("query", "key", "value", "bias"))


class Variant(NamedTuple):
    """The settings that choose a cuDNN kernel. `groups` is the query heads for each key head."""

    dtype: str
    width: int
    groups: int
    causal: bool = False
    window: bool = False
    lengths: bool = False
    bias: bool = False
    dense_mask: bool = False
    # The forward and backward kernels called apart, as ring attention does.
    logsumexp: bool = False
    # One of the methods in `fused`.
    method: str = fused.LENGTHS

    @classmethod
    def like(cls, query: Tensor, key: Tensor) -> Variant:
        dtype = keras.backend.standardize_dtype(query.dtype)
        return cls(dtype, query.shape[3], max(query.shape[2] // key.shape[2], 1))

    @classmethod
    def of(cls, call: Call, parts: Parts, method: fused.Method, is_ring: bool) -> Variant:
        """Return the variant that computes `call` by this method."""
        is_one_tile = method.name == fused.TILES and not parts.documents and method.padding == 0
        is_apart = is_ring or is_one_tile
        return cls.like(call.query, call.key)._replace(
            causal=parts.after == 0,
            window=parts.before is not None,
            lengths=is_apart or parts.pads_keys or method.name == fused.TILES,
            bias=call.bias is not None,
            logsumexp=is_apart,
            method=fused.LENGTHS if is_apart else method.name,
        )

    @property
    def kernel(self) -> str:
        return "the splash kernel" if self.method == fused.SPLASH else "cuDNN's attention"

    def __str__(self) -> str:
        flags = (name.replace("_", " ") for name, on in self._asdict().items() if on is True)
        method = [self.method] * (self.method in (fused.OFFSETS, fused.TILES))
        heads = f"heads of {self.width} in groups of {self.groups}"
        return ", ".join([self.dtype, heads, *flags, *method])


# What is wrong with each variant that has been tried, or "".
faults: dict[Variant, str] = {}


def is_sound(variant: Variant) -> bool:
    """Return whether a step may use this variant, trying it out the first time.

    In a job every process must ask, and all get the same answer.
    """
    if not kernels.current().runs_on_accelerator():
        return True
    if variant not in faults:
        with ThreadPoolExecutor(1) as thread:  # which is outside the step's trace and its scopes
            own = thread.submit(_fault, variant).result()
        told = cluster.exchange(f"the check of {variant.kernel} ({variant})", own)
        faults[variant] = fault = next(filter(None, told), "")
        if fault:
            where = f" in process {told.index(fault)}" * (len(told) > 1)
            warnings.warn(
                f"{variant.kernel} ({variant}) failed its check{where}: {fault}. Steps take a "
                "slower path, whose numbers are right. A newer cuDNN or JAX may mend the kernel.",
                stacklevel=2,
            )
    return not faults[variant]


def _fault(variant: Variant) -> str:
    """Run the trial, and describe what is wrong with the kernel, or return ""."""
    trial = (_Trial if variant.method == fused.LENGTHS else _PackedTrial)(variant)
    expected = trial.run(trial.plain)
    try:
        actual = trial.run(trial.as_in_a_ring if variant.logsumexp else trial.fused)
    except Exception as error:
        return f"it raised {type(error).__name__}: {error!s:.300}"
    for name, ours, theirs in zip(_RESULTS, actual, expected, strict=False):
        if not (off := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= TOLERANCE:
            return f"its {name} is off by {off:.0%}"
    return ""


class _Trial:
    """Two short rows of random values, with the kernel's arguments as `fused.attend` gives them."""

    def __init__(self, variant: Variant) -> None:
        self._variant, self._scoring = variant, Scoring(variant.width**-0.5)
        self._before = WINDOW if variant.window else None
        self._rng, heads = np.random.default_rng(0), KEY_HEADS * variant.groups
        shapes = [(2, LENGTH, count, variant.width) for count in (heads, KEY_HEADS, KEY_HEADS)]
        shapes += [(2, heads, LENGTH, LENGTH)] * variant.bias
        self._operands, self._upstream = list(map(self._random, shapes)), self._random(shapes[0])

        self._key_ends = np.array([LENGTH, SHORT if variant.lengths else LENGTH], "int32")
        self._query_ends = np.minimum(self._key_ends + (self._before or LENGTH), LENGTH)
        query, key = np.arange(LENGTH)[:, None], np.arange(LENGTH)
        drawn = (self._rng.random((2, 1, LENGTH, LENGTH)) < 0.7) | (query == key)
        self._dense = drawn if variant.dense_mask else None
        self._mask = (key < self._key_ends[:, None, None, None]) & (drawn | (self._dense is None))
        if variant.causal:
            self._mask &= (key <= query) & (query - key <= (self._before or LENGTH))

    def _random(self, shape: Sequence[int]) -> np.ndarray:
        name = self._variant.dtype
        return self._rng.normal(size=shape).astype(getattr(ml_dtypes, name, name))

    def run(self, attend: Function) -> list[np.ndarray]:
        """Return the output of `attend` and each operand's gradient.

        The padding is zeroed, since the kernel promises nothing from a row's end on.
        """

        def inside(*given: Tensor) -> Tensor:
            operands = map(zero_padding, (self._query_ends, self._key_ends, self._key_ends), given)
            return zero_padding(self._query_ends, attend(*operands, *given[3:]))

        results = kernels.current().with_gradients(inside, self._operands, self._upstream)
        return [np.asarray(x, "float32") for x in results]

    def plain(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor = None) -> Tensor:
        return dense.attend(self._call(query, key, value, bias))

    def _call(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor = None) -> Call:
        mask, term = masks.Mask(masks.all_of([]), []).with_tensor(ops.array(self._mask))
        return Call(query, key, value, bias, mask._replace(term=term), self._scoring)

    def fused(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor = None) -> Tensor:
        options: dict[str, Any] = {"scale": self._scoring.scale, "is_causal": self._variant.causal}
        if self._variant.window:
            options["local_window_size"] = self._before, 0
        if self._variant.lengths:
            options["query_seq_lengths"] = ops.array(self._query_ends)
            options["key_value_seq_lengths"] = ops.array(self._key_ends)
        return kernels.current().fused(query, key, value, bias=bias, mask=self._dense, **options)

    def as_in_a_ring(self, *operands: Tensor) -> Tensor:
        """Call the forward and backward kernels apart.

        A wrong logsumexp scales the output, as it would when a ring merges its steps.
        """
        band = kernels.Band(self._scoring.scale, self._variant.causal, self._before)
        about = band, ops.array(self._query_ends), ops.array(self._key_ends)

        @ops.custom_gradient
        def attention(*given: Tensor) -> Any:
            result, own = kernels.current().fused_forward(*about, *given)
            scores = dense.scores(self._call(*given))
            right = ops.swapaxes(ops.logsumexp(scores, -1, keepdims=True), 1, 2)

            def gradients(upstream: Tensor) -> Any:
                kernel = kernels.current().fused_backward
                kept = (zero_padding(self._query_ends, x) for x in (result, own))
                return tuple(kernel(*about, *given, *kept, upstream))

            return ops.cast(result * ops.exp(own - right), result.dtype), gradients

        return attention(*operands)


class _PackedTrial(_Trial):
    """Rows of several documents, and with `lengths` holes in them, for the other methods."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant._replace(lengths=False))
        self._segments = np.array([np.digitize(range(LENGTH), x) for x in STARTS], "int32")
        self._real = self._rng.random((2, LENGTH)) < (0.8 if variant.lengths else 1)
        self._real |= np.diff(self._segments, prepend=-1) > 0
        self._real[:, ::WINDOW] = True  # so that each query sees a key
        is_own = self._segments[:, None, :, None] == self._segments[:, None, None]
        self._mask = self._mask & is_own & self._real[:, None, None]

    def fused(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor = None) -> Tensor:
        call, causal = self._call(query, key, value), self._variant.causal
        parts = Parts(self._before if causal else None, 0 if causal else None, (), ())
        real, segments = ops.array(self._real), ops.array(self._segments)
        if self._variant.method == fused.OFFSETS:
            return fused.by_offsets(call, parts, segments, 8)[0]
        if self._variant.method == fused.SPLASH:
            return fused.by_splash(call, parts, real, segments)[0]
        return tiles.attend(call, parts, real, segments, False, lambda: None, LENGTH // 2)[0]
