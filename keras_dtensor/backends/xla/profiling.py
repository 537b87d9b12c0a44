"""Records a trace with XLA's profiler, and says which layer and kind of work each op in it was."""

from __future__ import annotations

import collections
import contextlib
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ..passes import tags
from . import arithmetic, hlo

ATTENTION, PRODUCTS, COLLECTIVES, COPIES = "attention", "products", "collectives", "copies"
OTHER = "other"

# Their time is that of the ops inside them.
_CONTROL_FLOW = "while", "conditional", "call"
_MOVES = re.compile("copy.*|transpose|(dynamic-(update-)?)?slice|concatenate")
_FREE = frozenset(("parameter", "constant", "bitcast", "reshape", "tuple", "get-tuple-element"))
# For the kernels of a CUDA graph, which the trace does not tie to an instruction.
_KERNELS = {
    COLLECTIVES: re.compile("nccl", re.IGNORECASE),
    ATTENTION: re.compile("sdpa|fmha|flash"),
    PRODUCTS: re.compile("gemm|nvjet|cutlass|xmma"),
    COPIES: re.compile("memcpy", re.IGNORECASE),
}


class Op(NamedTuple):
    """One run of an op on a device. The times are in seconds, and `layer` is its tag's number."""

    device: str
    start: float
    end: float
    kind: str
    layer: int | None
    program: str = ""


@contextlib.contextmanager
def recording(folder: pathlib.Path) -> Iterator[None]:
    """Write a trace for XProf and one for Perfetto into `folder`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the host down
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        yield


def ops_in(folder: pathlib.Path, text: str) -> Iterator[Op]:
    """Yield the ops of the newest trace in `folder`, which ran the programs in `text`."""
    newest = max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda x: x.stat().st_mtime)
    described = _instructions(text)
    for plane in jax.profiler.ProfileData.from_file(str(newest)).planes:
        is_device = plane.name.startswith("/device:")
        lines = [
            x for x in plane.lines if not is_device or x.name.startswith(("Stream", "XLA Ops"))
        ]
        events = [(event, dict(event.stats)) for line in lines for event in line.events]
        # On a CPU, an op that goes on in other threads has a second event for its end.
        ends = {stats.get("_c"): x.end_ns for x, stats in events if x.name.startswith("end: ")}
        for event, stats in events:
            if is_device or "hlo_op" in stats:
                kind, layer = _described(event.name, stats, described)
                end = max(event.end_ns, ends.get(stats.get("_p", ""), 0))
                device = plane.name if is_device else str(stats.get("device_ordinal"))
                if kind:
                    times = event.start_ns / 1e9, end / 1e9
                    yield Op(device, *times, kind, layer, stats.get("hlo_module", ""))


# By a program's name and an instruction's, its kind and its layer. Control flow has no kind.
_Described = dict[tuple[str, str], tuple[str, int | None]]


def _described(name: str, stats: dict[str, Any], known: _Described) -> tuple[str, int | None]:
    module, op = stats.get("hlo_module", ""), stats.get("hlo_op", "")
    # A fusion's kernel has its name, with an underscore for the dot.
    for candidate in (re.sub(r"_(\d+)$", r".\1", name), name, op):
        if (module, candidate) in known and not candidate.startswith("command_buffer"):
            return known[module, candidate]
    return next((kind for kind, pattern in _KERNELS.items() if pattern.search(name)), OTHER), None


def _instructions(text: str) -> _Described:
    described: _Described = {}
    for module, body in re.findall(
        r"^HloModule ([\w.-]+)(.*?)(?=^HloModule |\Z)", text, re.S | re.M
    ):
        computations = hlo.parsed(body)
        for known in computations.values():
            for name, found in known.items():
                own = _describe(found, known, computations)
                if described.setdefault((module, name[1:]), own) != own:  # two programs, one name
                    described[module, name[1:]] = own[0], None
    return described


def _describe(
    found: re.Match[str],
    known: dict[str, re.Match[str]],
    computations: dict[str, dict[str, re.Match[str]]],
) -> tuple[str, int | None]:
    if found[4] in _CONTROL_FLOW:
        return "", None
    parts = [(found, known)]
    if found[4] in ("fusion", "async-start"):
        inner = (computations[name] for name in arithmetic.callees(found, computations))
        parts = [(one, own) for own in inner for one in own.values() if one[4] not in _FREE]
    products = [one for one, own in parts if arithmetic.of_instruction(one, own)]
    named = (tags.read_layer(one.string) for one in products or (found, *(x for x, _ in parts)))
    layers = collections.Counter(layer for layer in named if layer is not None)
    layer = max(layers, key=layers.__getitem__, default=None)
    if any(re.match(hlo.COLLECTIVE, one[4]) for one, _ in parts):
        return COLLECTIVES, layer
    if products:
        return ATTENTION if arithmetic.ATTENTION in found.string else PRODUCTS, layer
    return COPIES if all(_MOVES.fullmatch(one[4]) for one, _ in parts) else OTHER, layer
