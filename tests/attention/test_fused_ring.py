"""cuDNN's kernels round a ring. Strict stand-ins compute for them, so no GPU is used."""

import functools

import numpy as np
import pytest

import keras_dtensor as kd

from ..support import assert_fits_like_stock
from .models import PADDINGS, attending, data
from .test_fused import AT_THE_END, runs  # noqa: F401
from .test_split import fitted

pytestmark = [pytest.mark.engines("jax"), pytest.mark.usefixtures("small_blocks", "runs")]


@pytest.fixture
def turns(monkeypatch):
    """The calls that really run. They leave NaN wherever cuDNN promises nothing."""
    import jax
    import jax.numpy as jnp
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    ran = []

    def scores(q, k, q_ends, k_ends, scale, mask_type, sliding_window_length, **_):
        jax.debug.callback(lambda: ran.append((q.shape, mask_type.name, sliding_window_length)))
        i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        seen = (i < q_ends[:, None, None]) & (j < k_ends[:, None, None])
        if "CAUSAL" in mask_type.name:
            seen &= (j <= i) & (i - j < (sliding_window_length or q.shape[1]))
        products = jnp.einsum("btnh,bsnh->bnts", q, repeated(k, q)) * scale
        return jnp.where(seen[:, None], products, -jnp.inf)

    def repeated(k, q):
        return jnp.repeat(k, q.shape[2] // k.shape[2], 2)

    def up_to(ends, x, rest=jnp.nan):
        return jnp.where((jnp.arange(x.shape[1]) < ends[:, None])[..., None, None], x, rest)

    def forward(q, k, v, q_seqlen, kv_seqlen, return_residual, **options):
        own = scores(q, k, q_seqlen, kv_seqlen, **options)
        result = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(own), repeated(v, q))
        return result, jnp.log(jnp.exp(own).sum(-1)) + 0 * result[..., 0].swapaxes(1, 2)

    def backward(res, grad_output, **options):
        q, k, v, _, q_ends, k_ends, *_, log_sums, result = res
        shares = jnp.exp(scores(q, k, q_ends, k_ends, **options) - log_sums[..., None])
        slopes = jnp.einsum("btnh,bsnh->bnts", grad_output, repeated(v, q))
        slopes -= jnp.einsum("btnh,btnh->bnt", grad_output, result)[..., None]
        slopes *= shares * options["scale"]
        by_k, by_v = (
            jnp.einsum("bnts,btnh->bsnh", *pair).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
            for pair in ((slopes, q), (shares, grad_output))
        )
        by_q = jnp.einsum("bnts,bsnh->btnh", slopes, repeated(k, q))
        return up_to(q_ends, by_q), up_to(k_ends, by_k), up_to(k_ends, by_v), None

    def replace(name, stand_in):
        monkeypatch.setattr(cudnn, name, functools.wraps(getattr(cudnn, name))(stand_in))

    replace("dot_product_attention", forward)
    replace("_dot_product_attention_bwd_rule", backward)
    return ran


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


def test_padding_at_the_start_goes_round_in_blocks_when_it_comes(turns):
    plan = fitted("rows", "llama", np.concatenate([AT_THE_END, PADDINGS[1:3]]))
    assert plan.compiled.attention[0].kernel == "fused" and not turns


def test_after_an_all_to_all_the_kernel_gets_whole_rows_of_its_own_heads(runs):  # noqa: F811
    fitted("tensor", "llama", AT_THE_END)
    assert set(runs) == {((4, 11, 1, 4), False, "PADDING_CAUSAL", None)}


@pytest.mark.parametrize(
    "sizes",
    [{"devices": 1}, {"pipeline": 2, "devices": 2}, {"context": 2, "devices": 2}],
    ids=["one device", "a stage of one", "a ring"],
)
def test_each_micro_batch_takes_the_kernel_if_its_own_padding_allows(turns, monkeypatch, sizes):
    monkeypatch.setattr("jax.debug.callback", lambda _: None)  # or the step would not be cut
    make = functools.partial(attending, "llama", heads=(3, 3))
    distribution = kd.HybridParallel(**sizes, micro_batches=3)
    plan = kd.plan(assert_fits_like_stock(make, distribution, *data()))
    assert plan.compiled.attention[0].kernel == "fused" and not plan.replicated
