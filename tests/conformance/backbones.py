"""A small config and a batch for each of KerasHub's backbones."""

import inspect

import keras
import keras_hub
import numpy as np
from keras_hub import layers, models
from keras_hub.src.models.mobilenetv5.mobilenetv5_builder import convert_arch_def_to_stackwise
from keras_hub.src.models.vae.vae_backbone import VAEBackbone

from ..support import integers, normal

# The sizes differ, so that a weight's shape tells its heads and its hidden units.
ROWS, TOKENS, VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD, UNITS = 4, 6, 50, 32, 4, 2, 8, 128
EXPERTS, SIDE, PATCH = 6, 16, 4
IMAGE, IMAGE_TOKEN = (SIDE, SIDE, 3), 3

# A class that has several names goes by its own.
EXPORTED = {
    cls.__name__: cls
    for cls in vars(keras_hub.models).values()
    if isinstance(cls, type) and issubclass(cls, models.Backbone)
}
LEFT_OUT = {
    "Backbone": "abstract",
    "FeaturePyramidBackbone": "abstract",
    "MoonshineBackbone": "audio",
    "WhisperBackbone": "audio",
}

# By parameter name, less any "encoder_", "decoder_", "vit_" or "mmdit_".
_USUAL = (
    (VOCABULARY, "vocabulary_size vocab_size text_vocab_size vocab_size_per_layer_input"),
    (1, "num_layers num_hidden_layers num_layers_enc num_layers_dec num_decoder_layers"),
    (WIDTH, "hidden_dim hidden_size text_hidden_size embedding_dim embed_dim output_dim"),
    (WIDTH, "projection_dim vision_dim qformer_hidden_dim fpn_hidden_dim"),
    (HEADS, "num_heads num_query_heads num_attention_heads num_decoder_heads attention_heads"),
    (KEY_HEADS, "num_key_value_heads"),
    (HEAD, "head_dim head_size"),
    (UNITS, "intermediate_dim mlp_dim ffn_dim moe_intermediate_dim"),
    (UNITS, "shared_expert_intermediate_dim shared_expert_intermediate_size"),
    (EXPERTS, "num_experts"),
    (2, "top_k"),
    (12, "max_sequence_length max_position_embeddings max_label_length"),
    (IMAGE, "image_shape"),
    (SIDE, "image_size"),
    (PATCH, "patch_size"),
    (["full_attention"], "layer_types"),
    (0.0, "dropout dropout_rate attention_dropout drop_path max_drop_path_rate"),
    (1e-6, "layer_norm_epsilon"),
    (10000.0, "rope_theta"),
)
USUAL = {name: value for value, names in _USUAL for name in names.split()}


def small(cls, **given):
    """Parameters that default to None are left so, since they switch parts on."""
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        tower, _, rest = name.partition("_")
        usual = rest if tower in ("encoder", "decoder", "vit", "mmdit") else name
        if usual in USUAL and parameter.default is not None:
            given.setdefault(name, USUAL[usual])
    return cls(**given)


def _towers(family):
    return {
        "vision_encoder": backbone(f"{family}VisionEncoder"),
        "text_encoder": backbone(f"{family}TextEncoder"),
    }


def _gemma3_vision():
    return small(models.Gemma3VisionEncoder, pool_size=2)


