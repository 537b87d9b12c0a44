"""The choice of mesh builder for GPUs and TPUs, against fakes. No accelerator is used."""

import types

import numpy as np
import pytest

import keras_dtensor as kd


@pytest.mark.engines("jax")
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_jax_orders_accelerators_by_topology_unless_the_user_did(platform, monkeypatch):
    from keras_dtensor.backends.xla import arrays

    fakes = [types.SimpleNamespace(platform=platform, id=number) for number in range(4)]
    monkeypatch.setattr(arrays, "devices", lambda: fakes)
    monkeypatch.setattr(arrays.jax.sharding, "Mesh", lambda grid, _: [d.id for d in grid.flat])
    monkeypatch.setattr(
        arrays.mesh_utils,
        "create_device_mesh",
        lambda shape, devices, **_: np.reshape(devices[::-1], shape),
    )
    build = arrays.jax_mesh.__wrapped__
    assert build(kd.Mesh({"a": 2, "b": 2})) == [3, 2, 1, 0]
    assert build(kd.Mesh({"a": 2}, [f"{platform}:1", f"{platform}:2"])) == [1, 2]
    with pytest.raises(kd.LayoutError, match=f"devices in use are {platform}:0"):
        build(kd.Mesh({"a": 1}, ["cpu:0"]))


@pytest.mark.engines("tf-dtensor")
def test_dtensor_builds_tpu_meshes_from_the_topology(monkeypatch):
    from keras_dtensor.backends.tensorflow import arrays

    monkeypatch.setattr(arrays, "_device_type", "TPU")
    monkeypatch.setattr(arrays, "device_count", lambda: 4)
    monkeypatch.setattr(arrays.dtensor, "create_tpu_mesh", lambda *given: given)
    assert arrays.native_mesh.__wrapped__(kd.Mesh({"a": 2, "b": 2})) == (["a", "b"], [2, 2], "")
