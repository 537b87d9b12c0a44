"""Decides which passes over the micro-batches a step needs, and what each pass accumulates.

A pass is one loop over all the micro-batches. Most steps need one, which runs the forward and the
backward pass and sums the gradients; the optimizer follows on whole values. A value that depends on
all the examples is known only when a pass has ended, so ops that use it run in the next one.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...cuts import CrossExampleDependency, Cut
from ...passes import tags
from . import rules
from .backward_slice import BackwardSlice
from .placements import HINT, SUM, BlockPlacements, Partial, Rows, Split
from .propagation import Propagator
from .reading import BARRIER, Block, Op, Value

# A contrastive loss takes two passes. Each BatchNormalization takes two more.
MAX_COSTLY_PASSES = 2


class _Time(NamedTuple):
    """When a value is available: after this many `passes`.

    `cause` is the number of the op that made the first pass necessary, for the error message.
    """

    passes: int = 0
    cause: int = -1


class Pass(NamedTuple):
    """One loop over the micro-batches, which reduces or concatenates their `results`."""

    results: list[Value]
    backward_slice: BackwardSlice

    @property
    def is_costly(self) -> bool:
        """Whether the pass has a matrix product, a convolution or attention."""
        return any(op.has_product for op in self.backward_slice.splits)


def _behind_views(value: Value) -> Value:
    """Return the value that `value` is only a reshape, a transpose or a cast of."""
    while (op := value.maker) and len(op.inputs) == 1 and rules.linear_inputs(op, [0]):
        if op.inputs[0].size != value.size:
            break
        value = op.inputs[0]
    return value


class Schedule:
    """A block's ops, arranged as `passes` and as the ops that run on whole values around them.

    `whole_ops[n]` run before `passes[n]`, and the last list runs after all the passes. A linear op
    on a sum may move into the pass, unless `waits` is true of that op. With `is_cut=False` there
    are no passes, and every op runs on whole values. The passes split the batch's marked arrays,
    and the block's arguments that are in `starts`.
    """

    def __init__(
        self,
        block: Block,
        cut: Cut,
        waits: Callable[[Op], bool] | None = None,
        is_cut: bool = True,
        starts: Mapping[Value, Rows] | None = None,
    ) -> None:
        self._waits, self._is_cut = waits, is_cut
        self.block, self.cut, self.placed = (
            Block(block.arguments, [], block.results),
            cut,
            BlockPlacements(),
        )
        self.propagator = Propagator(cut.chunks)
        # When each value is available whole, and when a micro-batch's share of it is.
        self._whole_at: dict[Value, _Time] = collections.defaultdict(_Time)
        self._split_at: dict[Value, _Time] = {}
        # The values that only a pass can give whole. One that is computed from the batch without
        # a product or a gather is cheap to compute whole, and needs no pass.
        self._from_passes: set[Value] = set()
        self._from_batch: set[Value] = set()
        # The values that some op needs whole, so that a pass concatenates them anyway.
        self._joined: set[Value] = set()
        self._from_sums: set[Value] = set()
        self._rows = 0
        for value, placement in (starts or {}).items():
            self.placed.values[value], self._split_at[value] = placement, _Time()
            self._from_batch.add(value)
        for op in block.ops:
            self._follow(op)
        self._defer_sums()
        self.passes, self.whole_ops = self._arrange()
        self.costly_passes = sum(one.is_costly for one in self.passes)
        if self.costly_passes > MAX_COSTLY_PASSES:
            raise self._refusal(max(self._split_at[x] for x in self.passes[-1].results))
        if self.costly_passes > 1 and self.passes[-1].is_costly:
            self._postpone_results()

    @property
    def notes(self) -> list[str]:
        """The lines for `plan.replicated`: work that is repeated, or is not split."""
        notes = {
            "the forward pass (micro-batches run it twice: examples interact)": self.costly_passes
            > 1,
            "the products across examples (all micro-batches at once)": self._has_whole_products,
        }
        return [note for note, holds in notes.items() if holds and self._is_cut]

    @property
    def _has_whole_products(self) -> bool:
        """Whether any product runs outside the passes, on all the rows at once."""
        inputs = (x for ops in self.whole_ops for op in ops if op.has_product for x in op.inputs)
        return any(x in self._from_batch and x not in self._from_sums for x in inputs)

    def _follow(self, op: Op) -> None:
        """Append an op, and record its outputs' placements and when they are available."""
        self.block.ops.append(op)
        whole = max((self._whole_at[x] for x in op.inputs), default=_Time())
        self._whole_at.update(dict.fromkeys(op.outputs, whole))
        # No pass may repeat an op with an effect, so its results are taken as the batch's are.
        if op.has_effect or not self._from_batch.isdisjoint(op.inputs):
            self._from_batch.update(op.outputs)
        elif self._is_cut and op.name == BARRIER and tags.ROWS in str(op.location):
            self._from_batch.update(op.outputs)
            self._rows = op.outputs[0].shape[0]
            self._cut(op.outputs[0])
            return
        if self._try_split(op):
            return
        if not self._from_sums.isdisjoint(op.inputs):
            self._from_sums.update(op.outputs)
        # After an op that needs all the rows, such as a table's lookup, they are split again.
        for value in self._from_batch.intersection(op.outputs) - self._from_sums:
            if value.shape[:1] == (self._rows,) and value.shape.count(self._rows) == 1:
                self._cut(value)

    def _cut(self, value: Value) -> None:
        """Record that each micro-batch takes its rows by slicing this whole value."""
        self.placed.values[value], self._split_at[value] = (
            Rows(0, self.cut.run),
            self._whole_at[value],
        )

    def _try_split(self, op: Op) -> bool:
        """Let an op run on each micro-batch, if it can and should. Return whether it does."""
        given = [x if isinstance(x, Rows) or x == HINT else None for x in self.placed.of(op.inputs)]
        if not (varying := [x for x, placement in zip(op.inputs, given, strict=True) if placement]):
            return False
        heavy, number = self._from_passes.intersection(varying), len(self.block.ops) - 1
        if (split := self.propagator.forward(op, given)) is None:
            self._joined.update(map(_behind_views, heavy))
            return False
        pairs = zip(op.outputs, split.outputs, strict=True)
        sums = [x for x, placement in pairs if isinstance(placement, Partial)]
        self._from_sums.update(sums)
        # A sum of values that are whole anyway needs no pass, so its users need not wait for one.
        if sums and self._joined.issuperset(map(_behind_views, heavy)):
            return False
        time = max(self._split_at[x] if x in varying else self._whole_at[x] for x in op.inputs)
        if None in split.outputs:
            self._copy_loop_for_counters(op, split)
        self.placed.add(op, split)
        self._split_at.update(dict.fromkeys(op.outputs, time))
        if heavy or op.has_product or op.name == "gather":
            after = _Time(time.passes + 1, time.cause if time.passes else number)
            self._whole_at.update(dict.fromkeys(op.outputs, after))
            self._from_passes.update(op.outputs)
        else:
            whole = max(self._whole_at[x] for x in op.inputs)
            self._whole_at.update(dict.fromkeys(op.outputs, whole))
        return True

    def _copy_loop_for_counters(self, op: Op, split: Split) -> None:
        """Let a copy of a loop give the results that depend on no row, such as the loop's counter.

        The copy gets zeros for the rows, and the compiler drops all that it does with them.
        """
        inputs = [
            Value(x.type, x.shape, is_idle=True) if placement else x
            for x, placement in zip(op.inputs, split.inputs, strict=True)
        ]
        copy = dataclasses.replace(op, inputs=inputs, outputs=[], has_product=False)
        for position, (value, placement) in enumerate(zip(op.outputs, split.outputs, strict=True)):
            copy.outputs.append(Value(value.type, value.shape) if placement else value)
            op.outputs[position] = value if placement else Value(value.type, value.shape, op)
            copy.outputs[-1].maker = copy
        self._from_batch.difference_update(copy.outputs)
        self._follow(copy)

    def _defer_sums(self) -> None:
        """Move the linear ops that follow a sum into the pass, as long as the sum gets no larger.

        A gradient is then accumulated in float32 and in its final layout. With LoRA, only the
        adapters' gradients are accumulated.
        """
        times = {
            x: self._split_at[x] for x, placement in self.placed.values.items() if placement == SUM
        }
        linear: dict[Op, list[Value]] = {}
        users = collections.defaultdict(list)
        for op in self.block.ops:
            for value in op.inputs:
                users[value].append(op)
            summed = [n for n, x in enumerate(op.inputs) if x in times]
            if (
                not summed
                or op in self.placed.splits
                or list(rules.linear_inputs(op, summed)) != summed
                or (self._waits and self._waits(op))
            ):
                continue
            sums, time = [op.inputs[n] for n in summed], times[op.inputs[summed[0]]]
            is_there = (self._whole_at[x].passes <= time.passes for x in op.inputs if x not in sums)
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
            if all(x in deferred and self.placed.values.get(x) == SUM for x in sums):
                self.placed.add(
                    op, Split(tuple(SUM if x in sums else None for x in op.inputs), (SUM,))
                )
                self._split_at[op.outputs[0]] = times[op.outputs[0]]
                self._from_passes.update(op.outputs)

    def _postpone_results(self) -> None:
        """Move each result that no later pass takes to the last pass.

        The earlier passes then need not run the backward pass.
        """
        awaited = self._awaited(self.passes)
        for value in (x for one in self.passes for x in one.results if x not in awaited):
            self._split_at[value] = self._split_at[value]._replace(passes=len(self.passes) - 1)
        self.passes, self.whole_ops = self._arrange()

    def _awaited(self, passes: list[Pass]) -> set[Value]:
        """Return the whole values that `passes` take, and the values that those depend on."""
        found: set[Value] = set()
        waiting = [x for one in passes for x in one.backward_slice.taken]
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                if value.maker and value not in self._from_passes:
                    waiting += value.maker.inputs
        return found

    def _arrange(self) -> tuple[list[Pass], list[list[Op]]]:
        """Return the passes and the whole ops, found backwards from the block's results."""
        results: dict[int, list[Value]] = collections.defaultdict(list)
        outside = {op for op in self.block.ops if op.has_effect}
        waiting, seen = [*self.block.results, *(x for op in outside for x in op.inputs)], set()
        count = max((self._whole_at[x].passes for x in waiting), default=0)
        passes = []
        for number in reversed(range(-1, count)):
            while waiting:
                if (value := waiting.pop()) in seen or value.maker is None:
                    continue
                seen.add(value)
                if value not in self._from_passes:
                    outside.add(value.maker)
                    waiting += value.maker.inputs
                elif self.placed.values[value] == HINT:
                    raise self._refusal(self._whole_at[value])
                else:
                    results[self._split_at[value].passes].append(value)
            if number >= 0:
                wanted = [(x, self.placed.values[x]) for x in results[number]]
                backward_slice = BackwardSlice(
                    self.placed, self.propagator.backward, wanted, self._from_batch.__contains__
                )
                passes.append(Pass(results[number], backward_slice))
                waiting += backward_slice.taken
        whole_ops: list[list[Op]] = [[] for _ in range(count + 1)]
        awaited = self._awaited(passes)
        for op in filter(outside.__contains__, self.block.ops):
            first = max((self._whole_at[x].passes for x in op.inputs), default=0)
            whole_ops[count if awaited.isdisjoint(op.outputs) else first].append(op)
        return passes[::-1], whole_ops

    def _refusal(self, time: _Time) -> CrossExampleDependency:
        return CrossExampleDependency(tags.read_layer(str(self.block.ops[time.cause].location)))
