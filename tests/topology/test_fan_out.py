"""One request to several receivers, each of which succeeds or fails alone."""

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import endings, shuffled_pair, transfer, until
from tests.faults import planted
from tests.faults.planted import await_idle
from tests.pools import attention
from tests.topology import pipelines
from tests.topology.pipelines import TOKEN

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def offer(sender, receivers, **options):
    sender.fill(SOURCE, 30, 1)
    sender.register("r", 1, receivers=receivers, **options)
    sender.send("r", SOURCE, 30, first_token=TOKEN)


def claim(receiver, sender, request_id="r", pages=DESTINATION, prefix_tokens=0, **options):
    receiver.expect(pages, 30, 1, prefix_tokens)
    receiver.register(request_id, sender.info(1), **options)
    receiver.receive(request_id, pages, 30, prefix_tokens=prefix_tokens)


def arrives(receiver, request_id="r"):
    assert endings(request_id, receiver) == [pdfsm.RemotePrefillDone(request_id, TOKEN)]
    assert receiver.is_intact()


def bootstraps(receiver, request_id="r"):
    until(lambda: receiver.history(request_id), receiver)


@pytest.mark.parametrize("first", ["sender", "receivers"])
def test_each_receiver_has_its_own_tp_and_prefix(cluster, path, first):
    sender = cluster.sender(SHAPE, 2, **path)
    others = [cluster.receiver(attention(page_size=size), ranks, **path) for ranks, size in [(1, 2), (4, 8)]]
    if first == "sender":
        offer(sender, 2)
    for number, receiver in enumerate(others):
        claim(receiver, sender, prefix_tokens=7 * number)
        bootstraps(receiver)
    if first == "receivers":
        offer(sender, 2)
    for receiver in others:
        arrives(receiver)
    assert endings("r", sender) == [pdfsm.Succeeded("r")]
    await_idle(sender, *others)


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_several_requests_of_one_receiver(cluster, path, first):
    sender, receiver = cluster.sender(SHAPE, **path), cluster.receiver(SHAPE, 2, **path)
    if first == "sender":
        offer(sender, 3)
    for rank, order in enumerate([(0, 1, 2), (2, 0, 1)]):
        for n in order:
            claim(receiver.only(rank), sender, f"s{n}", DESTINATION[8 * n :], prefix_tokens=4 * n)
    if first == "receiver":
        bootstraps(receiver, "s1")
        offer(sender, 3)
    until(lambda: all(receiver.final(f"s{n}") for n in range(3)), receiver)
    for n in range(3):
        arrives(receiver, f"s{n}")
    assert endings("r", sender) == [pdfsm.Succeeded("r")]


def test_a_late_receiver_gets_the_chunks_that_went_before(cluster, path):
    sender, early, late = cluster.sender(SHAPE, **path), *(cluster.receiver(SHAPE, **path) for _ in "ab")
    sender.fill(SOURCE, 30, 1)
    sender.register("r", 1, receivers=2)
    claim(early, sender)
    bootstraps(sender)
    for stop in (6, 13):
        sender.send("r", SOURCE, stop, last=False)
    until(lambda: early.stats()[0].bytes_moved == 13 * 256)
    claim(late, sender)
    until(lambda: late.stats()[0].bytes_moved == 13 * 256)
    sender.send("r", SOURCE, 30, first_token=TOKEN)
    arrives(early)
    arrives(late)


@pytest.mark.parametrize(
    "how", ["queues", "freezes", "dies", "aborts", "has another fingerprint", "has another dtype"]
)
def test_one_in_trouble_delays_and_fails_no_other(cluster, path, how):
    sender, healthy = cluster.sender(SHAPE, 2, peer_timeout_s=600, **path), cluster.receiver(SHAPE, **path)
    other = cluster.receiver(attention(dim=4) if "dtype" in how else SHAPE, **path)
    other.register("r", sender.info(1), fingerprint="b" if "fingerprint" in how else "a")
    if how != "queues":
        other.receive("r", DESTINATION, 30)
    bootstraps(other)
    {"freezes": lambda: planted.freeze(other), "dies": other.kill, "aborts": lambda: other.abort("r")}.get(
        how, lambda: None
    )()
    offer(sender, 2, fingerprint="a")
    claim(healthy, sender)
    arrives(healthy)
    if how in ("queues", "freezes"):
        bootstraps(sender)
        assert sender.final("r") is None, "the source is still needed"
        other.thaw()
        other.expect(DESTINATION, 30, 1)
        if how == "queues":
            other.receive("r", DESTINATION, 30)
        arrives(other)
    elif how != "dies":
        assert isinstance(endings("r", other)[0], pdfsm.Failed)
    assert endings("r", sender) == [pdfsm.Succeeded("r")]


