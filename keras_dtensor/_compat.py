"""Every use of the private API of Keras 3.15 and 3.16, and of Python. Each has a contract test."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import (
    AutocastScope,
    global_state,
    masking,
    stateless_scope,
    symbolic_scope,
    variables,
)
from keras.src.optimizers import base_optimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.quantizers.quantization_config import validate_and_resolve_config
from keras.src.random import seed_generator
from keras.src.saving import saving_lib, serialization_lib
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils import naming, python_utils, rng_utils

__all__ = ["BaseOptimizer", "serialization_lib"]

# Initialisers and `keras.random` both look their functions up in this module at call time.
backend_random = backend.random
# So do `keras.ops.dot_product_attention` and the products in these.
backend_nn = getattr(backend, "ops", backend).nn
backend_numpy = getattr(backend, "ops", backend).numpy
get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask
in_stateless_scope = stateless_scope.in_stateless_scope
current_stateless_scope = stateless_scope.get_stateless_scope
auto_name = naming.auto_name
in_symbolic_scope = symbolic_scope.in_symbolic_scope
# Python's own, less a lookup in an enum that takes a tenth of a small step.
get_signal, set_signal = _signal.getsignal, _signal.signal
is_tf_dataset = data_adapters.is_tf_dataset
random_seed = rng_utils.get_random_seed
pythonify_logs = python_utils.pythonify_logs
train_validation_split = array_slicing.train_validation_split
class_weight_to_sample_weights = data_adapter_utils.class_weight_to_sample_weights


# Variables


class StoredElsewhere(keras.Variable):
    """A variable whose subclass, not Keras, stores the value."""

    def _load(self) -> Any:
        raise NotImplementedError

    def _store(self, value: Any) -> None:
        raise NotImplementedError

    @property
    def _value(self) -> Any:
        return self._load()

    @_value.setter
    def _value(self, value: Any) -> None:
        if value is not None:  # Keras writes None to mean "not made yet"
            self._store(value)

    def _direct_assign(self, value: Any) -> None:
        self._store(value)

    def _seen(self, load: Callable[[], Any]) -> Any:
        """The value as Keras shows it: a stateless scope's own if it has one, autocast."""
        scope = stateless_scope.get_stateless_scope()
        value = None if scope is None else scope.get_current_value(self)
        return self._maybe_autocast(load() if value is None else value)


# The methods through which a variable gets its first value.
INITIALIZE_FROM_VALUE = "_initialize"
INITIALIZE_FROM_INITIALIZER = "_initialize_with_initializer"
INITIALIZE_LATER = "_deferred_initialize"
# The attribute that holds an ordinary variable's value.
STORED_VALUE = "_value"


def storage_dtype(variable: keras.Variable) -> str:
    """The dtype as stored; `variable.dtype` changes under mixed precision."""
    return variable._dtype


def set_shape(variable: keras.Variable, shape: Sequence[int]) -> None:
    variable._shape = tuple(shape)


def plain_value(variable: keras.Variable) -> Any:
    """An ordinary variable's backend value, or None while it waits to be initialised."""
    return vars(variable).get("_value")


def is_valueless(variable: Any) -> bool:
    return isinstance(variable, keras.Variable) and vars(variable).get("_value", 0) is None


def valueless_key(variable: keras.Variable) -> Any:
    """Return the key of a valueless variable's slots in an optimizer: its id, as on JAX."""
    return id(variable) if keras.backend.backend() == "jax" else f"valueless_{id(variable)}"


def set_plain_value(variable: keras.Variable, value: Any) -> None:
    vars(variable)["_value"] = value


def is_seed(variable: keras.Variable) -> bool:
    return variable.name.endswith("seed_generator_state")


def pending_initializer(variable: keras.Variable) -> Any:
    return variable._initializer


def leave_pending(variable: keras.Variable, initializer: Any) -> None:
    """Leave a variable without a value, so that Keras traces it by its initialiser."""
    vars(variable)["_value"], variable._initializer = None, initializer


