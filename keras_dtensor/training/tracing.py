"""Traces a model's step for the planner, without its weights' values or any device."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from .. import _compat, backends, context
from ..attention import Attentions
from ..backends import progress
from ..backends.aliases import Tensor
from ..backends.blocks import Calls
from ..backends.effects import Bypassed
from ..backends.passes import placeholders
from ..backends.passes.graph import Graph
from ..backends.protocols import Spec, Trace
from ..context import Interceptor, Output
from ..data import trees
from ..documents import Documents
from ..experts import Mixtures
from ..lora.factored import Factoring
from ..losses.placeholder import Heads
from ..parallel import experts, planning
from ..parallel.blocks import CallTags
from ..planner.problem import Problem, Weight
from ..sharding import Layout, Mesh
from ..sharding.records import layer_of
from ..variables import creation
from ..variables.captures import Captures
from ..variables.structure import Structure, walk, weights_of_slots
from ..variables.variable import bytes_of, dtype_of, is_sharded, set_cell, shape_of
from .compiler import Given, batch_of, has_fused_loss
from .updates import HeldUpdates

_NOWHERE = Mesh({"batch": 1})


def trace_step(
    model: keras.Model,
    given: Given,
    engine: str,
    laid_out: Collection[str],
    devices: int,
    parts: int = 1,
) -> Problem:
    """The problem of planning a step, with nothing fixed yet.

    The layers `laid_out` are marked even if they only pass on another's output. The step works
    through `parts` micro-batches.
    """
    shortcuts = Heads(devices * parts, has_fused_loss(model, given[0]) or None), Attentions(engine)
    progress.doing("tracing for the plan")
    return context.retracing(lambda: _trace_once(model, given, engine, laid_out, *shortcuts, parts))


def _trace_once(
    model: keras.Model,
    given: Given,
    engine: str,
    laid_out: Collection[str],
    heads: Heads,
    attentions: Attentions,
    parts: int,
) -> Problem:
    task, skeleton, arrays = given
    batch, structure = batch_of(arrays, _NOWHERE, ()), walk(model)
    marker, held = _Marker(laid_out), HeldUpdates(model)
    calls = Calls()
    # The weights of each optimizer, by its id, and those whose gradients end the step's outputs.
    updated: dict[int, Sequence[keras.Variable]] = {}
    trained: list[keras.Variable] = []

    def function(inputs: Sequence[Tensor]) -> list[Tensor]:
        chain = [held, Captures(), marker, heads, attentions, Mixtures(engine), Documents(engine)]
        chain += [Factoring(structure.layers.values()), CallTags(calls, structure, ())]
        with context.step(structure.layers, chain):
            result = task.function(skeleton.fill(inputs))
            outputs = trees.split(result, keras.ops.convert_to_tensor)[1]
            trained.clear()
            for optimizer, gradients, weights, _ in held.take():
                updated[id(optimizer)] = weights = weights or []
                for gradient, weight in zip(gradients, weights, strict=True):
                    if gradient is not None:
                        outputs.append(gradient)
                        trained.append(weight)
        return outputs

    twins = {id(one): twin_of(one) for one in structure.optimizers.values() if not one.built}
    with _compat.pending_hidden(), lent_cells(structure) as cells:
        try:
            with _compat.without_stock_distribution():
                graph = backends.current().trace_graph(function, batch, cells, engine)
        except Bypassed:
            heads.fuses = attentions.reads_products = False
            raise context.Retrace from None
        finally:
            _compat.set_added_losses(model, [])  # they are the trace's tensors
        placeholders.count(graph)
        slots, others = _optimizer_bytes(structure, updated, twins)
    if len(walk(model).entries) > len(structure.entries):  # the trace built something
        raise context.Retrace

    gradients = collections.defaultdict(list)
    for weight, number in zip(reversed(trained), reversed(graph.outputs), strict=False):
        gradients[id(weight)].append(number)
    weights = [
        Weight(
            entry.key,
            entry.variable.path,
            _tensor(graph, cell),
            tuple(gradients[id(entry.variable)]),
            slots[id(entry.variable)],
            planning.vocabulary_dimension(entry.variable, entry.layers),
            is_stack=experts.is_stack(entry.variable, entry.layers),
        )
        for entry, cell in zip(structure.entries, cells, strict=True)
        if entry.role == "weight"
    ]
    about = graph, batch.rows, weights, marker.paths, others, engine
    updates_last = any(
        one.global_clipnorm or isinstance(one, keras.optimizers.LossScaleOptimizer)
        for one in structure.optimizers.values()
    )
    return Problem(
        *about,
        {},
        parts=parts,
        chunk_growth=heads.growth,
        updates_last=updates_last,
        blocks=len(calls.blocks(2).layers) or 1,
    )


class _Marker(Interceptor):
    """Names the layers' outputs in the graph."""

    def __init__(self, laid_out: Collection[str]) -> None:
        self._laid_out = laid_out
        self.paths: dict[str, str] = {}

    def layer_output(self, trace: Trace, output: Output) -> None:
        name, tensor = output.name, output.tensor
        if name is None or not tensor.shape or not keras.backend.is_float_dtype(tensor.dtype):
            return
        if not output.is_laid_out or layer_of(name) in self._laid_out:
            self.paths[name] = _compat.layer_path(output.layer)
            output.tensor = trace.mark(tensor, name)


