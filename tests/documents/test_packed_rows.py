"""Each packed document gets the loss and the gradients that stock Keras gives it alone."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dtensor as kd

from ..attention import kernels
from ..attention.test_fused import runs, tiled  # noqa: F401
from ..attention.test_splash import as_on_a_tpu  # noqa: F401
from ..attention.test_written import BACKBONES, GROUPED
from ..support import assert_close, assert_laid_out, assert_spread, integers

under_xla = pytest.mark.engines("jax", "tf-xla")

LENGTH = 12
DOCUMENTS = [1 + integers(6, n, seed=i) for i, n in enumerate([12, 7, 5, 4, 3, 2, 6, 3, 1, 2])]
PACKED = kd.pack_documents(DOCUMENTS, LENGTH, verbose=False)


def alone():
    """Each document at the start of a row of its own."""
    ids = np.stack([np.pad(one, (0, LENGTH - len(one))) for one in DOCUMENTS])
    labels = np.pad(ids[:, 1:], [(0, 0), (0, 1)])
    return {"token_ids": ids, "padding_mask": (ids > 0).astype("int32")}, labels, 1.0 * (labels > 0)


class Decoder(keras.Model):
    """A model as people write one, with a table of positions and Keras's own attention."""

    def __init__(self, extra=None, causal=True, **options):
        super().__init__(name="decoder")
        self.tokens, self.places = layers.Embedding(7, 8), layers.Embedding(LENGTH, 8)
        self.attention = layers.MultiHeadAttention(3, 4, **options)
        self.extra, self.causal, self.head = extra, causal, layers.Dense(7)
        self(alone()[0])

    def call(self, inputs, training=None):
        x = 20 * (self.tokens(inputs["token_ids"]) + self.places(ops.arange(LENGTH)))
        mask = ops.cast(inputs["padding_mask"], "bool")
        x = x + self.attention(x, x, value_mask=mask, use_causal_mask=self.causal)
        return self.head(self.extra(x) if self.extra else x)


def compiled(make):
    keras.utils.set_random_seed(0)
    model = make()
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.SGD(0.05), loss, weighted_metrics=[])
    return model


def assert_trains_as_alone(make, distribution, tolerance=2e-5):
    reference, model = compiled(make), kd.distribute(compiled(make), distribution)
    assert_close(model.train_on_batch(*PACKED), reference.train_on_batch(*alone()), tolerance)
    assert_close(model.get_weights(), reference.get_weights(), tolerance)
    for weight in model.weights:
        assert_laid_out(weight)
    assert_spread(model, distribution)
    return kd.plan(model).compiled.attention[0]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "sizes",
    [
        {"fsdp": 2, "micro_batches": 2, "remat": True, "devices": 2},
        {"context": 2, "fsdp": 2},
        {"pipeline": 2, "micro_batches": 2},
    ],
    ids=str,
)
@under_xla
def test_it_works_with_each_axis(sizes):
    told = assert_trains_as_alone(Decoder, kd.HybridParallel(**sizes))
    assert told[1:3] == ("blockwise", "causal, documents")


@pytest.mark.parametrize("dropout", [0, 1e-12], ids=["by the op", "written"])
@under_xla
def test_short_rows_have_all_their_scores_but_keep_their_documents_apart(dropout):
    make = functools.partial(Decoder, causal=False, dropout=dropout)
    assert assert_trains_as_alone(make, kd.FullySharded()).kernel == "plain"


FAMILIES = {name: BACKBONES[name] for name in ("Llama", "Gemma", "Bloom")} | {
    "GPT2": dict(
        vocabulary_size=7,
        num_layers=1,
        num_heads=2,
        hidden_dim=8,
        intermediate_dim=8,
        dropout=0.0,
        max_sequence_length=LENGTH,
    ),
    "Mistral": GROUPED | {"sliding_window": 3},
    "GptOss": BACKBONES["GptOss"],
}


def language_model(name):
    hub = pytest.importorskip("keras_hub").models
    return getattr(hub, f"{name}CausalLM")(getattr(hub, f"{name}Backbone")(**FAMILIES[name]))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", FAMILIES)
@under_xla
def test_keras_hubs_models_take_packed_rows(name):
    make = functools.partial(language_model, name)
    assert_trains_as_alone(make, kd.HybridParallel(fsdp=2, tensor=2), 2e-4)