# Gemma's `intermediate_dim` counts the gate's units too.
_GEMMA = {"intermediate_dim": 2 * UNITS}
_QWEN3_5 = {
    "num_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": HEAD,
    "linear_value_head_dim": HEAD,
    "partial_rotary_factor": 0.5,
}
# What the usual values leave open. Functions make the arguments that are models.
ARGUMENTS = {
    "BASNetBackbone": lambda: {
        "image_encoder": backbone(
            "ResNetBackbone",
            block_type="bottleneck_block",
            input_conv_filters=[2],
            stackwise_num_filters=[64, 4, 4, 4],
            stackwise_num_blocks=[1, 1, 1, 1],
            stackwise_num_strides=[1, 2, 2, 2],
            image_shape=(None, None, 3),
        ),
        "num_classes": 1,
        "projection_filters": 2,
        "image_shape": (32, 32, 3),
    },
    "BLIP2Backbone": lambda: {
        "vision_encoder": small(
            models.BLIP2VisionEncoder,
            use_patch_bias=True,
            use_class_token=True,
            use_mha_bias=True,
            use_mlp_bias=True,
            initializer_range=0.02,
        ),
        "qformer": small(models.BLIP2QFormer, num_query_tokens=3, cross_attention_frequency=1),
        "language_model": small(models.BLIP2CustomOPT, num_query_tokens=3),
    },
    "CLIPBackbone": lambda: _towers("CLIP"),
    "CSPNetBackbone": {
        "stem_filters": 8,
        "stem_kernel_size": 3,
        "stem_strides": 1,
        "stackwise_depth": [1, 1],
        "stackwise_strides": [1, 2],
        "stackwise_num_filters": [16, 16],
        "block_type": "dark_block",
        "stage_type": "csp",
        "expand_ratio": 2.0,
        "block_ratio": 1.0,
    },
    "DFineBackbone": lambda: {
        "backbone": backbone("HGNetV2Backbone"),
        "decoder_in_channels": [WIDTH, WIDTH],
        "num_labels": 5,
        "num_denoising": 0,
        "learn_initial_query": False,
        "num_queries": 5,
        "anchor_image_size": IMAGE[:2],
        "feat_strides": [4, 8],
        "num_feature_levels": 2,
        "encoder_in_channels": [16, 16],
        "encode_proj_layers": [1],
        "num_encoder_layers": 1,
        "hidden_expansion": 0.5,
        "depth_multiplier": 0.34,
        "eval_idx": -1,
        "decoder_n_points": [3, 3],
        "lqe_hidden_dim": 16,
        "num_lqe_layers": 2,
        "out_features": ["stage1", "stage2"],
    },
    "DINOV2Backbone": {"position_embedding_shape": IMAGE},
    "DebertaV3Backbone": {"bucket_size": 6},
    "DeepLabV3Backbone": lambda: {
        "image_encoder": backbone("ResNetBackbone"),
        "low_level_feature_key": "P2",
        "spatial_pyramid_pooling_key": "P3",
        "upsampling_size": 2,
        "dilation_rates": [2],
        "projection_filters": 8,
    },
    "DenseNetBackbone": {"stackwise_num_repeats": [1, 1], "growth_rate": 4},
    "DepthAnythingBackbone": lambda: {
        "image_encoder": backbone("DINOV2Backbone", num_layers=2, apply_layernorm=True),
        "reassemble_factors": [2, 1],
        "neck_hidden_dims": [16, 32],
        "fusion_hidden_dim": 24,
        "head_hidden_dim": 24,
        "head_in_index": -1,
        "feature_keys": ["stage1", "stage2"],
    },
    "EfficientNetBackbone": {
        "stackwise_width_coefficients": [1.0, 1.0],
        "stackwise_depth_coefficients": [1.0, 1.0],
        "stackwise_kernel_sizes": [3, 3],
        "stackwise_num_repeats": [1, 1],
        "stackwise_input_filters": [8, 8],
        "stackwise_output_filters": [8, 16],
        "stackwise_expansion_ratios": [2, 2],
        "stackwise_squeeze_and_excite_ratios": [0.0, 0.25],
        "stackwise_strides": [1, 2],
        "stackwise_block_types": ["fused", "unfused"],
        "input_shape": IMAGE,
        "num_features": 16,
    },
    "FluxBackbone": {
        "input_channels": 12,
        "mlp_ratio": 4.0,
        "depth": 1,
        "depth_single_blocks": 1,
        "axes_dim": [2, 2, 4],
        "theta": 10000,
        "use_bias": True,
        "guidance_embed": True,
        "image_shape": (TOKENS, 12),
        "text_shape": (TOKENS, 12),
        "image_ids_shape": (TOKENS, 3),
        "text_ids_shape": (TOKENS, 3),
        "y_shape": (12,),
    },
    "Gemma3Backbone": lambda: {"vision_encoder": _gemma3_vision()},
    "Gemma3nBackbone": lambda: {
        "pad_token_id": 0,
        "intermediate_size": [UNITS],
        "vision_encoder_config": backbone("MobileNetV5Backbone").get_config(),
        "vision_hidden_size": 16,
        "vision_vocab_size": 10,
        "vision_vocab_offset": VOCABULARY - 10,
        "vision_soft_tokens_per_image": 4,
        "image_token_id": IMAGE_TOKEN,
        "hidden_activation": "gelu_approximate",
        "sliding_window": 4,
        "hidden_size_per_layer_input": 6,
        "altup_num_inputs": 2,
        "laurel_rank": 6,
    },
    "Gemma4Backbone": lambda: {
        "vision_encoder": small(models.Gemma4VisionEncoder, pool_size=2, position_embedding_size=6)
    },
    "GemmaBackbone": _GEMMA,
    "HGNetV2Backbone": {
        "depths": [1, 1],
        "embedding_size": 8,
        "hidden_sizes": [16, 16],
        "stem_channels": [3, 8, 8],
        "hidden_act": "relu",
        "use_learnable_affine_block": True,
        "stackwise_stage_filters": [(8, 8, 16, 1, 1, 3), (16, 8, 16, 1, 1, 3)],
        "apply_downsample": [False, True],
        "use_lightweight_conv_block": [False, True],
        "out_features": ["stage1", "stage2"],
    },
    "MetaCLIP2Backbone": lambda: _towers("MetaCLIP2"),
    "MiTBackbone": {
        "num_layers": 2,
        "hidden_dims": [WIDTH, WIDTH],
        "layerwise_depths": [1, 1],
        "layerwise_num_heads": [HEADS, HEADS],
        "layerwise_sr_ratios": [2, 1],
        "layerwise_patch_sizes": [7, 3],
        "layerwise_strides": [4, 2],
    },
    "MobileNetBackbone": {
        "stackwise_expansion": [[16]],
        "stackwise_num_blocks": [1],
        "stackwise_num_filters": [[8]],
        "stackwise_kernel_size": [[3]],
        "stackwise_num_strides": [[2]],
        "stackwise_se_ratio": [[0.25]],
        "stackwise_activation": [["hard_swish"]],
        "stackwise_padding": [[1]],
        "output_num_filters": 16,
        "depthwise_filters": 8,
        "depthwise_stride": 1,
        "depthwise_residual": False,
        "last_layer_filter": 16,
        "squeeze_and_excite": 0.5,
    },
    "MobileNetV5Backbone": {
        **convert_arch_def_to_stackwise(
            [["er_r1_k3_s2_e2_c16"], ["uir_r1_a3_k3_s2_e2_c32", "mqa_r1_k3_h4_s1_d8_c32"]]
        ),
        "num_features": 16,
        "msfa_output_resolution": 2,
    },
    "PARSeqBackbone": lambda: {"image_encoder": backbone("ViTBackbone", use_class_token=False)},
    "PaliGemmaBackbone": _GEMMA | {"vit_intermediate_dim": UNITS},
    "Qwen3_5Backbone": _QWEN3_5,
    "Qwen3_5MoeBackbone": _QWEN3_5,
    "RWKV7Backbone": {
        "num_layers": 2,
        "gate_lora": 6,
        "mv_lora": 6,
        "aaa_lora": 6,
        "decay_lora": 6,
    },
    "ResNetBackbone": {
        "input_conv_filters": [64],
        "input_conv_kernel_sizes": [3],
        "stackwise_num_filters": [64, 16],
        "stackwise_num_blocks": [1, 1],
        "stackwise_num_strides": [1, 2],
        "block_type": "basic_block",
    },
    "RetinaNetBackbone": lambda: {
        "image_encoder": backbone("ResNetBackbone"),
        "min_level": 2,
        "max_level": 4,
        "use_p5": True,
    },
    "SAM3PromptableConceptBackbone": lambda: {
        "vision_encoder": small(
            layers.SAM3VisionEncoder,
            fpn_scale_factors=[2.0, 1.0, 0.5],
            pretrain_image_shape=(8, 8, 3),
            window_size=2,
            global_attn_indexes=[],
        ),
        "text_encoder": small(layers.SAM3TextEncoder),
        "geometry_encoder": small(layers.SAM3GeometryEncoder, roi_size=2),
        "detr_encoder": small(layers.SAM3DetrEncoder),
        "detr_decoder": small(layers.SAM3DetrDecoder, num_queries=5),
        "mask_decoder": small(layers.SAM3MaskDecoder, num_upsampling_stages=1),
    },
    "SAMBackbone": lambda: {
        "image_encoder": backbone("ViTDetBackbone"),
        "prompt_encoder": layers.SAMPromptEncoder(
            hidden_size=16, image_embedding_size=(4, 4), input_image_size=IMAGE[:2]
        ),
        "mask_decoder": small(layers.SAMMaskDecoder, iou_head_hidden_dim=8),
    },
    "SegFormerBackbone": lambda: {
        "image_encoder": backbone("MiTBackbone", hidden_dims=[WIDTH, 2 * WIDTH]),
        "projection_filters": 8,
    },
    "SigLIPBackbone": lambda: _towers("SigLIP"),
    "SigLIPTextEncoder": {"max_sequence_length": TOKENS},
    "SmolLM3Backbone": {
        "attention_bias": False,
        "mlp_bias": False,
        "rope_layer_enabled_list": [True],
        "partial_rotary_factor": 1.0,
    },
    "StableDiffusion3Backbone": lambda: {
        "mmdit_patch_size": 2,
        "mmdit_position_size": 6,
        "mmdit_qk_norm": "rms_norm",
        "mmdit_dual_attention_indices": None,
        "vae": VAEBackbone([32] * 4, [1] * 4, [32] * 4, [1] * 4, sampler_method="mode"),
        "clip_l": backbone("CLIPTextEncoder", intermediate_output_index=0, name="clip_l"),
        "clip_g": backbone("CLIPTextEncoder", intermediate_output_index=0, name="clip_g"),
    },
    "SwinTransformerBackbone": {"depths": [2], "num_heads": [HEADS], "window_size": 2},
    "T5Gemma2Backbone": lambda: {
        "vision_encoder": _gemma3_vision(),
        "eoi_token_index": IMAGE_TOKEN,
    },
    "VGGBackbone": {"stackwise_num_repeats": [2, 1], "stackwise_num_filters": [8, 16]},
    "ViTDetBackbone": {
        "num_layers": 2,
        "global_attention_layer_indices": [1],
        "num_output_channels": 16,
        "window_size": 2,
    },
    "VideoPrismBackbone": {
        "num_frames": 3,
        "num_spatial_layers": 1,
        "num_temporal_layers": 1,
        "num_auxiliary_layers": 1,
        "num_text_layers": 1,
    },
    "XceptionBackbone": {
        "stackwise_conv_filters": [[8, 8], [16, 16], [16, 16]],
        "stackwise_pooling": [False, True, False],
    },
}