@contextlib.contextmanager
def lent_cells(structure: Structure, layouts: Sequence[Layout] = ()) -> Iterator[list[Any]]:
    """Yield each variable's cell. Ordinary ones, or all if given `layouts`, borrow empty cells."""
    with contextlib.ExitStack() as stack:
        for entry, layout in itertools.zip_longest(structure.entries, layouts):
            variable = entry.variable
            if layout is not None or not is_sharded(variable):
                stack.callback(_give_back, variable, type(variable), dict(vars(variable)))
                spec = Spec(shape_of(variable), dtype_of(variable))
                layout = layout or Layout.replicated(_NOWHERE, len(spec.shape))
                empty = backends.current().empty_cell(variable, spec, layout)
                set_cell(variable, empty, for_good=False)
        yield [entry.variable.cell for entry in structure.entries]


def _give_back(variable: keras.Variable, kind: type, attributes: dict[str, Any]) -> None:
    variable.__class__ = kind
    del variable.cell
    vars(variable).update(attributes)


def _tensor(graph: Graph, cell: Any) -> int:
    if cell not in graph.state:  # the step does not use it
        graph.state[cell] = graph.tensor(cell.shape, np.dtype(cell.dtype).itemsize)
    return graph.state[cell]


def twin_of(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return an unbuilt copy of an optimizer, to be built in its place to count the slots."""
    config = optimizer.get_config()
    if "learning_rate" in config:  # which may be a function
        config["learning_rate"] = 1.0
    with _compat.pending_hidden():
        return type(optimizer).from_config(config)


def _optimizer_bytes(
    structure: Structure, updates: dict[int, Sequence[keras.Variable]], twins: dict[int, Any]
) -> tuple[collections.Counter[int], int]:
    """The bytes of the slots that are laid out with each weight, by id, and of all other state."""
    state = [(e.variable, e.weight) for e in structure.entries if e.role != "weight"]
    for key, twin in twins.items():
        if key in updates:
            with creation.weightless():
                twin.build(updates[key])
            owners = weights_of_slots(twin)
            state += [(slot, owners.get(id(slot))) for slot in twin.variables]
    slots: collections.Counter[int] = collections.Counter()
    others = 0
    for variable, weight in state:
        if weight is not None and shape_of(weight) == shape_of(variable):
            slots[id(weight)] += bytes_of(variable)
        else:
            others += bytes_of(variable)
    return slots, others
