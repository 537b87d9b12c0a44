"""Embedding tables whose step costs only the rows that it touches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_dtensor import _compat, backends, context
from keras_dtensor.backends.aliases import ArrayLike, Tree
from keras_dtensor.backends.protocols import tracing
from keras_dtensor.data.ragged import Padder
from keras_dtensor.embedding import config, lookups, requests
from keras_dtensor.embedding.config import FeatureConfig, TableConfig
from keras_dtensor.embedding.hooks import RowUpdates
from keras_dtensor.embedding.queues import MODES, Queue
from keras_dtensor.embedding.stacks import Tables
from keras_dtensor.training.session import suspended
from keras_dtensor.variables.tables import TableLayer


@keras.saving.register_keras_serializable("keras_dtensor")
class ShardedEmbedding(TableLayer):
    """Looks up `{feature: ids}`, and gives `{feature: activations}`.

    `model.fit` updates the rows that a batch touches. A custom loop uses `enqueue`, `dequeue` and
    `apply_gradients`.

    Args:
        feature_configs: A `FeatureConfig` for each feature's name.
        mode: "inference" never updates the tables. In a custom loop, it is the default of
            `enqueue`'s `mode_override`.
        queue_size: How many batches a custom loop may have under way.
        **kwargs: As for any layer.

    Example:

    ```python
    items = kd.embedding.TableConfig(1000, 8)
    layer = kd.layers.ShardedEmbedding({"item": kd.embedding.FeatureConfig(items)})
    found = layer({"item": np.array([7, 9, 7, 0])})
    assert tuple(found["item"].shape) == (4, 8)
    ```
    """

    def __init__(
        self,
        feature_configs: Mapping[str, FeatureConfig],
        mode: str = "unspecified",
        *,
        queue_size: int = 8,
        **kwargs: Any,
    ) -> None:
        backends.current()
        config.require_one_of("mode", mode, MODES)
        super().__init__(**{"autocast": False, **kwargs})
        self.mode = mode
        self.queue_size = config.require_count("queue_size", queue_size, 1)
        self._tables = Tables(feature_configs)
        # Listed here, they are saved and moved with the layer.
        self._table_optimizers = list(self._tables.optimizers)
        self._queue = Queue(self, self._tables, self.queue_size)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self._tables.build(self)

    def __call__(self, inputs: Tree, *args: Any, **kwargs: Any) -> Any:
        if tracing.current is None:
            inputs, args, kwargs = Padder(self)((inputs, args, kwargs))
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> Any:
        """Any of the features may be left out. `weights` has one for each id of some of them."""
        tables, backend = self._tables, backends.current()
        if _compat.in_symbolic_scope():  # Keras rebuilds a loaded subclass by calling it on floats
            inputs = keras.tree.map_structure(lambda ids: keras.ops.cast(ids, "int32"), inputs)
        asked = requests.of_features(tables, inputs, weights)
        learns = tables.anchor.trainable and self.mode != "inference"
        if (trace := tracing.current) is not None and not _compat.in_symbolic_scope():
            if learns:
                context.require(RowUpdates)
            found = lookups.in_step(trace, tables, asked, learns)
        else:
            if backend.is_tracing() or _compat.in_stateless_scope() or suspended.value:
                found = {name: lookups.elsewhere(tables, one) for name, one in asked.items()}
            else:
                found = self._queue.look_up_now((dict(inputs), weights))
            if learns and not _compat.in_symbolic_scope() and not suspended.value:
                anchor = keras.ops.convert_to_tensor(tables.anchor)
                tapped = backend.tap(anchor, list(found.values()), _refuse_gradient)
                found = dict(zip(found, tapped, strict=True))
        return {name: keras.ops.cast(found[name], self.compute_dtype) for name in asked}

    def compute_output_spec(self, inputs: Tree, weights: Any = None) -> Any:
        asked = requests.of_features(self._tables, inputs, weights)
        return {k: keras.KerasTensor(v.output_shape, self.compute_dtype) for k, v in asked.items()}

    def enqueue(
        self,
        batch: Tree,
        mode_override: str = "unspecified",
        device_ordinal: int = -1,
        *,
        weights: Mapping[str, Any] | None = None,
        training: bool | None = None,
    ) -> None:
        """Start moving ids to the devices: a dict by feature, or a list with a vector per table.

        `mode_override` is "inference" (lookup only), "training" (lookup, and keep the ids for the
        update), "backward_pass_only" (update without a lookup), or "unspecified" for the layer's
        mode, and failing that `training`. `device_ordinal` feeds one local device's part of the
        batch, and -1 feeds them all.
        """
        mode = self.mode if mode_override == "unspecified" else mode_override
        if mode == "unspecified" and training is not None:
            mode = "training" if training else "inference"
        self._queue.enqueue(batch, weights, mode, device_ordinal)

    def dequeue(self) -> Any:
        """The activations of the oldest batch not yet looked up, arranged as its ids were."""
        return self._queue.dequeue()

    def apply_gradients(self, gradients: Tree) -> None:
        """Update the rows of the oldest batch that waits, given its activations' gradients."""
        self._queue.apply_gradients(gradients)

    def get_table(self, table: TableConfig | str) -> np.ndarray:
        """A whole table, on the host. Give its `TableConfig` or its name."""
        variable, span = self._place(table)
        return variable.numpy()[span]

    def set_table(self, table: TableConfig | str, values: ArrayLike) -> None:
        variable, span = self._place(table)
        shape = span.stop - span.start, variable.shape[1]
        if np.shape(values) != shape:
            raise ValueError(f"the table has the shape {shape}; got {np.shape(values)}.")
        if shape != tuple(variable.shape):
            stack = np.array(variable.numpy())
            stack[span] = values
            values = stack
        variable.assign(values)

    def get_optimizer(self, table: TableConfig | str) -> keras.Optimizer | None:
        """The layer's working copy of a table's own optimizer, which holds its rate and slots."""
        return self._tables.stack_of[self._tables.find(table)].optimizer

    def _place(self, table: TableConfig | str) -> tuple[keras.Variable, slice]:
        found = self._tables.find(table)
        if not self.built:
            self._queue.session()
        stack = self._tables.stack_of[found]
        return stack.variable, stack.spans[found]

    def _splits(self) -> Mapping[str, int | None]:
        return {name: stack.split for name, stack in self._tables.stacks.items()}

    def _strictness(self) -> Mapping[str, bool]:
        return {k: v.table.out_of_range == "error" for k, v in self._tables.features.items()}

    def get_config(self) -> dict[str, Any]:
        own = {"mode": self.mode, "queue_size": self.queue_size}
        return super().get_config() | own | {"feature_configs": config.dump(self._tables.features)}

    @classmethod
    def from_config(cls, saved: dict[str, Any]) -> ShardedEmbedding:
        others = dict(saved)
        return cls(config.load(others.pop("feature_configs")), **others)


def _refuse_gradient(_: Any) -> Any:
    raise RuntimeError(
        "the tables of a ShardedEmbedding get gradients only in model.fit and train_on_batch. In a "
        "custom loop, use its enqueue, dequeue and apply_gradients, or set trainable = False."
    )
