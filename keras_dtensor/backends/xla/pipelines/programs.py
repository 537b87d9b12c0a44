"""Emits a group of ops as a StableHLO module of its own, and compiles that for its mesh."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from .... import cluster
from ....sharding import Mesh
from ....sharding.layout import names_in
from ...blocks import Blocks
from ...protocols import Batch, Sent, Spec
from .. import _compat, arrays, constraints, debugging, hlo, settings, targets
from ..micro_batches.placements import Placement
from ..micro_batches.schedule import Schedule
from ..micro_batches.slicing import MicroBatch
from ..micro_batches.writing import Writer
from .nodes import Group, Item
from .send_recv import Dispatcher

_DTYPES = (
    *"?bBhHiIqQefdFD",
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    *(ml_dtypes.int4, ml_dtypes.uint4),
)
_NUMBER = Spec((), np.dtype("int32"))
# The attributes with which an op names functions.
_CALLEES = "callee", "decomposition", "called_computations"


class LoweredStep:
    """The uncut step's MLIR module, and what all the programs that are cut from it share."""

    def __init__(
        self,
        lowered: jax.stages.Lowered,
        batch: Batch,
        dispatcher: Dispatcher,
        blocks: Blocks,
    ) -> None:
        self.module, self.batch, self.dispatcher = lowered.compiler_ir(), batch, dispatcher
        self.blocks = blocks
        self.callbacks = _compat.host_callbacks(lowered)
        self.functions = ir.SymbolTable(self.module.operation)
        every = (view.operation for view in self.module.body.operations)
        self.meshes = [op for op in every if op.name == "sdy.mesh"]
        with self.module.context:
            self._dtypes = {str(mlir.dtype_to_ir_type(np.dtype(x))): np.dtype(x) for x in _DTYPES}
        # One module for each digest, and the programs for each module, mesh and set of donations.
        self.modules: dict[str, StageModule] = {}
        self.programs: dict[Hashable, list[StageProgram]] = {}
        # For devices that only compile, stages with the same ops share one program.
        self.alike: dict[object, jax.stages.Compiled] = {}

    def spec(self, kind: Any) -> Spec:
        """Return the shape and the NumPy dtype of an MLIR tensor type."""
        return Spec(tuple(kind.shape), self._dtypes[str(kind.element_type)])

    def can_pass(self, kind: Any) -> bool:
        """Whether a value of this MLIR type can go from one program to another."""
        is_array = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
        return is_array and str(kind.element_type) in self._dtypes


class StageModule:
    """The StableHLO module of one group, for micro-batches of `taken` chunks.

    The main function takes a token, the number of the first chunk, the inputs and the accumulators.
    It gives a token, the outputs and the new accumulators. `totals` has the accumulators'
    placements.
    """

    def __init__(
        self,
        step: LoweredStep,
        schedule: Schedule,
        group: Group,
        taken: int,
        totals: Mapping[Item, Placement],
    ) -> None:
        self._step, self._module, self.group = step, ir.Module.create(), group
        micro_batch, number = (
            MicroBatch(schedule.cut.chunks, taken, None),
            mlir.dtype_to_ir_type(_NUMBER.dtype),
        )
        token = ir.RankedTensorType.get([], number)
        inputs, outputs, sums = (
            [type_of(item, micro_batch, totals) for item in items]
            for items in (group.inputs, group.outputs, group.totals)
        )
        self.inputs, self.outputs = (list(map(step.spec, x + sums)) for x in (inputs, outputs))
        with ir.InsertionPoint(self._module.body):
            for mesh in step.meshes:
                mesh.clone()
            main = func.FuncOp("main", ([token, token, *inputs, *sums], [token, *outputs, *sums]))
        with ir.InsertionPoint(main.add_entry_block()):
            start, first, *given = main.arguments
            micro_batch = micro_batch._replace(first=first)
            made = {
                (item.value, item.placement): (
                    stablehlo.convert(item.value.type, x) if item in totals else x
                )
                for item, x in zip(group.inputs, given, strict=False)
            }
            writer = Writer(schedule, micro_batch, made)
            steps = dict.fromkeys((node.op, node.split) for node in group.nodes if node.op)
            for is_idle, own in itertools.groupby(steps, lambda one: one[0] in group.idle):
                if not is_idle:
                    writer.run(own)
                    continue
                for op, split in own:
                    given_one = writer.get(op.inputs[0], split.inputs[0])
                    made[op.outputs[0], split.outputs[0]] = given_one
            results = [writer.get(item.value, item.placement) for item in group.outputs]
            for item, total in zip(group.totals, given[len(inputs) :], strict=True):
                results.append(
                    micro_batch.joined(total, writer.get(item.value, totals[item]), totals[item])
                )
            func.ReturnOp([stablehlo.add(start, first), *results])
        self._add_callees(main, set())

    def _add_callees(self, function: Any, added: set[str]) -> None:
        """Copy in the functions that are still called, as from inside a reduction or a sort."""
        found: list[str] = []

        def visit(op: Any) -> Any:
            if op.name in ("func.call", "stablehlo.composite", "stablehlo.custom_call"):
                for named in (op.attributes[name] for name in _CALLEES if name in op.attributes):
                    found.extend(
                        x.value for x in (named if isinstance(named, ir.ArrayAttr) else [named])
                    )
            return ir.WalkResult.ADVANCE

        function.operation.walk(visit)
        for name in found:
            if name not in added:
                added.add(name)
                callee = self._step.functions[name].clone(ir.InsertionPoint(self._module.body))
                self._add_callees(callee, added)

    def code(self) -> bytes:
        self._module.operation.write_bytecode(buffer := io.BytesIO())
        return buffer.getvalue()

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the ops with their types and constants, and without their layers' tags."""
        text = self._module.operation.get_asm(assume_verified=True)
        return hashlib.sha256(text.encode()).hexdigest()


