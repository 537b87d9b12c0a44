"""Large models without weights, and the shapes of a batch, to compile for GPUs."""

import pathlib
import runpy

GIB = 2**30
# The vocabulary, blocks, query heads, width, hidden units of an expert, experts, and how many of
# those a token gets.
QWEN3_30B = 151936, 48, 32, 2048, 768, 128, 8


def qwen(vocabulary, blocks, heads, width, units, experts, top_k, **more):
    from keras_hub import models

    backbone = models.Qwen3MoeBackbone(
        vocabulary_size=vocabulary,
        num_layers=blocks,
        num_query_heads=heads,
        num_key_value_heads=4,
        hidden_dim=width,
        intermediate_dim=3 * width,
        moe_intermediate_dim=units,
        num_experts=experts,
        top_k=top_k,
        norm_top_k_prob=True,
        **{"head_dim": width // heads, **more},
    )
    return models.Qwen3MoeCausalLM(backbone)


def qwen_with_a_shared_expert(vocabulary, blocks, heads, width, units, experts, top_k, **more):
    from keras_hub import models

    sizes = vocabulary, blocks, heads, 4, width, 3 * width, units, units, experts, top_k
    return models.QwenMoeCausalLM(models.QwenMoeBackbone(*sizes, **more))


def llama(blocks, heads, width, hidden, rows, length):
    make = runpy.run_path(f"{pathlib.Path(__file__).parents[1]}/examples/llama.py")["llama"]
    return weightless(lambda: make(blocks, heads, width, hidden, rows, length)[0], rows, length)


def qwen3_30b(blocks, rows, length):
    vocabulary, _, *sizes = QWEN3_30B
    more = {"head_dim": 128, "dtype": "mixed_bfloat16"}
    return weightless(lambda: qwen(vocabulary, blocks, *sizes, **more), rows, length)


def weightless(make, rows, length):
    """With AdamW and the fused loss."""
    import keras

    import keras_dtensor as kd

    kd.initialize(virtual_cpus=1)
    with kd.weightless():
        model, loss = make(), kd.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss, weighted_metrics=[])
    ids, mask = (keras.KerasTensor((rows, length), dtype) for dtype in ("int32", "bool"))
    return model, ({"token_ids": ids, "padding_mask": mask}, ids)
