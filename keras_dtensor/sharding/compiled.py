"""What the compiler made of a step."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import repeats
from .sizes import show_bytes

COLLECTIVES_SHOWN = 8


class CompiledCollective(NamedTuple):
    """`bytes` is what one device sends by a ring algorithm, for `times` arrays of `layer`."""

    op: str
    axes: tuple[str, ...]
    layer: str
    times: int
    bytes: int
    dtype: str


class Attention(NamedTuple):
    """How one layer's attention is computed.

    `kernel` is "fused" (cuDNN's), "blockwise" or "plain". `mask` lists the parts that were
    recognised, or is "dense" or "none". `why` explains a plain kernel, or a dense mask.
    """

    layer: str
    kernel: str
    mask: str
    why: str = ""

    def __str__(self) -> str:
        return f"{self.kernel}, mask: {self.mask}" + (f" ({self.why})" if self.why else "")


@dataclass(frozen=True)
class CompiledStep:
    """The figures are for one device. Only XLA gives them, and no memory for placed layers.

    `memory_bytes` counts the state, the batch, the outputs and `working_bytes`.
    """

    step: str
    device: str
    memory_bytes: int | None
    working_bytes: int | None
    collectives: tuple[CompiledCollective, ...]
    attention: tuple[Attention, ...]
    text: str = field(repr=False)

    @property
    def traffic_bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def folded_collectives(self) -> list[CompiledCollective]:
        """The largest first, with one for all the layers of repeated blocks."""
        rows = ((c.layer, (c.op, c.axes, c.dtype), c) for c in self.collectives)
        folded = [
            alike[0]._replace(
                layer=name, times=sum(c.times for c in alike), bytes=sum(c.bytes for c in alike)
            )
            for name, alike in repeats.fold(rows)
        ]
        return sorted(folded, key=lambda collective: -collective.bytes)

    def folded_attention(self) -> list[Attention]:
        rows = ((one.layer, str(one), one) for one in self.attention)
        return [alike[0]._replace(layer=name) for name, alike in repeats.fold(rows)]

    def lines(self) -> Iterator[str]:
        yield f"Compiled {self.step} step, for {self.device}:"
        if self.memory_bytes is not None:
            total, working = show_bytes(self.memory_bytes), show_bytes(self.working_bytes or 0)
            yield f"  memory per device: {total}, of which {working} is working memory"
        if self.text:
            yield f"  bytes sent per device: {show_bytes(self.traffic_bytes)}"
        sent: collections.Counter[str] = collections.Counter()
        for one in self.collectives:
            sent[f"{one.op} of {one.dtype} over {' and '.join(one.axes)}"] += one.bytes
        yield from (f"    {what}: {show_bytes(size)}" for what, size in sent.most_common())
        for one in self.folded_collectives()[:COLLECTIVES_SHOWN]:
            yield f"  {one.op} for {one.layer}: {show_bytes(one.bytes)}"
        yield from (f"  attention in {one.layer}: {one}" for one in self.folded_attention())
