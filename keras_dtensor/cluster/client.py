"""One process's connection to the coordinator, served by a thread of its own."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from . import ports, wire
from .coordinator import Coordinator
from .environment import Cluster
from .errors import ClusterError, raised
from .wire import Json, Message

_NOTED = "_dtensor_noted"
# A stale name, or a Service with no pod yet, may never answer. The name is then looked up again.
CONNECT_SECONDS = 20.0


class Client:
    """This process's connection to the coordinator.

    Making one waits for every process. `members` then has each one's `about`, and its host.
    `on_verdict` is called, on the client's thread, with the reason why the job can't go on.
    """

    def __init__(
        self, cluster: Cluster, timeout: float, about: Message, on_verdict: Callable[[str], None]
    ) -> None:
        self.cluster, self.timeout = cluster, timeout
        self.verdict: str | None = None
        # The last error that was noted: in the words of a verdict, and its traceback.
        self.noted: tuple[str, str] | None = None
        self._on_verdict = on_verdict
        self._changed = threading.Condition()
        self._count = self._compiles = 0
        self._unreported: list[str] = []
        self._values: dict[str, list[Json]] = {}
        # For each reason to halt: gates passed, and the gate agreed on (None while being agreed).
        self._passed: collections.Counter[str] = collections.Counter()
        self._halts: dict[str, int | None] = {}
        self._left = False
        self._coordinator, listener = None, None
        if cluster.rank == 0:
            self._coordinator = Coordinator(cluster.size, timeout, str(cluster.coordinator))
            ports.await_name(cluster.coordinator, timeout)
            listener = ports.listen(cluster.coordinator)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="keras_dtensor", daemon=True).start()
        joining = asyncio.run_coroutine_threadsafe(self._join(listener, about), self._loop)
        self.members: list[Message] = joining.result()

    def announce(self, label: str) -> None:
        """Begin what every process must do next. Nothing waits; the coordinator compares."""
        if (error := sys.exception()) is not None:  # this is clean-up, which others may not do
            self.note_error(error)
        with self._changed:
            self._count += 1
            self._unreported.append(label)

    def count_compiles(self, change: int) -> None:
        with self._changed:
            self._compiles += change

    def note_error(self, error: BaseException) -> None:
        """Tell the coordinator, once, of an error that may yet be handled."""
        is_fault = isinstance(error, Exception | KeyboardInterrupt)
        if is_fault and not isinstance(error, StopIteration) and _NOTED not in vars(error):
            vars(error)[_NOTED] = True
            self.noted = raised(error), "".join(traceback.format_exception(error))
            self._post({"error": self.noted[0]})

    def exchange(
        self, label: str, value: Json, *, in_turn: bool = True, patience: float | None = None
    ) -> list[Json]:
        """Every process's `value`. Other threads pass `in_turn=False`, and a label used once."""
        with self._changed:
            if in_turn:
                self.announce(label)
            key = str(self._count) if in_turn else label
            self._post({"give": [key, value]})
            if not self._changed.wait_for(lambda: key in self._values or self.verdict, patience):
                raise TimeoutError(f"not every process reached {label} within {patience} s.")
            self._wait(lambda: key in self._values)
            return self._values.pop(key)

    def gate(self, reason: str, wanted: bool) -> bool:
        """True in every process at the same call, soon after any process wanted it.

        Nothing is sent until then. If all want it at the same call, that is the one.
        """
        with self._changed:
            if wanted and reason not in self._halts:
                self._halts[reason] = None
                self._post({"halt": reason})
            self._wait(lambda: self._halts.get(reason, 0) is not None)
            self._passed[reason] += 1
            return self._halts.get(reason) == self._passed[reason]

    def report_failure(self, what: str) -> None:
        self._post({"failed": what})

    def await_verdict(self, seconds: float) -> str | None:
        with self._changed:
            self._changed.wait_for(lambda: self.verdict, seconds)
        return self.verdict

    def finish(self) -> None:
        """Wait until every process has finished."""
        with self._changed:
            self._post({"done": True})
            self._wait(lambda: self._left)

    def disown(self) -> None:
        """In a forked child, let go of the sockets, or they would hide the parent's death."""
        members = self._coordinator.members.values() if self._coordinator else ()
        with open(os.devnull) as nothing:
            for writer in (self._writer, *(member.writer for member in members)):
                if (number := writer.get_extra_info("socket").fileno()) >= 0:
                    os.dup2(nothing.fileno(), number)

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: ready() or self.verdict)
        if not ready():
            raise ClusterError(self.verdict)

    def _post(self, message: Message) -> None:
        with self._changed:  # keeps the lines in the order of their labels
            began, self._unreported = self._unreported, []
            line = wire.encode(message | {"began": began, "compiling": self._compiles > 0})
            self._loop.call_soon_threadsafe(self._write, line)

    def _write(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line)

    async def _join(self, listener: socket.socket | None, about: Message) -> list[Message]:
        cluster = self.cluster
        if self._coordinator and listener:
            await self._coordinator.listen(listener)
        address = ports.reach(listener) if listener else cluster.coordinator
        hello = {"rank": cluster.rank, "size": cluster.size}
        answer, cause = None, "no answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.timeout) as deadline:
                while answer is None:
                    try:
                        async with asyncio.timeout(CONNECT_SECONDS):
                            reader, self._writer = await asyncio.open_connection(
                                *address, limit=wire.MAX_MESSAGE_BYTES
                            )
                    except TimeoutError:
                        cause = "no answer"
                    except OSError as error:
                        cause = os.strerror(e) if (e := error.errno or 0) > 0 else str(error)
                    else:
                        # Through a Service or a proxy, the coordinator sees another address.
                        own = {"host": ports.host_of(self._writer.get_extra_info("sockname"))}
                        self._writer.write(wire.encode(hello | {"about": about | own}))
                        # The coordinator's own deadline comes first, and it knows who is absent.
                        when = deadline.when()
                        deadline.reschedule(self._loop.time() + self.timeout + 2)
                        if (answer := await wire.receive(reader)) and "rank" not in answer:
                            break
                        answer = None  # an earlier run's server, or a connection to itself
                        self._writer.close()
                        deadline.reschedule(when)
                    await asyncio.sleep(0.1)
        if answer is None:
            raise ClusterError(
                f"process 0 did not arrive at {cluster.coordinator} within {self.timeout:g} s "
                f"({cause}). Check that it was started and that the address is its own, or raise "
                "timeout=."
            )
        if "members" not in answer:
            raise ClusterError(answer.get("end", f"{cluster.coordinator} is not a coordinator."))
        self._heard = time.monotonic()
        self._tasks = [asyncio.create_task(job) for job in (self._listen(reader), self._report())]
        return answer["members"]

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while not self._left and self.verdict is None:
            message = await wire.receive(reader)
            self._heard = time.monotonic()
            if message is None:
                self._end("process 0 is gone: it was killed, or it crashed.")
            elif "end" in message:
                self._end(message["end"])
            elif message:
                with self._changed:
                    self._take(message)
                    self._changed.notify_all()

    def _take(self, message: Message) -> None:
        if "values" in message:
            key, texts, which = message["values"]
            values = list(map(json.loads, texts))
            self._values[key] = [values[number] for number in which]
        elif "hold" in message:
            reason = message["hold"]
            self._halts[reason] = None
            self._post({"held": [reason, self._passed[reason] + 1]})
        elif "halt" in message:
            reason, gate = message["halt"]
            self._halts[reason] = gate
        elif "leave" in message:
            self._left = True

    async def _report(self) -> None:
        interval = wire.report_interval(self.cluster.size)
        while not self._left and self.verdict is None:
            self._post({})
            before = time.monotonic()
            await asyncio.sleep(interval)
            now = time.monotonic()
            held_up = now - before > 2 * interval  # so messages may lie unread
            if not held_up and not self._left and now - self._heard > wire.patience(self.timeout):
                self._end(
                    "process 0 stopped answering: frozen, or cut off from the network "
                    f"(timeout={self.timeout:g})."
                )

    def _end(self, verdict: str) -> None:
        if self.verdict is None:
            self._on_verdict(verdict)
            with self._changed:
                self.verdict = verdict
                self._changed.notify_all()
