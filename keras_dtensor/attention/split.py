"""Attention over a sequence that is split: the devices trade their tokens for heads.

That is one all-to-all each way. Where the heads don't go round, several devices share each head:
they keep one stripe of its queries each, and pass the stripes of its keys and values round a ring.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from ..backends.aliases import Tensor
from ..backends.grids import Names
from ..backends.protocols import Trace
from ..parallel.context import Split
from ..sharding import Layout, Plan
from ..sharding.records import TENSOR
from . import blockwise
from .blockwise import Ring, Scoring
from .masks import HEADS, QUERIES, Mask
from .stripes import Stripes


class Exchange(NamedTuple):
    """Along `tensor` the heads are in `outer` runs already, and `split` now shares each run."""

    trace: Trace
    rows: Names
    tensor: Names
    outer: int
    split: Split
    heads: int

    @classmethod
    def of(cls, trace: Trace, plan: Plan, heads: int) -> Exchange:
        tensor = tuple(name for name in plan.axes_for(TENSOR) if plan.mesh.shape[name] > 1)
        (outer,) = Layout((tensor,), plan.mesh).parts
        if heads % outer:
            tensor, outer = (), 1
        return cls(trace, plan.batch_axes, tensor, outer, Split.of(plan), heads)

    @property
    def axes(self) -> Names:
        """Those that split the heads while they attend."""
        return self.tensor + self.split.axes

    @property
    def stripes(self) -> Stripes:
        return Stripes(self.split.parts // self._shares, self.outer, self.split.parts)

    @property
    def _shares(self) -> int:
        return math.gcd(self.heads // self.outer, self.split.parts)

    def __str__(self) -> str:
        count, shares = self.stripes.parts, self._shares
        ways = {f"all-to-all among {shares}": shares > 1, f"a ring of {count}": count > 1}
        return " and ".join(way for way, is_taken in ways.items() if is_taken)

    def enough_heads(self, key: Tensor) -> Tensor:
        """Repeats grouped heads, until each device has those that its queries need."""
        return blockwise.with_heads(key, math.lcm(key.shape[2], self.outer * self._shares))

    # From one of these layouts to the other is an all-to-all.

    def by_tokens(self, array: Tensor) -> Tensor:
        return self._lay_out(array, self.split.axes, self.tensor)

    def by_heads(self, array: Tensor) -> Tensor:
        return self._lay_out(array, (), self.axes)

    def to_heads(self, array: Tensor) -> Tensor:
        if self.stripes.parts > 1:
            array = self.stripes.fold(self.by_tokens(array))
        return self.by_heads(self.by_tokens(array))

    def to_tokens(self, array: Tensor, tokens: int) -> Tensor:
        array = self.by_tokens(self.by_heads(array))
        if self.stripes.parts > 1:
            array = self.by_tokens(self.stripes.unfold(array, tokens))
        return array

    def like_scores(self, array: Tensor) -> Tensor:
        """For a mask's tensor or a bias."""
        return self._lay_out(array, self.axes if array.shape[HEADS] > 1 else ())

    def pass_on(self, array: Tensor, turns: int = 1) -> Tensor:
        """Each device gets what the stripe so many before its own had: a collective permute."""
        rows, length, _, width = shape = array.shape
        axes, cut = ((), self.tensor, self.split.axes), -turns * self._shares
        array = ops.reshape(array, (rows, length, self.outer, self.split.parts, -1, width))
        array = self._lay_out(array, *axes)
        array = ops.concatenate([array[:, :, :, cut:], array[:, :, :, :cut]], 3)
        return self.by_heads(ops.reshape(self._lay_out(array, *axes), shape))

    def in_blocks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor,
        mask: Mask,
        scoring: Scoring,
        again: Callable[[], None],
    ) -> Tensor:
        """`blockwise.attend`, round a ring."""
        stripes, (rows, length, heads, _) = self.stripes, query.shape

        def fold(array: Tensor) -> Tensor:
            if 1 in array.shape[QUERIES:]:  # a vector is gathered first, as each stripe needs it
                array = self._lay_out(array, self.tensor if array.shape[HEADS] > 1 else ())
            return self.like_scores(stripes.fold_scores(array, heads))

        mask, exists = stripes.fold_mask(mask, (rows, heads, length, key.shape[1]), fold)
        bias = None if bias is None else fold(bias)
        ring = Ring(stripes.parts, self.pass_on, exists)
        given = self.to_heads(query), self.to_heads(key), self.to_heads(value)
        result, sees_any = blockwise.of_seen_keys(*given, bias, mask, scoring, again, ring)
        sees_any = ops.broadcast_to(sees_any, (*result.shape[:3], 1))
        result, sees_any = (self.to_tokens(x, length) for x in (result, sees_any))
        return blockwise.spread_evenly(result, value, sees_any)

    def _lay_out(self, array: Tensor, *then: Names) -> Tensor:
        axes = [self.rows if array.shape[0] > 1 else (), *then]
        axes += [()] * (len(array.shape) - len(axes))
        return self.trace.constrain(array, tuple(names or None for names in axes))
