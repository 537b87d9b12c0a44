"""Reads the collectives from the text of a compiled program."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator

import numpy as np

from ...sharding import Mesh
from ..passes import tags
from ..protocols import Sent

COLLECTIVE = "all-(?:gather|reduce|to-all)|collective-(?:broadcast|permute)|reduce-scatter"
HEADER = re.compile(r"(?:ENTRY )?(%[\w.-]+) .*\{$")
INSTRUCTION = re.compile(r"\s+(ROOT )?(%[\w.-]+) = (.+?) ([a-z][\w-]*)\(([^)]*)")
NAME = re.compile(r"%[\w.-]+")

_RUNS = "// Runs in one step: "
_STARTS = re.compile(f"({COLLECTIVE})(?:-start)?")
_ARRAY = re.compile(r"([a-z]+)(\d*)(\w*)\[([\d,]*)\]")
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex", "pred": "bool"}


def parsed(text: str) -> dict[str, dict[str, re.Match[str]]]:
    """Return each computation's instructions by name, as matches of `INSTRUCTION`."""
    computations: dict[str, dict[str, re.Match[str]]] = {}
    for line in text.split("\n"):
        if found := HEADER.match(line):
            current = computations[found[1]] = {}
        elif found := INSTRUCTION.match(line):
            current[found[2]] = found
    return computations


def with_runs(text: str, runs: int) -> str:
    """Add to a program's text how often a step runs it, if that is more than once."""
    return f"{text}{_RUNS}{runs}\n" if runs > 1 else text


def programs(text: str) -> Iterator[tuple[str, int]]:
    """Yield each program in a step's text, and how often the step runs it."""
    for own in re.split("^(?=HloModule )", text, flags=re.MULTILINE)[1:]:
        body, _, runs = own.partition(_RUNS)
        yield body, int(runs or 1)


def trip_count(line: str) -> int | None:
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
    return int(found[1]) if found else None


def collectives(text: str, mesh: Mesh) -> Iterator[Sent]:
    """Yield the arrays that a program's collectives send, with their bytes for one device.

    Every branch counts, and a loop counts once if its trip count is not known.
    """
    computations = parsed(text)
    runs: collections.Counter[str] = collections.Counter()
    for name in reversed(computations):  # XLA prints a computation before its callers
        times = runs[name] or 1
        for found in computations[name].values():
            trips = trip_count(found.string) or 1
            for callee in NAME.findall(found.string, found.end()):
                runs[callee] += times * trips
            yield from sent_by(found, computations[name], times, mesh)


def sent_by(
    found: re.Match[str], known: dict[str, re.Match[str]], times: int, mesh: Mesh
) -> Iterator[Sent]:
    """Yield what one instruction sends in `times` runs. Only a collective sends anything."""
    if not (started := _STARTS.fullmatch(found[4])):
        return
    op, groups = started[1], _groups(found.string, mesh.size)
    if not groups or (n := len(groups[0])) == 1:  # a control dependency has no peers
        return
    places = np.unravel_index(np.array(groups), mesh.sizes)
    axes = tuple(name for name, at in zip(mesh.shape, places, strict=True) if np.ptp(at, 1).any())
    shares = {"all-gather": n * (n - 1), "all-reduce": 2 * (n - 1)}
    share = n if op.startswith("collective") else shares.get(op, n - 1)
    operands = [known[name] for name in NAME.findall(found[5])]
    for operand in operands:
        # Collectives that were combined have the name of only one.
        layer = _layer(found if len(operands) == 1 else operand, known)
        if layer is None and op == "all-gather":  # as of a head's kernel, for the fused loss
            layer = _layer(operand, known)
        for kind, bits, form, shape in _ARRAY.findall(operand[3]):
            size = math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
            dtype = _KINDS.get(kind, kind) + bits + (f"_{form}" if form else "")
            yield Sent(op, axes, layer, times, times * size * share // n, dtype)


def _layer(found: re.Match[str], known: dict[str, re.Match[str]]) -> int | None:
    """Return an instruction's layer. An op that the compiler added gets its first operand's."""
    while operands := NAME.findall(found[5]):
        source, element = (
            known[operands[0]],
            re.match(r"\), index=(\d+)", found.string[found.end() :]),
        )
        if element and source[4] == "tuple":  # what is left of a barrier
            found = known[NAME.findall(source[5])[int(element[1])]]
        elif "op_name=" not in found.string:
            found = source
        else:
            break
    return tags.read_layer(found.string)


def _groups(line: str, devices: int) -> list[list[int]]:
    """Return a collective's groups of devices.

    XLA writes them as lists, as a transposed range, or as axes of a mesh of its own.
    """
    text = re.split(r"(?:replica_groups|source_target_pairs)=", line)[-1]
    if text.startswith("{}") or text == line:
        return [] if "source_target_pairs" in line else [list(range(devices))]
    if listed := re.match(r"\{((?:\{[\d,]+\},?)+)\}", text):
        return [_numbers(group) for group in re.findall(r"\{([\d,]+)\}", listed[1])]
    if ranged := re.match(r"\[([\d,]+)\]<=(\S+)", text):
        return _range(ranged[2]).reshape(_numbers(ranged[1])).tolist()
    meshed = re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text)
    assert meshed is not None, line
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", meshed[1])}
    order = _range(meshed[2]) if meshed[2] else np.arange(devices)
    # The offsets from a group's first device. A part of an axis is written ":(before)size".
    offsets = np.zeros(1, int)
    for name, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", meshed[3]):
        size, later = int(part or sizes[name]), list(sizes.values())[list(sizes).index(name) :]
        stride = math.prod(later) // int(before or 1) // size
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    return [order[offsets].tolist()]


def _range(text: str) -> np.ndarray:
    """Parse a transposed range such as "[2,4]T(1,0)", or a plain list of numbers."""
    found = re.match(r"\[([\d,]+)\](?:T\(([\d,]+))?", text)
    if found is None:
        return np.array(_numbers(text))
    shape = _numbers(found[1])
    grid = np.arange(math.prod(shape)).reshape(shape)
    return (grid.transpose(_numbers(found[2])) if found[2] else grid).ravel()


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
