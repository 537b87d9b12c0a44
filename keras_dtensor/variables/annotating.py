"""Layouts attached to layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import keras

from .. import _compat
from ..backends.aliases import LayoutLike
from ..sharding import Axes, LayoutError
from ..sharding.layout import parse_axes
from .scopes import bare_name

OUTPUT = "output_layout"
_ATTRIBUTE = "_dtensor_layouts"

L = TypeVar("L", bound=keras.Layer)


class _Layouts:
    """A box, since Keras would track and copy a bare dict."""

    def __init__(self, axes: dict[str, Axes]) -> None:
        self.axes = axes


def annotate(layer: L, output_layout: LayoutLike = None, **weight_layouts: Any) -> L:
    """Attach layouts to any layer. They win over a distribution's.

    Args:
        layer: A Keras layer, built or not.
        output_layout: The axes of its first output.
        **weight_layouts: Axes, under a weight's name plus `_layout`. A sublayer's weight may have
            the sublayer's name in front: `query_kernel_layout`.

    Returns:
        The layer.

    Example:

    ```python
    lstm = kd.annotate(keras.layers.LSTM(8), kernel_layout=(None, "model"))
    ```
    """
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"kd.annotate needs a Keras layer; got {layer!r}.")
    added = {}
    for keyword, axes in {**weight_layouts, OUTPUT: output_layout}.items():
        if not keyword.endswith("_layout"):
            raise TypeError(f"unexpected argument {keyword!r}. Did you mean {keyword}_layout?")
        if axes is not None:
            try:
                added[keyword] = parse_axes(axes)
            except LayoutError as error:
                raise LayoutError(f"in {keyword} of {layer.name}: {error}") from None
    if layer.built and layer.weights:
        check_keywords(layer, added)
    vars(layer)[_ATTRIBUTE] = _Layouts({**layouts_of(layer), **added})
    return layer


def layouts_of(layer: keras.Layer) -> Mapping[str, Axes]:
    box = vars(layer).get(_ATTRIBUTE)
    return {} if box is None else box.axes


def strip(layer: keras.Layer) -> None:
    """Remove the annotations, and turn one of our layers into the stock layer."""
    vars(layer).pop(_ATTRIBUTE, None)
    stock = vars(type(layer)).get("stock_class")
    if stock is not None:
        layer.__class__ = stock
        _compat.forget_arguments(layer, "layout")


def find(layers: Sequence[keras.Layer], weight: str) -> tuple[Axes, str] | None:
    """The axes for a weight of `layers[-1]`, and who asked. The nearest annotation wins."""
    for depth in reversed(range(len(layers))):
        layouts = layouts_of(layers[depth])
        if layouts:
            for keyword in _keywords(layers[depth + 1 :], weight):
                if keyword in layouts:
                    return layouts[keyword], f"{keyword} of {layers[depth].name}"
    return None


def check_keywords(layer: keras.Layer, keywords: Mapping[str, Axes]) -> None:
    """Refuse a keyword that names no weight of a built layer."""
    known: dict[str, None] = {OUTPUT: None}

    def visit(owner: keras.Layer, below: tuple[keras.Layer, ...]) -> None:
        for weight in _compat.own_weights(owner):
            known.update(dict.fromkeys(_keywords(below, bare_name(weight))))
        for sub in _compat.sublayers(owner):
            visit(sub, (*below, sub))

    visit(layer, ())
    for keyword in keywords:
        if keyword not in known:
            raise LayoutError(
                f"{keyword} names no weight of the layer {layer.name}. Use one of: "
                f"{', '.join(list(known)[:24])}."
            )


def _keywords(below: Sequence[keras.Layer], weight: str) -> list[str]:
    """The keywords that name a weight, most specific first."""
    parts = [*(layer.name for layer in below), weight]
    keywords = ["_".join([*parts[start:], "layout"]) for start in range(len(parts))]
    if parts[-2:-1] == ["attention_output"]:
        keywords.insert(-1, f"output_{weight}_layout")
    return [keyword for keyword in keywords if keyword != OUTPUT]
