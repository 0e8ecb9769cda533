"""Requests that queue, end early, come late or share a room."""

import time

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.wire.messages import Cancel, TransferDone, TransferFailed
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.faults.planted import HOLD, await_idle, await_kept_write, fit_valve
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def test_requests_that_queue_for_longer_than_every_timeout_all_succeed(cluster, path):
    timeout_s = 2
    names = ["bootstrap", "claim", "peer", "transfer", "drain", "group"]
    config = path | {f"{name}_timeout_s": timeout_s for name in names}
    sender, receiver = cluster.sender(SHAPE, **config), cluster.receiver(SHAPE, 2, **config)
    for n in range(32):
        sender.fill(SOURCE[2 * n :], 8, n)
        sender.register(f"r{n}", n)
        receiver.register(f"r{n}", sender.info(n))
        if n % 2:  # The others queue for prefill too.
            sender.send(f"r{n}", SOURCE[2 * n :], 8)
    planted.poll_for(1.3 * timeout_s, sender, receiver)
    for first in range(0, 32, 4):
        for slot, n in enumerate(range(first, first + 4)):
            receiver.expect(DESTINATION[2 * slot :], 8, n)
            receiver.receive(f"r{n}", DESTINATION[2 * slot :], 8)
            if not n % 2:
                sender.send(f"r{n}", SOURCE[2 * n :], 8)
        for n in range(first, first + 4):
            endings(f"r{n}", sender, receiver)
        for n in range(first, first + 4):
            succeed(f"r{n}", sender, receiver)


def test_bytes_move_while_neither_side_polls(cluster, path):
    config = path | {"staging_bytes": 4096}
    sender, receiver = cluster.sender(SHAPE, 2, **config), cluster.receiver(SHAPE, 2, **config)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 100)
    until(receiver.is_intact)
    assert sender.events == receiver.events == []
    succeed("r", sender, receiver)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_receiver_that_comes_after_the_abort_is_told_at_once(cluster, ranks):
    sender, receiver = cluster.sender(SHAPE, ranks), cluster.receiver(SHAPE, ranks)
    sender.register("r", 1)
    sender.only(ranks - 1).abort("r", "out of memory")
    endings("r", sender)
    receiver.register("r", sender.info(1))
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.PEER_ABORTED and "out of memory" in ending.detail
    transfer(sender, receiver, "reuse", 1)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("linked", [True, False], ids=["after its claim", "before any contact"])
def test_a_sender_that_comes_after_the_abort_is_told_at_once(cluster, ranks, linked):
    sender, receiver = cluster.sender(SHAPE, ranks), cluster.receiver(SHAPE, ranks)
    if not linked:
        planted.freeze(sender)
    receiver.register("r", sender.info(1))
    until(lambda: receiver.events or not linked, receiver)
    receiver.only(ranks - 1).abort("r", "the client left")
    endings("r", receiver)
    sender.thaw()
    until(lambda: all(sender.run(lambda host: 1 in planted.manager(host).rooms.endings)))
    sender.register("r", 1)
    (ending,) = endings("r", sender)
    assert ending.reason is Reason.PEER_ABORTED and "the client left" in ending.detail
    transfer(sender, receiver, "reuse", 1)


def test_a_side_that_comes_after_the_other_timed_out_is_told_at_once(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, claim_timeout_s=0.2)
    receiver.register("r", sender.info(1))
    assert endings("r", receiver)[0].reason is Reason.CLAIM_TIMEOUT
    sender.register("r", 1)
    assert endings("r", sender)[0].reason is Reason.CLAIM_TIMEOUT


def test_the_memory_of_endings_is_bounded_and_expires(cluster):
    def abort_many(host):
        for room in range(100):
            host.endpoint.register(f"r{room}", room)
            host.endpoint.abort(f"r{room}")
        assert len(host.endpoint.poll()) == 100
        return sorted(planted.manager(host).rooms.by_number)

    assert cluster.sender(SHAPE, max_unclaimed_rooms=8).run(abort_many) == [list(range(92, 100))]
    forgetful = cluster.sender(SHAPE, claim_timeout_s=0.2)
    forgetful.run(abort_many)
    until(lambda: forgetful.run(lambda host: not planted.manager(host).rooms.by_number)[0])


