"""Rematerialisation: the backward pass recomputes what lies between marked layer outputs.

It rewrites the traced step, not the layers. So nothing is called twice, and a dropout mask or a
moving average is exactly what it would have been.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Callable, Container, Sequence

from ..aliases import Function, Tensor
from .graph import Note
from .ops import Key, NativeOp, Op

# The names of marks on a split value that is about to be gathered. The backward pass gathers it
# again, so that the whole value need not be kept.
GATHERS = GATHER_KERNEL, GATHER_SEQUENCE = "gather a kernel", "gather a sequence"
# The name of a mark before whose gradient the weights' gradients so far are completed. XLA would
# put those off, and keep their inputs, during what follows.
CATCH_UP = "complete the gradients"
# The end of the name of a mark before which only the cheap ops are recomputed.
SELECTIVE = " selectively"
# A product is costly if it sums more terms than this for each result, as LoRA's second does not.
CHEAP_TERMS = 64
# A kernel's gather may run ahead by this many products, which is about one block of a transformer.
PREFETCH = 8


def run(
    ops: Sequence[Op],
    values: dict[Key, Tensor],
    apply: Callable[[NativeOp, list[Tensor]], Sequence[Tensor]],
    barrier: Callable[[list[Tensor]], Sequence[Tensor]],
    in_turn: bool = False,
    limits_prefetch: bool = False,
) -> None:
    """Add every op's results to `values`.

    `barrier` gets a gradient and what a recomputation starts from. It returns equal values that
    a compiler can neither compute earlier nor recognise, or it would undo the recomputation.
    With `in_turn` it also gets the weights' gradients so far. XLA would put those off, and keep
    their inputs, during the next recomputation. Without `limits_prefetch`, a GPU's scheduler
    starts all the forward gathers at once if the devices are many, and sums all the gradients last.
    """
    segments, backward = _segments(ops)
    gathers = _Gathers(values, apply)
    prefetch = _Prefetch(ops if limits_prefetch else (), values, apply)
    backward_pass = _BackwardPass(ops, values, apply, barrier, limits_prefetch)
    for number, (op, is_backward) in enumerate(zip(ops, backward, strict=True)):
        given = backward_pass.inputs(op) if is_backward else [values[key] for key in op.inputs]
        is_gathered = gathers.follows(op, is_backward)
        if is_backward and not is_gathered:
            before = functools.partial(backward_pass.before_gather, number)
            given = gathers.renewed(op, given, backward_pass.again, before)
        elif op.outputs and op.outputs[0] in prefetch.released:
            given = [prefetch.released.pop(op.outputs[0])]
        values.update(zip(op.outputs, apply(op.native, given), strict=True))
        if not is_backward and not is_gathered and op.outputs and gathers.is_read_by(op):
            prefetch.after(number, op.outputs[0], barrier)
        if in_turn and is_backward and op.pure and not is_gathered:
            backward_pass.gradients.add(op)
        if op.note and op.note.backward and (repeated := segments.pop(op.note.name, None)):
            backward_pass.recompute(number, op.outputs[0], repeated)
        elif op.note == Note(CATCH_UP, backward=True):
            backward_pass.recompute(number, op.outputs[0], [])


class _BackwardPass:
    """The backward pass's copies of forward values, which it reads from behind a barrier."""

    def __init__(
        self,
        ops: Sequence[Op],
        values: dict[Key, Tensor],
        apply: Function,
        barrier: Function,
        limits_prefetch: bool,
    ) -> None:
        self._values, self._apply, self._barrier = values, apply, barrier
        self.again: dict[Key, Tensor] = {}
        self.gradients = _Gradients(ops, limits_prefetch)

    def inputs(self, op: Op) -> list[Tensor]:
        return [self.again[key] if key in self.again else self._values[key] for key in op.inputs]

    def before_gather(self, number: int, name: str, tensors: list[Tensor]) -> Sequence[Tensor]:
        keys = self.gradients.due_at_gather(number, name)
        results = self._barrier([*tensors, *(self._values[key] for key in keys)])
        self.again.update(zip(keys, results[len(tensors) :], strict=True))
        return results[: len(tensors)]

    def recompute(self, number: int, gradient: Key, segment: Sequence[Op]) -> None:
        made = {key for op in segment for key in op.outputs}
        needs = (key for op in segment for key in op.inputs if key not in made)
        keys = list(dict.fromkeys([gradient, *needs, *self.gradients.all_due(number)]))
        hidden = self._barrier([self._values[key] for key in keys])
        self.again.update(zip(keys, hidden, strict=True))
        for op in segment:
            results = self._apply(op.native, [self.again[key] for key in op.inputs])
            self.again.update(zip(op.outputs, results, strict=True))


