"""What attention needs from a backend: each has a module `attention` that is a `Kernels`."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import keras

from ..sharding.layout import Shape
from .aliases import Function, Tensor


class Origin(NamedTuple):
    """The op that made a value.

    | `op` | `detail` |
    |---|---|
    | "constant" | The NumPy array |
    | "iota", "cumsum" | The dimension |
    | "spread" | For each of the input's dimensions, the result's that it becomes |
    | "reshape" | None |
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
        """None for an input, and for any other op."""


class Stacks(NamedTuple):
    """How vectorised per-device code reaches arrays with a first dimension for the devices."""

    # `across(function, *tensors)` is `function` of the tensors' stacks.
    across: Function
    # This device's entry of a stack.
    own: Function
    # On TensorFlow, the one graph in which `across` works.
    graph: Any = None


class _Vectorized(threading.local):
    # Those of the vectorised code that is being traced, outermost first.
    outer: tuple[Stacks, ...] = ()

    @contextlib.contextmanager
    def over(self, stacks: Stacks) -> Iterator[None]:
        self.outer += (stacks,)
        try:
            yield
        finally:
            self.outer = self.outer[:-1]


vectorized = _Vectorized()


class Kernels(Protocol):
    # What Keras puts in place of a score that is masked out.
    MASKED_SCORE: float

    def value(self, tensor: Tensor) -> Value: ...

    def per_device(self, function: Function, heads: Sequence[int], *operands: Tensor) -> Tensor:
        """`function` of each device's own rows and heads, if it can be run so, or else of all.

        The operands have rank 4, with their rows first and their heads in the dimensions `heads`.
        The first is the query, the second the key, and the result is laid out as the query is.
        One with fewer rows than the query has a row for each of as many equal runs of them.
        """

    def reaches_stacks(self) -> bool:
        """Whether `on_stacks` works at this place in vectorised code."""

    def on_stacks(self, function: Function, *tensors: Tensor) -> Tensor:
        """This device's entry of `function` of the tensors' stacks, with its gradient."""

    def fused(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """The fused kernel, with the options of `jax.nn.dot_product_attention`."""


def current() -> Kernels:
    return importlib.import_module(f"{__package__}.{keras.backend.backend()}.attention")
