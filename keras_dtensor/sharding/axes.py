"""A layout without its mesh: for each dimension, the mesh axes that split it."""

from __future__ import annotations

Axis = str | tuple[str, ...] | None
Axes = tuple[Axis, ...]


def names_in(axis: Axis) -> tuple[str, ...]:
    """The mesh axes that split one dimension, major first."""
    return () if axis is None else (axis,) if isinstance(axis, str) else axis


def show_axes(axes: Axes) -> str:
    """Axes as a user would type them."""
    return repr(axes).replace("'", '"')
