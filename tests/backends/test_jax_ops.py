"""JAX's releases add and rename primitives. One that the planner does not know is never split."""

import keras
import pytest

from keras_dtensor.backends.passes.graph import Kind

pytestmark = pytest.mark.engines("jax")


def test_the_planner_knows_the_ops_of_common_functions_and_their_gradients():
    import jax

    from keras_dtensor.backends.jax import to_graph

    names = "tanh sigmoid gelu silu softplus softmax log_softmax elu mish relu leaky_relu"
    functions = [getattr(keras.activations, name) for name in names.split()]
    functions += [keras.ops.log2, keras.ops.erf, keras.ops.var, keras.ops.rms_normalization]
    functions.append(jax.checkpoint(keras.ops.tanh))
    loss = jax.value_and_grad(lambda x: sum(f(x @ x).sum() for f in functions))
    graph = to_graph.read(jax.make_jaxpr(loss)(jax.ShapeDtypeStruct((4, 4), "float32")), [])
    assert Kind.OPAQUE not in {op.kind for op in graph.ops}
