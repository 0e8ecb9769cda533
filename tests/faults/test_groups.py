"""The ranks of a group agree, wake each other, and outlive each other, with either doorbell."""

import threading
import time

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import Side, begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.faults.planted import HOLD, await_idle, await_kept_write, fit_valve
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


@pytest.fixture(params=["SharedDoorbell", "SocketDoorbell"])
def group(request, cluster):
    def start(kind, ranks=2, **config):
        side = cluster.side(ranks)
        if request.param == "SocketDoorbell":
            side.run(planted.take_the_socket_doorbell)
        side.start(kind, SHAPE, **config)
        assert side.run(lambda host: type(host.endpoint._sync.doorbell).__name__)[0] == request.param
        return side

    return start


def test_ranks_that_register_in_other_orders_and_steps_agree(group):
    sender, receiver = group("KVSender"), group("KVReceiver")
    for n in range(6):
        sender.fill(SOURCE[4 * n :], 16, n)
        receiver.expect(DESTINATION[4 * n :], 16, n)
    for rank, order in enumerate(([0, 1, 2, 3, 4, 5], [5, 3, 1, 4, 2, 0])):
        assert sender.events == receiver.events == [], "the second rank has nothing yet"
        for n in order:
            sender.only(rank).register(f"r{n}", n)
            sender.only(rank).send(f"r{n}", SOURCE[4 * n :], 16)
            receiver.only(rank).register(f"r{n}", sender.info(n))
            receiver.only(rank).receive(f"r{n}", DESTINATION[4 * n :], 16)
            sender.poll()
            receiver.poll()
    until(lambda: all(receiver.final(f"r{n}") for n in range(6)), receiver)
    for n in range(6):
        succeed(f"r{n}", sender, receiver)
    await_idle(sender, receiver)


def test_an_abort_waits_for_the_rank_that_has_not_registered(group):
    sender = group("KVSender")
    sender.only(0).register("r", 1)
    sender.only(0).abort("r", "early")
    assert [sender.poll() for _ in range(5)] == [[]] * 5
    sender.only(1).register("r", 1)
    assert "early" in endings("r", sender)[0].detail


def test_a_request_that_one_rank_never_registers_fails_alone(cluster, group):
    sender, receiver = cluster.sender(SHAPE), group("KVReceiver", group_timeout_s=2)
    sender.register("r", 1)
    receiver.only(0).register("r", sender.info(1))
    (ending,), nothing = until(
        lambda: any(events := receiver.run(lambda host: host.endpoint.poll())) and events
    )
    assert ending.reason is Reason.GROUP_FAILED and "ranks [1]" in ending.detail and nothing == []
    assert endings("r", sender)[0].reason is Reason.GROUP_FAILED
    transfer(sender, receiver, "after", 2)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("KVSender", "kill"), ("KVReceiver", "freeze"), ("KVReceiver", "close"), ("KVSender", "stop polling")],
)
def test_a_failed_group_fails_its_requests_and_tells_its_peers(cluster, group, kind, fault):
    stricken = group(kind, group_timeout_s=2)
    other = cluster.receiver(SHAPE) if kind == "KVSender" else cluster.sender(SHAPE)
    sender, receiver = (stricken, other) if kind == "KVSender" else (other, stricken)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30, first_token=pdfsm.LATER)
    until(lambda: sender.events and receiver.events, sender, receiver)
    actions = {"kill": Side.kill, "freeze": planted.freeze, "close": lambda side: side.close()}
    actions.get(fault, lambda side: None)(stricken.only(1))
    started, survivor = time.monotonic(), stricken.only(0)
    until(lambda: not survivor.stats()[0].healthy, survivor)
    for ending in endings("r", survivor, other):
        assert ending.reason in (Reason.GROUP_FAILED, Reason.PEER_LOST) or "rank 1" in ending.detail
    survivor.register("new", 2 if kind == "KVSender" else sender.info(2))
    (ending,) = endings("new", survivor)
    assert ending.reason is Reason.GROUP_FAILED and "Restart all ranks" in ending.detail
    assert survivor.close() == [[]]
    assert time.monotonic() - started < 12


def sleep_and_poll(count):
    """A scheduler that polls only when `wait` says so. It would sleep for longer than the test's patience."""

    def serve(host):
        events = []
        while sum(not isinstance(event, pdfsm.Bootstrapped) for event in events) < count:
            assert host.endpoint.wait(30), f"rank {host.rank} slept through news, after {events}"
            events += host.endpoint.poll()
        return events

    return serve


