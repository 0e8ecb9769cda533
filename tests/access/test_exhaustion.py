"""Strangers use up neither descriptors nor memory, and peers that do not fit are refused by name."""

import contextlib
import os
import re
import resource
import socket
from pathlib import Path

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.access import door
from pdfsm.net import zmtp
from pdfsm.net.group import Group
from pdfsm.net.http_server import MAX_BODY_BYTES
from tests.access.machines import as_another_machine, listening
from tests.cluster import shuffled_pair, transfer, until
from tests.faults import planted
from tests.ops.probes import keep_log, logged
from tests.pools import Pool, attention

SHAPE = attention()
CLOSED = {"secret": "correct horse", "metrics_port": 0, "staging_bytes": 1 << 20}
MIB = 1 << 20
LIMIT = 1024


def limit_descriptors(_host):
    resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))


def peak_bytes(_host):
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def closed_pair(cluster):
    sides = cluster.side(), cluster.side()
    for side, kind in zip(sides, ("KVSender", "KVReceiver"), strict=True):
        side.run(as_another_machine)
        side.run(limit_descriptors)
        side.start(kind, SHAPE, **CLOSED)
    transfer(*sides)
    return sides


def hold(cluster, addresses, count, data=b""):
    """So many connections to each, which stay open. Returns once the other end has taken all of them."""

    def connect(host):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        host.held = [socket.create_connection(each, 30) for each in addresses for _ in range(count)]
        for each in host.held:
            with contextlib.suppress(ConnectionError):
                each.sendall(data)

    def is_queued(row):
        return (
            row[3] == "0A" and int(row[1][-4:], 16) in dict(map(reversed, addresses)) and int(row[4][9:], 16)
        )

    cluster.side().run(connect)
    until(lambda: not any(is_queued(row.split()) for row in Path("/proc/net/tcp").read_text().splitlines()))


def test_idle_connections_to_every_port_leave_descriptors_for_peers(cluster):
    sender, receiver = sides = closed_pair(cluster)
    before = [side.run(planted.footprint)[0] for side in sides]
    addresses = [each for side in sides for each in side.run(listening)[0]]
    assert len(addresses) == 6, "bootstrap, tcp, and on each side control and metrics"
    hold(cluster, addresses, 400)
    for side, (threads, descriptors) in zip(sides, before, strict=True):
        ((threads_now, descriptors_now),) = side.run(planted.footprint)
        assert threads_now <= threads + 1 and descriptors_now <= descriptors + LIMIT // 8
    transfer(sender, receiver, "known", 2)
    transfer(sender, cluster.receiver(SHAPE, **CLOSED), "new", 3)
    assert all(side.stats()[0].healthy for side in sides)


UNFINISHED = {
    "parts": zmtp.OPENING + (b"\x03" + (MIB // 2).to_bytes(8) + bytes(MIB // 2)) * 14,
    "part": zmtp.OPENING + b"\x02" + (60 * MIB).to_bytes(8) + bytes(12 * MIB),
    "head": b"GET /health HTTP/1.1\r\n" + (b"Name: " + b"x" * 60000 + b"\r\n") * 90,
    "body": b"PUT /route HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % MAX_BODY_BYTES + bytes(MAX_BODY_BYTES - 1),
}


@pytest.mark.parametrize("kind", UNFINISHED)
def test_unfinished_messages_hold_no_more_than_the_stated_memory(cluster, kind):
    sender, receiver = closed_pair(cluster)
    (before,), (control,) = sender.run(peak_bytes), sender.run(lambda h: h.endpoint._manager.ctx.info.address)
    hold(cluster, [control if "part" in kind else ("127.0.0.1", sender.port)], 30, UNFINISHED[kind])
    transfer(sender, receiver, "after", 2)
    assert sender.run(peak_bytes)[0] - before < 2 * door.MAX_HELD_BYTES < 30 * len(UNFINISHED[kind])


def test_a_group_meets_although_strangers_hold_more_connections_than_it_may_open(cluster):
    def start(host):
        def dial_after_strangers(address, *arguments):
            strangers.extend(dial(address) for _ in range(200))
            return dial(address, *arguments)

        dial, strangers, socket.create_connection = socket.create_connection, [], dial_after_strangers
        if not host.rank:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        return Group(host.group, 30).gather(b"%d" % host.rank)

    assert cluster.side(2).run(start) == [[b"0", b"1"]] * 2


@pytest.mark.parametrize("transport", ["tcp", pytest.param("mooncake", marks=pytest.mark.mooncake)])
def test_of_220_senders_those_past_the_limit_of_descriptors_are_refused_by_name(cluster, tmp_path, transport):
    config = {"transport": transport, "staging_bytes": 1 << 20, "port": 0}
    source, shape = shuffled_pair(1)[0], attention(pages=220)

    def start_senders(host):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        host.pool = Pool(SHAPE)
        host.pool.fill(source, 4, 1)
        host.senders = [pdfsm.KVSender(host.pool.cache, pdfsm.Config(**config)) for _ in range(55)]
        for each in host.senders:
            each.register("r", 1)
            each.send("r", source, 4)
        return [each.port for each in host.senders]

    def ask_all(host):
        os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT), 2)
        for page, port in enumerate(ports):
            host.endpoint.register(str(port), pdfsm.BootstrapInfo("127.0.0.1", port, 1))
            host.endpoint.receive(str(port), [page], 4)

    def poll():
        for crowd in crowds:
            crowd.run(lambda host: [each.poll() for each in host.senders] and None)
        return all(receiver.final(str(port)) for port in ports)

    crowds = [cluster.side() for _ in range(4)]
    ports = [port for crowd in crowds for port in crowd.run(start_senders)[0]]
    receiver = cluster.receiver(shape, **config)
    for each in keep_log, limit_descriptors, ask_all:
        receiver.run(each)
    until(poll, receiver)
    refused = [each for port in ports if isinstance(each := receiver.final(str(port)), pdfsm.Failed)]
    served = [page for page, port in enumerate(ports) if receiver.final(str(port)) not in refused]
    receiver.run(lambda host: [host.pool.expect([page], 4, 1) for page in served])
    assert 20 < len(refused) < 200 and receiver.is_intact() and receiver.stats()[0].healthy
    for each in refused:
        assert each.reason is Reason.LIMIT_EXCEEDED and "limit of 1024 open files" in each.detail
    (warning,) = logged(receiver, "WARNING")
    assert "ulimit -n" in warning and len((tmp_path / "errors").read_text().splitlines()) < 10
