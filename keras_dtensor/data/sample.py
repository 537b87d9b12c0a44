"""Lets a step be compiled for the kind of batch that it gets, which the host checks each time.

The host has a batch before the devices do. So it can tell, for example, that all the padding lies
at the rows' ends, and the step needs no conditional for that. A batch that is harder than the step
was compiled for has it compiled again, and the new step then serves the easier ones too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..backends.aliases import Tensor
from ..backends.protocols import Input
from ..context import Interceptor

# Rates a batch's arrays. A step that is compiled for one rating is right for all lower ones.
Rating = Callable[[Sequence[np.ndarray]], int]
Bounds = dict[Hashable, tuple[Rating, int]]


class Sample(Interceptor):
    """The batch that a step is being compiled on, and the `bounds` that the step relies on."""

    def __init__(self, arrays: Sequence[Input]) -> None:
        self._arrays = _on_host(arrays)
        self.inputs: Sequence[Tensor] = ()
        self.bounds: Bounds = {}

    def begin(self) -> None:
        self.bounds = {}

    def end(self) -> None:
        self.inputs = ()

    def position(self, tensor: Tensor) -> int | None:
        """Return which of the batch's arrays `tensor` is, if it is one and the host has them."""
        inputs = self.inputs if self._arrays else ()
        return next((n for n, own in enumerate(inputs) if own is tensor), None)

    def rate(self, key: Hashable, rating: Rating) -> int:
        """Rate this batch, and refuse harder ones. Ratings with one `key` must be equal."""
        if key not in self.bounds:
            self.bounds[key] = rating, rating(self._arrays)
        return self.bounds[key][1]


def is_within(bounds: Bounds, arrays: Sequence[Input]) -> bool:
    """Return whether a step that relies on `bounds` can run this batch."""
    if not bounds:
        return True
    own = _on_host(arrays)
    return bool(own) and all(rating(own) <= most for rating, most in bounds.values())


def _on_host(arrays: Sequence[Input]) -> list[np.ndarray]:
    """Return the arrays, or none at all if any has rows in other processes."""
    own = [array for array in arrays if isinstance(array, np.ndarray)]
    return own if len(own) == len(arrays) else []
