"""The wrappers of `keras.Model` and `keras.Layer`, which send a distributed model to our loops."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras

from .. import _compat, backends, context, documents, tensors
from ..backends.aliases import DistributionLike, Function, Tree
from ..backends.protocols import tracing
from ..backends.tensors import in_model
from ..parallel.distributions import active
from ..training import api, hosts, loops
from ..training.run import needs_our_loop
from ..training.session import attach, session_of
from . import mixtures

_DISTRIBUTION = """

With keras_dtensor, this also takes:

    distribution: A distribution such as `kd.FullySharded()`, or a `kd.Plan`. The model moves
        there, and keeps it until it is given another. `None` keeps the one that it has.
"""


def runner(loop: Function, stock: Function) -> Function:
    """Wraps `fit` and its kin."""
    cuts_arrays = loop in (loops.fit, loops.evaluate, loops.predict)

    def run(
        self: keras.Model, *args: Any, distribution: DistributionLike = None, **kwargs: Any
    ) -> Any:
        with in_model():
            if cuts_arrays and (distribution is not None or session_of(self)):
                args = tuple(map(_on_host, args))
                kwargs = {name: _on_host(value) for name, value in kwargs.items()}
            if distribution is not None:
                with api.switched(self, distribution) as session:
                    return loop(session, *args, **kwargs)
            kept = api.running_session(self)
            if kept is None and loop is loops.fit and needs_our_loop(_callbacks(args, kwargs)):
                with api.on_one_device(self) as session:
                    return loop(session, *args, **kwargs)
            return stock(self, *args, **kwargs) if kept is None else loop(kept, *args, **kwargs)

    signature = inspect.signature(stock)
    added = inspect.Parameter("distribution", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda one: one.kind)
    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    run.__doc__ = f"{inspect.getdoc(stock)}{_DISTRIBUTION}"
    return run


def _on_host(argument: Tree) -> Tree:
    """Keras cuts arrays into batches on the host."""
    if not any(map(is_placed, keras.tree.flatten(argument))):
        return argument
    return keras.tree.map_structure(lambda x: tensors.to_numpy(x) if is_placed(x) else x, argument)


def is_placed(value: object) -> bool:
    return keras.ops.is_tensor(value) and tensors.is_dtensor(value)


def _callbacks(args: Any, kwargs: Any) -> Any:
    return inspect.signature(loops.fit).bind(None, *args, **kwargs).arguments.get("callbacks")


def function_maker(stock: Function) -> Function:
    def make(self: keras.Model, force: bool = False) -> Any:
        session = session_of(self)
        if session is None:
            return stock(self, force)
        if force:
            session.start_afresh()
        return None

    return make


def model_constructor(stock: Function) -> Function:
    def __init__(self: keras.Model, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if active.value is not None:
            attach(self, active.value, whole=False)

    return __init__


def exporter(stock: Function) -> Function:
    def export(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        def write() -> Any:
            with api.gathered(self):
                return stock(self, *args, **kwargs)

        with in_model():
            return hosts.in_process_0(self, stock.__qualname__, write)

    return export


def layer_caller(stock: Function) -> Function:
    def __call__(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if (trace := tracing.current) is not None:
            with (
                documents.unpacked(self, (args, kwargs)) as given,
                context.inside(self, given),
                mixtures.routed(self, given),
            ):
                outputs = stock(self, *context.layer_arguments(self, given[0]), **given[1])
                return context.layer_called(trace, self, given, outputs)
        if isinstance(self, keras.Model) and _is_eager_call(self, (args, kwargs)):
            session = session_of(self) or api.inherited_session(self)
            session = session or api.session_for_tables(self)
            if session is not None:
                return loops.call(session, functools.partial(__call__, self), args, kwargs)
        given = documents.for_shapes(self, (args, kwargs))
        return stock(self, *given[0], **given[1])

    return __call__


def _is_eager_call(model: keras.Model, arguments: Tree) -> bool:
    if _compat.inside_layer_call() or _compat.in_stateless_scope() or model.run_eagerly:
        return False
    values = keras.tree.flatten(arguments)
    symbolic = any(isinstance(value, keras.KerasTensor) for value in values)
    return not symbolic and not backends.current().is_traced(values)
