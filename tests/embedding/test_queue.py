"""`enqueue`, `dequeue` and `apply_gradients`, against NumPy."""

import keras
import numpy as np
import pytest
from keras import optimizers

import keras_dtensor as kd
from keras_dtensor.embedding import FeatureConfig, TableConfig

from ..support import ON_TENSORFLOW, SQUARE, assert_close, integers, normal
from .reference import Reference, bags, model_of, one_table


def made(**arguments):
    items = TableConfig(30, 4, None, optimizers.Adam(0.1), "sqrtn", "items", split="rows")
    features = {
        "user": FeatureConfig(TableConfig(9, 2, optimizer="adagrad", name="users")),
        "item": FeatureConfig(items),
        "seen": FeatureConfig(items, max_sequence_length=2),
    }
    with kd.DataParallel(SQUARE).scope():
        layer = kd.layers.ShardedEmbedding(features, **arguments)
    return layer, Reference(layer, features)


def batch(seed):
    shapes = {"user": (9, 6), "item": (30, 6, 3), "seen": (30, 6, 3)}
    return {name: bags(*shape, seed=seed + len(name)) for name, shape in shapes.items()}


def gradients(seed):
    return {"user": normal(6, 2, seed=seed), "item": normal(6, 4), "seen": normal(6, 2, 4)}


def test_batches_come_out_in_order_and_each_mode_does_its_part():
    layer, reference = made(mode="training")
    weights = {"item": normal(6, 3)}
    modes = "unspecified", "inference", "backward_pass_only", "training"
    for number, mode in enumerate(modes):
        layer.enqueue(batch(number), mode, weights=weights)
    for number in (0, 1):
        assert_close(layer.dequeue(), reference.look_up(batch(number), weights))
    for number in (0, 2):
        layer.apply_gradients(gradients(number))
        reference.update(batch(number), gradients(number), weights)
    with pytest.raises(RuntimeError, match="no batch waits for gradients"):
        layer.apply_gradients(gradients(3))
    # It was enqueued before those updates, and still sees them.
    assert_close(layer.dequeue(), reference.look_up(batch(3), weights))
    reference.assert_matches()
    assert layer.weights[1].local_shards()[0][1].shape == (8, 4)


def test_a_table_may_get_no_ids():
    layer, reference = made()
    items = integers(30, 12)
    layer.enqueue([np.zeros(0, "int32"), items], "inference")
    none, rows = layer.dequeue()
    assert tuple(none.shape) == (0, 2)
    assert_close(rows, reference.look_up({"item": items})["item"])


def test_a_list_has_a_vector_for_each_table_and_each_device_may_feed_its_part():
    layer, reference = made()
    users, items = integers(9, 8), integers(30, 12)
    for ordinal in (2, 0, 3, 1):
        with pytest.raises(RuntimeError, match="no batch to look up"):
            layer.dequeue()
        layer.enqueue(
            [np.split(users, 4)[ordinal], np.split(items, 4)[ordinal]], "training", ordinal
        )
    ids, slopes = {"user": users, "item": items}, {"user": normal(8, 2), "item": normal(12, 4)}
    assert_close(layer.dequeue(), list(reference.look_up(ids).values()))
    layer.apply_gradients([keras.ops.convert_to_tensor(slope) for slope in slopes.values()])
    reference.update(ids, slopes)
    reference.assert_matches()

    parts = [[[1], []], [[2, 0, 2]], [[]], [[29, 4]]]
    for ordinal, part in enumerate(parts):
        layer.enqueue({"item": part}, device_ordinal=ordinal, training=False)
    assert_close(layer.dequeue(), reference.look_up({"item": [bag for p in parts for bag in p]}))
    with pytest.raises(RuntimeError, match="no batch waits for gradients"):
        layer.apply_gradients({"item": normal(5, 4)})


def test_without_a_mode_gradients_are_optional_and_the_queue_follows_its_model():
    features, ids = one_table(optimizer=optimizers.SGD(0.1)), {"item": bags(30, 4, 2)}
    model, layer = model_of(features, ids, queue_size=2)
    reference = Reference(layer, features)
    for _ in range(3):
        layer.enqueue(ids)
        layer.dequeue()
    layer.apply_gradients({"item": normal(4, 4)})
    reference.update(ids, {"item": normal(4, 4)})
    layer.enqueue(ids)
    kd.distribute(model, kd.DataParallel(kd.Mesh({"batch": 2})))
    assert_close(layer.dequeue(), reference.look_up(ids))
    assert layer.weights[1].layout.mesh.size == 2


BAD_BATCHES = {
    "must be integers, but are float": ({"item": normal(4)},),
    'unknown feature "itme". Use: user, item, seen': ({"itme": integers(3, 4)},),
    "mode_override is one of .* got .train.": ({"item": integers(3, 4)}, "train"),
    "one vector for each of the 2 tables .users, items.; got 1": ([integers(3, 4)],),
    "but a list holds vectors": ([integers(3, 4), integers(3, 4, 2)],),
    "from 0 to 3 .* got 4": ({"item": integers(3, 4)}, "training", 4),
    "from 0 to 3 .* got -2": ({"item": integers(3, 4)}, "training", -2),
    "as a dict by feature": (integers(3, 4),),
}


def test_bad_input_raises_at_once_and_loses_nothing():
    layer, reference = made(queue_size=2)
    with pytest.raises(RuntimeError, match="no batch to look up. Call enqueue"):
        layer.dequeue()
    for message, arguments in BAD_BATCHES.items():
        with pytest.raises((TypeError, ValueError), match=message):
            layer.enqueue(*arguments)
    good, bad = {"item": np.array([1, 29], "int32")}, {"item": np.array([30, 2], "int32")}
    layer.enqueue(bad, "training")
    layer.enqueue(good, "training")
    with pytest.raises(RuntimeError, match="the queue is full"):
        layer.enqueue(good)
    with pytest.raises(ValueError, match='the id 30 in the feature "item"'):
        layer.dequeue()
    assert_close(layer.dequeue(), reference.look_up(good))
    with pytest.raises(ValueError, match=r"needs the shape \(2, 4\)"):
        layer.apply_gradients({"item": normal(2, 3)})
    layer.enqueue(bad, "backward_pass_only")
    layer.apply_gradients({"item": normal(2, 4)})
    reference.update(good, {"item": normal(2, 4)})
    with pytest.raises(ValueError, match='the id 30 in the feature "item"'):
        layer.apply_gradients({"item": normal(2, 4)})
    reference.assert_matches()
    assert int(layer.get_optimizer("items").iterations) == 1


def test_a_gradient_taken_outside_fit_is_refused_and_not_lost():
    layer, _ = made()
    ids = {"item": keras.ops.convert_to_tensor([1, 2])}
    with pytest.raises(RuntimeError, match="use its enqueue, dequeue and apply_gradients"):
        if ON_TENSORFLOW:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                outputs = layer(ids)["item"]
            tape.gradient(outputs, layer.trainable_weights)
        else:
            import jax

            tables = [table.value for table in layer.non_trainable_weights]
            jax.grad(lambda own: layer.stateless_call(own, tables, ids)[0]["item"].sum())([0.0])
