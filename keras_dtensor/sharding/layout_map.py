"""Ordered rules from variable paths to layouts."""

from __future__ import annotations

import difflib
import functools
import heapq
import os
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from . import native
from .errors import LayoutError
from .layout import Layout, as_layout
from .mesh import Mesh
from .patterns import Pattern, Patterns

# Suggestions compare the ends of this length, in full for this many paths: that takes cubic time.
_COMPARED_LENGTH, _COMPARED_PATHS = 120, 50


class LayoutMap(MutableMapping[str, Layout]):
    """A mapping of patterns to layouts, which are tried in order.

    Args:
        mesh: A `Mesh`.
        rules: A mapping of keys to axes. A key is a regular expression for a whole variable path or
            its trailing components, and one that ends in `output` lays out a layer's output. `None`
            or `()` replicates at any rank.

    Example:

    ```python
    mesh = kd.Mesh({"batch": 2, "model": 2})
    layouts = kd.LayoutMap(mesh, {"up/kernel": (None, "model")})
    layouts["down/kernel"] = ("model", None)
    layouts.save("layouts.json")
    ```
    """

    def __init__(self, mesh: Mesh, rules: Mapping[str, Any] | None = None) -> None:
        mesh = native.as_mesh(mesh)
        if not isinstance(mesh, Mesh):
            raise LayoutError(f"a LayoutMap needs a kd.Mesh as its first argument; got {mesh!r}.")
        self._mesh = mesh
        self._rules: dict[str, Layout] = {}
        self._patterns = Patterns()
        self.update(rules or {})

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def __setitem__(self, key: str, layout: Any) -> None:
        pattern = Pattern(key)
        if native.is_layout(layout):
            layout = as_layout(layout)
        if isinstance(layout, Layout) and not native.is_same_mesh(layout.mesh, self.mesh):
            raise LayoutError(
                f'the rule "{key}" has a layout on {layout.mesh}, but the map is on {self.mesh}. '
                "Give a plain tuple of axes."
            )
        try:
            layout = Layout(() if layout is None else layout, self.mesh)
        except LayoutError as error:
            raise LayoutError(f'in the rule "{key}": {error}') from None
        self._patterns.add(pattern)
        self._rules[key] = layout

    def __getitem__(self, key: str) -> Layout:
        return self._rules[key]

    def __delitem__(self, key: str) -> None:
        del self._rules[key]
        self._patterns.remove(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"LayoutMap({self.mesh}, { ({key: layout.axes for key, layout in self.items()}) })"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mesh and the rules as JSON."""
        from . import files

        files.write(path, files.dump_map(self.mesh, self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> LayoutMap:
        from . import files

        return files.load_map(cls, files.read(path), path)

    def matches(self, path: str, *, output: bool = False) -> list[str]:
        """The keys that match a variable's path, or a `layer/output` path, the winner first."""
        keys = self._patterns.matching(path, _tails(path))
        return [key for key in keys if not output or _names_output(key)]


def is_catch_all(key: str) -> bool:
    """Whether a key matches any path at all."""
    patterns = Patterns([key])
    return all(patterns.matching(probe, [probe]) for probe in ("q", "Zq_0-7.zq"))


def idle_rule_message(key: str, shadows: Iterable[str], paths: Sequence[str]) -> str:
    """Why a rule decides nothing: the earlier rules that take its matches, or the nearest paths."""
    earlier = ", ".join(f'"{shadow}"' for shadow in dict.fromkeys(shadows))
    if earlier:
        return (
            f'the rule "{key}" decides nothing: all that it matches ({", ".join(paths[:3])}) is '
            f"taken by the earlier {earlier}. The first match wins, so move it up or remove it."
        )
    nearest = _nearest(re.sub(r"\.[*+]|[\\^$]", "", key), paths)
    return (
        f'the rule "{key}" matches nothing. The nearest paths are: {", ".join(nearest) or "none"}. '
        "Correct the rule or remove it."
    )


def _nearest(text: str, paths: Sequence[str]) -> list[str]:
    matcher = difflib.SequenceMatcher(None, b=text[-_COMPARED_LENGTH:])

    @functools.cache
    def likeness(tail: str, roughly: bool) -> float:
        matcher.set_seq1(tail)
        return matcher.quick_ratio() if roughly else matcher.ratio()

    def best(count: int, among: Iterable[str], roughly: bool) -> list[str]:
        def score(path: str) -> float:
            return max(likeness(tail, roughly) for tail in _tails(path[-_COMPARED_LENGTH:]))

        return heapq.nlargest(count, among, score)

    return best(3, best(_COMPARED_PATHS, dict.fromkeys(paths), roughly=True), roughly=False)


def _names_output(key: str) -> bool:
    return key.rstrip("$)").endswith("output")


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