def drop_plain_value(variable: keras.Variable) -> None:
    """Forget what Keras stored or meant to store, once the value lives elsewhere."""
    vars(variable).pop("_value", None)
    variable._layout = None
    variable._initializer = None


def prune_pending() -> None:
    """Take variables that have a value off Keras's list of those to initialise later."""
    pending = global_state.get_global_attribute("uninitialized_variables", [])
    waiting = [variable for variable in pending if variable._initializer is not None]
    global_state.set_global_attribute("uninitialized_variables", waiting)


def initialize_pending() -> None:
    prune_pending()
    variables.initialize_all_variables()


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    outer = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, outer)


@contextlib.contextmanager
def pending_hidden() -> Iterator[None]:
    """Keep Keras from initialising what waits now, as it does after any stateless scope."""
    made: list[keras.Variable] = []
    with _setting("uninitialized_variables", []):
        yield
        made += global_state.get_global_attribute("uninitialized_variables")
    for variable in made:
        variables.register_uninitialized_variable(variable)


def outside_stateless_scope() -> contextlib.AbstractContextManager[None]:
    return _setting("stateless_scope", None)


def creators() -> list[Any]:
    """The objects inside whose name scopes a variable is being made, outermost first."""
    stack = global_state.get_global_attribute("name_scope_stack", [])
    return list({id(scope.caller): scope.caller for scope in stack if scope.caller}.values())


@contextlib.contextmanager
def without_stock_distribution() -> Iterator[None]:
    """Keep a global `keras.distribution` from adding its own layouts."""
    stock = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(stock)


def stock_layout_map(distribution: keras.distribution.ModelParallel) -> Any:
    return distribution._layout_map


# Layers


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return [sub for sub in layer._layers if not isinstance(sub, keras.layers.InputLayer)]


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


@contextlib.contextmanager
def packed_kernel_hidden(layer: keras.Layer) -> Iterator[None]:
    """Around `enable_lora`, in which an int4 `Dense` would unpack its kernel to learn its shape."""
    if not isinstance(layer, keras.layers.Dense) or layer.quantization_mode != "int4":
        yield
        return
    own = vars(layer)["_kernel"]
    vars(layer)["_kernel"] = keras.KerasTensor(own.shape, own.dtype)
    try:
        yield
    finally:
        vars(layer)["_kernel"] = own


def kernel_shape(layer: keras.Layer) -> tuple[int, ...] | None:
    """Return the shape that an `EinsumDense` records for its kernel, which int4 stores flat."""
    shape = vars(layer).get("kernel_shape") or vars(layer).get("original_kernel_shape")
    return shape and tuple(shape)


def quantization_config(mode: Any, config: Any) -> Any:
    """Return the config that these arguments of `quantize` stand for."""
    return validate_and_resolve_config(mode, config)


@contextlib.contextmanager
def adding_weights(layer: keras.Layer) -> Iterator[None]:
    """Let a built layer get new weights."""
    layer._tracker.unlock()
    try:
        yield
    finally:
        layer._tracker.lock()


