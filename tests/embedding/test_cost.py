"""A step never gathers, copies or all-reduces a table."""

import math
import re

import keras
import numpy as np
import pytest

import keras_dtensor as kd

from ..backends.test_compiled_steps import compiled, largest_collective  # noqa: F401
from ..support import SQUARE, integers, normal
from .reference import bags, model_of, one_table

ROWS = 100_003


def trained(split):
    features, x = one_table(ROWS, split=split), {"item": bags(ROWS, 14, 3)}
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(global_clipnorm=1))
    model, layer = model_of(features, x, optimizer)
    kd.distribute(model, kd.DataParallel(SQUARE))
    model.train_on_batch(x, normal(14, 1))
    return model, layer.weights[1], x


SPLITS = ["rows", "columns", "none"]


@pytest.mark.engines("jax", "tf-xla")
@pytest.mark.parametrize("split", SPLITS)
def test_xla_moves_and_holds_only_the_rows_of_the_batch(split, compiled):  # noqa: F811
    _, table, _ = trained(split)
    shard, memory = table.local_shards()[0][1].nbytes, compiled[0].memory_analysis()
    assert 0 < largest_collective(compiled[0]) <= 16 * 3 * 4
    assert memory.temp_size_in_bytes < shard / 20
    assert memory.alias_size_in_bytes >= 3 * shard  # the table and Adam's slots change in place


@pytest.mark.engines("jax", "tf-xla")
@pytest.mark.parametrize("rows", [ROWS, ROWS + 1], ids=["padded", "even"])
def test_xla_moves_the_ids_their_rows_and_gradients_once_and_no_slot(rows, engine, compiled):  # noqa: F811
    features, x = one_table(rows), {"item": integers(rows, 256)}
    model, _ = model_of(features, x, keras.optimizers.Adam(amsgrad=True))
    kd.distribute(model, kd.DataParallel()).train_on_batch(x, normal(256, 1))
    pattern = r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-permute)\("
    received = [
        (kind, math.prod(map(int, shape.split(","))))
        for results, kind in re.findall(pattern, compiled[0].as_text())
        for shape in re.findall(r"\[([\d,]+)\]", results)
    ]
    # For TensorFlow's step, the CPU's partitioner writes the reduce-scatter as an all-reduce.
    lookup = ("reduce-scatter", 64 * 4) if engine == "jax" else ("all-reduce", 256 * 4)
    large = sorted(one for one in received if one[1] > 4)  # the rest is the model's head
    assert large == [("all-gather", 256), ("all-gather", 256 * 4), lookup]


@pytest.mark.engines("tf-dtensor")
@pytest.mark.parametrize("split", SPLITS)
def test_dtensor_updates_each_shard_where_it_lies(split):
    model, table, x = trained(split)

    def addresses():
        return [shard.fetch().ctypes.data for shard in table.cell.shards()]

    before, values = addresses(), table.numpy().copy()
    model.train_on_batch(x, normal(14, 1))
    assert addresses() == before
    changed = np.flatnonzero((table.numpy() != values).any(1))
    assert set(changed) == set(x["item"][x["item"] >= 0])
    assert not [note for note in kd.plan(model).replicated if "table" in note or "items" in note]
