"""The annotated counterparts of the stock layers."""

from __future__ import annotations

from typing import Any

import keras

from keras_dtensor.backends.aliases import LayoutLike

from .annotated import Annotated

_ATTENTION = " ".join(
    f"{projection}_{weight}"
    for projection in ("query", "key", "value", "output", "attention_output")
    for weight in ("kernel", "bias")
)


class Dense(Annotated, keras.layers.Dense, weights="kernel bias"):
    """`keras.layers.Dense` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `kernel_layout` (inputs, units), `bias_layout` and
            `output_layout`.

    Example:

    ```python
    layer = kd.layers.Dense(64, kernel_layout=(None, "model"), bias_layout=("model",))
    ```
    """


class EinsumDense(Annotated, keras.layers.EinsumDense, weights="kernel bias"):
    """`keras.layers.EinsumDense` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `kernel_layout`, `bias_layout` and `output_layout`.

    Example:

    ```python
    layer = kd.layers.EinsumDense("ab,bc->ac", 64, kernel_layout=(None, "model"))
    ```
    """


class Embedding(Annotated, keras.layers.Embedding, weights="embeddings"):
    """`keras.layers.Embedding` with layouts. Any vocabulary size can be split.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `embeddings_layout` (vocabulary, width) and
            `output_layout`.

    Example:

    ```python
    layer = kd.layers.Embedding(1001, 64, embeddings_layout=("model", None))
    ```
    """


class ReversibleEmbedding(
    Annotated, keras.layers.ReversibleEmbedding, weights="embeddings reverse_embeddings"
):
    """`keras.layers.ReversibleEmbedding` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `embeddings_layout`, `reverse_embeddings_layout` (if
            untied) and `output_layout`.

    Example:

    ```python
    layer = kd.layers.ReversibleEmbedding(1001, 64, embeddings_layout=("model", None))
    ```
    """


class Conv1D(Annotated, keras.layers.Conv1D, weights="kernel bias"):
    """`keras.layers.Conv1D` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `kernel_layout` (*window, in, out), `bias_layout` and
            `output_layout`.

    Example:

    ```python
    layer = kd.layers.Conv1D(64, 3, kernel_layout=(None, None, "model"))
    ```
    """


class Conv2D(Annotated, keras.layers.Conv2D, weights="kernel bias"):
    """`keras.layers.Conv2D` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `kernel_layout` (*window, in, out), `bias_layout` and
            `output_layout`.

    Example:

    ```python
    layer = kd.layers.Conv2D(64, 3, kernel_layout=(None, None, None, "model"))
    ```
    """


class Conv3D(Annotated, keras.layers.Conv3D, weights="kernel bias"):
    """`keras.layers.Conv3D` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `kernel_layout` (*window, in, out), `bias_layout` and
            `output_layout`.

    Example:

    ```python
    layer = kd.layers.Conv3D(64, 3, kernel_layout=(None, None, None, None, "model"))
    ```
    """


class LayerNormalization(Annotated, keras.layers.LayerNormalization, weights="gamma beta"):
    """`keras.layers.LayerNormalization` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `gamma_layout`, `beta_layout` and `output_layout`.

    Example:

    ```python
    layer = kd.layers.LayerNormalization(output_layout=("batch", "model", None))
    ```
    """


class RMSNormalization(Annotated, keras.layers.RMSNormalization, weights="scale"):
    """`keras.layers.RMSNormalization` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `scale_layout` and `output_layout`.

    Example:

    ```python
    layer = kd.layers.RMSNormalization(scale_layout=("model",))
    ```
    """


class BatchNormalization(
    Annotated, keras.layers.BatchNormalization, weights="gamma beta moving_mean moving_variance"
):
    """`keras.layers.BatchNormalization` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `gamma_layout`, `beta_layout`, `moving_mean_layout`,
            `moving_variance_layout` and `output_layout`.

    Example:

    ```python
    layer = kd.layers.BatchNormalization(gamma_layout=("model",), beta_layout=("model",))
    ```
    """


class MultiHeadAttention(Annotated, keras.layers.MultiHeadAttention, weights=_ATTENTION):
    """`keras.layers.MultiHeadAttention` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `query_`, `key_` and `value_kernel_layout` (width,
            heads, depth), `output_kernel_layout` (heads, depth, width), the same for the biases,
            and `output_layout`.

    Example:

    ```python
    layer = kd.layers.MultiHeadAttention(8, 64, query_kernel_layout=(None, "model", None))
    ```
    """


class GroupQueryAttention(Annotated, keras.layers.GroupQueryAttention, weights=_ATTENTION):
    """`keras.layers.GroupQueryAttention` with layouts.

    Args:
        *args: As for the stock layer.
        **kwargs: The same, and the axes of `query_`, `key_` and `value_kernel_layout` (width,
            heads, depth), `output_kernel_layout` (heads, depth, width), the same for the biases,
            and `output_layout`.

    Example:

    ```python
    layer = kd.layers.GroupQueryAttention(64, 8, 2, query_kernel_layout=(None, "model", None))
    ```
    """


class Relayout(Annotated, keras.layers.Identity, weights=""):
    """Lays its input out, and changes no value.

    Args:
        layout: The mesh axes for each dimension.
        **kwargs: As for any layer.

    Example:

    ```python
    x = kd.layers.Relayout(("batch", "model"))(keras.Input((8,)))
    ```
    """

    def __init__(self, layout: LayoutLike = None, **kwargs: Any) -> None:
        if layout is not None:
            kwargs["output_layout"] = layout
        if kwargs.get("output_layout") is None:
            raise TypeError('Relayout needs a layout, such as Relayout(("batch", "model")).')
        super().__init__(**kwargs)

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_config().items() if name != "layout"}
