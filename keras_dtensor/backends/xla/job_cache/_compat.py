"""Puts a `JobCache` in the place of JAX's own. It has a contract test."""

from __future__ import annotations

import contextlib
import hashlib
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import cache_key, compilation_cache, compiler

from . import JobCache


def topology(devices: Sequence[jax.Device]) -> str:
    """What JAX puts in a key for these devices. It need not be the same in every process."""
    digest = hashlib.sha256()
    cache_key._hash_accelerator_config(digest, np.array(devices))
    return digest.hexdigest()[:16]


def _hash_alike_everywhere(digest: Any, devices: Any) -> None:
    processes: dict[int, int] = {}
    for device in np.ravel(list(devices)):
        process = processes.setdefault(device.process_index, len(processes))
        digest.update(f"{device.device_kind} in {process};".encode())


@contextlib.contextmanager
def installed(cache: JobCache) -> Iterator[None]:
    stock_read = compiler._cache_read
    files = types.SimpleNamespace(get=cache.get, put=cache.put, _path=cache.folder)

    def read(name: str, key: str, *args: Any, **kwargs: Any) -> Any:
        found = stock_read(name, key, *args, **kwargs)
        if found[0] is None:
            cache.missed(key)
        return found

    def write(
        key: str, seconds: float, name: str, backend: Any, executable: Any, callbacks: Any = ()
    ) -> None:
        """In every process. A release that passes `callbacks` can't load a program with some."""
        if callbacks or seconds < jax.config.jax_persistent_cache_min_compile_time_secs:
            return
        try:
            compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))
        except Exception as error:
            warnings.warn(f"Can't keep {name} in the compile cache: {error}", stacklevel=2)

    with contextlib.ExitStack() as undo:
        for module, attribute, ours in (
            (compilation_cache, "get_file_cache", lambda path: (files, path)),
            (compiler, "_cache_read", read),
            (compiler, "_cache_write", write),
            (cache_key, "_hash_accelerator_config", _hash_alike_everywhere),
        ):
            undo.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, ours)
        yield
