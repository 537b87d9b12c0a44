"""The private attributes of KerasHub's mixtures of experts."""

from __future__ import annotations

import keras


def router(block: keras.Layer) -> keras.Layer:
    return block._sparse_feedforward_gate_dense


def kernels(bank: keras.Layer) -> list[keras.Variable]:
    """Qwen's have the gate and the intermediate kernel side by side in the first."""
    names = (f"_expert_feedforward_{part}_dense" for part in ("gate", "intermediate", "output"))
    return [getattr(bank, name) for name in names if hasattr(bank, name)]
