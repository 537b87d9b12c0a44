"""Decides which passes through the batch a step needs, and what each of them adds up."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ...cuts import Cut, RowsMeet
from ...passes import tags
from . import rules
from .flows import Follower
from .forms import HINT, SUM, Flow, Partial, Rows, Split
from .needs import Needs
from .reading import BARRIER, Block, Op, Value

# A loss that compares all rows with each other takes two. Each BatchNormalization takes two more.
MAX_COSTLY_PASSES = 2


class _Time(NamedTuple):
    """So many passes must be over, the first of them because of the op with number `cause`."""

    passes: int = 0
    cause: int = -1


class Pass(NamedTuple):
    """`results` are added up, or put together, from the parts."""

    results: list[Value]
    needs: Needs

    @property
    def is_costly(self) -> bool:
        return any(op.has_product for op in self.needs.splits)


def _behind_views(value: Value) -> Value:
    while (op := value.maker) and len(op.inputs) == 1 and rules.linear_inputs(op, [0]):
        if op.inputs[0].size != value.size:
            break
        value = op.inputs[0]
    return value


class Schedule:
    """`stages[n]` are the ops that run on whole values before `passes[n]`, or after the last.

    An op that `waits` for whole sums is not moved into the passes to be added up after it. Unless
    it `is_cut`, the step has no passes.
    """

    def __init__(
        self, block: Block, cut: Cut, waits: Callable[[Op], bool] | None = None, is_cut: bool = True
    ) -> None:
        self._waits, self._is_cut = waits, is_cut
        self.block, self.cut, self.flow = Block(block.arguments, [], block.results), cut, Flow()
        self.follower = Follower(cut.pieces)
        # When a value can be had whole, and when a part of it can.
        self._whole: dict[Value, _Time] = collections.defaultdict(_Time)
        self._part: dict[Value, _Time] = {}
        # What only a pass gives whole. What comes of the batch without any product needs none.
        self._from_parts: set[Value] = set()
        self._from_batch: set[Value] = set()
        # What some op needs whole, so that its parts are put together.
        self._joined: set[Value] = set()
        self._from_sums: set[Value] = set()
        self._rows = 0
        for op in block.ops:
            self._follow(op)
        self._defer_sums()
        self.passes, self.stages = self._arrange()
        self.costly_passes = sum(one.is_costly for one in self.passes)
        if self.costly_passes > MAX_COSTLY_PASSES:
            raise self._refusal(max(self._part[x] for x in self.passes[-1].results))
        if self.costly_passes > 1 and self.passes[-1].is_costly:
            self._put_off()

    @property
    def notes(self) -> list[str]:
        """The work that is repeated, or is not split."""
        notes = {
            "the forward pass (micro-batches run it twice, as rows meet)": self.costly_passes > 1,
            "the products in which rows meet (all micro-batches at once)": self._has_whole_products,
        }
        return [note for note, holds in notes.items() if holds and self._is_cut]

    @property
    def _has_whole_products(self) -> bool:
        """Whether any product is of all the rows at once."""
        inputs = (x for stage in self.stages for op in stage if op.has_product for x in op.inputs)
        return any(x in self._from_batch and x not in self._from_sums for x in inputs)

    def _follow(self, op: Op) -> None:
        self.block.ops.append(op)
        whole = max((self._whole[x] for x in op.inputs), default=_Time())
        self._whole.update(dict.fromkeys(op.outputs, whole))
        # No pass may repeat an op with an effect, so its results are taken as the batch's are.
        if op.has_effect or not self._from_batch.isdisjoint(op.inputs):
            self._from_batch.update(op.outputs)
        elif self._is_cut and op.name == BARRIER and tags.ROWS in str(op.location):
            self._from_batch.update(op.outputs)
            self._rows = op.outputs[0].shape[0]
            self._cut(op.outputs[0])
            return
        if self._in_parts(op):
            return
        if not self._from_sums.isdisjoint(op.inputs):
            self._from_sums.update(op.outputs)
        # After an op that needs all the rows, such as a table's lookup, they can part again.
        for value in self._from_batch.intersection(op.outputs) - self._from_sums:
            if value.shape[:1] == (self._rows,) and value.shape.count(self._rows) == 1:
                self._cut(value)

    def _cut(self, value: Value) -> None:
        self.flow.forms[value], self._part[value] = Rows(0, self.cut.run), self._whole[value]

    def _in_parts(self, op: Op) -> bool:
        """Have an op work on each part, if it can and should."""
        given = [x if isinstance(x, Rows) or x == HINT else None for x in self.flow.of(op.inputs)]
        if not (varying := [x for x, form in zip(op.inputs, given, strict=True) if form]):
            return False
        heavy, number = self._from_parts.intersection(varying), len(self.block.ops) - 1
        if (split := self.follower.forward(op, given)) is None:
            self._joined.update(map(_behind_views, heavy))
            return False
        pairs = zip(op.outputs, split.outputs, strict=True)
        sums = [x for x, form in pairs if isinstance(form, Partial)]
        self._from_sums.update(sums)
        # A sum of what is whole anyway needs no pass, and what comes of it need not wait for one.
        if sums and self._joined.issuperset(map(_behind_views, heavy)):
            return False
        time = max(self._part[x] if x in varying else self._whole[x] for x in op.inputs)
        if None in split.outputs:
            self._set_apart(op, split)
        self.flow.add(op, split)
        self._part.update(dict.fromkeys(op.outputs, time))
        if heavy or op.has_product or op.name == "gather":
            after = _Time(time.passes + 1, time.cause if time.passes else number)
            self._whole.update(dict.fromkeys(op.outputs, after))
            self._from_parts.update(op.outputs)
        else:
            whole = max(self._whole[x] for x in op.inputs)
            self._whole.update(dict.fromkeys(op.outputs, whole))
        return True

    def _set_apart(self, op: Op, split: Split) -> None:
        """Have a copy of a loop give the results that no row touches, such as its counter.

        The copy gets zeros for the rows, and the compiler drops all that it does with those.
        """
        inputs = [
            Value(x.type, x.shape, is_idle=True) if form else x
            for x, form in zip(op.inputs, split.inputs, strict=True)
        ]
        copy = dataclasses.replace(op, inputs=inputs, outputs=[], has_product=False)
        for position, (value, form) in enumerate(zip(op.outputs, split.outputs, strict=True)):
            copy.outputs.append(Value(value.type, value.shape) if form else value)
            op.outputs[position] = value if form else Value(value.type, value.shape, op)
            copy.outputs[-1].maker = copy
        self._from_batch.difference_update(copy.outputs)
        self._follow(copy)

    def _defer_sums(self) -> None:
        """Take each sum through the linear ops after it, as long as it gets no larger.

        A gradient is then added up in float32 and in its layout, and LoRA's for the adapters alone.
        """
        times = {x: self._part[x] for x, form in self.flow.forms.items() if form == SUM}
        linear: dict[Op, list[Value]] = {}
        users = collections.defaultdict(list)
        for op in self.block.ops:
            for value in op.inputs:
                users[value].append(op)
            summed = [n for n, x in enumerate(op.inputs) if x in times]
            if (
                not summed
                or op in self.flow.splits
                or list(rules.linear_inputs(op, summed)) != summed
                or (self._waits and self._waits(op))
            ):
                continue
            sums, time = [op.inputs[n] for n in summed], times[op.inputs[summed[0]]]
            is_there = (self._whole[x].passes <= time.passes for x in op.inputs if x not in sums)
            if all(is_there) and all(times[x].passes == time.passes for x in sums):
                linear[op], times[op.outputs[0]] = sums, time
        sizes, deferred, results = {}, set(), set(self.block.results)
        for value in reversed(times):
            sizes[value] = value.size
            if value not in results and all(op in linear for op in users[value]):
                later = sum(sizes.get(op.outputs[0], op.outputs[0].size) for op in users[value])
                if later <= value.size:
                    sizes[value] = later
                    deferred.add(value)
        for op, sums in linear.items():
            if all(x in deferred and self.flow.forms.get(x) == SUM for x in sums):
                self.flow.add(
                    op, Split(tuple(SUM if x in sums else None for x in op.inputs), (SUM,))
                )
                self._part[op.outputs[0]] = times[op.outputs[0]]
                self._from_parts.update(op.outputs)

    def _put_off(self) -> None:
        """Leave to the last pass what no pass waits for, so that the others need not go back."""
        awaited = self._awaited(self.passes)
        for value in (x for one in self.passes for x in one.results if x not in awaited):
            self._part[value] = self._part[value]._replace(passes=len(self.passes) - 1)
        self.passes, self.stages = self._arrange()

    def _awaited(self, passes: list[Pass]) -> set[Value]:
        """The whole values that these take, and all that those come of."""
        found: set[Value] = set()
        waiting = [x for one in passes for x in one.needs.taken]
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                if value.maker and value not in self._from_parts:
                    waiting += value.maker.inputs
        return found

    def _arrange(self) -> tuple[list[Pass], list[list[Op]]]:
        results: dict[int, list[Value]] = collections.defaultdict(list)
        outside = {op for op in self.block.ops if op.has_effect}
        waiting, seen = [*self.block.results, *(x for op in outside for x in op.inputs)], set()
        count = max((self._whole[x].passes for x in waiting), default=0)
        passes = []
        for number in reversed(range(-1, count)):
            while waiting:
                if (value := waiting.pop()) in seen or value.maker is None:
                    continue
                seen.add(value)
                if value not in self._from_parts:
                    outside.add(value.maker)
                    waiting += value.maker.inputs
                elif self.flow.forms[value] == HINT:
                    raise self._refusal(self._whole[value])
                else:
                    results[self._part[value].passes].append(value)
            if number >= 0:
                wanted = [(x, self.flow.forms[x]) for x in results[number]]
                needs = Needs(
                    self.flow, self.follower.backward, wanted, self._from_batch.__contains__
                )
                passes.append(Pass(results[number], needs))
                waiting += needs.taken
        stages: list[list[Op]] = [[] for _ in range(count + 1)]
        awaited = self._awaited(passes)
        for op in filter(outside.__contains__, self.block.ops):
            first = max((self._whole[x].passes for x in op.inputs), default=0)
            stages[count if awaited.isdisjoint(op.outputs) else first].append(op)
        return passes[::-1], stages

    def _refusal(self, time: _Time) -> RowsMeet:
        return RowsMeet(tags.read_layer(str(self.block.ops[time.cause].location)))
