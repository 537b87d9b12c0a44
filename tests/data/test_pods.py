"""`kd.per_process` on TPU pods of fake chips, which JAX's real mesh builders arrange."""

import dataclasses
import itertools
import types

import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor import backends, cluster
from keras_dtensor.backends.storage import transfer
from keras_dtensor.data import rows

pytestmark = pytest.mark.engines("jax")


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple
    process_index: int
    device_kind: str
    platform, core_on_chip = "tpu", 0


def pod(kind, *sizes, tray=(2, 2, 1)):
    hosts, chips = {}, []
    for number, place in enumerate(itertools.product(*map(range, sizes[::-1]))):
        coords = place[::-1]
        host = hosts.setdefault(tuple(np.floor_divide(coords, tray)), len(hosts))
        chips.append(Chip(number, coords, host, kind))
    return chips


def arranged(mesh, chips):
    from keras_dtensor.backends.xla import topology

    numbers = mesh.pick("tpu", [chip.process_index for chip in chips])
    return list(topology.arrange(mesh, [chips[number] for number in numbers]).flat)


V5E_16, V5E_64, V4_64 = (
    pod("TPU v5 lite", 4, 4, 1),
    pod("TPU v5 lite", 8, 8, 1),
    pod("TPU v4", 4, 4, 4),
)


@pytest.mark.parametrize(
    ("chips", "shape", "axes"),
    [
        (V5E_16, {"batch": 16}, ("batch",)),
        (V5E_16, {"batch": 4, "fsdp": 4}, ("batch", "fsdp")),
        (V5E_64, {"model": 2, "batch": 32}, ("batch",)),
        (V4_64, {"batch": 16, "model": 4}, ("batch",)),
        (V5E_64, {"batch": 8, "fsdp": 4, "model": 2}, ("batch", "fsdp")),
    ],
)
def test_no_row_crosses_hosts(monkeypatch, chips, shape, axes):
    mesh = kd.Mesh(shape)
    grid = arranged(mesh, chips)
    assert sorted(chip.id for chip in grid) == list(range(len(chips)))
    owners, hosts = [chip.process_index for chip in grid], len(chips) // 4
    monkeypatch.setattr(backends.current(), "owners", lambda _: owners)
    monkeypatch.setattr(cluster, "size", lambda: hosts)
    monkeypatch.setattr(transfer, "all_gather", lambda _: pytest.fail("rows were sent"))
    parts = rows._parts(types.SimpleNamespace(mesh=mesh, batch_axes=axes))
    whole, count = np.arange(128), max(parts) + 1
    for rank in range(hosts):
        monkeypatch.setattr(cluster, "rank", lambda rank=rank: rank)
        batch = rows._join(np.split(whole, count)[parts[rank]], [128 // count] * count, parts)
        layout = kd.Layout((axes,), mesh)
        own = [block for block, _ in transfer.cut(whole.shape, layout, batch, owners)]
        assert np.array_equal(np.concatenate(own), batch.own)


def test_one_hosts_chips_keep_their_ring_and_must_fill_a_block():
    chips = pod("TPU v5 lite", 2, 4, 1, tray=(2, 4, 1))
    ring = [chip.coords for chip in arranged(kd.Mesh({"batch": 8}), chips)]
    assert ring != [chip.coords for chip in chips]
    with pytest.raises(kd.LayoutError, match=r"these 3 chips.*range\(3\)"):
        arranged(kd.Mesh({"batch": 3}), chips)
