"""Users' functions under `jit`, `tf.function` and their kin, whose traces the frameworks keep."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dtensor as kd
from keras_dtensor import context
from keras_dtensor.backends.protocols import tracing

from ..fuzz import helpers
from ..fuzz.training import custom_step
from ..support import ON_TENSORFLOW, assert_close, assert_fits_like_stock, mlp, normal
from ..tensors.support import gradient

pytestmark = pytest.mark.usefixtures("small_blocks")

X = normal(4, 9, 4)


def around(layer, kind=keras.Sequential):
    model = kind([keras.Input((9, 4)), layers.Dense(4), layer, layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def attending(helper):
    return around(helpers.HelpedAttention(helper))


def causal_attention(query):
    scores = np.einsum("btnh,bsnh->bnts", query, query) / np.sqrt(query.shape[-1])
    shares = np.exp(scores) * np.tri(query.shape[1])
    return np.einsum("bnts,bsnh->btnh", shares / shares.sum(-1, keepdims=True), query)


@pytest.mark.parametrize("helper", helpers.HELPERS)
def test_attention_in_a_helper_trains_as_on_one_device_after_planning(helper, engine):
    make, distribution = (
        functools.partial(attending, helper),
        kd.HybridParallel(tensor=2, remat=True),
    )
    model = assert_fits_like_stock(make, distribution, X, X)
    has_loops = engine == "jax" or (engine == "tf-xla" and helper != "vmap")
    assert kd.plan(model).compiled.attention[0].kernel == ("blockwise" if has_loops else "plain")


def test_a_helper_is_unharmed_by_the_steps_that_called_it():
    model, query = attending("jit"), normal(4, 9, 2, 4)
    model.fit(X, X, verbose=0, distribution=kd.HybridParallel(remat=True, devices=1))
    assert_close(helpers.jitted(ops.convert_to_tensor(query)), causal_attention(query))


def compiled_layers(with_experts):
    return around(helpers.CompiledLayers(with_experts))


@pytest.mark.parametrize("with_experts", [False, True])
def test_layers_in_a_compiled_function_train_as_on_one_device(with_experts):
    make = functools.partial(compiled_layers, with_experts)
    assert_fits_like_stock(make, kd.HybridParallel(fsdp=2, remat=True), X, X, batch_size=3)


@pytest.mark.engines("tf-xla", "tf-dtensor")
def test_a_tf_function_never_reads_the_variables_that_a_model_has_left():
    model, x = compiled_layers(False), ops.convert_to_tensor(X)
    layer = model.layers[1]
    before = layer.helper(x)
    model.fit(X, X, verbose=0, distribution=kd.DataParallel())
    with pytest.raises(RuntimeError, match="is used inside a tf.function"):
        layer.helper(x)
    kd.distribute(model, None)
    assert_close(layer.helper(x), layer.second(layer.first(x)))
    assert not np.allclose(layer.helper(x), before, atol=1e-3)


@pytest.mark.engines("tf-xla")
def test_a_tf_variable_that_its_owner_still_uses_costs_no_trace_at_each_call():
    model, traces = mlp(), []
    kept = model.weights[0].value
    kd.distribute(model, kd.DataParallel())
    total = helpers.compiled(lambda: traces.append(1) or ops.sum(kept))
    total()
    before = len(traces)
    assert_close([total(), total()], [kept.numpy().sum()] * 2)
    assert len(traces) == before


def input_gradient(query):
    def total(x):
        return ops.sum(ops.square(helpers.jitted(x)))

    return gradient(total, query)


def penalised():
    def call(x):
        return 0.1 * ops.reshape(input_gradient(ops.reshape(x, (-1, 9, 2, 2))), (-1, 9, 4))

    return around(layers.Lambda(call, lambda shape: shape))


def test_a_second_derivative_through_a_helper_takes_the_plain_path():
    model = assert_fits_like_stock(penalised, kd.DataParallel(), X, X, tolerance=1e-4)
    assert kd.plan(model).compiled.attention[0].kernel == "plain"


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(256, "tanh"), layers.Dense(4)

    def call(self, x):
        return x + self.down(self.up(x))


class JittedStep(keras.Sequential):
    train_step = custom_step(jit=True)


class JittedBlocks(keras.Sequential):
    def call(self, x, training=None):
        stock = functools.partial(keras.Sequential.call, self)
        return helpers.compiled(lambda x: stock(x))(x) if tracing.current else stock(x)


def deep(kind):
    model = kind([keras.Input((64, 4)), *(Block() for _ in range(6))])
    model.compile("sgd", "mse")
    return model


@pytest.mark.engines("jax", "tf-xla")
@pytest.mark.parametrize("kind", [JittedStep, JittedBlocks])
def test_recomputation_saves_memory_inside_a_compiled_function(kind):
    make, x = functools.partial(deep, kind), normal(8, 64, 4)
    without, recomputed = (
        kd.plan(assert_fits_like_stock(make, kd.DataParallel(remat=remat), x, x)).compiled
        for remat in (False, True)
    )
    assert recomputed.working_bytes < 0.7 * without.working_bytes


@pytest.mark.engines("jax")
def test_recomputation_that_cannot_see_the_layers_says_so():
    class Looped(keras.Sequential):
        def call(self, x, training=None):
            once = functools.partial(keras.Sequential.call, self)
            return ops.scan(lambda x, _: (once(x),) * 2, x, ops.arange(2))[0]

    x = normal(4, 64, 4)
    with pytest.warns(UserWarning, match="remat=True finds nothing to recompute"):
        deep(Looped).train_on_batch(x, x, distribution=kd.DataParallel(remat=True))


@functools.cache
def first_trace(shape):
    """A cache of the user's own, which no key of ours can reach."""
    if ON_TENSORFLOW:
        import tensorflow as tf

        return tf.function(helpers.attend).get_concrete_function(tf.TensorSpec(shape))
    import jax

    traced = jax.make_jaxpr(helpers.attend)(jax.ShapeDtypeStruct(shape, "float32"))
    return lambda query: jax.extend.core.jaxpr_as_fun(traced)(query)[0]


