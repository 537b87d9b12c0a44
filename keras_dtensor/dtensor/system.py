"""Starting, stopping and waiting."""

from __future__ import annotations

from .. import backends, cluster, runtime
from ..backends import system, tensors
from ..backends.aliases import MeshLike
from . import clients


def initialize_accelerator_system(
    device_type: str | None = None,
    enable_coordination_service: bool | None = True,
    num_logical_cpu_devices: int | None = None,
    experimental_reset_context: bool | None = False,
    experimental_enable_megcore: bool | None = False,
) -> str:
    """Call `kd.initialize` for devices of one kind. A second call does nothing.

    Args:
        device_type: "CPU", "GPU" or "TPU". By default the best one present.
        enable_coordination_service: Ignored: the clients of a job always coordinate.
        num_logical_cpu_devices: Into how many devices the CPU is split.
        experimental_reset_context: Ignored: the framework is never reset.
        experimental_enable_megcore: Refused.

    Returns:
        The kind of device.

    Example:

    ```python
    from keras_dtensor import dtensor

    dtensor.initialize_accelerator_system("CPU", num_logical_cpu_devices=4)
    ```
    """
    if experimental_enable_megcore:
        raise ValueError("experimental_enable_megcore is not supported. Leave it out.")
    best = clients.preferred_device_type()
    kind = best if device_type is None else clients.kind_of(device_type)
    cpus = num_logical_cpu_devices if kind == "CPU" else None
    if backends.is_running():
        if kind == best and cpus in (None, clients.num_local_devices("CPU")):
            return kind
    elif kind == "CPU" and best != "CPU" and cpus is None:
        cpus = 1
    if kind in ("CPU", best):
        runtime.initialize(virtual_cpus=cpus)
    if (found := clients.preferred_device_type()) != kind:
        raise RuntimeError(
            f'can\'t initialise {kind}s: the devices here are {found}s. Pass device_type="{found}".'
        )
    return kind


def shutdown_accelerator_system() -> None:
    """`kd.shutdown`, and on TPUs `kd.shutdown_tpu_system`.

    Example:

    ```python
    from keras_dtensor import dtensor

    dtensor.shutdown_accelerator_system()
    kd.initialize(virtual_cpus=4)
    ```
    """
    if not backends.is_running():
        raise ValueError("nothing is initialised. Call initialize_accelerator_system() first.")
    tensors.current().wait()
    if clients.preferred_device_type() == "TPU":
        runtime.shutdown_tpu_system()
    runtime.shutdown()


def barrier(
    mesh: MeshLike, barrier_name: str | None = None, timeout_in_ms: int | None = None
) -> None:
    """Wait until every client has called this and has finished its queued ops.

    Args:
        mesh: A mesh. All the clients wait, whichever it is.
        barrier_name: Must be the same in every client.
        timeout_in_ms: After this, a `TimeoutError` is raised.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    dtensor.barrier(mesh, "loaded")
    ```
    """
    start()
    tensors.current().wait()
    seconds = None if timeout_in_ms is None else timeout_in_ms / 1000
    cluster.exchange(f"dtensor.barrier({barrier_name!r})", patience=seconds)


def device_name() -> str:
    """On TensorFlow, the DTensor device. JAX has none, so there it is the default device.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.device_name())
    ```
    """
    start()
    return system.current().mesh_device_name()


def start() -> None:
    """Initialise if need be, since a DTensor program on one client never does so itself."""
    if not backends.is_running():
        runtime.initialize()
