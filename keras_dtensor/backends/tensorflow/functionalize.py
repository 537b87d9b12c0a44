"""Rebuilds a traced graph, op by op, as a pure function of its variables' values.

On the way, calls are inlined, small constants are folded, random ops join the shared stream, and
the errors that TensorFlow raises at run time become a fault code: XLA would ignore them, and
under DTensor one failing device breaks every later collective.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...sharding import Axes, EngineError
from ..aliases import Function, Tensor
from ..passes import placeholders, remat, tags
from ..passes.graph import Note
from . import _compat, graphs, rules
from .graphs import Graphs
from .rules import FAULT, STREAM, constant

FOLDED_SIZE = 1024


class Handle:
    """A variable's handle; the value is in `Functionalizer.state`."""

    def __init__(self, key: int) -> None:
        self.key = key


class Functionalizer:
    """Rewrites a graph with variables into a pure function of their values.

    Engines subclass this to say how a sharding constraint, and any other op, is written.
    """

    engine: str
    # Names for loops and branches. DTensor names its functions after them, so none is used twice.
    flow_names = map("flow{}".format, itertools.count())

    def __init__(
        self, known: Graphs, state: dict[Hashable, Tensor], from_host: dict[str, Tensor]
    ) -> None:
        self.state = {**state, FAULT: tf.constant(0)}
        # Fault code n stands for `faults[n - 1]`.
        self.faults: list[str] = []
        self._graphs = known
        self._from_host = from_host

    def constrain(self, tensor: tf.Tensor, axes: Axes) -> tf.Tensor:
        return _compat.mark(tensor, json.dumps(axes))

    def note(self, tensor: tf.Tensor, text: str) -> tf.Tensor:
        placeholders.refuse(Note(**json.loads(text)))
        return tensor

    def recomputes(self, ops: Sequence[tf.Operation]) -> bool:
        """Whether there are marks among `ops`, or in the functions that they call."""
        calls = (self._graphs.called(op)[0] for op in ops if op.type in graphs.CALLS)
        return any(map(graphs.note_of, ops)) or any(
            self.recomputes(graph.get_operations()) for graph in calls
        )

    def barrier(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Pass tensors through an optimisation barrier for `remat.run`.

        The gradient comes first.
        """
        raise NotImplementedError

    def carried(
        self, tensors: Sequence[Tensor], like: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """Tensors as they enter or leave a loop or a branch, laid out as `like` are."""
        return list(tensors)

    def copy(self, op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = _compat.copy_op(op, inputs)
        for old, new in zip(op.outputs, results, strict=True):
            new.set_shape(old.shape)
            if old.dtype == tf.variant:
                _compat.copy_handle_data(old, new)
        return results

    def require(self, holds: tf.Tensor, message: str) -> None:
        known = constant(holds)
        if known is None or not np.all(known):
            self.faults.append(message)
            holds = holds if holds.shape.rank == 0 else tf.reduce_all(holds)
            failed = tf.where(holds, 0, len(self.faults))
            self.state[FAULT] = tf.where(self.state[FAULT] > 0, self.state[FAULT], failed)

    def keep_if_faulty(self, old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
        faulty = self.state[FAULT] > 0
        return [tf.where(faulty, *pair) for pair in zip(old, new, strict=True)]

    def idle_if_faulty(self, ids: tf.Tensor) -> tf.Tensor:
        sound = tf.cast(tf.equal(self.state[FAULT], 0), ids.dtype)
        return (ids + 1) * sound - 1

    def refuse(self, op: tf.Operation, reason: str) -> EngineError:
        name = graphs.name_of(op)
        return EngineError(f"the {self.engine} engine can't run {op.type} ({name}): {reason}")

    def run(
        self, graph: tf.Graph, inputs: Sequence[Tensor], wanted: Sequence[bool] | None = None
    ) -> list[Tensor]:
        """The graph's outputs, or None for those not `wanted`."""
        wanted = wanted or [True] * len(graph.outputs)
        outputs = [tensor for tensor, want in zip(graph.outputs, wanted, strict=True) if want]
        ops, used = self._graphs.needed(graph, outputs)
        values = {t.name: value for t, value in zip(graph.inputs, inputs, strict=True)}
        ops = [op for op in ops if not (op.outputs and op.outputs[0].name in values)]
        self.run_ops(ops, values, used)
        return [
            values[t.name] if want else None for t, want in zip(graph.outputs, wanted, strict=True)
        ]

    def run_ops(
        self, ops: Sequence[tf.Operation], values: dict[Hashable, Tensor], used: set[Any]
    ) -> None:
        """Add the ops' results to `values`, by name. Only those `used` need be made."""
        if self.recomputes(ops):
            keys: dict[str, Hashable] = {}
            steps, in_turn = list(self._inlined(ops, used, keys, "")), self.engine == "xla"
            remat.run(steps, values, lambda run, given: run(given), self._behind_barrier, in_turn)
            values.update({name: values[key] for name, key in keys.items()})
            return
        for op in ops:
            given = [values[tensor.name] for tensor in graphs.arguments(op)]
            results = self._apply(op, given, [tensor.name in used for tensor in op.outputs])
            values.update(zip((tensor.name for tensor in op.outputs), results, strict=True))

    def _inlined(
        self, ops: Sequence[tf.Operation], used: set[Any], keys: dict[str, Hashable], scope: str
    ) -> Iterator[remat.Op]:
        """The ops for `remat.run`, with a called function's own in place of the call.

        `keys` has those of a called function's tensors, and gains those of each call's results.
        `scope` has the names of the calls around the ops.
        """
        for op in ops:
            inputs, outputs = (
                [keys.get(tensor.name, tensor.name) for tensor in side]
                for side in (graphs.arguments(op), op.outputs)
            )
            wanted = [tensor.name in used for tensor in op.outputs]
            if op.type not in graphs.CALLS:
                is_flow = op.type in (*graphs.LOOPS, *graphs.BRANCHES)
                run = functools.partial(self._apply_in, tags.only(scope), op, wanted)
                pure = not is_flow and not _compat.is_stateful(op)
                yield remat.Op(
                    run, inputs, outputs, pure, graphs.note_of(op), None, graphs.is_costly(op)
                )
                continue
            (body,) = self._graphs.called(op)
            results = list(itertools.compress(body.outputs, wanted))
            inner, its_used = self._graphs.needed(body, results)
            given = {tensor.name: key for tensor, key in zip(body.inputs, inputs, strict=True)}
            inner = [x for x in inner if not (x.outputs and x.outputs[0].name in given)]
            own = given | {tensor.name: object() for x in inner for tensor in x.outputs}
            yield from self._inlined(inner, its_used, own, f"{scope}/{op.name}")
            pairs = zip(itertools.compress(op.outputs, wanted), results, strict=True)
            keys.update({outer.name: own[result.name] for outer, result in pairs})

    def _apply_in(
        self, scope: str, op: tf.Operation, wanted: list[bool], inputs: list[Tensor]
    ) -> Sequence[Tensor]:
        if not scope:
            return self._apply(op, inputs, wanted)
        with tf.compat.v1.get_default_graph().name_scope(scope):
            return self._apply(op, inputs, wanted)

    def _behind_barrier(self, values: list[Tensor]) -> list[Tensor]:
        """Pass values through a barrier, but for constants and integers, which shapes may need."""
        positions = [
            position
            for position, x in enumerate(values)
            if tf.is_symbolic_tensor(x) and x.dtype.is_floating and x.shape.is_fully_defined()
        ]
        if positions[:1] != [0]:
            return values
        hidden = dict(zip(positions, self.barrier([values[p] for p in positions]), strict=True))
        return [hidden.get(position, value) for position, value in enumerate(values)]

    def _apply(
        self, op: tf.Operation, inputs: list[Tensor], wanted: list[bool]
    ) -> Sequence[Tensor]:
        if op.type in graphs.PASS_THROUGH:
            return inputs
        if op.type in graphs.CALLS:
            return self.run(self._graphs.called(op)[0], inputs, wanted)
        if op.type in graphs.BRANCHES:
            return self._branch(op, inputs, wanted)
        if op.type in graphs.LOOPS:
            return self._loop(op, inputs)
        if (folded := _fold(op, inputs)) is not None:
            return folded
        inputs = [lift(value) for value in inputs]
        if op.type == "Relayout":
            return [self._marked(op, inputs)]
        if op.type == "RelayoutLike":  # the gradient of a mark on a gradient
            return inputs[:1]
        if op.type == "PrintV2":
            warnings.warn("tf.print is left out of a distributed step.", stacklevel=2)
            return []
        if (rule := rules.RULES.get(op.type)) is not None:
            results = rule(self, op, *inputs)
            return results if isinstance(results, list) else [results]
        if any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs)):
            raise self.refuse(
                op,
                "strings can't go on a mesh. Process them in a layer without weights, which "
                "then runs on the host, or in the input pipeline.",
            )
        if _compat.is_stateful(op) or any(tensor.dtype == tf.resource for tensor in op.inputs):
            raise self.refuse(
                op,
                "it has state or effects outside the model's variables. Move it to the input "
                "pipeline or to a callback.",
            )
        return self.copy(op, inputs)

    def _marked(self, op: tf.Operation, inputs: list[Tensor]) -> Tensor:
        if graphs.is_host_mark(op):
            if op.outputs[0].name not in self._from_host:
                raise self.refuse(op, "a lookup or string layer is called inside a loop or branch.")
            return self._from_host[op.outputs[0].name]
        if graphs.note_of(op):
            return self.note(inputs[0], op.get_attr("layout").decode())
        if not inputs[0].shape.is_fully_defined():
            return inputs[0]
        return self.constrain(inputs[0], graphs.axes_of(op))

    def _changed(self, inner: Sequence[tf.Graph], inputs: Sequence[Tensor]) -> list[Hashable]:
        """The keys of the state that these graphs may change."""
        positions = sorted({i for graph in inner for i in self._graphs.assigned(graph)})
        keys = [inputs[position].key for position in positions]
        return list(dict.fromkeys([*keys, *(key for key in (FAULT, STREAM) if key in self.state)]))

    def _branch(
        self, op: tf.Operation, inputs: list[Tensor], wanted: list[bool]
    ) -> Sequence[Tensor]:
        selector, *inputs = inputs
        branches = self._graphs.called(op)
        if op.type.endswith("If"):
            selector = tf.cast(selector, tf.bool) if selector.dtype != tf.bool else selector
        if (known := constant(selector)) is not None:
            index = int(known) if 0 <= int(known) < len(branches) else -1
            return self.run(branches[index], inputs, wanted)
        if graphs.is_sparse_guard(op, branches):
            self.require(
                tf.logical_not(selector),
                "an optimizer divided an embedding's gradient by zero or NaN in "
                f"{graphs.name_of(op)}.",
            )
            return self.run(branches[0], inputs, wanted)
        keys, before = self._changed(branches, inputs), dict(self.state)
        like = self.carried([before[key] for key in keys])
        # Those that a branch keeps for its own gradient, which may need them as shapes or axes.
        constants: dict[int, Tensor] = {}

        def run(branch: tf.Graph) -> list[Tensor]:
            self.state = dict(before)
            made = self.run(branch, inputs, wanted)
            for position, x in enumerate(made):
                if hasattr(x, "numpy") and graphs.is_only_from(branch, branches, position):
                    constants[position] = x
            outputs = [lift(x) for x in made if x is not None]
            results = [*(self.state[key] for key in keys), *outputs]
            like.extend(self.carried(results[len(like) :]))  # the first branch sets the layouts
            return self.carried(results, like)

        def choose(index: int) -> list[Tensor]:
            if index == len(branches) - 1:
                return run(branches[index])
            taken = tf.logical_not(selector) if selector.dtype == tf.bool else selector == index
            self.carried([])
            results = self._either(
                op, inputs, taken, lambda: run(branches[index]), lambda: choose(index + 1)
            )
            return self.carried(results, like)

        supply = iter(choose(0))
        self.state = before | {key: next(supply) for key in keys}
        results = [next(supply) if want else None for want in wanted]
        return [constants.get(position, x) for position, x in enumerate(results)]

    def _either(
        self,
        op: tf.Operation,
        inputs: Sequence[Tensor],
        taken: Tensor,
        this: Function,
        other: Function,
    ) -> list[Tensor]:
        return tf.cond(taken, this, other, name=next(self.flow_names))

    def _loop(self, op: tf.Operation, inputs: list[Tensor]) -> Sequence[Tensor]:
        test, body = self._graphs.called(op)
        keys, before = self._changed([test, body], inputs), dict(self.state)
        # What the body only passes on stays outside, where it may be a constant or a handle.
        moving = [
            i for i in range(len(inputs)) if graphs.source(body.outputs[i]) is not body.inputs[i]
        ]
        wanted = [i in moving for i in range(len(inputs))]

        def carry_of(values: Sequence[Tensor]) -> list[Tensor]:
            return [*(self.state[key] for key in keys), *(lift(values[i]) for i in moving)]

        start = self.carried(carry_of(inputs))
        shapes = [x.shape for x in start[: len(keys)]] + [op.outputs[i].shape for i in moving]

        changed: set[Hashable] = set()

        def enter(carry: Sequence[Tensor]) -> list[Tensor]:
            carry = self.carried(carry, start)
            self.state = before | dict(zip(keys, carry, strict=False))
            current = dict(zip(moving, carry[len(keys) :], strict=True))
            return [current.get(i, value) for i, value in enumerate(inputs)]

        def goes_on(*carry: Tensor) -> Tensor:
            return self.carried([lift(self.run(test, enter(carry))[0])])[0]

        def step(*carry: Tensor) -> list[Tensor]:
            given = enter(carry)
            entered, values = dict(self.state), self.run(body, given, wanted)
            changed.update(key for key in keys if self.state[key] is not entered[key])
            # TensorFlow's compiler fails on a constant that passes unchanged through two loops.
            self.state[FAULT] = tf.maximum(self.state[FAULT], 0)
            results = self.carried(carry_of(values), start)
            for result, shape in zip(results, shapes, strict=True):
                result.set_shape(shape)
            return results

        results = enter(
            tf.while_loop(goes_on, step, start, shape_invariants=shapes, name=next(self.flow_names))
        )
        # Or these would seem to depend on the number of turns, which micro-batches may not share.
        self.state |= {key: before[key] for key in keys if key not in changed}
        return results


