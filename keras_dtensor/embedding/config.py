"""Tables and features, as users describe them and as a saved model holds them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import keras

from ..backends.aliases import InitializerLike
from . import optimizers

COMBINERS = ("sum", "mean", "sqrtn")
SPLITS = ("auto", "rows", "columns", "none")
OUT_OF_RANGE = ("error", "clip", "drop")
MAX_ROWS = 2**31 - 2**20  # row numbers are int32, with room for padding
FORMAT_VERSION = 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclasses.dataclass(frozen=True, eq=False)
class TableConfig:
    """An embedding table. Features that name the same object share it.

    Args:
        vocabulary_size: The number of rows.
        dim: The width of a row.
        initializer: By default a truncated normal of deviation `dim ** -0.5`.
        optimizer: By default the model's.
        combiner: How an example's rows become one: "mean", "sum" or "sqrtn".
        name: The variable's name. By default it is made from a feature's.
        split: "rows", "columns", "none", or "auto" for rows if the table is large.
        out_of_range: For an id past the vocabulary: "error", "clip" or "drop".

    Example:

    ```python
    items = kd.embedding.TableConfig(1_000_000, 16, combiner="sum", name="items")
    ```
    """

    vocabulary_size: int
    dim: int
    initializer: InitializerLike = None
    optimizer: keras.Optimizer | str | None = None
    combiner: str = "mean"
    name: str | None = None
    _: dataclasses.KW_ONLY
    split: str = "auto"
    out_of_range: str = "error"

    def __post_init__(self) -> None:
        for field in ("vocabulary_size", "dim"):
            object.__setattr__(self, field, require_count(field, getattr(self, field), 1))
        require_one_of("combiner", self.combiner, COMBINERS)
        require_one_of("split", self.split, SPLITS)
        require_one_of("out_of_range", self.out_of_range, OUT_OF_RANGE)
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise ValueError(
                f"a table's name has letters, digits and any of _ . - inside; got {self.name!r}."
            )
        keras.initializers.get(self.initializer)
        if self.optimizer is not None:
            optimizers.require_own(keras.optimizers.get(self.optimizer))


@dataclasses.dataclass(frozen=True)
class FeatureConfig:
    """An input of ids for a `ShardedEmbedding`.

    Args:
        table: The `TableConfig` in which they are looked up.
        max_sequence_length: If it is not 0, the rows are not combined, but cut or padded to this
            many.

    Example:

    ```python
    items = kd.embedding.TableConfig(1000, 8)
    history = kd.embedding.FeatureConfig(items, max_sequence_length=20)
    ```
    """

    table: TableConfig
    max_sequence_length: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.table, TableConfig):
            raise TypeError(f"a feature's table is a kd.embedding.TableConfig; got {self.table!r}.")
        length = require_count("max_sequence_length", self.max_sequence_length, 0)
        object.__setattr__(self, "max_sequence_length", length)


def require_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= value <= MAX_ROWS:  # type: ignore[operator]
        raise ValueError(f"{name} is a whole number from {least} to {MAX_ROWS}; got {value!r}.")
    return int(value)


def require_one_of(name: str, value: Any, known: Sequence[str]) -> None:
    if value not in known:
        listed = ", ".join(f'"{each}"' for each in known)
        raise ValueError(f"{name} is one of {listed}; got {value!r}.")


def dump(features: Mapping[str, FeatureConfig]) -> dict[str, Any]:
    """Tables and optimizers are numbered, so that what was shared is shared again."""
    tables = list(dict.fromkeys(feature.table for feature in features.values()))
    owned = list(dict.fromkeys(table.optimizer for table in tables))
    serialize = keras.saving.serialize_keras_object

    def describe(table: TableConfig) -> dict[str, Any]:
        parts = {"initializer": serialize(table.initializer)}
        return vars(table) | parts | {"optimizer": owned.index(table.optimizer)}

    return {
        "version": FORMAT_VERSION,
        "optimizers": list(map(serialize, owned)),
        "tables": list(map(describe, tables)),
        "features": [
            [name, tables.index(feature.table), feature.max_sequence_length]
            for name, feature in features.items()
        ],
    }


def load(saved: Mapping[str, Any]) -> dict[str, FeatureConfig]:
    if saved["version"] > FORMAT_VERSION:
        raise ValueError(
            f"the embedding tables are saved in format {saved['version']}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade keras_dtensor."
        )
    owned = [None if each is None else keras.optimizers.get(each) for each in saved["optimizers"]]

    def table(given: Mapping[str, Any]) -> TableConfig:
        initializer = keras.initializers.get(given["initializer"])
        return TableConfig(
            **{**given, "initializer": initializer, "optimizer": owned[given["optimizer"]]}
        )

    tables = list(map(table, saved["tables"]))
    return {name: FeatureConfig(tables[n], length) for name, n, length in saved["features"]}
