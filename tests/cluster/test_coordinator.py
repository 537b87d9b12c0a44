"""The coordinator's protocol, with threads on loopback. `tests/hosts` has the real processes."""

import concurrent.futures
import socket
import time

import pytest

from keras_dtensor.cluster import ClusterError, coordinator, ports
from keras_dtensor.cluster.client import Client
from keras_dtensor.cluster.environment import Address, Cluster

pytestmark = pytest.mark.engines("jax")  # no engine is involved


def in_threads(work, ranks, sizes=None, timeout=20):
    """What `work(client, rank)` returns or raises for each rank."""
    address = Address("127.0.0.1", ports.free_port())

    def run(rank, size):
        try:
            client = Client(Cluster(address, size, rank, "a test"), timeout, {}, lambda _: None)
            result = work(client, rank)
            client.finish()
        except ClusterError as error:
            return str(error)
        return result

    with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(run, ranks, sizes or [len(ranks)] * len(ranks)))


def test_everyone_gets_everyones_value():
    results = in_threads(lambda client, rank: client.exchange("values", {"r": rank % 2}), range(12))
    assert results == [[{"r": 0}, {"r": 1}] * 6] * 12


@pytest.mark.parametrize(
    ("ranks", "sizes", "message"),
    [
        ([0, 2], [4, 4], "processes 1, 3 did not arrive"),
        ([1], [2], "process 0 did not arrive"),
        ([0, 1], [2, 3], "process 1 expects 3 processes, and process 0 expects 2"),
        ([0, 1, 1], [3, 3, 3], "two processes have the number 1"),
    ],
)
def test_a_job_that_cannot_gather_says_why(ranks, sizes, message):
    results = in_threads(lambda *_: None, ranks, sizes, timeout=1)
    assert message in results[-1]
    assert all(isinstance(result, str) for result in results)


def test_a_port_in_use_is_told_at_once():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster = Cluster(Address(*taken.getsockname()), 2, 0, "a test")
        with pytest.raises(ClusterError, match="the port is in use"):
            Client(cluster, 600, {}, print)


def test_processes_that_do_different_things_are_told_without_having_waited():
    def work(client, rank):
        client.announce("a step")
        client.announce("saving" if rank else "another step")

    for result in in_threads(work, range(2)):
        assert "process 0 is at another step, and process 1 at saving" in result


def test_a_gate_opens_for_all_at_the_call_of_the_foremost():
    def work(client, rank):
        for call in range(1, 100):
            if rank == 0 and call == 2:
                time.sleep(0.3)  # the other is then ahead
            if client.gate("stop", rank == 0 and call == 2):
                return call
            if rank == 1 and call == 5:
                time.sleep(1)

    assert in_threads(work, range(2)) == [6, 6]


@pytest.mark.parametrize("then", ["cleans up", "finishes"])
def test_an_error_that_puts_a_process_out_of_step_is_named_first(then):
    def work(client, rank):
        client.announce("a step")
        if rank == 0:
            client.exchange("another step", None)
            return
        try:
            raise OSError("bad shard")
        except OSError as error:
            client.announce("saving") if then == "cleans up" else client.note_error(error)

    for result in in_threads(work, range(2)):
        assert result.startswith("process 1 raised OSError: bad shard\nAfter that, process")


def test_an_error_that_all_got_over_is_not_blamed_later():
    def work(client, rank):
        try:
            raise OSError("handled")
        except OSError:
            client.exchange("saving", None)
        client.announce(f"step {rank}")

    for result in in_threads(work, range(2)):
        assert result.startswith("the processes are out of step")


@pytest.mark.parametrize(
    ("compiles", "allowed", "verdict"),
    [(1, 60, None), (0, 60, "process 1 is stuck: "), (1, 0.2, "process 1 is stuck compiling")],
)
def test_a_process_that_compiles_may_keep_the_others_waiting(
    monkeypatch, compiles, allowed, verdict
):
    def work(client, rank):
        if rank == 1:
            client.count_compiles(compiles)
            client.await_verdict(4)
            client.count_compiles(-compiles)
        client.exchange("a step", None)

    monkeypatch.setattr(coordinator, "COMPILE_SECONDS", allowed)
    result = in_threads(work, range(2), timeout=3)[0]
    assert result is None if verdict is None else verdict in result
