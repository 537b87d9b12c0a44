"""The per-device primitive. Expected values are NumPy's, device by device."""

import collections
import itertools
import re

import keras
import numpy as np
import pytest
from keras import ops

import keras_dtensor as kd
from keras_dtensor.parallel.shard_map import shard_map

from ..backends.test_compiled_steps import compiled  # noqa: F401
from ..support import ON_TENSORFLOW, SQUARE, assert_close, assert_fits_alike, normal

BOTH = ("batch", "model")
X = normal(16, 8)

# For each collective: its call, one device's result from its group's parts, and XLA's names for it.
# On CPUs the partitioner writes a reduce-scatter as an all-reduce and a slice.
COLLECTIVES = {
    "sum": (lambda device, x, axis: device.sum(x, axis), lambda parts, _: sum(parts), "all-reduce"),
    "gather": (
        lambda device, x, axis: device.gather(x, axis, 1),
        lambda parts, _: np.concatenate(parts, 1),
        "all-gather",
    ),
    "reduce_scatter": (
        lambda device, x, axis: device.reduce_scatter(x, axis, -1),
        lambda parts, at: np.split(sum(parts), len(parts), 1)[at],
        "reduce-scatter all-reduce",
    ),
    "all_to_all": (
        lambda device, x, axis: device.all_to_all(x, axis, 1, 0),
        lambda parts, at: np.concatenate([np.split(x, len(parts), 1)[at] for x in parts]),
        "all-to-all",
    ),
    "permute": (
        lambda device, x, axis: device.permute(x, axis),
        lambda parts, at: parts[at - 1],
        "collective-permute",
    ),
}
# The groups of devices along each axis of the square mesh, in order.
GROUPS = {
    "batch": [[0, 2], [1, 3]],
    "model": [[0, 1], [2, 3]],
    BOTH: [[0, 1, 2, 3]],
    BOTH[::-1]: [[0, 2, 1, 3]],
}
# TensorFlow always vectorises.
WAYS = [pytest.param(False, marks=pytest.mark.engines("jax")), True]


def by_numpy(kind, axis, x):
    parts, results = np.split(x, 4), {}
    for group in GROUPS[axis]:
        for at, device in enumerate(group):
            results[device] = COLLECTIVES[kind][1]([parts[n] for n in group], at)
    return np.concatenate([results[device] for device in range(4)])


def exchange(kind, axis, vectorize):
    def on_device(device, x):
        return [COLLECTIVES[kind][0](device, x, axis)]

    return lambda x: shard_map(on_device, SQUARE, [(BOTH,)], [(BOTH,)], vectorize=vectorize)(x)[0]


def pulled_back(function, x, cotangent):
    """`function(x)`, and the gradient of its product with `cotangent` of it."""
    if ON_TENSORFLOW:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tf.convert_to_tensor(tape.gradient(y, x, cotangent(y)))
    import jax

    y, backward = jax.vjp(function, x)
    return y, backward(cotangent(y))[0]


class Calling(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.built = function, True

    def call(self, x):
        return self.function(x)


def in_a_step(function):
    """`function(X)` in a compiled step, with the rows of X split over all four devices."""
    model = kd.distribute(Calling(function), kd.FullySharded(SQUARE))
    return model.predict_on_batch(X), model


def collectives_in(executable):
    pattern = r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
    return collections.Counter(re.findall(pattern, executable.as_text()))


def gradient_by_numpy(kind, axis):
    """Of half the sum of the result's squares."""
    units = np.eye(X.size).reshape(-1, *X.shape)
    result = by_numpy(kind, axis, X)
    return np.reshape([(by_numpy(kind, axis, unit) * result).sum() for unit in units], X.shape)


@pytest.mark.parametrize("vectorize", WAYS)
def test_each_collective_and_its_gradient_equal_numpy_along_any_axes(vectorize):
    cases = list(itertools.product(COLLECTIVES, GROUPS))

    def everything(x):
        return [pulled_back(exchange(*case, vectorize), x, lambda y: y) for case in cases]

    for case, found in zip(cases, in_a_step(everything)[0], strict=True):
        assert_close(tuple(found), (by_numpy(*case, X), gradient_by_numpy(*case)), 1e-4)


@pytest.mark.engines("jax", "tf-xla")
@pytest.mark.parametrize("vectorize", WAYS)
@pytest.mark.parametrize("axis", ["model", BOTH], ids=str)
@pytest.mark.parametrize("kind", COLLECTIVES)
def test_under_xla_a_collective_is_exactly_one_and_so_is_its_gradient(
    kind,
    axis,
    vectorize,
    compiled,  # noqa: F811
):
    forward = exchange(kind, axis, vectorize)
    in_a_step(forward)
    in_a_step(lambda x: pulled_back(forward, x, ops.sin))
    alone, both = map(collectives_in, compiled)
    transposed = {"gather": "reduce_scatter", "reduce_scatter": "gather"}.get(kind, kind)
    for found, meant in ((alone, kind), (both - alone, transposed)):
        (name,) = found.elements()
        assert name in COLLECTIVES[meant][2].split()[: None if vectorize else 1]


@pytest.mark.parametrize("vectorize", WAYS)
def test_a_device_knows_its_place_and_gets_its_shards(vectorize, engine):
    def on_device(device, block, column):
        assert (tuple(block.shape), tuple(column.shape)) == ((8, 4), (16, 4))
        assert (device.size("batch"), device.size()) == (2, 4)
        places = ops.stack([device.index(axis) for axis in GROUPS])
        return [places[None], block, column]

    ins, outs = [("model", "batch"), (None, "model")], [(BOTH,), BOTH, (None, "batch")]
    mapped = shard_map(on_device, SQUARE, ins, outs, vectorize=vectorize)
    (places, blocks, sums), model = in_a_step(lambda x: mapped(x, x))
    assert places.T.tolist() == [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 2, 3], [0, 2, 1, 3]]
    assert_close(blocks, np.block([[X[:8, :4], X[8:, :4]], [X[:8, 4:], X[8:, 4:]]]))
    assert_close(sums, np.tile(X[:, :4] + X[:, 4:], 2))
    repeated = [note for note in kd.plan(model).replicated if "per-device" in note]
    assert bool(repeated) == (engine == "tf-dtensor")


