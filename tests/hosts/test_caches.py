"""A job that is run twice, with a compile cache on each host."""

import re

import pytest

from .jobs import job

pytestmark = [pytest.mark.hosts, pytest.mark.engines("jax")]


def test_every_process_loads_what_it_compiled_in_the_last_run(tmp_path):
    def run():
        with job(tmp_path, tmp_path, script="caching.py") as workers:
            assert [worker.process.wait() for worker in workers] == [0, 0], workers[1].output
            (alike,) = {re.search(r"result (\S+) (\d+)", w.output).groups() for w in workers}
        return alike

    (loss, first), (again, second) = run(), run()
    assert (again, first) == (loss, "0") and second != "0"
