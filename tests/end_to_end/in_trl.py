"""Each recipe's loss and gradients by TRL, or by its paper's formula in PyTorch."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

PACKAGES = [pathlib.Path(sys.prefix) / name for name in ("transformers", "trl")]


def references(**request):
    """For each recipe: its loss, and each adapter's gradient by PEFT's name."""
    if not all(folder.is_dir() for folder in PACKAGES):
        pytest.skip("needs TRL, which `make sweep-backbones` installs")
    paths = {"PYTHONPATH": os.pathsep.join(map(str, PACKAGES)), "OMP_NUM_THREADS": "1"}
    given = {"input": json.dumps(request, default=str), "env": os.environ | paths, "text": True}
    done = subprocess.run([sys.executable, "-P", __file__], **given, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def answer(folder, adapter, teacher, chats, pairs, sampled):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = {"output_dir": f"{folder}/trl", "use_cpu": True, "bf16": False, "report_to": []}
    settings["gradient_checkpointing"] = False
    load = transformers.AutoModelForCausalLM.from_pretrained

    def policy():
        return peft.PeftModel.from_pretrained(load(folder), adapter, is_trainable=True)

    def by_trainer(kind, config, rows):
        data = datasets.Dataset.from_list(rows)
        trainer = kind(policy(), args=config, train_dataset=data, processing_class=tokenizer)
        if "ref" in trainer.model.peft_config:  # its copy of the adapter; ours is the bare base
            for name, weight in trainer.model.named_parameters():
                weight.data *= ".ref." not in name
        batch = trainer.data_collator(list(trainer.train_dataset))
        return trainer.model, trainer.compute_loss(trainer.model, batch)

    def log_probabilities(model, ids):
        return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)

    def distill():
        model, frozen, losses = policy(), load(teacher), []
        for row in chats:
            ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
            start = len(
                tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)[
                    "input_ids"
                ]
            )
            own, wanted = ((log_probabilities(m, ids) / 2).log_softmax(-1) for m in (model, frozen))
            losses.append(
                4 * torch.kl_div(own, wanted.detach(), 0, log_target=True).sum(-1)[start - 1 :]
            )
        return model, torch.cat(losses).mean()

    def grpo():
        model, losses, rewards = policy(), [], torch.tensor(sampled["rewards"])
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (
            rewards.std(1, keepdim=True) + 1e-4
        )
        for (ids, start), advantage in zip(sampled["rows"], advantages.ravel(), strict=True):
            places = torch.arange(start - 1, len(ids) - 1), torch.tensor(ids[start:])
            own = log_probabilities(model, ids)[places]
            with model.disable_adapter(), torch.no_grad():
                reference = log_probabilities(model, ids)[places]
            ratio = (own - own.detach()).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            losses.append(-(gain - 0.04 * ((reference - own).exp() - (reference - own) - 1)).mean())
        return model, torch.stack(losses).mean()

    ways = {
        "chat": lambda: by_trainer(trl.SFTTrainer, trl.SFTConfig(**settings), chats),
        "dpo": lambda: by_trainer(trl.DPOTrainer, trl.DPOConfig(beta=0.1, **settings), pairs),
        "distill": distill,
        "grpo": grpo,
    }
    found = {}
    for name, way in ways.items():
        model, loss = way()
        loss.backward()
        trained = ((n, w) for n, w in model.named_parameters() if w.grad is not None)
        gradients = {n.replace(".default", ""): w.grad.tolist() for n, w in trained}
        found[name] = loss.item(), gradients
    return found


if __name__ == "__main__":
    print("\n" + json.dumps(answer(**json.load(sys.stdin))))
