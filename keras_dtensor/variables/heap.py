"""Tunes the host's heap: gives freed memory back, and spares a trace the garbage collector."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

# New objects between two collections while a step is traced. Python's own figure is 700 or 2,000.
_BETWEEN_COLLECTIONS = 2_000_000


def trim() -> None:
    """Glibc keeps the holes that shards leave, and over a model they add up to a third of it."""
    if sys.platform == "linux" and (release := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        release(0)


@contextlib.contextmanager
def collected_rarely() -> Iterator[None]:
    """A trace makes many objects that last, and walking them over and over is a fifth of it."""
    before = gc.get_threshold()
    if 0 < before[0] < _BETWEEN_COLLECTIONS:  # 0 turns the collector off
        gc.set_threshold(_BETWEEN_COLLECTIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
