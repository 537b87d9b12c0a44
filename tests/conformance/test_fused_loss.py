"""The fused loss checks what it assumes: each case here must give the stock loss's numbers."""

import contextlib
import re
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dtensor as kd
from keras_dtensor.losses import heads

from ..backends.test_compiled_steps import compiled  # noqa: F401
from ..support import assert_close, assert_fits_like_stock, assert_same_state, integers, normal
from .test_memory_savers import language_model, megatron

X, Y = normal(8, 3, 4), integers(5, 8, 3)
on_tensorflow = pytest.mark.engines("tf-xla", "tf-dtensor")


def plain(loss):
    return loss(from_logits=True)


def classifier(head=None, before=lambda x: x, kind=keras.Model):
    inputs = keras.Input((3, 4))
    hidden = layers.Dense(6, "tanh")(before(inputs))
    return kind(inputs, (head or layers.Dense(5))(hidden))


def assert_trains_alike(make=classifier, make_loss=plain, data=(X, Y)):
    """`make_loss` gets Keras's class for the reference, and ours for the distributed model."""
    models, logs = [], []
    for module in (keras.losses, kd.losses):
        keras.utils.set_random_seed(0)
        models.append(model := make())
        model.compile(keras.optimizers.SGD(1.0), make_loss(module.SparseCategoricalCrossentropy))
        if module is kd.losses:
            kd.distribute(model, kd.DataParallel())
        logs.append(model.train_on_batch(*data, return_dict=True))
    assert_close(logs[1], logs[0])
    assert_same_state(models[1], models[0])


def focal(loss):
    class Focal(loss):
        def call(self, y_true, y_pred):
            entropy = super().call(y_true, y_pred)
            return (1 - ops.exp(-entropy)) ** 2 * entropy

    return Focal(from_logits=True)


def with_call_replaced(loss):
    made = loss(from_logits=True)
    stock = made.call
    made.call = lambda y_true, y_pred: 3 * stock(y_true, y_pred)
    return made


def with_function_replaced(loss):
    made = loss(from_logits=True)
    made.fn = lambda *args, **kwargs: 3 * keras.losses.sparse_categorical_crossentropy(*args, True)
    return made


def in_a_branch(loss):
    made = loss(from_logits=True)
    return lambda y, p: ops.cond(ops.max(y) > 0, lambda: made(y, p), lambda: 0 * ops.sum(p))


@pytest.mark.parametrize(
    "make_loss", [focal, with_call_replaced, with_function_replaced, in_a_branch]
)
def test_a_changed_loss_keeps_its_own_code(make_loss):
    assert_trains_alike(make_loss=make_loss)


class Shrinking(layers.Dense):
    """Each read of the kernel gives another value, as with weight noise."""

    reads = 0

    def __call__(self, x, **kwargs):
        self.reads = 0
        return super().__call__(x, **kwargs)

    @property
    def kernel(self):
        self.reads += 1
        return self._kernel / self.reads


def doubled():
    head = layers.Dense(5)
    head.call = lambda inputs, training=None: 2 * layers.Dense.call(head, inputs)
    return head


HEADS = {
    "its own kernel": lambda: Shrinking(5),
    "its own call": doubled,
    "a softmax": lambda: layers.Dense(5, "softmax"),
}


@pytest.mark.filterwarnings("ignore:.*from_logits=True")
@pytest.mark.parametrize("head", HEADS)
def test_a_head_that_is_more_than_a_product_keeps_its_own_code(head):
    assert_trains_alike(lambda: classifier(HEADS[head]()))


def test_a_tied_head_keeps_the_precision_that_it_has_under_mixed_bfloat16():
    """Logits near 100, as GPT-2's are, would be rounded to halves."""
    ids, losses = keras.Input((3,), dtype="int32"), []
    table = layers.ReversibleEmbedding(5, 4, dtype="mixed_bfloat16")
    model = keras.Model(ids, table(table(ids), reverse=True))
    model.dtype_policy = "mixed_bfloat16"
    table.embeddings.assign(5 + 0.05 * normal(5, 4))
    for module in (keras.losses, kd.losses):
        model.compile("sgd", module.SparseCategoricalCrossentropy(True), jit_compile=False)
        losses.append(model.test_on_batch(Y, Y[::-1]))
        kd.distribute(model, kd.DataParallel())
    assert_close(losses[1], losses[0], 1e-3)


