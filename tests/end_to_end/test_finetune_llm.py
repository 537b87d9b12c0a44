"""SmolLM2's whole job, as a user runs it. Its thirty blocks take too long to compile for CI."""

import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest

import keras_dtensor as kd

from ..checkpoint.hugging_face.loading import in_transformers
from ..support import assert_close, integers
from .test_main_job import ROOT, run

pytestmark = [pytest.mark.backbones, pytest.mark.engines("jax"), pytest.mark.timeout(3000)]


@pytest.mark.parametrize("lora", ["0", "4"])
def test_smollm2_is_fine_tuned_on_two_processes_killed_and_handed_back(lora, tmp_path):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    script = ROOT / "examples" / "finetune_llm.py"
    options = f"--lora {lora} --steps 4 --save-every 2 --length 16".split()
    launch = "-m keras_dtensor launch --processes 2 --virtual-cpus 2".split()  # noqa: SIM905
    command = [sys.executable, *launch, script, *options]
    saved = tmp_path / "finetuned" / "llm" / "checkpoints" / "step-000000002" / "manifest.json"
    with (
        open(tmp_path / "first.log", "w") as log,
        subprocess.Popen(
            command, cwd=tmp_path, stdout=log, stderr=log, start_new_session=True
        ) as job,
    ):
        while job.poll() is None and not saved.exists():
            time.sleep(0.1)
        assert job.poll() is None, (tmp_path / "first.log").read_text()[-3000:]
        job.terminate()
    assert not (tmp_path / "finetuned" / "llm" / "model").exists()

    # With the flags of the first run, under which the step compiles faster, or is in the cache.
    printed = run(*command, cwd=tmp_path, XLA_FLAGS=os.environ["XLA_FLAGS"])
    assert "Step 1:" in (tmp_path / "first.log").read_text() and "Step 1:" not in printed
    assert re.search(r'intermediate_dense/kernel .*computed as \(None, "model"\)', printed)
    assert "works through 2 micro-batches" in printed

    folder, ids = tmp_path / "finetuned" / "llm" / "model", integers(1000, 2, 8)
    stock = keras_hub.models.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    given = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    before = stock(given)
    if int(lora):
        stock.backbone.enable_lora(int(lora))
    kd.restore(stock, saved.parents[1], strict=False)  # its optimizer is another
    (found,) = in_transformers({"folder": folder, "ids": ids.tolist()})
    assert_close(np.array(found["logits"]), stock(given), 2e-3)
    assert abs(np.array(found["logits"]) - np.array(before)).max() > 0.1
