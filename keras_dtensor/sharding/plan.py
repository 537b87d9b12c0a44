"""The record of where every variable of one model lives."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from . import repeats, sites
from .compiled import COLLECTIVES_SHOWN, CompiledStep
from .errors import LayoutError
from .estimate import Estimate
from .layout import Axes, Layout, show_axes
from .layout_map import LayoutMap
from .records import Placement, PlanRecord, layer_of
from .sizes import show_bytes
from .stages import Stage


class Layouts(Mapping[Any, Layout]):
    """A plan's layouts, looked up by variable, by key, or by path where only one has it."""

    def __init__(self, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self._by_id = {id(p.variable()): p for p in placements if p.variable is not None}
        self._by_name: dict[str, list[Placement]] = collections.defaultdict(list)
        for placement in placements:
            for name in {placement.path, placement.key}:
                self._by_name[name].append(placement)

    def __getitem__(self, key: Any) -> Layout:
        if not isinstance(key, str):
            found = self._by_id.get(id(key))
            if found is None or found.variable is None or found.variable() is not key:
                raise KeyError(f"{getattr(key, 'path', key)} is not a variable of this plan")
            return found.layout
        named = self._by_name.get(key, [])
        if len(named) > 1:
            raise KeyError(f"{len(named)} variables have the path {key}; pass the variable itself")
        if not named:
            raise KeyError(f"no variable has the path {key}; summary() lists them")
        return named[0].layout

    def __iter__(self) -> Iterator[str]:
        return (p.path if len(self._by_name[p.path]) == 1 else p.key for p in self._placements)

    def __len__(self) -> int:
        return len(self._placements)


@dataclass(frozen=True, repr=False)
class Plan(PlanRecord):
    """Where everything in a model lives. Made by `kd.plan`, and accepted as `distribution=`.

    It is all that the compiler is told: a distribution, its plan, and that plan saved and loaded
    give the same program.

    Attributes:
        mesh: The `Mesh`.
        roles: For each of the mesh's axes, such as "data", "fsdp" or "tensor".
        layouts: The layout of each variable, by the variable or its path.
        outputs: Pairs of a layer's key and the axes of its output. "#0" after the key means its
            first call alone.
        remat: The layer calls between which the backward pass recomputes.
        stages: Pairs of a key and the stage of a pipeline that its layer, call or weight is on.
        engine: "xla" or "dtensor".
        replicated: The work that is not split, by the estimate and in the steps compiled so far.
        estimate: What a step is expected to cost, if the plan was made with data. Once a step
            is compiled, it also has `compiled_memory` and `compiled_collectives`.
        compiled: That step, after a run or with `compile_for`: its `memory_bytes`,
            `working_bytes`, `host_bytes`, `collectives`, `attention`, `context`, `experts`,
            `shared`, `tiles`, `turns` and `text`.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16)])
    kd.plan(model, kd.FullySharded()).save("plan.json")
    kd.distribute(model, kd.Plan.load("plan.json"))
    print(kd.plan(model).summary())
    ```
    """

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.placements)

    @property
    def bytes_per_device(self) -> int:
        """The state that each device holds; with placed layers, a bound for the fullest."""
        held: collections.Counter[Any] = collections.Counter()
        for p in self.placements:
            mesh = p.layout.mesh
            for device in mesh.devices if isinstance(mesh, sites.Site) else [None]:
                held[device] += p.bytes_per_device
        return held.pop(None, 0) + max(held.values(), default=0)

    def axes_for(self, role: str, *others: str) -> tuple[str, ...]:
        """The mesh's axes that have one of these roles."""
        pairs = zip(self.mesh.axis_names, self.roles, strict=True)
        return tuple(name for name, own in pairs if own in (role, *others))

    def with_remat(self, calls: tuple[str, ...] | None) -> Plan:
        """A copy that recomputes between `calls`, or for None between those that a trace finds."""
        options = dataclasses.replace(self.options, finds_remat=calls is None)
        return dataclasses.replace(self, remat=calls or (), options=options)

    def with_compiled(self, step: CompiledStep) -> Plan:
        """A copy that shows what the compiler made of it."""
        return dataclasses.replace(self, compiled=step, estimate=Estimate.of(step, self.estimate))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that can be edited. The estimate is left out, since an edit outdates it."""
        from . import files

        files.write(path, files.dump_plan(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        from . import files

        return files.load_plan(cls, files.read(path), path)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page with the mesh, the tiles, the memory and the costliest collectives."""
        from . import files, pictures

        files.write(path, str(pictures.macros().page(self._picture())))

    def _repr_html_(self) -> str:
        return str(self._picture())

    def _picture(self) -> object:
        """Markup that the page's template takes without escaping it."""
        from . import pictures

        groups = collections.defaultdict(list)
        for placement in self.placements:
            if placement.role == "weight" or placement.layout.is_split:
                groups[placement.layout].append(placement)
        estimate = self.estimate
        memory = estimate.memory if estimate else (("state", self.bytes_per_device),)
        total = sum(size for _, size in memory)
        compiled = estimate and estimate.compiled_memory
        by_size = sorted(groups.items(), key=lambda item: -sum(p.bytes for p in item[1]))
        own, step, shown = self.own_estimate, self.compiled, COLLECTIVES_SHOWN
        return pictures.macros().plan(
            self,
            groups=[(layout, _folded(placements)) for layout, placements in by_size],
            memory=memory,
            total=total,
            scale=max(total, self.memory_limit or 0, compiled or 0, 1),
            collectives=own.collectives[:shown] if own else (),
            sent=step.folded_collectives()[:shown] if step else (),
        )

    def to_layout_map(self) -> LayoutMap:
        """Rules for the weights, and for the outputs of layers whose calls all have one layout.

        Rules can't split the optimizer's state apart from its weight, and hold no options.
        """
        rules: dict[str, Axes] = {}
        for p in self.placements:
            if p.role == "weight" and rules.setdefault(p.path, p.layout.axes) != p.layout.axes:
                raise LayoutError(
                    f"two weights have the path {p.path}, and different layouts, so no rule can "
                    "tell them apart. Name their layers, or pass the plan itself as distribution=."
                )
        outputs = collections.defaultdict(set)
        for key, axes in self.outputs:
            outputs[f"{self.path_of(key) or key}/output"].add(axes)
        rules |= {path: found.pop() for path, found in outputs.items() if len(found) == 1}
        # A rule also matches a path's end, so the longer ones come first.
        ordered = sorted(rules, key=lambda path: -path.count("/"))
        return LayoutMap(self.mesh, {re.escape(path): rules[path] for path in ordered})

    def summary(self, *, everything: bool = False) -> str:
        """A table of the weights, and what the step costs.

        Repeated blocks share their lines, and so does all state of another role, unless
        `everything` is set.
        """
        rows = [("variable", "shape", "layout", "decided by", "bytes per device")]
        others = collections.defaultdict(list)
        if everything:
            listed = [(p.path, [p]) for p in self.placements]
        else:
            listed = _folded([p for p in self.placements if p.role == "weight"])
            for p in self.placements:
                if p.role != "weight":
                    others[p.role].append(p.bytes_per_device)
        for name, alike in listed:
            p, size = alike[0], sum(one.bytes_per_device for one in alike)
            rows.append((name, str(p.shape), _show_layouts(p), _source(alike), f"{size:,}"))
        for role, sizes in others.items():
            rows.append((f"({len(sizes)} {role} variables)", "", "", "", f"{sum(sizes):,}"))
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        table = [
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
            for row in rows
        ]
        total = sum(placement.bytes for placement in self.placements)
        shown = [(key, axes) for key, axes in self.outputs if everything or key == layer_of(key)]
        outputs = [(key, [axes]) for key, axes in shown]
        if not everything:
            outputs = repeats.fold((key, axes, axes) for key, axes in shown)
        batch = " and ".join(self.batch_axes) or "no axis"
        lines = [
            *self._verdict(),
            f"{self.mesh}, batch split over {batch}, engine {self.engine}",
            table[0],
            "-" * len(table[0]),
            *table[1:],
            f"State per device: {self.bytes_per_device:,} of {total:,} bytes",
            *(f"Output of {key}: {show_axes(alike[0])}" for key, alike in outputs),
        ]
        if hidden := len(self.outputs) - len(shown):
            lines.append(f"Outputs laid out by the planner: {hidden}")
        if self.remat:
            how = " selectively" * self.options.selective_remat
            lines.append(f"Segments recomputed{how} in the backward pass: {len(self.remat)}")
        if self.options.sequence_parallel:
            lines.append("The sequence is split between tensor-parallel blocks")
        if self.options.finds_layouts:
            lines.append("Tensor-parallel layouts wait for the first step, or for data=")
        if (parts := self.options.micro_batches) > 1:
            how = "" if self.options.exact_micro_batches else ", each with its own statistics"
            lines.append(f"A step works through {parts} micro-batches{how}")
        lines += self._pipeline_lines()
        if self.options.reduce_dtype:
            lines.append(f"Gradients are summed over the devices in {self.options.reduce_dtype}")
        if self.own_estimate:
            lines += self.own_estimate.lines(self.memory_limit)
        if self.compiled:
            lines += self.compiled.lines()
        if self.replicated:
            lines.append(f"Replicated by the engine: {', '.join(self.replicated)}")
        return "\n".join(lines)

    def _verdict(self) -> Iterator[str]:
        """Say whether the step fits, if a limit and the step's memory are known."""
        estimate, step = self.own_estimate, self.compiled
        limit = self.memory_limit or (step and step.capacity) or (estimate and estimate.capacity)
        compiled = step and step.memory_bytes
        if limit and (needed := compiled or (estimate and estimate.memory_bytes)):
            verdict = "Fits" if needed <= limit else "Does not fit"
            source = "says the compiler" if compiled else "by the estimate"
            yield f"{verdict}: {show_bytes(needed)} of {show_bytes(limit)} per device, {source}"
            if needed > limit and not (self.memory_limit or self.options.fits_within):
                yield '  Give the distribution memory_limit="auto", to look for options that fit'
        yield from estimate.show_savings() if estimate else ()

    def _pipeline_lines(self) -> Iterator[str]:
        if self.options.finds_stages:
            yield "The pipeline's cuts wait for the first step, or for data="
        if not self.stages:
            return
        shape, parts = self.schedule, self.options.micro_batches
        each = shape.virtual_stages
        pieces = f" of {each} interleaved pieces" if each > 1 else ""
        idle = shape.idle_share(parts)
        yield f"{shape.stages} stages{pieces}, which wait for {idle:.0%} of a step if they are even"
        held = collections.defaultdict(list)
        for p in self.placements:
            held[getattr(p.layout.mesh, "number", None)].append(p)
        for stage in range(shape.stages):
            size = show_bytes(sum(p.bytes_per_device for p in held[stage]))
            count = sum(math.prod(p.shape) for p in held[stage] if p.role == "weight")
            yield f"  Stage {stage}: {count:,} parameters, {size} of state per device"

    def __repr__(self) -> str:
        return f"Plan({len(self.placements)} variables on {self.mesh}, engine={self.engine!r})"


def _folded(placements: Sequence[Placement]) -> list[tuple[str, list[Placement]]]:
    return repeats.fold(
        (p.path, (p.shape, p.dtype, _show_layouts(p), repeats.unnumbered(p.source)), p)
        for p in placements
    )


def _source(alike: Sequence[Placement]) -> str:
    return alike[0].source + ", and the like" * (len({p.source for p in alike}) > 1)


def _show_layouts(p: Placement) -> str:
    text = show_axes(p.layout.axes)
    if p.slots and p.slots != p.layout:
        text += f", slots {show_axes(p.slots.axes)}"
    if p.compute and p.compute != p.layout:
        text += f", computed as {show_axes(p.compute.axes)}"
    if isinstance(p.layout.mesh, Stage):
        text += f" on stage {p.layout.mesh.number}"
    elif isinstance(p.layout.mesh, sites.Site):
        text += f" on {sites.show(p.layout.mesh.devices)}"
    return text