@pytest.mark.engines("jax")
@pytest.mark.usefixtures("small_blocks", "tiled")
@pytest.mark.parametrize(
    ("capability", "options", "method"),
    [
        (9, {}, "offsets"),
        (9, {"sliding_window": 3}, "offsets"),
        (8, {}, "tiles"),
        (8, {"causal": False}, "tiles"),
        (8, {"sliding_window": 3}, "tiles"),
    ],
    ids=str,
)
def test_packed_rows_run_on_the_kernel(capability, options, method):
    with kernels.ring_kernels([], capability=capability) as ran:
        told = assert_trains_as_alone(functools.partial(Decoder, **options), kd.FullySharded())
    assert told[1::2] == ("fused", f"by {method}") and ran


@pytest.mark.engines("jax")
@pytest.mark.usefixtures("small_blocks", "tiled")
def test_rows_with_more_documents_than_the_offsets_take_go_in_tiles(monkeypatch):
    monkeypatch.setattr(kd.attention.packed, "BOUNDS", (2,))
    model = kd.distribute(compiled(Decoder), kd.DataParallel())
    model.test_on_batch(PACKED[0] | {"document_ids": np.ones((4, LENGTH), "int32")}, PACKED[1])
    assert kd.plan(model).compiled.attention[0].why == "by offsets"
    assert_close(model.test_on_batch(*PACKED), compiled(Decoder).test_on_batch(*alone()))
    assert kd.plan(model).compiled.attention[0].why == "by tiles"


@pytest.mark.engines("jax")
@pytest.mark.usefixtures("small_blocks", "as_on_a_tpu")
def test_packed_rows_run_on_the_splash_kernel():
    assert assert_trains_as_alone(Decoder, kd.FullySharded()).kernel == "splash"


class Neighbours(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.square(x[:, 1:] - x[:, :-1])))
        return x


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            lambda: layers.Conv1D(8, 2, padding="causal", name="odd"),
            "tokens meet outside attention in",
        ),
        (lambda: layers.GRU(8, return_sequences=True, name="odd"), "tokens meet"),
        (lambda: layers.BatchNormalization(name="odd"), "tokens meet"),
        (lambda: Neighbours(name="odd"), "tokens meet"),
        (
            lambda: layers.Lambda(lambda x: x * ops.arange(12.0)[:, None], name="odd"),
            "token's place",
        ),
        (lambda: layers.PReLU(name="odd"), "token's place"),
    ],
    ids=["convolution", "recurrence", "statistics", "added loss", "arange", "weights by place"],
)
@under_xla
def test_a_layer_that_would_join_or_tell_apart_the_documents_is_named(extra, message):
    model = compiled(lambda: Decoder(extra()))
    before = model.get_weights()
    with pytest.raises(ValueError, match=message) as caught:
        model.fit(*PACKED[:2], verbose=0, distribution=kd.DataParallel())
    assert "odd" in str(caught.value)
    assert_close(model.get_weights(), before, 0)


@under_xla
def test_dropout_and_experts_are_no_obstacle():
    def extra():
        return keras.Sequential([layers.Dropout(0.1), kd.layers.MixtureOfExperts(4, 2, 8)])

    assert kd.verify(compiled(lambda: Decoder(extra())), kd.DataParallel(), PACKED).ok


@under_xla
def test_packed_rows_are_never_trained_on_as_plain_ones():
    with pytest.raises(ValueError, match="Pass a distribution"):
        compiled(Decoder).train_on_batch(*PACKED)
    both = PACKED[0] | {"padding_mask": np.ones((4, LENGTH), "int32")}
    with pytest.raises(ValueError, match="Leave the padding_mask out"):
        kd.distribute(compiled(Decoder), kd.DataParallel()).train_on_batch(both, PACKED[1])

    class Unmasked(Decoder):
        def call(self, inputs):
            x = self.tokens(inputs["token_ids"]) + self.places(ops.arange(LENGTH))
            return self.head(self.attention(x, x))

    with pytest.raises(ValueError, match="would train across the documents"):
        kd.distribute(compiled(Unmasked), kd.DataParallel()).train_on_batch(*PACKED)


@pytest.mark.engines("tf-dtensor")
def test_dtensor_refuses_packed_rows():
    with pytest.raises(kd.EngineError, match="can't keep packed documents apart"):
        kd.distribute(compiled(Decoder), kd.DataParallel()).train_on_batch(*PACKED)
