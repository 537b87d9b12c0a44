"""What a step is expected to cost under a plan."""

from __future__ import annotations

import collections
import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from .compiled import CompiledCollective, CompiledStep
from .hybrid import Candidate, Sizes
from .sizes import show_bytes

COMPILER = "compiler"


class Collective(NamedTuple):
    """An estimated collective, which runs `times` times in `layer` and the layers like it.

    `bytes` is what one device sends in all those runs.
    """

    op: str
    axes: tuple[str, ...]
    layer: str
    times: int
    bytes: int
    seconds: float


class Saving(NamedTuple):
    """An option that was chosen to meet a memory limit, with the memory it saves and its time."""

    option: str
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Estimate:
    """One step on one device. `memory` says what holds how many bytes at the peak.

    `compiled_memory` and `compiled_collectives` are the compiler's own, once a step is compiled.
    If none was estimated, the profile is `COMPILER`, and `memory` and `collectives` repeat them.
    `repeated` describes the work that several devices will do alike. `AutoParallel` adds the sizes
    `nearest` to its choice, and the best `runners_up` on other meshes. `savings` are the options
    that a `memory_limit` has led to, and `capacity` is the memory of the profile's device.
    """

    profile: str
    step_seconds: float
    memory: tuple[tuple[str, int], ...]
    collectives: tuple[Collective, ...]
    compiled_memory: int | None = None
    repeated: tuple[str, ...] = ()
    compiled_collectives: tuple[CompiledCollective, ...] | None = None
    nearest: Sizes | None = None
    runners_up: tuple[Candidate, ...] = ()
    savings: tuple[Saving, ...] = ()
    capacity: int | None = None

    @classmethod
    def of(cls, step: CompiledStep, estimate: Estimate | None) -> Estimate | None:
        """Add the compiler's figures to `estimate`, if it has given any."""
        if not step.text:
            return estimate
        if estimate is None or estimate.profile == COMPILER:
            if step.memory_bytes is None:
                return None
            working = step.working_bytes or 0
            memory = ("state and batch", step.memory_bytes - working), ("working memory", working)
            sent = tuple(Collective(*one[:5], math.nan) for one in step.collectives)
            estimate = cls(COMPILER, math.nan, memory, sent)
        return dataclasses.replace(
            estimate, compiled_memory=step.memory_bytes, compiled_collectives=step.collectives
        )

    @property
    def memory_bytes(self) -> int:
        return sum(size for _, size in self.memory)

    @property
    def traffic_bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def show_memory(self) -> str:
        return ", ".join(f"{what} {show_bytes(size)}" for what, size in self.memory)

    def show_savings(self) -> list[str]:
        return [
            f"  Chosen: {option}, which saves about {show_bytes(saved)} and takes about "
            f"{seconds / self.step_seconds:.0%} of the step's time"
            for option, saved, seconds in self.savings
        ]

    def lines(self, limit: int | None) -> list[str]:
        sent: collections.Counter[str] = collections.Counter()
        for one in self.collectives:
            sent[f"{one.op} over {' and '.join(one.axes)}"] += one.bytes
        memory = show_bytes(self.memory_bytes)
        if self.compiled_memory is not None:
            memory += f" (the compiler: {show_bytes(self.compiled_memory)})"
        if limit is not None:
            memory += f" of {show_bytes(limit)}"
        return [
            f"Estimated memory per device: {memory}",
            *(f"  {what}: {show_bytes(size)}" for what, size in self.memory),
            f"Estimated bytes sent per device and step: {show_bytes(self.traffic_bytes)}",
            *(f"  {what}: {show_bytes(size)}" for what, size in sent.most_common()),
            f"Estimated step time: {self.step_seconds * 1e3:,.1f} ms (profile {self.profile})",
            *([f"The nearest sizes: {self.nearest}"] if self.nearest else []),
            *(["Runners-up:"] if self.runners_up else []),
            *(
                f"  {sizes}: {seconds * 1e3:,.1f} ms, {show_bytes(size)}"
                for sizes, seconds, size in self.runners_up
            ),
        ]
