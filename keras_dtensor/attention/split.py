"""Attention over a split sequence: Ulysses, ring attention, or both.

Ulysses: by an all-to-all, the devices trade their tokens of all heads for all tokens of their own
heads. They attend locally, and trade the result back.

Ring attention: where the devices don't divide the heads, several share each head. The same
all-to-all then gives each of them one shard of its tokens (`load_balancing.py`). A device keeps its
queries, and the shards of the keys and values go round the ring, one step at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops
from keras.backend import is_float_dtype

from ..backends.aliases import Tensor
from ..backends.grids import Names
from ..backends.protocols import Trace
from ..parallel.context import Split
from ..parallel.shard_map import Device, shard_map
from ..sharding import Axes, Layout, Mesh, Plan
from ..sharding.records import TENSOR
from . import blockwise
from .blockwise import Ring
from .calls import Call
from .load_balancing import LoadBalancer, pad_to_multiple
from .masks import HEADS, QUERIES


class Exchange(NamedTuple):
    """Moves the operands of one attention call between the devices that split its sequence.

    Operands have the shape (rows, tokens, heads, width).
    """

    trace: Trace
    mesh: Mesh
    row_axes: Names
    # The tensor-parallel axes, which have split the heads already, and their size.
    tensor_axes: Names
    tensor_size: int
    split: Split
    heads: int

    @classmethod
    def of(cls, trace: Trace, plan: Plan, heads: int) -> Exchange:
        axes = tuple(name for name in plan.axes_for(TENSOR) if plan.mesh.shape[name] > 1)
        (size,) = Layout((axes,), plan.mesh).parts
        if heads % size:
            axes, size = (), 1
        return cls(trace, plan.mesh, plan.batch_axes, axes, size, Split.of(plan), heads)

    @property
    def head_axes(self) -> Names:
        """The mesh axes that split the heads after `to_heads`."""
        return self.tensor_axes + self.split.axes

    @property
    def ulysses_size(self) -> int:
        """The number of different sets of heads along the context axes."""
        return math.gcd(self.heads // self.tensor_size, self.split.parts)

    @property
    def ring_size(self) -> int:
        """The number of devices that share a head. They are `ulysses_size` places apart."""
        return self.split.parts // self.ulysses_size

    @property
    def _balancer(self) -> LoadBalancer:
        return LoadBalancer(self.ring_size, self.tensor_size, self.split.parts)

    def __str__(self) -> str:
        sizes = {"all-to-all among": self.ulysses_size, "a ring of": self.ring_size}
        return " and ".join(f"{method} {size}" for method, size in sizes.items() if size > 1)

    def enough_heads(self, key: Tensor) -> Tensor:
        """Repeat grouped key or value heads, until each device has those that its queries need."""
        count = math.lcm(key.shape[2], self.tensor_size * self.ulysses_size)
        return blockwise.repeat_heads(key, count)

    def to_heads(self, array: Tensor) -> Tensor:
        """Split an operand by heads instead of by tokens. For a ring, fold the heads first."""
        if self.ring_size > 1:
            array = self._balancer.fold(self.by_tokens(array))
        padded = self.by_tokens(pad_to_multiple(array, 1, self.split.parts))
        return _unpadded(self._all_to_all(padded, to_heads=True), array.shape[1], self.by_heads)

    def to_tokens(self, array: Tensor, tokens: int) -> Tensor:
        """Undo `to_heads`, for a sequence of so many `tokens`."""
        padded = self.by_heads(pad_to_multiple(array, 1, self.split.parts))
        array = self._all_to_all(padded, to_heads=False)
        if self.ring_size > 1:
            array = self._balancer.unfold(self.by_tokens(array))
        return _unpadded(array, tokens, self.by_tokens)

    def like_scores(self, array: Tensor) -> Tensor:
        """Lay out a bias or a mask's tensor as the scores are after `to_heads`."""
        return self._lay_out(array, self.head_axes if array.shape[HEADS] > 1 else ())

    def ring_rank(self, device: Device) -> Tensor:
        """Return the device's place in its ring, which is the number of its shard of queries."""
        return device.index(self.split.axes) // self.ulysses_size

    def rotate(self, arrays: Sequence[Tensor], steps: int = 1) -> list[Tensor]:
        """Send each device's shards so many places on round its ring, by a collective permute."""
        moved = self._on_devices(
            lambda device, x: device.permute(x, self.split.axes, steps * self.ulysses_size),
            list(map(self.by_heads, arrays)),
            (None, None, self.head_axes),
            (None, None, self.head_axes),
        )
        return list(map(self.by_heads, moved))

    def in_blocks(self, call: Call, retrace: Callable[[], None]) -> Tensor:
        """Compute ring attention with the blockwise loop. The arguments are `blockwise.attend`'s.

        TensorFlow can't vectorise a loop, so the loop works on whole arrays, which the partitioner
        splits by their folded heads. Only the rotation inside it is per-device code.
        """
        balancer, (_, length, heads, _) = self._balancer, call.query.shape

        def fold(array: Tensor) -> Tensor:
            if 1 in array.shape[QUERIES:]:  # a vector is gathered first, as each shard needs it
                array = self._lay_out(array, self.tensor_axes if array.shape[HEADS] > 1 else ())
            return self.like_scores(balancer.fold_scores(array, heads))

        folded, exists = balancer.fold_call(call, fold)
        folded = folded.on([*map(self.to_heads, call[:3]), *folded.tensors[3:]])
        ring = Ring(self.ring_size, self.rotate, exists)
        result, sees_any = blockwise.flash_attention(folded, retrace, ring)
        sees_any = ops.broadcast_to(sees_any, (*result.shape[:3], 1))
        result, sees_any = (self.to_tokens(x, length) for x in (result, sees_any))
        return blockwise.fill_fully_masked(result, call, sees_any)

    def _all_to_all(self, array: Tensor, to_heads: bool) -> Tensor:
        """Trade tokens for heads, or heads for tokens.

        The gradient is written out as the opposite trade. Inside a user's loop, TensorFlow's own
        gradient of a vectorised transpose would have an order that XLA does not see as constant.
        """

        def trade(x: Tensor, to_heads: bool) -> Tensor:
            layouts = (None, self.split.axes, self.tensor_axes), (None, None, self.head_axes)
            source, target = layouts if to_heads else layouts[::-1]
            split, join = (2, 1) if to_heads else (1, 2)
            axes = self.split.axes
            send = functools.partial(Device.all_to_all, axis=axes, split=split, join=join)
            return self._on_devices(send, [x], source, target)[0]

        @ops.custom_gradient
        def traded(x: Tensor) -> Any:
            def backward(*args: Any, upstream: Tensor = None) -> Tensor:
                return trade(args[0] if upstream is None else upstream, not to_heads)

            return trade(x, to_heads), backward

        return traded(array) if is_float_dtype(array.dtype) else trade(array, to_heads)

    def _on_devices(
        self,
        collective: Callable[[Device, Tensor], Tensor],
        arrays: Sequence[Tensor],
        source: Axes,
        target: Axes,
    ) -> list[Tensor]:
        """Apply `collective` to each array's shards.

        It is vectorised, which leaves the rows to the partitioner: the devices may not divide them.
        """

        def on_device(device: Device, *shards: Tensor) -> list[Tensor]:
            return [collective(device, shard) for shard in shards]

        in_axes, out_axes = [source] * len(arrays), [target] * len(arrays)
        return shard_map(on_device, self.mesh, in_axes, out_axes, vectorize=True)(*arrays)

    def by_tokens(self, array: Tensor) -> Tensor:
        """Constrain an operand to have each device's own tokens."""
        return self._lay_out(array, self.split.axes, self.tensor_axes)

    def by_heads(self, array: Tensor) -> Tensor:
        """Constrain an operand to have all tokens of each device's own heads."""
        return self._lay_out(array, (), self.head_axes)

    def _lay_out(self, array: Tensor, *then: Names) -> Tensor:
        """Constrain the rows as the batch's are, and the next dimensions to the axes `then`."""
        axes = [self.row_axes if array.shape[0] > 1 else (), *then]
        axes += [()] * (len(array.shape) - len(axes))
        return self.trace.constrain(array, tuple(names or None for names in axes))


def _unpadded(array: Tensor, tokens: int, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
    """Keep the first `tokens`. The layout is the same before and after, so nothing is sent."""
    array = lay_out(array)
    return array if array.shape[1] == tokens else lay_out(array[:, :tokens])
