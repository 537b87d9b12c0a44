"""The actions of a pipeline schedule: run a stage's program, send and receive, or drive a loop.

Programs and sends are dispatched asynchronously. The host waits only for a loop's condition.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from ....sharding import Layout, Mesh
from ....sharding.schedules import StageTask
from ...protocols import Spec
from .programs import StageProgram
from .send_recv import SendRecv

# A value's number and, if each micro-batch has its own array, the micro-batch's first chunk.
Key = tuple[int, int | None]
# A value on one mesh.
Slot = tuple[Key, Mesh]
# An array is None in a process that has no shard of it.
Values = dict[Slot, jax.Array | None]


@dataclass(eq=False)
class Action:
    """One entry of the schedule, which reads some slots and writes others."""

    reads: Sequence[Slot]
    writes: Sequence[Slot]
    # The slots that no later action reads.
    frees: Sequence[Slot] = field(default=(), init=False)

    def start(self, values: Values) -> Sequence[jax.Array | None]:
        """Dispatch the action, and return an array for each of `writes`."""
        raise NotImplementedError


@dataclass(eq=False)
class Run(Action):
    """Run one stage's program on one micro-batch."""

    # None in a process that has no device of the mesh.
    program: StageProgram | None
    mesh: Mesh
    # The micro-batch's first chunk, and the section of the step as `grouping` numbers them.
    first: int
    section: int
    task: StageTask
    # The number of this run among its task's.
    part: int = 0
    # If blocks share the program: by the layers that it names, those that this run is for.
    layers: Mapping[int, int] = field(default_factory=dict)
    first_layer: int | None = None

    def start(self, values: Values) -> Sequence[jax.Array | None]:
        if self.program is None:
            return [None] * len(self.writes)
        return self.program.run(self.first, [values[slot] for slot in self.reads])


@dataclass(eq=False)
class Send(Action):
    """Send arrays from one mesh, and receive them on another."""

    sent: Sequence[tuple[Spec, Layout]]
    send_recv: Callable[[], SendRecv]

    def start(self, values: Values) -> Sequence[jax.Array | None]:
        if self.writes[0] in values:  # from an earlier iteration of a loop
            return [values[slot] for slot in self.writes]
        return self.send_recv()([values[slot] for slot in self.reads])


class ActionList(NamedTuple):
    """The actions that compute a block's `results` from its `arguments`, in order."""

    arguments: Sequence[Key]
    actions: Sequence[Action]
    results: Sequence[Slot]

    def run(
        self, values: Values, check: Callable[[Sequence[jax.Array | None]], None] | None = None
    ) -> list[jax.Array | None]:
        """Start the actions on the arguments in `values`, and return the results.

        `check` is called with the outputs of each program or loop.
        """
        for action in self.actions:
            values.update(zip(action.writes, action.start(values), strict=True))
            if check and isinstance(action, Run | Loop):
                check([values[slot] for slot in action.writes])
            for slot in action.frees:
                del values[slot]
        return [values.pop(slot) for slot in self.results]

    def all_actions(self) -> Iterator[Action]:
        """Yield the actions, and after each loop the actions of one iteration."""
        for action in self.actions:
            yield action
            if isinstance(action, Loop):
                yield from action.body.all_actions()


def set_frees(action_list: ActionList, lasting: Collection[Key] = ()) -> None:
    """Have each array freed by the last action that uses it, unless its key is in `lasting`."""
    needed = set(action_list.results)
    for action in reversed(action_list.actions):
        slots = dict.fromkeys((*action.reads, *action.writes))
        action.frees = [x for x in slots if x not in needed and x[0] not in lasting]
        needed.difference_update(action.writes)
        needed.update(action.reads)


@dataclass(eq=False)
class Loop(Action):
    """Drive a `while` loop that spans several stages, as in `generate`, from the host."""

    test: ActionList
    body: ActionList
    # The positions of the values that an iteration changes.
    carried: Sequence[int]

    def start(self, values: Values) -> Sequence[jax.Array | None]:
        state = [values[slot] for slot in self.reads]
        of_test: Values = {}
        of_body: Values = {}

        def run(action_list: ActionList, own: Values) -> list[jax.Array | None]:
            slots = zip(action_list.arguments, (mesh for _, mesh in self.reads), strict=True)
            own.update(zip(slots, state, strict=True))
            return action_list.run(own)

        while np.asarray(run(self.test, of_test)[0]):
            for position, array in zip(self.carried, run(self.body, of_body), strict=True):
                state[position] = array
        return state[: len(self.writes)]
