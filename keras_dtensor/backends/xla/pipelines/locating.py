"""Decides on which mesh each op of a lowered step runs.

Any choice gives the same numbers. An op with a layer's tag runs on that layer's mesh, and another
op runs where its largest input lies, so weights stay and the smallest values move. A cheap op may
get no mesh and "float": each program that needs its result recomputes it. That suits masks, casts
and broadcasts.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ....sharding import Mesh
from ....sharding.sites import Devices
from ... import staging
from ...passes import tags
from ..constraints import CONSTRAINT_TARGET
from ..debugging import ON_ONE_DEVICE
from ..micro_batches.reading import BARRIER, BRANCHES, WHILE, Block, Op, Value
from ..micro_batches.slicing import integer

# Random bits are made of the first two.
_COSTLY = "xor", "rng_bit_generator", "scatter", "sort"


class Origin(NamedTuple):
    """Where a value lies, or for a floating value, where the largest array behind it lies.

    An op without a tag follows the input whose origin is greatest by the first three fields.
    """

    bytes: int
    # Whether the value is a weight or a slot, or floats and is computed from those alone.
    is_stored: bool
    # How often the data has changed meshes on its way here.
    hops: int
    mesh: Mesh


def bytes_of(value: Value) -> int:
    return value.size * getattr(getattr(value.type, "element_type", None), "width", 8) // 8


class Locations:
    """The `meshes` of a block's ops, and the `origins` of its values.

    The argument `origins` has those of the block's arguments, and `batch` lists the arguments that
    vary as a batch does. In the attribute `block`, each branch that spans several meshes is
    inlined. `loops` are the loops that span several meshes, which the host drives. `blocks` has
    the block of each layer's call, if the step is to be cut by blocks too.
    """

    def __init__(
        self,
        block: Block,
        origins: Mapping[Value, Origin],
        batch: Sequence[Value],
        stages: staging.Staging,
        blocks: Mapping[int, int],
    ) -> None:
        self.blocks = blocks
        self.origins, self.from_batch = dict(origins), set(batch)
        self.meshes: dict[Op, Mesh] = {}
        self.loops: set[Op] = set()
        self._stages = stages
        self._same: dict[Value, Value] = {}
        self.block = Block(block.arguments, [], [])
        self._add_all(block.ops)
        self.block.results = [self._same.get(x, x) for x in block.results]

    def mesh_near(self, value: Value) -> Mesh:
        """Return the mesh on which a value is cheapest to get."""
        return self.origins[value].mesh if value in self.origins else self._stages.first

    def block_of(self, op: Op) -> int | None:
        """Return the block in which an op was traced, or of which it is the gradient."""
        call = tags.read_call(scope_of(op))
        return None if call is None else self.blocks.get(call)

    def moves(self, op: Op) -> bool:
        """Whether any of the op's arrays must be sent to another mesh. Scalars don't count."""
        meshes = {self.origins[x].mesh for x in (*op.inputs, *op.outputs) if self._is_array(x)}
        return len(meshes) > 1

    def _is_array(self, value: Value) -> bool:
        return value in self.origins and self.origins[value].bytes > 8

    def _add_all(self, ops: Sequence[Op]) -> None:
        for op in ops:
            op.inputs = [self._same.get(x, x) for x in op.inputs]
            if op.name in BRANCHES and (self._spans(op) or self._updates_blocks(op)):
                self._open(op)
            else:
                self._add(op)

    def _add(self, op: Op) -> None:
        """Append an op to the block, and give it a mesh unless it floats."""
        self.block.ops.append(op)
        given = [self.origins[x] for x in op.inputs if x in self.origins]
        main = _main(given)
        of_batch = op.has_effect or not self.from_batch.isdisjoint(op.inputs)
        if of_batch:
            self.from_batch.update(op.outputs)
        if op.name == WHILE and self._spans(op):
            inside = {tag for block in op.blocks for inner in block.ops for tag in _tags(inner)}
            if len(inside) > 1 and not self._stages.is_pipelined:
                raise staging.spanning_loop()
            self.loops.add(op)
            for value, start in zip(op.outputs, op.inputs, strict=False):
                self.origins[value] = Origin(bytes_of(value), False, 0, self.mesh_near(start))
            self.from_batch.update(op.outputs)
        elif not self._floats(op, given, of_batch):
            tag = next(_tags(op), None) if self._stages.has_tags else None
            mesh = (
                self._stages.mesh_of(tag)
                if tag is not None
                else main.mesh
                if main
                else self._stages.first
            )
            self.meshes[op] = mesh
            hops = max((x.hops + (x.mesh != mesh) for x in given if not x.is_stored), default=0)
            self.origins |= {x: Origin(bytes_of(x), False, hops, mesh) for x in op.outputs}
        elif main:
            self.origins |= dict.fromkeys(op.outputs, main)

    def _spans(self, op: Op) -> bool:
        """Whether a loop or a branch holds the work of more than one mesh."""
        if not self._stages.has_tags:
            return False
        found = {self._stages.mesh_of(tag) for tag in set(_tags(op))}
        if tags.read(scope_of(op)) is None:
            given = (self.origins.get(x) for x in op.inputs)
            found |= {origin.mesh for origin in given if origin and origin.is_stored}
        return len(found) > 1

    def _updates_blocks(self, op: Op) -> bool:
        """Whether a branch is an update of many weights, such as loss scaling may skip.

        All its cases may then run, since they are cheap.
        """
        if not self.blocks or op.has_effect or op.has_product or self.block_of(op) is not None:
            return False
        return len(op.outputs) >= len(set(self.blocks.values())) and _is_harmless(op)

    def _open(self, op: Op) -> None:
        """Inline a branch: all its cases run, and a `select` picks each result on its own mesh."""
        if op.has_effect:
            warnings.warn(
                "Prints are left out of a branch that holds several stages' work. To see them, "
                f"{ON_ONE_DEVICE}.",
                stacklevel=2,
            )
        for block in op.blocks:
            self._same.update(zip(block.arguments, op.inputs[1:], strict=True))
            self._add_all([inner for inner in block.ops if inner.outputs])
        *others, chosen = ([self._same.get(x, x) for x in block.results] for block in op.blocks)
        with ir.InsertionPoint(op.native):  # these are only patterns, for the writer to copy
            for number, results in enumerate(others):
                native, taken = op.native.operands[0], op.inputs[0]
                if op.name == "case":
                    equal = stablehlo.ComparisonDirectionAttr.get("EQ")
                    case = self._made(op, constant := integer(number), [])
                    native = stablehlo.compare(native, constant, equal)
                    taken = self._made(op, native, [taken, case])
                chosen = [
                    x if x is y else self._made(op, stablehlo.select(native, z, z), [taken, x, y])
                    for x, y, z in zip(results, chosen, op.native.results, strict=True)
                ]
        self._same.update(zip(op.outputs, chosen, strict=True))

    def _made(self, beside: Op, native: ir.Value, inputs: list[Value]) -> Value:
        """Add an op that `_open` has made for the branch `beside`, and return its result."""
        operation = native.owner.operation
        op = Op(operation, operation.name.removeprefix("stablehlo."), beside.location, inputs)
        op.outputs = [Value(native.type, tuple(native.type.shape), op)]
        self._add(op)
        return op.outputs[0]

    def _floats(self, op: Op, given: Sequence[Origin], of_batch: bool) -> bool:
        """Whether each program that needs the op's results should compute them itself."""
        if op.has_effect or op.name == "rng":  # which would draw other values each time
            return False
        are_arrays = all(isinstance(x.type, ir.RankedTensorType) for x in op.outputs)
        if op.name == BARRIER or not are_arrays:
            return True
        # These and a block's loops are not worth making again in another of its programs.
        if self.blocks and (op.name in _COSTLY or op.blocks) and self.block_of(op) is not None:
            return False
        # Blocks would differ in which part of a stack, such as of their losses, each takes.
        is_part = op.name == "slice" and not any(origin.is_stored for origin in given)
        if self.blocks and is_part and self.block_of(op) is None:
            return False
        # Without a pipeline to keep busy, an op runs where the user placed it.
        if not self._stages.is_pipelined and (of_batch or given) and any(_tags(op)):
            return False
        if of_batch and (op.has_product or any(origin.is_stored for origin in given)):
            return False
        size, main = max(x.size for x in op.outputs), _main(given)
        shrinks = size < max((x.size for x in op.inputs), default=0)
        if main is None:  # each micro-batch would add the whole batch up again
            return not (of_batch and shrinks and size == 1)
        if main.is_stored:
            return not (shrinks and op.name != "slice")
        return not op.blocks and max(map(bytes_of, op.outputs)) > main.bytes


def scope_of(op: Op) -> str:
    """Return a text that has the op's name scope. A whole location, with its frames, is slow."""
    location, names = op.location, []
    while isinstance(location, ir.NameLoc):
        names.append(location.name_str)
        location = location.child_loc
    return " ".join(names) if names else str(location)


def _is_harmless(op: Op) -> bool:
    """Whether an op ends, and raises nothing, whatever its inputs are."""
    is_foreign = op.native.name.endswith("custom_call") and op.name != CONSTRAINT_TARGET
    inside = (inner for block in op.blocks for inner in block.ops)
    return op.name != WHILE and not is_foreign and all(map(_is_harmless, inside))


def _main(origins: Sequence[Origin]) -> Origin | None:
    return max(origins, key=lambda origin: origin[:3], default=None)


def _tags(op: Op) -> Iterator[Devices]:
    """Yield the devices in an op's own tag, and then in the tags of the ops inside it."""
    if (tag := tags.read(scope_of(op))) is not None:
        yield tag
    for block in op.blocks:
        for inner in block.ops:
            yield from _tags(inner)
