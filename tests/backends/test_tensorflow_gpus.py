"""TensorFlow's own configuration code, given four GPUs that do not exist. It never starts."""

import os
import types

import pytest

pytestmark = pytest.mark.engines("tf-xla")

NCCL, PREALLOCATE = "DTENSOR_GPU_USE_NCCL_COMMUNICATION", "XLA_PYTHON_CLIENT_PREALLOCATE"


class Started(Exception):
    pass


@pytest.fixture
def host(monkeypatch):
    import tensorflow as tf

    from keras_dtensor.backends.tensorflow import _compat, adapter, arrays

    fresh, stock = _compat.context.Context(), _compat.context.pywrap_tfe
    names = [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % n for n in range(4))]
    with monkeypatch.context() as patch:
        patch.setattr(stock, "TF_ListPhysicalDevices", lambda: names)
        present = fresh.list_physical_devices("GPU")

    def stop(*_):
        raise Started

    def start(engine):
        with pytest.raises(Started):
            adapter.Adapter(engine, None)
        return fresh.config.gpu_options

    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {})
        patch.setattr(_compat.context, "_context", fresh)
        patch.setattr(arrays, "_device_type", "CPU")
        patch.setattr(_compat, "accelerators_initialized", lambda: False)
        patch.setattr(arrays.dtensor, "preferred_device_type", lambda: "GPU")
        patch.setattr(arrays.dtensor, "initialize_accelerator_system", stop)
        yield types.SimpleNamespace(start=start, gpus=present, config=tf.config)


def test_dtensor_uses_nccl_and_keeps_its_memory(host):
    assert not host.start("dtensor").allow_growth
    assert os.environ[NCCL] == "1" and PREALLOCATE not in os.environ


def test_under_xla_neither_framework_takes_the_memory_ahead(host):
    assert host.start("xla").allow_growth
    assert os.environ[PREALLOCATE] == "false"


def test_what_the_user_has_set_stays(host):
    os.environ.update({NCCL: "0", "XLA_CLIENT_MEM_FRACTION": ".5"})
    for gpu in host.gpus:
        host.config.experimental.set_memory_growth(gpu, False)
    assert not host.start("xla").allow_growth
    assert os.environ[NCCL] == "0" and PREALLOCATE not in os.environ


def test_virtual_gpus_get_neither_nccl_nor_growth(host):
    halves = [host.config.LogicalDeviceConfiguration(1024)] * 2
    for gpu in host.gpus:
        host.config.set_logical_device_configuration(gpu, halves)
    assert not host.start("xla").allow_growth and NCCL not in os.environ


def test_a_later_process_asks_for_the_memory_of_its_own_gpus(host, monkeypatch):
    from keras_dtensor.backends.tensorflow import _compat, gpus

    def list_local_devices(session_config=None):
        """As `GpuIdManager` does, once the running context has mapped GPU:0."""
        if session_config is None or session_config.gpu_options.visible_device_list != "2,3":
            raise RuntimeError("TensorFlow device (GPU:0) is being mapped to multiple devices")
        return [types.SimpleNamespace(device_type="GPU", memory_limit=7)]

    monkeypatch.setattr(_compat.device_lib, "list_local_devices", list_local_devices)
    gpus.take([2, 3])
    assert _compat.memory_limit("GPU") == 7


def test_both_frameworks_keep_to_the_gpus_that_the_user_chose(host, monkeypatch):
    import jax

    from keras_dtensor.backends.tensorflow import gpus
    from keras_dtensor.backends.xla import hosts

    host.config.set_visible_devices(host.gpus[1], "GPU")
    gpus.take([2, 3])
    try:
        hosts.take_gpus(gpus.chosen())
        hosts.take_gpus([2, 3])
        assert jax.config.values["jax_cuda_visible_devices"] == "1"
    finally:
        for kind in ("cuda", "rocm"):
            jax.config.update(f"jax_{kind}_visible_devices", "all")
