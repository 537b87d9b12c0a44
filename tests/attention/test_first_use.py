"""The check of a kernel before its first use. Stand-ins compute for cuDNN, so no GPU is used."""

import functools
import warnings
from unittest import mock

import pytest

import keras_dtensor as kd
from keras_dtensor.attention import first_use
from keras_dtensor.attention.first_use import Variant
from keras_dtensor.backends import attention

from ..support import assert_fits_like_stock
from . import kernels
from .models import PADDINGS, attending, data

pytestmark = [pytest.mark.engines("jax"), pytest.mark.usefixtures("as_on_a_gpu")]

VARIANTS = [
    Variant("bfloat16", 128, 4, causal=True, window=True, lengths=True),
    Variant("bfloat16", 64, 1),
    Variant("bfloat16", 64, 2, causal=True, lengths=True),
    Variant("bfloat16", 64, 2, causal=True, lengths=True, bias=True),
    Variant("bfloat16", 64, 1, dense_mask=True),
    Variant("bfloat16", 64, 1, lengths=True, logsumexp=True),
    Variant("bfloat16", 64, 2, causal=True, window=True, lengths=True, logsumexp=True),
    Variant("bfloat16", 64, 2, causal=True, method="offsets"),
    Variant("bfloat16", 64, 1, causal=True, window=True, method="offsets"),
    Variant("bfloat16", 64, 2, causal=True, lengths=True, method="tiles"),
    Variant("bfloat16", 64, 1, causal=True, window=True, lengths=True, method="tiles"),
    Variant("bfloat16", 64, 1, lengths=True, method="tiles"),
]
AT_THE_END = data(PADDINGS[[0, 1, 4, 5]])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(attention.current(), "runs_on_accelerator", lambda: True)
    monkeypatch.setattr(first_use, "faults", {})


def wrong_gradient(result):
    import jax

    return 1.2 * result - jax.lax.stop_gradient(0.2 * result)


def unsupported(_):
    raise RuntimeError("no engine supports this graph")


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_kernel_that_only_rounds_passes(variant):
    with kernels.whole_kernel(), kernels.ring_kernels():
        assert first_use.is_sound(variant), first_use.faults


@pytest.mark.parametrize(
    ("kernel", "fault", "variant", "told"),
    [
        (kernels.whole_kernel, lambda x: x.at[1, 5].set(float("nan")), 2, "its result is off"),
        (kernels.whole_kernel, wrong_gradient, 1, "its gradient by the query is off by 20%"),
        (kernels.whole_kernel, unsupported, 4, "it raised RuntimeError: no engine"),
        (kernels.ring_kernels, lambda x: x + 0.1, 5, "its result is off by 1.%"),
        (kernels.ring_kernels, wrong_gradient, 7, "its gradient by the query is off by 20%"),
    ],
)
def test_a_fault_is_found_and_told_once(kernel, fault, variant, told):
    with kernel(fault=fault):
        with pytest.warns(UserWarning, match=f"failed its check: {told}"):
            assert not first_use.is_sound(VARIANTS[variant])
        with warnings.catch_warnings(action="error"):
            assert not first_use.is_sound(VARIANTS[variant])


def fitted(name, distribution, **options):
    make = functools.partial(attending, name, **options)
    return kd.plan(assert_fits_like_stock(make, distribution, *AT_THE_END)).compiled.attention[0]


@pytest.mark.usefixtures("small_blocks")
def test_a_step_checks_the_variant_that_it_takes():
    with kernels.whole_kernel():
        assert fitted("mistral", kd.DataParallel()).kernel == "fused"
    assert first_use.faults == {Variant("float32", 4, 2, True, True, True): ""}


@pytest.mark.parametrize(
    ("name", "is_long", "context", "taken"),
    [
        ("llama", True, 1, "blockwise"),
        ("llama", True, 2, "blockwise"),
        ("product", True, 1, "blockwise"),
        ("llama", False, 1, "plain"),
    ],
    ids=["recognised", "ring", "dense", "short"],
)
def test_a_step_goes_round_a_wrong_kernel(request, name, is_long, context, taken):
    if is_long:
        request.getfixturevalue("small_blocks")
    with (
        kernels.whole_kernel(fault=wrong_gradient),
        kernels.ring_kernels(fault=lambda x: x + 1),
        pytest.warns(UserWarning, match="failed its check"),
    ):
        assert fitted(name, kd.HybridParallel(context=context), heads=(3, 3)).kernel == taken
    assert [variant.logsumexp for variant in first_use.faults] == [context > 1]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("capability", "cudnn", "width", "taken"),
    [(10, 92200, 256, "blockwise"), (10, 92300, 256, "fused"), (9, 91000, 256, "fused")],
)
def test_wide_heads_on_blackwell_need_a_new_cudnn(monkeypatch, capability, cudnn, width, taken):
    from keras_dtensor.backends.xla import _compat

    monkeypatch.setattr(attention.current(), "runs_on_accelerator", lambda: False)
    with (
        kernels.whole_kernel(),
        mock.patch.object(*_compat.HAS_CAPABILITY, lambda least: capability >= float(least)),
        mock.patch.object(*_compat.CUDNN_VERSION, lambda: cudnn),
    ):
        model = kd.distribute(attending("llama", width=width), kd.DataParallel())
        model.predict_on_batch(AT_THE_END[0])
    assert kd.plan(model).compiled.attention[0].kernel == taken
