"""What attention needs from a backend: each has a module `attention` that is a `Kernels`."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import keras

from ..sharding.layout import Shape
from . import scopes
from .aliases import Function, Tensor, Tree
from .protocols import Batch


class Origin(NamedTuple):
    """The op that made a value, in terms that both backends share.

    | `op` | `detail` |
    |---|---|
    | "constant" | The NumPy array |
    | "iota", "cumsum" | The dimension |
    | "spread" | A broadcast or transpose: the result's dimension for each of the input's |
    | "reshape", "stop_gradient", "max" (a reduction), "concatenate" | None |
    | "corner" | None. It is a slice from the start of each dimension |
    | "softmax" | The dimension |
    | "take" | None. It looks its second input up in the first dimension of its first |
    | "uniform" | The seed's two words. It is an array of random values from 0 to 1 |
    | "band" | How many diagonals are kept below and above the main one, or -1 for all |
    | "cast", or an elementwise op as NumPy names it | None |
    """

    op: str
    inputs: Sequence[Value] = ()
    detail: Any = None


class Value(Protocol):
    """A value of the step that is being traced. One inside a traced call has no `tensor`."""

    shape: Shape
    dtype: str
    tensor: Tensor

    def origin(self) -> Origin | None:
        """Return the op that made the value, or None for an input or an op of another kind."""


class Stacks(NamedTuple):
    """How vectorised per-device code reaches arrays with a first dimension for the devices."""

    # `across(function, *tensors)` is `function` of the tensors' stacks.
    across: Function
    # This device's entry of a stack.
    own: Function
    # On TensorFlow, the one graph in which `across` works.
    graph: Any = None


class _Vectorized(threading.local):
    """Tracks the vectorised per-device code that this thread is tracing."""

    # An entry for each level of vectorised code, outermost first.
    outer: tuple[Stacks, ...] = ()
    # How many of TensorFlow's vectorised maps are being traced, those of `outer` among them.
    maps = 0

    @property
    def by_user(self) -> bool:
        """Whether this is in a user's `tf.vectorized_map`, which drops custom gradients."""
        return self.maps > len(self.outer)

    @contextlib.contextmanager
    def over(self, stacks: Stacks) -> Iterator[None]:
        self.outer += (stacks,)
        try:
            yield
        finally:
            self.outer = self.outer[:-1]


vectorized = _Vectorized()


class Band(NamedTuple):
    """The fused kernel's settings. A causal query sees `before` earlier keys, or all for None."""

    scale: float
    is_causal: bool
    before: int | None


class Kernels(Protocol):
    # What Keras puts in place of a score that is masked out.
    MASKED_SCORE: float
    # The owner and the name of each function of the framework that can call the fused kernel.
    FUSED_CALLS: Sequence[tuple[Any, str]]
    # The owner and the name of the method behind a traced tensor's `@`.
    MATMUL: tuple[Any, str]

    def record_origins(self, is_on: bool) -> None:
        """Start or end keeping what `Value.origin` needs of values that have a gradient."""

    def uniform(self, *given: Tensor, columns: int, dtype: str) -> Tensor:
        """Return some entries of the random array that a "uniform" origin stands for.

        `given` is the seed's two words, the entries' rows and their columns, all as uint32. The
        rows are counted through all dimensions but the last.
        """

    def value(self, tensor: Tensor) -> Value:
        """Wrap a tensor, so that the ops that made it can be followed."""

    def reaches_stacks(self) -> bool:
        """Return whether `on_stacks` works at this place in vectorised code."""

    def on_stacks(self, function: Function, *tensors: Tensor) -> Tensor:
        """Call `function` once on all devices' tensors, stacked, and return this device's entry.

        Gradients flow through it.
        """

    def must_avoid_fused(self, width: int) -> bool:
        """Return whether the step can't use the fused kernel for heads of this `width`.

        Keras might still choose it.
        """

    def has_one_device(self) -> bool:
        """Return whether the step is for a mesh of one device."""

    def takes_offsets(self) -> bool:
        """Return whether this step can use `fused_packed`."""

    def has_splash(self) -> bool:
        """Return whether this step can use `splash`."""

    def fused_packed(self, band: Band, lengths: Tensor, offsets: Tensor, *given: Tensor) -> Tensor:
        """Call the fused kernel on a query, a key and a value whose rows hold several documents.

        Each row has the `lengths` and `offsets` of its documents, and then -1. It has one more
        offset than lengths.
        """

    def splash(self, *given: Any) -> Tensor:
        """Call the kernel for TPUs.

        `given` is a query, a key, a value, ids for the queries and for the keys, a scale, a soft
        cap, and a window `(before, after)`. A query sees the keys in its window that have its id.
        """

    def runs_on_accelerator(self) -> bool:
        """Return whether the step is for an accelerator that is really there."""

    def with_gradients(self, function: Function, operands: Tree, upstream: Tensor) -> list[Tensor]:
        """Run `function` on one device, and return its result and each operand's gradient."""

    def fused(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Call the fused kernel, with the options of `jax.nn.dot_product_attention`."""

    def fused_forward(
        self, band: Band, query_ends: Tensor, key_ends: Tensor, *given: Tensor, bias: Tensor = None
    ) -> Tree:
        """Call the forward kernel alone on `given`: a query, a key and a value.

        Return the output and the float32 logsumexp of the scores. Both have the query's first three
        dimensions, and are undefined from a row's end on.
        """

    def fused_backward(
        self, band: Band, query_ends: Tensor, key_ends: Tensor, *given: Tensor, bias: Tensor = None
    ) -> Tree:
        """Call the backward kernel alone, and return dq, dk and dv.

        `given` is a query, a key, a value, an output, its logsumexp and its gradient. The last
        three may be those of attention to more keys than these.
        """


def per_device_batch(rows: int) -> Batch | None:
    """Return the step's batch, if a kernel can run on each device's share of so many rows.

    The rows must be a multiple of those that the model is called on.
    """
    if (batch := scopes.current().manual_batch()) is None:
        return None
    part = batch.part_rows or batch.rows
    sizes = (part, batch.rows % part) if batch.rows and part else ()
    return batch if any(size and rows % size == 0 for size in sizes) else None


def pad_rows(array: Tensor, batch: Batch) -> Tensor:
    """Repeat the last row until the devices that split `batch` divide the rows."""
    widths = [(0, -array.shape[0] % batch.parts), *[(0, 0)] * (len(array.shape) - 1)]
    return keras.ops.pad(array, widths, "edge") if widths[0][1] else array


def current() -> Kernels:
    return importlib.import_module(f"{__package__}.{keras.backend.backend()}.attention")
