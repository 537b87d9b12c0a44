"""Group relative policy optimisation: the sharded model samples answers, and learns from the best.

    python examples/grpo.py tasks.jsonl --preset hf://Qwen/Qwen3-8B --length 512

A row has a "prompt" and an "answer". Put your own rule into `reward`. If killed, run it again.
"""

import json

import keras
import keras_hub
import numpy as np
import recipe
import transformers
from keras import ops

import keras_dtensor as kd


def reward(completion, row):
    return float(str(row["answer"]) in completion)


class Objective(keras.Model):
    """Gives each token's loss. A round takes one step, so the ratio is 1 and needs no clipping."""

    def __init__(self, policy, beta):
        super().__init__()
        self.policy, self.beta, self.built = policy, beta, True

    def call(self, x):
        own = self.log_probabilities(x)
        losses = -ops.exp(own - ops.stop_gradient(own)) * x["advantages"][:, None]
        if not self.beta:
            return losses
        with kd.lora_disabled(self.policy):
            gap = ops.stop_gradient(self.log_probabilities(x)) - own
        return losses + self.beta * (ops.exp(gap) - gap - 1)

    def log_probabilities(self, x):
        logits = self.policy(
            {name: x[name] for name in ("token_ids", "padding_mask")}, training=False
        )
        return -ops.sparse_categorical_crossentropy(x["labels"], ops.cast(logits, "float32"), True)


def compiled(policy, optimizer, beta):
    policy.compile(sampler=keras_hub.samplers.RandomSampler(seed=0))
    model = Objective(policy, beta)
    model.compile(optimizer, loss=lambda labels, losses: losses)
    return model


def batch(ids, mask, is_answer, rewards):
    """`rewards` has a row for each group. Each answer counts alike, however long it is."""
    spread = rewards.std(1, ddof=1, keepdims=True) + 1e-4
    advantages = ((rewards - rewards.mean(1, keepdims=True)) / spread).ravel().astype("float32")
    x = {"token_ids": ids[:, :-1], "padding_mask": mask[:, :-1], "labels": ids[:, 1:]}
    weights = is_answer[:, 1:] / is_answer[:, 1:].mean(1, keepdims=True)
    return x | {"advantages": advantages}, ids[:, 1:], weights


def sampled(policy, tokenizer, tasks, given):
    """Every round has the same shapes, so nothing is compiled after the first."""
    tasks = [task for task in tasks for _ in range(given.group)]
    prompts = np.stack([np.pad(ids, (0, given.length - len(ids))) for ids, _ in tasks])
    is_prompt = np.arange(given.length) < np.array([[len(ids)] for ids, _ in tasks])
    x = {"token_ids": prompts, "padding_mask": is_prompt}
    made = policy.generate(x, stop_token_ids=[tokenizer.eos_token_id])
    ids, mask = made["token_ids"], made["padding_mask"]
    answers = (row[own] for row, own in zip(ids, mask & ~is_prompt, strict=True))
    texts = (tokenizer.decode(answer, skip_special_tokens=True) for answer in answers)
    rewards = [reward(text, row) for text, (_, row) in zip(texts, tasks, strict=True)]
    return ids, mask, mask & ~is_prompt, np.reshape(rewards, (-1, given.group))


def main():
    parser = recipe.parser(__doc__, learning_rate=1e-5)
    parser.add_argument("--group", type=int, default=4, help="answers to each prompt")
    parser.add_argument("--beta", type=float, default=0.04, help="0 needs no reference, nor LoRA")
    given = parser.parse_args()
    distribution, count = recipe.start(given), given.batch_size // given.group
    prompts = [ids for ids, _ in kd.chat_documents(given.data, given.preset, completion=None)]
    if given.group < 2 or not count or max(map(len, prompts)) >= given.length:
        parser.error("--group is from 2 to --batch-size, and --length must exceed every prompt")
    rows = [json.loads(x) for x in given.data.read_text("utf-8-sig").split("\n") if x.strip()]
    train, held_out = recipe.split(list(zip(prompts, rows, strict=True)), given)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.preset.removeprefix("hf://"))
    with distribution.scope():
        policy = recipe.load(given.preset, given.dtype, given.lora, given.quantize)
        model = compiled(policy, recipe.optimizer(given), given.beta)

    def round_of(tasks, number):
        own = [tasks[n % len(tasks)] for n in range(number * count, (number + 1) * count)]
        return sampled(policy, tokenizer, own, given)

    def held_out_reward():
        return np.mean([round_of(held_out, n)[-1] for n in range(-(-len(held_out) // count))])

    before, saved = held_out_reward(), given.output / "checkpoint"
    if saved.exists():
        kd.restore(model, saved)
    for number in range(int(model.optimizer.iterations), given.epochs * len(train) // count):
        *_, rewards = answers = round_of(train, number)
        model.train_on_batch(*batch(*answers))
        print(f"Round {number + 1}: mean reward {rewards.mean():.3f}", flush=True)
        if (number + 1) % given.save_every == 0:
            kd.save(model, saved)
    recipe.finish(policy, given, "reward", before, held_out_reward())


if __name__ == "__main__":
    main()
