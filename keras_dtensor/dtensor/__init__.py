"""A drop-in for `tensorflow.experimental.dtensor`, with its signatures, on both backends."""

from .. import patching as _patching
from ..sharding.native import MATCH, UNSHARDED
from .checkpoints import DTensorCheckpoint
from .clients import (
    client_id,
    full_job_name,
    heartbeat_enabled,
    job_name,
    jobs,
    local_devices,
    num_clients,
    num_global_devices,
    num_local_devices,
    preferred_device_type,
)
from .dataset import DTensorDataset
from .layouts import Layout
from .meshes import Mesh, create_distributed_mesh, create_mesh, create_tpu_mesh
from .operations import (
    call_with_layout,
    check_layout,
    copy_to_mesh,
    default_mesh,
    fetch_layout,
    get_default_mesh,
    is_dtensor,
    pack,
    relayout,
    relayout_like,
    run_on,
    unpack,
)
from .saving import enable_save_as_bf16, name_based_restore, name_based_save, sharded_save
from .system import barrier, device_name, initialize_accelerator_system, shutdown_accelerator_system
from .variable import DVariable

initialize_multi_client = initialize_tpu_system = initialize_accelerator_system
shutdown_tpu_system = shutdown_accelerator_system

_patching.use(_patching.TENSORS)

__all__ = [
    "MATCH",
    "UNSHARDED",
    "DTensorCheckpoint",
    "DTensorDataset",
    "DVariable",
    "Layout",
    "Mesh",
    "barrier",
    "call_with_layout",
    "check_layout",
    "client_id",
    "copy_to_mesh",
    "create_distributed_mesh",
    "create_mesh",
    "create_tpu_mesh",
    "default_mesh",
    "device_name",
    "enable_save_as_bf16",
    "fetch_layout",
    "full_job_name",
    "get_default_mesh",
    "heartbeat_enabled",
    "initialize_accelerator_system",
    "initialize_multi_client",
    "initialize_tpu_system",
    "is_dtensor",
    "job_name",
    "jobs",
    "local_devices",
    "name_based_restore",
    "name_based_save",
    "num_clients",
    "num_global_devices",
    "num_local_devices",
    "pack",
    "preferred_device_type",
    "relayout",
    "relayout_like",
    "run_on",
    "sharded_save",
    "shutdown_accelerator_system",
    "shutdown_tpu_system",
    "unpack",
]
