"""Faults that involve more than one process."""

from __future__ import annotations

from collections.abc import Sequence

# The exit status of a process that ends only because another failed.
PEER_FAILED = 75


class ClusterError(RuntimeError):
    """The processes of a job can't meet, or disagree.

    Example:

    ```python
    try:
        kd.barrier()
    except kd.ClusterError as error:
        print("this process can't go on with the others:", error)
    ```
    """


def raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error!s:.1000}".rstrip(": ")


def processes(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"process {ranks[0]}"
    more = f" and {len(ranks) - 10} more" if len(ranks) > 10 else ""
    return f"processes {', '.join(map(str, ranks[:10]))}{more}"
