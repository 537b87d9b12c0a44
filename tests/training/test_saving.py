"""The ways out: files with true shapes that open without a mesh, or without this library."""

import json
import pathlib

import keras
import numpy as np
import pytest

import keras_dtensor as kd

from ..support import SQUARE, assert_close, integers, normal, run_python

FIXTURE = pathlib.Path(__file__).with_name("annotated_model_v1.json")
IDS = integers(7, 4, 3)


def annotated():
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            kd.layers.Embedding(7, 8, embeddings_layout=("model", None)),
            kd.layers.Relayout(("batch", None, "model")),
            kd.annotate(keras.layers.Dense(4), kernel_layout=(("batch", "model"), None)),
        ]
    )


def layouts_of(model):
    plan = kd.plan(model, kd.DataParallel(SQUARE))
    return [plan.layouts[w].axes for w in model.weights], [axes for _, axes in plan.outputs]


EXPECTED = [("model", None), (("batch", "model"), None), (None,)], [("batch", None, "model")]


def test_a_keras_file_keeps_weights_optimizer_and_layouts(tmp_path):
    model = annotated()
    model.compile("adam", "mse")
    model.fit(IDS, normal(4, 3, 4), verbose=0, distribution=kd.DataParallel(SQUARE))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert not isinstance(loaded.weights[0], kd.Variable)
    assert layouts_of(loaded) == EXPECTED
    with kd.DataParallel(SQUARE).scope():
        sharded = keras.saving.load_model(tmp_path / "model.keras")
    assert sharded.weights[0].layout.is_split
    losses = [each.train_on_batch(IDS, normal(4, 3, 4)) for each in (model, loaded, sharded)]
    assert_close(losses[1:], losses[:1] * 2)
    assert_close(loaded.get_weights(), model.get_weights())
    assert_close(sharded.get_weights(), model.get_weights())


def test_format_1_of_saved_layouts_still_opens_and_a_newer_one_is_refused():
    assert layouts_of(keras.models.model_from_json(FIXTURE.read_text())) == EXPECTED
    config = json.loads(FIXTURE.read_text())
    config["config"]["layers"][-1]["keras_dtensor"]["version"] = 2
    with pytest.raises(ValueError, match="Upgrade keras_dtensor"):
        keras.models.model_from_json(json.dumps(config))


def test_exports_open_in_a_process_without_this_library(tmp_path):
    model = kd.distribute(annotated(), kd.DataParallel(SQUARE))
    expected = model.predict_on_batch(IDS)
    model.export(tmp_path / "saved_model", verbose=False)
    assert model.weights[0].layout.is_split
    assert_close(model.predict_on_batch(IDS), expected)
    kd.distribute(model, None).save(tmp_path / "model.keras")
    assert [type(layer).__module__.split(".")[0] for layer in model.layers] == ["keras"] * 3
    printed = run_python(f"""
        import json, sys
        sys.modules["keras_dtensor"] = None
        import keras, numpy as np, tensorflow as tf
        ids = np.array({IDS.tolist()}, "int32")
        saved = tf.saved_model.load({str(tmp_path / "saved_model")!r})
        outputs = [
            keras.saving.load_model({str(tmp_path / "model.keras")!r})(ids),
            saved.serve(ids),
        ]
        print(json.dumps(np.array(outputs).tolist()))
    """)
    assert_close(np.array(json.loads(printed)), np.stack([expected] * 2))
