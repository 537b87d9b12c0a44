"""The short GPU run starts on a bare machine, and goes on after a part that fails or overruns."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys
import sysconfig
import time
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_report

pytestmark = pytest.mark.engines("jax")


def test_a_bad_part_does_not_cost_the_later_ones(capfd):
    parts = {
        "wrong": ("-c exit(1)", 30),
        "slow": ("-c __import__('time').sleep(600)", 3),
        "sound": ("-c print('figures')", 60),
    }
    assert gpu_report.run(parts, time.monotonic()) == ["failed", "ran out of time", "passed"]
    assert "== sound\nfigures\n" in capfd.readouterr().out


# What the report uses of an image for JAX and PyTorch: the test has these and their needs.
IMAGE = """absl-py filelock h5py huggingface-hub hypothesis jax jinja2 matplotlib ml-dtypes
    packaging pip pytest pytest-timeout regex requests rich safetensors scipy sentencepiece
    tensorstore tokenizers torch transformers peft
    jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12"""


def bare_python(folder):
    """An environment with links to those packages, from the ones that `make` has installed."""
    venv.create(folder, symlinks=True)
    site = pathlib.Path(sysconfig.get_path("purelib", vars={"base": folder}))
    path = [*sys.path, *(str(pathlib.Path(sys.prefix, name)) for name in ("transformers", "cuda"))]
    # Some releases of transformers' companions need pydantic, but the wheels must bring their own.
    waiting, seen = IMAGE.split(), {"pydantic"}
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in seen:
            seen.add(name)
            package = next(importlib.metadata.distributions(name=name, path=path))
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
            needs = map(Requirement, package.requires or ())
            waiting += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    assert seen.isdisjoint({"keras", "tensorflow", "grain"})
    return folder / "bin" / "python"


@pytest.mark.rehearsal
def test_every_part_runs_offline_at_toy_size(tmp_path):
    def make(*words, **environment):
        given = f"WHEELS={tmp_path / 'wheels'}", f"GPU_VENV={tmp_path / 'venv'}", *words
        outer = {k: v for k, v in os.environ.items() if not k.startswith(("KERAS_", "MAKE"))}
        where = {"cwd": gpu_report.ROOT, "env": outer | environment}
        done = subprocess.run(["make", *given], **where, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    page = gpu_report.ROOT / "docs" / "benchmarks.md"
    before = page.read_bytes()
    make("gpu-wheels", f"GPU_PYTHON={sysconfig.get_python_version()}", f"VENV={sys.prefix}")
    python = bare_python(tmp_path / "machine")
    printed = make("gpu-report", "TOY=1", f"PYTHON={python}", PIP_NO_INDEX="1", HF_HUB_OFFLINE="1")
    ends = [printed.index(f"== {name}: passed") for name in gpu_report.PARTS]
    assert printed.index("Self-test on 1 x cpu") < min(ends)
    assert page.read_bytes() == before
