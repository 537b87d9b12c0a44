"""The post-training recipes: what they learn, their speed on CPUs, and their cost on an H100."""

import importlib
import itertools
import json
import math
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
import types

import large_models
import numpy as np
from common import measured, print_groups, require, show

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

LLAMA_8B, RANK, PAIRS, TOKENS = (32, 32, 4096, 14336), 16, 1, 4096
SMALL, SMOL = "hf://distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = "cat dog fox owl bee car bus ship train bike rose oak fern lily pine moss"
PLACES = "garden city forest river house field"
CHATS, LENGTH = 16, 512


def made_up_tasks():
    """Each recipe's rows. The rule to learn is to name the place, and then the thing."""
    pairs = list(itertools.product(THINGS.split(), PLACES.split()))
    pairs = [pairs[n] for n in np.random.default_rng(0).permutation(len(pairs))]
    chats, preferences, prompts = [], [], []
    for thing, place in pairs:
        prompt = {"prompt": f"The {thing} is in the {place}. Code:"}
        chats.append(prompt | {"completion": f" {place} {thing}"})
        preferences.append(
            prompt | {"chosen": f" {place} {thing}", "rejected": f" {thing} {place}"}
        )
        prompts.append({"prompt": f"The {thing} is in the {place}. The", "answer": thing})
    return {"chat": chats, "dpo": preferences, "distill": chats, "grpo": prompts}


def learning_rows():
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "chat": "--length 64 --batch-size 2 --epochs 2",
            "dpo": "--length 16 --batch-size 4",
            "distill": f"--length 64 --batch-size 2 --epochs 2 --teacher {folder}/chat/model",
            "grpo": "--length 11 --batch-size 16 --held-out 0.17",
        }
        for name, rows in made_up_tasks().items():
            data = pathlib.Path(folder, f"{name}.jsonl")
            data.write_text("\n".join(map(json.dumps, rows)))
            given = f"--preset {SMALL} --dtype float32 --learning-rate 1e-3 --held-out 0.165 "
            given += f"--output {folder}/{name} {options[name]}"
            command = [sys.executable, EXAMPLES / f"{name}.py", data, *given.split()]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            require(done.returncode == 0, done.stderr[-3000:])
            found = re.search(r"Held-out (.*): (\S+) before, (\S+) after", done.stdout)
            show(f"`{name}.py`: held-out {found[1]}", f"{found[2]} to {found[3]}", "")


def large(name, blocks):
    """Llama 8B with LoRA and recomputation, on the same tokens for each recipe."""
    import keras

    import keras_dtensor as kd

    policy, (x, y) = large_models.llama(blocks, *LLAMA_8B[1:], 2 * PAIRS, TOKENS)
    script, optimizer = importlib.import_module(name), keras.optimizers.AdamW()
    with kd.weightless():
        kd.enable_lora(policy, RANK)
        if name == "dpo":
            model = script.compiled(policy, optimizer, 0.1)
            x, y = script.padded(
                [[(np.ones(TOKENS, "int32"), np.ones(TOKENS))] * 2] * PAIRS, TOKENS
            )
        elif name == "distill":
            teacher = large_models.llama(blocks, *LLAMA_8B[1:], 2 * PAIRS, TOKENS)[0]
            teacher.trainable = False
            model = script.compiled(policy, teacher, optimizer, 1.0)
        else:
            model = script.compiled(policy, optimizer)
    distribution = kd.HybridParallel(devices=1, remat=True)
    step = kd.plan(model, distribution, (x, y), compile_for="h100").compiled
    sizes = {w.path: math.prod(w.shape) for w in policy.weights}
    kernels, head = (
        sum(n for p, n in sizes.items() if p.endswith(end))
        for end in ("/kernel", "/reverse_embeddings")
    )
    adapters, scores = (
        sum(n for p, n in sizes.items() if "lora" in p),
        blocks * TOKENS * LLAMA_8B[2],
    )
    # The reference's forward pass; and the policy's forward pass, recomputation and backward pass.
    least = 2 * (kernels + head + scores) + 6 * (kernels + head) + 8 * adapters + 9 * scores
    # A block's last product is not recomputed, since no gradient needs its result.
    least -= 2 * blocks * LLAMA_8B[2] * LLAMA_8B[3]
    whole = re.search(rf"\[({2 * PAIRS},{TOKENS}|{2 * PAIRS * TOKENS}),128256\]", step.text)
    flops = step.flops / (least * 2 * PAIRS * TOKENS)
    return {
        "memory": step.memory_bytes,
        "working": step.working_bytes,
        "flops": flops,
        "whole": bool(whole),
    }


