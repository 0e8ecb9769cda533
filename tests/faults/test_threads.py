"""A thread that fails takes its endpoint's requests with it, on both sides, and health says so."""

import itertools
import threading

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.channel import Channel
from pdfsm.transport.memory import Copier
from pdfsm.transport.mover import Mover
from pdfsm.wire import codec
from pdfsm.wire.messages import Pull
from tests.access.loopback import http_request
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
QUICK = {"drain_timeout_s": 0.2, "transport": "local"}


def raise_once(side, owner, name, when=lambda *_: True):
    def plant(host):
        real, calls = getattr(owner, name), itertools.count()

        def faulty(*args, **kwargs):
            if when(*args) and not next(calls):
                raise RuntimeError("the planted bug")
            return real(*args, **kwargs)

        setattr(owner, name, faulty)

    side.run(plant)


def is_pull(_channel, _link, _address, parts):
    return any(isinstance(each, Pull) for each in codec.decode(parts, None)[0].messages)


# Where the bug is, on which side, and the call that raises.
BUGS = {
    "sender's listener": ("sender", codec, "decode"),
    "sender's outlet": ("sender", Copier, "copy"),
    "sender's outlet cannot start": ("sender", threading.Thread, "start", lambda each: "outlet" in each.name),
    "receiver's listener": ("receiver", codec, "decode"),
    "receiver's post": ("receiver", Channel, "send", is_pull),
    "receiver's copier": ("receiver", Copier, "copy"),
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


@pytest.mark.parametrize(("owner", "name"), [(BootstrapClient, "look_up"), (Mover, "open_landing")])
def test_a_failed_helper_thread_fails_the_request_that_waits_for_it(cluster, owner, name):
    sender, receiver = cluster.sender(SHAPE, **QUICK), cluster.receiver(SHAPE, **QUICK)
    raise_once(receiver, owner, name)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    assert endings("r", receiver)[0].reason is Reason.INTERNAL_ERROR
    assert not receiver.stats()[0].healthy


def test_a_sick_rank_shows_in_its_group_s_health(cluster):
    sender, receiver = cluster.sender(SHAPE, 2, **QUICK), cluster.receiver(SHAPE, **QUICK)
    transfer(sender, receiver, "before", 2)
    raise_once(sender.only(1), Copier, "copy")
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
