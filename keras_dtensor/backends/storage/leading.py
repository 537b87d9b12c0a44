"""Work that process 0 does alone, such as writing a file, while the others send it values."""

from __future__ import annotations

import builtins
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from ... import cluster
from ...cluster import ClusterError
from ...sharding import blocks
from ...sharding.layout import Shape
from .transfer import Scattered

T = TypeVar("T")

# Raised again in the other processes, so that one `except` clause serves them all.
_SHARED_ERRORS = (OSError, ValueError, TypeError, LookupError, ImportError)


class Readable(Protocol):
    """A value on a mesh, such as a `Cell`."""

    shape: Shape

    def source(self) -> blocks.Source: ...


class _Lead(threading.local):
    label: str | None = None
    cells: Sequence[Readable] = ()


_lead = _Lead()


def is_leading() -> bool:
    return _lead.label is not None


def in_process_0(label: str, cells: Sequence[Readable], work: Callable[[], T]) -> T | None:
    """Run `work`, which may read `cells`. Every process calls this and returns when it is done."""
    if cluster.size() == 1 or is_leading():
        return work()
    if cluster.rank():
        _serve(label, cells)
        return None
    cluster.exchange(label)
    _lead.label, _lead.cells = label, cells
    try:
        result = work()
    except Exception as error:
        usual = isinstance(error, _SHARED_ERRORS) and not isinstance(error, UnicodeError)
        kind = next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins")
        cluster.exchange(label, [kind if usual else "", f"{error!s:.1000}"])
        raise
    finally:
        _lead.label, _lead.cells = None, ()
    cluster.exchange(label)
    return result


def read(cell: Readable) -> np.ndarray:
    """The whole value: in process 0 alone while it leads, and otherwise in every process."""
    source, whole = cell.source(), blocks.whole(cell.shape)
    if _lead.label is None or not isinstance(source, Scattered):
        return source(whole)
    if source.is_here():
        return source.delivered([[]] * cluster.size())(whole)
    if cell not in _lead.cells:
        raise ClusterError(f"{_lead.label} reads a split variable that is not the model's.")
    cluster.exchange(_lead.label, _lead.cells.index(cell))
    return _deliver(cell)(whole)


def _serve(label: str, cells: Sequence[Readable]) -> None:
    cluster.exchange(label)
    while isinstance(request := cluster.exchange(label)[0], int):
        _deliver(cells[request])
    if request is not None:
        kind, message = request
        raise getattr(builtins, kind, ClusterError)(f"process 0 failed at {label}: {message}")


def _deliver(cell: Readable) -> blocks.Source:
    source = cell.source()
    assert isinstance(source, Scattered)
    return source.delivered([[blocks.whole(cell.shape)], *[[]] * (cluster.size() - 1)])