def test_news_on_one_rank_wakes_all_ranks(cluster, group):
    sender, receiver = cluster.sender(SHAPE, 2), group("KVReceiver", ranks=4)
    for n in range(8):
        receiver.register(f"r{n}", sender.info(n))
        receiver.receive(f"r{n}", DESTINATION[4 * n :], 16)
        sender.register(f"r{n}", n)
    for rank in receiver.ranks:
        rank.submit(sleep_and_poll(8))
    for n in range(8):
        time.sleep(0.02)
        for rank in (0, 1):  # Each sender rank serves two receiver ranks, and the others hear nothing.
            if n % 2:
                sender.only(rank).send(f"r{n}", SOURCE[4 * n :], 16)
            elif rank:
                sender.only(rank).abort(f"r{n}")
    outcomes = [rank.outcome() for rank in receiver.ranks]
    assert outcomes == [(outcomes[0][0], None)] * 4
    receiver.events = outcomes[0][0]
    assert [type(receiver.final(f"r{n}")) for n in range(8)] == [pdfsm.Failed, pdfsm.RemotePrefillDone] * 4


@pytest.mark.parametrize("news_on", [0, 1], ids=["first rank", "second rank"])
def test_a_host_that_sleeps_in_one_endpoint_is_woken_by_another_of_its_group(cluster, group, news_on):
    def sleep_in_the_idle_one(host):
        events = []
        while not events:
            assert host.idle.wait(30), f"rank {host.rank} slept through the other endpoint's news"
            assert host.idle.poll() == []
            events += host.endpoint.poll()
        return events

    sender, receiver = cluster.sender(SHAPE, 2), group("KVReceiver")
    receiver.run(lambda host: setattr(host, "idle", pdfsm.EmbeddingReceiver(group=host.group)))
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    until(lambda: receiver.events, receiver)
    for _ in range(4):
        receiver.poll()
    assert receiver.run(lambda host: host.idle.wait(0.05)) == [False, False]
    for rank in receiver.ranks:
        rank.submit(sleep_in_the_idle_one)
    time.sleep(0.1)
    sender.only(news_on).abort("r")
    outcomes = [rank.outcome() for rank in receiver.ranks]
    assert outcomes == [(outcomes[0][0], None)] * 2 and outcomes[0][0][0].reason is Reason.PEER_ABORTED


def test_an_idle_group_sleeps(cluster, group):
    sender, receiver = cluster.sender(SHAPE), group("KVReceiver")
    transfer(sender, receiver)
    for _ in range(4):
        receiver.poll()
    assert receiver.wait(0.1) == [False, False]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("closer", ["sender", "receiver"])
def test_close_on_one_rank_is_bounded_and_leaves_nothing(cluster, path, closer, ranks):
    """A write is under way, and the other side is frozen."""
    sender, receiver = cluster.side(ranks), cluster.side(ranks)
    closing, other = (sender, receiver) if closer == "sender" else (receiver, sender)
    closing.start("KVSender", SHAPE, **path).close()  # Libraries start a few things once.
    before = closing.only(0).run(planted.footprint)
    fit_valve(sender.start("KVSender", SHAPE, drain_timeout_s=0.2, **path), r=HOLD)
    receiver.start("KVReceiver", SHAPE, drain_timeout_s=600 if closer == "receiver" else 0.2, **path)
    transfer(sender, receiver, "first", 9)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    await_kept_write(sender, "r")
    planted.freeze(other)
    if closer == "sender":
        sender.run(lambda host: host.valve.let_go())
    started, alone = time.monotonic(), closing.only(0)
    (events,) = alone.close()
    assert time.monotonic() - started < 8
    assert (events[-1].request_id, events[-1].reason) == ("r", Reason.CLOSED)
    assert alone.close() == [[]] and alone.poll() == []
    assert alone.run(lambda host: [each.name for each in threading.enumerate()]) == [["MainThread"]]
    alone.run(lambda host: vars(host).update(endpoint=None, valve=None))
    planted.await_footprint(alone, before)
    other.thaw()
    assert endings("r", other)[0].reason is Reason.PEER_LOST


@pytest.mark.mooncake
def test_close_is_bounded_while_a_thread_is_stuck_in_mooncake_s_first_contact(cluster):
    sender = cluster.sender(SHAPE, transport="mooncake")
    sender.run(planted.delay_connects)
    receiver = cluster.receiver(SHAPE, transport="mooncake")
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    until(lambda: sender.run(lambda host: host.connecting)[0])
    planted.freeze(receiver)
    sender.run(lambda host: host.may_connect.set())
    planted.poll_for(0.2, sender)
    assert sender.run(lambda host: host.connecting) == [1]
    started = time.monotonic()
    assert sender.close()[0][-1].reason is Reason.CLOSED
    assert time.monotonic() - started < 12
    receiver.thaw()
    until(lambda: sender.run(lambda host: threading.active_count()) == [1])
    assert endings("r", receiver)[0].reason is Reason.PEER_LOST
