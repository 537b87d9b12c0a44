"""Strict stand-ins for cuDNN's kernels, which leave NaN wherever cuDNN promises nothing."""

import contextlib
import functools
from unittest import mock

import keras_dtensor as kd
from keras_dtensor import _compat

WIDE = {"preferred_element_type": "float32"}


def _record(ran, call):
    """A step with a callback is not cut into micro-batches, so it takes one only if asked."""
    import jax

    if ran is not None:
        jax.debug.callback(lambda: ran.append(call))


@contextlib.contextmanager
def whole_kernel(ran=None, fault=lambda result: result):
    """`ran` gets the calls that really run, and `fault` may spoil each result."""
    import jax
    import jax.numpy as jnp

    plain = jax.nn.dot_product_attention.__wrapped__

    @jax.custom_vjp
    def spoil_gradient(x, inside):
        return x

    spoil_gradient.defvjp(
        lambda x, inside: (x, inside), lambda inside, g: (jnp.where(inside, g, jnp.nan), None)
    )

    def kernel(
        q, k, v, bias, mask, q_ends, k_ends, *, scale, mask_type, sliding_window_length, **_
    ):
        about = q.shape, mask is not None, mask_type.name, sliding_window_length
        _record(ran, about)
        options = {"scale": scale, "is_causal": "CAUSAL" in mask_type.name}
        if sliding_window_length:
            options["local_window_size"] = sliding_window_length - 1, 0
        if bias is not None:
            assert bias.shape[2:] == (q.shape[1], k.shape[1]) and not sliding_window_length
            options["bias"] = bias
        if q_ends is None:
            return fault(plain(q, k, v, mask=mask, **options))
        asks, kept = (
            (jnp.arange(q.shape[1]) < ends[:, None])[..., None, None] for ends in (q_ends, k_ends)
        )
        given = spoil_gradient(q, asks), spoil_gradient(k, kept), spoil_gradient(v, kept)
        result = plain(*given, query_seq_lengths=q_ends, key_value_seq_lengths=k_ends, **options)
        return jnp.where(asks & (k_ends > 0)[:, None, None, None], fault(result), jnp.nan)

    def can_fuse(query, key, value, bias, **_):
        if bias is not None and bias.shape[2:] != (query.shape[1], key.shape[1]):
            return False
        return kd.backends.protocols.tracing.current is not None  # the reference has no kernel

    with (
        mock.patch.object(_compat.backend_nn, "_can_use_flash_attention", can_fuse),
        mock.patch("jax._src.nn.functions.cudnn_dot_product_attention", kernel),
    ):
        yield ran


@contextlib.contextmanager
def ring_kernels(ran=None, fault=lambda logsumexp: logsumexp, capability=9):
    """The forward and backward kernels apart, and the packed layout.

    `fault` may spoil the log-sum-exp of the first, and the result of the last.
    """
    import jax
    import jax.numpy as jnp
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    def scores(q, k, bias, q_ends, k_ends, scale, mask_type, sliding_window_length, **_):
        _record(ran, (q.shape, mask_type.name, sliding_window_length))
        i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        seen = (i < q_ends[:, None, None]) & (j < k_ends[:, None, None])
        if "CAUSAL" in mask_type.name:
            seen &= (j <= i) & (i - j < (sliding_window_length or q.shape[1]))
        products = jnp.einsum("btnh,bsnh->bnts", q, repeated(k, q), **WIDE) * scale
        if bias is not None and bias.size:
            assert bias.shape == (len(q), 1, q.shape[1], k.shape[1]) and not sliding_window_length
            products += bias
        return jnp.where(seen[:, None], products, -jnp.inf)

    def repeated(k, q):
        return jnp.repeat(k, q.shape[2] // k.shape[2], 2)

    def up_to(ends, x, rest=jnp.nan):
        return jnp.where((jnp.arange(x.shape[1]) < ends[:, None])[..., None, None], x, rest)

    def packed(q, k, v, q_seqlen, kv_seqlen, q_offsets, kv_offsets, **options):
        """Reads the offsets as cuDNN gets them from JAX: in elements of all rows end to end."""
        given = q_seqlen, kv_seqlen, q_offsets, kv_offsets
        cudnn.check_layout(
            *(x.astype("bfloat16") for x in (q, k, v)),
            None,
            *given,
            None,
            None,
            cudnn.AttentionLayout.BTNH,
        )
        fixed = [x.ravel()[: q_seqlen.size] for x in cudnn._fix_seqlen_offsets(*given, q, k)]
        flat = [x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v)]

        def members(x, lengths, offsets):
            places = jnp.arange(x.shape[1])[:, None] - offsets // x[0, 0].size
            return ((places >= 0) & (places < lengths)).astype("float32")

        is_own = members(flat[0], *fixed[::2]) @ members(flat[1], *fixed[1::2]).T > 0
        ends = [jnp.array([flat[0].shape[1]])] * 2
        own = scores(*flat[:2], None, *ends, **options)
        weights = jax.nn.softmax(jnp.where(is_own, own, -jnp.inf))
        result = jnp.einsum("bnts,bsnh->btnh", weights, repeated(flat[2], q))
        return fault(result.astype(q.dtype).reshape(q.shape))

    def forward(q, k, v, bias=None, *, q_seqlen, kv_seqlen, return_residual=False, **options):
        if "q_offsets" in options:
            return packed(q, k, v, q_seqlen, kv_seqlen, **options)
        own = scores(q, k, bias, q_seqlen, kv_seqlen, **options)
        result = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(own), repeated(v, q))
        return result.astype(q.dtype), fault(
            jax.nn.logsumexp(own, -1) + 0 * result[..., 0].swapaxes(1, 2)
        )

    def backward(res, grad_output, **options):
        q, k, v, bias, q_ends, k_ends, *_, logsumexp, result = res
        probabilities = jnp.exp(
            scores(q, k, bias, q_ends, k_ends, **options) - logsumexp[..., None]
        )
        ds = jnp.einsum("btnh,bsnh->bnts", grad_output, repeated(v, q), **WIDE)
        ds -= jnp.einsum("btnh,btnh->bnt", grad_output, result, **WIDE)[..., None]
        ds *= probabilities * options["scale"]
        dk, dv = (
            jnp.einsum("bnts,btnh->bsnh", *pair).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
            for pair in ((ds, q), (probabilities, grad_output))
        )
        dq = jnp.einsum("bnts,bsnh->btnh", ds, repeated(k, q))
        dq, dk, dv = (x.astype(q.dtype) for x in (dq, dk, dv))
        return up_to(q_ends, dq), up_to(k_ends, dk), up_to(k_ends, dv), None

    def replaced(name, stand_in):
        return mock.patch.object(cudnn, name, functools.wraps(getattr(cudnn, name))(stand_in))

    with (
        replaced("check_compute_capability", lambda least: capability >= float(least)),
        replaced("dot_product_attention", forward),
        replaced("_dot_product_attention_bwd_rule", backward),
    ):
        yield ran
