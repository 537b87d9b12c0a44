"""The list of shortcuts, and what those for attention and experts have in common.

A shortcut computes the same numbers as the plain ops, in less time or memory. Attention and experts
are both loops with a hand-written backward pass, so they have a first derivative and no other. A
step that asks for another is traced again with the plain ops.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
from keras import ops

from . import _compat, context
from .backends.aliases import Tensor
from .backends.attention import vectorized


class Shortcut(enum.Enum):
    """A way in which a step departs from the plain ops. A later one may need an earlier one."""

    LORA = "factored LoRA"
    EXPANSION = "expanding quantised kernels again"
    BLOCKWISE = "blockwise attention"
    KERNELS = "cuDNN's kernels"
    FLOAT8 = "float8 products"
    EXPERTS = "routed experts"
    FUSED_LOSS = "the fused loss"
    TILES = "tiles of tokens"
    MICRO_BATCHES = "micro-batches"
    RECOMPUTATION = "recomputation"
    NARROW_SUMS = "reduce_dtype"
    OFFLOAD = "offload"
    SHARED_BLOCKS = "programs shared by blocks"


class Shortcuts(context.Interceptor):
    """Base of the interceptors that replace plain ops with such a loop, where they can."""

    per_device = True

    def __init__(self, engine: str, is_off: bool = False) -> None:
        self.is_taken = False
        # Why the whole step is left to the plain ops.
        self._plain = "" if engine == "xla" else f"the {engine} engine has no other"
        if is_off:
            self._plain = "the shortcut is off"

    def begin(self) -> None:
        self.is_taken = False

    def why_plain(self) -> str:
        """Return why the ops being traced must be the plain ones, or "" if they need not be."""
        return self._plain or ("it is inside tf.vectorized_map" if vectorized.by_user else "")

    def give_up(self) -> bool:
        """Use the plain ops from now on. Return whether the last trace took the shortcut."""
        changes, self.is_taken = self.is_taken, False
        self._plain = "the step takes more than its gradient"
        return changes

    def _retrace(self) -> NoReturn:
        self.give_up()
        raise context.Retrace


def caller() -> str:
    """Return the path of the layer that is being called, for the plan."""
    layer = context.caller()[0]
    return _compat.layer_path(layer) if layer else "the step"


def repeat(count: Tensor, step: Callable[..., Any], start: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a compiled loop `count` times from the values `start`, and return the last values.

    `step(index, *values)` returns `(index + 1, *new_values)`. `count` may be a tensor.
    """
    first = ops.zeros((), "int32")
    return ops.while_loop(lambda number, *_: number < count, step, (first, *start))[1:]


def first_order_only(retrace: Callable[[], None], gradient: Tensor, *sources: Tensor) -> Tensor:
    """Return `gradient` unchanged. If it is differentiated again, call `retrace`, which must raise.

    `sources` are the tensors that the gradient depends on.
    """

    @ops.custom_gradient
    def final(x: Tensor, *_: Tensor) -> Any:
        return ops.copy(x), lambda *args, upstream=None: retrace()

    return final(gradient, *sources)


def wide(array: Tensor) -> str:
    """Return the dtype in which to accumulate `array`: float32, unless its own is wider."""
    return keras.backend.result_type(array.dtype, "float32")
