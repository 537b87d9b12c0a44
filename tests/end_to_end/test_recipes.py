"""The post-training recipes, on a tiny preset: their numbers, and whole runs."""

import importlib
import json
import pathlib
import re
import sys
import types

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor.training import compiler

from ..checkpoint.hugging_face import tokenizer_presets
from ..checkpoint.hugging_face.models import backbone, tensors_in
from ..documents.templates import with_template
from ..documents.test_chat import said
from ..support import assert_close, assert_sharded, integers, normal
from .in_trl import references
from .test_main_job import ROOT

pytestmark = pytest.mark.engines("jax", "tf-xla")

WORDS = ["the fox", "user 12345", "return x", "def f(x): return 2024", "the", "fox fox fox"]
CHATS = [
    {"prompt": [said("user", ask)], "completion": [said("assistant", answer)]}
    for ask, answer in zip(WORDS, WORDS[::-1], strict=True)
]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [said("assistant", "x")]}
    for row in CHATS
]
TASKS = [{"prompt": row["prompt"], "answer": "e"} for row in CHATS]


@pytest.fixture(autouse=True)
def recipes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def preset(folder, seed=0):
    sizes = {"num_layers": 1, "vocabulary_size": tokenizer_presets.ROWS}
    kd.export_to_transformers(backbone("llama3", seed, **sizes), folder)
    settings = json.loads((with_template(folder) / "tokenizer_config.json").read_text())
    # TRL also trains on what follows the end token, so here nothing does.
    settings["chat_template"] = settings["chat_template"].replace("<|turn|>{{ '\n' }}", "<|end|>")
    tokenizer_presets.write(folder, {"tokenizer_config.json": settings | {"pad_token": "<|tool|>"}})
    return str(folder)


@pytest.fixture(scope="module")
def presets(tmp_path_factory):
    return [preset(tmp_path_factory.mktemp("preset"), seed) for seed in (0, 1)]


def adapted(folder):
    policy = importlib.import_module("recipe").load(folder, "float32", 2)
    for number, factor in enumerate(policy.trainable_weights):
        factor.assign(0.1 * normal(*factor.shape, seed=number))
    return policy


def adapter_of(policy, folder):
    kd.export_to_transformers(policy, folder, adapter_only=True)
    return {name: np.asarray(x) for name, x in tensors_in(folder).items()}


IDS, STARTS, ENDS = (
    5 + integers(300, 4, 12),
    np.array([[3], [3], [5], [5]]),
    np.array([[12], [7], [6], [9]]),
)
REWARDS = np.array([[1.0, 0.0], [0.2, 0.9]])


@pytest.fixture(scope="module")
def expected(presets, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, kd.HybridParallel(devices=1).scope():
        patch.syspath_prepend(ROOT / "examples")
        adapter_of(adapted(presets[0]), adapter := tmp_path_factory.mktemp("adapter"))
    rows = [
        (ids[:end].tolist(), int(start))
        for ids, (start,), (end,) in zip(IDS, STARTS, ENDS, strict=True)
    ]
    data = {"chats": CHATS, "pairs": PAIRS, "sampled": {"rows": rows, "rewards": REWARDS.tolist()}}
    return references(folder=presets[0], adapter=adapter, teacher=presets[1], **data)


def model_and_batch(name, policy, presets):
    script, recipe = map(importlib.import_module, (name, "recipe"))
    optimizer = keras.optimizers.SGD(1.0)
    if name == "dpo":
        sides = (kd.chat_documents(PAIRS, presets[0], completion=x) for x in ("chosen", "rejected"))
        pairs = list(zip(*sides, strict=True))
        return script.compiled(policy, optimizer, 0.1), script.padded(pairs, 48)
    if name == "grpo":
        mask = np.arange(12) < ENDS
        batch = script.batch(IDS, mask, mask & (np.arange(12) >= STARTS), REWARDS)
        return script.compiled(policy, optimizer, 0.04), batch
    batch = recipe.packed(kd.chat_documents(CHATS, presets[0]), types.SimpleNamespace(length=96))
    if name == "chat":
        return script.compiled(policy, optimizer), batch
    teacher = recipe.load(presets[1], "float32", frozen=True)
    return script.compiled(policy, teacher, optimizer, 2.0), batch


@pytest.mark.backbones
@pytest.mark.parametrize("sizes", [{"devices": 1}, {"fsdp": 2, "tensor": 2}], ids=["one", "2x2"])
@pytest.mark.parametrize("name", ["chat", "dpo", "distill", "grpo"])
def test_the_loss_and_the_gradients_are_those_of_trl_or_of_the_paper(
    name, sizes, presets, expected, tmp_path
):
    with kd.HybridParallel(**sizes).scope():
        model, batch = model_and_batch(name, policy := adapted(presets[0]), presets)
    before = adapter_of(policy, tmp_path / "before")
    loss = model.train_on_batch(*batch, return_dict=True)["loss"]
    after = adapter_of(policy, tmp_path / "after")
    theirs, gradients = expected[name]
    assert_close(loss, theirs, 1e-4)
    gradients = {key: np.array(x) for key, x in gradients.items()}
    assert_close({key: before[key] - after[key] for key in before}, gradients, 1e-4)
    assert max(abs(x).max() for x in gradients.values()) > 2e-3
    if "fsdp" in sizes:
        assert_sharded(*policy.weights)


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("chat", CHATS, "--quantize int8"),
        ("dpo", PAIRS, ""),
        ("distill", CHATS, "--lora 0 --teacher {} --quantize-teacher int8"),
        ("grpo", TASKS, "--tensor 1 --group 2 --batch-size 4 --length 32"),
    ],
    ids=["chat", "dpo", "distill", "grpo"],
)
def test_a_recipe_learns_from_a_file_resumes_and_exports(
    name, rows, options, presets, tmp_path, monkeypatch, capsys
):
    (data := tmp_path / "rows.jsonl").write_text(
        "\r\n".join(map(json.dumps, rows * 2)), "utf-8-sig"
    )
    common = f"{data} --preset {presets[0]} --dtype float32 --length 64 --batch-size 2 --epochs 2"
    common += f" --learning-rate 3e-3 --save-every 2 --tensor 2 --output {tmp_path}"
    monkeypatch.setattr(sys, "argv", [name, *f"{common} {options.format(presets[1])}".split()])
    monkeypatch.setattr(kd, "initialize", lambda virtual_cpus: None)
    steps, compile_step = [], compiler.compile_step

    def counted(plan, structure, given, **options):
        steps.append(given[0].name)
        return compile_step(plan, structure, given, **options)

    monkeypatch.setattr(compiler, "compile_step", counted)
    importlib.import_module(name).main()
    printed = capsys.readouterr().out
    before, after = map(
        float, re.search(r"Held-out .*: (\S+) before, (\S+) after", printed).groups()
    )
    assert name == "grpo" or (after > before if name == "dpo" else after < before)
    if name == "grpo":
        assert "Round 11:" in printed and sorted(steps) == ["generate", "train"]
    tuned, base = tensors_in(tmp_path / "model"), tensors_in(pathlib.Path(presets[0]))
    assert tuned.keys() == base.keys() and any((tuned[key] != base[key]).any() for key in base)

    if name in ("dpo", "grpo"):  # the others resume as DPO does
        importlib.import_module(name).main()
        assert not re.search("Round 10:|Epoch 1/2", capsys.readouterr().out)