def type_of(item: Item, micro_batch: MicroBatch, totals: Mapping[Item, Placement]) -> Any:
    """Return the MLIR type of an item as a program's input or output."""
    if item in totals:
        return MicroBatch.total_type(item.value, totals[item])
    return micro_batch.type_of(item.value, item.placement)


def is_here(mesh: Mesh) -> bool:
    """Whether this process has a device of `mesh`."""
    return cluster.rank() in arrays.owners(mesh)


def _splits(sharding: jax.sharding.Sharding | None, mesh: Mesh) -> Hashable:
    """Return a key for a sharding that depends neither on its devices nor on how it is spelled."""
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return sharding
    pairs = enumerate(sharding.spec)
    return tuple((d, name) for d, axis in pairs for name in names_in(axis) if mesh.shape[name] > 1)


class StageProgram:
    """One group's compiled program. The last `totals` of its inputs and outputs are accumulators.

    An output whose sharding is None gets the compiler's choice. The inputs at the positions
    `donated` are donated, and so are the accumulators.
    """

    def __init__(
        self,
        step: LoweredStep,
        module: StageModule,
        mesh: Mesh,
        inputs: Sequence[jax.sharding.Sharding],
        outputs: Sequence[jax.sharding.Sharding | None],
        donated: Collection[int],
        totals: int,
        name: str,
    ) -> None:
        self._name = name
        self._mesh, self._dispatcher, self._on = mesh, step.dispatcher, arrays.sharding(mesh, ())
        self.donated = {*donated, *range(len(inputs) - totals, len(inputs))}
        pairs = zip(module.inputs, inputs, strict=True)
        self.inputs = [jax.ShapeDtypeStruct(*spec, sharding=to) for spec, to in pairs]
        self._totals = self.inputs[len(inputs) - totals :]
        key = None
        if targets.current.get():
            specs = tuple(_splits(x, mesh) for x in (*inputs, *outputs))
            key = module.digest, mesh.sizes, specs, frozenset(self.donated)
        self.is_copy = key in step.alike
        self.compiled = step.alike.get(key) or self._compile(step, module, outputs)
        if key:
            step.alike[key] = self.compiled
        self.outputs = [
            jax.ShapeDtypeStruct(*spec, sharding=to or self._here(chosen))
            for spec, to, chosen in zip(
                module.outputs, outputs, self.compiled.output_shardings[1:], strict=True
            )
        ]
        self._first = functools.cache(self._number)

    def _compile(
        self,
        step: LoweredStep,
        module: StageModule,
        outputs: Sequence[jax.sharding.Sharding | None],
    ) -> jax.stages.Compiled:
        code, results = module.code(), [_NUMBER, *module.outputs]

        def program(*inputs: jax.Array) -> list[jax.Array]:
            return list(_compat.call_stablehlo(code, inputs, results, step.callbacks))

        program.__name__ = self._name  # a profiler's trace tells the programs apart by it
        number = jax.ShapeDtypeStruct(*_NUMBER, sharding=self._on)
        lowered = jax.jit(
            program,
            donate_argnums=[2 + position for position in sorted(self.donated)],
            out_shardings=[self._on, *outputs],
            keep_unused=True,
        ).lower(number, number, *self.inputs)
        batch = dataclasses.replace(step.batch, mesh=self._mesh)
        constraints.apply(lowered, batch, self.inputs)
        return settings.compiled(lowered, batch)

    def has_layouts(
        self,
        inputs: Sequence[jax.sharding.Sharding],
        outputs: Sequence[jax.sharding.Sharding | None],
    ) -> bool:
        """Whether the program takes and gives its arrays so. An output with None may be any way."""
        pairs = zip([*self.inputs, *self.outputs], [*inputs, *outputs], strict=True)
        return all(to is None or x.sharding.is_equivalent_to(to, x.ndim) for x, to in pairs)

    def _here(self, chosen: jax.sharding.Sharding) -> jax.sharding.Sharding:
        """Move a sharding to this program's mesh, if it was compiled for another stage's."""
        return self._on.update(spec=chosen.spec) if self.is_copy else chosen

    def _number(self, first: int) -> jax.Array:
        own = [self._dispatcher.filled(_NUMBER, d, first) for d in self._on.addressable_devices]
        return jax.make_array_from_single_device_arrays((), self._on, own)

    @functools.cached_property
    def _zeros(self) -> Any:
        kinds = self._totals
        return jax.jit(
            lambda token: [token + 1, *(jnp.zeros(x.shape, x.dtype) for x in kinds)],
            out_shardings=[self._on, *(x.sharding for x in kinds)],
        )

    def run(self, first: int, inputs: list[jax.Array]) -> list[jax.Array]:
        """Start the program on the micro-batch whose first chunk is `first`.

        The first micro-batch leaves the accumulators out of `inputs`, and they start at zero.
        """
        if debugging.forbidden():
            inputs = [jnp.copy(x) if n in self.donated else x for n, x in enumerate(inputs)]
        with debugging.unchecked():
            if len(inputs) < len(self.inputs):
                inputs = inputs + self._dispatcher.run(self._zeros, self._on)
            return self._dispatcher.run(self.compiled, self._on, self._first(first), *inputs)

    @functools.cached_property
    def text(self) -> str:
        return self.compiled.as_text() or ""

    @property
    def name(self) -> str:
        """The name that the program's text and a profiler's trace give it."""
        return f"jit_{self._name}"

    def sent(self) -> list[Sent]:
        return list(hlo.collectives(self.text, self._mesh))
