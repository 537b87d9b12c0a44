"""Puts the table of `integration/patches.py` in place, and takes it away again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# The features whose patches wait for their first use.
SCOPES, TABLES, TENSORS, FUSED_LOSS = "scopes", "tables", "tensors", "fused loss"
TARGETS = "compile_for"

_ABSENT = object()


class Patch(NamedTuple):
    """`wrap(stock)` replaces an attribute: at once, or when one of `features` is first used."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]
    features: tuple[str, ...] = ()


# These outlast a shutdown, as the layers and tensors that need them do.
_used: set[str] = set()
_waiting: list[Patch] = []
_installed: list[tuple[Patch, object]] = []


def start(table: Iterable[Patch]) -> None:
    _waiting.extend(table)
    _install_due()


def use(feature: str) -> None:
    """Install the feature's patches: now, or at the next `start` if none is in force."""
    if feature not in _used:
        _used.add(feature)
        _install_due()


def is_used(feature: str) -> bool:
    return feature in _used


def stop() -> None:
    _waiting.clear()
    while _installed:
        (owner, name, *_), own = _installed.pop()
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _install_due() -> None:
    for patch in [p for p in _waiting if not p.features or _used.intersection(p.features)]:
        owner, name, wrap, _ = patch
        new = wrap(stock := getattr(owner, name, None))
        if callable(new):
            longer = new.__doc__
            functools.update_wrapper(new, stock).__doc__ = longer or stock.__doc__  # type: ignore[arg-type]
        _waiting.remove(patch)
        _installed.append((patch, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, new)
