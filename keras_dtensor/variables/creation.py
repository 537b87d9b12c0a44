"""Gives variables their layout at birth, so that they are never whole."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from .. import _compat, backends
from ..backends import tensors
from ..backends.protocols import tracing
from ..parallel import implied, planning
from ..parallel.distributions import Distribution, Weight, active
from ..parallel.planning import ORIGIN, OWN_AXES, Origin
from ..sharding import Layout
from ..sharding.layout import parse_axes
from . import scopes, tables
from . import variable as variables
from .variable import is_sharded, shape_of

# On a variable that has no value yet: what was known when it was constructed.
_BIRTH = "_dtensor_birth"


class _Slot(threading.local):
    weight: keras.Variable | None = None


class _Weightless(threading.local):
    on = False


_slot, _weightless = _Slot(), _Weightless()


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """Weights made inside get no values, so that a model of any size can be built for `kd.plan`.

    They are initialised, shard by shard, when the model is given a distribution.
    """
    backends.current()
    outer, _weightless.on = _weightless.on, True
    try:
        yield
    finally:
        _weightless.on = outer


def _stays_empty(variable: keras.Variable) -> bool:
    creators = vars(variable).get(_BIRTH, [[]])[0]
    is_small = creators and isinstance(creators[-1], keras.random.SeedGenerator | keras.Metric)
    return _weightless.on and not is_small and bool(variable.shape)


def late_value(stock: Callable[..., None]) -> Callable[..., None]:
    """Wraps the method that initialises a variable which Keras had put off."""
    return lambda self: None if _stays_empty(self) else stock(self)


def constructor(stock: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Variable.__init__`. Keras may put initialisation off until the context is gone."""

    def __init__(self: keras.Variable, *args: Any, layout: Any = None, **kwargs: Any) -> None:
        mesh = layout.mesh if isinstance(layout, Layout) else None
        if isinstance(layout, Layout | tuple):
            setattr(self, OWN_AXES, parse_axes(layout))
            layout = None
        elif isinstance(layout, keras.distribution.TensorLayout) and _slot.weight is None:
            setattr(self, OWN_AXES, parse_axes(layout.axes))
        if layout is not None:
            kwargs["layout"] = layout
        setattr(self, _BIRTH, (_compat.creators(), _slot.weight, mesh))
        if _slot.weight is None and (settings := scopes.current()) != scopes.NONE:
            scopes.remember(self, settings)
            if settings.prefix:
                given = inspect.signature(stock).bind(self, *args, **kwargs)
                name = given.arguments.get("name") or _compat.auto_name(type(self).__name__)
                given.arguments["name"] = settings.prefix + name
                args, kwargs = given.args[1:], given.kwargs
        with _outside_trace():
            stock(self, *args, **kwargs)

    return __init__


def first_value(stock: Callable[..., None], *, from_initializer: bool) -> Callable[..., None]:
    """Wraps the two methods through which Keras gives a variable its first value."""

    def initialize(self: keras.Variable, value: Any) -> None:
        if from_initializer and _stays_empty(self):
            _compat.leave_pending(self, value)
            return
        birth = vars(self).pop(_BIRTH, None)
        try:
            with _outside_trace():
                if birth and not from_initializer:
                    _compat.set_shape(self, value.shape)
                decided = birth and _decide(self, *birth)
                if not decided:
                    stock(self, value)
                    return
                layout, origin = decided
                if from_initializer:
                    variables.start_from_initializer(self, layout, value)
                else:
                    variables.start_from_value(self, layout, value)
                setattr(self, ORIGIN, origin)
        except BaseException:
            _compat.prune_pending()  # or Keras would initialise the earlier ones again, and fail
            raise

    return initialize


def slot_maker(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Optimizer.add_variable_from_reference`."""

    def add(self: keras.Optimizer, reference_variable: Any, *args: Any, **kwargs: Any) -> Any:
        # TensorFlow's version would fetch the weight's value, only to colocate with it.
        elsewhere = is_sharded(reference_variable) or _compat.is_valueless(reference_variable)
        make = _compat.BaseOptimizer.add_variable_from_reference if elsewhere else stock
        with slots_of(reference_variable):
            return make(self, reference_variable, *args, **kwargs)

    return add


@contextlib.contextmanager
def slots_of(weight: Any) -> Iterator[None]:
    """Variables made inside are laid out as the optimizer's state for `weight`."""
    _slot.weight = weight
    try:
        yield
    finally:
        _slot.weight = None


def gradient_receiver(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Optimizer.apply`, so that a build that assigns slots really does, and only once."""

    def apply(self: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        if tracing.current is not None and not self.built and trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not _compat.in_stateless_scope():
                with _outside_trace():
                    self.build(trainable_variables)
        return stock(self, grads, trainable_variables)

    return apply


def _decide(
    variable: keras.Variable, creators: list[Any], weight: Any, mesh: Any
) -> tuple[Layout, Origin] | None:
    distribution = active.distribution
    if is_sharded(weight):
        distribution = getattr(weight, ORIGIN).distribution
        about = Weight(None, weight.path, shape_of(weight))
        if hasattr(weight, tables.IS_TABLE):
            layout = tables.slot_layout(weight.layout, shape_of(variable))
        else:
            layout = planning.slot_layout(about, weight.layout, distribution)
        return layout, Origin(distribution, f"follows {weight.path}")
    if mesh is not None and (distribution is None or distribution.mesh != mesh):
        distribution = Distribution(mesh)
    creator = creators[-1] if creators else None
    settings, is_state = scopes.of(variable), isinstance(creator, keras.Optimizer | keras.Metric)
    wants_one = settings.devices or settings.view == scopes.CONSISTENT
    if distribution is None and wants_one and not is_state:
        distribution = implied.distribution([settings])
    # A seed may be meant for an input pipeline; it moves when a model that owns it runs.
    if distribution is None or isinstance(creator, keras.random.SeedGenerator):
        return None
    if is_state:
        rank = len(shape_of(variable))
        return Layout.replicated(distribution.mesh, rank), Origin(distribution, "replication")
    layers = [layer for layer in creators if isinstance(layer, keras.Layer)]
    layout, source = planning.weight_layout(variable, layers, distribution)
    return layout, Origin(distribution, source)


@contextlib.contextmanager
def _outside_trace() -> Iterator[None]:
    trace = tracing.current
    if trace is None:
        with tensors.off_mesh():  # a variable goes where its layout says
            yield
        return
    tracing.current, trace.made_variables = None, True
    try:
        with backends.current().eagerly():
            yield
    finally:
        tracing.current = trace
