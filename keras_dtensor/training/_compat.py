"""The private parts of Keras and JAX that `Health` needs."""

from __future__ import annotations

import keras

from ..backends.aliases import Tensor


def ends_batches_in_background(callbacks: keras.callbacks.CallbackList) -> bool:
    """Whether `on_train_batch_end` returns without waiting for the values of the logs."""
    return bool(callbacks._async_train)


def is_in_reach(tensor: Tensor) -> bool:
    """False for a tensor that was made in a loop, a branch or a function that has ended."""
    here = keras.ops.add(keras.ops.zeros(()), 1)
    owner = "_trace" if keras.backend.backend() == "jax" else "graph"
    return getattr(tensor, owner, None) in (None, getattr(here, owner))