def lift(value: Tensor) -> Tensor:
    """A folded constant as an op of the current graph, which would otherwise take it as input."""
    return tf.constant(value.numpy(), value.dtype) if hasattr(value, "numpy") else value


def _fold(op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Compute small results of constants now: both engines need shapes and axes to be known."""
    raw = getattr(tf.raw_ops, op.type, None)
    if raw is None or op.type.startswith(("Xla", "Stateless", "Fake", "Relayout")):
        return None
    if _compat.is_stateful(op) or not all(hasattr(x, "numpy") for x in inputs):
        return None
    for tensor in op.outputs:
        if not tensor.dtype.is_numpy_compatible or (tensor.shape.num_elements() or 0) > FOLDED_SIZE:
            return None
    supply, arguments = iter(inputs), []
    for argument in op.op_def.input_arg:
        if argument.number_attr:
            arguments.append([next(supply) for _ in range(op.get_attr(argument.number_attr))])
        else:
            arguments.append(list(supply) if argument.type_list_attr else next(supply))
    names = _parameters(raw)
    attributes = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    with tf.init_scope(), tf.device("CPU:0"):
        if op.type == "Const":
            return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
        results = raw(**dict(zip(names, arguments, strict=False)), **attributes)
    results = tf.nest.flatten(results)
    return results if all(r.shape.num_elements() <= FOLDED_SIZE for r in results) else None


@functools.cache
def _parameters(raw: Function) -> list[str]:
    return list(inspect.signature(raw).parameters)
