"""`dot_product_attention` over a split sequence: by all-to-all, round a ring, or both."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_dtensor as kd
from keras_dtensor.attention.load_balancing import LoadBalancer

from ..support import assert_fits_like_stock
from .models import PADDINGS, attending, data

pytestmark = pytest.mark.usefixtures("small_blocks")

UNDER_XLA = pytest.mark.engines("jax", "tf-xla")
# The query heads and the key heads, the distribution's sizes, and what the plan should say.
WAYS = {
    "heads": ((4, 2), {"context": 4}, "all-to-all among 4"),
    "tensor": ((4, 2), {"context": 2, "tensor": 2}, "all-to-all among 2"),
    "ring": ((9, 3), {"context": 4}, "a ring of 4"),
    "both": ((6, 3), {"context": 4}, "all-to-all among 2 and a ring of 2"),
    "rows": ((3, 3), {"context": 2, "fsdp": 2}, "a ring of 2"),
    "tensor_ring": ((6, 2), {"context": 2, "tensor": 2}, "a ring of 2"),
    "parts": ((9, 3), {"context": 2, "micro_batches": 3, "remat": True}, "a ring of 2"),
}


def fitted(way, name, ids=PADDINGS, **options):
    heads, sizes, _ = WAYS[way]
    make = functools.partial(attending, name, ids.shape[1], heads=heads, **options)
    return kd.plan(assert_fits_like_stock(make, kd.HybridParallel(**sizes), *data(ids)))


def sent(plan):
    collectives = plan.compiled.collectives
    return {c.op for c in collectives if c.layer.endswith("attend") and "context" in c.axes}


@UNDER_XLA
@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("heads", "llama"),
        ("tensor", "packed"),
        ("ring", "mistral"),
        ("both", "keras"),
        ("rows", "product"),
        ("tensor_ring", "both_ways"),
        ("parts", "llama"),
    ],
)
def test_any_mask_and_padding_and_an_uneven_length_equal_one_device(way, name):
    plan = fitted(way, name)
    ((_, method),) = plan.compiled.context
    assert method == WAYS[way][2] and f"attend: {method}" in plan.summary()
    assert "all-to-all" in sent(plan)
    assert "ring" not in method or "collective-permute" in sent(plan)
    assert not plan.replicated


@pytest.mark.engines("tf-dtensor")
def test_dtensor_splits_the_queries_of_the_plain_ops():
    plan = fitted("heads", "mistral", np.pad(PADDINGS, [(0, 0), (0, 1)]))
    assert plan.compiled.attention[0].kernel == "plain" and len(plan.compiled.context) == 1


@UNDER_XLA
@pytest.mark.parametrize(
    ("way", "name", "bias"),
    [("heads", "llama", "relative"), ("ring", "llama", "by_pairs"), ("both", "none", "lowest")],
)
def test_a_bias_gets_its_gradient(way, name, bias):
    """Beside the lowest bias, keys that only make the length even must still count for nothing."""
    fitted(way, name, bias=bias)


@UNDER_XLA
@pytest.mark.parametrize("heads", [(4, 2), (1, 1)])
def test_memory_stays_level_as_the_length_and_the_devices_double(heads, monkeypatch):
    monkeypatch.setattr(kd.attention.blocks, "LARGEST_ON_CPUS", 32)

    def working(parts):
        model = attending("llama", 128 * parts, heads=heads, width=64)
        shapes = data(np.ones((1, 128 * parts), "int32"))
        distribution = kd.HybridParallel(context=parts, devices=parts)
        kd.distribute(model, distribution).train_on_batch(*shapes)
        return kd.plan(model).compiled.working_bytes

    assert working(4) < 1.3 * working(2)


@pytest.mark.engines("jax")
@settings(max_examples=6)  # each compiles its ops anew
@given(st.integers(2, 5), st.integers(1, 2), st.integers(2, 40))
def test_each_pair_of_tokens_meets_once_and_the_causal_work_is_even(count, outer, tokens):
    balancer, heads = LoadBalancer(count, outer, count), 2 * outer
    places = np.broadcast_to(np.arange(1, tokens + 1)[:, None, None], (1, tokens, heads, 1))
    folded = balancer.fold(places)
    np.testing.assert_array_equal(balancer.unfold(folded)[:, :tokens], places)
    pairs = np.tril(np.arange(1, tokens**2 + 1).reshape(1, 1, tokens, tokens))
    met = keras.ops.convert_to_numpy(balancer.fold_scores(pairs, heads))[0]
    np.testing.assert_array_equal(np.sort(met[met > 0]), pairs[pairs > 0].repeat(heads))
    length = balancer.shard_length(tokens)
    work = (met > 0).reshape(-1, length, count, length).sum((1, 3))
    assert np.ptp(work) <= 2 * length