def test_a_room_is_served_again_after_each_kind_of_ending(cluster, path):
    sender, receiver = cluster.sender(SHAPE, 2, **path), cluster.receiver(SHAPE, 2, **path)
    for aborters in ([], [sender], [receiver], [sender, receiver]):
        sender.register("r", 1)
        receiver.register("r", sender.info(1))
        receiver.receive("r", DESTINATION, 30)
        until(lambda: sender.events, sender)
        for side in aborters:
            side.abort("r")
        if not aborters:
            sender.send("r", SOURCE, 30)
        endings("r", sender, receiver)
        sender.events, receiver.events = [], []
        receiver.snapshot()
        transfer(sender, receiver, "r", 1, 20 + len(aborters))
        sender.events, receiver.events = [], []
    await_idle(sender, receiver)


@pytest.mark.parametrize("where", ["one sender", "one receiver", "two receivers"])
def test_two_live_requests_in_one_room_both_fail_and_no_other(cluster, path, where):
    sender, receiver = cluster.sender(SHAPE, **path), cluster.receiver(SHAPE, **path)
    begin(sender, receiver, "bystander", 2, SOURCE[32:], DESTINATION[32:], 30, first_token=pdfsm.LATER)
    sender.register("first", 1)
    receiver.register("first", sender.info(1))
    receiver.receive("first", DESTINATION, 30)
    until(lambda: sender.history("first"), sender)
    rival = {"one sender": sender, "one receiver": receiver}.get(where) or cluster.receiver(SHAPE, **path)
    rival.register("second", 1 if rival is sender else sender.info(1))
    for ending in endings("second", rival) + endings("first", sender, receiver):
        assert ending.reason is Reason.ROOM_COLLISION and "room 1" in ending.detail
    sender.set_first_token("bystander", None)
    succeed("bystander", sender, receiver)


STEPS = ["registered", "received", "chunk sent", "writing", "all but the token"]


def with_slots(side, kind, count, config):
    def start(host):
        metadata = pdfsm.MetadataBuffers(count)
        fields = {"port": 0, "max_top_logprobs": metadata.max_top_logprobs_num, **config}
        return host.start(kind, SHAPE, fields, {"metadata": metadata})

    side.host, side.port = "127.0.0.1", side.run(start)[0]
    return side


def test_aborts_in_every_state_give_every_slot_back(cluster, path):
    """Two metadata slots and a ring of 32 KiB see 60 aborts, and no deadline helps."""
    config = path | {"staging_bytes": 32 * 1024, "drain_timeout_s": 600}
    sender = fit_valve(with_slots(cluster.side(), "KVSender", 2, config))
    receiver = with_slots(cluster.side(), "KVReceiver", 2, config)
    aborters = [[sender], [receiver], [sender, receiver]]
    for room in range(60):
        name, step = f"r{room}", STEPS[room % len(STEPS)]
        sender.register(name, room)
        receiver.register(name, sender.info(room))
        if step != "registered":
            receiver.receive(name, DESTINATION, 30)
        if step == "writing":
            sender.run(lambda host, name=name: host.valve.faults.update({name: HOLD}))
        if step in STEPS[2:]:
            sender.send(name, SOURCE, 30, last=step != "chunk sent", first_token=pdfsm.LATER)
        if step == "writing":
            await_kept_write(sender, name)
        for side in aborters[room % 3]:
            side.abort(name)
        planted.release(sender)
        assert {each.reason for each in endings(name, sender, receiver)} <= {
            Reason.ABORTED,
            Reason.PEER_ABORTED,
        }
    await_idle(sender, receiver)
    for side in (sender, receiver):
        assert side.run(lambda host: host.endpoint._slots.allocator.available_size()) == [2]
    receiver.snapshot()
    transfer(sender, receiver, "after", 100, 250)


