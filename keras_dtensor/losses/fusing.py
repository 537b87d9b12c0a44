"""Notes which layer made each tensor of a step, so that a loss can compute its logits itself."""

from __future__ import annotations

import keras

from .. import backends, context, patching
from ..backends.aliases import Tensor
from ..backends.cuts import Cut
from ..backends.protocols import FREE, Trace, tracing
from ..sharding import Layout, Plan
from . import heads
from .heads import Chunking, Head


class Noting(context.Interceptor):
    """`fuses` is None until a loss of this step asks for a head, since noting them takes time."""

    def __init__(self, fuses: bool | None) -> None:
        self.fuses = fuses
        self._known: dict[int, tuple[Tensor, Head]] = {}

    def end(self) -> None:
        self._known.clear()

    def layer_output(self, trace: Trace, output: context.Output) -> None:
        if not self.fuses:
            return
        if head := heads.head_of(output.layer, *output.arguments, output.original):
            self._known[id(output.original)] = output.original, head
        if found := self._known.get(id(output.original)):
            self._known[id(output.tensor)] = output.tensor, found[1]

    def take(self, trace: Trace, logits: Tensor) -> Head | None:
        if self.fuses is None:
            self.fuses = True
            raise context.Retrace
        if id(logits) not in self._known:
            return None
        patching.use(patching.FUSED_LOSS)
        head = self._known[id(logits)][1]
        trace.effects.bypassed += [tensor for tensor, made in self._known.values() if made is head]
        return head

    def total(
        self, trace: Trace, head: Head, labels: Tensor, weights: Tensor, chunks: int | None
    ) -> Tensor:
        raise NotImplementedError


class Heads(Noting):
    """For a step that is compiled."""

    def __init__(self, plan: Plan, rows: int | None, training: bool, fuses: bool | None) -> None:
        super().__init__(fuses)
        self._over_rows = Layout((plan.batch_axes,), plan.mesh)
        self._rows, self._training = rows, training
        self._reduce_dtype = plan.options.reduce_dtype
        # How the engine will deal the rows to micro-batches, if it will.
        self.cut: Cut | None = None

    def total(
        self, trace: Trace, head: Head, labels: Tensor, weights: Tensor, chunks: int | None
    ) -> Tensor:
        return heads.fused_sum(head, labels, weights, self._chunking(trace, head, chunks))

    def _chunking(self, trace: Trace, head: Head, chunks: int | None) -> Chunking:
        rows, (axis,), (parts,) = head.hidden.shape[0], self._over_rows.axes, self._over_rows.parts
        how = Chunking(chunks=chunks, with_gradients=self._training)
        if backends.current().device_kind() != "cpu":
            loops = keras.backend.backend() == "jax"  # DTensor would replicate a loop's arrays
            how = how._replace(align=self._over_rows.mesh.size == parts, in_a_loop=loops)
        is_even = rows == self._rows and rows % parts == 0
        # No chunk may span micro-batches, so each has groups of its own, or else is one chunk.
        if self.cut and is_even and self.cut.step == 1:
            how = how._replace(groups=self.cut.pieces)
        elif self.cut:
            how = how._replace(chunks=1)
        if parts == 1 or not is_even:
            return how
        return how._replace(
            groups=parts * how.groups,
            constrain=lambda x: trace.constrain(x, (axis, FREE, FREE)),
            reduce_dtype=self._reduce_dtype,
        )


def take_head(logits: Tensor) -> Head | None:
    """What made `logits`, for a loss that will not read them."""
    found, trace = context.find(Noting), tracing.current
    return found.take(trace, logits) if found and trace else None


def total(head: Head, labels: Tensor, weights: Tensor, chunks: int | None) -> Tensor:
    """The weighted sum of the tokens' losses, cut into chunks as suits the step."""
    found, trace = context.find(Noting), tracing.current
    if found and trace:
        return found.total(trace, head, labels, weights, chunks)
    return heads.fused_sum(head, labels, weights, Chunking(chunks=chunks))
