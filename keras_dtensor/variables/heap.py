"""Gives freed host memory back to the system."""

from __future__ import annotations

import ctypes
import sys


def trim() -> None:
    """Glibc keeps the holes that shards leave, and over a model they add up to a third of it."""
    if sys.platform == "linux" and (release := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        release(0)
