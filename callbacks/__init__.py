"""Callbacks for `model.fit`."""

from .checkpoints import BF16Checkpoint, ShardedCheckpoint
from .health import Health
from .throughput import Throughput

__all__ = ["BF16Checkpoint", "Health", "ShardedCheckpoint", "Throughput"]
