"""Sends arrays from one mesh's devices to another's, without the host reading or waiting for them.

Within a process that is a copy. Between processes it is a collective permute over the devices at
both ends, which each of their processes starts at the same place in one order of work.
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


class Devices:
    """Keeps each local device's programs in the order in which they were started.

    XLA's CPU runtime would start any whose inputs are there, so each takes a token from the last.
    """

    def __init__(self) -> None:
        self._tokens: Shards = {}
        self.filled = functools.cache(_filled)

    def run(
        self, program: Callable[..., list[jax.Array]], on: NamedSharding, *inputs: object
    ) -> list[jax.Array]:
        start = Spec((), np.dtype("int32"))
        own = [self._tokens.get(d, self.filled(start, d)) for d in on.addressable_devices]
        token, *outputs = program(jax.make_array_from_single_device_arrays((), on, own), *inputs)
        self._tokens |= _shards(token)
        return outputs

    def latest(self) -> list[jax.Array]:
        """What is ready once all that was started has ended."""
        return list(self._tokens.values())


class _Load(NamedTuple):
    spec: Spec
    # One device's block.
    block: Spec
    to: NamedSharding
    gather: Callable[[jax.Array], jax.Array] | None
    local: list[Pair]
    # Those between processes. No device sends twice in one round.
    rounds: list[list[Pair]]


class Courier:
    """An array is None in a process that has no part of it."""

    def __init__(self, sent: Sequence[tuple[Spec, Layout]], mesh: Mesh, devices: Devices) -> None:
        self._devices = devices
        self._loads = [_load(spec, layout, mesh, devices) for spec, layout in sent]
        self._far = [load for load in self._loads if load.rounds]
        ends = {d for load in self._far for pairs in load.rounds for pair in pairs for d in pair}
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
        pairs = list(zip(self._loads, arrays, strict=True))
        held = [
            {} if x is None else _shards(load.gather(x) if load.gather else x) for load, x in pairs
        ]
        received = iter(
            self._from_afar(x for x, (load, _) in zip(held, pairs, strict=True) if load.rounds)
        )
        results = []
        for load, shards in zip(self._loads, held, strict=True):
            arrived = next(received) if load.rounds else {}
            for source, target in load.local:
                block = shards[source]
                arrived[target] = (
                    block if source == target else jax.device_put(block, target, may_alias=False)
                )
            own = [arrived[device] for device in load.to.addressable_devices]
            make = jax.make_array_from_single_device_arrays
            results.append(make(load.spec.shape, load.to, own) if own else None)
        return results

    def _from_afar(self, held: Iterable[Shards]) -> list[Shards]:
        if self._permute is None:
            return [{} for _ in self._far]
        inputs = []
        for load, shards in zip(self._far, held, strict=True):
            own = [
                shards[d] if d in shards else self._devices.filled(load.block, d)
                for d in self._on.addressable_devices
            ]
            inputs.append(jax.make_array_from_single_device_arrays(load.block.shape, self._on, own))
        return list(map(_shards, self._devices.run(self._permute, self._on, *inputs)))

    def _on_device(self, token: jax.Array, *given: jax.Array) -> list[jax.Array]:
        places, results = {device: n for n, device in enumerate(self._ends)}, []
        for load, block in zip(self._far, given, strict=True):
            result = None
            for pairs in load.rounds:
                numbers = [(places[source], places[target]) for source, target in pairs]
                arrived = jax.lax.ppermute(block, _AXIS, numbers) if block.size else block
                is_for_me = jnp.isin(jax.lax.axis_index(_AXIS), np.array(numbers)[:, 1])
                result = arrived if result is None else jnp.where(is_for_me, arrived, result)
            results.append(result)
        return [token + 1, *results]


def _load(spec: Spec, layout: Layout, mesh: Mesh, devices: Devices) -> _Load:
    target, gather = arriving(layout, mesh), None
    if target.parts != layout.parts:
        layout = Layout.replicated(layout.mesh, len(spec.shape))
        whole = sharding(layout.mesh, ())
        program = jax.jit(lambda token, x: [token + 1, x], out_shardings=whole)
        gather = lambda x: devices.run(program, whole, x)[0]  # noqa: E731
    holders = collections.defaultdict(list)
    for device, key in _blocks(spec, layout):
        holders[key].append(device)
    turns: collections.Counter[jax.Device] = collections.Counter()
    local, rounds = [], collections.defaultdict(list)
    for device, key in _blocks(spec, target):
        source = min(
            holders[key],
            key=lambda d: (d != device, d.process_index != device.process_index, turns[d]),
        )
        if source.process_index != device.process_index:
            rounds[turns[source]].append((source, device))
        elif _is_here(device):
            local.append((source, device))
        turns[source] += source != device
    block = Spec(layout.shard_shape(spec.shape), spec.dtype)
    return _Load(spec, block, sharding(mesh, target.axes), gather, local, list(rounds.values()))


def _blocks(spec: Spec, layout: Layout) -> Iterable[tuple[jax.Device, object]]:
    keys = map(blocks.key, blocks.device_indices(spec.shape, layout))
    return zip(jax_mesh(layout.mesh).devices.flat, keys, strict=True)


def _is_here(device: jax.Device) -> bool:
    return device.process_index == device.client.process_index()


def _shards(array: jax.Array) -> Shards:
    return {shard.device: shard.data for shard in array.addressable_shards}


def _filled(spec: Spec, device: jax.Device, value: int = 0) -> jax.Array:
    return jax.device_put(np.full(spec.shape, value, spec.dtype), device)