def backbone(name, /, **more):
    given = ARGUMENTS.get(name, {})
    model = small(EXPORTED[name], **(given() if callable(given) else given) | more)
    # Stock Keras can't compile all of Stable Diffusion, and only its diffuser is trained.
    return getattr(model, "diffuser", model)


_GRID = np.indices((SIDE // PATCH,) * 2, "int32").reshape(2, -1).T
# Inputs that their declared shapes don't describe, by name. The batch has these in every row.
_ROWS = {
    "vision_indices": np.arange(1, 5),
    "vision_mask": np.isin(np.arange(TOKENS), np.arange(1, 5)),
    "position_ids": np.arange(TOKENS),
    "pixel_position_ids": _GRID[None],
}


def batch_for(model):
    def values(numbered):
        seed, declared = numbered
        name, known = declared.name, declared.shape[1:]
        shape = [TOKENS if size is None else size for size in known]
        if name in _ROWS:
            found = np.stack([_ROWS[name]] * ROWS)
        elif name.endswith("mask"):
            found = np.arange(TOKENS) < TOKENS - np.arange(ROWS)[:, None] % 3
        elif name == "box_labels":
            found = integers(2, ROWS, 1)
        elif name in ("segment_ids", "labels"):
            found = integers(2, ROWS, *shape, seed=seed)
        elif "int" in declared.dtype:
            found = integers(VOCABULARY, ROWS, *shape, seed=seed)
            found[:, 1] = IMAGE_TOKEN
        elif name == "pixel_values" and known == (None,) * 3:
            found = normal(ROWS, 1, len(_GRID), PATCH * PATCH * 3) % 1
        elif name == "masks":
            found = normal(ROWS, 1, SIDE, SIDE, 1)
        elif name == "boxes":
            found = normal(ROWS, 1, *shape[1:]) % 0.5 + 0.1
        elif known[-3:] == (None, None, 3) or known == (None, *IMAGE):
            found = normal(ROWS, *[1] * (len(known) - 3), *IMAGE)
        else:
            found = normal(ROWS, *shape, seed=seed)
        return found.astype(declared.dtype)

    inputs = keras.tree.flatten(model.input)
    return keras.tree.pack_sequence_as(model.input, list(map(values, enumerate(inputs))))
