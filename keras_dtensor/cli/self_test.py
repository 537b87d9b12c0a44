"""`doctor --self-test`: `kd.verify` of a small transformer under each kind of parallelism."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from .. import attention, backends, cluster
from ..attention import first_use
from ..layers import MixtureOfExperts  # type: ignore[import-not-found]
from ..losses import SparseCategoricalCrossentropy
from ..parallel.hybrid import HybridParallel
from ..training.verifying import Difference, Reference, verify, worst

CLASSES, HEADS, HEAD_WIDTH, EXPERTS = 96, 2, 32, 4
WIDTH = HEADS * HEAD_WIDTH
_COLUMNS = "Parallelism", "Shortcuts", "Beside no shortcuts", "Beside the first row", "Seconds"


def run() -> bool:
    """Print a table in Markdown, a row at a time. Returns whether every row has passed."""
    backend = backends.current()
    count = backend.device_count()
    dtype = "float32" if backend.device_kind() == "cpu" else "mixed_bfloat16"
    model, batch = _transformer(dtype), _batch(2 * count)
    _print(f"\nSelf-test on {count} x {backend.device_name()}, in {dtype}\n")
    _row(*_COLUMNS)
    _row(*["---"] * len(_COLUMNS))
    first: Reference | None = None
    problems = []
    for options in _kinds(count):
        name, start = ", ".join(f"{k}={v}" for k, v in options.items()), time.perf_counter()
        try:
            result = verify(model, HybridParallel(**options), batch)
        except Exception as error:
            if cluster.size() > 1:  # the other processes may not have failed
                raise
            problems.append(f"{name}: {type(error).__name__}: {error}")
            _row(name, "", "ERROR", "", "")
            continue
        first = first or result.reference
        beside_first = first.compare(result.values)
        cells = _verdict(result.differences), _verdict(beside_first)
        _row(name, ", ".join(result.shortcuts), *cells, f"{time.perf_counter() - start:.0f}")
        if not result.ok:
            problems.append(f"{name}: {result.summary()}")
        elif (difference := worst(beside_first)).is_fault:
            problems.append(f"{name}: beside the first row, {difference}")
    for variant, fault in first_use.faults.items():
        _print(f"\n{variant.kernel} ({variant}): {f'not used, since {fault}' if fault else 'ok'}")
    for problem in problems:
        _print(f"\n{problem}")
    return not problems


def _kinds(count: int) -> Iterator[dict[str, Any]]:
    """Each kind that these devices allow. The rest of the devices split the batch."""
    if cluster.size() == 1:
        yield {"devices": 1}
    yield {"data": count, "micro_batches": 2}
    yield {"fsdp": count, "remat": True}
    if count % 2 == 0:
        yield {"tensor": 2, "sequence_parallel": True}
        yield {"context": math.gcd(count, 2 * HEADS)}  # more devices than heads make a ring
        yield {"expert": math.gcd(count, EXPERTS)}
        yield {"pipeline": 2, "micro_batches": 2}


def _transformer(dtype: str) -> keras.Model:
    """Causal attention over rows that are padded at the end, an MLP and a mixture."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((attention.LONG,), dtype="int32")
    kept = keras.ops.not_equal(ids, 0)
    x = layers.Embedding(CLASSES, WIDTH, "normal", dtype=dtype, name="embedding")(ids)

    def residual(name: str, *parts: Any) -> Any:
        y = layers.RMSNormalization(dtype=dtype, name=f"{name}_norm")(x)
        for part in parts:
            y = part(y)
        return layers.Add(dtype=dtype)([x, y])

    attend = layers.GroupQueryAttention(HEAD_WIDTH, HEADS, 1, dtype=dtype, name="attention")
    x = residual("attention", lambda y: attend(y, y, value_mask=kept, use_causal_mask=True))
    up = layers.Dense(2 * WIDTH, "gelu", dtype=dtype, name="up")
    x = residual("mlp", up, layers.Dense(WIDTH, dtype=dtype, name="down"))
    x = residual("mixture", MixtureOfExperts(EXPERTS, 2, WIDTH, dtype=dtype, name="mixture"))
    model = keras.Model(ids, layers.Dense(CLASSES, dtype=dtype, name="head")(x))
    model.compile("sgd", SparseCategoricalCrossentropy(from_logits=True, ignore_class=0))
    return model


def _batch(rows: int) -> tuple[np.ndarray, np.ndarray]:
    random, length = np.random.default_rng(0), attention.LONG
    ids = random.integers(1, CLASSES, (rows, length + 1), "int32")
    ids[np.arange(length + 1) > random.integers(length // 2, length, (rows, 1))] = 0
    return ids[:, :-1], ids[:, 1:]


def _verdict(differences: Sequence[Difference]) -> str:
    """The error that is nearest to its limit, and that limit."""
    one = worst(differences)
    return f"{'WRONG' if one.is_fault else 'ok'} ({one.error:.0e} of {one.allowed:.0e})"


def _row(*cells: str) -> None:
    _print(f"| {' | '.join(cells)} |")


def _print(text: str) -> None:
    if cluster.rank() == 0:
        print(text, flush=True)
