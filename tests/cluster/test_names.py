"""A coordinator's name as Kubernetes gives it. No name is really looked up."""

import asyncio
import concurrent.futures
import socket
import threading
import time

import pytest

from keras_dtensor.cluster import ClusterError, client, ports
from keras_dtensor.cluster.environment import Address, Cluster

pytestmark = pytest.mark.engines("jax")  # no engine is involved

LOOPBACK = "127.0.0.1"
# Reserved for documentation, so no interface has it. Nothing is sent there.
SERVICE = "192.0.2.1"


def resolving(monkeypatch, answer):
    def getaddrinfo(host, port, *_, **__):
        if (found := answer()) is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (found, port))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def gather(ranks=(0, 1), timeout=20):
    """The hosts that each process is told of."""
    address = Address("trainer.invalid", ports.free_port())

    def run(rank):
        own = client.Client(Cluster(address, 2, rank, "a test"), timeout, {}, lambda _: None)
        own.finish()
        return [member["host"] for member in own.members]

    with concurrent.futures.ThreadPoolExecutor(2, "process") as pool:
        return list(pool.map(run, ranks))


def test_process_0_waits_for_its_name(monkeypatch):
    known = time.monotonic() + 0.6
    resolving(monkeypatch, lambda: LOOPBACK if time.monotonic() > known else None)
    ports.listen(Address("trainer.invalid", ports.free_port())).close()  # the launcher's check
    assert gather() == [[LOOPBACK] * 2] * 2


def test_a_name_that_never_resolves_is_named_after_the_timeout(monkeypatch):
    resolving(monkeypatch, lambda: None)
    with pytest.raises(ClusterError, match="trainer.invalid did not resolve within 0.3 s"):
        gather([0], timeout=0.3)


def test_behind_a_service_the_engines_get_each_processs_own_address(monkeypatch):
    """They bind to these, so neither the Service's address nor its source address would do."""
    connect, asked = asyncio.open_connection, []

    def through_the_service(host, port, **options):
        asked.append(host)
        return connect(LOOPBACK, port, **options)

    def extra_info(writer, name, default=None):
        return (SERVICE, 1) if name == "peername" else writer.transport.get_extra_info(name)

    resolving(monkeypatch, lambda: SERVICE)
    monkeypatch.setattr(asyncio, "open_connection", through_the_service)
    monkeypatch.setattr(asyncio.StreamWriter, "get_extra_info", extra_info)
    assert gather() == [[LOOPBACK] * 2] * 2
    assert set(asked) == {LOOPBACK, "trainer.invalid"}  # process 0 does not go through it


def test_a_connection_that_is_never_answered_is_made_again(monkeypatch):
    connect, lost = asyncio.open_connection, threading.Event()

    async def losing_one(host, port, **options):
        if host != LOOPBACK and not lost.is_set():
            lost.set()
            await asyncio.Event().wait()
        return await connect(LOOPBACK, port, **options)

    resolving(monkeypatch, lambda: LOOPBACK)
    monkeypatch.setattr(asyncio, "open_connection", losing_one)
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.5)
    assert gather() == [[LOOPBACK] * 2] * 2
