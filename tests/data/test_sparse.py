"""Sparse inputs of any library give what their dense values give on one device."""

import keras
import numpy as np
import pytest
import scipy.sparse

import keras_dtensor as kd

from ..support import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out")

X, Y, WEIGHTS = (np.maximum(normal(*shape), 0) for shape in [(8, 3), (8, 2), (8, 1)])


def from_tensorflow(array):
    import tensorflow as tf

    return tf.sparse.from_dense(array)


def from_jax(array):
    from jax.experimental import sparse

    return sparse.BCOO.fromdense(array)


class Batches(keras.utils.PyDataset):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.batch


def results(model, convert):
    x, y, weights = batch = tuple(map(convert, (X, Y, WEIGHTS)))
    quiet = {"shuffle": False, "verbose": 0}
    found = [
        model(x),
        model.fit((b for b in [batch]), **quiet).history,
        model.fit(Batches(batch), **quiet).history,
        model.fit(x, y, sample_weight=weights, **quiet).history,
        model.train_on_batch(x, y, weights),
        model.test_on_batch(x, y, weights),
        model.predict_on_batch(x),
        model.predict((b for b in [(x,)]), verbose=0),
    ]
    model.compile("sgd", "mse")  # stock TensorFlow can't change the rank of the weights
    found.append(model.fit(x, y, class_weight={0: 1, 1: 3}, **quiet).history)
    return [*found, model.train_on_batch(x, y, class_weight={0: 1, 1: 3})]


def line():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


@pytest.fixture(scope="module")
def expected():
    return results(line(), np.asarray)


@pytest.mark.parametrize("convert", [from_tensorflow, scipy.sparse.csr_array, from_jax])
def test_sparse_inputs_targets_and_weights_are_made_dense(convert, expected):
    assert_close(results(kd.distribute(line(), kd.DataParallel()), convert), expected)


def test_a_dataset_of_sparse_tensors_is_made_dense():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensors(tuple(map(from_tensorflow, (X, Y, WEIGHTS))))
    actual = line().evaluate(dataset, verbose=0, distribution=kd.DataParallel())
    assert_close(actual, line().evaluate(X, Y, sample_weight=WEIGHTS, verbose=0))
