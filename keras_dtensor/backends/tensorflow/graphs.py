"""Questions about a traced graph: what it calls, what it needs and what it assigns."""

from __future__ import annotations

import json
import zlib
from collections.abc import Container, Iterator, Sequence

import tensorflow as tf

from ...sharding import Axes
from ..passes import tags
from ..passes.graph import Note
from ..passes.remat import CHEAP_TERMS
from . import _compat
from .tracer import HOST, SHARD_ROWS

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
PASS_THROUGH = (
    "Identity",
    "IdentityN",
    "StopGradient",
    "PreventGradient",
    "Snapshot",
    "EnsureShape",
)
_FUNCTIONS = {
    **dict.fromkeys(CALLS, ("f",)),
    "If": ("else_branch", "then_branch"),
    "Case": ("branches",),
    "While": ("cond", "body"),
}
# Stateful, but of no effect unless their result is used.
_READS = (
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "VarIsInitializedOp",
    "DisableCopyOnRead",
    "LookupTableFindV2",
    "LookupTableSizeV2",
)
_ROW_DIVISION = {"Placeholder", "Const", "Identity", "Cast", "GatherV2", "RealDiv", "FakeParam"}


class Graphs:
    """Analyses one step's graph and the functions under it, and caches the answers."""

    def __init__(self) -> None:
        self._functions: dict[str, tf.Graph] = {}

    def called(self, op: tf.Operation) -> list[tf.Graph]:
        """A call's function, a condition's branches in index order, or a loop's test and body."""
        found = []
        for attribute in _FUNCTIONS.get(op.type.removeprefix("Stateless"), ()):
            for function in tf.nest.flatten(op.get_attr(attribute)):
                if function.name not in self._functions:
                    graph = _compat.function_graph(op, attribute, function.name)
                    self._functions[function.name] = graph
                found.append(self._functions[function.name])
        return found

    def all_ops(self, graph: tf.Graph) -> Iterator[tf.Operation]:
        for op in graph.get_operations():
            yield op
            for inner in self.called(op):
                yield from self.all_ops(inner)

    def has_effect(self, op: tf.Operation) -> bool:
        inner = self.called(op)
        if inner:
            return any(self.has_effect(o) for graph in inner for o in graph.get_operations())
        return _compat.is_stateful(op) and op.type not in _READS and not is_random(op)

    def needed(
        self, graph: tf.Graph, outputs: Sequence[tf.Tensor]
    ) -> tuple[list[tf.Operation], set[str]]:
        """The ops to run, in program order, and the names of the tensors that they use."""
        everything = graph.get_operations()
        used = {tensor.name for tensor in outputs}
        waiting = [*(tensor.op for tensor in outputs), *filter(self.has_effect, everything)]
        live = set()
        while waiting:
            if (op := waiting.pop()) not in live:
                live.add(op)
                used.update(tensor.name for tensor in arguments(op))
                waiting += [tensor.op for tensor in arguments(op)]

        ordered: dict[tf.Operation, None] = {}

        def add(op: tf.Operation) -> None:
            # A loop's gradient gives the loop new inputs, which come after it in the graph.
            if op not in ordered:
                for tensor in arguments(op):
                    add(tensor.op)
                ordered[op] = None

        for op in everything:
            if op in live:
                add(op)
        return list(ordered), used

    def assigned(self, graph: tf.Graph) -> set[int]:
        """The positions among the graph's inputs of the variables that it may assign."""
        origin = {tensor.name: position for position, tensor in enumerate(graph.inputs)}
        found = set()
        for op in graph.get_operations():
            sources = [origin.get(t.name) if t.dtype == tf.resource else None for t in op.inputs]
            if op.type in PASS_THROUGH or op.type in LOOPS:
                passed = zip(op.outputs, sources, strict=False)
                origin.update({out.name: source for out, source in passed if source is not None})
            if inner := self.called(op):
                skip = op.type in BRANCHES
                found |= {sources[i + skip] for g in inner for i in self.assigned(g)}
            elif sources and self.has_effect(op):
                found.add(sources[0])
        return {position for position in found if position is not None}


def is_random(op: tf.Operation) -> bool:
    """Whether `op` draws from TensorFlow's global stream."""
    return op.type in ("Multinomial", "TruncatedNormal") or op.type.startswith("Random")


def is_costly(op: tf.Operation) -> bool:
    """Return whether `op` is a convolution, or a product that sums many terms for each result."""
    if op.type not in ("MatMul", "BatchMatMulV2", "Einsum"):
        return op.type.startswith("Conv")
    # The operands have m * k and k * n values, and the result m * n.
    a, b, result = (x.shape.num_elements() or 1 for x in (*op.inputs, *op.inputs, *op.outputs)[-3:])
    return a * b > result * CHEAP_TERMS**2


def describe(op: tf.Operation) -> str:
    """An op's type, result shapes and numbers. Text may hold names, so it is left out."""
    is_numbers = op.type == "Const" and op.outputs[0].dtype != tf.string
    value = op.get_attr("value").SerializeToString(deterministic=True) if is_numbers else b""
    return f"{op.type}{[tensor.shape for tensor in op.outputs]}{zlib.crc32(value)}"


def is_sparse_guard(op: tf.Operation, branches: Sequence[tf.Graph]) -> bool:
    """Whether this is Keras's test for 0/0 when it divides a gradient's rows by a whole array.

    The branch that would spread the NaNs has shapes that depend on the data.
    """
    if not op.type.endswith("If") or op.inputs[0].op.type not in ("Any", "Squeeze"):
        return False
    kinds = [{inner.type for inner in branch.get_operations()} for branch in branches]
    return kinds[0] <= _ROW_DIVISION and {"Where", "ScatterNd", "RealDiv"} <= kinds[1]


def is_only_from(branch: tf.Graph, branches: Sequence[tf.Graph], position: int) -> bool:
    """Whether the other branches leave this output undefined."""
    others = (source(other.outputs[position]) for other in branches if other is not branch)
    return all(tensor.op.type == "FakeParam" for tensor in others)


def is_only_gathered(handle: tf.Tensor, used: Container[str]) -> bool:
    """Whether a graph uses this variable, a matrix, for nothing but some of its rows."""
    users = [op for op in handle.consumers() if op.type not in _READS or op.outputs[0].name in used]
    return all(map(takes_shard_rows, users))


def takes_shard_rows(op: tf.Operation) -> bool:
    return op.type == "ResourceGather" and SHARD_ROWS in op.name


def is_host_mark(op: tf.Operation) -> bool:
    return op.type == "Relayout" and op.get_attr("layout").decode() == HOST


def note_of(op: tf.Operation) -> Note | None:
    is_note = op.type == "Relayout" and op.get_attr("layout").startswith(b"{")
    return Note(**json.loads(op.get_attr("layout"))) if is_note else None


def axes_of(constraint: tf.Operation) -> Axes:
    axes = json.loads(constraint.get_attr("layout"))
    return tuple(tuple(axis) if isinstance(axis, list) else axis for axis in axes)


def source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def arguments(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs that the devices compute: not the text of a message, nor the host's work."""
    if op.type == "Assert":
        return op.inputs[:1]
    return () if op.type == "PrintV2" or is_host_mark(op) else op.inputs


def name_of(op: tf.Operation) -> str:
    """Return an op's name as an error message shows it."""
    return tags.without_layers(op.name)
