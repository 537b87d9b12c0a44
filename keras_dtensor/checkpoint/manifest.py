"""`manifest.json`: what a checkpoint holds and where. Writing it commits the checkpoint."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from ..sharding.layout import Index, Shape
from .errors import CheckpointError, DamagedError
from .storage import Folder, Json

NAME = "manifest.json"
FORMAT, VERSION = "keras_dtensor.checkpoint", 1
MAX_BYTES = 2**27

STEP_FOLDER = r"step-[0-9]{9,}"
DATA_FOLDER = r"data-[0-9a-f]{16}"
ARRAY_NAME = r"[0-9]+(?:-rest)?"
_ARRAY_PATH = re.compile(rf"(?:\.\./{STEP_FOLDER}/)?{DATA_FOLDER}/{ARRAY_NAME}")


@dataclass
class Array:
    """A zarr array. `rest` is another with the bits that rounding dropped.

    `digest` identifies the values of one that the next checkpoint may share.
    """

    path: str
    shape: Shape
    dtype: str
    rest: str | None = None
    digest: str | None = None

    def paths(self) -> list[str]:
        return [self.path, self.rest] if self.rest else [self.path]


@dataclass
class Piece:
    """A block of a small variable, flattened into a pack from `offset` on."""

    array: int
    offset: int
    start: Shape
    shape: Shape

    @property
    def where(self) -> Index:
        return tuple(slice(s, s + n) for s, n in zip(self.start, self.shape, strict=True))


@dataclass
class Variable:
    """One saved variable.

    It has an `array` of its own, or `pieces`. `weight` is the key of a slot's weight.
    """

    key: str
    path: str
    role: str
    shape: Shape
    dtype: str
    array: int | None = None
    pieces: list[Piece] = field(default_factory=list)
    weight: str | None = None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * dtype(self.dtype).itemsize

    def arrays(self) -> list[int]:
        return [piece.array for piece in self.pieces] if self.array is None else [self.array]


@dataclass
class Optimizer:
    """One saved optimizer.

    `weights` has the keys of those that it was built for, or None if it was not built.
    """

    kind: str
    weights: list[str] | None


@dataclass
class Score:
    monitor: str
    maximize: bool
    value: float


@dataclass
class Manifest:
    """The contents of `manifest.json`.

    `sequence` orders a directory's checkpoints, and `run` tells a fresh start from a resume.
    `layers` has each one's name and attribute by key, and `non_finite` the keys of the variables
    that have diverged. Either is None if the writer did not record it.
    """

    variables: list[Variable]
    arrays: list[Array]
    optimizers: dict[str, Optimizer]
    step: int = 0
    sequence: int = 0
    run: str = ""
    score: Score | None = None
    fit: dict[str, Json] | None = None
    layers: dict[str, list[str]] | None = None
    non_finite: list[str] | None = None

    def is_rounded(self, variable: Variable) -> bool:
        arrays = (self.arrays[number] for number in variable.arrays())
        return any(array.dtype != variable.dtype and not array.rest for array in arrays)


def dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def write(folder: Folder, manifest: Manifest) -> None:
    data = encode(manifest)
    if len(data) > MAX_BYTES:
        raise CheckpointError(f"the manifest of {folder} would pass {MAX_BYTES >> 20} MiB.")
    folder.write(NAME, data)


def read(folder: Folder) -> Manifest | None:
    try:
        data = folder.read(NAME, MAX_BYTES)
    except OverflowError:
        raise CheckpointError(
            f"{folder}/{NAME} is larger than the limit of {MAX_BYTES >> 20} MiB, so it is not a "
            "manifest that this library wrote."
        ) from None
    return None if data is None else decode(data, f"{folder}/{NAME}")


def encode(manifest: Manifest) -> bytes:
    text = _canonical({"format": FORMAT, "version": VERSION, **vars(manifest)})
    return f'{{"checksum":"{_checksum(text)}",{text[1:]}\n'.encode()


def decode(data: bytes, name: str) -> Manifest:
    try:
        fields = json.loads(data)
        if fields.get("format") != FORMAT:
            raise CheckpointError(f"{name} is not a keras_dtensor manifest. Use another folder.")
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{name} has format version {fields['version']}, and this release reads up to "
                f"{VERSION}. Upgrade keras_dtensor."
            )
        checksum = fields.pop("checksum")
        manifest = _parse(fields)
        for path in (path for array in manifest.arrays for path in array.paths()):
            if not _ARRAY_PATH.fullmatch(path):
                raise CheckpointError(
                    f"{name} points to {path!r:.200}, which is outside the checkpoints' own "
                    "folders, so it is refused."
                )
        if checksum != _checksum(_canonical(fields)):
            raise ValueError("its checksum is wrong")
        for variable in manifest.variables:
            _check(variable, manifest.arrays)
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{name} is damaged ({error!s:.200}).") from None
    return manifest


def _canonical(fields: dict[str, Json]) -> str:
    return json.dumps(fields, sort_keys=True, separators=(",", ":"), default=vars)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _parse(fields: dict[str, Json]) -> Manifest:
    def make(kind: Any, given: dict[str, Json], **more: Any) -> Any:
        shapes = {name: tuple(given[name]) for name in ("shape", "start") if name in given}
        return kind(**given | shapes | more)

    fields = {"layers": None, "non_finite": None} | fields
    given = {f.name: fields[f.name] for f in dataclasses.fields(Manifest)}
    return make(
        Manifest,
        given,
        variables=[
            make(Variable, v, pieces=[make(Piece, piece) for piece in v["pieces"]])
            for v in given["variables"]
        ],
        arrays=[make(Array, array) for array in given["arrays"]],
        optimizers={key: Optimizer(**about) for key, about in given["optimizers"].items()},
        score=given["score"] and Score(**given["score"]),
        layers=given["layers"] and parse_layers(given["layers"]),
        non_finite=given["non_finite"] and list(map(str, given["non_finite"])),
    )


def parse_layers(given: Json) -> dict[str, list[str]]:
    return {key: [str(name), str(attribute)] for key, (name, attribute) in given.items()}


def _check(variable: Variable, arrays: list[Array]) -> None:
    if variable.array is not None:
        whole = arrays[variable.array].shape == variable.shape
    else:
        sizes = [math.prod(piece.shape) for piece in variable.pieces]
        whole = sum(sizes) == math.prod(variable.shape) and all(
            0 <= piece.offset <= arrays[piece.array].shape[0] - size
            for piece, size in zip(variable.pieces, sizes, strict=True)
        )
    if not whole:
        raise ValueError(f"it does not hold all of {variable.path}")
