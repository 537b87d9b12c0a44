"""`config.json`: what KerasHub's converter writes, corrected to what the backbone computes."""

from __future__ import annotations

import warnings
from typing import Any

import keras

from . import _compat

Config = dict[str, Any]

# Where KerasHub does not say how many positions a model was trained for.
_QWEN_POSITIONS = _GEMMA3_POSITIONS = 32768
_QWEN3_HEAD_EPSILON = 1e-5


def config_of(backbone: keras.Model, family: str) -> Config:
    """Raises a `ValueError` for options that transformers has no model for."""
    architecture, make = _FAMILIES[family]
    return make(backbone) | {"architectures": [architecture]}


def _linear_rope(factor: float) -> Config:
    return {} if factor == 1 else {"rope_scaling": {"rope_type": "linear", "factor": float(factor)}}


def _layer_types(sliding: list[bool]) -> list[str]:
    return ["sliding_attention" if slides else "full_attention" for slides in sliding]


def _llama(backbone: keras.Model) -> Config:
    # `rope_position_scaling_factor` is left out, since KerasHub's Llama does not apply it.
    return _compat.config("llama3", backbone)


def _mistral(backbone: keras.Model) -> Config:
    config = _compat.config("mistral", backbone) | _linear_rope(backbone.rope_scaling_factor)
    return config | {"head_dim": backbone.head_dim or config["head_dim"]}


def _qwen(backbone: keras.Model, window: int | None) -> Config:
    if window and not _compat.qwen_applies_its_window():
        if window < _QWEN_POSITIONS:
            warnings.warn(
                f"KerasHub does not apply Qwen's sliding window ({window}) on "
                f"{keras.backend.backend()}, so the exported model has none either.",
                stacklevel=5,
            )
        window = None
    return {
        **_compat.config("qwen", backbone),
        **_linear_rope(backbone.rope_scaling_factor),
        "max_position_embeddings": _QWEN_POSITIONS,
        "use_sliding_window": bool(window),
        "sliding_window": window or None,
        "max_window_layers": 0 if window else backbone.num_layers,
    }


def _qwen2(backbone: keras.Model) -> Config:
    return _qwen(backbone, backbone.use_sliding_window_attention and backbone.sliding_window_size)


def _qwen3(backbone: keras.Model) -> Config:
    if backbone.layer_norm_epsilon > _QWEN3_HEAD_EPSILON:
        warnings.warn(
            f"KerasHub's Qwen 3 normalises queries and keys with an epsilon of "
            f"{_QWEN3_HEAD_EPSILON}, and transformers will use layer_norm_epsilon "
            f"({backbone.layer_norm_epsilon}), so the logits will differ a little.",
            stacklevel=4,
        )
    head_dim = backbone.head_dim or backbone.hidden_dim // backbone.num_query_heads
    own = {"model_type": "qwen3", "head_dim": head_dim, "attention_bias": False}
    return _qwen(backbone, backbone.sliding_window_size) | own


def _require(backbone: keras.Model, name: str, **options: Any) -> None:
    for option, needed in options.items():
        if (given := getattr(backbone, option)) != needed:
            raise ValueError(
                f"can't export {backbone.name}: it has {option}={given!r}, and transformers' "
                f"{name} computes as with {option}={needed!r}. Build it so, or keep it in "
                "KerasHub's format with save_to_preset."
            )


def _any_gemma(backbone: keras.Model, name: str, post_norms: bool) -> Config:
    # The blocks don't take the backbone's epsilon, and transformers has one for all norms.
    epsilon = backbone.transformer_layers[0].layer_norm_epsilon
    norms = {"use_post_attention_norm": post_norms, "use_post_ffw_norm": post_norms}
    _require(backbone, name, layer_norm_epsilon=epsilon, **norms)
    return {
        "rms_norm_eps": epsilon,
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_dropout": backbone.dropout,
        "tie_word_embeddings": True,
    }


def _later_gemma(backbone: keras.Model, name: str) -> Config:
    blocks = backbone.transformer_layers
    # Nor do they take its `query_head_dim_normalize`.
    by_head = blocks[0].attention.query_head_dim_normalize
    width = backbone.head_dim if by_head else backbone.hidden_dim // backbone.num_query_heads
    return _any_gemma(backbone, name, post_norms=True) | {
        "query_pre_attn_scalar": width,
        "attn_logit_softcapping": _cap(backbone.attention_logit_soft_cap),
        "final_logit_softcapping": _cap(backbone.final_logit_soft_cap),
        "sliding_window": backbone.sliding_window_size,
        "layer_types": _layer_types([block.use_sliding_window_attention for block in blocks]),
    }


def _cap(value: float | None) -> float | None:
    return None if value is None else float(value)


def _gemma(backbone: keras.Model) -> Config:
    caps = {"attention_logit_soft_cap": None, "final_logit_soft_cap": None}
    _require(backbone, "Gemma", use_sliding_window_attention=False, **caps)
    own = _any_gemma(backbone, "Gemma", post_norms=False) | {"hidden_act": "gelu_pytorch_tanh"}
    return _compat.config("gemma", backbone) | own


def _gemma2(backbone: keras.Model) -> Config:
    own = _later_gemma(backbone, "Gemma 2") | {"model_type": "gemma2"}
    return _compat.config("gemma", backbone) | own


def _gemma3(backbone: keras.Model) -> Config:
    _require(
        backbone,
        "Gemma 3 for text",
        vision_encoder=None,
        is_embedding_model=False,
        use_bidirectional_attention=False,
        use_query_key_norm=True,
        attention_logit_soft_cap=None,
    )
    config = _compat.config("gemma3", backbone) | _later_gemma(backbone, "Gemma 3")
    for rope in config["rope_parameters"].values():
        rope["factor"] = float(rope["factor"])
    # KerasHub's converter exchanges the first two. Releases of transformers before 5 read the rest.
    return config | {
        "bos_token_id": 2,
        "eos_token_id": 1,
        "max_position_embeddings": _GEMMA3_POSITIONS,
        "rope_local_base_freq": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        **_linear_rope(backbone.global_rope_scaling_factor),
    }


def _gpt2(backbone: keras.Model) -> Config:
    return _compat.config("gpt2", backbone) | {"tie_word_embeddings": True}


_FAMILIES = {
    "llama": ("LlamaForCausalLM", _llama),
    "mistral": ("MistralForCausalLM", _mistral),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "gemma": ("GemmaForCausalLM", _gemma),
    "gemma2": ("Gemma2ForCausalLM", _gemma2),
    "gemma3": ("Gemma3ForCausalLM", _gemma3),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
}