class RowParallel(keras.layers.Dense):
    """Each device multiplies its block of the input by its rows of the kernel."""

    def call(self, x):
        if not isinstance(self.kernel, kd.Variable):
            return super().call(x)

        def on_device(device, x, kernel):
            assert tuple(kernel.shape) == (4, 4)
            return [ops.matmul(x, kernel)]

        return shard_map(on_device, SQUARE, [BOTH, ("model",)], [("batch",)])(x, self.kernel)[0]


def test_fit_trains_a_split_weight_as_one_device_does():
    def make():
        layers = [keras.layers.Dense(8, "tanh"), RowParallel(4, use_bias=False, name="down")]
        model = keras.Sequential([keras.Input((8,)), *layers])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    layouts = kd.ModelParallel(kd.LayoutMap(SQUARE, {"down/kernel": ("model", None)}))
    model, _ = assert_fits_alike(make, layouts, X, normal(16, 4), batch_size=8)
    assert model.layers[-1].kernel.local_shards()[0][1].shape == (4, 4)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_gradient_that_is_taken_on_each_device_passes_through_collectives(kind):
    def on_device(device, x):
        return pulled_back(lambda x: COLLECTIVES[kind][0](device, x, "batch"), x, lambda y: y)

    found = shard_map(on_device, SQUARE, [(BOTH,)], [(BOTH,)] * 2)(X)
    assert_close(found, [by_numpy(kind, "batch", X), gradient_by_numpy(kind, "batch")], 1e-4)


@pytest.mark.engines("jax")
def test_the_partitioners_guards_leave_code_on_each_device_alone():
    image, kernel = np.reshape(X, (16, 4, 2)), normal(3, 2, 2)

    def squares(x, kernel):
        picked = ops.take(ops.conv(x, kernel), np.array([1, 0, 1]), axis=1)
        return ops.reshape(ops.sum(ops.square(picked)), (1,))

    def gradient(function, x):
        return pulled_back(lambda kernel: function(x, kernel)[0], kernel, ops.ones_like)[1]

    mapped = shard_map(lambda _, *given: [squares(*given)], SQUARE, [(BOTH,), ()], [()])
    found = in_a_step(lambda x: gradient(mapped, ops.reshape(x, image.shape)))[0]
    assert_close(found, gradient(squares, image), 1e-4)


@pytest.mark.parametrize(
    ("function", "x", "cause"),
    [
        (lambda device, x: [device.sum(x, "model")], X, r'mapped over \("batch",\)'),
        (lambda device, x: [device.all_to_all(x, None, 1, 0)], X[:, :3], "into 2 pieces"),
        (lambda device, x: [x], X[:3], r"input of shape \(3, 8\)"),
        (lambda device, x: [ops.sum(x)], X, r"result of shape \(\)"),
    ],
)
def test_what_does_not_fit_the_mesh_is_refused(function, x, cause):
    with pytest.raises(ValueError, match=cause):
        shard_map(function, SQUARE, [("batch",)], [("batch",)])(x)