def test_it_fails_with_the_cause_if_every_receiver_does(cluster):
    sender, receiver = cluster.sender(SHAPE, 2), cluster.receiver(SHAPE)
    offer(sender, 2)
    for name in "ab":
        receiver.register(name, sender.info(1))
        bootstraps(receiver, name)
        receiver.abort(name, "the client left")
    (ending,) = endings("r", sender)
    assert ending.reason is Reason.PEER_ABORTED and "the client left" in ending.detail


def test_an_abort_of_the_sender_reaches_every_receiver_even_a_late_one(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    sender.register("r", 1, receivers=3)
    receiver.register("a", sender.info(1))
    bootstraps(receiver, "a")
    sender.abort("r")
    for name in "abc":
        if name != "a":
            receiver.register(name, sender.info(1))
        assert endings(name, receiver)[0].reason is Reason.PEER_ABORTED
    endings("r", sender)
    transfer(sender, receiver, "reuse", 1)


def test_it_stops_waiting_for_missing_receivers_and_tells_a_latecomer(cluster):
    sender, receiver = cluster.sender(SHAPE, 2, claim_timeout_s=2), cluster.receiver(SHAPE)
    transfer(sender, receiver, "warm", 2)
    offer(sender, 3)
    claim(receiver, sender)
    arrives(receiver)
    assert endings("r", sender) == [pdfsm.Succeeded("r")]
    receiver.register("late", sender.info(1))
    (ending,) = endings("late", receiver)
    assert ending.reason is Reason.CLAIM_TIMEOUT and "took claims only for" in ending.detail


def test_with_no_receiver_at_all_it_times_out(cluster):
    sender = cluster.sender(SHAPE, claim_timeout_s=0.2)
    offer(sender, 2)
    assert endings("r", sender)[0].reason is Reason.CLAIM_TIMEOUT


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_a_claim_past_the_number_fails_alone(cluster, first):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    if first == "sender":
        offer(sender, 2)
    for name in "abc":
        receiver.register(name, sender.info(1))
        bootstraps(receiver, name)
    if first == "receiver":
        offer(sender, 2)
    (ending,) = endings("c", receiver)
    assert ending.reason is Reason.ROOM_COLLISION and "receivers=2" in ending.detail
    for name, pages in (("a", DESTINATION), ("b", DESTINATION[8:])):
        receiver.expect(pages, 30, 1)
        receiver.receive(name, pages, 30)
        arrives(receiver, name)
    assert endings("r", sender) == [pdfsm.Succeeded("r")]


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_a_request_that_tries_again_takes_no_other_s_place(cluster, first):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    if first == "sender":
        offer(sender, 2)
    receiver.register("a", sender.info(1))
    bootstraps(receiver, "a")
    receiver.abort("a")
    endings("a", receiver)
    receiver.events.clear()
    receiver.register("a", sender.info(1))
    bootstraps(receiver, "a")
    if first == "receiver":
        offer(sender, 2)
    else:
        assert endings("a", receiver)[0].reason is Reason.ABORTED
    claim(receiver, sender, "b")
    arrives(receiver, "b")


@pytest.mark.parametrize("count", [0, 257, 1.5, None])
def test_a_wrong_number_of_receivers_is_refused(cluster, count):
    with pytest.raises(ValueError, match="receivers must be an integer from 1 to 256"):
        cluster.sender(SHAPE).register("r", 1, receivers=count)


@pytest.mark.parametrize("split", ["stages", "ranks"])
def test_exactly_one_surplus_receiver_fails_however_the_claims_arrive(cluster, split):
    """The first sender rank hears a, b and c in that order, and the other one c first."""

    def hear_in_reverse(host):
        manager, held = host.endpoint._manager, {}
        hear = manager._hear

        def later(link, message):
            held.setdefault(link, []).append(message)
            if len(held) == 3:
                del manager._hear
                for source, messages in reversed(held.items()):
                    for each in messages:
                        hear(source, each)

        manager._hear = later

    if split == "stages":
        senders = pipelines.senders(cluster, [attention(layers=1), attention(layers=range(1, 2))])
        senders[1].run(hear_in_reverse)
    else:
        senders = [cluster.sender(SHAPE, 2)]
        senders[0].only(1).run(hear_in_reverse)
    others = [cluster.receiver(SHAPE, len(senders[0].ranks)) for _ in range(3)]
    for each in senders:
        each.fill(SOURCE, 30, 1)
        each.register("r", 1, receivers=2)
        each.send("r", SOURCE, 30, first_token=TOKEN)
    for number, receiver in enumerate(others):
        claim(receiver, senders[0])
        until(lambda n=number: n == 2 or senders[0].run(places_taken)[0] > n)
    assert endings("r", *senders) == [pdfsm.Succeeded("r")] * len(senders)
    arrives(others[0])
    arrives(others[1])
    assert endings("r", others[2])[0].reason is Reason.ROOM_COLLISION


def places_taken(host):
    room = host.endpoint._manager.rooms.by_number.get(1)
    return len(room.claimants) if room else 0
