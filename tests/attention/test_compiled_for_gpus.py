"""cuDNN's kernel with a bias and in a view, compiled for GPUs that are not there."""

import functools
import re

import keras
import numpy as np
import pytest

import keras_dtensor as kd

from .models import attending
from .test_nested import mirrored, slope

pytestmark = [pytest.mark.cuda, pytest.mark.engines("jax")]


def by_name(inputs, outputs):
    return keras.Model(dict(zip(("x", "ids"), inputs, strict=True)), outputs)


def compiled(labels=True, distribution=None, **options):
    with kd.weightless():
        model = attending("llama", 512, by_name, width=64, dtype="mixed_bfloat16", **options)
    x = keras.KerasTensor((24, 512, 8))
    given = {"x": x, "ids": keras.KerasTensor((24, 512), "int32")}
    distribution = distribution or kd.DataParallel(kd.Mesh({"batch": 8}))
    return kd.plan(
        model, distribution, (given, x) if labels else given, compile_for="h100"
    ).compiled


@pytest.mark.parametrize("stages", [1, 2])
def test_micro_batches_on_one_gpu_a_stage_take_the_kernel_without_a_conditional(stages):
    distribution = kd.HybridParallel(pipeline=stages, micro_batches=8, devices=stages)
    step = compiled(distribution=distribution, heads=(4, 4))
    assert "fmhaSoftmaxBackward" in step.text
    assert " conditional(" not in step.text


@pytest.mark.parametrize("around", [None, mirrored])
def test_the_kernel_gets_a_shared_bias_and_the_parts_of_the_mask(around):
    step = compiled(bias="relative", around=around)
    assert step.attention[0][1:] == ("fused", "causal, padding, a bias", "")
    (call,) = re.findall(r".*fmhaScaleBiasSoftmaxBackward.*", step.text)
    assert "PADDING_CAUSAL" in call and "bf16[1,4,512,512]" in call
    assert {c.op for c in step.collectives} == {"all-reduce"}


def placed(distribution):
    x = keras.Input((512, 64))
    with kd.scope.placement("cpu", "0:0-1"):
        early = keras.layers.MultiHeadAttention(2, 64, dtype="mixed_bfloat16")(x, x)
    with kd.scope.placement("cpu", "0:2-3"):
        model = keras.Model(x, keras.layers.Dense(64)(early))
    model.compile("sgd", "mse")
    batch = (keras.KerasTensor((8, 512, 64)),) * 2
    return kd.plan(model, distribution, batch, compile_for="h100").compiled


def test_stages_made_by_hand_attend_in_blocks():
    step = placed(kd.DataParallel(micro_batches=2))
    assert step.attention[0].kernel == "blockwise" and step.turns


def test_without_micro_batches_each_placed_device_runs_the_kernel_on_its_own_rows():
    calls = re.findall(r".*custom-call.*__cudnn\$fmha.*", placed(kd.DataParallel()).text)
    assert any("Backward" in call for call in calls)
    for call in calls:
        assert set(re.findall(r"bf16\[(\d+),", call)) == {"4"}
        assert re.search(r'"dimensions": ?\["4", ?"2", ?"512", ?"512"\]', call)


@pytest.mark.parametrize("parts", [1, 2])
def test_the_kernels_go_round_a_ring_and_no_key_is_gathered(parts):
    with kd.weightless():
        model = attending("mistral", 2048, by_name, heads=(2, 1), width=64, dtype="mixed_bfloat16")
    x = keras.KerasTensor((parts, 2048, 8))
    batch = {"x": x, "ids": keras.KerasTensor((parts, 2048), "int32")}, x
    distribution = kd.HybridParallel(context=8, micro_batches=parts, devices=8)
    step = kd.plan(model, distribution, batch, compile_for="h100").compiled
    assert step.context[0].method == "all-to-all among 2 and a ring of 4"
    (call,) = re.findall(r".*custom_call_target=.*fmhaSoftmaxBackward.*", step.text)
    assert "PADDING_CAUSAL" in call and "bf16[1,512,1,64]" in call and "f32[1,1,512]" in call
    own = {(c.op, c.dtype) for c in step.collectives if c.layer.endswith("attend")}
    assert ("collective-permute", "bfloat16") in own and ("all-gather", "bfloat16") not in own


def test_a_view_can_take_its_own_gradient_of_the_kernel():
    def around(attend, *given):
        return mirrored(functools.partial(slope, attend), *given)

    step = compiled(labels=False, around=around)
    assert "fmhaSoftmaxBackward" in step.text and not step.collectives


def llama(length, gpu, **inputs):
    hub = pytest.importorskip("keras_hub").models
    with kd.weightless():
        model = hub.LlamaCausalLM(hub.LlamaBackbone(64, 1, 4, 256, 64, 2, dtype="bfloat16"))
    model.compile("sgd", kd.losses.SparseCategoricalCrossentropy(True), weighted_metrics=[])
    ids = np.ones((2, length), "int32")
    x = {"token_ids": ids} | {name: ids * own for name, own in inputs.items()}
    return kd.plan(model, kd.HybridParallel(devices=2), (x, ids), compile_for=gpu).compiled


@pytest.mark.parametrize(
    ("gpu", "name", "why", "calls"),
    [
        ("h100", "document_ids", "by offsets", 1),
        ("a100", "document_ids", "by tiles", 3),
        ("h100", "padding_mask", "by tiles", 3),
    ],
)
def test_packed_rows_and_left_padding_run_on_the_kernel_and_the_host_never_waits(
    gpu, name, why, calls
):
    step = llama(2048, gpu, **{name: np.arange(2048, dtype="int32") // 1100})
    assert step.attention[0][1::2] == ("fused", why)
    assert len(re.findall(r'target="__cudnn\$fmha\w*Backward"', step.text)) == calls
    assert not re.search(r" conditional\(|2048,2048\]", step.text)
    assert step.text.count(" while(") == step.text.count('"known_trip_count"') == 1  # the loss's
