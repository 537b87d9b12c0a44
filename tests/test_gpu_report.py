"""The short GPU run goes on after a part that fails or overruns."""

import time

import pytest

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
