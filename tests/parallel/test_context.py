"""`HybridParallel(context=...)`: the sequence is really split, and the numbers are one device's."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dtensor as kd

from ..experts import models as experts
from ..support import (
    assert_close,
    assert_fits_like_stock,
    assert_same_state,
    integers,
    mlp,
    normal,
)
from .test_hybrid import IDS, llama, share, transformer

pytestmark = pytest.mark.usefixtures("small_blocks")

UNDER_XLA = pytest.mark.engines("jax", "tf-xla")


def text(rows, length):
    """With padding at the start of one row, and at the end of the last."""
    ids, mask = integers(33, rows, length), np.ones((rows, length), bool)
    mask[0, :3] = mask[-1, -2:] = False
    return {"token_ids": ids, "padding_mask": mask}, np.roll(ids, -1, 1), mask.astype("float32")


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"context": 4}, (2, 10)),
        ({"context": 2, "fsdp": 2, "remat": True, "micro_batches": 2}, (4, 8)),
        ({"context": 2, "tensor": 2, "sequence_parallel": True}, (2, 8)),
    ],
    ids=["alone", "fsdp", "tensor"],
)
def test_a_transformer_equals_one_device_and_its_state_is_split(options, shape, engine):
    ids, make = integers(33, *shape), functools.partial(transformer, length=shape[1])
    distribution = kd.HybridParallel(**options)
    model = assert_fits_like_stock(make, distribution, ids, ids[::-1])
    assert share(model) < (0.6 if engine == "tf-dtensor" else 0.35)
    notes = " ".join(kd.plan(model).replicated)
    is_even = shape[1] % options["context"] == 0
    assert ("don't divide" in notes) == (engine == "tf-dtensor" and not is_even)
    assert engine == "tf-dtensor" or "at once" not in notes


def mistral():
    models = pytest.importorskip("keras_hub").models
    return _compiled(
        models.MistralCausalLM(models.MistralBackbone(33, 1, 2, 16, 32, 1, sliding_window=3))
    )


def gemma():
    models = pytest.importorskip("keras_hub").models
    caps = {"attention_logit_soft_cap": 0.5, "final_logit_soft_cap": 2.0}
    window = {"use_sliding_window_attention": True, "sliding_window_size": 4}
    return _compiled(
        models.GemmaCausalLM(models.GemmaBackbone(33, 1, 2, 1, 16, 32, 4, **caps, **window))
    )


def gpt2(dropout=0):
    models = pytest.importorskip("keras_hub").models
    return _compiled(models.GPT2CausalLM(models.GPT2Backbone(33, 1, 2, 16, 32, dropout, 16)))


def _compiled(model):
    loss = kd.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, weighted_metrics=["accuracy"])
    return model


@pytest.mark.parametrize(("make", "length"), [(mistral, 10), (gemma, 12)])
def test_rotary_embeddings_windows_and_soft_caps_equal_one_device(make, length):
    assert_fits_like_stock(make, kd.HybridParallel(context=4), *text(2, length)[:2])


def test_positions_and_dropout_equal_our_one_device():
    def fitted(parts):
        keras.utils.set_random_seed(0)
        model = kd.distribute(gpt2(0.3), kd.HybridParallel(context=parts, devices=parts))
        return model, model.train_on_batch(*text(2, 12))

    (model, logs), (reference, expected) = fitted(4), fitted(1)
    assert_close(logs, expected)
    assert_same_state(model, reference)


@pytest.mark.engines("jax")
def test_generation_equals_one_device():
    model, prompt = llama(), {**text(2, 10)[0], "padding_mask": np.tile(np.arange(10) < 4, (2, 1))}
    expected = model.generate(prompt, stop_token_ids=None)["token_ids"]
    kd.distribute(model, kd.HybridParallel(context=4))
    assert_close(model.generate(prompt, stop_token_ids=None)["token_ids"], expected, 0)


class ByHand(layers.Layer):
    def __init__(self, keys_first):
        super().__init__()
        self.keys_first = keys_first

    def call(self, x):
        q = ops.reshape(x, (-1, x.shape[1], 2, 4))
        k, v = ops.tanh(q), ops.sin(q)
        given = ("bsnh,btnh->bnts", k, q) if self.keys_first else ("btnh,bsnh->bnts", q, k)
        mixed = ops.einsum("bnts,bsnh->btnh", ops.softmax(ops.einsum(*given)), v)
        return ops.reshape(mixed, (-1, *x.shape[1:]))


def sequential(*middle, length=256):
    model = keras.Sequential([keras.Input((length, 8)), layers.Dense(8), *middle, layers.Dense(8)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


@pytest.mark.parametrize("keys_first", [False, True])
def test_attention_by_hand_equals_one_device_in_a_share_of_the_memory(keys_first, engine):
    def working(parts):
        distribution = kd.HybridParallel(context=parts, devices=parts)
        make, data = lambda: sequential(ByHand(keys_first)), normal(2, 1, 256, 8)
        plan = kd.plan(assert_fits_like_stock(make, distribution, *data))
        assert not plan.replicated
        return plan.compiled.working_bytes

    split = working(4)
    assert engine == "tf-dtensor" or split < working(1) / 2


def test_a_recurrent_layer_gets_the_whole_sequence_and_the_plan_says_so():
    def make():
        gru = layers.GRU(4, return_sequences=True, name="gru")
        return sequential(layers.Masking(), layers.Bidirectional(gru), length=8)

    x, y = normal(2, 2, 8, 8)
    x[0, 5:] = 0
    plan = kd.plan(assert_fits_like_stock(make, kd.HybridParallel(context=4), x, y))
    assert "forward_gru (a recurrent layer needs all of it)" in plan.summary()


@pytest.mark.engines("jax")
def test_the_plan_says_when_there_is_no_sequence_to_split():
    model = mlp()
    data = normal(4, *model.input_shape[1:]), normal(4, *model.output_shape[1:])
    model.fit(*data, verbose=0, distribution=kd.HybridParallel(context=4))
    assert "no layer's output is a sequence" in kd.plan(model).summary()


@UNDER_XLA
def test_the_inputs_and_the_logits_of_the_loss_are_split():
    def compiled(parts):
        inputs = keras.Input((512,), dtype="int32")
        model = keras.Model(inputs, layers.Dense(1024)(layers.Embedding(33, 4)(inputs)))
        model.compile("sgd", kd.losses.SparseCategoricalCrossentropy(True, chunks=1))
        ids, distribution = integers(33, 1, 512), kd.HybridParallel(context=parts, devices=parts)
        kd.distribute(model, distribution).train_on_batch(ids, ids)
        return kd.plan(model).compiled

    step = compiled(4)
    assert "s32[1,128]" in step.text.partition("entry_computation_layout")[2].partition("->")[0]
    assert step.working_bytes < 0.3 * compiled(1).working_bytes


@pytest.mark.parametrize("options", [{"expert": 2}, {"micro_batches": 2}])
def test_routed_experts_take_their_own_part_of_the_sequence(options, engine):
    distribution = kd.HybridParallel(context=4 // options.get("expert", 1), **options)
    model = assert_fits_like_stock(experts.mixture, distribution, *experts.data(), batch_size=8)
    experts.assert_routed(model, engine)
    if engine != "tf-dtensor" and "expert" in options:
        assert not experts.sent(model, "all-to-all", "context")


@pytest.mark.engines("jax")
def test_the_estimate_counts_the_split_also_of_one_row():
    def estimate(parts, rows=2):
        shapes = (keras.KerasTensor((rows, 64), "int32"),) * 2
        distribution = kd.HybridParallel(context=parts, devices=parts)
        return kd.plan(transformer(length=64), distribution, shapes).estimate

    whole = dict(estimate(1).memory)["activations"]
    for rows in (2, 1):
        split = estimate(8, rows)
        assert not split.repeated
        assert whole * rows / 32 < dict(split.memory)["activations"] < whole * rows / 8


def test_a_checkpoint_and_a_plan_move_to_other_meshes(tmp_path):
    model, other = transformer(), transformer()
    kd.plan(other, kd.HybridParallel(context=2, fsdp=2)).save(tmp_path / "plan.json")
    kd.distribute(model, kd.HybridParallel(context=4)).train_on_batch(IDS, IDS)
    kd.save(model, tmp_path / "saved")
    kd.restore(kd.distribute(other, kd.Plan.load(tmp_path / "plan.json")), tmp_path / "saved")
    assert_same_state(other, model, 0)
    assert kd.plan(other).axes_for("context") == ("context",)
