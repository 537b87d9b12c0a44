"""Adds transfers to a list of actions, so that arrays wait in host memory between their uses.

An array is fetched while the program before its reader runs, and goes to the host while the program
after its last use does. So a device holds what about three programs in a row need.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ....sharding import Mesh
from .. import debugging, offload
from .actions import Action, ActionList, Run, Slot, Values, set_frees

# An array stays on its devices unless at least this many of their programs run before its next use.
_LEAST_WAIT = 3


class Host(NamedTuple):
    """The host memory of a mesh's devices. It takes the mesh's place in a slot."""

    mesh: Mesh


def on_host(slot: Slot) -> Any:
    return slot[0], Host(slot[1])


@dataclass(eq=False)
class Transfer(Action):
    """Copy one array, with `size` bytes on each device, to the host or back."""

    size: int
    # Whether the host's copy is then deleted, since the step will replace it.
    consumes: bool = False

    def start(self, values: Values) -> Sequence[jax.Array | None]:
        if (array := values[self.reads[0]]) is None:
            return [None]
        copy = offload.copied(array, isinstance(self.writes[0][1], Host))
        if self.consumes and not debugging.forbidden():
            array.delete()
        return [copy]


@dataclass(eq=False)
class Wait(Action):
    """Wait for a copy to the host, or the host would run ahead and fill the devices meanwhile."""

    def start(self, values: Values) -> Sequence[jax.Array | None]:
        jax.block_until_ready([values[slot] for slot in self.reads])
        return []


def offloaded(
    given: ActionList, sizes: Mapping[Slot, int], state: Collection[Slot], changed: Collection[Slot]
) -> ActionList:
    """Return `given` with transfers for the slots in `sizes`.

    The arguments and the results in `state` are on the host. The step replaces those `changed`.
    """
    actions, uses = given.actions, collections.defaultdict(list)
    for number, action in enumerate(actions):
        for slot in dict.fromkeys((*action.reads, *action.writes)):
            if slot in sizes:
                uses[slot].append(number)
    clock = _Clock(actions)
    # What comes before each action, or at the end: copies to the host first, and then fetches.
    added: dict[int, list[Action]] = collections.defaultdict(list)
    fetches: dict[int, list[Action]] = collections.defaultdict(list)

    def put_away(slot: Slot, last: int) -> None:
        added[last + 1].append(Transfer([slot], [on_host(slot)], sizes[slot]))
        added[clock.after_next(slot[1], last)].append(Wait([slot, on_host(slot)], []))

    for slot, own in uses.items():
        last, is_saved, fetch = None, slot not in actions[own[0]].writes, None
        for number in own:
            is_away = last is None or clock.between(slot[1], last, number) >= _LEAST_WAIT
            if is_away and slot in actions[number].reads:
                if not is_saved and last is not None:
                    put_away(slot, last)
                fetch, is_saved = Transfer([on_host(slot)], [slot], sizes[slot]), True
                fetches[clock.previous(slot[1], number)].append(fetch)
            last, is_saved = number, is_saved and slot not in actions[number].writes
        if fetch and slot in changed:
            fetch.consumes = True
        if slot in state and slot in given.results and not is_saved:
            put_away(slot, own[-1])

    def merged() -> Iterator[Action]:
        for number in range(len(actions) + 1):
            yield from sorted(added[number], key=lambda action: isinstance(action, Wait))
            yield from (*fetches[number], *actions[number : number + 1])

    results = [on_host(slot) if slot in state else slot for slot in given.results]
    found = ActionList(given.arguments, list(merged()), results)
    set_frees(found)
    return found


class _Clock:
    """Tells places in a list of actions by the programs that each mesh runs."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self._end, self._runs = len(actions), collections.defaultdict(list)
        for number, action in enumerate(actions):
            if isinstance(action, Run):
                self._runs[action.mesh].append(number)

    def between(self, mesh: Mesh, first: int, second: int) -> int:
        return bisect.bisect_left(self._runs[mesh], second) - bisect.bisect(self._runs[mesh], first)

    def previous(self, mesh: Mesh, number: int) -> int:
        """Return the place of the program before the action `number`, or else its own."""
        place = bisect.bisect_left(self._runs[mesh], number)
        return int(self._runs[mesh][place - 1]) if place else number

    def after_next(self, mesh: Mesh, number: int) -> int:
        """Return the place that follows the first program after the action `number`."""
        runs = self._runs[mesh]
        place = bisect.bisect(runs, number)
        return int(runs[place]) + 1 if place < len(runs) else self._end
