"""Which of a KerasHub backbone's weights make each tensor of transformers, and how.

KerasHub's own maps of weights compute every tensor at once, and so need the whole model in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import keras

from ... import _compat
from ...sharding.layout import Shape
from ...variables.scopes import bare_name
from ...variables.variable import shape_of

FAMILIES = {
    "LlamaBackbone": "llama",
    "Llama3Backbone": "llama",
    "MistralBackbone": "mistral",
    "QwenBackbone": "qwen2",
    "Qwen3Backbone": "qwen3",
    "GemmaBackbone": "gemma",
    "Gemma3Backbone": "gemma3",
    "GPT2Backbone": "gpt2",
}
HEAD = "lm_head.weight"


class Lora(NamedTuple):
    """Adds `scale * a @ b` to a weight."""

    a: keras.Variable
    b: keras.Variable
    scale: float


class Part(NamedTuple):
    """A weight as a matrix: its dimensions `rows` make the rows, and `columns` the columns."""

    variable: keras.Variable
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    lora: Lora | None

    @property
    def order(self) -> tuple[int, ...]:
        return self.rows + self.columns

    def size(self, dimensions: tuple[int, ...]) -> int:
        return math.prod(shape_of(self.variable)[d] for d in dimensions)


class Tensor(NamedTuple):
    """Its parts lie side by side. Only GPT-2 has several, for queries, keys and values."""

    name: str
    parts: list[Part]

    @property
    def shape(self) -> Shape:
        first, width = self.parts[0], sum(part.size(part.columns) for part in self.parts)
        return (first.size(first.rows), width) if first.rows else (width,)


# A kernel's dimensions that make the rows, in order.
_AS_IT_IS, _TRANSPOSED = (0,), (-1,)

# For each module of a block: the names of its Keras layers, and the rows.
_Block = dict[str, tuple[str, tuple[int, ...]]]
_LLAMA: _Block = {
    "input_layernorm": ("self_attention_layernorm", ()),
    "self_attn.q_proj": ("query", (1, 2)),
    "self_attn.k_proj": ("key", (1, 2)),
    "self_attn.v_proj": ("value", (1, 2)),
    "self_attn.o_proj": ("attention_output", _TRANSPOSED),
    "self_attn.q_norm": ("query_dense_layernorm", ()),
    "self_attn.k_norm": ("key_dense_layernorm", ()),
    "post_attention_layernorm": ("feedforward_layernorm", ()),
    "mlp.gate_proj": ("feedforward_gate_dense", _TRANSPOSED),
    "mlp.up_proj": ("feedforward_intermediate_dense", _TRANSPOSED),
    "mlp.down_proj": ("feedforward_output_dense", _TRANSPOSED),
}
_GEMMA: _Block = {
    "input_layernorm": ("pre_attention_norm", ()),
    "self_attn.q_proj": ("query", (0, 2)),
    "self_attn.k_proj": ("key", (0, 2)),
    "self_attn.v_proj": ("value", (0, 2)),
    "self_attn.o_proj": ("attention_output", _TRANSPOSED),
    "post_attention_layernorm": ("pre_ffw_norm", ()),
    "mlp.gate_proj": ("ffw_gating", _TRANSPOSED),
    "mlp.up_proj": ("ffw_gating_2", _TRANSPOSED),
    "mlp.down_proj": ("ffw_linear", _TRANSPOSED),
}
_LATER_GEMMA: _Block = _GEMMA | {
    "self_attn.q_norm": ("query_norm", ()),
    "self_attn.k_norm": ("key_norm", ()),
    "post_attention_layernorm": ("post_attention_norm", ()),
    "pre_feedforward_layernorm": ("pre_ffw_norm", ()),
    "post_feedforward_layernorm": ("post_ffw_norm", ()),
}
_GPT2: _Block = {
    "ln_1": ("self_attention_layer_norm", ()),
    "attn.c_attn": ("query key value", _AS_IT_IS),
    "attn.c_proj": ("attention_output", (0, 1)),
    "ln_2": ("feedforward_layer_norm", ()),
    "mlp.c_fc": ("feedforward_intermediate_dense", _AS_IT_IS),
    "mlp.c_proj": ("feedforward_output_dense", _AS_IT_IS),
}
_BLOCKS = {"gemma": _GEMMA, "gemma2": _LATER_GEMMA, "gemma3": _LATER_GEMMA, "gpt2": _GPT2}
_WEIGHTS = {"weight": ("kernel", "embeddings", "scale", "gamma"), "bias": ("bias", "beta")}


def hub_class(thing: object) -> str:
    """The name of the nearest of its classes that is KerasHub's, or ""."""
    theirs = (kind for kind in type(thing).__mro__ if kind.__module__.startswith("keras_hub."))
    return next((kind.__name__ for kind in theirs), "")


def backbone_of(model: keras.Model) -> keras.Model:
    return getattr(model, "backbone", model)


def family_of(backbone: keras.Model) -> str | None:
    family = FAMILIES.get(hub_class(backbone))
    return "gemma2" if family == "gemma" and backbone.use_post_ffw_norm else family


def tensors_of(backbone: keras.Model, family: str) -> list[Tensor]:
    """The first is the token embedding."""
    embedding = backbone.token_embedding
    if family == "gpt2":
        blocks, norm = "transformer.h", "transformer.ln_f"
        found = [
            *_module("transformer.wte", [embedding], _AS_IT_IS),
            *_module("transformer.wpe", [backbone.position_embedding], _AS_IT_IS),
        ]
    else:
        blocks, norm = "model.layers", "model.norm"
        found = [*_module("model.embed_tokens", [embedding], _AS_IT_IS)]
    for number, block in enumerate(backbone.transformer_layers):
        layers = {layer.name: layer for layer in _compat.all_layers(block)}
        for module, (names, rows) in _BLOCKS.get(family, _LLAMA).items():
            if chosen := [layers[name] for name in names.split() if name in layers]:
                found += _module(f"{blocks}.{number}.{module}", chosen, rows)
    found += _module(norm, [backbone.layer_norm], ())
    if not embedding.tie_weights:
        found.append(Tensor(HEAD, [Part(embedding.reverse_embeddings, (1,), (0,), None)]))
    return found


def _module(name: str, layers: list[keras.Layer], rows: tuple[int, ...]) -> Iterator[Tensor]:
    for kind, names in _WEIGHTS.items():
        parts = []
        for layer in layers:
            own = {bare_name(weight): weight for weight in _compat.own_weights(layer)}
            for found in own.keys() & names:
                rank, lora = len(own[found].shape), None
                if f"lora_{found}_a" in own:
                    scale = layer.lora_alpha / layer.lora_rank
                    lora = Lora(own[f"lora_{found}_a"], own[f"lora_{found}_b"], scale)
                first = tuple(d % rank for d in rows) if kind == "weight" else ()
                rest = tuple(d for d in range(rank) if d not in first)
                parts.append(Part(own[found], first, rest, lora))
        if parts:
            yield Tensor(f"{name}.{kind}", parts)


def quantized_layer(backbone: keras.Model) -> keras.Layer | None:
    layers = (layer for layer in _compat.all_layers(backbone) if _compat.own_weights(layer))
    return next((layer for layer in layers if getattr(layer, "quantization_mode", None)), None)


def variables_in(tensors: list[Tensor]) -> list[keras.Variable]:
    parts = [part for tensor in tensors for part in tensor.parts]
    return [v for part in parts for v in (part.variable, *(part.lora[:2] if part.lora else ()))]
