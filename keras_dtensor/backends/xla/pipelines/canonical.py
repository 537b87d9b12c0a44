"""Sorts a group's ops, inputs and outputs by its graph alone, so that alike groups read the same.

TensorFlow lists a step's ops in no useful order, and a value that all the blocks use is made where
the first one needs it.
"""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence

from ..micro_batches.reading import BARRIER
from .nodes import Group, Item, Node


def sort(group: Group, makers: Mapping[Item, Node]) -> None:
    """Put the nodes in depth-first order from the results, and the inputs in order of first use."""
    own = set(group.nodes)
    sources = {
        node: [makers.get(group.prefetched.get(x, x)) for x in node.inputs] for node in group.nodes
    }
    hashes: dict[Node | None, int] = {}
    together = collections.defaultdict(list)
    for node in group.nodes:
        name = node.op.name if node.op else ""
        pairs = zip(sources[node], node.inputs, strict=True)
        given = [hashes.get(source) or hash(item.value.shape) for source, item in pairs]
        # The hash of a tuple of numbers is the same in every process, which that of text is not.
        own_hash = hash((_number(name), *given, *(x.value.shape for x in node.outputs)))
        hashes[node] = given[0] if node.op in group.idle else own_hash
        if node.op and name == BARRIER and node.op not in group.idle:
            together[node.op.group].append(node)
    units = {node: members for members in together.values() for node in members}
    effects = [node for node in group.nodes if node.op and node.op.has_effect]
    used = {source for its in sources.values() for source in its}
    ends = sorted((node for node in group.nodes if node not in used), key=hashes.__getitem__)
    inner = {node: [x for x in its if x and x in own] for node, its in sources.items()}
    group.nodes = list(_depth_first([*effects, *ends], inner, units))

    read = (group.prefetched.get(x, x) for node in group.nodes for x in node.inputs)
    group.inputs = list(filter(set(group.inputs).__contains__, dict.fromkeys(read)))
    places = {x: n for n, x in enumerate(x for node in group.nodes for x in node.outputs)}
    group.outputs.sort(key=places.__getitem__)
    group.totals.sort(key=places.__getitem__)


def _depth_first(
    roots: Sequence[Node], sources: Mapping[Node, Sequence[Node]], units: Mapping[Node, list[Node]]
) -> Iterator[Node]:
    """Yield each node after its sources. The nodes of one unit, a barrier, come together."""
    seen: set[Node] = set()
    stack: list[tuple[Sequence[Node], Iterator[Node]]] = [((), iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.update(unit := units.get(node) or [node])
                stack.append((unit, iter([x for member in unit for x in sources[member]])))
                break
        else:
            yield from stack.pop()[0]


@functools.cache
def _number(name: str) -> int:
    return zlib.crc32(name.encode())