def matrices(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Return the weights that `quantize` replaces, by their attributes."""
    names = "_kernel", "_embeddings", "reverse_embeddings"
    return {name: vars(layer)[name] for name in names if name in vars(layer)}


def quantized_attributes(layer: keras.Layer) -> list[str]:
    """Return the attributes from which an int8 or int4 linear layer expands its kernel."""
    return [n for n in ("_kernel", "kernel_scale", "kernel_zero", "g_idx") if n in vars(layer)]


def drop_weight(layer: keras.Layer, attribute: str) -> None:
    """Delete a weight as `del` does, but without collecting all of Python's garbage."""
    layer._untrack_variable(vars(layer).pop(attribute))


def own_seeds(layer: keras.Layer) -> list[keras.Variable]:
    return [generator.state for generator in layer._seed_generators]


def layer_path(layer: keras.Layer) -> str:
    """`layer.path`, which Keras leaves unset for layers that need no build."""
    return f"{layer._parent_path}/{layer.name}" if layer._parent_path else layer.name


def own_dtype_policy(layer: keras.Layer) -> Any:
    """Return the layer's policy as it was last set. `layer.dtype_policy` may make a new one."""
    return layer._dtype_policy


def autocast_as_in(layer: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """Cast weights as they are cast inside a call of `layer` from here."""
    is_nested = global_state.get_global_attribute("autocast_scope") is not None
    return AutocastScope(None if is_nested and not layer.autocast else layer.compute_dtype)


def symbolic_outputs(layer: keras.Layer) -> list[list[keras.KerasTensor]]:
    """The flat outputs of each call of `layer` in a Functional graph."""
    return [node.outputs for node in layer._inbound_nodes]


def may_add_weights(layer: keras.Layer) -> bool:
    return not layer.built and not python_utils.is_default(type(layer).build)


def forget_arguments(layer: keras.Layer, suffix: str) -> None:
    """Drop constructor arguments from the config that Keras makes for a layer without its own."""
    if layer._auto_config is not None:
        config = layer._auto_config.config
        for name in [name for name in config if name.endswith(suffix)]:
            del config[name]


def inside_layer_call() -> bool:
    return global_state.get_global_attribute("current_call_ctx") is not None


def is_called_for_training() -> bool | None:
    """Return the `training` that a layer's call would inherit from the layers around it."""
    return getattr(global_state.get_global_attribute("current_call_ctx"), "training", None)


def added_losses(layer: keras.Layer) -> list[Any]:
    """What `add_loss` collected in `layer` and below it during the last call."""
    return [loss for sub in layer._flatten_layers() for loss in sub._losses]


def forget_loss(layer: keras.Layer, loss: Any) -> None:
    """Drop a loss's id from a layer's record, since a later tensor may get the same id."""
    layer._loss_ids.discard(id(loss))


def set_added_losses(layer: keras.Layer, losses: Sequence[Any]) -> None:
    layer._clear_losses()
    # A JAX step that is broken off in its loss leaves these, and the next would then have none.
    for inner in layer._flatten_layers():
        inner._losses_override.clear()
    layer._losses.extend(losses)


# Optimizers

APPLY_GRADIENTS = "_backend_apply_gradients"
VARIABLE_KEY = "_var_key"


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def steps_taken(optimizer: keras.Optimizer) -> int:
    """Return the variable that counts steps. With accumulation, `iterations` is only a tensor."""
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def fresh_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An unbuilt optimizer with the same settings, whose schedule need not be serialisable."""
    shallow, rate = object.__new__(type(optimizer)), optimizer._learning_rate
    vars(shallow).update(vars(optimizer), _learning_rate=None if callable(rate) else rate)
    config = shallow.get_config()
    return type(optimizer)(**config | ({"learning_rate": rate} if callable(rate) else {}))


def global_norm(optimizer: keras.Optimizer, gradients: Any, weights: Any) -> Any:
    """Return the norm of the gradients that Keras compares with `global_clipnorm`."""
    pairs = zip(gradients, weights, strict=True)
    return base_optimizer.global_norm(
        [g for g, w in pairs if not optimizer._overwrite_variable_with_gradient(w)]
    )


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether weight decay applies.

    Keras 3.16 tells this only of the variables it was built for.
    """
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    excluded = optimizer._var_key(variable) in keys or (pattern and pattern.search(variable.name))
    return bool(optimizer.weight_decay) and not excluded


def can_fuse_attention(query: Any, key: Any, value: Any, bias: Any) -> bool:
    """Whether Keras would take a fused kernel for these operands, on the devices in use."""
    ask = getattr(backend_nn, "_can_use_flash_attention", None)
    return ask is not None and ask(query, key, value, bias)


def loss_argument(loss: keras.Loss, name: str) -> Any:
    """What a stock loss passes to its function; None if this Keras has no such argument."""
    return loss._fn_kwargs.get(name)


def hides_logits(output: Any) -> bool:
    """Whether the stock losses on TensorFlow take the logits behind `output` in its place."""
    kind = getattr(getattr(output, "op", None), "type", None)
    return hasattr(output, "_keras_logits") or kind == "Softmax"


# The trainer

CACHED_VALIDATION = "_use_cached_eval_dataset"


def require_compiled(model: keras.Model, method: str) -> None:
    model._assert_compile_called(method)


def first_epoch(model: keras.Model, requested: int) -> int:
    """Return the epoch at which `fit` starts, which `BackupAndRestore` may have moved."""
    return model._initial_epoch or requested


def should_validate(model: keras.Model, epoch: int, frequency: Any) -> bool:
    return model._should_eval(epoch, frequency)


def final_logs(model: keras.Model, logs: Any) -> dict[str, Any]:
    return pythonify_logs(model._get_metrics_result_or_logs(logs))


def logs_as_list(model: keras.Model, logs: dict[str, Any]) -> Any:
    return model._flatten_metrics_in_order(logs)


def is_built(model: keras.Model) -> bool:
    return all(layer.built for layer in model._flatten_layers())


def has_weights_or_needs_none(model: keras.Layer) -> bool:
    return bool(model.weights) or not any(map(may_add_weights, model._flatten_layers()))


def is_ready(model: keras.Model) -> bool:
    """Whether the layers, and what `compile` added, all have their variables."""
    parts = (model._compile_loss, model._compile_metrics, model.optimizer)
    return is_built(model) and all(part is None or part.built for part in parts)


def build_layers(model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Create the model's variables, but leave them waiting for their values."""
    with keras.StatelessScope(initialize_variables=False):
        backend.compute_output_spec(model, *args, **kwargs)


def build_compiled_parts(model: keras.Model, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def build_loss_and_metrics(model: keras.Model, batch: Any) -> None:
    """Build what `compile` added, but for the optimizer's slots."""
    built, model.optimizer.built = model.optimizer.built, True
    try:
        build_compiled_parts(model, batch)
    finally:
        model.optimizer.built = built


def dataset_lineage(data: Any) -> Iterator[Any]:
    """A `tf.data` dataset and those that it is made from. Nothing for other data."""
    if is_tf_dataset(data):
        yield data
        for source in data._inputs():
            yield from dataset_lineage(source)


def watches_batches(callbacks: keras.callbacks.CallbackList) -> bool:
    """Whether anything in `callbacks` runs around each batch."""
    if type(callbacks) is not keras.callbacks.CallbackList:
        return True
    base = keras.callbacks.Callback
    hooks = [name for name in dir(base) if name.startswith("on_") and "batch" in name]
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(base, name)
        for callback in callbacks.callbacks
        for name in hooks
    )


# Callbacks and files

# What writes files, given a model or a callback, and so belongs to process 0.
WRITERS = (
    (keras.Model, "save"),
    (keras.Model, "save_weights"),
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (keras.callbacks.ModelCheckpoint, "_save_model"),
    (keras.callbacks.BackupAndRestore, "_save_model"),
    (keras.callbacks.BackupAndRestore, "on_train_end"),
    (keras.callbacks.TensorBoard, "_log_weights"),
    (keras.callbacks.TensorBoard, "_configure_embeddings"),
)
# Each value of a weights file is set as an item of one of these.
WEIGHT_STORES = (saving_lib.H5IOStore, saving_lib.ShardedH5IOStore)


_CALLBACK_STATE = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


def callback_state(callback: keras.callbacks.Callback) -> tuple[str, ...]:
    """The attributes in which a stock callback remembers earlier epochs."""
    return next(
        (names for kind, names in _CALLBACK_STATE.items() if isinstance(callback, kind)), ()
    )


def maximizes(model: keras.Model, monitor: str, mode: str) -> bool:
    """Whether a higher value is better, as Keras's own callbacks decide."""
    callback = keras.callbacks.EarlyStopping(monitor, mode=mode)
    callback.set_model(model)
    try:
        callback._set_monitor_op()
    except ValueError:
        raise ValueError(f'is a higher {monitor} better? Give mode="max" or mode="min".') from None
    return callback.monitor_op is keras.ops.greater


def global_seed_state() -> list[int] | None:
    """Return the state that `keras.random` draws from without a seed, if it has been made."""
    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    return None if generator is None else generator.state.numpy().tolist()


def set_global_seed_state(words: list[int]) -> None:
    seed_generator.global_seed_generator().state.assign(words)


def model_of(callback: keras.callbacks.Callback) -> Any:
    return callback._model


def mute_tensorboard(callback: keras.callbacks.TensorBoard) -> None:
    """Keep a TensorBoard callback from writing.

    It still runs, since a subclass may use the model.
    """
    summary = callback.summary
    muted = {"create_file_writer": lambda *_: summary.create_noop_writer()}
    callback._summary_module = types.SimpleNamespace(**vars(summary) | muted)
    callback._should_trace = False


# Input


class Epochs(EpochIterator):
    """Keras's bookkeeping of epochs, yielding `(first step, last step, iterator)`."""

    wrap: Callable[[Iterator[Any]], Iterator[Any]]
    merged = False

    def __init__(self, *args: Any, prepare: Callable[[Any], Any] | None = None, **kwargs: Any):
        """Wrap the data.

        `prepare` gets the batches of all but arrays before they are made dense.
        """
        super().__init__(*args, **kwargs)
        self._prepare = None if isinstance(self.data_adapter, ArrayDataAdapter) else prepare

    @property
    def _enqueuer(self) -> Any:
        return getattr(self.data_adapter, "enqueuer", None)

    def wrap_epoch_hooks(self, wrap: Callable[[Callable[[], None]], None]) -> None:
        for name in ("on_epoch_begin", "on_epoch_end"):
            hook = getattr(self.data_adapter, name)
            setattr(self.data_adapter, name, functools.partial(wrap, hook))

    def merge(self, merge: Callable[[Iterator[Any]], Iterator[Any]], batches: int | None) -> None:
        """Pass the batches through `merge`, which gives `batches` of them."""
        own, self.merged = copy.copy(self), True
        self._num_batches, self._prepare = batches, None
        self.sample_batches = lambda: merge(own.sample_batches())  # type: ignore[method-assign]
        self.data_adapter: Any = types.SimpleNamespace(
            num_batches=batches,
            enqueuer=own._enqueuer,
            on_epoch_begin=own.data_adapter.on_epoch_begin,
            on_epoch_end=own.data_adapter.on_epoch_end,
            get_numpy_iterator=lambda: merge(own.host_batches()),
        )

    def batches_in_data(self) -> int | None:
        return self.data_adapter.num_batches

    def _get_iterator(self) -> Iterator[Any]:
        return self.wrap(self.host_batches())

    def __next__(self) -> tuple[int, int, Any]:
        return next(self._epoch_iterator)

    def short_batch(self) -> int | None:
        """The rows in a last, short batch that is certain to come after full ones."""
        known = isinstance(self.data_adapter, ArrayDataAdapter) and not self.steps_per_epoch
        return self.data_adapter.partial_batch_size if known and self.num_batches > 1 else None

    def sample_batches(self) -> Iterator[Any]:
        """Batches to build a model by. A PyDataset's workers are not started for them."""
        if isinstance(self.data_adapter, PyDatasetAdapter):
            plain = copy.copy(self.data_adapter)
            plain.enqueuer = None
            return self._batches_of(plain)
        return self.host_batches()

    def host_batches(self) -> Iterator[Any]:
        # A generator, so that nothing is shuffled or started until a batch is needed.
        yield from self._batches_of(self.data_adapter)

    def _batches_of(self, adapter: Any) -> Iterator[Any]:
        if self._prepare is None:
            return adapter.get_numpy_iterator()
        if not isinstance(adapter, TFDatasetAdapter):
            return map(self._prepare, adapter.get_numpy_iterator())
        prepared = copy.copy(adapter)
        prepared._dataset = map(self._prepare, adapter._dataset)
        return prepared.get_numpy_iterator()
