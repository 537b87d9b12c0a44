"""Feeds a session with global batches, one step ahead."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from .. import _compat
from . import trees
from .session import Session, Staged, Task


class Feed:
    """An iterator of staged batches that can fetch the next one while a step runs."""

    def __init__(self, stage: Callable[[Any], Staged], batches: Iterator[Any]) -> None:
        self._stage, self._batches = stage, batches
        self._ahead: Staged | Exception | None = None

    def __iter__(self) -> Feed:
        return self

    def prefetch(self) -> None:
        if self._ahead is None:
            try:
                self._ahead = self._stage(next(self._batches))
            except Exception as error:  # raised at the step that it belongs to
                self._ahead = error

    def __next__(self) -> Staged:
        self.prefetch()
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        assert ahead is not None
        return ahead


def epochs(session: Session, task: Task, **arguments: Any) -> _compat.Epochs:
    """Keras's iterator over epochs of any input it accepts, yielding `Feed`s."""
    trees.refuse_ragged(arguments["x"])
    trees.refuse_ragged(arguments.get("y"))
    iterator = _compat.Epochs(steps_per_execution=session.model.steps_per_execution, **arguments)
    short = iterator.short_batch()

    def stage(batch: Any) -> Staged:
        nonlocal short
        staged = Staged(session, task, batch)
        if short:
            # Compile for the last batch now, so that its faults show before the first step.
            rows, short = slice(short), None
            Staged(
                session,
                task,
                keras.tree.map_structure(lambda a: a[rows], batch, none_is_leaf=False),
            )
        return staged

    iterator.wrap = functools.partial(Feed, stage)
    return iterator


def first_batch(iterator: _compat.Epochs) -> Any:
    for batch in iterator.sample_batches():
        return batch
    raise ValueError("the data has no batches. Check that it is not empty or already used up.")
