"""The patch table's rows for TensorFlow. Most wait for their feature's first use."""

from __future__ import annotations

import functools

import tensorflow as tf

from ... import _compat
from ...patching import BYPASSES, TENSORS, Patch
from ..aliases import Function
from . import eager_guards, functions, picking, tracer


def _tape_gradient(stock: Function) -> Function:
    return eager_guards.differentiator(tracer.bypass_guard("sources", stock))


PATCHES = (
    *functions.PATCHES,
    Patch(_compat.backend_numpy, "take_along_axis", picking.picker),
    Patch(tf.Tensor, "__getitem__", eager_guards.indexer, (TENSORS,)),
    Patch(tf.Variable, "__getitem__", eager_guards.indexer, (TENSORS,)),
    Patch(tf, "boolean_mask", eager_guards.masker, (TENSORS,)),
    Patch(tf, "constant", eager_guards.replicator, (TENSORS,)),
    Patch(tf, "convert_to_tensor", eager_guards.replicator, (TENSORS,)),
    Patch(tf.GradientTape, "gradient", _tape_gradient, (TENSORS, BYPASSES)),
    Patch(tf, "gradients", functools.partial(tracer.bypass_guard, "xs"), (BYPASSES,)),
)
