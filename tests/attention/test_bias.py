"""Attention in blocks takes a bias as it is given, and trains it as stock Keras does."""

import functools
import re

import numpy as np
import pytest

import keras_dtensor as kd

from ..support import assert_fits_alike
from .models import PADDINGS, attending, data
from .test_blockwise import by_heads, in_small_blocks, told

pytestmark = pytest.mark.engines("jax", "tf-xla")


@in_small_blocks
@pytest.mark.parametrize(
    ("bias", "mask", "shown"),
    [
        ("alibi", "llama", "causal, padding, a bias"),
        ("relative", "mistral", "causal, window, padding, a bias"),
        ("by_pairs", "none", "a bias"),
        # One row has nothing but padding, so its scores are all -1e9.
        ("additive", "none", "a bias"),
        # Below a masked score, so a query among the padding at the start sees the later keys.
        ("lowest", "numpy", "causal, a bias"),
    ],
)
def test_it_trains_as_on_one_device(bias, mask, shown):
    make = functools.partial(attending, mask, bias=bias)
    model, _ = assert_fits_alike(make, by_heads(), *data(), epochs=2)
    assert told(model)[1:] == ("blockwise", shown, "")


@in_small_blocks
def test_it_is_recomputed_in_mixed_precision():
    make = functools.partial(attending, "llama", bias="relative", dtype="mixed_bfloat16")
    model, _ = assert_fits_alike(make, kd.FullySharded(remat=True), *data(), tolerance=2e-2)
    assert told(model).kernel == "blockwise"


@in_small_blocks
def test_a_query_with_nothing_but_minus_infinity_is_nan_as_in_keras():
    model, (x, _) = attending("none", bias="infinite"), data()
    expected = model.predict(x, verbose=0)
    assert (np.isnan(expected).all((1, 2)) == ~PADDINGS.any(1)).all()
    actual = kd.distribute(model, by_heads()).predict(x, verbose=0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("bias", ["alibi", "relative"])
def test_a_bias_is_not_expanded(bias):
    model = kd.distribute(attending("llama", 512, bias=bias), kd.DataParallel())
    model.train_on_batch(*data(np.ones((12, 512), "int32")))
    step = kd.plan(model).compiled
    squares = set(re.findall(r"\[([\d,]*)512,512[\],]", step.text))
    assert squares <= ({"", "4,", "1,4,", "1,1,"} if bias == "relative" else set())
    assert bias == "relative" or step.traffic_bytes < 30_000
