"""Tells a run that has diverged from state that holds an infinity or a NaN on purpose."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

import keras
import numpy as np

from .. import cluster
from ..sharding import blocks
from ..sharding.blocks import Shard
from ..sharding.layout import Shape
from ..variables.structure import walk
from ..variables.variable import is_sharded, shape_of
from .errors import CheckpointError
from .manifest import Manifest
from .zarr import BFLOAT16

# A metric may be NaN while the model is sound, and is reset at the next epoch.
ROLES = ("weight", "optimizer")

# By a variable's key, which of "nan", "inf" and "-inf" it holds.
Findings = dict[str, list[str]]


class DivergedError(CheckpointError):
    """A checkpoint was not restored, because the variables with these keys are not finite."""

    def __init__(self, keys: list[str]) -> None:
        super().__init__(keys)
        self.keys = keys


def record(findings: Findings, key: str, values: np.ndarray) -> None:
    if values.dtype.kind in "iubOSU" or (finite := np.isfinite(values)).all():
        return
    bad = values[~finite].real.astype(np.float32)
    kinds = {"nan": np.isnan(bad), "inf": bad > 0, "-inf": bad < 0}
    findings[key] = sorted({*findings.get(key, ()), *(k for k, at in kinds.items() if at.any())})


def watched(findings: Findings, key: str, shape: Shape, shard: Shard) -> Shard:
    """`shard`, which also records its non-finite values when it is fetched to be written."""

    def fetch() -> np.ndarray:
        block = shard.fetch()
        record(findings, key, _unpadded(block, shard, shape))
        return block

    return shard._replace(fetch=fetch)


def merge(everyones: Iterable[Findings]) -> Findings:
    merged = collections.defaultdict(set)
    for findings in everyones:
        for key, kinds in findings.items():
            merged[key].update(kinds)
    return {key: sorted(kinds) for key, kinds in merged.items()}


def describe(saved: Manifest) -> str:
    keys = saved.non_finite or []
    paths = [variable.path for variable in saved.variables if variable.key in keys[:1]]
    more = f" and {len(keys) - 1} more variables" if len(keys) > 1 else ""
    return f"NaN or infinity in {''.join(paths)}{more}"


class Baseline:
    """The non-finite values that a model may hold without having diverged.

    What a model's weights hold before training is there on purpose, such as a mask's -inf. So is
    any -inf in a weight that is not trained. A NaN in one that is trained never is.

    Making one reads the weights, and every process does so.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._model = model
        findings: Findings = {}
        for entry in walk(model).entries:
            for values in _local_values(entry.variable) if entry.role == "weight" else ():
                if values.dtype == np.float32:  # the largest round to infinity in a checkpoint
                    with np.errstate(all="ignore"):
                        values = values.astype(BFLOAT16)
                record(findings, entry.key, values)
        self._held = merge(cluster.exchange("looking for values that are not finite", findings))

    def allowed(self) -> dict[str, set[str]]:
        """By key, the non-finite values that each of the model's present variables may hold."""
        entries, allowed = walk(self._model).entries, {}
        for entry in entries:
            if entry.role == "weight":
                held = set(self._held.get(entry.key, ()))
                allowed[entry.key] = held - {"nan"} if entry.variable.trainable else held | {"-inf"}
        keys = {id(entry.variable): entry.key for entry in entries}
        for entry in entries:
            if weight := keys.get(id(entry.weight)):  # a slot may hold the weight's average
                allowed[entry.key] = allowed.get(weight, set()) - {"nan"}
        return allowed


def unexpected(findings: Findings, allowed: Mapping[str, set[str]]) -> list[str]:
    return [key for key, kinds in findings.items() if not allowed.get(key, set()) >= set(kinds)]


def _local_values(variable: keras.Variable) -> Iterable[np.ndarray]:
    if not is_sharded(variable):
        yield np.asarray(variable.numpy())
        return
    here = [s for s in variable.cell.shards() if s.process in (None, cluster.rank())]
    for _, (first, *_) in blocks.distinct(shard.where for shard in here):
        yield _unpadded(here[first].fetch(), here[first], shape_of(variable))


def _unpadded(block: np.ndarray, shard: Shard, shape: Shape) -> np.ndarray:
    real = blocks.overlap(shard.where, blocks.whole(shape))
    return np.asarray(block[blocks.within(real, shard.where)])
