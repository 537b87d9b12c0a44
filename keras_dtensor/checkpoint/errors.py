"""What can be wrong with a checkpoint."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Seconds before each further try. TensorStore itself retries what a bucket's server refuses.
RETRY_PAUSES = (0.2, 1.0, 3.0)


class CheckpointError(ValueError):
    """A checkpoint can't be read, or does not fit the model.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    kd.save(model, "saved/")
    try:
        kd.restore(keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)]), "saved/")
    except kd.CheckpointError as error:
        print(error)
    ```
    """


class DamagedError(CheckpointError):
    """Part of a checkpoint is missing or corrupt, so an earlier one may serve."""


def reason(error: Exception) -> str:
    """TensorStore's message, without the specification and source lines that it appends."""
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0][:500]


def is_damage(error: Exception) -> bool:
    """Whether storage answered, and what it holds is missing or corrupt."""
    is_refusal = re.search(r"\[(os_error|http_response|curl)_code=", str(error))
    return _status(error) in ("NOT_FOUND", "DATA_LOSS", "FAILED_PRECONDITION") and not is_refusal


def may_pass(error: Exception) -> bool:
    """Whether storage gave no answer, and might give one later."""
    lasting = ("", "OUT_OF_RANGE", "PERMISSION_DENIED", "UNAUTHENTICATED", "UNIMPLEMENTED")
    return _status(error) not in lasting and not is_damage(error)


def retried(action: str, attempt: Callable[[], T], damage: str | None = None) -> T:
    """The result of a call to TensorStore, whose every error is a `ValueError`.

    A failure of the storage is retried, and is an `OSError` if it lasts. With `damage`, missing or
    corrupt data is a `DamagedError` that begins with those words.
    """
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return attempt()
        except CheckpointError:
            raise
        except ValueError as error:
            if damage and is_damage(error):
                raise DamagedError(f"{damage} ({reason(error)}).") from None
            pause = next(pauses, None)
            if pause is None or not may_pass(error) or "retry attempts failed" in str(error):
                raise failure(action, error) from None
        time.sleep(pause)


def _status(error: Exception) -> str:
    found = re.match(r"([A-Z_]+): ", str(error))
    return found[1] if found else ""


def failure(action: str, error: Exception) -> OSError:
    found = re.search(r"os_error_code='(\d+)'", str(error))
    usual = errno.EACCES if _status(error) == "PERMISSION_DENIED" else errno.EIO
    return OSError(int(found[1]) if found else usual, f"can't {action}: {reason(error)}")
