"""A bug in the protocol fails every request, and health says so. A transport's error fails only its own."""

import threading

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.kernels import host_copy
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.channel import Channel
from pdfsm.protocol.receive.queue import TransferQueue
from pdfsm.protocol.send.transfer import SendTransfer
from pdfsm.transports import copier
from pdfsm.transports.shm import SharedMemoryTransport
from pdfsm.wire import codec
from pdfsm.wire.messages import TransferRequest
from tests.access.loopback import http_request
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults.planted import await_idle, delay_connects, raise_once
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
QUICK = {"drain_timeout_s": 0.2, "transport": "local"}


def asks_for_bytes(_channel, _link, _address, parts):
    return any(isinstance(each, TransferRequest) for each in codec.decode(parts, None).messages)


# Where the bug is, on which side, and the call that raises.
BUGS = {
    "sender's listener": ("sender", codec, "decode"),
    "sender's writes": ("sender", SendTransfer, "_objection"),
    "receiver's listener": ("receiver", codec, "decode"),
    "receiver's post": ("receiver", Channel, "send", asks_for_bytes),
    "receiver's queue": ("receiver", TransferQueue, "_limit_bytes"),
}
ERRORS = {
    "sender's connect": ("sender", SharedMemoryTransport, "connect"),
    "sender's gather": ("sender", copier.HostCopier, "start"),
    "sender's completion": ("sender", copier._HostCopy, "poll"),
    "receiver's scatter": ("receiver", copier.HostCopier, "start"),
    "receiver's completion": ("receiver", copier._HostCopy, "poll"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_failed_thread_fails_every_request_and_reports_ill_health(cluster, bug):
    sides = {"sender": cluster.sender(SHAPE, **QUICK), "receiver": cluster.receiver(SHAPE, **QUICK)}
    sender, receiver = sides.values()
    sick = sides[BUGS[bug][0]]
    for room, name in enumerate(("idle", "busy")):
        sender.register(name, room)
        receiver.register(name, sender.info(room))
        receiver.receive(name, DESTINATION[8 * room :], 30)
    until(lambda: len(sender.events) == len(receiver.events) == 2, sender, receiver)
    assert http_request(sender.port, "GET", "/health")[0] == 200
    raise_once(sick, *BUGS[bug][1:])
    sender.send("busy", SOURCE, 30)
    assert all(isinstance(each, pdfsm.Failed) for each in endings("busy", sender, receiver))
    for ending in endings("idle", sender, receiver):
        assert ending.reason in (Reason.INTERNAL_ERROR, Reason.PEER_LOST)
    assert [side.stats()[0].healthy for side in sides.values()] == [
        side is not sick for side in sides.values()
    ]
    sick.register("new", 5 if sick is sender else sender.info(5))
    (ending,) = endings("new", sick)
    assert ending.reason is Reason.INTERNAL_ERROR and "the planted bug" in ending.detail
    if sick is sender:
        until(lambda: http_request(sender.port, "GET", "/health")[0] == 503)
        assert b"the planted bug" in http_request(sender.port, "GET", "/health")[1]
    assert sick.close() == [[]]


@pytest.mark.parametrize("error", ERRORS)
def test_a_transport_that_raises_fails_only_the_request_that_needed_it(cluster, error):
    sides = {"sender": cluster.sender(SHAPE, **QUICK), "receiver": cluster.receiver(SHAPE, **QUICK)}
    sender, receiver = sides.values()
    sender.register("idle", 2)
    receiver.register("idle", sender.info(2))
    raise_once(sides[ERRORS[error][0]], *ERRORS[error][1:])
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    for ending in endings("r", sender, receiver):
        assert ending.reason is Reason.TRANSPORT_ERROR and "the planted bug" in ending.detail
    receiver.snapshot()
    sender.fill(SOURCE, 30, 2)
    receiver.expect(DESTINATION, 30, 2)
    sender.send("idle", SOURCE, 30)
    receiver.receive("idle", DESTINATION, 30)
    succeed("idle", sender, receiver)
    assert sender.stats()[0].healthy and receiver.stats()[0].healthy
    await_idle(sender, receiver)


@pytest.mark.parametrize("sick", [0, 1], ids=["sender", "receiver"])
def test_a_copy_that_raises_on_its_thread_fails_only_its_request(cluster, sick):
    def plant(host):
        real, faulty = host_copy.prepare, [[lambda: 1 / 0]] * 3
        copier._MAX_INLINE_BYTES, host_copy.prepare = 0, lambda plan: faulty.pop() if faulty else real(plan)

    sides = cluster.sender(SHAPE, **QUICK), cluster.receiver(SHAPE, **QUICK)
    sides[sick].run(plant)
    for n in range(3):  # More often than there are threads.
        begin(*sides, f"r{n}", n, SOURCE, DESTINATION, 30)
        for ending in endings(f"r{n}", *sides):
            assert ending.reason is Reason.TRANSPORT_ERROR and "ZeroDivisionError" in ending.detail
    sides[1].snapshot()
    transfer(*sides, "after", 9)
    await_idle(*sides)


def test_a_lookup_that_raises_is_repeated(cluster):
    sender, receiver = cluster.sender(SHAPE, **QUICK), cluster.receiver(SHAPE, **QUICK)
    raise_once(receiver, BootstrapClient, "look_up")
    transfer(sender, receiver)
    assert receiver.stats()[0].healthy


def test_a_helper_that_cannot_start_is_waited_for(cluster):
    def plant(host):
        real, host.refused = threading.Thread.start, False

        def start(thread):
            if "connect" in thread.name:
                host.refused = True
                raise RuntimeError("can't start new thread")
            real(thread)

        threading.Thread.start = start

    sender, receivers = cluster.sender(SHAPE, **QUICK), [cluster.receiver(SHAPE, **QUICK) for _ in range(2)]
    sender.run(plant)
    sender.run(delay_connects)
    for n, receiver in enumerate(receivers):
        begin(sender, receiver, f"r{n}", n, SOURCE[8 * n :], DESTINATION, 30)
    until(lambda: sender.run(lambda host: host.refused)[0])
    sender.run(lambda host: host.may_connect.set())
    for n, receiver in enumerate(receivers):
        succeed(f"r{n}", sender, receiver)


def test_a_sick_rank_shows_in_its_group_s_health(cluster):
    sender, receiver = cluster.sender(SHAPE, 2, **QUICK), cluster.receiver(SHAPE, **QUICK)
    transfer(sender, receiver, "before", 2)
    raise_once(sender.only(1), SendTransfer, "_objection")
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    assert all("the planted bug" in each.detail for each in endings("r", sender, receiver))
    until(lambda: b"rank 1" in http_request(sender.port, "GET", "/health")[1])


def test_health_notices_a_killed_rank(cluster):
    sender = cluster.side(2)
    sender.run(lambda host: setattr(pdfsm.net.registry, "_STALE_AFTER_S", 2.5))
    sender.start("KVSender", SHAPE)
    until(lambda: http_request(sender.port, "GET", "/health")[0] == 200)
    sender.only(1).kill()
    until(lambda: b"rank 1 of DP group 0 has gone silent" in http_request(sender.port, "GET", "/health")[1])


def test_the_bootstrap_server_outlives_a_shortage_of_threads(cluster):
    sender = cluster.sender(SHAPE)
    sender.run(lambda host: setattr(pdfsm.net.bootstrap_server, "_MAX_CONNECTIONS", 1))
    raise_once(sender, threading.Thread, "start", lambda each: "http" in each.name)
    transfer(sender, cluster.receiver(SHAPE))
