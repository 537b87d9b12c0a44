"""The choice of mesh builder for GPUs and TPUs, against fakes. No accelerator is used."""

import types

import numpy as np
import pytest

import keras_dtensor as kd


@pytest.mark.engines("jax")
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_jax_orders_accelerators_by_topology_unless_the_user_did(platform, monkeypatch):
    from keras_dtensor.backends.xla import arrays

    fakes = [
        types.SimpleNamespace(platform=platform, id=number, process_index=0) for number in range(4)
    ]
    monkeypatch.setattr(arrays, "devices", lambda: fakes)
    monkeypatch.setattr(arrays.jax.sharding, "Mesh", lambda grid, _: [d.id for d in grid.flat])
    monkeypatch.setattr(
        arrays.topology.mesh_utils,
        "create_device_mesh",
        lambda shape, devices, **_: np.reshape(devices[::-1], shape),
    )
    build = arrays.jax_mesh.__wrapped__
    assert build(kd.Mesh({"a": 2, "b": 2})) == [3, 2, 1, 0]
    assert build(kd.Mesh({"a": 2}, [f"{platform}:1", f"{platform}:2"])) == [1, 2]
    with pytest.raises(kd.LayoutError, match=f"devices in use are {platform}:0"):
        build(kd.Mesh({"a": 1}, ["cpu:0"]))


def pod(monkeypatch, slices):
    """Two hosts of four TPU v4 chips, with the attributes that JAX's mesh builders read."""
    from keras_dtensor.backends.xla import arrays, hosts

    class Chip:
        platform, device_kind, core_on_chip = "tpu", "TPU v4", 0

        def __init__(self, number):
            host = self.process_index = number // 4
            self.id, self.slice_index = number, host % slices
            self.coords = number % 2, number // 2 % 2, host // slices

    monkeypatch.setattr(arrays, "devices", lambda: [Chip(number) for number in range(8)])
    monkeypatch.setattr(hosts, "_ranks", {0: 1, 1: 0})  # JAX's numbers need not be ours
    monkeypatch.setattr(arrays.jax.sharding, "Mesh", lambda grid, _: grid)
    return arrays.jax_mesh.__wrapped__


@pytest.mark.engines("jax")
def test_a_tpu_pod_gives_each_chip_one_place(monkeypatch):
    grid = pod(monkeypatch, slices=1)(kd.Mesh({"batch": 2, "model": 4}))
    assert grid.shape == (2, 4)
    assert sorted(chip.id for chip in grid.flat) == list(range(8))


@pytest.mark.engines("jax")
def test_only_the_batch_axis_crosses_tpu_slices(monkeypatch):
    build = pod(monkeypatch, slices=2)
    grid = build(kd.Mesh({"model": 4, "batch": 2}))
    assert [[chip.slice_index for chip in row] for row in grid] == [[0, 1]] * 4
    with pytest.raises(kd.LayoutError, match="must span the 2 TPU slices"):
        build(kd.Mesh({"batch": 1, "model": 8}))


@pytest.mark.engines("jax")
def test_jax_is_asked_for_the_pod_only_on_a_host_with_tpus(monkeypatch):
    from keras_dtensor.backends.xla import _compat, hosts
    from keras_dtensor.cluster.environment import detect

    asked = []
    monkeypatch.setattr(_compat, "detect_cluster", lambda: asked.append(1) or ("w0:8476", 4, 3))
    monkeypatch.setattr(_compat, "has_tpus", lambda: False)
    assert (detect({}, ask_framework=hosts.tpu_pod), asked) == (None, [])
    monkeypatch.setattr(_compat, "has_tpus", lambda: True)
    found = detect({}, ask_framework=hosts.tpu_pod)
    assert (found.coordinator, found.size, found.rank) == (("w0", 8476), 4, 3)


@pytest.mark.engines("tf-dtensor")
def test_dtensor_builds_tpu_meshes_from_the_topology(monkeypatch):
    from keras_dtensor.backends.tensorflow import arrays

    monkeypatch.setattr(arrays, "_device_type", "TPU")
    monkeypatch.setattr(arrays.dtensor, "local_devices", lambda _: ["TPU"] * 4)
    monkeypatch.setattr(arrays, "device_count", lambda: 4)
    monkeypatch.setattr(arrays.dtensor, "create_tpu_mesh", lambda *given: given)
    assert arrays.native_mesh.__wrapped__(kd.Mesh({"a": 2, "b": 2})) == (["a", "b"], [2, 2], "")