def large_rows():
    chat, dpo, distill = (
        measured("large", name, LLAMA_8B[0]) for name in ("chat", "dpo", "distill")
    )
    for kind in ("memory", "working"):
        figure = f"{dpo[kind] / chat[kind]:.2f} ({dpo[kind] / 2**30:.1f} GiB)"
        show(f"DPO: {kind.replace('ing', 'ing memory')}, over plain tuning's", figure, "≤ 1.2")
    show("DPO: arithmetic, over the least with recomputation", f"{dpo['flops']:.2f}", "≤ 1.05")
    show("Distillation: whole logits", "some" if distill["whole"] else "none", "None")


def conversations():
    random, words = np.random.default_rng(0), f"{THINGS} {PLACES}".split()

    def said(role, median):
        count = min(int(random.lognormal(math.log(median), 0.8)) + 1, 180)
        return [{"role": role, "content": " ".join(random.choice(words, count))}]

    return [{"prompt": said("user", 20), "completion": said("assistant", 50)} for _ in range(CHATS)]


def ours():
    """Real tokens a second, in the second epoch."""
    import keras

    import keras_dtensor as kd

    chat, recipe, ends = *map(importlib.import_module, ("chat", "recipe")), []
    kd.initialize()
    documents = kd.chat_documents(conversations(), f"hf://{SMOL}")
    x, y, weights = recipe.packed(documents, types.SimpleNamespace(length=LENGTH))
    with kd.HybridParallel().scope():
        model = recipe.load(f"hf://{SMOL}", "float32", RANK)
    chat.compiled(model, keras.optimizers.AdamW(1e-4, global_clipnorm=1.0))
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(x, y, 1, sample_weight=weights, epochs=2, verbose=0, callbacks=[clock])
    tokens = sum(len(ids) for ids, _ in documents)
    return {"speed": tokens / np.diff(ends).min(), "tokens": tokens}


def peer(packing):
    sys.path[:0] = [str(pathlib.Path(sys.prefix, name)) for name in ("transformers", "trl")]
    import datasets
    import peft
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"max_length": LENGTH, "per_device_train_batch_size": 1, "num_train_epochs": 2}
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        trainer = trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
            trl.SFTConfig(folder, packing=packing, **sizes, **plain, **quiet),
            train_dataset=datasets.Dataset.from_list(conversations()),
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
            callbacks=[Clock()],
        )
        trainer.train()
    tokens = sum(len(row["input_ids"]) for row in trainer.train_dataset)
    return {"speed": tokens / np.diff(ends).min(), "tokens": tokens}


def speed_rows():
    ratios = []
    for _ in range(2):
        own, *theirs = measured("ours"), *(measured("peer", x) for x in (True, False))
        require({one["tokens"] for one in theirs} == {own["tokens"]}, "the tokens differ")
        ratios.append(own["speed"] / max(one["speed"] for one in theirs))
    figure = f"{statistics.median(ratios):.2f} ({own['speed']:.0f} a second)"
    show("Chat tuning: real tokens a second, over the faster of TRL's two ways", figure, "> 1")


WORKERS = {"large": large, "ours": ours, "peer": peer}
GROUPS = {"learning": learning_rows, "large": large_rows, "speed": speed_rows}

if __name__ == "__main__":
    print_groups(__doc__, "Measure", WORKERS, GROUPS)
