"""Where a `fit` is in its data, and how a new process gets there again.

Keras's own bookkeeping is run through the finished epochs without reading them, with the global
random generators put back wherever the data drew from them.
"""

from __future__ import annotations

import base64
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _compat
from ..backends.aliases import Tree
from . import rows, trees
from .inputs import Feed

States = dict[str, Any]
Group = tuple[int, int, Feed]

_SAME_STEP = "The run goes on from the same step, but with other batches."


def _states() -> States:
    kind, key, *rest = np.random.get_state()
    return {"python": random.getstate(), "numpy": (kind, np.asarray(key).tobytes(), *rest)}


def _encode(states: States | None) -> States:
    encoded = {}
    for name, (head, words, *rest) in (states or {}).items():
        data = words if isinstance(words, bytes) else np.array(words, "<u4").tobytes()
        encoded[name] = [head, base64.b64encode(data).decode(), *rest]
    return encoded


def _decode(encoded: States) -> States:
    states = {}
    for name, (head, text, *rest) in encoded.items():
        data = base64.b64decode(text)
        words = data if name == "numpy" else tuple(np.frombuffer(data, "<u4").tolist())
        states[name] = (head, words, *rest)
    return states


def _set(states: States) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        kind, data, index, has_gauss, gauss = states["numpy"]
        np.random.set_state((kind, np.frombuffer(data, "<u4"), index, has_gauss, gauss))


class _Pass(Iterator[Any]):
    """One pass over the data. Skipped batches are read only if a later one is needed."""

    def __init__(self, position: Position, batches: Iterator[Any]) -> None:
        self._position, self._batches = position, batches
        self._started, self._owed = False, 0

    def skip(self) -> None:
        # The first is read at once: a dataset's shuffle depends on how many passes were begun.
        if self._started or next(self, None) is None:
            self._owed += 1

    def catch_up(self) -> bool:
        """Read the skipped batches. Returns whether the data had that many."""
        owed, self._owed = self._owed, 0
        if not owed:
            return True
        states = _states()
        count = sum(1 for _ in itertools.islice(self._batches, owed))
        _set(states)
        return count == owed

    def __next__(self) -> Any:
        self._position.before_fetch = _states()
        self.catch_up()
        batch = next(self._batches)
        if not self._started:
            self._started = True
            self._position.pass_began(batch)
        return batch