def test_a_head_that_is_like_an_earlier_layer_is_fused_too():
    def make():
        keras.utils.set_random_seed(0)
        dense = [keras.layers.Dense(16, activation) for activation in (None, "tanh", None)]
        model = keras.Sequential([keras.Input((6, 16)), *dense])
        model.compile("sgd", kd.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    with mock.patch.object(heads, "fused_sum", wraps=heads.fused_sum) as fused:
        assert_fits_like_stock(make, kd.DataParallel(), normal(8, 6, 16), integers(16, 8, 6))
    assert fused.called


def test_other_layers_may_take_several_tensors():
    assert_trains_alike(lambda: classifier(before=lambda x: layers.MultiHeadAttention(1, 2)(x, x)))


def test_weights_may_be_larger_than_the_labels():
    def make():
        return classifier(before=layers.Cropping1D(1))

    assert_trains_alike(make, data=(X, Y[:, :1], abs(normal(8, 3))))


def test_an_ignored_token_may_have_logits_that_are_not_finite():
    x, y, results = X.copy(), Y.copy(), []
    x[0, 0], y[0, 0] = np.nan, -100
    model = classifier()
    for module in (keras.losses, kd.losses):
        model.compile("sgd", module.SparseCategoricalCrossentropy(True, ignore_class=-100))
        results.append(model.test_on_batch(x, y))
        kd.distribute(model, kd.DataParallel())
    assert_close(results[1], results[0])


def test_placed_layers_train_alike(engine):
    def make(placed):
        inputs = x = keras.Input((3, 4))
        for number, units in enumerate((6, 5)):
            with kd.scope.placement("cpu", f"0:{number}") if placed else contextlib.nullcontext():
                x = layers.Dense(units)(x)
        model, module = keras.Model(inputs, x), kd.losses if placed else keras.losses
        model.compile("sgd", module.SparseCategoricalCrossentropy(from_logits=True))
        return model

    model, reference = make(True), make(False)
    reference.set_weights(model.get_weights())
    assert_close(model.train_on_batch(X, Y), reference.train_on_batch(X, Y))
    if engine != "jax":
        with pytest.raises(ValueError, match="a label is outside the range"):
            model.train_on_batch(X, Y + 5)
    assert_close(model.get_weights(), reference.get_weights())
    assert len({weight.layout.mesh for weight in model.weights}) == 2


def stepping(objective):
    """A model whose step minimises `objective`, and logs the loss of its old logits afterwards."""
    import tensorflow as tf

    class Custom(keras.Model):
        def train_step(self, data):
            x, y = data[:2]
            constant = self(0.5 * x)
            with tf.GradientTape() as tape:
                total, logits = objective(self, tape, x, y, constant)
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(total, weights), weights)
            return {"after": self.loss(y, logits)}

    return Custom


def with_logits_from_outside_the_tape(model, tape, x, y, constant):
    logits = model(x)
    return model.loss(y, logits) - model.loss(y, constant), logits


def with_a_head_off_the_tape(model, tape, x, y, constant):
    hidden = model.layers[1](x)
    with tape.stop_recording():
        unseen = model.layers[2](hidden)
    logits = model.layers[2](hidden)
    return model.loss(y, logits) + model.loss(y, unseen), logits


def penalty(of_logits):
    def objective(model, tape, x, y, constant):
        with type(tape)() as inner:
            inner.watch(x)
            logits = model(x)
            loss = model.loss(y, logits) + 0.01 * ops.mean(logits**2)
        return loss + 10 * ops.sum(inner.gradient(loss, logits if of_logits else x) ** 2), logits

    return objective


OBJECTIVES = {
    "logits from outside the tape": with_logits_from_outside_the_tape,
    "a head off the tape": with_a_head_off_the_tape,
    "the gradient of the logits": penalty(True),
    "a gradient of a gradient": penalty(False),
}


@on_tensorflow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_custom_step_gets_the_gradients_that_its_tapes_would_give(objective):
    assert_trains_alike(lambda: classifier(kind=stepping(OBJECTIVES[objective])))


@pytest.mark.engines("tf-xla")
def test_a_custom_step_still_makes_no_whole_logits(compiled):  # noqa: F811
    x, y = normal(4, 512, 4), integers(1000, 4, 512)
    inputs = keras.Input((512, 4))
    kind = stepping(with_logits_from_outside_the_tape)
    model = kind(inputs, layers.Dense(1000)(inputs))
    model.compile("sgd", kd.losses.SparseCategoricalCrossentropy(True, chunks=16))
    kd.distribute(model, kd.DataParallel()).train_on_batch(x, y)
    assert compiled[0].memory_analysis().temp_size_in_bytes < 512 * 1000 * 4


@pytest.mark.engines("jax")
def test_a_custom_step_may_take_a_gradient_of_a_gradient():
    import jax

    class Penalised(keras.Model):
        def train_step(self, state, data):
            def loss(weights, x):
                return self.loss(data[1], self.stateless_call(weights, state[1], x)[0])

            def total(weights):
                value, slope = jax.value_and_grad(loss, 1)(weights, data[0])
                return value + 10 * ops.sum(slope**2)

            value, gradients = jax.value_and_grad(total)(state[0])
            weights, slots = self.optimizer.stateless_apply(state[2], gradients, state[0])
            return {"total": value}, (weights, state[1], slots, state[3])

    assert_trains_alike(lambda: classifier(kind=Penalised))


@pytest.mark.engines("jax")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", ["fully_sharded", "by_classes"])
def test_an_accelerator_takes_the_chunks_in_a_loop(kind, tied, monkeypatch):
    monkeypatch.setattr(kd.backends.current(), "device_kind", lambda: "gpu")
    data, quiet = (integers(40, 8, 8), integers(40, 8, 8, seed=1)), {"verbose": 0, "shuffle": False}
    # Three chunks don't divide a device's tokens.
    ours = kd.losses.SparseCategoricalCrossentropy(True, ignore_class=3, chunks=3)
    stock = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=3)
    model, reference = (language_model(loss, tied) for loss in (ours, stock))
    kd.distribute(model, megatron(tied=tied) if kind == "by_classes" else kd.FullySharded())
    assert_close(model.fit(*data, **quiet).history, reference.fit(*data, **quiet).history)
    assert_same_state(model, reference)
    assert_close(model.evaluate(*data, verbose=0), reference.evaluate(*data, verbose=0))
    step = kd.plan(model).compiled
    assert " while(" in step.text
    assert not re.search(r"all-gather\(.*/while/body", step.text)


def test_added_losses_outlive_the_trace_that_finds_the_fused_loss():
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return self.criterion(y, y_pred) + sum(self.losses)

    def fitted(losses, **more):
        keras.utils.set_random_seed(0)
        model = Own([keras.Input((8,)), keras.layers.Dense(4, activity_regularizer="l2")])
        model.criterion = losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.5))
        history = model.fit(normal(8, 8), integers(4, 8), verbose=0, **more).history
        return history, model.get_weights()

    assert_close(fitted(kd.losses, distribution=kd.DataParallel()), fitted(keras.losses))
