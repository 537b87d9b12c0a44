"""Puts a `JobCache` in the place of JAX's own. It has a contract test."""

from __future__ import annotations

import contextlib
import types
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import compilation_cache, compiler

from . import JobCache


@contextlib.contextmanager
def installed(cache: JobCache) -> Iterator[None]:
    stock = compilation_cache.get_file_cache, compiler._cache_read, compiler._cache_write
    files = types.SimpleNamespace(get=cache.get, put=cache.put, _path=cache.folder)

    def read(name: str, key: str, *args: Any, **kwargs: Any) -> Any:
        found = stock[1](name, key, *args, **kwargs)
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

    compilation_cache.get_file_cache = lambda path: (files, path)
    compiler._cache_read, compiler._cache_write = read, write
    try:
        yield
    finally:
        compilation_cache.get_file_cache, compiler._cache_read, compiler._cache_write = stock
