"""The cache of compiled programs."""

from __future__ import annotations

import contextlib
import os

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

# When the cache is larger, the programs that were used least recently go.
CACHE_BYTES = 2**32
# A program that compiles faster is not worth a file.
CACHED_SECONDS = 0.2

_SETTINGS = contextlib.ExitStack()


def start() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has been given one."""
    if os.environ.get("KERAS_DTENSOR_CACHE") == "0":
        _set("jax_enable_compilation_cache", False)
    elif not jax.config.jax_compilation_cache_dir:
        folder = platformdirs.user_cache_path("keras_dtensor", appauthor=False) / "xla"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)  # its files are run as code
        except OSError:
            return  # a read-only home only makes starting slower
        _set("jax_compilation_cache_dir", str(folder))
        for name, value in (
            ("jax_compilation_cache_max_size", CACHE_BYTES),
            ("jax_persistent_cache_min_compile_time_secs", CACHED_SECONDS),
        ):
            if name.upper() not in os.environ:
                _set(name, value)
    compilation_cache.reset_cache()


def stop() -> None:
    _SETTINGS.close()
    compilation_cache.reset_cache()


def _set(name: str, value: object) -> None:
    _SETTINGS.callback(jax.config.update, name, getattr(jax.config, name))
    jax.config.update(name, value)
