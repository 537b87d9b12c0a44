"""LoRA on Llama 8B's blocks on one GPU, beside transformers with PEFT. With TOY=1, on a CPU.

Both sides have random bfloat16 weights that are made on the device, float32 adapters of rank 16 on
every linear layer, AdamW, and full rows of 4,096 tokens.
"""

import time

import numpy as np
from common import TOY, measured, print_groups, require, require_one_gpu, show

# The vocabulary, query heads, width, hidden units and key heads.
SIZES, DEPTHS, LENGTH, STEPS, RANK = (128256, 32, 4096, 14336, 8), (2, 4), 4096, 10, 16
if TOY:
    SIZES, DEPTHS, LENGTH, STEPS = (100, 4, 32, 64, 2), (1, 2), 16, 2
WHOLE = 32


def batches():
    return np.random.default_rng(0).integers(0, SIZES[0], (STEPS, LENGTH), "int32")


def ours(depths):
    """The seconds of a step at each depth."""
    import keras
    from keras_hub import models

    import keras_dtensor as kd

    kd.initialize()
    require_one_gpu()
    x, y, weights = kd.pack_documents(batches(), LENGTH, verbose=False)

    def seconds(depth):
        with kd.HybridParallel().scope():
            backbone = models.LlamaBackbone(SIZES[0], depth, *SIZES[1:], dtype="bfloat16")
            model = models.LlamaCausalLM(backbone)
            kd.enable_lora(model, RANK)
        loss, ends = kd.losses.SparseCategoricalCrossentropy(from_logits=True), []
        model.compile(keras.optimizers.AdamW(1e-4), loss, weighted_metrics=[])
        clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.time()))
        run = {"sample_weight": weights, "epochs": 3, "verbose": 0, "callbacks": [clock]}
        losses = keras.Model.fit(model, x, y, 1, **run).history["loss"]  # KerasHub's needs Grain
        require(np.isfinite(losses).all(), "the loss is not finite")
        kernels = {call.kernel for call in kd.plan(model).compiled.attention}
        require(TOY or kernels == {"fused"}, "attention is not fused")
        return np.diff(ends).min() / STEPS

    return list(map(seconds, depths))


def peer(depths, is_compiled):
    import peft
    import torch
    import transformers

    device = "cpu" if TOY else "cuda"
    rows = torch.from_numpy(batches()).long().to(device)
    names = "vocab_size num_attention_heads hidden_size intermediate_size num_key_value_heads"

    def seconds(depth):
        sizes = dict(zip(names.split(), SIZES, strict=True), num_hidden_layers=depth)
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=LENGTH, use_cache=False)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer, ends = torch.optim.AdamW(trained, 1e-4, fused=True), []
        if is_compiled:
            model = torch.compile(model, backend="eager" if TOY else "inductor")
        for _ in range(3):
            for row in rows:
                with torch.autocast(device, torch.bfloat16):
                    loss = model(input_ids=row[None], labels=row[None]).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            require(np.isfinite(loss.item()), "the loss is not finite")  # which waits for the GPU
            ends.append(time.time())
        return np.diff(ends).min() / STEPS

    return list(map(seconds, depths))


def at_full_depth(seconds):
    """Tokens a second of all 32 blocks, along the line through the two depths that were run."""
    each = (seconds[1] - seconds[0]) / (DEPTHS[1] - DEPTHS[0])
    return LENGTH / (seconds[1] + each * (WHOLE - DEPTHS[1]))


def rows():
    own = measured("ours", DEPTHS)
    show("Tokens a second, extended to 32 blocks", f"{at_full_depth(own):,.0f}", "≥ 15,000")
    for name, is_compiled in (("eager", False), ("`torch.compile`", True)):
        (theirs,) = measured("peer", DEPTHS[1:], is_compiled)
        show(f"{DEPTHS[1]} blocks: speed over PEFT's, {name}", f"{theirs / own[1]:.2f}", "≥ 1.2")


WORKERS = {"ours": ours, "peer": peer}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", WORKERS, {"gpu": rows})
