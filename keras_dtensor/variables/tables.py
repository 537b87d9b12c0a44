"""What planning and the loops know of layers whose tables are updated row by row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from .. import _compat, patching
from ..sharding import Layout
from ..sharding.layout import Shape
from .scopes import bare_name

# On a table: True.
IS_TABLE = "_dtensor_is_table"
# On an optimizer's slot: the table that it is for.
SLOT_OF = "_dtensor_slot_of"


class TableLayer(keras.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        patching.use(patching.TABLES)

    def _splits(self) -> Mapping[str, int | None]:
        """For each table's variable, by name, the dimension to split."""
        raise NotImplementedError

    def _strictness(self) -> Mapping[str, bool]:
        """For each feature, whether an id past the vocabulary is an error."""
        raise NotImplementedError


def layers_in(model: keras.Layer) -> list[TableLayer]:
    found = _compat.all_layers(model) if patching.is_used(patching.TABLES) else ()
    return [layer for layer in found if isinstance(layer, TableLayer)]


def is_table(variable: keras.Variable, layers: Sequence[keras.Layer]) -> bool:
    owner = layers[-1] if layers else None
    return isinstance(owner, TableLayer) and bare_name(variable) in owner._splits()


def slot_layout(table: Layout, shape: Shape) -> Layout:
    """A slot has a value for each of the table's, or one for each row."""
    return table if shape[1] > 1 else Layout((table.axes[0], None), table.mesh)
