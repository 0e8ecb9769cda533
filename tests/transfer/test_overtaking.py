"""A small request passes a large one: in the receiver's queue, and then in the sender's TCP engine."""

import re
from types import SimpleNamespace

import pytest

from pdfsm.layout.plan import contiguous
from pdfsm.transports.mooncake import paths as mooncake
from pdfsm.wire import codec
from pdfsm.wire.messages import Descriptor, TransferRequest
from tests.access.loopback import record_messages, recorded
from tests.cluster import begin, endings, shuffled_pair, succeed, until
from tests.faults import planted
from tests.pools import attention

MIB = 1 << 20


def test_a_small_request_gets_the_next_transfer_to_itself(cluster, transport):
    shape, config = attention(layers=4), transport | {"staging_bytes": 16 * 1024}
    sender = planted.fit_valve(cluster.sender(shape, **config), large=planted.HOLD)
    receiver, (source, destination) = cluster.receiver(shape, **config), shuffled_pair(1)
    begin(sender, receiver, "large", 1, source, destination, 128)
    planted.await_kept_write(sender, "large")
    begin(sender, receiver, "small", 2, source[32:], destination[32:], 1)
    until(lambda: receiver.story("small")[0].state == "Transferring", sender, receiver)
    receiver.run(record_messages)
    sender.run(lambda host: host.valve.open())
    endings("large", sender, receiver)
    succeed("small", sender, receiver)
    messages = [each for parts in recorded(receiver) for each in codec.decode(parts, None).messages]
    first, *later = [each for each in messages if isinstance(each, TransferRequest)]
    (segment,) = first.segments
    assert later and segment.claim_id not in {each.claim_id for asked in later for each in asked.segments}


def test_an_urgent_request_goes_first_and_the_others_are_not_starved(cluster):
    shape, config = attention(layers=4, pages=256), {"staging_bytes": 16 * 1024}
    sender = planted.fit_valve(cluster.sender(shape, **config), bulk0=planted.HOLD)
    receiver, (source, destination) = cluster.receiver(shape, **config), shuffled_pair(1, 256)
    for room, name in enumerate(names := ["bulk0", "bulk1", "bulk2", "urgent"]):
        pages = source[64 * room :][:64], destination[64 * room :][:64]
        sender.fill(pages[0], 256, room)
        receiver.expect(pages[1], 256, room)
        sender.register(name, room)
        receiver.register(name, sender.info(room))
        receiver.receive(name, pages[1], 256, priority=room // 3)
        sender.send(name, pages[0], 256)
        until(lambda name=name: receiver.story(name)[0].state == "Transferring", sender, receiver)
    (urgent,) = receiver.run(lambda host: host.endpoint._live["urgent"].sessions[0].claim_id)
    receiver.run(record_messages)
    sender.run(lambda host: host.valve.open())
    for name in names:
        endings(name, sender, receiver)
    succeed("urgent", sender, receiver)
    messages = [each for parts in recorded(receiver) for each in codec.decode(parts, None).messages]
    turns = "".join(
        "bu"[each.segments[0].claim_id == urgent] for each in messages if isinstance(each, TransferRequest)
    )
    assert re.fullmatch("(u{7}b){4,}u*b+", turns), turns


class StalledEngine:
    """Ends no write until it is given a status."""

    def __init__(self):
        self.sizes, self.status = [], 0

    def transfer_submit_write(self, target, source, destination, size_bytes):
        self.sizes.append(size_bytes)
        return len(self.sizes)

    def transfer_check_status(self, batch):
        return self.status


def stalled_writes():
    native = StalledEngine()
    connection = mooncake._Connection(SimpleNamespace(native=native), Descriptor("peer", (0,), 0))
    writes = [connection.submit([contiguous(0, 0, 16 * MIB)]) for _ in range(4)]
    assert [each.poll() for each in writes] == ["pending"] * 4
    return native, connection, writes


def test_a_small_write_waits_for_at_most_24_mib():
    native, connection, writes = stalled_writes()
    assert sum(native.sizes) == 24 * MIB
    assert connection.submit([contiguous(0, 0, MIB)]).poll() == "pending"
    assert sum(native.sizes) == 25 * MIB
    native.status = 1
    for _ in range(4):
        writes = [each for each in writes if each.poll() != "done"]
    assert not writes and sum(native.sizes) == 65 * MIB


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_writes_in_doubt_hold_up_no_later_one(ending):
    native, _, (*given_up, last) = stalled_writes()
    for each in given_up:
        if ending == "cancelled":
            each.cancel()
        else:
            native.status = -1
    for _ in range(2):
        given_up = [each for each in given_up if each.poll() != "in_doubt"]
    native.sizes, native.status = [], 0
    assert not given_up and last.poll() == "pending" and sum(native.sizes) == 16 * MIB
