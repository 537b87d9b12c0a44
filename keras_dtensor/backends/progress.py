"""Tells the user what a slow start is doing. A start that ends in a few seconds prints nothing."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

# In seconds.
QUIET = 5.0


class _Start:
    """One start. Its activities are printed as they begin, once it has lasted `QUIET` seconds."""

    def __init__(self, step: str) -> None:
        self._step, self._began, self._activity = step, time.monotonic(), "preparing"
        self._lock, self._is_slow = threading.Lock(), False
        self.programs = 0

    def begin(self, activity: str) -> None:
        with self._lock:
            self._activity = activity
            if self._is_slow:
                self._print()

    def become_slow(self) -> None:
        with self._lock:
            self._is_slow = True
            self._print()

    def _print(self) -> None:
        seconds = time.monotonic() - self._began
        line = f"Starting the {self._step} step: {self._activity} ({seconds:.0f} s)"
        print(line, file=sys.stderr, flush=True)


_is_verbose = contextvars.ContextVar("is_verbose", default=False)
_start: contextvars.ContextVar[_Start | None] = contextvars.ContextVar("start", default=None)


@contextlib.contextmanager
def verbose(is_on: bool) -> Iterator[None]:
    """Open a scope in which slow starts are shown, or are not."""
    token = _is_verbose.set(is_on)
    try:
        yield
    finally:
        _is_verbose.reset(token)


@contextlib.contextmanager
def starting(step: str) -> Iterator[None]:
    """Open the scope in which a step is planned, traced and compiled."""
    if not _is_verbose.get():
        yield
        return
    token = _start.set(start := _Start(step))
    timer = threading.Timer(QUIET, start.become_slow)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        _start.reset(token)
    start.begin("ready")


def doing(activity: str) -> None:
    if start := _start.get():
        start.begin(activity)


def compiling() -> None:
    if start := _start.get():
        start.programs += 1
        start.begin(f"compiling program {start.programs}")
