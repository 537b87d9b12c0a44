"""The distribution of a model that was made in `kd.scope`'s scopes and given none."""

from __future__ import annotations

from collections.abc import Sequence

from .. import cluster
from ..sharding import Mesh
from ..variables.scopes import CONSISTENT, MIRRORED, Settings
from .auto.distribution import AutoParallel
from .distributions import DataParallel, Distribution


def distribution(found: Sequence[Settings]) -> Distribution:
    """A view spreads what is not placed over all devices. Else each process's first has it."""
    views = {settings.view for settings in found if not settings.devices}
    if CONSISTENT in {settings.view for settings in found}:
        return AutoParallel(objective="traffic")._as_default(implied=True)
    mesh = Mesh({"batch": -1 if MIRRORED in views else cluster.size()})
    return DataParallel(mesh)._as_default(implied=True)
