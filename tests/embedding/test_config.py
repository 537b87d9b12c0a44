"""Descriptions of tables: what is refused, what is saved, and what a step costs."""

import json
import pathlib

import keras
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from keras import optimizers

import keras_dtensor as kd
from keras_dtensor.data.ragged import Padder
from keras_dtensor.embedding import FeatureConfig, TableConfig

from ..support import assert_close, integers, normal
from .reference import Reference, bags, model_of, one_table

REFUSED = {
    "vocabulary_size is a whole number from 1": lambda: TableConfig(0, 4),
    "dim is a whole number": lambda: TableConfig(3, 4.0),
    "got 4294967296": lambda: TableConfig(2**32, 4),
    'combiner is one of "sum", "mean", "sqrtn"': lambda: TableConfig(3, 4, combiner="max"),
    "Lion can't update single rows": lambda: TableConfig(3, 4, optimizer="lion"),
    "can't have use_ema": lambda: TableConfig(3, 4, optimizer=optimizers.SGD(use_ema=True)),
    "table's name": lambda: TableConfig(3, 4, name="a/b"),
    "is a kd.embedding.TableConfig": lambda: FeatureConfig("items"),
    "takes a dict such as": lambda: kd.layers.ShardedEmbedding({"a": TableConfig(3, 4)}),
    "mode is one of": lambda: kd.layers.ShardedEmbedding(one_table(), "train"),
    'two tables are named "items"': lambda: kd.layers.ShardedEmbedding(
        {**one_table(), "other": one_table()["item"]}
    ),
    "must be integers, but are float32": lambda: kd.layers.ShardedEmbedding(one_table())(
        {"item": keras.Input((3,))}
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_description_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_what_would_train_wrongly_is_refused_before_the_first_step():
    x, y = {"item": integers(30, 4, 2)}, normal(4, 1)
    model, _ = model_of(one_table(), x, optimizers.SGD(gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="can't have gradient_accumulation_steps"):
        model.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="sparse integers, whose gaps would be read as the id 0"):
        model.predict([scipy.sparse.csr_array(x["item"])], verbose=0)


@given(st.lists(st.lists(st.integers(0, 2**31 - 1), max_size=9), min_size=1, max_size=6))
def test_padding_keeps_every_id_in_its_place(rows):
    padded = Padder(kd.layers.ShardedEmbedding(one_table()))({"item": rows})["item"]
    assert padded.shape[1] in (1, 2, 4, 8, 16)
    assert padded.tolist() == [row + [-1] * (padded.shape[1] - len(row)) for row in rows]


def test_the_first_format_of_a_saved_layer_opens():
    saved = json.loads(pathlib.Path(__file__).with_name("layer_v1.json").read_text())
    layer = keras.saving.deserialize_keras_object(saved)
    layer.build()
    assert [(w.name, tuple(w.shape)) for w in layer.weights] == [
        ("gradient_norm", ()),
        ("city_table_and_1_more", (12, 2)),
        ("items", (30, 4)),
    ]
    assert isinstance(layer.get_optimizer("items"), kd.embedding.RowWiseAdagrad)
    assert layer.get_config()["feature_configs"]["features"] == [
        ["item", 0, 0],
        ["seen", 0, 3],
        ["day", 1, 0],
        ["city", 2, 0],
    ]
    saved["config"]["feature_configs"]["version"] = 2
    with pytest.raises(ValueError, match="saved in format 2"):
        kd.layers.ShardedEmbedding.from_config(saved["config"])


def test_an_exported_model_looks_rows_up_without_a_mesh(tmp_path):
    import tensorflow as tf

    features, x = one_table(), {"item": bags(30, 5, 3)}
    inputs = {"item": keras.Input((3,), dtype="int32", name="item")}
    layer = kd.layers.ShardedEmbedding(features)
    model = kd.distribute(keras.Model(inputs, layer(inputs)), kd.DataParallel())
    model.export(tmp_path / "served", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "served")
    serve = loaded.serve
    assert_close(serve(x)["item"].numpy(), Reference(layer, features).look_up(x)["item"])
    assert np.isnan(serve({"item": np.array([[1, 30, 2]], "int32")})["item"]).all()
