"""Follows the parts of a batch through single ops, loops and branches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....sharding.layout import Shape
from ...passes import tags
from . import rules
from .forms import HINT, SUM, Flow, Form, Partial, Rows, Split
from .needs import Needs
from .reading import BRANCHES, MANUAL, WHILE, Block, Op, Value


class _Meeting(Exception):
    """An op needs more than one part."""


class Follower:
    """For a cut into `pieces`. With `hints`, a yes or no about all rows only skips work."""

    def __init__(self, pieces: int, hints: bool = False) -> None:
        self._pieces, self._hints = pieces, hints

    def forward(self, op: Op, given: Sequence[Form]) -> Split | None:
        """How an op works on inputs of these forms, if it can."""
        try:
            return self._split(op, given)
        except _Meeting:
            return None

    def backward(self, wanted: Value, form: Rows, given: Sequence[Form]) -> Split | None:
        """How to make only a part of a value that could be made whole, such as a dropout mask."""
        op = wanted.maker
        assert op is not None
        position = op.outputs.index(wanted)
        if not set(given) <= {None, HINT} or (op.name == "constant" and not op["value"].is_splat):
            return None
        try:
            if op.name == WHILE and not any(given):  # on CPUs, the rounds of JAX's random bits
                found = self._split(
                    op, [form if x.shape == wanted.shape else None for x in op.inputs]
                )
            else:
                found = _with_hints(self._along(op, len(op.inputs) + position, form), given)
        except _Meeting:
            return None
        return found if found.outputs[position] == form else None

    def _within(self, op: Op) -> Follower:
        return Follower(self._pieces, self._hints or tags.ROWS_APART in str(op.location))

    def _split(self, op: Op, given: Sequence[Form]) -> Split:
        if op.has_effect:
            raise _Meeting
        if op.blocks:
            inner = self._within(op)
            found = inner._nested(op, list(given))
            narrower = self._only_parts(op, found)
            return found if narrower == list(found.inputs) else inner._nested(op, narrower)
        first = next(((n, x) for n, x in enumerate(given) if isinstance(x, Rows)), None)
        summed = [n for n, form in enumerate(given) if form == SUM]
        if first is not None:
            found = self._along(op, *first)
        elif summed and (linear := rules.linear_inputs(op, summed)):
            found = Split(tuple(SUM if n in linear else None for n in range(len(given))), (SUM,))
        else:
            found = Split((None,) * len(given), (HINT,) * len(op.outputs))
        if not all(map(_gives, given, found.inputs)):
            raise _Meeting
        return _with_hints(found, given)

    def _along(self, op: Op, position: int, form: Rows) -> Split:
        """Given the form of one of the inputs and outputs."""
        values, period = [*op.inputs, *op.outputs], form.run * self._pieces
        if op.name == "reshape":
            forms = [self._reshaped(form, values[position].shape, x.shape) for x in values]
            return Split((forms[0],), (forms[1],))
        if (signature := rules.signature(op)) is None:
            raise _Meeting
        reads, writes = signature
        labels = [*reads, *[()] * (len(op.inputs) - len(reads)), *writes]
        label = (labels[position] or [None] * (form.dimension + 1))[form.dimension]
        starts = op.numbers("start_indices") if op.name == "slice" else None
        if label is None or (starts and starts[form.dimension] % period):
            raise _Meeting
        found: list[Form] = []
        for value, own in zip(values, labels, strict=True):
            dimension = list(own).index(label) if label in list(own) else None
            if dimension is not None and value.shape[dimension] % period:
                raise _Meeting
            found.append(None if dimension is None else Rows(dimension, form.run))
        inputs, outputs = found[: len(op.inputs)], found[len(op.inputs) :]
        if None in outputs:
            if (combiner := rules.combiner(op)) is None:
                raise _Meeting
            is_hint = combiner in ("and", "or") and self._within(op)._hints
            is_hint |= combiner == "maximum" and tags.ONLY_SKIPS in str(op.location)
            joined = HINT if is_hint else Partial(combiner)
            outputs = [own or joined for own in outputs]
            inputs[0] = inputs[0] or (SUM if op.name == "scatter" else None)
        return Split(tuple(inputs), tuple(outputs))

    def _reshaped(self, form: Rows, before: Shape, after: Shape) -> Rows:
        if 0 in after:  # an empty array has no parts
            raise _Meeting
        run = form.run * math.prod(before[form.dimension + 1 :])
        for dimension in reversed(range(len(after))):
            if after[dimension] % (run * self._pieces) == 0:
                return Rows(dimension, run)
            if run % after[dimension]:
                break
            run //= after[dimension]
        raise _Meeting

    def _flow(self, block: Block, given: Sequence[Form]) -> Flow:
        flow = Flow(dict(zip(block.arguments, given, strict=True)))
        for argument, form in flow.forms.items():  # a device's shard must hold every piece
            if isinstance(form, Rows) and argument.shape[form.dimension] % (
                form.run * self._pieces
            ):
                raise _Meeting
        for op in block.ops:
            if any(forms := flow.of(op.inputs)):
                flow.add(op, self._split(op, forms))
        return flow

    def _only_parts(self, op: Op, split: Split) -> list[Form]:
        """The inputs' forms, if a whole one of which only a part is read is cut beforehand."""
        first = op.name in BRANCHES
        needed: list[set[Form]] = [set() for _ in op.inputs]
        for block, flow in zip(op.blocks, split.flows, strict=True):
            wanted = list(zip(block.results, split.result_forms(op, block), strict=True))
            if op.name == WHILE:  # passing a value on is no use of it
                wanted = [n for n, x in zip(wanted, block.arguments, strict=False) if n[0] is not x]
            found = Needs(flow, self.backward, wanted).arguments
            for forms, argument in zip(needed[first:], block.arguments, strict=True):
                forms |= found[argument]
        only = (forms.pop() if len(forms) == 1 else None for forms in needed)
        return [
            x or (y if isinstance(y, Rows) else None)
            for x, y in zip(split.inputs, only, strict=True)
        ]

    def _nested(self, op: Op, given: list[Form]) -> Split:
        if op.name == MANUAL:
            flow = self._flow(op.blocks[0], given)
            return Split(tuple(given), tuple(flow.of(op.blocks[0].results)), (flow,))
        if op.name in BRANCHES:
            flows = [self._flow(block, given[1:]) for block in op.blocks]
            results = (flow.of(block.results) for flow, block in zip(flows, op.blocks, strict=True))
            outputs = [_joined(forms, given[0]) for forms in zip(*results, strict=True)]
            return Split(tuple(given), tuple(outputs), tuple(flows))
        (test, body), count = op.blocks, len(op.outputs)
        while True:
            flows = [self._flow(block, given) for block in op.blocks]
            (goes_on,) = flows[0].of(test.results)
            pairs = zip(given, flows[1].of(body.results), strict=False)
            if (carried := [_joined(pair, None) for pair in pairs]) == given[:count]:
                break
            given[:count] = carried
        # If the parts take different numbers of turns, then even a counter differs between them.
        outputs = [_joined([form], goes_on) for form in carried]
        return Split(tuple(given), tuple(outputs), tuple(flows))


def _with_hints(split: Split, given: Sequence[Form]) -> Split:
    pairs = zip(split.inputs, given, strict=True)
    return split._replace(inputs=tuple(needed or form for needed, form in pairs))


def _gives(form: Form, needed: Form) -> bool:
    """To a part, its hint is as good as a whole value. But no sum counts it just once."""
    return form in (None, needed) or (form == HINT and needed != SUM)


def _joined(forms: Sequence[Form], condition: Form) -> Form:
    """The one form that a value has on several ways, of which `condition` chooses."""
    found = set(forms) - {None}
    if any(isinstance(form, Rows) for form in found):
        found.discard(HINT)
    if len(found) > 1 or condition not in (None, HINT):
        raise _Meeting
    if None in forms and any(isinstance(x, Partial) and x not in (SUM, HINT) for x in found):
        raise _Meeting
    return found.pop() if found else condition
