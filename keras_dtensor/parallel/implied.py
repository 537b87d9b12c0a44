"""The distribution of a model that was made in `kd.scope`'s scopes and given none."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from .. import cluster
from ..sharding import Mesh
from ..variables.scopes import CONSISTENT, MIRRORED, Settings
from .auto.distribution import AutoParallel
from .distributions import DataParallel, Distribution

_made: weakref.WeakSet[Distribution] = weakref.WeakSet()


def distribution(found: Sequence[Settings]) -> Distribution:
    """A view spreads what is not placed over all devices. Else each process's first has it."""
    views = {settings.view for settings in found if not settings.devices}
    made: Distribution
    if CONSISTENT in {settings.view for settings in found}:
        made = AutoParallel(objective="traffic")
    else:
        made = DataParallel(Mesh({"batch": -1 if MIRRORED in views else cluster.size()}))
    _made.add(made._as_default())
    return made


def is_implied(given: Distribution) -> bool:
    return given in _made
