"""The kernel for TPUs, interpreted on CPUs and lowered for a TPU. libtpu is never loaded."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor import _compat

from ..support import SQUARE, assert_fits_alike
from .models import PADDINGS, attending, data
from .test_blockwise import by_heads, told

pytestmark = [pytest.mark.engines("jax"), pytest.mark.usefixtures("small_blocks")]


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    """Only inside a step, so that the reference is an ordinary one. libtpu is never loaded."""
    import types

    import jax

    def devices(*args, stock=jax.devices):
        is_inside = kd.backends.protocols.tracing.current is not None and not args
        return [types.SimpleNamespace(platform="tpu")] if is_inside else stock(*args)

    monkeypatch.setattr(jax, "devices", devices)
    monkeypatch.setattr(kd.backends.current(), "device_kind", lambda: "tpu")
    with mock.patch.object(_compat.backend_nn, "wrap_flash_attention") as splash:
        yield
    assert not splash.called


@pytest.mark.usefixtures("as_on_a_tpu")
@pytest.mark.parametrize("length", [5, 11])
def test_unmasked_attention_on_tpus_is_not_left_to_the_causal_kernel(length):
    make = functools.partial(attending, "none", length)
    model, _ = assert_fits_alike(make, kd.DataParallel(), *data(np.ones((4, length), "int32")))
    assert told(model).kernel == ("plain" if length == 5 else "splash")


@pytest.mark.usefixtures("as_on_a_tpu")
@pytest.mark.parametrize("name", ["mistral", "both_ways"])
def test_each_device_runs_the_kernel_on_its_own_rows_and_heads(name):
    from keras_dtensor.backends.jax import splash_kernel

    with mock.patch.object(splash_kernel, "attend", wraps=splash_kernel.attend) as attend:
        model, _ = assert_fits_alike(lambda: attending(name), by_heads(), *data(PADDINGS))
    assert told(model).kernel == "splash"
    assert {call.args[0].shape for call in attend.call_args_list} == {(3, 11, 2, 4)}


def test_both_passes_are_lowered_for_a_tpu(monkeypatch):
    import jax

    from keras_dtensor.backends.jax import splash_kernel

    def total(query, key, ids):
        return splash_kernel.attend(query, key, key, ids, ids, 0.1, 30.0, (None, 0)).sum()

    monkeypatch.setattr(splash_kernel, "is_interpreted", lambda: False)
    query, key = (jax.ShapeDtypeStruct((2, 1000, heads, 64), "bfloat16") for heads in (4, 2))
    traced = jax.jit(jax.grad(total, (0, 1))).trace(query, key, np.zeros((2, 1000), "int32"))
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 3


@pytest.mark.usefixtures("as_on_a_tpu")
def test_a_soft_cap_is_applied_on_tpus():
    ops, fused = keras.ops, keras.ops.dot_product_attention

    def capped(query, key, value, mask):
        if kd.backends.protocols.tracing.current is not None:
            return fused(query, key, value, mask=mask, attn_logits_soft_cap=0.5)
        key, value = (ops.repeat(x, 2, 2) for x in (key, value))
        scores = ops.tanh(ops.einsum("btnh,bsnh->bnts", query, key) / 2 / 0.5) * 0.5
        return ops.einsum("bnts,bsnh->btnh", ops.softmax(ops.where(mask, scores, -1e30)), value)

    with mock.patch.object(keras.ops, "dot_product_attention", capped):
        assert_fits_alike(lambda: attending("llama"), kd.DataParallel(SQUARE), *data())