def test_both_sides_abort_and_every_acknowledgement_is_lost(cluster, path):
    config = path | {"drain_timeout_s": 0.2}
    sender, receiver = fit_valve(cluster.sender(SHAPE, **config), r=HOLD), cluster.receiver(SHAPE, **config)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    await_kept_write(sender, "r")
    started = time.monotonic()
    for side in (sender, receiver):
        planted.lose_messages(side, (Cancel, TransferDone, TransferFailed))
        side.abort("r")
    planted.release(sender)
    assert all(isinstance(each, pdfsm.Failed) for each in endings("r", sender, receiver))
    await_idle(sender, receiver)
    assert time.monotonic() - started < 12 and sender.run(lambda host: host.lost)[0]
    for side in (sender, receiver):
        side.run(lambda host: host.stop_losing())
    receiver.snapshot()
    transfer(sender, receiver, "after", 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_retracted_request_comes_again_before_prefill_has_polled(cluster, path, ranks):
    sender, receiver = cluster.sender(SHAPE, ranks, **path), cluster.receiver(SHAPE, 2, **path)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    assert isinstance(endings("r", receiver)[0], pdfsm.RemotePrefillDone)
    receiver.events = []
    receiver.register("r", sender.info(1))
    receiver.receive("r", DESTINATION[16:], 20)
    until(lambda: receiver.events, receiver)
    assert endings("r", sender) == [pdfsm.Succeeded("r")]
    sender.events = []
    sender.fill(SOURCE, 20, 2)
    receiver.expect(DESTINATION[16:], 20, 2)
    sender.register("r", 1)
    sender.send("r", SOURCE, 20)
    succeed("r", sender, receiver)
    await_idle(sender, receiver)


@pytest.mark.parametrize("withdrawn", [False, True])
def test_two_claims_that_wait_in_one_room_fail_once_the_sender_expects_one(cluster, withdrawn):
    sender, first, second = cluster.sender(SHAPE), cluster.receiver(SHAPE), cluster.receiver(SHAPE)
    for receiver in (first, second):
        receiver.register("r", sender.info(1))
        until(lambda receiver=receiver: receiver.events, receiver)
    if withdrawn:  # The sender's request may well be the one that it wanted.
        first.abort("r")
        transfer(sender, first, "after", 2)
    sender.register("r", 1)
    for ending in endings("r", sender, second):
        assert ending.reason is Reason.ROOM_COLLISION


@pytest.mark.parametrize("retry_begins_at", ["sender", "receiver"])
@pytest.mark.parametrize("reached", ["sender", "receiver"])
def test_a_retry_in_the_room_of_a_request_that_reached_one_side(cluster, reached, retry_begins_at):
    sender, first, second = cluster.sender(SHAPE), cluster.receiver(SHAPE), cluster.receiver(SHAPE)
    side, where = (sender, 1) if reached == "sender" else (first, sender.info(1))
    side.register("first", where)
    if side is first:
        until(lambda: first.history("first"), first)
    side.abort("first")
    endings("first", side)
    time.sleep(0.2)
    sender.fill(SOURCE, 30, 1)
    for each in (sender, second) if retry_begins_at == "sender" else (second, sender):
        each.register("retry", 1 if each is sender else sender.info(1))
        each.send("retry", SOURCE, 30) if each is sender else each.receive("retry", DESTINATION, 30)
        time.sleep(0.3)
    sent, received = endings("retry", sender, second)  # claim_timeout_s is far beyond the test's patience.
    if reached == retry_begins_at:
        assert (sent, received) == (pdfsm.Succeeded("retry"), pdfsm.RemotePrefillDone("retry"))
    else:
        told, partner = (sent, received) if retry_begins_at == "sender" else (received, sent)
        assert told.reason is Reason.PEER_ABORTED
        assert partner.reason is Reason.ROOM_COLLISION and "Give a retry a room of its own" in partner.detail
    transfer(sender, first, "again", 1)
