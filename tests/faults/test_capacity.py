"""Sizes and counts at which queues overflow and sockets run out."""

from pathlib import Path

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.layout.ring import Ring
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.ops.probes import listening_ports
from tests.pools import Pool, attention

SHAPE = attention()
BATCH = 30


@pytest.mark.parametrize("pages", [36, 100])
def test_scattered_pages_of_a_deep_model(cluster, path, pages):
    """On the direct path that is 2,304 and 6,400 descriptors. Mooncake's default queue holds 2,048."""
    shape = attention(layers=32, page_size=1, pages=2 * pages)
    sender, receiver = cluster.sender(shape, **path), cluster.receiver(shape, **path)
    begin(sender, receiver, "r", 1, range(0, 2 * pages, 2), range(2 * pages - 1, 0, -2), pages)
    succeed("r", sender, receiver)


def test_a_ring_of_100_grants_60_then_70_and_refuses_101():
    ring = Ring(100)
    ring.give_back(ring.take(60))
    assert ring.take(70) == 0
    with pytest.raises(ValueError, match="101 bytes do not fit a ring of 100"):
        ring.take(101)


def test_a_request_larger_than_the_ring_is_split(cluster, transport):
    shape = attention(layers=1, heads=1, dim=64, pages=128)  # 256 bytes a token
    config = transport | {"staging_bytes": 100 * 256}
    sender, receiver = cluster.sender(shape, **config), cluster.receiver(shape, **config)
    for tokens in (60, 70, 101, 500):
        transfer(sender, receiver, f"r{tokens}", tokens, tokens, pages=128)


def test_a_page_that_cannot_be_split_is_refused_at_once(cluster, transport):
    shape = attention(layers=1, dim=4096, axes="page dim", opaque=True, group=pdfsm.BufferGroup(page_size=4))
    config = transport | {"staging_bytes": 4096}
    sender, receiver = cluster.sender(shape, **config), cluster.receiver(shape, **config)
    sender.register("r", 1)
    sender.send("r", [0], 4)
    receiver.register("r", sender.info(1))
    receiver.receive("r", [0], 4)
    for ending in endings("r", sender, receiver):
        assert ending.reason is Reason.LIMIT_EXCEEDED and "staging_bytes is 4096" in ending.detail


def final_event(endpoint):
    while True:
        assert endpoint.wait(30)
        for event in endpoint.poll():
            if not isinstance(event, pdfsm.Bootstrapped):
                return event


def visit(host, port, rooms, config):
    """A new receiver for every room."""
    host.pool = host.pool or Pool(SHAPE)
    for room in rooms:
        with pdfsm.KVReceiver(host.pool.cache, pdfsm.Config(**config)) as receiver:
            receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, room))
            receiver.receive("r", [room % 64], 4)
            host.pool.expect([room % 64], 4, 1)
            assert final_event(receiver) == pdfsm.RemotePrefillDone("r")
    assert not host.pool.wrong_bytes()


def offer(host, rooms):
    host.endpoint.poll()
    for room in rooms:
        host.endpoint.register(str(room), room)
        host.endpoint.send(str(room), [0], 4)


def test_receivers_come_and_go(cluster, path):
    """A visit over Mooncake starts and destroys two engines, so there are fewer of those."""
    count = 1500 if path["transport"] == "local" else 2 * BATCH
    config = path | {"staging_bytes": 1 << 16}
    sender, visitors = cluster.sender(SHAPE, max_peers=BATCH, **config), cluster.side()
    sender.fill([0], 4, 1)
    limits = {sender: sender.run(planted.footprint)}
    for first in range(0, count, BATCH):
        rooms, port = range(first, first + BATCH), sender.port
        sender.run(lambda host, rooms=rooms: offer(host, rooms))
        visitors.run(lambda host, rooms=rooms, port=port: visit(host, port, rooms, config))
        limits.setdefault(visitors, first or visitors.run(planted.footprint))
    until(lambda: sender.stats()[0].peers == 0)
    planted.await_idle(sender)
    for side, limit in limits.items():
        planted.await_footprint(side, limit)


def test_senders_come_and_go(cluster, transport):
    sender, receiver, limit = cluster.side(), cluster.receiver(SHAPE, **transport), None
    for n in range(20):
        transfer(sender.start("KVSender", SHAPE, **transport), receiver, f"r{n}", n, 4)
        limit = limit or receiver.run(planted.footprint)
        sender.close()
    until(lambda: receiver.run(lambda host: not planted.manager(host).routes.senders.tables)[0])
    until(lambda: receiver.stats()[0].peers == 0)
    planted.await_footprint(receiver, limit)


@pytest.mark.mooncake
def test_hundreds_of_transfers_share_a_few_connections(cluster):
    def connections():
        """Also those that have been closed, which the kernel remembers for a minute."""
        rows = [
            row.split()
            for table in ("tcp", "tcp6")
            for row in Path(f"/proc/net/{table}").read_text().splitlines()[1:]
        ]
        return {
            (row[1], row[2]) for row in rows if ports & {int(end.rpartition(":")[2], 16) for end in row[1:3]}
        }

    sender, receiver = (
        cluster.sender(SHAPE, transport="mooncake"),
        cluster.receiver(SHAPE, transport="mooncake"),
    )
    transfer(sender, receiver)
    (ports,) = receiver.run(listening_ports)
    before = connections()
    for n in range(200):
        begin(sender, receiver, f"r{n}", n, *shuffled_pair(n), 4)
        endings(f"r{n}", sender, receiver)
    assert receiver.is_intact() and before and len(connections() - before) <= 8
