"""The `Runner` for native DTensor: each stage is a function of DTensors on one mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from .... import cluster
from ....sharding import Axes, Layout, Mesh, sites
from ....sharding.blocks import Source
from ....sharding.layout import names_in
from ...chain import Port
from ...passes.partition import Key, Stage
from ...protocols import Spec
from ...storage.cell import Cell
from .. import _compat, arrays
from ..stores import working_store
from .executor import attempt
from .flows import Flows
from .layouts import Propagation, Specs
from .rewrites import DTensorFunctionalizer


class _Unsplit(DTensorFunctionalizer):
    def constrain(self, tensor: tf.Tensor, axes: Axes) -> tf.Tensor:
        return tensor


class DTensorRunner:
    send: Callable[[Any, Spec, Layout], Any] | None = None

    def __init__(self, evaluate: Callable[..., list[Any]]) -> None:
        self.replicated: set[str] = set()
        self._evaluate = evaluate
        # What became of the values that stay on their mesh.
        self._chosen: dict[Key, Specs] = {}

    def layout(self, spec: Spec, wanted: Layout) -> Layout:
        mesh = wanted.mesh
        if wanted.is_split and not _has_collectives(mesh):
            self.replicated.add(f"the work on {sites.show(mesh.devices or ())}")
            return Layout.replicated(mesh, len(spec.shape))
        axes = []
        for axis, size in zip(wanted.axes, spec.shape, strict=True):
            name = max(names_in(axis), key=lambda name: mesh.shape[name] > 1, default=None)
            if name and size % mesh.shape[name]:
                self.replicated.add(f"a dimension of {size}")
                name = None
            axes.append(name)
        return Layout(axes, mesh)

    def compile(
        self, stage: Stage, inputs: Sequence[Port], outputs: Sequence[Port], donated: Sequence[int]
    ) -> Callable[[list[Any]], Sequence[Any]]:
        kind = DTensorFunctionalizer if _has_collectives(stage.mesh) else _Unsplit

        @tf.function(autograph=False)
        def run(*values: Any) -> list[Any]:
            layouts = Propagation(stage.mesh, self.replicated)
            given = [
                layouts.relayout(x, layout.axes if layout else self._chosen[key])  # type: ignore[arg-type]
                for x, (key, _, layout) in zip(values, inputs, strict=True)
            ]
            results = layouts.settle(self._evaluate(functools.partial(kind, layouts), stage, given))
            for x, (key, _, layout) in zip(results, outputs, strict=True):
                self._chosen[key] = layout.axes if layout else layouts.specs(x)  # type: ignore[assignment]
            pairs = zip(results, stage.outputs, strict=True)
            return [layouts.relayout(x, self._chosen[key]) for x, key in pairs]

        concrete = run.get_concrete_function(*(tf.TensorSpec(*port.spec) for port in inputs))
        caller, flows, mesh = _compat.flat_caller(concrete), Flows(), arrays.native_mesh(stage.mesh)

        def call(values: list[Any]) -> Sequence[Any]:
            with flows.present(values):
                return attempt(mesh, caller, values)

        return call

    def load(self, cell: Cell, donated: bool) -> Any:
        return working_store(cell).variable.read_value()

    def commit(self, cell: Cell, array: Any) -> None:
        working_store(cell).adopt(array)

    def place(self, spec: Spec, layout: Layout, source: Source) -> Any:
        return arrays.from_shards(spec.shape, layout, source)

    def fetchers(self, array: Any, layout: Layout) -> dict[int, Callable[[], np.ndarray]]:
        pairs = zip(arrays.native_layout(layout)[1], dtensor.unpack(array), strict=True)
        return {position: functools.partial(arrays.view, part) for position, part in pairs}


def _has_collectives(mesh: Mesh) -> bool:
    """Whether every process has an equal part of the mesh.

    DTensor numbers collectives as each process compiles them, so one that some process never sees
    would put all later ones out of step. It crashes on a mesh that has no local device.
    """
    return sites.is_shared_evenly(arrays.owners(mesh), cluster.size())
