"""What one part of the batch holds of a value."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from .reading import WHILE, Block, Op, Value
from .rules import ADD


class Rows(NamedTuple):
    """Along `dimension`, the pieces of a `Cut` take turns, each with a run of `run` entries."""

    dimension: int
    run: int


@dataclasses.dataclass(frozen=True)
class Partial:
    """Each part has a value of the whole shape, and `combiner` joins these."""

    combiner: str | None


SUM = Partial(ADD)
# What only tells a kernel which work it may skip. Each part has its own, and none is joined.
HINT = Partial(None)
# What a part holds of a value. None is all of it, from which any other form can be made.
Form = Rows | Partial | None


class Split(NamedTuple):
    """The forms in which an op takes and gives values for one part."""

    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    flows: tuple[Flow, ...] = ()

    @classmethod
    def whole(cls, op: Op) -> Split:
        return cls((None,) * len(op.inputs), (None,) * len(op.outputs))

    def result_forms(self, op: Op, block: Block) -> Sequence[Form]:
        """Those that one of the op's blocks must give."""
        if op.name != WHILE:
            return self.outputs
        if block is op.blocks[1]:
            return self.inputs[: len(self.outputs)]
        return self.flows[0].of(block.results) if self.flows else [None]


@dataclasses.dataclass(eq=False)
class Flow:
    """The values of a block that differ between parts, and the ops that make them."""

    forms: dict[Value, Form] = dataclasses.field(default_factory=dict)
    splits: dict[Op, Split] = dataclasses.field(default_factory=dict)

    def of(self, values: Sequence[Value]) -> list[Form]:
        return list(map(self.forms.get, values))

    def add(self, op: Op, split: Split) -> None:
        self.splits[op] = split
        self.forms.update(zip(op.outputs, split.outputs, strict=True))
