"""The options of a step: one value that goes from a distribution's keywords to the compiler.

A field of `Options` is all that declares an option. The distributions' signatures, attributes and
docstrings, and the `options` object of a plan's file, are all derived from these fields.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from .errors import brief
from .sizes import parse_bytes

SELECTIVE, AUTO = "selective", "auto"
OFFLOADS = OPTIMIZER, WEIGHTS, ACTIVATIONS = "optimizer", "weights", "activations"

# Takes an option's name and a value, and returns the value to keep or raises `ValueError`.
Check = Callable[[str, Any], Any]


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is True or False; got {brief(value)}.")
    return value


def _count(most: int) -> Check:
    def check(name: str, value: Any) -> int:
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        if not is_whole or not 1 <= value <= most:
            raise ValueError(f"{name} is a whole number from 1 to {most}; got {brief(value)}.")
        return int(value)

    return check


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _limit(name: str, value: Any) -> int | str:
    return AUTO if isinstance(value, str) and value.strip() == AUTO else parse_bytes(value, name)


def _offloads(name: str, value: Any) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, list | tuple | set | frozenset) or any(
        x not in OFFLOADS for x in given
    ):
        raise ValueError(f"{name} has any of {', '.join(map(repr, OFFLOADS))}; got {brief(value)}.")
    return tuple(one for one in OFFLOADS if one in given)


def _narrow_dtype(name: str, value: Any) -> str | None:
    if value not in (None, "bfloat16"):
        raise ValueError(f'{name} is "bfloat16" or None; got {brief(value)}.')
    return value


def _option(default: Any, doc: str = "", check: Check = _flag, keyword: str = "") -> Any:
    """Declare a field. With a `doc`, it is a keyword of the distributions, by default its name."""
    about = {"doc": doc, "check": check, "keyword": keyword}
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(frozen=True)
class Options:
    """How a plan's steps are compiled, besides the layouts.

    The fields' names are keys of a plan's file, and a file that lacks one gets its default.
    """

    # The calls to recompute between are still to be found, by the first trace of a train step.
    finds_remat: bool = _option(
        False,
        "Whether the backward pass recomputes what lies inside each of the model's blocks "
        '(activation checkpointing). With `"selective"` it keeps the results of attention and of '
        "the costly products, and recomputes the cheap ops between them.",
        keyword="remat",
    )
    selective_remat: bool = _option(False)
    sequence_parallel: bool = _option(
        False, "Whether the tensor-parallel axes also split the sequence between blocks."
    )
    reduce_dtype: str | None = _option(
        None, '"bfloat16" halves what the devices send to add up float32 gradients.', _narrow_dtype
    )
    # Without this, the compiler may spend memory on speed.
    saves_memory: bool = _option(True)
    # Some weights' tensor-parallel layouts are still to be found, by the first trace.
    finds_layouts: bool = _option(False)
    micro_batches: int = _option(
        1,
        "In how many parts a step works through its batch. It still updates once.",
        _count(2**16),
    )
    exact_micro_batches: bool = _option(
        True,
        "With `False`, each part has its own statistics over rows, as in gradient accumulation.",
    )
    # A pipeline's cuts are still to be found, by the first trace.
    finds_stages: bool = _option(False)
    pipeline_pieces: int = _option(
        1,
        "How many virtual stages each stage has. More of them interleave: the pipeline's bubble "
        "shrinks, but the stages send more and hold more activations.",
        _count(2**10),
    )
    tile_tokens: int | None = _option(
        None,
        "The most tokens that a device takes through a head, or a recomputed MLP, at once. By "
        "default only very large logits are cut into such tiles.",
        _optional(_count(2**31)),
    )
    offload: tuple[str, ...] = _option(
        (),
        'Any of "optimizer", "weights" and "activations", which then wait in host memory while the '
        "other blocks of the model run.",
        _offloads,
    )
    # The limit as it was given. A step that is over it gets other options.
    fits_within: int | str | None = _option(
        None,
        'For each device: bytes, text such as "24GiB", or "auto" for what it has. A step that '
        "would need more gets the fastest options with which it fits.",
        _optional(_limit),
        keyword="memory_limit",
    )

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Options:
        """Check a value for each of `KEYWORDS`, and return the options that they stand for."""
        remat = given["remat"]
        if not isinstance(remat, bool) and (not isinstance(remat, str) or remat != SELECTIVE):
            raise ValueError(f'remat is True or False, or "{SELECTIVE}"; got {brief(remat)}.')
        given = {**given, "remat": bool(remat)}
        fields = {k.field: k.check(name, given[name]) for name, k in KEYWORDS.items()}
        return cls(**fields, selective_remat=remat == SELECTIVE)

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> Options:
        """Check a value for each field, and return the options."""
        fields = dataclasses.fields(cls)
        return cls(**{f.name: f.metadata["check"](f.name, given[f.name]) for f in fields})

    @property
    def ceiling(self) -> int | None:
        """The bytes that new state may take on a device, before the rest starts on the host."""
        if {OPTIMIZER, WEIGHTS}.intersection(self.offload):
            return 0
        return self.fits_within if isinstance(self.fits_within, int) else None

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that give a distribution these options."""
        found = {name: getattr(self, keyword.field) for name, keyword in KEYWORDS.items()}
        return found | {"remat": SELECTIVE} if self.finds_remat and self.selective_remat else found


class Keyword(NamedTuple):
    """An option that users give, and the field of `Options` that holds it."""

    field: str
    default: Any
    annotation: Any
    doc: str
    check: Check


KEYWORDS = {
    f.metadata["keyword"] or f.name: Keyword(
        f.name, f.default, f.type, f.metadata["doc"], f.metadata["check"]
    )
    for f in dataclasses.fields(Options)
    if f.metadata["doc"]
}
