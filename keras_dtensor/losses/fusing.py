"""Notes which layer made each tensor of a step, so that a loss can compute its logits itself."""

from __future__ import annotations

from collections.abc import Hashable

import keras

from .. import backends, context, patching
from ..backends.aliases import Tensor
from ..backends.cuts import Cut
from ..backends.protocols import FREE, Trace, tracing
from ..parallel import pipeline
from ..parallel.context import Split
from ..sharding import Layout, Plan
from ..sharding.layout import names_in
from . import heads
from .heads import Chunking, Head


class Noting(context.Interceptor):
    """Remembers, for each output of a linear layer, the `Head` that would compute it again.

    That takes time, so `fuses` is None until a loss asks for a head, and a layer like an earlier
    one is passed over until a loss asks for its output. The step is then traced again.
    """

    # Whether the shortcut is turned off, and whether a loss has taken it.
    is_off = is_used = False

    def __init__(self, fuses: bool | None) -> None:
        self.fuses = fuses
        # By a tensor's id: the tensor, and its head or the layer that was passed over.
        self._known: dict[int, tuple[Tensor, Head | keras.Layer]] = {}
        # The first layer for each shape of kernel, and the ids of others that are heads too.
        self._firsts: dict[Hashable, keras.Layer] = {}
        self._wanted: set[int] = set()

    def end(self) -> None:
        self._known.clear()

    def layer_output(self, trace: Trace, output: context.Output) -> None:
        if not self.fuses:
            return
        layer, tensor = output.layer, output.original
        if self._is_repeated(layer):
            self._known[id(tensor)] = tensor, layer
        elif head := heads.head_of(layer, *output.arguments, tensor):
            self._known[id(tensor)] = tensor, head
        if found := self._known.get(id(tensor)):
            self._known[id(output.tensor)] = output.tensor, found[1]

    def _is_repeated(self, layer: keras.Layer) -> bool:
        if type(layer) is not keras.layers.Dense or id(layer) in self._wanted:
            return False
        shapes = tuple(tuple(weight.shape) for weight in layer.weights)
        return self._firsts.setdefault(shapes, layer) is not layer

    def take(self, trace: Trace, logits: Tensor) -> Head | None:
        """Return the head that made `logits`, if one did, and mark its outputs as bypassed."""
        if self.fuses is None:
            self.fuses = True
            raise context.Retrace
        if id(logits) not in self._known:
            return None
        head = self._known[id(logits)][1]
        if not isinstance(head, Head):
            # All at once, since a model may have more heads than a step may have traces.
            passed = (made for _, made in self._known.values() if not isinstance(made, Head))
            self._wanted.update(map(id, passed))
            raise context.Retrace
        patching.use(patching.BYPASSES)
        trace.effects.bypassed += [tensor for tensor, made in self._known.values() if made is head]
        return head

    def total(
        self, trace: Trace, head: Head, labels: Tensor, weights: Tensor, chunks: int | None
    ) -> Tensor:
        raise NotImplementedError


class Heads(Noting):
    """Computes the fused loss in a compiled step, with each device's tokens as its own groups."""

    def __init__(self, plan: Plan, rows: int | None, training: bool, fuses: bool | None) -> None:
        super().__init__(fuses)
        self._over_rows = Layout((plan.batch_axes,), plan.mesh)
        self._rows, self._training, self._split = rows, training, Split.of(plan)
        self._reduce_dtype = plan.options.reduce_dtype
        # How the engine will deal the rows to micro-batches, if it will.
        self.cut: Cut | None = None

    def total(
        self, trace: Trace, head: Head, labels: Tensor, weights: Tensor, chunks: int | None
    ) -> Tensor:
        shape, (parts,) = tuple(head.hidden.shape), self._over_rows.parts
        is_even = shape[0] == self._rows and shape[0] % parts == 0
        axes, parts = (names_in(self._over_rows.axes[0]), parts) if is_even else ((), 1)
        if len(shape) > 2 and self._split.takes(shape[1]):
            labels, weights = (keras.ops.reshape(x, shape[:-1]) for x in (labels, weights))
            given = zip((head.hidden, labels, weights), (0, -1, 0), strict=True)
            hidden, labels, weights = (self._split.as_rows(x, parts, fill) for x, fill in given)
            head = head._replace(hidden=hidden)
            axes, parts = axes + self._split.axes, parts * self._split.parts
        how = self._chunking(chunks, is_even)
        if parts > 1:
            how = how._replace(
                groups=parts * how.groups,
                constrain=lambda x: trace.constrain(x, (axes, FREE, FREE)),
                reduce_dtype=self._reduce_dtype,
            )
        return heads.fused_sum(head, labels, weights, how)

    def _chunking(self, chunks: int | None, is_even: bool) -> Chunking:
        """Choose how one device cuts its tokens into chunks."""
        how = Chunking(chunks=chunks, with_gradients=self._training)
        if backends.current().device_kind() != "cpu":
            has_all = self._over_rows.mesh.size == self._over_rows.parts[0] * self._split.parts
            how = how._replace(align=has_all, in_a_loop=chunks_in_a_loop())
        # No chunk may span micro-batches, so each has groups of its own, or else is one chunk.
        if self.cut and is_even and self.cut.step == 1:
            return how._replace(groups=self.cut.chunks)
        return how._replace(chunks=1) if self.cut else how


def chunks_in_a_loop() -> bool:
    """Return whether the chunks are a loop's turns. DTensor would replicate a loop's arrays."""
    return backends.current().device_kind() != "cpu" and keras.backend.backend() == "jax"


def is_allowed() -> bool:
    """Return whether a loss may depart from Keras's ops, and if so record that one does."""
    if (found := context.find(Noting)) is None:
        return True
    found.is_used = not found.is_off
    return found.is_used


def take_head(logits: Tensor) -> Head | None:
    """Return the head that made `logits`, or None. The caller must then not read the logits."""
    found, trace = context.find(Noting), tracing.current
    return found.take(trace, logits) if found and trace else None


def total(head: Head, labels: Tensor, weights: Tensor, chunks: int | None) -> Tensor:
    """Return the weighted sum of the tokens' losses, computed in chunks that suit the step."""
    found, trace = context.find(Noting), tracing.current
    if found and trace:
        with pipeline.with_the_head():
            return found.total(trace, head, labels, weights, chunks)
    return heads.fused_sum(head, labels, weights, Chunking(chunks=chunks))
