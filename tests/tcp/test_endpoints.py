"""Which path endpoints take over `tcp`, its options, and its one port."""

import importlib.util
import socket
import sys

import pytest

import pdfsm
from tests.access import machines
from tests.cluster import transfer, until
from tests.faults import planted
from tests.pools import Pool, attention

TCP = {"transport": "tcp"}
LONG_RUNS, SHORT_RUNS = attention(page_size=16, dim=64), attention()


def choices(side):
    return {(each.name, each.path) for rank in side.transports() for each in rank.values()}


@pytest.mark.parametrize(
    ("shape", "ranks", "path"),
    [(LONG_RUNS, 1, "tcp_direct"), (LONG_RUNS, 2, "tcp_staged"), (SHORT_RUNS, 1, "tcp_staged")],
    ids=["long runs", "unequal TP", "short runs"],
)
def test_long_runs_go_straight_into_the_pages(cluster, shape, ranks, path):
    sender, receiver = cluster.sender(shape, ranks, **TCP), cluster.receiver(shape, **TCP)
    transfer(sender, receiver, num_tokens=250, prefix_tokens=3)
    assert choices(sender) == choices(receiver) == {("tcp", path)}


def test_auto_needs_no_mooncake_between_machines(cluster):
    sides = cluster.side(), cluster.side()
    for side, kind in zip(sides, ("KVSender", "KVReceiver"), strict=True):
        side.run(machines.as_another_machine)
        side.run(lambda _: sys.modules.update({"mooncake": None, "mooncake.engine": None}))
        side.start(kind, LONG_RUNS)
    transfer(*sides)
    assert choices(sides[1]) == {("tcp", "tcp_direct")}


def test_both_paths_share_one_port_beside_the_control_port(cluster):
    config = TCP | {"port_range": (21300, 21399)}
    sender, receiver = cluster.sender(LONG_RUNS, **config), cluster.receiver(LONG_RUNS, **config)
    transfer(sender, receiver)
    assert receiver.run(lambda host: sorted(planted.executor(host).registrations)) == [
        ["tcp_direct", "tcp_staged"]
    ]
    for side in (sender, receiver):  # The sender's second is its bootstrap server.
        (found,) = side.run(machines.listening)
        assert len(found) == 2 and all(ip == "127.0.0.1" and 21300 <= port <= 21399 for ip, port in found)


def test_a_stream_that_breaks_while_idle_fails_no_request(cluster):
    def connection(host):
        (remote,) = planted.executor(host).remotes.values()
        return remote.connection

    sender, receiver = cluster.sender(LONG_RUNS, **TCP), cluster.receiver(LONG_RUNS, **TCP)
    transfer(sender, receiver)
    sender.run(lambda host: connection(host)._streams[-1].shutdown(socket.SHUT_RDWR))
    until(lambda: sender.run(lambda host: connection(host).is_lost())[0])
    transfer(sender, receiver, "next", 2)


def start(**options):
    return pdfsm.KVReceiver(Pool(SHORT_RUNS).cache, pdfsm.Config(transport="tcp", transport_options=options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stream": 4}, "streams, compression, path, and not 'stream'"),
        ({"streams": 0}, "tcp's streams"),
        ({"streams": "4"}, "tcp's streams"),
        ({"compression": True}, "auto, on, off, not True"),
        ({"path": "read"}, "auto, direct, staged, not 'read'"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        start(**options)


def test_without_the_codec_only_on_is_refused(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "zstandard" else find(name, *more)
    )
    start().close()
    with pytest.raises(ImportError, match="pip install zstandard"):
        start(compression="on")
