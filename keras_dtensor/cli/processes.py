"""Runs one host's processes: relays their output and signals, and ends them together."""

from __future__ import annotations

import contextlib
import ctypes
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import IO, Any

from ..cluster.errors import PEER_FAILED

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
# After a failure, the others normally end by themselves. Seconds until they are made to.
ESCALATION = ((3.0, signal.SIGTERM), (6.0, signal.SIGKILL))
LONGEST_LINE = 2**16
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def say(message: str) -> None:
    _write(sys.stderr, f"keras-dtensor: {message}\n".encode())


def _write(stream: IO[str], data: bytes) -> None:
    with contextlib.suppress(OSError):  # a reader that has gone is no reason to stop training
        while data:
            data = data[os.write(stream.fileno(), data) :]


class _Relay:
    """Copies one pipe, whole lines at a time. A progress bar's lines end in a carriage return."""

    def __init__(self, rank: int, to: IO[str]) -> None:
        self._prefix, self._to, self._rest = f"[{rank}] ".encode(), to, b""

    def feed(self, data: bytes) -> None:
        # Keras's progress bar backspaces before each return, which would erase the prefix.
        lines = (self._rest + data.replace(b"\b", b"")).splitlines(keepends=True)
        unfinished = lines and not lines[-1].endswith((b"\n", b"\r"))
        self._rest = lines.pop() if unfinished and len(lines[-1]) < LONGEST_LINE else b""
        _write(self._to, b"".join(self._prefix + line for line in lines if line != b"\r"))

    def close(self) -> None:
        if self._rest:
            self.feed(b"\n")


class Group:
    def __init__(self, command: Sequence[str], environments: Mapping[int, Mapping[str, str]]):
        self.was_signalled = False
        self._command, self._environments = command, environments
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._pipes = selectors.DefaultSelector()
        self._failures: list[tuple[int, int]] = []
        self._escalation: list[tuple[float, int]] = []

    def wait(self) -> int:
        """Run the processes to their end. Returns the status of the first that failed."""
        # A signal that is ignored, as SIGHUP is under nohup, stays so.
        heard = [number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, self._forward) for number in heard}
        try:
            for rank, environment in self._environments.items():
                self._start(rank, environment)
            while self._running:
                self._relay(_POLL_SECONDS)
                self._reap()
                if self._escalation and time.monotonic() > self._escalation[0][0]:
                    self._signal(self._escalation.pop(0)[1])
        finally:
            self._signal(signal.SIGKILL)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        deadline = time.monotonic() + 1  # a daemon that left its group may keep a pipe open
        while self._pipes.get_map() and time.monotonic() < deadline:
            self._relay(_POLL_SECONDS)
        for key in list(self._pipes.get_map().values()):
            self._close(key)
        return self._verdict()

    def _start(self, rank: int, environment: Mapping[str, str]) -> None:
        process = self._running[rank] = subprocess.Popen(
            self._command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,  # so that its own children can be ended with it
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
        for pipe, to in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, _Relay(rank, to))

    def _relay(self, seconds: float) -> None:
        for key, _ in self._pipes.select(seconds):
            if data := os.read(key.fd, 2**16):
                key.data.feed(data)
            else:
                self._close(key)

    def _close(self, key: Any) -> None:
        key.data.close()
        self._pipes.unregister(key.fileobj)
        key.fileobj.close()

    def _reap(self) -> None:
        for rank, process in list(self._running.items()):
            if process.poll() is None:
                continue
            del self._running[rank]
            _signal_group(process, signal.SIGKILL)
            if process.returncode and not self._failures:
                now = time.monotonic()
                self._escalation = [(now + seconds, number) for seconds, number in ESCALATION]
            if process.returncode:
                self._failures.append((rank, process.returncode))

    def _forward(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.was_signalled:  # Ctrl-C once more
            number = signal.SIGKILL
        self.was_signalled |= number != signal.SIGUSR1
        for process in list(self._running.values()):
            # Not to its data workers, which it needs until it has saved.
            process.send_signal(number)

    def _signal(self, number: int) -> None:
        for process in list(self._running.values()):
            _signal_group(process, number)

    def _verdict(self) -> int:
        if not self._failures:
            return 0
        ours = {-number for _, number in ESCALATION[: len(ESCALATION) - len(self._escalation)]}
        causes = [(rank, code) for rank, code in self._failures if code not in (PEER_FAILED, *ours)]
        rank, code = (causes or self._failures)[0]
        if code == PEER_FAILED:
            say("the job was ended, for the reason given above")
        elif code < 0:
            say(f"process {rank} failed first: {signal.strsignal(-code)} (signal {-code})")
        else:
            say(f"process {rank} failed first, with status {code}")
        return code if code > 0 else 128 - code


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _die_with_parent() -> None:
    """Have the kernel kill this process if the launcher dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