class Position:
    def __init__(self, data: _compat.Epochs) -> None:
        self._data = data
        # The steps of each finished epoch, and of the one under way.
        self.epochs: list[int] = []
        self.steps = 0
        self.before_fetch: States | None = None
        self._epoch_start: States | None = None
        # The pass under way: the epoch that it began in, the generators then, and its first batch.
        self._pass: tuple[int, States | None, int] = 0, None, 0
        # The generators before each of a PyDataset's own `on_epoch_*` calls that drew from them.
        self._events: dict[str, States] = {}
        self._event_count = 0
        # What a checkpoint said, until the first step after it, and the steps of its epochs.
        self._saved: dict[str, Any] | None = None
        self._saved_epochs: list[int] = []
        self._warned = False

        feed = data.wrap
        data.wrap = lambda batches: feed(_Pass(self, batches))
        data.wrap_epoch_hooks(self._event)

    def _event(self, hook: Callable[[], None]) -> None:
        number, self._event_count = str(self._event_count), self._event_count + 1
        if number in self._events:
            _set(_decode(self._events[number]))
        before = _states()
        hook()
        if drawn := {name: before[name] for name, now in _states().items() if now != before[name]}:
            self._events.setdefault(number, _encode(drawn))

    def pass_began(self, batch: Tree) -> None:
        arrays = trees.split(batch, trees.to_host)[1]
        own = (array.own if isinstance(array, rows.Joined) else array for array in arrays)
        checksum = sum(rows.sampled(array) for array in own if isinstance(array, np.ndarray))
        self._pass = len(self.epochs), self._epoch_start, checksum

    def end_epoch(self) -> None:
        # Data of unknown length shows only now that it has another.
        if before := self._saved_epochs:
            cut = self._data.steps_per_epoch  # then an epoch is short whenever the data runs out
            usual = max(before) if cut else before[-1]
            if self.steps > usual or (self.steps < usual and not cut):
                self.warn(f"an epoch had {usual} steps, and now has {self.steps}")
        self.epochs.append(self.steps)
        self.steps, self._saved_epochs = 0, []

    def warn(self, difference: str, outcome: str = _SAME_STEP) -> None:
        """Of the first difference, and of any that has another outcome."""
        if not self._warned or outcome != _SAME_STEP:
            self._warned = True
            warnings.warn(
                f"The data is not what it was when the checkpoint was written: {difference}. "
                f"{outcome} For an exact resume, keep the data, the batch size and "
                "steps_per_epoch, and seed the pipeline with keras.utils.set_random_seed.",
                stacklevel=2,
            )

    def _lengths(self) -> dict[str, int | None]:
        steps, group = self._data.steps_per_epoch, self._data.steps_per_execution
        batches = self._data.batches_in_data()
        return {
            "the number of batches": batches and int(batches),
            # Keras runs whole groups.
            "steps_per_epoch": steps and int(math.ceil(steps / group) * group),
        }

    def get_state(self) -> dict[str, Any]:
        return {
            "epochs": list(self.epochs),
            "steps": self.steps,
            "lengths": self._lengths(),
            "pass_epoch": self._pass[0],
            "pass_generators": _encode(self._pass[1]),
            "pass_checksum": self._pass[2],
            "events": dict(self._events),
            "generators_before_fetch": _encode(self.before_fetch if self.steps else None),
            "generators": _encode(_states()),
        }

    def set_state(self, saved: dict[str, Any]) -> None:
        """Go through the finished epochs. `groups` then leaves out this one's finished steps."""
        self._saved, self._events = saved, dict(saved["events"])
        for name, now in self._lengths().items():
            if (before := saved.get("lengths", {}).get(name, now)) != now:
                self.warn(f"{name} was {before}, and is now {now}")
        for count in saved["epochs"]:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Your input ran out of data")
                if next(self._skipping(count), None):
                    # The data ran out here. Keras must not take that for its length now.
                    self._data.reset()
            self._data.drop_prefetched()
            if self.steps < count:
                self.warn(f"an epoch had {count} steps, and now has {self.steps}")
            self.end_epoch()
        self._saved_epochs = saved["epochs"]
        if not saved["steps"]:
            _set(_decode(saved["generators"]))
            self._compare(saved)

    def groups(self, on_restart: Callable[[], object]) -> Iterator[Group]:
        """The epoch's groups of steps, as Keras gives them.

        If the data ends before a resumed run's position, the epoch starts again.
        """
        saved = self._saved
        groups = self._skipping(saved["steps"] if saved else 0)
        if saved:
            first, self._saved = next(groups, None), None
            if first and self._arrives(saved, first[2]):
                yield first
            else:
                self.warn(
                    f"it ends before step {saved['steps'] + 1} of epoch {len(self.epochs) + 1}",
                    "That epoch starts again, with a new pass or what a generator has left.",
                )
                if first:
                    self._data.reset()
                self._data.drop_prefetched()
                on_restart()
                self.steps, groups = 0, self._skipping(0)
        yield from groups

    def _skipping(self, count: int) -> Iterator[Group]:
        if (
            self._saved
            and (count or self._is_past())
            and self._saved["pass_epoch"] == len(self.epochs)
        ):
            _set(_decode(self._saved["pass_generators"]))
        self._epoch_start = _states()
        for first, last, feed in self._data:
            for _ in range(first, min(last + 1, count)):
                feed.batches.skip()
                self.steps += 1
            # A group that the data's end cut short was whole to Keras.
            if last >= count and (first >= count or not self._is_past()):
                yield max(first, count), last, feed

    def _is_past(self) -> bool:
        return self._saved is not None and len(self.epochs) < len(self._saved["epochs"])

    def _arrives(self, saved: dict[str, Any], feed: Feed) -> bool:
        """Read up to the saved position, and return whether the data reaches it."""
        if not saved["steps"]:
            return feed.batches.catch_up()
        _set(_decode(saved["generators_before_fetch"]))
        feed.prefetch()
        _set(_decode(saved["generators"]))
        if feed.is_exhausted():
            return False
        self._compare(saved)
        return True

    def _compare(self, saved: dict[str, Any]) -> None:
        # A checkpoint may have no checksum of a process's own rows.
        if saved["pass_checksum"] not in (self._pass[2], 0 if self._data.merged else None):
            self.warn("its first batch is another")
