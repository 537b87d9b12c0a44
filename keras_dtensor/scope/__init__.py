"""Scopes with OneFlow's meaning. They nest, and layers remember those that they were made in."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import backends, cluster
from ..backends import scopes as backend_scopes
from ..sharding import LayoutError, sites
from ..variables import scopes
from ..variables.scopes import CONSISTENT, MIRRORED, Settings
from . import locating, mirroring, per_device
from .collectives import all_gather, all_reduce, reduce_scatter

__all__ = [
    "DistributeConsistentStrategy",
    "DistributeMirroredStrategy",
    "all_gather",
    "all_reduce",
    "consistent_view",
    "consistent_view_enabled",
    "mirrored_view",
    "mirrored_view_enabled",
    "namespace",
    "placement",
    "reduce_scatter",
]

T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")


class _Scope:
    """A context manager that may be entered any number of times, also inside itself."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> Any:
        backends.current()
        settings, outer = self._settings, scopes.current()
        if mirroring.running.device:
            _require_same_devices(settings.within(outer), outer)
        if settings.prefix:
            settings = Settings(prefix=outer.prefix + settings.prefix)
        with contextlib.ExitStack() as stack:
            stack.enter_context(scopes.opened(settings))
            stack.enter_context(locating.on(settings.devices))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_: Any) -> None:
        self._entered.pop().close()


def _require_same_devices(inner: Settings, outer: Settings) -> None:
    if (inner.devices, inner.view) != (outer.devices, outer.view):
        raise RuntimeError(
            "code that runs once per device can't open another placement or view. Open the "
            "mirrored view inside the placement, around the per-device part alone."
        )


def placement(device_tag: str, machine_device_ids: str | Sequence[str]) -> _Scope:
    """Open a scope whose layers keep their weights on some devices and compute there.

    Plain ops inside run there too.

    Args:
        device_tag: "cpu", "gpu" or "tpu".
        machine_device_ids: "0:0", "1:4-6", "0:0-7,1:0-7" or a list of such. A machine is a process,
            and ranges are inclusive.

    Example:

    ```python
    with kd.scope.placement("cpu", "0:0-1"):
        first = keras.layers.Dense(16)
    with kd.scope.placement("cpu", "0:2-3"):
        second = keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((8,)), first, second])
    ```
    """
    backend, machines = backends.current(), cluster.size()
    each = backend.device_count() // machines
    devices = sites.parse(device_tag, machine_device_ids, backend.device_kind(), machines, each)
    counts = collections.Counter(device.number // each for device in devices)
    if len(set(counts.values())) > 1 and not backend_scopes.current().UNEVEN_MESHES:
        raise LayoutError(
            f"on TensorFlow, a placement takes equally many devices from each machine that it "
            f"names, but {machine_device_ids!r} takes {list(counts.values())}. Even them out."
        )
    return _Scope(Settings(devices))


def namespace(name: str) -> _Scope:
    """Open a scope that prefixes the names of variables, also those of layers made in it.

    Args:
        name: The prefix, which a dash follows.

    Example:

    ```python
    with kd.scope.namespace("teacher"):
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    assert model.weights[0].name == "teacher-kernel"
    ```
    """
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(
            f"can't name a namespace {name!r:.80}. Use up to 200 letters, digits, dots, dashes "
            "and underscores, with a letter or a digit first."
        )
    return _Scope(Settings(prefix=f"{name}-"))


class DistributeConsistentStrategy(_Scope):
    """A tensor is one logical tensor, and the planner lays out what is built inside.

    A model made inside, and given no distribution, gets `AutoParallel(objective="traffic")`.

    Example:

    ```python
    with kd.scope.consistent_view():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    ```
    """

    def __init__(self) -> None:
        super().__init__(Settings(view=CONSISTENT))


class DistributeMirroredStrategy(_Scope):
    """Layers made or called inside run once per device, each on its own rows of the batch.

    For other code, use `run`, or this object as a decorator.

    Example:

    ```python
    sums = kd.scope.mirrored_view().run(keras.ops.sum, keras.ops.ones((8, 3)))
    print(sums)  # one for each device
    ```
    """

    def __init__(self) -> None:
        super().__init__(Settings(view=MIRRORED))

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` on each device, and join the results along their first dimension.

        Tensors in `args` are split by rows; those in `kwargs` go to every device whole.
        """
        with _Scope(self._settings):
            return per_device.call(function, args, kwargs)

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def per_device(*args: Any, **kwargs: Any) -> T:
            return self.run(function, *args, **kwargs)

        return per_device


consistent_view = DistributeConsistentStrategy
mirrored_view = DistributeMirroredStrategy


def consistent_view_enabled() -> bool:
    """Whether the innermost view is consistent. Outside any view, neither is enabled.

    Example:

    ```python
    with kd.scope.consistent_view():
        assert kd.scope.consistent_view_enabled()
    ```
    """
    return scopes.current().view == CONSISTENT


def mirrored_view_enabled() -> bool:
    """Whether the innermost view is mirrored, as it is while a layer made in one runs.

    Example:

    ```python
    with kd.scope.mirrored_view():
        assert kd.scope.mirrored_view_enabled()
    ```
    """
    return scopes.current().view == MIRRORED
