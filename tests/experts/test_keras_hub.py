"""KerasHub's mixtures run routed, and give what their own dense code gives."""

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor.integration import mixtures

from ..support import assert_close, assert_fits_like_stock, integers, normal
from .models import assert_routed

hub = pytest.importorskip("keras_hub", exc_type=ImportError).models

TEXT = {"token_ids": integers(19, 8, 8), "padding_mask": np.arange(8) < integers(5, 8, 1) + 4}
LABELS = integers(19, 8, 8, seed=1)
SIZES = {"vocabulary_size": 19, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 12}
SIZES |= {"num_query_heads": 4, "num_key_value_heads": 2, "num_experts": 8, "top_k": 2}
QWEN = {"moe_intermediate_dim": 12, "router_aux_loss_coefficient": 0.5}
FAMILIES = {
    "Mixtral": {"router_aux_loss_coef": 0.5},
    "QwenMoe": {**QWEN, "shared_expert_intermediate_dim": 20},
    "Qwen3Moe": {**QWEN, "head_dim": 4, "norm_top_k_prob": True},
    "GptOss": {"head_dim": 4},
}


def language_model(family, **options):
    backbone = getattr(hub, f"{family}Backbone")(**SIZES | FAMILIES[family] | options)
    model = getattr(hub, f"{family}CausalLM")(backbone)
    # Large enough for the experts to matter, and for no scores to tie.
    model.set_weights([normal(*w.shape, seed=n) / 2 for n, w in enumerate(model.weights)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, sampler="greedy")
    return model


def block_of(model):
    (block,) = (x for x in model._flatten_layers() if type(x).__name__ in mixtures.FAMILIES)
    return block


@pytest.mark.engines("jax")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_code_that_is_replaced_is_the_code_that_was_read(family):
    """If KerasHub has changed it, make `integration/mixtures.py` agree, and then the digest."""
    block = block_of(language_model(family))
    known = mixtures.FAMILIES[type(block).__name__]
    assert (
        mixtures.digest(block, *(getattr(block, name) for name in known.replaced)) == known.digest
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_training_equals_one_device(family, engine):
    distribution = kd.HybridParallel(fsdp=2, expert=2)
    model = assert_fits_like_stock(
        lambda: language_model(family), distribution, TEXT, LABELS, batch_size=8, tolerance=1e-4
    )
    assert_routed(model, engine)
    assert {w.layout.axes[0] for w in block_of(model).weights if w.ndim == 3} == {"expert"}
    assert "call" not in vars(block_of(model))


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_the_balancing_loss_is_exact_under_micro_batches_and_remat(family, engine):
    distribution = kd.HybridParallel(expert=2, tensor=2, micro_batches=2, remat=True)
    model = assert_fits_like_stock(
        lambda: language_model(family, num_layers=2),
        distribution,
        TEXT,
        LABELS,
        batch_size=8,
        tolerance=1e-4,
    )
    assert_routed(model, engine, 2)


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_generation_equals_one_device(family, engine):
    reference, model = language_model(family), language_model(family)
    prompt = {"token_ids": TEXT["token_ids"][:3], "padding_mask": np.tile(np.arange(8) < 2, (3, 1))}
    kd.distribute(model, kd.HybridParallel(expert=4))
    expected = reference.generate(prompt, stop_token_ids=None)
    np.testing.assert_equal(model.generate(prompt, stop_token_ids=None), expected)
    is_routed = {call.capacity is not None for call in kd.plan(model).compiled.experts}
    assert is_routed == {engine != "tf-dtensor"}


@pytest.mark.parametrize("change", ["a subclass", "another version"])
def test_code_that_is_not_known_runs_as_it_is_and_the_plan_says_so(change, monkeypatch):
    model = language_model("Qwen3Moe")
    block, before = block_of(model), model(TEXT)
    changed = block if change == "a subclass" else block.expert_bank
    kind, stock = type(changed), type(changed).call

    def doubled(self, hidden_states, **options):
        return stock(self, 2 * hidden_states, **options)

    if change == "a subclass":
        block.__class__ = type(kind.__name__, (kind,), {"call": doubled})
    else:
        monkeypatch.setattr(kind, "call", doubled)
    expected = model(TEXT)
    assert abs(np.array(expected) - np.array(before)).max() > 0.01
    assert_close(kd.distribute(model, kd.HybridParallel(expert=4))(TEXT), expected, 1e-4)
    assert "all on every token (its code is not known)" in kd.plan(model).summary()
