"""Everything that `kd.initialize` changes in Keras, and its undoing."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from .. import _compat, backends
from ..backends.protocols import tracing
from ..parallel import constraints
from ..parallel.distributions import active
from ..training import api, hosts, loops
from ..training.run import needs_our_loop
from ..training.session import attach, session_of
from ..variables import annotating, captures, creation, initializers
from ..variables.variable import is_sharded

Function = Callable[..., Any]

# In a serialised layer, beside "config". Stock Keras ignores it.
_SAVED_LAYOUTS = "keras_dtensor"
_SAVED_VERSION = 1

_installed = contextlib.ExitStack()


def install() -> None:
    for name in (
        "fit",
        "evaluate",
        "predict",
        "train_on_batch",
        "test_on_batch",
        "predict_on_batch",
    ):
        patch(keras.Model, name, functools.partial(_runner, getattr(loops, name)))
    for kind in ("train", "test", "predict"):
        patch(keras.Model, f"make_{kind}_function", _function_maker)
    patch(keras.Model, "__init__", _model_constructor)
    patch(keras.Model, "export", _exporter)
    for owner, name in _compat.WRITERS:
        patch(owner, name, hosts.writer)
    patch(keras.Layer, "__call__", _layer_caller)

    patch(keras.Variable, "__init__", creation.constructor)
    for name in (_compat.INITIALIZE_FROM_VALUE, _compat.INITIALIZE_FROM_INITIALIZER):
        lazy = name == _compat.INITIALIZE_FROM_INITIALIZER
        patch(keras.Variable, name, functools.partial(creation.first_value, from_initializer=lazy))
    patch(keras.Variable, _compat.INITIALIZE_LATER, creation.late_value)
    if keras.backend.backend() == "jax":
        setattr(keras.Variable, _compat.STORED_VALUE, captures.stored_value)
        _installed.callback(delattr, keras.Variable, _compat.STORED_VALUE)
    for name in initializers.DRAWN_FUNCTIONS:
        patch(_compat.backend_random, name, functools.partial(initializers.describing, name))

    patch(keras.Optimizer, "add_variable_from_reference", creation.slot_maker)
    patch(keras.Optimizer, "apply", creation.gradient_receiver)
    for kind in (keras.Optimizer, keras.optimizers.LossScaleOptimizer):
        patch(kind, "apply", constraints.updater)
        patch(kind, "stateless_apply", constraints.stateless_updater)
    patch(keras.Optimizer, _compat.APPLY_GRADIENTS, constraints.gradient_applier)
    patch(keras.Optimizer, _compat.VARIABLE_KEY, _key_finder)

    patch(_compat.serialization_lib, "serialize_keras_object", _serializer)
    patch(_compat.serialization_lib, "deserialize_keras_object", _deserializer)


def remove() -> None:
    _installed.close()


def patch(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Wrap an attribute until `remove`."""
    stock = getattr(owner, name)
    if name in vars(owner):
        _installed.callback(setattr, owner, name, stock)
    else:
        _installed.callback(delattr, owner, name)
    setattr(owner, name, functools.wraps(stock)(wrap(stock)))


def _runner(loop: Function, stock: Function) -> Function:
    def run(self: keras.Model, *args: Any, distribution: Any = None, **kwargs: Any) -> Any:
        if distribution is not None:
            with api.switched(self, distribution) as session:
                return loop(session, *args, **kwargs)
        kept = api.running_session(self)
        if kept is None and loop is loops.fit and needs_our_loop(_callbacks(args, kwargs)):
            with api.on_one_device(self) as session:
                return loop(session, *args, **kwargs)
        return stock(self, *args, **kwargs) if kept is None else loop(kept, *args, **kwargs)

    return run


def _callbacks(args: Any, kwargs: Any) -> Any:
    return inspect.signature(loops.fit).bind(None, *args, **kwargs).arguments.get("callbacks")


def _function_maker(stock: Function) -> Function:
    def make(self: keras.Model, force: bool = False) -> Any:
        session = session_of(self)
        if session is None:
            return stock(self, force)
        if force:
            session.start_afresh()
        return None

    return make


def _model_constructor(stock: Function) -> Function:
    def __init__(self: keras.Model, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if active.distribution is not None:
            attach(self, active.distribution, whole=False)

    return __init__


def _exporter(stock: Function) -> Function:
    def export(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        with api.gathered(self):
            return stock(self, *args, **kwargs)

    return export


def _layer_caller(stock: Function) -> Function:
    def __call__(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if (trace := tracing.current) is not None:
            return constraints.after_layer(
                trace, self, (args, kwargs), stock(self, *args, **kwargs)
            )
        if isinstance(self, keras.Model) and _is_eager_call(self, (args, kwargs)):
            session = session_of(self) or api.inherited_session(self)
            session = session or api.session_for_tables(self)
            if session is not None:
                return loops.call(session, functools.partial(__call__, self), args, kwargs)
        return stock(self, *args, **kwargs)

    return __call__


def _is_eager_call(model: keras.Model, arguments: Any) -> bool:
    if _compat.inside_layer_call() or _compat.in_stateless_scope() or model.run_eagerly:
        return False
    values = keras.tree.flatten(arguments)
    symbolic = any(isinstance(value, keras.KerasTensor) for value in values)
    return not symbolic and not backends.current().is_traced(values)


def _key_finder(stock: Function) -> Function:
    # On TensorFlow, Keras would fetch the value only to read its id.
    def key(self: keras.Optimizer, variable: Any) -> Any:
        identity = variable.cell.identity if is_sharded(variable) else None
        if identity is None and _compat.is_valueless(variable):
            return _compat.valueless_key(variable)
        return stock(self, variable) if identity is None else identity.key

    return key


def _serializer(stock: Function) -> Function:
    def serialize(obj: Any) -> Any:
        config = stock(obj)
        # Our own layers keep their layouts in their config.
        foreign = isinstance(obj, keras.Layer) and not hasattr(obj, "stock_class")
        if foreign and (layouts := annotating.layouts_of(obj)):
            config[_SAVED_LAYOUTS] = {"version": _SAVED_VERSION, "layouts": dict(layouts)}
        return config

    return serialize


def _deserializer(stock: Function) -> Function:
    def deserialize(config: Any, *args: Any, **kwargs: Any) -> Any:
        obj = stock(config, *args, **kwargs)
        if isinstance(obj, keras.Layer) and isinstance(config, dict) and _SAVED_LAYOUTS in config:
            saved = config[_SAVED_LAYOUTS]
            if saved["version"] > _SAVED_VERSION:
                raise ValueError(
                    f"the layouts of {obj.name} are saved in format {saved['version']}, and this "
                    f"release reads up to {_SAVED_VERSION}. Upgrade keras_dtensor."
                )
            annotating.annotate(obj, **saved["layouts"])
        return obj

    return deserialize
