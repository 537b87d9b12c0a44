"""Cuts each group of a step by the model's blocks, and says whether that is worth doing.

A block is treated as a virtual stage that happens to share its mesh. Its forward pass becomes one
program, and its backward pass another. The update of its weights joins the backward pass, unless
it waits for all the gradients, as with clipping by the global norm. Then it is a third program.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....sharding import Mesh
from ...cuts import Cut
from ...passes import tags
from .. import arrays
from ..micro_batches.reading import Op
from .locating import Locations, bytes_of, scope_of
from .nodes import NO_BLOCK, Group, Item, Node, levels_of

# Sharing must spare the compiler this many ops, which is a second or two, and this share of them.
LEAST_OPS, LEAST_SHARE = 2000, 0.25
# A block's program must run for this long on average, or the devices would wait for the host.
LEAST_SECONDS = 3e-4
# A rough time for each op, and for each byte that it reads or writes before any fusion.
_ON_CPUS, _ON_ACCELERATORS = (1.5e-6, 5e-11), (0.0, 3e-13)
# State of fewer bytes is not updated in place. So what the forward pass changes, such as a seed or
# a moving average, is still there if a later program can't be started.
LEAST_DONATED = 2**16


class LittleToShare(Exception):
    """Cutting this step by blocks would cost more than it saves."""


def assign(nodes: Sequence[Node], makers: Mapping[Item, Node], locations: Locations) -> None:
    """Set the block of each node that does not float.

    An op outside the blocks' calls, such as the optimizer's, follows the latest array that it
    reads. An op on scalars alone stays in a block only if they all come from there.
    """
    for node in nodes:
        if not node.mesh:
            continue
        block = locations.block_of(node.op) if node.op else None
        if block is not None:
            node.block = block
        elif large := [x for x in node.dependencies if any(y.value.size > 1 for y in x.outputs)]:
            node.block = max(large, key=lambda other: other.number).block
        elif len(own := {other.block for other in node.dependencies}) == 1:
            node.block = own.pop()


def parts(group: Group) -> list[Group]:
    """Cut a group by its nodes' blocks. Parts in a row that are not repeated stay together."""
    if not isinstance(group.mesh, Mesh):
        return [group]
    levels = levels_of(group.nodes, lambda node: node.block, sends_scalars_early=True)
    nodes = sorted(group.nodes, key=lambda node: (levels[node], node.block))
    runs = itertools.groupby(nodes, lambda x: (levels[x], x.block) if x.block >= 0 else None)
    found: list[Group] = []
    for key, own in runs:
        part = Group(group.section, group.micro_batch, group.level, group.mesh, len(found))
        part.block, part.nodes = key[1] if key else NO_BLOCK, list(own)
        found.append(part)
    return found


def require_arrays(groups: Sequence[Group], can_pass: Callable[[Any], bool]) -> None:
    """Raise `LittleToShare` if a cut falls on a value that no program can give to another."""
    passed = {x.value.type for group in groups for x in (*group.outputs, *group.totals)}
    if not all(map(can_pass, passed)):
        raise LittleToShare


def require_work(groups: Sequence[Group], cut: Cut) -> None:
    """Raise `LittleToShare` if the blocks' programs would be too short."""
    repeated = [group for group in groups if group.block >= 0]
    per_op, per_byte = _ON_CPUS if arrays.devices()[0].platform == "cpu" else _ON_ACCELERATORS
    seconds, share = 0.0, cut.step / cut.chunks
    for group in repeated:
        assert isinstance(group.mesh, Mesh)
        items = (x for node in group.nodes for x in (*node.inputs, *node.outputs))
        moved = sum(bytes_of(x.value) * (share if x.placement else 1) for x in items)
        seconds += per_op * len(group.nodes) + per_byte * moved / group.mesh.size
        if seconds >= LEAST_SECONDS * len(repeated):
            return
    raise LittleToShare


def require_alike(digests: Mapping[Group, str]) -> None:
    """Raise `LittleToShare` unless the groups that have an earlier one's ops are many."""
    sizes = {x: sum(_size(node.op) for node in x.nodes if node.op) for x in digests}
    kinds = {(digest, group.mesh): sizes[group] for group, digest in digests.items()}
    spared = sum(sizes.values()) - sum(kinds.values())
    if spared < max(LEAST_OPS, LEAST_SHARE * sum(sizes.values()), 1):
        raise LittleToShare


def _size(op: Op) -> int:
    return 1 + sum(_size(inner) for block in op.blocks for inner in block.ops)


def layers(first: Group, alike: Group) -> dict[int, int]:
    """Map the layers that the ops of one group name to those of another with the same ops."""
    found = {}
    for one, other in zip(first.nodes, alike.nodes, strict=False):
        if one.op and other.op and (one.mesh or one.op.name.endswith("constraint")):
            old, new = (tags.read_layer(scope_of(op)) for op in (one.op, other.op))
            if old is not None and new is not None:
                found[old] = new
    return found
