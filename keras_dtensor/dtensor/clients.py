"""The job's clients and their devices. All of this may be asked before initialising."""

from __future__ import annotations

import os

from .. import backends, cluster
from ..backends import system
from ..backends.aliases import DeviceLike
from ..cluster import environment
from ..cluster.environment import Cluster


def client_id() -> int:
    """This process's number, from 0.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.client_id())
    ```
    """
    return found.rank if (found := _cluster()) else 0


def num_clients() -> int:
    """The number of processes in the job.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.num_clients())
    ```
    """
    return found.size if (found := _cluster()) else 1


def jobs() -> list[str]:
    """Each client's "host:port". Empty in a process on its own.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.jobs())
    ```
    """
    if cluster.job:
        return list(map(str, cluster.job.servers))
    return list(map(str, found.servers or ())) if (found := _cluster()) else []


def job_name() -> str:
    """The job's part of every device name.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.job_name())
    ```
    """
    return os.environ.get("DTENSOR_JOB_NAME") or ("worker" if num_clients() > 1 else "localhost")


def full_job_name(task_id: int | None = None) -> str:
    """Return the start of a client's device names.

    Args:
        task_id: The client's number. By default this one's.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.full_job_name())
    ```
    """
    task = client_id() if task_id is None else task_id
    if not 0 <= task < num_clients():
        raise ValueError(f"there is no task {task}: the job has {num_clients()}, numbered from 0.")
    return f"{job_name()}/replica:0/task:{task}"


def heartbeat_enabled() -> bool:
    """What DTENSOR_ENABLE_HEARTBEAT says. This library notices a lost process either way.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.heartbeat_enabled())
    ```
    """
    return os.environ.get("DTENSOR_ENABLE_HEARTBEAT", "1").lower() in ("1", "true")


def preferred_device_type() -> str:
    """The kind of device in use; before initialising, the best one present.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.preferred_device_type())
    ```
    """
    if backends.is_running():
        return backends.current().device_kind().upper()
    return system.current().best_kind()


def num_local_devices(device_type: str) -> int:
    """This client's devices of one kind.

    Args:
        device_type: "CPU", "GPU" or "TPU".

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.num_local_devices("CPU"))
    ```
    """
    return system.current().local_count(kind_of(device_type))


def num_global_devices(device_type: str) -> int:
    """All clients' devices of one kind.

    Args:
        device_type: "CPU", "GPU" or "TPU".

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.num_global_devices("CPU"))
    ```
    """
    return num_clients() * num_local_devices(device_type)


def local_devices(device_type: str, for_client_id: int | None = None) -> list[DeviceLike]:
    """Return the `DeviceSpec`s of one client.

    Args:
        device_type: "CPU", "GPU" or "TPU".
        for_client_id: The client's number. By default this one's.

    Example:

    ```python
    from keras_dtensor import dtensor

    print(dtensor.local_devices("CPU"))
    ```
    """
    numbers = range(num_local_devices(device_type))
    names = (full_name(kind_of(device_type), number, for_client_id) for number in numbers)
    return list(map(system.current().device, names))


def full_name(kind: str, number: int, client: int | None = None) -> str:
    return f"/job:{full_job_name(client)}/device:{kind.upper()}:{number}"


def kind_of(device_type: str) -> str:
    if (kind := str(device_type).upper()) not in ("CPU", "GPU", "TPU"):
        raise ValueError(f'device_type is "CPU", "GPU" or "TPU"; got {device_type!r}.')
    return kind


def _cluster() -> Cluster | None:
    if cluster.job:
        return cluster.job.cluster
    return None if backends.is_running() else environment.detect(os.environ)
