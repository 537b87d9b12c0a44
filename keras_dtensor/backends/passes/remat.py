"""Rematerialisation: the backward pass recomputes what lies between marked layer outputs.

It rewrites the traced step, not the layers. So nothing is called twice, and a dropout mask or a
moving average is exactly what it would have been.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

from .graph import Note

# The names of marks on a split value that is about to be gathered. The backward pass gathers it
# again, so that the whole value need not be kept.
GATHERS = GATHER_KERNEL, GATHER_SEQUENCE = "gather a kernel", "gather a sequence"


class Step(NamedTuple):
    """One op of any backend. `note` is set on the marks to recompute between."""

    op: Any
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    pure: bool
    note: Note | None


def run(
    steps: Sequence[Step],
    values: dict[Any, Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    barrier: Callable[[list[Any]], Sequence[Any]],
    in_turn: bool = False,
) -> None:
    """Add every step's results to `values`.

    `barrier` gets a gradient and what a recomputation starts from. It returns equal values that
    a compiler can neither compute earlier nor recognise, or it would undo the recomputation.
    With `in_turn` it also gets the weights' gradients so far. The CPU's compiler would put those
    off and keep their inputs, while a GPU's overlaps them with the next recomputation.
    """
    segments, backward = _segments(steps)
    again: dict[Any, Any] = {}
    last_use = {key: number for number, step in enumerate(steps) for key in step.inputs}
    recent: list[Hashable] = []

    def waiting(number: int) -> list[Hashable]:
        """The backward results since the last call that are needed after this step."""
        keys = [key for key in recent if last_use.get(key, 0) > number]
        recent.clear()
        return keys

    def before_gather(number: int, name: str, tensors: list[Any]) -> Sequence[Any]:
        # Whole sequences outweigh the weights' gradients that wait for them; kernels do not.
        keys = waiting(number) if name == GATHER_SEQUENCE else []
        results = barrier([*tensors, *(values[key] for key in keys)])
        again.update(zip(keys, results[len(tensors) :], strict=True))
        return results[: len(tensors)]

    gathers = _Gathers(values, apply)
    for number, (step, is_backward) in enumerate(zip(steps, backward, strict=True)):
        given = [again[k] if is_backward and k in again else values[k] for k in step.inputs]
        is_gathered = gathers.follows(step, is_backward)
        if is_backward and not is_gathered:
            given = gathers.renewed(step, given, again, functools.partial(before_gather, number))
        values.update(zip(step.outputs, apply(step.op, given), strict=True))
        if in_turn and is_backward and step.pure and not is_gathered:
            recent += step.outputs
        if step.note and step.note.backward and (repeated := segments.pop(step.note.name, None)):
            made = {key for inner in repeated for key in inner.outputs}
            needs = (key for inner in repeated for key in inner.inputs if key not in made)
            keys = list(dict.fromkeys([step.outputs[0], *needs, *waiting(number)]))
            again.update(zip(keys, barrier([values[key] for key in keys]), strict=True))
            for inner in repeated:
                results = apply(inner.op, [again[key] for key in inner.inputs])
                again.update(zip(inner.outputs, results, strict=True))


class _Gathers:
    """Knows the values that are computed from one gathered value and constants alone."""

    def __init__(self, values: dict[Any, Any], apply: Any) -> None:
        self._values, self._apply = values, apply
        self._constants: set[Hashable] = set()
        self._gradients: set[Hashable] = set()
        # For each such value: the split one, and the steps from there, its mark first.
        self._recipes: dict[Hashable, tuple[Hashable, list[Step]]] = {}

    def follows(self, step: Step, is_backward: bool) -> bool:
        """Take note of a step. Returns whether it gives such a value."""
        varying = [key for key in step.inputs if key not in self._constants]
        known = [self._recipes[key] for key in varying if key in self._recipes]
        roots = {self._recipes[key][0] if key in self._recipes else key for key in varying}
        if step.note and step.note.name in GATHERS and not step.note.backward:
            self._recipes[step.outputs[0]] = step.inputs[0], [step]
        elif step.pure and known and len(roots) == 1 and not step.note:
            earlier = {id(inner): inner for _, steps in known for inner in steps}
            recipe = roots.pop(), [*earlier.values(), step]
            self._recipes.update(dict.fromkeys(step.outputs, recipe))
        else:
            if not varying:
                self._constants.update(step.outputs)
            elif is_backward:
                self._gradients.update(step.outputs)
            return False
        return True

    def renewed(
        self, step: Step, given: list[Any], recomputed: Container[Hashable], barrier: Any
    ) -> list[Any]:
        """A backward step's inputs, with such values made again once its gradient is there."""
        gradient = next((n for n, key in enumerate(step.inputs) if key in self._gradients), None)
        for position, key in enumerate(step.inputs):
            if gradient is None or key not in self._recipes:
                continue
            root, steps = self._recipes[key]
            if any(inner.outputs[0] in recomputed for inner in steps):
                continue
            name = steps[0].note and steps[0].note.name
            given[gradient], split = barrier(name, [given[gradient], self._values[root]])
            fresh = collections.ChainMap({root: split}, self._values)
            for inner in steps:
                results = self._apply(inner.op, [fresh[source] for source in inner.inputs])
                fresh.update(zip(inner.outputs, results, strict=True))
            given[position] = fresh[key]
        return given


def _segments(steps: Sequence[Step]) -> tuple[dict[str, list[Step]], list[bool]]:
    """The steps to repeat before each mark's gradient goes on, and which steps are backward."""
    members: dict[str, list[Step]] = {}
    pending: list[Step] = []
    backward = [False]
    for step in steps:
        if step.note is None or step.note.name in GATHERS:
            pending.append(step)
        else:
            if not step.note.backward and not backward[-1]:
                members[step.note.name] = pending
            pending = []
        backward.append(backward[-1] if step.note is None else step.note.backward)
    del backward[0]

    home = {key: name for name, own in members.items() for s in own for key in s.outputs}
    place = {id(step): name for name, own in members.items() for step in own}
    wanted, kept = set(), set()
    for step, is_backward in zip(steps, backward, strict=True):
        for key in step.inputs:
            if is_backward:
                wanted.add(key)
            elif key in home and home[key] != place.get(id(step)):
                kept.add(key)

    segments = {}
    for name, own in members.items():
        repeated = []
        for step in reversed(own):
            if step.pure and any(key in wanted and key not in kept for key in step.outputs):
                repeated.append(step)
                wanted.update(step.inputs)
        segments[name] = repeated[::-1]
    return segments, backward
