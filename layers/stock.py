"""The annotated counterparts of the stock layers."""

from __future__ import annotations

from typing import Any

import keras

from .annotated import Annotated

_ATTENTION = " ".join(
    f"{projection}_{weight}"
    for projection in ("query", "key", "value", "output", "attention_output")
    for weight in ("kernel", "bias")
)


class Dense(Annotated, keras.layers.Dense, weights="kernel bias"):
    """`keras.layers.Dense` with `kernel_layout` (inputs, units) and `bias_layout`."""


class EinsumDense(Annotated, keras.layers.EinsumDense, weights="kernel bias"):
    """`keras.layers.EinsumDense` with `kernel_layout` and `bias_layout`."""


class Embedding(Annotated, keras.layers.Embedding, weights="embeddings"):
    """`keras.layers.Embedding` with `embeddings_layout`. Any vocabulary size can be split."""


class ReversibleEmbedding(
    Annotated, keras.layers.ReversibleEmbedding, weights="embeddings reverse_embeddings"
):
    """The stock layer with `embeddings_layout` and, if untied, `reverse_embeddings_layout`."""


class Conv1D(Annotated, keras.layers.Conv1D, weights="kernel bias"):
    """`keras.layers.Conv1D` with `kernel_layout` (window, in, out) and `bias_layout`."""


class Conv2D(Annotated, keras.layers.Conv2D, weights="kernel bias"):
    """`keras.layers.Conv2D` with `kernel_layout` (*window, in, out) and `bias_layout`."""


class Conv3D(Annotated, keras.layers.Conv3D, weights="kernel bias"):
    """`keras.layers.Conv3D` with `kernel_layout` (*window, in, out) and `bias_layout`."""


class LayerNormalization(Annotated, keras.layers.LayerNormalization, weights="gamma beta"):
    """`keras.layers.LayerNormalization` with `gamma_layout` and `beta_layout`."""


class RMSNormalization(Annotated, keras.layers.RMSNormalization, weights="scale"):
    """`keras.layers.RMSNormalization` with `scale_layout`."""


class BatchNormalization(
    Annotated, keras.layers.BatchNormalization, weights="gamma beta moving_mean moving_variance"
):
    """`keras.layers.BatchNormalization` with a layout for each of its four weights."""


class MultiHeadAttention(Annotated, keras.layers.MultiHeadAttention, weights=_ATTENTION):
    """The stock layer with `query_`, `key_`, `value_` and `output_kernel_layout`, and biases'.

    The first three kernels are (width, heads, depth), and the output's is (heads, depth, width).
    """


class GroupQueryAttention(Annotated, keras.layers.GroupQueryAttention, weights=_ATTENTION):
    """The stock layer with the same layouts as `MultiHeadAttention`."""


class Relayout(Annotated, keras.layers.Identity, weights=""):
    """Lays its input out as `layout` says, and changes no value."""

    def __init__(self, layout: Any = None, **kwargs: Any) -> None:
        if layout is not None:
            kwargs["output_layout"] = layout
        if kwargs.get("output_layout") is None:
            raise TypeError('Relayout needs a layout, such as Relayout(("batch", "model")).')
        super().__init__(**kwargs)

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_config().items() if name != "layout"}
