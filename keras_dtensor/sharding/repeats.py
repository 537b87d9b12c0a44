"""Folds the lines about a model's repeated blocks into one."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Fewer lines than this are easier to read as they are.
LEAST = 3


def unnumbered(text: str) -> str:
    return re.sub(r"_?\d+", "", text)


def fold(rows: Iterable[tuple[str, Hashable, T]]) -> list[tuple[str, list[T]]]:
    """Join rows of a path, a description and an item, where only the paths' numbers differ."""
    listed = [((unnumbered(path), about), path, item) for path, about, item in rows]
    counts = collections.Counter(key for key, _, _ in listed)
    groups = collections.defaultdict(list)
    for position, (key, path, item) in enumerate(listed):
        groups[key if counts[key] >= LEAST else position].append((path, item))
    return [(name([p for p, _ in own]), [item for _, item in own]) for own in groups.values()]


def name(paths: Sequence[str]) -> str:
    """Name paths that differ in a number, such as "block_0..29/dense/kernel (30 times)"."""
    if len(paths) == 1:
        return paths[0]
    if len({unnumbered(path) for path in paths}) > 1:
        return f"{paths[0]} and {len(paths) - 1} more"
    parts = []
    for first, last in zip(paths[0].split("/"), paths[-1].split("/"), strict=True):
        alike = re.fullmatch(r"(.*\D)\d+/\1(\d+)", f"{first}/{last}")
        parts.append(first if first == last else f"{first}..{alike[2] if alike else last}")
    return f"{'/'.join(parts)} ({len(paths)} times)"
