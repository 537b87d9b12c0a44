"""Installs the rows of the patch table (`integration/patches.py`), and takes them away again.

No other module sets an attribute of another library's module or class.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# The features whose patches wait for their first use.
SCOPES, TABLES, TENSORS, BYPASSES = "scopes", "tables", "tensors", "bypassed tensors"
TARGETS, JOB, JOB_CACHE = "compile_for", "job", "job cache"
LORA, PEFT_LORA, WEIGHTLESS = "LoRA", "kd.enable_lora", "kd.weightless"

_ABSENT = object()


class Patch(NamedTuple):
    """`wrap(stock)` replaces an attribute: at once, or when one of `features` is first used."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]
    features: tuple[str, ...] = ()
    # Whether it stays after `stop`, for the life of the process.
    is_permanent: bool = False


# These outlast a shutdown, as the layers and tensors that need them do.
_used: set[str] = set()
_waiting: list[Patch] = []
_installed: list[tuple[Patch, object]] = []


def start(rows: Iterable[Patch]) -> None:
    """Install these rows as their features are used. An attribute that has a row keeps that one."""
    known = {(row.owner, row.name) for row in (*_waiting, *(row for row, _ in _installed))}
    _waiting.extend(row for row in rows if (row.owner, row.name) not in known)
    _install_due()


def use(feature: str) -> None:
    """Install the feature's patches: now, or at the next `start` if none is in force."""
    if feature not in _used:
        _used.add(feature)
        _install_due()


def is_used(feature: str) -> bool:
    return feature in _used


def stop() -> None:
    """Give each attribute its stock value back, unless its row is permanent."""
    _waiting.clear()
    for row, own in reversed(_installed):
        if row.is_permanent:
            continue
        if own is _ABSENT:
            delattr(row.owner, row.name)
        else:
            setattr(row.owner, row.name, own)
    _installed[:] = [(row, own) for row, own in _installed if row.is_permanent]


def _install_due() -> None:
    for row in [p for p in _waiting if not p.features or _used.intersection(p.features)]:
        new = row.wrap(stock := getattr(row.owner, row.name, None))
        if callable(new):
            longer = new.__doc__
            functools.update_wrapper(new, stock).__doc__ = longer or stock.__doc__  # type: ignore[arg-type]
        _waiting.remove(row)
        _installed.append((row, vars(row.owner).get(row.name, _ABSENT)))
        setattr(row.owner, row.name, new)
