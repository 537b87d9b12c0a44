"""Point-to-point send and receive between two meshes. The host neither reads nor waits.

Within a process, a send is a device-to-device copy. Between processes it is a collective permute
over the devices at both ends, which each process starts at the same place in the list of actions.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ....sharding import Layout, Mesh, blocks
from ...protocols import Spec
from ..arrays import jax_mesh, sharding
from .layouts import arriving

Shards = dict[jax.Device, jax.Array]
Pair = tuple[jax.Device, jax.Device]
_AXIS = "ends"


class Dispatcher:
    """Starts programs so that each local device runs them in the order of dispatch.

    XLA's CPU runtime would start any program whose inputs are ready, so each program takes a token
    from the one before it.
    """

    def __init__(self) -> None:
        self._tokens: Shards = {}
        # The latest program's token, which the next program on its mesh takes as it is.
        self._last: tuple[NamedSharding, jax.Array] | None = None
        self.filled = functools.cache(_filled)

    def run(
        self, program: Callable[..., list[jax.Array]], on: NamedSharding, *inputs: object
    ) -> list[jax.Array]:
        """Call a program whose first input and output are a token, replicated as `on` says."""
        token, *outputs = program(self._token(on), *inputs)
        self._last = on, token
        return outputs

    def _token(self, on: NamedSharding) -> jax.Array:
        if self._last and self._last[0] == on:
            return self._last[1]
        start, tokens = Spec((), np.dtype("int32")), self._by_device()
        own = [tokens.get(d, self.filled(start, d)) for d in on.addressable_devices]
        return jax.make_array_from_single_device_arrays((), on, own)

    def _by_device(self) -> Shards:
        if self._last:
            self._tokens |= _shards(self._last[1])
        return self._tokens

    def latest(self) -> list[jax.Array]:
        """Return tokens that are ready once every dispatched program has ended."""
        return list(self._by_device().values())


class _Route(NamedTuple):
    """Which device sends each shard of one array to which, as (source, target) pairs."""

    spec: Spec
    # One device's block.
    block: Spec
    to: NamedSharding
    gather: Callable[[jax.Array], jax.Array] | None
    # The pairs within this process.
    local: list[Pair]
    # The pairs between processes. No device sends twice in one round.
    rounds: list[list[Pair]]


class SendRecv:
    """Sends a fixed list of arrays to `mesh`. An array is None where a process has no shard."""

    def __init__(
        self, sent: Sequence[tuple[Spec, Layout]], mesh: Mesh, dispatcher: Dispatcher
    ) -> None:
        self._dispatcher = dispatcher
        self._routes = [_route(spec, layout, mesh, dispatcher) for spec, layout in sent]
        self._remote = [route for route in self._routes if route.rounds]
        ends = {
            d for route in self._remote for pairs in route.rounds for pair in pairs for d in pair
        }
        self._ends = sorted(ends, key=lambda device: device.id)
        self._permute = None
        if any(map(_is_here, ends)):
            self._on = NamedSharding(jax.sharding.Mesh(self._ends, (_AXIS,)), PartitionSpec())
            self._permute = jax.jit(
                jax.shard_map(
                    self._on_device,
                    mesh=self._on.mesh,
                    in_specs=PartitionSpec(),
                    out_specs=PartitionSpec(),
                    check_vma=False,  # each device has a block of its own
                )
            )

    def __call__(self, arrays: Sequence[jax.Array | None]) -> list[jax.Array | None]:
        pairs = list(zip(self._routes, arrays, strict=True))
        held = [
            {} if x is None else _shards(route.gather(x) if route.gather else x)
            for route, x in pairs
        ]
        received = iter(
            self._receive(x for x, (route, _) in zip(held, pairs, strict=True) if route.rounds)
        )
        results = []
        for route, shards in zip(self._routes, held, strict=True):
            arrived = next(received) if route.rounds else {}
            for source, target in route.local:
                block = shards[source]
                arrived[target] = (
                    block if source == target else jax.device_put(block, target, may_alias=False)
                )
            own = [arrived[device] for device in route.to.addressable_devices]
            make = jax.make_array_from_single_device_arrays
            results.append(make(route.spec.shape, route.to, own) if own else None)
        return results

    def _receive(self, held: Iterable[Shards]) -> list[Shards]:
        """Run the collective permute on the local shards, and return the shards that arrive."""
        if self._permute is None:
            return [{} for _ in self._remote]
        inputs = []
        for route, shards in zip(self._remote, held, strict=True):
            own = [
                shards[d] if d in shards else self._dispatcher.filled(route.block, d)
                for d in self._on.addressable_devices
            ]
            inputs.append(
                jax.make_array_from_single_device_arrays(route.block.shape, self._on, own)
            )
        return list(map(_shards, self._dispatcher.run(self._permute, self._on, *inputs)))

    def _on_device(self, token: jax.Array, *given: jax.Array) -> list[jax.Array]:
        places, results = {device: n for n, device in enumerate(self._ends)}, []
        for route, block in zip(self._remote, given, strict=True):
            result = None
            for pairs in route.rounds:
                numbers = [(places[source], places[target]) for source, target in pairs]
                arrived = jax.lax.ppermute(block, _AXIS, numbers) if block.size else block
                is_for_me = jnp.isin(jax.lax.axis_index(_AXIS), np.array(numbers)[:, 1])
                result = arrived if result is None else jnp.where(is_for_me, arrived, result)
            results.append(result)
        return [token + 1, *results]


def _route(spec: Spec, layout: Layout, mesh: Mesh, dispatcher: Dispatcher) -> _Route:
    """Choose a source for each target device: itself, one in its process, or the least busy one.

    If the two meshes would shard the array differently, it is first gathered on its own mesh.
    """
    target, gather = arriving(layout, mesh), None
    if target.parts != layout.parts:
        layout = Layout.replicated(layout.mesh, len(spec.shape))
        whole = sharding(layout.mesh, ())
        program = jax.jit(lambda token, x: [token + 1, x], out_shardings=whole)
        gather = lambda x: dispatcher.run(program, whole, x)[0]  # noqa: E731
    holders = collections.defaultdict(list)
    for device, key in _blocks(spec, layout):
        holders[key].append(device)
    sends: collections.Counter[jax.Device] = collections.Counter()
    local, rounds = [], collections.defaultdict(list)
    for device, key in _blocks(spec, target):
        source = min(
            holders[key],
            key=lambda d: (d != device, d.process_index != device.process_index, sends[d]),
        )
        if source.process_index != device.process_index:
            rounds[sends[source]].append((source, device))
        elif _is_here(device):
            local.append((source, device))
        sends[source] += source != device
    block = Spec(layout.shard_shape(spec.shape), spec.dtype)
    return _Route(spec, block, sharding(mesh, target.axes), gather, local, list(rounds.values()))


def _blocks(spec: Spec, layout: Layout) -> Iterable[tuple[jax.Device, object]]:
    """Pair each device of a layout's mesh with a key for the shard that it holds."""
    keys = map(blocks.key, blocks.device_indices(spec.shape, layout))
    return zip(jax_mesh(layout.mesh).devices.flat, keys, strict=True)


def _is_here(device: jax.Device) -> bool:
    return device.process_index == device.client.process_index()


def _shards(array: jax.Array) -> Shards:
    return {shard.device: shard.data for shard in array.addressable_shards}


def _filled(spec: Spec, device: jax.Device, value: int = 0) -> jax.Array:
    return jax.device_put(np.full(spec.shape, value, spec.dtype), device)
