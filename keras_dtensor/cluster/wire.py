"""Messages between a process and the coordinator: one JSON object per line."""

from __future__ import annotations

import asyncio
import json
from typing import Any, TypeAlias

MAX_MESSAGE_BYTES = 2**26

# What `json.dumps` takes.
Json: TypeAlias = Any
Message = dict[str, Json]


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


async def receive(reader: asyncio.StreamReader) -> Message | None:
    """The next message, or None if the other side has gone or is not one of ours."""
    try:
        message = json.loads(await reader.readline())
    except (OSError, ValueError):
        return None
    return message if isinstance(message, dict) else None


def report_interval(size: int) -> float:
    """Seconds between reports, such that the coordinator reads about a hundred a second at most."""
    return max(0.25, size / 100)


def patience(timeout: float) -> float:
    """How long to wait for a process, leaving time to end the job within `timeout`."""
    return max(timeout - 2.5, timeout / 2)
