"""A model is a stem, some blocks and a head. Between them, tensors are (rows, LENGTH, width)."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import layers

import keras_dtensor as kd

from .cases import Net
from .helpers import HELPERS, CompiledLayers, HelpedAttention
from .layers import (
    BiasedAttention,
    Contrast,
    Counter,
    DenseEmbedding,
    Drawn,
    Penalty,
    Residual,
    Tied,
    TwoDocuments,
    WrittenAttention,
    registered,
)
from .training import STEPS

LENGTH, FEATURES = 4, 3
KINDS = ("functional", "sequential", "subclassed")
# With "fused_kernel", attention on JAX takes the stand-ins for cuDNN's kernels.
OPTIONS = ("unbuilt", "two_outputs", "regularised_head", "fused_kernel")
PRECISIONS = ("float32", "mixed_bfloat16")
# The devices of the stem and first block, and those of the other blocks. The head is not placed.
PLACEMENTS = {
    "unplaced": (),
    "halves": ("0:0-1", "0:2-3"),
    "overlapping": ("0:1-3", "0:1"),
    "by_process": ("0:0-1", "1:0-1"),
}


class Maker(NamedTuple):
    """What a part's layers are made from. The reference's is `stock`, and has no `axis`."""

    name: str
    width: int
    classes: int
    axis: str | None
    stock: bool

    def dense(self, suffix="", units=None, activation="tanh", **more):
        more |= {"kernel_initializer": Drawn(), "name": self.name + suffix}
        return layers.Dense(units or self.width, activation, **more)

    def embedding(self, kind=layers.Embedding, **more):
        return kind(
            self.classes, self.width, embeddings_initializer=Drawn(), name=self.name, **more
        )

    def recurrent(self, kind, units=None, **more):
        more = {"kernel_initializer": Drawn(), "recurrent_initializer": Drawn(), **more}
        return kind(units or self.width, return_sequences=True, **{"name": self.name, **more})

    def drawn(self, kind, *args, **more):
        return kind(*args, kernel_initializer=Drawn(), name=self.name, **more)


def chain(parts, x):
    for layer in parts:
        x = layer(x)
    return x


class Part(NamedTuple):
    """`make` gives the layers, and `join` calls them. Tags are for `drawing.CONFLICTS`."""

    make: Callable[[Maker], list]
    join: Callable = chain
    tags: tuple[str, ...] = ()


def annotated(m):
    up, down = m.dense("_annotated"), m.dense(activation=None)
    if m.axis:
        kd.annotate(up, ("batch", None, m.axis), kernel_layout=(None, m.axis))
        layouts = {"kernel_layout": (m.axis, None), "bias_layout": (m.axis,)}
        down = kd.layers.Dense(m.width, kernel_initializer=Drawn(), name=m.name, **layouts)
    return [up, down]


def feed_forward(m):
    norm = layers.LayerNormalization(epsilon=0.1, name=f"{m.name}_norm")
    return [norm, m.dense("_up", 12, "gelu"), m.dense("_down", activation=None)]


def almost_alike(m):
    """One block has a number of its own, and one is frozen."""
    scales = 0.3, 0.3, 0.3, 0.301, 0.3, 0.3, 0.3
    return [Residual(x, name=f"{m.name}_{n}", trainable=n != 5) for n, x in enumerate(scales)]


def alternating_windows(m):
    more = {"kernel_initializer": Drawn(), "use_bias": False}
    return [
        layers.GroupQueryAttention(2, 2, 1, sliding_window=2 + n % 2, name=f"{m.name}_{n}", **more)
        for n in range(6)
    ]


def attending(parts, x):
    for layer in parts:
        own = layer(x, x, use_causal_mask=True)
        x = keras.ops.cast(x, own.dtype) + 0.3 * own
    return x


def bidirectional(m):
    one_way = m.recurrent(layers.SimpleRNN, name=f"{m.name}_rnn")
    return [layers.Bidirectional(one_way, "sum", name=m.name)]


def mirrored(make):
    """The reference has no view: these layers keep the rows apart, so it changes no number."""

    def in_a_view(m):
        with contextlib.nullcontext() if m.stock else kd.scope.mirrored_view():
            return make(m)

    return in_a_view


def helped(helper):
    return Part(lambda m: [HelpedAttention(helper, name=m.name)], tags=("in_blocks", "helper"))


def table(m, split):
    if m.stock:
        return [m.embedding(DenseEmbedding)]
    config = kd.embedding.TableConfig(m.classes, m.width, Drawn(), name="embeddings", split=split)
    feature = kd.embedding.FeatureConfig(config, max_sequence_length=LENGTH)
    return [kd.layers.ShardedEmbedding({"ids": feature}, name=m.name)]


def look_up(parts, ids):
    (layer,) = parts
    return layer(ids) if isinstance(layer, layers.Embedding) else layer({"ids": ids})["ids"]


STEMS = {
    "floats": Part(lambda m: [m.dense()]),
    "masked_floats": Part(lambda m: [layers.Masking(name=f"{m.name}_mask"), m.dense()]),
    # It is frozen and reads the inputs, so both sides round the same values.
    "float8": Part(lambda m: [m.dense(dtype="float8_from_float32", trainable=False)]),
    "ids": Part(lambda m: [m.embedding()], tags=("integers",)),
    "masked_ids": Part(lambda m: [m.embedding(mask_zero=True)], tags=("integers",)),
    "tied_ids": Part(lambda m: [m.embedding(layers.ReversibleEmbedding)], tags=("integers",)),
    "table_by_rows": Part(lambda m: table(m, "rows"), look_up, ("integers", "table")),
    "whole_table": Part(lambda m: table(m, "none"), look_up, ("integers", "table")),
}

# Norms have a large epsilon, or a row or two of like values would magnify rounding errors.
BLOCKS = {
    "dense": Part(lambda m: [m.dense()]),
    "shared": Part(lambda m: [m.dense()] * 2),
    "tied": Part(lambda m: [Tied(name=m.name)]),
    "nested": Part(lambda m: [keras.Sequential([m.dense("_a"), m.dense("_b")], name=m.name)]),
    "residual": Part(feed_forward, lambda parts, x: x + chain(parts, x)),
    "annotated": Part(annotated),
    "regularised": Part(lambda m: [m.dense(kernel_regularizer="l2", activity_regularizer="l2")]),
    "constrained": Part(lambda m: [m.dense(kernel_constraint=keras.constraints.MaxNorm(0.5))]),
    "added_loss": Part(lambda m: [Penalty(name=m.name)], tags=("across_examples",)),
    "across_rows": Part(lambda m: [Contrast(name=m.name)], tags=("across_examples",)),
    "counter": Part(lambda m: [Counter(name=m.name)], tags=("across_examples",)),
    "batch_norm": Part(
        lambda m: [layers.BatchNormalization(-1, 0.7, 0.1, name=m.name)], tags=("across_examples",)
    ),
    "rms_norm": Part(lambda m: [layers.RMSNormalization(epsilon=0.1, name=m.name)]),
    "einsum": Part(
        lambda m: [m.drawn(layers.EinsumDense, "btw,twv->btv", (LENGTH, m.width), "tanh", "v")]
    ),
    "convolution": Part(lambda m: [m.drawn(layers.Conv1D, m.width, 3, padding="causal")]),
    "attention": Part(
        lambda m: [m.drawn(layers.MultiHeadAttention, 2, 3)], lambda parts, x: parts[0](x, x)
    ),
    "grouped_attention": Part(
        lambda m: [m.drawn(layers.GroupQueryAttention, 2, 4, 2)],
        lambda parts, x: x + parts[0](x, x, use_causal_mask=True),
    ),
    "long_attention": Part(
        lambda m: [m.drawn(layers.MultiHeadAttention, 2, 3)],
        lambda parts, x: parts[0](x, x),
        ("in_blocks",),
    ),
    "windowed_attention": Part(
        lambda m: [m.drawn(layers.GroupQueryAttention, 2, 4, 2, sliding_window=2)],
        lambda parts, x: x + parts[0](x, x, use_causal_mask=True),
        ("in_blocks",),
    ),
    "written_attention": Part(lambda m: [WrittenAttention(name=m.name)], tags=("in_blocks",)),
    "dropped_attention": Part(
        lambda m: [m.drawn(layers.MultiHeadAttention, 2, 3, dropout=0.3, seed=3)],
        lambda parts, x: parts[0](x, x),
        ("in_blocks", "random"),
    ),
    "packed_attention": Part(
        lambda m: [TwoDocuments(not m.stock, name=m.name)], tags=("in_blocks",)
    ),
    "relative_bias": Part(lambda m: [BiasedAttention(True, name=m.name)], tags=("in_blocks",)),
    "bias_by_key": Part(lambda m: [BiasedAttention(False, name=m.name)], tags=("in_blocks",)),
    "mixture": Part(
        lambda m: [m.drawn(kd.layers.MixtureOfExperts, 12, 2, 6)],
        tags=("across_examples", "routes"),
    ),
    **{f"attention_in_{helper}": helped(helper) for helper in HELPERS},
    "layers_in_jit": Part(lambda m: [CompiledLayers(False, name=m.name)], tags=("helper",)),
    "mixture_in_jit": Part(
        lambda m: [CompiledLayers(True, name=m.name)], tags=("helper", "across_examples", "routes")
    ),
    "mirrored_dense": Part(mirrored(lambda m: [m.dense("_a"), m.dense("_b")]), tags=("view",)),
    "mirrored_attention": Part(
        mirrored(lambda m: [BiasedAttention(True, name=m.name)]), tags=("view", "in_blocks")
    ),
    "almost_alike": Part(almost_alike, tags=("deep",)),
    "one_block_twice": Part(almost_alike, lambda parts, x: chain([*parts, parts[1]], x), ("deep",)),
    "own_seeds": Part(
        lambda m: [Residual(0.3, n, name=f"{m.name}_{n}") for n in range(6)],
        tags=("deep", "random"),
    ),
    "alternating_windows": Part(alternating_windows, attending, ("deep", "in_blocks")),
    "lstm": Part(lambda m: [m.recurrent(layers.LSTM)], tags=("recurrent",)),
    "bidirectional": Part(bidirectional, tags=("recurrent",)),
    "stateful_rnn": Part(lambda m: [m.recurrent(layers.SimpleRNN, stateful=True)]),
    "dropout": Part(lambda m: [layers.Dropout(0.3, seed=1, name=m.name)], tags=("random",)),
    "noise": Part(lambda m: [layers.GaussianNoise(0.2, seed=2, name=m.name)], tags=("random",)),
}


def parts_of(net: Net) -> list[Part]:
    return [STEMS[net.stem], *(BLOCKS[name] for name in net.blocks)]


def input_of(net: Net, batch: int) -> keras.KerasTensor:
    rows = batch if "stateful_rnn" in net.blocks else None
    if "integers" in STEMS[net.stem].tags:
        return keras.Input((LENGTH,), rows, "int32", name="x")
    return keras.Input((LENGTH, FEATURES), rows, name="x")


def make_layers(net: Net, axis: str | None, stock: bool) -> list[list[keras.Layer]]:
    """The layers of each part, and then the heads."""
    made, places = [], () if stock else PLACEMENTS[net.placement]
    for index, part in enumerate(parts_of(net)):
        with kd.scope.placement("cpu", places[index > 1]) if places else contextlib.nullcontext():
            made.append(part.make(Maker(f"part{index}", net.width, net.classes, axis, stock)))
    m, heads = Maker("head", net.width, net.classes, axis, stock), []
    if net.stem != "tied_ids":
        penalty = "l2" if "regularised_head" in net.options else None
        heads.append(m.dense("", net.classes, None, activity_regularizer=penalty))
    if "two_outputs" in net.options:
        heads += [layers.GlobalAveragePooling1D(name="pool"), m.dense("_extra", 2, None)]
    return [*made, heads]


def forward(net: Net, made, x):
    *body, heads = made
    for part, its_layers in zip(parts_of(net), body, strict=True):
        x = part.join(list(its_layers), x)
    main = body[0][0](x, reverse=True) if net.stem == "tied_ids" else heads[0](x)
    return {"main": main, "extra": chain(heads[-2:], x)} if "two_outputs" in net.options else main


class Subclassed(keras.Model):
    def __init__(self, net, axis, stock, **kwargs):
        super().__init__(**kwargs)
        self.net = Net(**{k: tuple(v) if isinstance(v, list) else v for k, v in net.items()})
        self.axis, self.stock = axis, stock
        self.made = make_layers(self.net, axis, stock)

    def call(self, x):
        return forward(self.net, self.made, x)

    def get_config(self):
        own = {"net": dataclasses.asdict(self.net), "axis": self.axis, "stock": self.stock}
        return {**own, "name": self.name}


@functools.cache
def model_class(kind: str, step: str) -> type:
    base = {"functional": keras.Model, "sequential": keras.Sequential}.get(kind, Subclassed)
    if STEPS[step] is None and base is not Subclassed:
        return base
    methods = {"train_step": STEPS[step]} if STEPS[step] else {}
    return registered(type(f"{kind}_{step}", (base,), methods))


def make_model(net: Net, step: str, batch: int, axis: str | None, stock: bool) -> keras.Model:
    kind, x = model_class(net.kind, step), input_of(net, batch)
    if net.kind == "functional":
        return kind(inputs=x, outputs=forward(net, make_layers(net, axis, stock), x), name="net")
    if net.kind == "sequential":
        flat = [layer for part in make_layers(net, axis, stock) for layer in part]
        return kind(flat if "unbuilt" in net.options else [x, *flat], name="net")
    model = kind(dataclasses.asdict(net), axis, stock, name="net")
    if "unbuilt" not in net.options:
        model(x)
    return model
