"""Loading and exporting never hold the model a second time (`benchmarks/hugging_face.py`)."""

import json
import pathlib
import subprocess
import sys

import pytest

pytest.importorskip("keras_hub", exc_type=ImportError)

BENCHMARK = pathlib.Path(__file__).parents[3] / "benchmarks" / "hugging_face.py"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.hosts)])
def test_loading_and_exporting_take_at_most_twice_the_largest_variable(processes):
    command = [sys.executable, BENCHMARK, "--processes", str(processes), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    figures = json.loads(done.stdout)
    assert figures["model"] > 5 * figures["largest"]
    assert figures["shards"] < 1.01 * figures["model"] / processes
    for action in ("load", "load a Keras preset", "export"):
        assert figures[action] <= 2 * figures["largest"], figures
