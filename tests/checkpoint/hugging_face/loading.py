"""Runs exported folders in the real transformers, which has a process and packages of its own."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

PACKAGES = pathlib.Path(sys.prefix) / "transformers"


def in_transformers(*requests):
    """For each request's `folder`: the logits of its `ids`, and the tokens of its `texts`."""
    if not PACKAGES.is_dir():
        pytest.skip("needs transformers, which `make test-examples` installs")
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(requests, default=str),
        env=os.environ | {"PYTHONPATH": str(PACKAGES), "USE_TF": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def answer(folder, ids=None, texts=None):
    import torch
    import transformers

    found = {}
    if ids:
        # Only the eager attention has Gemma 2's soft cap.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), (folder, report)
        found["dtype"], found["end"] = str(model.dtype), model.generation_config.eos_token_id
        if os.path.isdir(adapter := os.path.join(folder, "adapter")):
            import peft

            model = peft.PeftModel.from_pretrained(model, adapter)
        with torch.no_grad():
            found["logits"] = model.float().eval()(torch.tensor(ids)).logits.tolist()
    if texts:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        found["tokens"] = tokenizer(texts, add_special_tokens=False)["input_ids"]
        found["start"], found["template"] = tokenizer("")["input_ids"], tokenizer.chat_template
    return found


if __name__ == "__main__":
    print(json.dumps([answer(**request) for request in json.load(sys.stdin)]))
