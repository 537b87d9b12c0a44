"""The table of everything that `kd.initialize` changes in other libraries.

Those are Keras, KerasHub, JAX, TensorFlow and Python's own. Each attribute has one row.
What a step does in them is up to its interceptors (`context.py`).
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial

import keras

from .. import _compat, backends, documents
from ..attention import hooks as attention_hooks
from ..backends.aliases import Function
from ..cluster import exits
from ..embedding import hooks as table_hooks
from ..lora import expanding, factored, peft, quantized_heads
from ..parallel import initial_sharding
from ..patching import PEFT_LORA, SCOPES, TABLES, TENSORS, Patch
from ..scope import device_random
from ..scope import hooks as scope_hooks
from ..training import hosts, loops
from ..variables import captures, creation, initializers, quantizing
from . import models, optimizers, presets, saving, tokenizers

_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def table() -> Iterator[Patch]:
    """Yield every row. KerasHub's are among them once it is imported."""
    for name in _LOOPS:
        yield Patch(keras.Model, name, partial(models.runner, getattr(loops, name)))
    for kind in ("train", "test", "predict"):
        yield Patch(keras.Model, f"make_{kind}_function", models.function_maker)
    yield Patch(keras.Model, "__init__", models.model_constructor)
    yield Patch(keras.Model, "export", models.exporter)
    yield Patch(keras.Layer, "__call__", models.layer_caller)
    yield Patch(keras.Layer, "stateless_call", documents.stateless_caller)
    yield Patch(keras.Operation, "__init__", scope_hooks.constructor, (SCOPES,))
    # A layer comes here once it is built, inside its own name scope.
    yield Patch(keras.Operation, "__call__", scope_hooks.caller, (SCOPES,))
    yield from attention_hooks.patches()

    first_value = partial(creation.first_value, decide=initial_sharding.decide)
    yield Patch(keras.Variable, "__init__", creation.constructor)
    yield Patch(keras.Variable, _compat.INITIALIZE_FROM_VALUE, first_value)
    yield Patch(
        keras.Variable, _compat.INITIALIZE_FROM_INITIALIZER, partial(first_value, lazy=True)
    )
    yield Patch(keras.Variable, _compat.INITIALIZE_LATER, creation.late_value)
    if keras.backend.backend() == "jax":
        yield Patch(keras.Variable, _compat.STORED_VALUE, lambda _: captures.stored_value)
    for name in device_random.WRAPPERS:
        features = () if name in initializers.DRAWN_FUNCTIONS else (SCOPES,)
        yield Patch(_compat.backend_random, name, partial(_drawer, name), features)

    # The subclass comes first, so that what it inherits is still Keras's own.
    for owner in (keras.optimizers.LossScaleOptimizer, keras.Optimizer):
        yield Patch(owner, "apply", optimizers.updater)
        yield Patch(owner, "stateless_apply", optimizers.stateless_updater)
    yield Patch(keras.Optimizer, _compat.APPLY_GRADIENTS, optimizers.gradient_applier)
    yield Patch(keras.Optimizer, _compat.VARIABLE_KEY, optimizers.key_finder)
    yield Patch(keras.Optimizer, "add_variable_from_reference", creation.slot_maker)
    yield Patch(keras.Optimizer, "build", table_hooks.builder, (TABLES,))

    for owner, name in _compat.WRITERS:
        yield Patch(owner, name, hosts.writer)
    yield Patch(_compat.serialization_lib, "serialize_keras_object", saving.serializer)
    yield Patch(_compat.serialization_lib, "deserialize_keras_object", saving.deserializer)
    yield Patch(keras.ops, "convert_to_numpy", saving.reader)
    yield Patch(keras.Optimizer, "save_own_variables", saving.optimizer_saver, (TENSORS, PEFT_LORA))
    for store in _compat.WEIGHT_STORES:
        yield Patch(store, "__setitem__", saving.entry_writer, (TENSORS,))

    yield from factored.patches()
    yield from quantizing.patches()
    yield from expanding.patches()
    yield from peft.patches()
    yield from quantized_heads.patches()
    yield from backends.current().patches
    yield from exits.PATCHES
    if "keras_hub.models" in sys.modules:
        yield from presets.patches()
        yield from tokenizers.patches()


def _drawer(name: str, stock: Function) -> Function:
    """A draw is described for an initialiser, and is one device's part in a mirrored view."""
    draw = device_random.WRAPPERS[name](stock)
    return initializers.describing(name, draw) if name in initializers.DRAWN_FUNCTIONS else draw
