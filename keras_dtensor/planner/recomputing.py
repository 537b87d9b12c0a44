"""Finds the layer outputs that are worth keeping while all between them is recomputed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..backends.passes.graph import Kind
from .dataflow import Node, Value

# An output is a cut point if all else that crosses it, such as a mask, is this small beside it.
SLACK = 0.5
# It is none if it is `BULGE` times as large as outputs on both sides, within `REACH` products.
BULGE, REACH = 3, 6


def choices(nodes: Sequence[Node]) -> list[tuple[str, ...]]:
    """Marks to recompute between: those of the model's first half, and all."""
    turn = next((n for n, node in enumerate(nodes) if node.note and node.note.backward), 0)
    forward = nodes[:turn]
    activations = _activations(forward)
    changes = np.zeros(2 * turn + 1)
    for node in forward:
        for value in node.outputs:
            last = max((use.node.time for use in value.uses if use.node.time < 2 * turn), default=0)
            if value in activations and last and node.kind is not Kind.INPUT:
                changes[node.time] += value.tensor.bytes
                changes[last] -= value.tensor.bytes
    crossing = np.cumsum(changes)
    products = np.cumsum([node.kind is Kind.PRODUCT for node in forward])
    marks = [n for n in forward if n.note and n.outputs[0] in activations and crossing[n.time]]
    widths = np.array([crossing[node.time] for node in marks])
    depths = np.array([products[node.time // 2] for node in marks])

    def cut(slack: float, least: int) -> list[str]:
        names, last = [], 0
        for number, (node, width, depth) in enumerate(zip(marks, widths, depths, strict=True)):
            if depth - last < least or width > (1 + slack) * node.outputs[0].tensor.bytes:
                continue
            near = np.where(abs(depths - depth) <= REACH, widths, np.inf)
            if node.note and width <= BULGE * max(near[: number + 1].min(), near[number:].min()):
                names.append(node.note.name)
                last = depth
        return names

    names = cut(SLACK, 2)
    if len(names) < 2:  # skip connections cross everything, as in a U-Net
        names = cut(math.inf, max(2, math.isqrt(max(depths, default=0))))
    return [tuple(part) for part in (names[: len(names) // 2], names) if part]


def all_marks(nodes: Sequence[Node]) -> tuple[str, ...]:
    """Marks between which the whole model is recomputed, if it has any."""
    return next(reversed(choices(nodes)), ())


def _activations(forward: Sequence[Node]) -> set[Value]:
    """Return the values that have the batch's rows.

    With one row, return all that the batch feeds.
    """
    found = {value for node in forward for value in node.outputs if value.row is not None}
    if not found:
        for node in forward:
            if node.kind is Kind.INPUT or any(use.value in found for use in node.uses):
                found.update(node.outputs)
    return found
