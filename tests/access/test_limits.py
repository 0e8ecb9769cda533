"""Past each stated limit the excess is refused, and the endpoint serves on."""

import socket

import numpy as np
import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.access import door
from pdfsm.kv.tables import MAX_PAGES
from pdfsm.layout.buffers import MAX_TOKENS
from pdfsm.net import http_server
from pdfsm.wire import codec
from pdfsm.wire.messages import MAX_BATCH, Envelope, Ping
from tests.access.loopback import await_dropped, dropped, http_raw, http_request, post
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.pools import attention

SHAPE = attention()


@pytest.mark.parametrize("target", [0, 1], ids=["sender", "receiver"])
def test_truncated_repeated_and_foreign_messages_are_dropped_and_counted(cluster, target):
    sides = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    begin(*sides, "r", 1, *shuffled_pair(1), 30, first_token=pdfsm.LATER)
    until(sides[1].is_intact)
    ((link, nonce),) = sides[target].run(
        lambda host: [(each.link, each.nonce) for each in host.endpoint._manager.peers.values()]
    )[0]
    repeated = codec.encode(Envelope(link, nonce, bool(target), 0, (Ping(),)), None)
    kinds = {
        "malformed": [
            [repeated[:-3]],
            [codec.encode(Envelope(link, nonce, True, 0, (Ping(),) * (MAX_BATCH + 1)), None)],
        ],
        "stale": [[repeated], [codec.encode(Envelope(link + 1, nonce, bool(target), 0, (Ping(),)), None)]],
        "foreign": [[b""], [b"GET / HTTP/1.1"], [b"x"] * 1000],
        "version": [[codec.MAGIC + b"\xff" + repeated[6:]]],
    }
    post(sides[target], [parts for messages in kinds.values() for parts in messages])
    assert await_dropped(sides[target], 8) == {kind: len(messages) for kind, messages in kinds.items()}
    sides[0].set_first_token("r", None)
    succeed("r", *sides)
    assert sides[target].stats()[0].healthy and http_request(sides[0].port, "GET", "/health")[0] == 200


def test_an_oversized_message_costs_only_its_own_connection(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30, first_token=pdfsm.LATER)
    post(sender, [[bytes(codec.MAX_MESSAGE_BYTES + 1)]])
    post(sender, [[codec.MAGIC.ljust(codec.MAX_MESSAGE_BYTES, b"\xff")]])
    assert await_dropped(sender, 1) == {"version": 1}, "the larger one never reached the parser"
    sender.set_first_token("r", None)
    succeed("r", sender, receiver)
    assert dropped(sender) == {"version": 1}


def test_an_oversized_body_is_refused_before_it_is_read():
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server:
        for length in (http_server.MAX_BODY_BYTES + 1, 10**30, -1):
            answer = http_raw(server.port, b"PUT /route HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length)
            assert answer.startswith(b"HTTP/1.0 413")
        assert http_request(server.port, "PUT", "/route", bytes(http_server.MAX_BODY_BYTES))[0] == 400


def test_idle_connections_neither_block_the_server_nor_stay(monkeypatch):
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server:
        with socket.create_connection(("127.0.0.1", server.port), timeout=30):
            assert http_request(server.port, "GET", "/route")[0] == 200
        monkeypatch.setattr(door, "TIMEOUT_S", 0.1)
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as idle:
            assert idle.recv(1) == b""


def test_too_many_pages_or_tokens_are_the_caller_s_mistake(cluster):
    shape = attention(page_size=1)
    sender, receiver = cluster.sender(shape), cluster.receiver(shape)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    for side, name in ((sender, "send"), (receiver, "receive")):
        for count, limit in ((MAX_PAGES + 1, MAX_PAGES), (MAX_TOKENS + 1, MAX_TOKENS)):
            with pytest.raises(ValueError, match=str(limit)):
                side.run(
                    lambda host, n=count, call=name: getattr(host.endpoint, call)(
                        "r", np.zeros(MAX_PAGES + 1, int), n
                    )
                )
    sender.fill([3], 1, 1)
    receiver.expect([5], 1, 1)
    sender.send("r", [3], 1)
    receiver.receive("r", [5], 1)
    succeed("r", sender, receiver)


@pytest.mark.parametrize("limited", ["sender", "receiver"])
def test_a_peer_past_max_peers_is_refused_until_one_leaves(cluster, limited):
    if limited == "sender":
        hub = cluster.sender(SHAPE, max_peers=2)
        pairs = [(hub, cluster.receiver(SHAPE)) for _ in range(3)]
    else:
        hub = cluster.receiver(SHAPE, max_peers=2)
        pairs = [(cluster.sender(SHAPE), hub) for _ in range(3)]
    for n in (0, 1):
        transfer(*pairs[n], f"r{n}", n)
    pairs[2][1].register("refused", pairs[2][0].info(9))
    (ending,) = endings("refused", pairs[2][1])
    assert ending.reason is Reason.LIMIT_EXCEEDED and "max_peers=2" in ending.detail
    transfer(*pairs[1], "still served", 3)
    next(side for side in pairs[0] if side is not hub).close()
    until(lambda: hub.stats()[0].peers == 1)
    transfer(*pairs[2], "now served", 4)


def test_claims_past_max_unclaimed_rooms_are_refused(cluster):
    sender, receiver = cluster.sender(SHAPE, max_unclaimed_rooms=4), cluster.receiver(SHAPE)
    for room in range(6):
        receiver.register(f"r{room}", sender.info(room))
    for name in ("r4", "r5"):
        (ending,) = endings(name, receiver)
        assert ending.reason is Reason.LIMIT_EXCEEDED and "max_unclaimed_rooms=4" in ending.detail
    assert receiver.stats()[0].in_flight == 4
    receiver.abort("r0")
    transfer(sender, receiver, "after", 10)
