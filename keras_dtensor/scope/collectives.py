"""What the devices of a mirrored view compute together."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from .. import _compat
from ..variables import scopes
from . import mirroring, per_device

REDUCTIONS = ("sum", "mean", "max", "min")


def all_reduce(x: Any, op: str = "sum") -> Any:
    """On every device, the "sum", "mean", "max" or "min" of all the devices' `x`."""
    if op not in REDUCTIONS:
        raise ValueError(f"op is one of {', '.join(REDUCTIONS)}; got {op!r}.")
    return _Collective("all_reduce", op=op).apply(x)


def all_gather(x: Any, axis: int = 0) -> Any:
    """On every device, all the devices' `x`, joined along `axis`. Scalars make a vector."""
    return _Collective("all_gather", axis=axis).apply(x)


def reduce_scatter(x: Any, axis: int = 0) -> Any:
    """The sum of all the devices' `x`, cut along `axis`: each device gets its own piece."""
    return _Collective("reduce_scatter", axis=axis).apply(x)


class _Collective(keras.Operation):
    """An operation, so that it can stand in a Functional graph."""

    def __init__(self, kind: str, op: str = "sum", axis: int = 0) -> None:
        super().__init__(name=kind if mirroring.running.device else _compat.auto_name(kind))
        self._kind, self._op, self._axis = kind, op, axis

    def apply(self, x: Any) -> Any:
        if scopes.current().view != scopes.MIRRORED:
            raise RuntimeError(
                f"{self._kind} needs a mirrored view. Call it, or make its layer, inside "
                "kd.scope.mirrored_view(). Elsewhere a tensor is the whole batch already."
            )
        x = x if isinstance(x, keras.KerasTensor) else ops.convert_to_tensor(x)
        rank = len(x.shape) + (self._kind != "reduce_scatter" and not len(x.shape))
        if not (isinstance(self._axis, int) and -rank <= self._axis < rank):
            raise ValueError(f"{self._kind} has axis={self._axis!r}, but x has shape {x.shape}.")
        self._axis %= rank
        return self.call(x) if mirroring.running.device else self(x)

    def call(self, x: Any) -> Any:
        if (device := mirroring.running.device) is None:  # Keras only wants shapes
            return self._stand_in(x)
        peers, count, shape = device.peers, device.together, tuple(x.shape)
        if device.uneven_rows is not None:
            raise ValueError(
                f"{self._kind} needs equally many rows on every device, but {device.mesh.size} "
                f"devices have {device.uneven_rows}. Make every batch, also the last, a multiple "
                f"of {device.mesh.size}."
            )
        axis = self._axis
        if self._kind == "all_gather":
            if not shape:
                return peers.stacked(x)
            joined = (*shape[:axis], count * shape[axis], *shape[axis + 1 :])
            return ops.reshape(ops.moveaxis(peers.stacked(x), 0, axis), joined)
        if self._kind == "reduce_scatter":
            if shape[axis] % count:
                raise ValueError(
                    f"reduce_scatter can't cut dimension {axis} of shape {shape} into {count} "
                    f"pieces. Pad it to a multiple of {count}."
                )
            pieces = (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
            return peers.own(ops.moveaxis(ops.reshape(peers.summed(x), pieces), axis, 0))
        if self._op in ("max", "min"):
            return getattr(ops, self._op)(peers.stacked(x), axis=0)
        return peers.summed(x) / count if self._op == "mean" else peers.summed(x)

    def _stand_in(self, x: Any) -> Any:
        """Of the right shape. Keras makes a batch size up, which the devices need not divide."""
        count = per_device.mesh_for(scopes.current().devices).size
        if self._kind == "all_gather":
            return (
                ops.concatenate([x] * count, self._axis) if len(x.shape) else ops.stack([x] * count)
            )
        size = x.shape[self._axis] if self._kind == "reduce_scatter" else None
        if size is not None and size % count == 0:
            return x[(*[slice(None)] * self._axis, slice(size // count))]
        return x
