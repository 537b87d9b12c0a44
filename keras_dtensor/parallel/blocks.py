"""Numbers the layers' calls of a step, so that its repeated blocks can share programs."""

from __future__ import annotations

import collections
from collections.abc import Collection

import keras

from .. import context
from ..backends.blocks import Calls
from ..backends.passes import tags
from ..backends.protocols import Trace
from ..sharding.layout import Shape
from ..variables.structure import Structure
from ..variables.variable import shape_of


class CallTags(context.Interceptor):
    """Records each call in `calls`, and tags its ops. The step recomputes between the `marks`."""

    def __init__(self, calls: Calls, structure: Structure, marks: Collection[str]) -> None:
        self._calls, self._marks = calls, frozenset(marks)
        self._numbers = {id(layer): n for n, layer in enumerate(structure.layers.values())}
        self._shapes: dict[int, list[Shape]] = collections.defaultdict(list)
        for entry in structure.entries:
            if entry.role == "weight" and entry.layers:
                self._shapes[id(entry.layers[-1])].append(shape_of(entry.variable))

    def begin(self) -> None:
        self._calls.clear()

    def layer_scope(self, layer: keras.Layer, name: str) -> str | None:
        depth = len(context.callers()) - 1
        return tags.call(
            self._calls.begin(depth, self._numbers[id(layer)], self._shapes[id(layer)])
        )

    def layer_output(self, trace: Trace, output: context.Output) -> None:
        if output.name in self._marks:
            self._calls.mark()