class _Gradients:
    """Says which backward results must be complete at each barrier. Each is due once."""

    def __init__(self, ops: Sequence[Op], limits_prefetch: bool) -> None:
        self._limits_prefetch = limits_prefetch
        self._last_use = {key: number for number, op in enumerate(ops) for key in op.inputs}
        self._recent: list[Key] = []
        # For each of the latest kernels' gathers, what was recent then.
        self._behind: collections.deque[list[Key]] = collections.deque()

    def add(self, op: Op) -> None:
        self._recent += op.outputs

    def due_at_gather(self, number: int, name: str) -> list[Key]:
        # Whole sequences outweigh the weights' gradients that wait for them; kernels do not.
        if name == GATHER_SEQUENCE:
            return self._take_recent(number)
        if not self._limits_prefetch:
            return []
        # Only the gradients from some kernels back, so that the others' sums overlap.
        self._behind.append(self._take_recent(number))
        return self._needed(number, self._behind.popleft()) if len(self._behind) > PREFETCH else []

    def all_due(self, number: int) -> list[Key]:
        late = [key for old in self._behind for key in old]
        self._behind.clear()
        return self._needed(number, late) + self._take_recent(number)

    def _take_recent(self, number: int) -> list[Key]:
        keys, self._recent = self._recent, []
        return self._needed(number, keys)

    def _needed(self, number: int, keys: Sequence[Key]) -> list[Key]:
        """Return the keys that are still read after op `number`."""
        return [key for key in keys if self._last_use.get(key, 0) > number]


class _Prefetch:
    """Makes each kernel's forward gather wait for the product `PREFETCH` kernels before it."""

    def __init__(self, ops: Sequence[Op], values: dict[Key, Tensor], apply: Function) -> None:
        self._values, self._apply = values, apply
        self._makers = {key: op for op in ops for key in op.outputs}
        self._marks = [(n, op) for n, op in enumerate(ops) if op.note == Note(GATHER_KERNEL)]
        # By the output of its mark, each split kernel that has passed a barrier.
        self.released: dict[Key, Tensor] = {}

    def after(self, number: int, product: Key, barrier: Function) -> None:
        """Tie a later gather to this product.

        Both pass the barrier, as XLA drops an unused operand.
        """
        position = bisect.bisect(self._marks, number, key=lambda mark: mark[0]) + PREFETCH - 1
        if position >= len(self._marks):
            return
        mark = self._marks[position][1]
        if (
            mark.outputs[0] not in self.released
            and (split := self._early(mark.inputs[0])) is not None
        ):
            given = [self._values[product], split]
            self._values[product], self.released[mark.outputs[0]] = barrier(given)

    def _early(self, key: Key, depth: int = 3) -> Tensor:
        """A value that only a cast and a constraint are away from what is known, or None."""
        if key in self._values:
            return self._values[key]
        op = self._makers[key]
        if not depth or not op.pure or len(op.inputs) != 1 or len(op.outputs) != 1:
            return None
        source = self._early(op.inputs[0], depth - 1)
        return None if source is None else self._apply(op.native, [source])[0]


