"""What the compiler made of a step."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from . import repeats
from .schedules import StageTask
from .sizes import show_bytes

COLLECTIVES_SHOWN = 8
# A call of cuDNN's attention whose last result, the workspace, has no size yet; and its scores.
_UNSIZED_ATTENTION = re.compile(
    r'u8\[0\]\S*\) custom-call\(.*"__cudnn\$fmha(\w+)".*"intermediate_tensor_shape".*?'
    r'"dimensions": ?\[(.*?)\]'
)


class CompiledCollective(NamedTuple):
    """A layer's collectives of one kind in a compiled step, which move `times` arrays.

    `bytes` is what one device sends for all of them, by a ring algorithm.
    """

    op: str
    axes: tuple[str, ...]
    layer: str
    times: int
    bytes: int
    dtype: str


class Attention(NamedTuple):
    """How one layer's attention is computed.

    `kernel` is "fused" (cuDNN's), "splash" (a TPU's), "blockwise" or "plain". `mask` lists the
    parts that were recognised, or is "dense" or "none". `why` explains a plain kernel or a dense
    mask, or says how the kernel takes packed or padded rows.
    """

    layer: str
    kernel: str
    mask: str
    why: str = ""

    def __str__(self) -> str:
        return f"{self.kernel}, mask: {self.mask}" + (f" ({self.why})" if self.why else "")


class SplitAttention(NamedTuple):
    """By which `method` one layer's queries meet the keys, where `context` splits the sequence."""

    layer: str
    method: str

    def __str__(self) -> str:
        return self.method


class Mixture(NamedTuple):
    """How one layer's experts are computed.

    In each round of a routed one, an expert serves up to `capacity` of a device's tokens. Without
    a capacity every expert runs on every token, and `why` explains that.
    """

    layer: str
    capacity: int | None = None
    why: str = ""

    def __str__(self) -> str:
        if self.capacity is None:
            return f"all on every token ({self.why})"
        return f"routed, each taking {self.capacity} of a device's tokens in a round"


_Call = TypeVar("_Call", Attention, SplitAttention, Mixture)


def _folded(calls: Sequence[_Call]) -> list[_Call]:
    rows = ((one.layer, str(one), one) for one in calls)
    return [alike[0]._replace(layer=name) for name, alike in repeats.fold(rows)]


@dataclass(frozen=True)
class CompiledStep:
    """What the compiler made of a step. The figures are for one device, and only XLA gives them.

    `memory_bytes` counts the state, the batch, the outputs and `working_bytes`. In a pipeline they
    are the fullest stage's, and `turns` are in the order in which they are started. `flops` are
    those of the products, the convolutions and cuDNN's attention. `shared` lists, for each program
    that alike blocks share, the path of each block's first layer. `tiles` has pairs of a layer and
    the number of tiles of tokens in which it runs. `capacity` is the memory of a real accelerator,
    and `host_bytes` is the host memory that one device offloads to.
    """

    step: str
    device: str
    memory_bytes: int | None
    working_bytes: int | None
    collectives: tuple[CompiledCollective, ...]
    attention: tuple[Attention, ...]
    text: str = field(repr=False)
    experts: tuple[Mixture, ...] = ()
    context: tuple[SplitAttention, ...] = ()
    turns: tuple[StageTask, ...] = field(default=(), repr=False)
    flops: int | None = None
    shared: tuple[tuple[str, ...], ...] = ()
    tiles: tuple[tuple[str, int], ...] = ()
    capacity: int | None = None
    host_bytes: int = 0

    @property
    def traffic_bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    @property
    def uncounted(self) -> str | None:
        """What `memory_bytes` leaves out, if anything: only a real GPU sizes cuDNN's workspace."""
        if not (calls := _UNSIZED_ATTENTION.findall(self.text)):
            return None
        what = "cuDNN's workspace for attention, which only a real GPU can size"
        shapes = [re.findall(r"\d+", shape) for kind, shape in calls if "Bias" in kind]
        if not shapes:
            return what
        scores = 4 * max(math.prod(map(int, shape)) for shape in shapes)
        return (
            f"{what}. With a bias or a dense mask it may hold all the scores of one call, which "
            f"are {show_bytes(scores)} in float32"
        )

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
        return _folded(self.attention)

    def folded_context(self) -> list[SplitAttention]:
        return _folded(self.context)

    def folded_experts(self) -> list[Mixture]:
        return _folded(self.experts)

    def lines(self) -> Iterator[str]:
        yield f"Compiled {self.step} step, for {self.device}:"
        if self.memory_bytes is not None:
            total, working = show_bytes(self.memory_bytes), show_bytes(self.working_bytes or 0)
            yield f"  memory per device: {total}, of which {working} is working memory"
        if self.host_bytes:
            yield f"  host memory per device: {show_bytes(self.host_bytes)}"
        if uncounted := self.uncounted:
            yield f"    not counted: {uncounted}"
        if self.flops is not None:
            yield f"  arithmetic per device: {self.flops:.3g} FLOPs"
        if self.text:
            yield f"  bytes sent per device: {show_bytes(self.traffic_bytes)}"
        sent: collections.Counter[str] = collections.Counter()
        for one in self.collectives:
            sent[f"{one.op} of {one.dtype} over {' and '.join(one.axes)}"] += one.bytes
        yield from (f"    {what}: {show_bytes(size)}" for what, size in sent.most_common())
        for name, alike in repeats.fold((layer, count, count) for layer, count in self.tiles):
            yield f"  {alike[0]} tiles of tokens for {name}"
        for paths, count in collections.Counter(self.shared).items():
            programs = "one program" if count == 1 else f"{count} programs"
            yield f"  {programs} for {repeats.name(paths)}"
        for one in self.folded_collectives()[:COLLECTIVES_SHOWN]:
            yield f"  {one.op} for {one.layer}: {show_bytes(one.bytes)}"
        yield from (f"  attention in {one.layer}: {one}" for one in self.folded_attention())
        yield from (f"  context in {one.layer}: {one}" for one in self.folded_context())
        yield from (f"  experts in {one.layer}: {one}" for one in self.folded_experts())
