"""Sharded training for any Keras 3 model, on JAX and TensorFlow."""

import importlib as _importlib
from types import ModuleType as _Module

from ._command import is_command as _is_command

if not _is_command():  # the launcher starts at once, and needs no Keras backend
    # `callbacks` and `layers` are mapped in from the top-level folders.
    from . import callbacks, embedding, layers, losses, scope  # type: ignore[attr-defined]
    from .checkpoint.api import restore, save
    from .checkpoint.errors import CheckpointError
    from .checkpoint.hugging_face.exporting import export_to_transformers
    from .cluster import ClusterError
    from .data.rows import input_shard, per_process
    from .documents.chat import chat_documents
    from .documents.packing import pack_documents
    from .lora.peft import enable_lora
    from .lora.switch import lora_disabled
    from .parallel.auto.distribution import AutoParallel
    from .parallel.distributions import DataParallel, FullySharded, ModelParallel
    from .parallel.hybrid import HybridParallel
    from .planner.profiles import DeviceProfile
    from .runtime import barrier, client_id, initialize, num_clients, shutdown, shutdown_tpu_system
    from .sharding import EngineError, Layout, LayoutError, LayoutMap, Mesh, Plan
    from .tensors import (
        call_with_layout,
        check_layout,
        copy_to_mesh,
        default_mesh,
        fetch_layout,
        is_dtensor,
        pack,
        relayout,
        run_on,
        to_numpy,
        unpack,
    )
    from .training.api import distribute
    from .training.dry_runs import plan
    from .training.verifying import verify
    from .variables.annotating import annotate
    from .variables.creation import weightless
    from .variables.variable import Variable

__all__ = [
    "AutoParallel",
    "CheckpointError",
    "ClusterError",
    "DataParallel",
    "DeviceProfile",
    "EngineError",
    "FullySharded",
    "HybridParallel",
    "Layout",
    "LayoutError",
    "LayoutMap",
    "Mesh",
    "ModelParallel",
    "Plan",
    "Variable",
    "annotate",
    "barrier",
    "call_with_layout",
    "callbacks",
    "chat_documents",
    "check_layout",
    "client_id",
    "copy_to_mesh",
    "default_mesh",
    "distribute",
    "embedding",
    "enable_lora",
    "export_to_transformers",
    "fetch_layout",
    "initialize",
    "input_shard",
    "is_dtensor",
    "layers",
    "lora_disabled",
    "losses",
    "num_clients",
    "pack",
    "pack_documents",
    "per_process",
    "plan",
    "relayout",
    "restore",
    "run_on",
    "save",
    "scope",
    "shutdown",
    "shutdown_tpu_system",
    "to_numpy",
    "unpack",
    "verify",
    "weightless",
]


def __getattr__(name: str) -> _Module:
    if name != "dtensor":  # which loads the backend's adapter, so it waits until it is used
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
