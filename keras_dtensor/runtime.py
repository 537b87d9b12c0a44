"""Starting and stopping."""

from __future__ import annotations

import os

from . import backends
from .sharding import mesh
from .training import hooks, session

MAX_VIRTUAL_CPUS = 4096

_settings: tuple[int | None, str] | None = None


def initialize(
    virtual_cpus: int | None = None,
    engine: str | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    timeout: float = 300.0,
) -> None:
    """Start the engine and give every `keras.Model` the `distribution=` argument.

    `virtual_cpus` splits the CPU into that many devices and uses those; ask for it before any
    model or tensor exists. `engine` is "auto", "xla" or "dtensor", by default the value of
    KERAS_DTENSOR_ENGINE. The other arguments describe a cluster; this release runs in one process.
    """
    global _settings
    if coordinator is not None or num_processes not in (None, 1) or process_id not in (None, 0):
        raise NotImplementedError(
            "keras_dtensor runs in one process so far. Leave out coordinator, num_processes and "
            "process_id to use this machine's devices."
        )
    chosen = (engine or os.environ.get("KERAS_DTENSOR_ENGINE") or "auto").strip().lower()
    if chosen not in backends.ENGINES:
        raise ValueError(
            f"unknown engine {chosen!r}. Set engine= or KERAS_DTENSOR_ENGINE to one of "
            f"{', '.join(backends.ENGINES)}."
        )
    if virtual_cpus is not None and (
        type(virtual_cpus) is not int or not 1 <= virtual_cpus <= MAX_VIRTUAL_CPUS
    ):
        raise ValueError(
            f"virtual_cpus is a whole number from 1 to {MAX_VIRTUAL_CPUS}; got {virtual_cpus!r}."
        )
    if _settings is not None:
        if virtual_cpus in (None, _settings[0]) and (engine is None or chosen == _settings[1]):
            return
        raise RuntimeError(
            f"keras_dtensor is already running with virtual_cpus={_settings[0]} and "
            f"engine={_settings[1]!r}. Call kd.shutdown() first to change the engine; the number "
            "of devices is fixed for the life of the process."
        )
    mesh.count_devices = backends.start(chosen, virtual_cpus).device_count
    hooks.install()
    _settings = virtual_cpus, chosen


def shutdown() -> None:
    """Clear the compiled steps and restore stock Keras. Sharded models can't run until the next
    `initialize`."""
    global _settings
    if _settings is None:
        return
    hooks.remove()
    session.forget_all_programs()
    backends.stop()
    mesh.count_devices = _settings = None
