"""How much of each GPU's memory, and of the host's, JAX's allocators may use."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator

# JAX's own default is 0.75. The rest holds NCCL's buffers, and CUDA's context and kernels.
DEFAULT_FRACTION = 0.9
# JAX reads these as it starts, and refuses both at once. The second is the older name.
VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# The GiB of host memory that JAX may pin for its GPUs. Its own default is 64.
PINNED = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
# New state starts on the host once a device holds this share of its memory, or of the `ceiling`.
FOR_STATE = 0.9
ceiling = contextvars.ContextVar[int | None]("ceiling", default=None)


@contextlib.contextmanager
def within(size: int | None) -> Iterator[None]:
    """Set the `ceiling` for the state that is made inside."""
    token = ceiling.set(size)
    try:
        yield
    finally:
        ceiling.reset(token)


def physical() -> int:
    """Return the bytes of this host's memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def pinnable() -> int:
    """Return the bytes of this host's memory that offloaded arrays may take."""
    allowed = os.environ.get(PINNED)
    return min(physical(), int(allowed) * 2**30) if allowed else physical()


def fraction() -> float:
    """Return the user's share, or else ours."""
    if (name := _chosen()) is None:
        return DEFAULT_FRACTION
    with contextlib.suppress(ValueError):
        if 0 < (share := float(os.environ[name])) < math.inf:
            return share
    raise ValueError(
        f"{name} is {os.environ[name]!r:.40}. Set it to a share of a GPU's memory, such as 0.9."
    )


@contextlib.contextmanager
def sized() -> Iterator[None]:
    """Let JAX take our shares if it starts inside, unless the user has chosen others.

    No variable is left behind, where it would clash with its other name in a child process.
    """
    ours = {} if _chosen() else {VARIABLES[0]: str(DEFAULT_FRACTION)}
    if PINNED not in os.environ:
        ours[PINNED] = str(physical() >> 30)
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]


def _chosen() -> str | None:
    return next(filter(os.environ.get, VARIABLES), None)
