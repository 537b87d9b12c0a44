"""Ties this process's end to the job's: a failure ends all, and a finished process waits."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from .errors import PEER_FAILED, raised

if TYPE_CHECKING:
    from .client import Client

# A lost peer also breaks collectives. This long a wait tells that from a failure of one's own.
GRACE_SECONDS = 0.5


class Exits:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pid = os.getpid()
        # The status of this process's own failure, once that is reported.
        self._status: int | None = None
        self._requested = 0
        self._client: Client | None = None

    def watch(self, client: Client) -> None:
        self._client = client
        show, leave = sys.excepthook, sys.exit

        def excepthook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            ours = os.getpid() == self._pid
            if ours:
                client.await_verdict(GRACE_SECONDS)
            show(kind, error, trace)
            if ours:
                status = 130 if kind is KeyboardInterrupt else 1
                self._fail(client, status, raised(error))

        def exit(status: Any = None) -> NoReturn:
            # Nothing else tells an exit handler the status.
            self._requested = status if isinstance(status, int) else int(status is not None)
            leave(status)

        def at_exit() -> None:
            if os.getpid() == self._pid:
                if self._requested:
                    self._fail(client, self._requested, f"exited with status {self._requested}.")
                client.finish()

        sys.excepthook, sys.exit = excepthook, exit
        atexit.register(at_exit)
        os.register_at_fork(after_in_child=client.disown)

    def on_verdict(self, verdict: str) -> NoReturn:
        if self._status is None:
            text = f"\nkeras_dtensor: ending process {self._rank}: {verdict}\n"
            noted = self._client and self._client.noted
            if noted and f"process {self._rank} {noted[0]}" in verdict:  # it will never be raised
                text, self._status = f"\n{noted[1]}{text}", 1
            with contextlib.suppress(OSError):
                os.write(2, text.encode(errors="backslashreplace"))
        if self._rank == 0:
            # The others hear the verdict before they lose the coordinator.
            time.sleep(GRACE_SECONDS)
        _leave(self._status or PEER_FAILED)

    def _fail(self, client: Client, status: int, what: str) -> NoReturn:
        self._status = status
        client.report_failure(what)
        client.await_verdict(5)
        _leave(status)


def _leave(status: int) -> NoReturn:
    """End at once. The main thread may be in a collective, and the engines' exit handlers wait."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