class _Gathers:
    """Knows the values that are computed from one gathered value, constants and scalars."""

    def __init__(self, values: dict[Key, Tensor], apply: Function) -> None:
        self._values, self._apply = values, apply
        self._constants: set[Key] = set()
        self._gradients: set[Key] = set()
        # For each such value: the split one, and the ops from there, its mark first.
        self._recipes: dict[Key, tuple[Key, list[Op]]] = {}
        # The split sequence that was last gathered again, and what was made of it.
        self._latest: tuple[Key, collections.ChainMap[Key, Tensor]] = None, collections.ChainMap()

    def follows(self, op: Op, is_backward: bool) -> bool:
        """Take note of an op. Returns whether it gives such a value."""
        varying = [x for x in op.inputs if x not in self._constants and not self._is_scalar(x)]
        known = [self._recipes[key] for key in varying if key in self._recipes]
        roots = {self._recipes[key][0] if key in self._recipes else key for key in varying}
        if op.note and op.note.name in GATHERS and not op.note.backward:
            self._recipes[op.outputs[0]] = op.inputs[0], [op]
        elif op.pure and known and len(roots) == 1 and not op.note:
            earlier = {id(inner): inner for _, ops in known for inner in ops}
            recipe = roots.pop(), [*earlier.values(), op]
            self._recipes.update(dict.fromkeys(op.outputs, recipe))
        else:
            if not varying:
                self._constants.update(op.outputs)
            elif is_backward:
                self._gradients.update(op.outputs)
            return False
        return True

    def _is_scalar(self, key: Key) -> bool:
        """Return whether this is one number, such as float8's scale, which is free to keep."""
        return getattr(self._values[key], "shape", None) == ()

    def is_read_by(self, op: Op) -> bool:
        return any(key in self._recipes for key in op.inputs)

    def renewed(
        self, op: Op, given: list[Tensor], recomputed: Container[Key], barrier: Function
    ) -> list[Tensor]:
        """A backward op's inputs, with such values made again once its gradient is there."""
        gradient = next((n for n, key in enumerate(op.inputs) if key in self._gradients), None)
        for position, key in enumerate(op.inputs):
            if gradient is None or key not in self._recipes or self._is_scalar(key):
                continue
            root, ops = self._recipes[key]
            if any(inner.outputs[0] in recomputed for inner in ops):
                continue
            name = ops[0].note and ops[0].note.name
            # The products that read one sequence, such as three projections, share its gather.
            if name != GATHER_SEQUENCE or self._latest[0] != root:
                given[gradient], split = barrier(name, [given[gradient], self._values[root]])
                fresh = collections.ChainMap({root: split}, self._values)
                self._latest = (root, fresh) if name == GATHER_SEQUENCE else self._latest
            else:
                fresh = self._latest[1]
            for inner in (inner for inner in ops if inner.outputs[0] not in fresh.maps[0]):
                results = self._apply(inner.native, [fresh[source] for source in inner.inputs])
                fresh.update(zip(inner.outputs, results, strict=True))
            given[position] = fresh[key]
        return given


def _segments(ops: Sequence[Op]) -> tuple[dict[str, list[Op]], list[bool]]:
    """The ops to repeat before each mark's gradient goes on, and which ops are backward."""
    members: dict[str, list[Op]] = {}
    pending: list[Op] = []
    backward = [False]
    for op in ops:
        if op.note is None or op.note.name in (*GATHERS, CATCH_UP):
            pending.append(op)
        else:
            if not op.note.backward and not backward[-1]:
                members[op.note.name] = pending
            pending = []
        backward.append(backward[-1] if op.note is None else op.note.backward)
    del backward[0]

    home = {key: name for name, own in members.items() for op in own for key in op.outputs}
    place = {id(op): name for name, own in members.items() for op in own}
    wanted, kept = set(), set()
    for op, is_backward in zip(ops, backward, strict=True):
        for key in op.inputs:
            if is_backward:
                wanted.add(key)
            elif key in home and home[key] != place.get(id(op)):
                kept.add(key)

    segments = {}
    for name, own in members.items():
        repeated = []
        for op in reversed(own):
            is_repeatable = op.pure and not (op.is_costly and name.endswith(SELECTIVE))
            if is_repeatable and any(key in wanted and key not in kept for key in op.outputs):
                repeated.append(op)
                wanted.update(op.inputs)
        segments[name] = repeated[::-1]
    return segments, backward
