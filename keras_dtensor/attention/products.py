"""A product of two tensors, with its dimensions labelled as in an einsum."""

from __future__ import annotations

import string
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from keras import ops

from ..backends.aliases import Tensor

Labels = tuple[Hashable, ...]


class Product(NamedTuple):
    operands: tuple[Tensor, Tensor]
    reads: tuple[Labels, Labels]
    writes: Labels

    @classmethod
    def of_matmul(cls, a: Tensor, b: Tensor) -> Product | None:
        if not _are_stacks(a, b):
            return None
        outer = [tuple(range(2 - len(x.shape), 0)) for x in (a, b)]
        reads = (*outer[0], "m", "k"), (*outer[1], "k", "n")
        return cls((a, b), reads, (*max(outer, key=len), "m", "n"))

    @classmethod
    def of_einsum(cls, equation: str, operands: Sequence[Tensor]) -> Product | None:
        if not isinstance(equation, str) or "->" not in equation:
            return None
        left, right = equation.replace(" ", "").split("->")
        if len(operands) != 2 or not _are_stacks(*operands):
            return None
        terms = left.split(",")
        hidden = [len(x.shape) - len(term) + 3 for term, x in zip(terms, operands, strict=True)]
        most = max(n if "..." in term else 0 for n, term in zip(hidden, terms, strict=True))

        def labels(term: str, count: int) -> Labels:
            return tuple(term.replace("...", string.digits[:count][::-1]))

        a, b = map(labels, terms, hidden)
        if len(set(a)) < len(a) or len(set(b)) < len(b):
            return None
        return cls((operands[0], operands[1]), (a, b), labels(right, most))

    def sizes(self, side: int) -> dict[Hashable, int]:
        """Return the size of each label in one operand, leaving out sizes of 1."""
        pairs = zip(self.reads[side], self.operands[side].shape, strict=True)
        return {label: size for label, size in pairs if size != 1}


def _are_stacks(*operands: Tensor) -> bool:
    """Return whether these are traced stacks of matrices, and so may be part of attention."""
    return all(ops.is_tensor(x) and len(x.shape) > 2 and None not in x.shape for x in operands)
