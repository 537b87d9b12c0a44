"""Devices, meshes and DTensors."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from ...sharding import Layout, Mesh, blocks
from ...sharding.blocks import Shard, Source
from ...sharding.layout import Shape, names_in
from . import _compat

LARGE_BLOCK = 2**24

_device_type = "CPU"


def start(virtual_cpus: int | None) -> None:
    global _device_type
    # With its combiner on, DTensor can return a variable's old value after an assignment.
    os.environ["DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION"] = "0"
    # Its all-to-all puts values in the wrong places in some arrays; it then gathers and slices.
    os.environ["DTENSOR_USE_ALL_TO_ALL_RELAYOUT"] = "0"
    _device_type = "CPU" if virtual_cpus else dtensor.preferred_device_type()
    if virtual_cpus and not _compat.has_started():
        cpu = tf.config.list_physical_devices("CPU")[0]
        logical = [tf.config.LogicalDeviceConfiguration()] * virtual_cpus
        tf.config.set_logical_device_configuration(cpu, logical)
    elif virtual_cpus and device_count() != virtual_cpus:
        raise RuntimeError(
            f"can't make {virtual_cpus} virtual CPUs: TensorFlow has already started with "
            f"{device_count()}. Call kd.initialize() before creating any layer, model or tensor."
        )
    if _device_type != "CPU" and not _compat.accelerators_initialized():
        if not _compat.has_started():
            dtensor.initialize_accelerator_system(_device_type)
        elif _device_type == "TPU":
            raise RuntimeError(
                "TensorFlow has already started, so its TPUs can't be set up. Call "
                "kd.initialize() before creating any layer, model or tensor."
            )
    native_mesh.cache_clear()
    native_layout.cache_clear()


def device_type() -> str:
    return _device_type


def device_count() -> int:
    return len(tf.config.list_logical_devices(_device_type))


@functools.cache
def native_mesh(mesh: Mesh) -> dtensor.Mesh:
    numbers = mesh.pick(_device_type.lower(), device_count())
    if _device_type == "TPU" and mesh.devices is None and mesh.size == device_count():
        return dtensor.create_tpu_mesh(list(mesh.axis_names), list(mesh.sizes), "")
    return dtensor.create_mesh(dict(mesh.shape), devices=[f"{_device_type}:{n}" for n in numbers])


@functools.cache
def native_layout(layout: Layout) -> tuple[dtensor.Layout, list[int]]:
    """The DTensor layout, and for each of its components the device's position in our mesh.

    DTensor allows one mesh axis per dimension, so several are merged into one, on a mesh of the
    same devices.
    """
    mesh, native = layout.mesh, native_mesh(layout.mesh)
    order = list(range(mesh.size))
    merged = [axis for axis in layout.axes if isinstance(axis, tuple)]
    if merged:
        rest = [(name,) for name in mesh.axis_names if not any(name in axis for axis in merged)]
        groups = [*merged, *rest]
        dimensions = [mesh.axis_names.index(name) for group in groups for name in group]
        order = np.reshape(order, mesh.sizes).transpose(dimensions).ravel().tolist()
        sizes = {"__".join(g): int(np.prod([mesh.shape[name] for name in g])) for g in groups}
        native = dtensor.create_mesh(sizes, devices=[native.local_devices()[i] for i in order])
    specs = ["__".join(names_in(axis)) or dtensor.UNSHARDED for axis in layout.axes]
    return dtensor.Layout(specs, native), order


def from_shards(shape: Shape, layout: Layout, source: Source) -> Any:
    return packed(cut(shape, layout, source), layout)


def cut(shape: Shape, layout: Layout, source: Source) -> list[tf.Tensor]:
    components: list[Any] = [None] * layout.mesh.size
    for block, positions in blocks.cut(shape, layout, source):
        with tf.device("CPU:0"):
            tensor = tf.convert_to_tensor(block)
            if block.nbytes >= LARGE_BLOCK:
                # TensorFlow holds on to the NumPy block until this first tensor is gone.
                tensor = tf.raw_ops.DeepCopy(x=tensor)
        del block
        for position in positions:
            components[position] = tensor
    return components


def packed(components: list[tf.Tensor], layout: Layout) -> Any:
    native, order = native_layout(layout)
    return dtensor.pack([components[position] for position in order], native)


def local_shards(array: Any) -> list[Shard]:
    """The shards of any DTensor, ours or not."""
    native = dtensor.fetch_layout(array)
    mesh = Mesh(dict(zip(native.mesh.dim_names, native.mesh.shape(), strict=True)))
    axes = [None if spec == dtensor.UNSHARDED else spec for spec in native.sharding_specs]
    components = dtensor.unpack(array)
    layout = Layout(axes, mesh)
    shape = tuple(n * parts for n, parts in zip(components[0].shape, layout.parts, strict=True))
    return [
        Shard(where, functools.partial(view, component))
        for where, component in zip(blocks.device_indices(shape, layout), components, strict=True)
    ]


def view(tensor: tf.Tensor) -> np.ndarray:
    """A plain tensor's values, without a copy where TensorFlow can give them so."""
    return np.asarray(tensor if tensor.shape.rank else tensor.numpy())


def to_numpy(array: Any) -> np.ndarray:
    if not dtensor.is_dtensor(array):
        return np.array(array.numpy())
    shards = local_shards(array)
    shape = tuple(part.stop for part in shards[-1].where)
    return blocks.from_shards(shards, array.dtype.as_numpy_dtype)(blocks.whole(shape))
