"""What is made of a mask is that mask, and its parts multiply to it."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_dtensor.attention import parts, reading
from keras_dtensor.backends import attention as kernels

from ..support import ON_TENSORFLOW

pytestmark = pytest.mark.engines("jax", "tf-xla")

LENGTH = 6
COMPARISONS = [ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal]
SIDES = {
    "query": lambda i, j, ids: i,
    "key": lambda i, j, ids: j,
    "distance": lambda i, j, ids: ops.abs(i - j),
    "sum": lambda i, j, ids: i + j,
    "twice": lambda i, j, ids: i * 2,
    "ids of keys": lambda i, j, ids: ids[:, None],
    "ids of queries": lambda i, j, ids: ids[:, :, None],
    "zero": lambda i, j, ids: ops.zeros((), "int32"),
}
JOINS = {
    "and": ops.logical_and,
    "or": ops.logical_or,
    "product": lambda a, b: ops.cast(ops.cast(a, "int32") * ops.cast(b, "int32"), "bool"),
    "least": lambda a, b: ops.minimum(ops.cast(a, "float32"), ops.cast(b, "float32")) != 0,
}
sides = st.sampled_from(list(SIDES))
tests = st.tuples(st.sampled_from(COMPARISONS), sides, sides, st.integers(-3, 3))


def built(drawn, joins, ids):
    positions = ops.arange(LENGTH, dtype="int32")
    given = positions[None, :, None], positions[None, None], ids
    each = [compare(SIDES[a](*given), SIDES[b](*given) + shift) for compare, a, b, shift in drawn]
    mask = functools.reduce(
        lambda a, b: JOINS[b[0]](a, b[1]), zip(joins, each[1:], strict=False), each[0]
    )
    return ops.broadcast_to(mask, (2, LENGTH, LENGTH))[:, None]


def traced(function, ids):
    if ON_TENSORFLOW:
        import tensorflow as tf

        return tf.function(function, autograph=False)(ids)
    import jax

    graph = jax.make_jaxpr(function)(ids)
    return jax.extend.core.jaxpr_as_fun(graph)(ids)


@given(
    st.lists(tests, min_size=1, max_size=3),
    st.lists(st.sampled_from(list(JOINS)), min_size=2, max_size=2),
    st.booleans(),
)
def test_the_formula_and_its_parts_give_the_mask(drawn, joins, is_causal):
    found = []

    def function(ids):
        mask = built(drawn, joins, ids)
        formula = reading.recognise(
            kernels.current().value(mask), is_causal, (2, 1, LENGTH, LENGTH)
        )
        assert not formula.is_dense
        found.append(parts.of(formula, LENGTH, LENGTH))
        terms = formula.term, *found[0].vectors, *found[0].others
        return [mask, *map(formula.evaluate, terms)]

    ids = np.random.default_rng(0).integers(-1, 3, (2, LENGTH), "int32")
    mask, whole, *factors = map(np.asarray, traced(function, ids))
    mask = mask & np.tri(LENGTH, dtype=bool) if is_causal else mask
    before, after = (LENGTH if x is None else x for x in found[0][:2])
    band = np.triu(np.tri(LENGTH, k=after), -before)
    assert (whole == mask).all()
    assert (functools.reduce(np.multiply, factors, band) == mask).all()
