"""`DTensorDataset`: batches that arrive laid out."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .. import _compat, sharding, tensors
from ..backends.aliases import Data, LayoutLike, Tensor, Tree
from ..backends.tensors import off_mesh
from ..sharding import LayoutError, native
from ..sharding.layout import as_layout
from . import operations
from .meshes import Mesh
from .system import start


class DTensorDataset:
    """Global batches of a `tf.data.Dataset`, or of any other iterable, as tensors on a mesh.

    Every client iterates over the same data. The last batch may be short: no row is dropped.

    Args:
        dataset: The examples, or their batches.
        mesh: The mesh of the layouts.
        layouts: A layout for each tensor of a batch, nested as they are.
        global_batch_size: The rows of a batch, over all the devices.
        dataset_already_batched: Whether each element is already one replica's batch.
        batch_dim: The mesh dimension that splits the rows.
        prefetch: How many global batches a `tf.data.Dataset` prepares ahead.
        tf_data_service_config: Not supported.

    Example:

    ```python
    from keras_dtensor import dtensor

    mesh = dtensor.create_mesh([("x", 4)])
    rows = dtensor.Layout(["x"], mesh)
    numbers = np.arange(16, dtype="float32")
    for batch in dtensor.DTensorDataset(numbers, mesh=mesh, layouts=rows, global_batch_size=8):
        print(dtensor.fetch_layout(batch))
    ```
    """

    def __init__(
        self,
        dataset: Data,
        *,
        mesh: Mesh,
        layouts: Tree,
        global_batch_size: int,
        dataset_already_batched: bool = False,
        batch_dim: str | None = None,
        prefetch: int | None = None,
        tf_data_service_config: Any = None,
    ) -> None:
        start()
        if tf_data_service_config is not None:
            raise NotImplementedError("tf_data_service_config is not supported. Leave it out.")
        ours, self._layouts = native.as_mesh(mesh), layouts
        for layout in map(as_layout, keras.tree.flatten(layouts)):
            if not native.is_same_mesh(layout.mesh, ours):
                raise LayoutError(f"{layout} is not on the dataset's mesh, {ours}.")
            if batch_dim and layout.axes[:1] != (batch_dim,):
                raise LayoutError(
                    f'batch_dim is "{batch_dim}", which {layout} does not start with.'
                )
        self.num_global_replicas = ours.shape[batch_dim] if batch_dim else 1
        if global_batch_size < 1 or global_batch_size % self.num_global_replicas:
            raise LayoutError(
                f"global_batch_size is {global_batch_size}, which {self.num_global_replicas} "
                "replicas can't share. Give a positive multiple of that."
            )
        self._size, self._is_batched = global_batch_size, dataset_already_batched
        self._rows = global_batch_size // self.num_global_replicas
        if _compat.is_tf_dataset(dataset):
            self.element_spec = keras.tree.map_structure(
                self._global_spec, dataset.element_spec, layouts
            )
            with off_mesh():
                dataset = dataset if self._is_batched else dataset.batch(self._rows)
                if prefetch:
                    dataset = dataset.prefetch(prefetch * self.num_global_replicas)
            self._is_batched = True
        self._dataset = dataset

    def __iter__(self) -> Iterator[Tree]:
        count = self.num_global_replicas if self._is_batched else self._size
        with off_mesh():
            elements = iter(self._dataset)
        while True:
            with off_mesh():
                group = list(itertools.islice(elements, count))
            if not group:
                return
            yield keras.tree.map_structure_up_to(self._layouts, self._batch, self._layouts, *group)

    def _global_spec(self, spec: Any, layout: LayoutLike) -> Any:
        shape = list(spec.shape)
        if self._is_batched and shape[:1] not in ([self._rows], [None]):
            raise self._wrong_size(shape[:1])
        shape = [self._size, *shape[self._is_batched :]]
        if len(as_layout(layout, len(shape)).axes) != len(shape):
            raise LayoutError(f"a batch has the shape {shape}, but its layout is {layout}.")
        return type(spec)(shape, spec.dtype, spec.name)

    def _batch(self, layout: LayoutLike, *parts: Tensor) -> Tensor:
        arrays = list(map(tensors.to_numpy, parts))
        if self._is_batched and len(arrays[0]) > self._rows:
            raise self._wrong_size(len(arrays[0]))
        batch = np.concatenate(arrays) if self._is_batched else np.stack(arrays)
        ours = as_layout(layout, batch.ndim)
        if len(batch) < self._size and len(batch) % ours.parts[0]:
            warnings.warn(
                f"The last batch has {len(batch)} rows, which {ours.parts[0]} replicas can't "
                "share, so each gets them all. Trim the dataset to avoid that.",
                stacklevel=2,
            )
            layout = sharding.Layout((None, *ours.axes[1:]), ours.mesh)
        return operations.copy_to_mesh(batch, layout)

    def _wrong_size(self, rows: Any) -> ValueError:
        return ValueError(
            f"with dataset_already_batched, each batch is one replica's {self._rows} rows; got "
            f"{rows}. Batch by {self._rows}, or leave the batching to DTensorDataset."
        )