@pytest.mark.engines("jax", "tf-xla")
def test_a_placeholder_is_never_lowered():
    def call(x):
        return first_trace((4, 9, 1, 4))(x[:, :, None])[:, :, 0] if tracing.current else x

    model = kd.distribute(around(layers.Lambda(call, lambda shape: shape)), kd.DataParallel())
    first_trace.cache_clear()
    kd.plan(model, kd.DataParallel(), (X, X))
    with pytest.raises(RuntimeError, match="traced for the planner"):
        model.predict_on_batch(X)


@pytest.mark.engines("jax", "tf-dtensor")
@pytest.mark.parametrize("remat", [False, True], ids=["compiling", "planning"])
def test_tracing_again_has_a_bound(remat):
    def call(x):
        if tracing.current is not None:
            raise context.Retrace
        return x

    model = mlp(middle=[layers.Lambda(call, lambda shape: shape)])
    with pytest.raises(kd.EngineError, match="was traced 10 times"):
        model.train_on_batch(normal(4, 8), normal(4, 4), distribution=kd.DataParallel(remat=remat))


@pytest.mark.engines("tf-xla", "tf-dtensor")
def test_a_steps_graph_goes_with_its_model_even_with_a_custom_gradient():
    graphs = []

    @ops.custom_gradient
    def squared(x):
        graphs.append(weakref.ref(x.graph))
        return x * x, lambda *given, upstream=None: 2 * x * (given[0] if given else upstream)

    stack = [layers.Dense(4), layers.Lambda(squared, (4,))]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile("sgd", "mse")
    model.fit(normal(8, 4), normal(8, 4), verbose=0, distribution=kd.DataParallel())
    step = graphs[-1]
    del model, stack
    gc.collect()
    assert step() is None
