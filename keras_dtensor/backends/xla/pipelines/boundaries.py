"""Moves work across the cuts between blocks, so that they cost neither overlap nor memory."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

from ...passes import tags
from .. import arrays
from ..micro_batches.reading import BARRIER, Block, Op
from .layouts import CONSTRAINTS, axes_of
from .locating import scope_of
from .nodes import Group, Item, Node

# The ops that XLA would fuse into their users, and compute again for each.
_CHEAP = {
    *(*CONSTRAINTS, "abs", "add", "and", "broadcast_in_dim", "clamp", "compare", "concatenate"),
    *("convert", "divide", "erf", "erfc", "exponential", "logistic", "maximum", "minimum"),
    *("multiply", "negate", "not", "or", "pad", "power", "reshape", "rsqrt", "select", "slice"),
    *("sqrt", "square", "subtract", "tanh", "transpose"),
}
# How many such ops in a row may be computed again, and how much smaller a value must be to be kept
# in their place.
_DEPTH, _SMALLER = 16, 8


def overlaps() -> bool:
    """Whether the devices run collectives beside arithmetic, which CPUs do not."""
    return arrays.devices()[0].platform != "cpu"


def prefetch(groups: Sequence[Group], makers: MutableMapping[Item, Node]) -> None:
    """Let each block's forward program get its first kernels already gathered, from the one before.

    Those gathers then run beside that program's products, as the later ones do beside this one's.
    A backward pass gathers nothing before its gradient is there, in one program too.
    """
    if not overlaps():
        return
    forward = {(x.section, x.block): x for x in reversed(groups) if x.block >= 0}
    wanted = [
        (before, group, _first_gathers(group, makers))
        for before, group in itertools.pairwise(groups)
        if forward.get((group.section, group.block)) is group and group.turn == before.turn
    ]
    for before, group, gathers in wanted:
        for node in gathers:
            (item,) = node.outputs
            copy = item._replace(section=group.section if group.is_in_pass else None, copy=group)
            makers[copy] = early = dataclasses.replace(node, outputs=[copy], mesh=before.mesh)
            group.prefetched[item] = copy
            before.nodes.append(early)


def _first_gathers(group: Group, makers: Mapping[Item, Node]) -> list[Node]:
    """Return the gathers of weights for the products that wait for no other in this group."""
    later: set[Node] = set()
    found: dict[Node, None] = {}
    for node in sorted(group.nodes, key=lambda node: node.number):
        if not later.isdisjoint(node.dependencies):
            later.add(node)
        elif _is_product(node):
            later.add(node)
            found |= dict.fromkeys(_gathers(node, makers))
    return list(found)


def _gathers(user: Node, makers: Mapping[Item, Node]) -> Iterator[Node]:
    """Yield the constraints behind a node that take a weight from one layout to another."""
    waiting, seen = [user], set()
    while waiting:
        for node in map(makers.get, waiting.pop().inputs):
            if node is None or node.mesh or node.dependencies or node in seen:
                continue
            seen.add(node)
            if _is_gather(node, makers):
                yield node
            else:
                waiting.append(node)


def _is_gather(node: Node, makers: Mapping[Item, Node]) -> bool:
    if node.op is None or node.op.name not in CONSTRAINTS or node.outputs[0].placement:
        return False
    source = makers.get(node.inputs[0])
    while source and source.op and source.op.name == BARRIER:
        source = makers.get(source.inputs[0])
    if source is None or source.op is None or source.op.name not in CONSTRAINTS:
        return False
    return axes_of(source.op) != axes_of(node.op)


def recomputed(group: Group, makers: Mapping[Item, Node]) -> list[Node]:
    """Return the cheap nodes with which a group can make some of its inputs from the others.

    The forward pass of a block then keeps what it would keep in one program.
    """
    inputs, about = set(group.inputs), (group.section, group.block)
    again: dict[Node, None] = {}

    def nodes_for(item: Item, size: int, depth: int) -> list[Node] | None:
        node = makers[item]
        if node in again:
            return []
        is_near = node.mesh == group.mesh and (node.section, node.block) == about
        if not depth or node.op is None or (node.mesh and not (is_near and node.op.name in _CHEAP)):
            return None
        found = [node]
        for given in node.inputs:
            is_small = given.value.size * _SMALLER <= size
            if given in inputs or given not in makers or is_small:
                continue
            if (more := nodes_for(given, size, depth - 1)) is None:
                return None
            found += more
        return found

    for item in sorted((x for x in group.inputs if x in makers), key=lambda x: makers[x].number):
        if item.copy is None:
            again |= dict.fromkeys(nodes_for(item, item.value.size, _DEPTH) or ())
    return list(again)


def barriers(block: Block) -> dict[object, list[Op]]:
    """Return the parts, one for each operand, of each barrier that only orders work."""
    found = collections.defaultdict(list)
    for op in block.ops:
        if op.name == BARRIER and tags.ORDERS in scope_of(op):
            found[op.group].append(op)
    return found


def idle_barriers(
    group: Group, every: Mapping[object, Sequence[Op]], makers: Mapping[Item, Node]
) -> set[Op]:
    """Return what a cut has left of the barriers that ordered one block's work after another's.

    A barrier makes its other operands wait for its first. Unless it still lies between products,
    the order of the programs does that, and its remains would only make the end blocks differ.
    """
    here = collections.defaultdict(list)
    after: set[Node | None] = set()
    before: set[Node | None] = set()
    for node in group.nodes:
        if node.op and node.op.group in every:
            here[node.op.group].append(node)
        if _is_product(node) or not after.isdisjoint(map(makers.get, node.inputs)):
            after.add(node)
    for node in reversed(group.nodes):
        if _is_product(node) or node in before:
            before.update(map(makers.get, node.inputs))
    idle: set[Op] = set()
    for key, nodes in here.items():
        whole, own = every[key], {node.op for node in nodes if node.op}
        if len(own) < len(whole) or group.block >= 0:
            has_first = any(node.op is whole[0] and node in after for node in nodes)
            if len(own) == 1 or not has_first or before.isdisjoint(nodes):
                idle |= own
    return idle


def _is_product(node: Node) -> bool:
    return node.op is not None and node.op.has_product
