"""cuDNN's kernels round a ring. Strict stand-ins compute for them, so no GPU is used."""

import functools

import numpy as np
import pytest

import keras_dtensor as kd

from ..support import assert_fits_like_stock
from . import kernels
from .models import PADDINGS, attending, data
from .test_fused import AT_THE_END, runs  # noqa: F401
from .test_split import fitted

pytestmark = [pytest.mark.engines("jax"), pytest.mark.usefixtures("small_blocks", "runs")]


@pytest.fixture
def turns():
    with kernels.ring_kernels([]) as ran:
        yield ran


@pytest.mark.parametrize(
    ("way", "name", "calls"),
    [
        ("ring", "llama", {((4, 4, 9, 4), "PADDING_CAUSAL", None)}),
        ("ring", "mistral", {((4, 4, 9, 4), "PADDING_CAUSAL", 1)}),
        ("tensor_ring", "mistral", {((4, 6, 3, 4), "PADDING_CAUSAL", n) for n in (1, 2)}),
        ("both", "none", {((4, 8, 3, 4), "PADDING", None)}),
    ],
)
def test_the_kernels_turns_add_up(turns, way, name, calls):
    assert fitted(way, name, AT_THE_END).compiled.attention[0].kernel == "fused"
    assert set(turns) == calls


def test_padding_at_the_start_goes_round_in_blocks(turns):
    plan = fitted("rows", "llama", np.concatenate([AT_THE_END, PADDINGS[1:3]]))
    assert plan.compiled.attention[0].kernel == "blockwise" and not turns


def test_after_an_all_to_all_the_kernel_gets_whole_rows_of_its_own_heads(runs):  # noqa: F811
    fitted("tensor", "llama", AT_THE_END)
    assert set(runs) == {((4, 11, 1, 4), False, "PADDING_CAUSAL", None)}


@pytest.mark.parametrize(
    "sizes",
    [{"devices": 1}, {"pipeline": 2, "devices": 2}, {"context": 2, "devices": 2}],
    ids=["one device", "a stage of one", "a ring"],
)
def test_micro_batches_take_the_kernel(turns, monkeypatch, sizes):
    monkeypatch.setattr("jax.debug.callback", lambda _: None)  # or the step would not be cut
    make = functools.partial(attending, "llama", heads=(3, 3))
    distribution = kd.HybridParallel(**sizes, micro_batches=3)
    ids = PADDINGS[[0, 1, 4, 5, 1, 0]] if "context" in sizes else PADDINGS
    plan = kd.plan(assert_fits_like_stock(make, distribution, *data(ids)))
    assert plan.compiled.attention[0].kernel == "fused" and not plan.replicated
