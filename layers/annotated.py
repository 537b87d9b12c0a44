"""The mechanism that turns a stock layer into one that takes layouts."""

from __future__ import annotations

from typing import Any, ClassVar

import keras

from keras_dtensor.variables import annotating


class Annotated:
    """Put before a stock layer in the bases, with the names of that layer's weights."""

    stock_class: ClassVar[type]
    weight_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, weights: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if weights is not None:  # not a user's subclass of one of ours
            cls.stock_class = cls.__bases__[-1]
            cls.weight_names = tuple(weights.split())
            keras.saving.register_keras_serializable("keras_dtensor")(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in list(kwargs) if name.endswith("_layout")}
        known = [f"{name}_layout" for name in (*self.weight_names, "output")]
        for name in given:
            if name not in known:
                raise TypeError(
                    f"{type(self).__name__} has no argument {name}. Its layouts are: "
                    f"{', '.join(known)}."
                )
        super().__init__(*args, **kwargs)
        annotating.annotate(self, **given)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **annotating.layouts_of(self)}  # type: ignore[misc]
