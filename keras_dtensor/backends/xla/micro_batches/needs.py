"""Finds the ops that give one part's values, and in which forms each must run."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator

from .forms import HINT, Flow, Form, Rows, Split
from .reading import Block, Op, Value

Need = tuple[Value, Form]


class Needs:
    """What it takes to make `wanted`. Whole values that `is_at_hand` accepts are not made again."""

    def __init__(
        self,
        flow: Flow,
        backward: Callable[[Value, Rows, list[Form]], Split | None],
        wanted: Iterable[Need],
        is_at_hand: Callable[[Value], bool] = lambda _: False,
        effects: Iterable[Op] = (),
    ) -> None:
        self.splits: dict[Op, dict[Split, None]] = collections.defaultdict(dict)
        # The whole values that are taken from outside.
        self.taken: list[Value] = []
        # The forms in which the block's arguments are needed.
        self.arguments: dict[Value, set[Form]] = collections.defaultdict(set)
        waiting, seen = list(wanted), set()
        for effect in effects:
            self.splits[effect][Split.whole(effect)] = None
            waiting += [(x, None) for x in effect.inputs]
        while waiting:
            value, form = need = waiting.pop()
            if need in seen:
                continue
            seen.add(need)
            op, split = value.maker, None
            if form is None and is_at_hand(value):
                self.taken.append(value)
                continue
            if op is None:
                self.arguments[value].add(form)
                continue
            if form is None:
                split = flow.splits.get(op) or Split.whole(op)
            elif flow.forms.get(value) == form:
                split = flow.splits.get(op)
            elif isinstance(form, Rows):
                split = backward(value, form, flow.of(op.inputs))
            if split is None:
                waiting.append((value, HINT if flow.forms.get(value) == HINT else None))
            else:
                self.splits[op][split] = None
                waiting += zip(op.inputs, split.inputs, strict=True)

    def in_order(self, block: Block) -> Iterator[tuple[Op, Split]]:
        return ((op, split) for op in block.ops for split in self.splits.get(op, ()))
