"""Either side, or one rank of it, dies, freezes or restarts, with a request in every state."""

import time

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.faults.planted import FAIL, HOLD, await_idle, await_kept_write, fit_valve, freeze
from tests.pools import attention

SHAPE = attention()
QUICK = {"peer_timeout_s": 2, "drain_timeout_s": 0.3, "group_timeout_s": 2}
# Far below each default that could end these requests in place of the deadline under test.
IN_TIME_S = 12
STATES = ["claimed", "registered", "bootstrapped", "between chunks", "awaiting token", "writing", "draining"]
SOURCE, DESTINATION = shuffled_pair(1)


def pages_of(table, state):
    return table[4 * STATES.index(state) :][:4]


def spread_over_states(sender, receiver):
    """One request per entry of STATES. The sender never registers the first."""
    fit_valve(sender, writing=HOLD, draining=HOLD)
    for room, state in enumerate(STATES):
        receiver.register(state, sender.info(room))
        if room > 0:
            sender.register(state, room)
        if room > 1:
            receiver.receive(state, pages_of(DESTINATION, state), 16)
    sender.send("between chunks", pages_of(SOURCE, "between chunks"), 8, last=False)
    sender.send("awaiting token", pages_of(SOURCE, "awaiting token"), 16, first_token=pdfsm.LATER)
    for state in ("writing", "draining"):
        sender.send(state, pages_of(SOURCE, state), 16)
        await_kept_write(sender, state)
    expected = {
        sender: [None, "Bootstrapping", "Bootstrapped", *["Transferring"] * 4],
        receiver: [*["Bootstrapped"] * 3, *["Transferring"] * 4],
    }
    for side in (sender, receiver):
        # Entering Transferring waits for a poll that has other news.
        side.register("news", 99 if side is sender else sender.info(99))
        side.abort("news")
        until(lambda side=side: states(side) == expected[side], side)
    receiver.abort("draining")
    until(lambda: sender.story("draining")[0].state in ("Draining", "Failed"), sender, receiver)


def states(side):
    return [story and story.state for story in (side.story(state)[0] for state in STATES)]


def reasons(side, names):
    until(lambda: all(side.final(name) for name in names), side)
    return {name: side.final(name).reason for name in names}


@pytest.mark.parametrize(
    ("fault", "ranks"),
    [("kill", 1), ("kill", 2), ("freeze", 2)],
    ids=["kill", "kill a rank", "freeze a rank"],
)
@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_the_survivors_end_in_time_and_serve_a_restart(cluster, path, victim, ranks, fault):
    sender = cluster.sender(SHAPE, ranks if victim == "sender" else 1, **path, **QUICK)
    receiver = cluster.receiver(SHAPE, ranks if victim == "receiver" else 1, **path, **QUICK)
    spread_over_states(sender, receiver)
    stricken, survivor = (sender, receiver) if victim == "sender" else (receiver, sender)
    live = {sender: STATES[1:-1], receiver: STATES[:-1]}

    started = time.monotonic()
    (freeze if fault == "freeze" else type(stricken).kill)(stricken.only(ranks - 1))
    if ranks > 1:
        sibling = stricken.only(0)
        sibling.events = stricken.events
        assert set(reasons(sibling, live[stricken]).values()) <= {Reason.GROUP_FAILED, Reason.PEER_LOST}
        assert endings("draining", sibling)
    allowed = {Reason.PEER_LOST, Reason.GROUP_FAILED} if ranks > 1 else {Reason.PEER_LOST}
    assert set(reasons(survivor, live[survivor]).values()) <= allowed
    assert endings("draining", survivor)[0].reason in (Reason.ABORTED, Reason.PEER_ABORTED)
    assert time.monotonic() - started < IN_TIME_S
    assert f"{victim} rank" in survivor.final("writing").detail
    assert survivor.stats()[0].healthy

    survivor.snapshot()
    stricken.kill()
    if victim == "sender":
        sender = cluster.sender(SHAPE, ranks, port=sender.port, **path)
    else:
        receiver = cluster.receiver(SHAPE, ranks, **path)
    transfer(sender, receiver, "after", 50)
    await_idle(receiver)


@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_frozen_side_is_given_up_in_time_and_served_again_when_it_thaws(cluster, path, victim):
    sender, receiver = cluster.sender(SHAPE, **path, **QUICK), cluster.receiver(SHAPE, **path, **QUICK)
    spread_over_states(sender, receiver)
    stricken, survivor = (sender, receiver) if victim == "sender" else (receiver, sender)
    freeze(stricken)
    started = time.monotonic()
    assert set(reasons(survivor, STATES[survivor is sender : -1]).values()) == {Reason.PEER_LOST}
    assert "silent for peer_timeout_s=2" in survivor.final("writing").detail
    endings("draining", survivor)
    assert time.monotonic() - started < IN_TIME_S
    survivor.snapshot()
    stricken.thaw()
    assert set(reasons(stricken, STATES[1:-1]).values()) == {Reason.PEER_LOST}
    endings("draining", stricken)
    stricken.snapshot()
    transfer(sender, receiver, "after", 50)


def test_a_restart_between_two_heartbeats_fails_the_old_requests_and_serves_the_new(cluster, path):
    config = path | {"peer_timeout_s": 600, "drain_timeout_s": 0.3}
    old, new, receiver = cluster.sender(SHAPE, **config), cluster.side(), cluster.receiver(SHAPE, **config)
    spread_over_states(old, receiver)
    freeze(receiver)
    old.kill()
    new.start("KVSender", SHAPE, port=old.port, **config)
    receiver.thaw()
    begin(new, receiver, "new", 50, SOURCE[32:], DESTINATION[32:], 30)
    assert set(reasons(receiver, STATES[:-1]).values()) == {Reason.PEER_LOST}
    assert endings("new", new, receiver) == [pdfsm.Succeeded("new"), pdfsm.RemotePrefillDone("new")]
    receiver.snapshot()
    transfer(new, receiver, "old room", STATES.index("writing"))


@pytest.mark.parametrize("is_linked", [True, False])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sender_that_froze_for_good_is_passed_over_for_its_replacement(cluster, ranks, is_linked):
    patient = {"peer_timeout_s": 600, "bootstrap_timeout_s": 600}
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server:
        joining = {"bootstrap": ("127.0.0.1", server.port)}
        old, receiver = cluster.sender(SHAPE, ranks, **joining), cluster.receiver(SHAPE, **patient)
        if is_linked:
            transfer(old, receiver, "before", 9)
        freeze(old)
        receiver.register("early", old.info(2))
        until(lambda: "an answer from" in receiver.story("early")[0].waiting_for, receiver)
        new = cluster.sender(SHAPE, ranks, **joining)
        transfer(new, receiver)
        new.fill(SOURCE, 30, 2)
        receiver.expect(DESTINATION, 30, 2)
        new.register("early", 2)
        new.send("early", SOURCE, 30)
        receiver.receive("early", DESTINATION, 30)
        succeed("early", new, receiver)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_side_that_is_lost_before_any_contact(cluster, fault):
    sender = cluster.sender(SHAPE, claim_timeout_s=0.3)
    receiver = cluster.receiver(SHAPE, bootstrap_timeout_s=0.3)
    sender.register("r", 1)
    assert endings("r", sender)[0].reason is Reason.CLAIM_TIMEOUT
    (freeze if fault == "freeze" else type(sender).kill)(sender)
    receiver.register("r", sender.info(1))
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.BOOTSTRAP_TIMEOUT and f"127.0.0.1:{sender.port}" in ending.detail


@pytest.mark.parametrize("impatient", ["sender", "receiver"])
def test_a_write_that_never_ends_times_out(cluster, path, impatient):
    def config(name):
        return path | {"drain_timeout_s": 0.2, "transfer_timeout_s": 0.5 if name == impatient else 600}

    sender = fit_valve(cluster.sender(SHAPE, **config("sender")), r=HOLD)
    receiver = cluster.receiver(SHAPE, **config("receiver"))
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    for ending in endings("r", sender, receiver):
        assert ending.reason is Reason.TRANSFER_TIMEOUT and "transfer_timeout_s=0.5" in ending.detail


def test_one_failed_write_bans_nobody(cluster, path):
    sender = fit_valve(cluster.sender(SHAPE, **path), bad=FAIL)
    receiver = cluster.receiver(SHAPE, drain_timeout_s=0.2, **path)
    transfer(sender, receiver, "before", 2)
    begin(sender, receiver, "bad", 1, SOURCE, DESTINATION, 30)
    for ending in endings("bad", sender, receiver):
        assert ending.reason is Reason.TRANSPORT_ERROR and "the planted error" in ending.detail
    receiver.snapshot()
    transfer(sender, receiver, "after", 1)


def share_of_transfers(host):
    peers = list(planted.manager(host).peers.values())
    return sum(caps.max_in_flight for peer in peers for caps in peer.terms.paths[:1])


def test_a_frozen_sender_delays_no_other(cluster, path):
    """No deadline can pass here, so the healthy requests cannot have waited for one."""
    config = path | {"staging_bytes": 8192, "peer_timeout_s": 600, "transfer_timeout_s": 600}
    frozen = fit_valve(cluster.sender(SHAPE, **config), **{f"stuck{n}": HOLD for n in range(8)})
    healthy, receiver = cluster.sender(SHAPE, **config), cluster.receiver(SHAPE, **config)
    for n in range(8):
        begin(frozen, receiver, f"stuck{n}", n, SOURCE[4 * n :], DESTINATION[4 * n :], 16)
    (most,) = receiver.run(lambda host: until(lambda: share_of_transfers(host)))
    until(lambda: frozen.run(lambda host: len(host.valve.kept))[0] >= most)
    freeze(frozen)
    receiver.register("late", frozen.info(20))
    receiver.snapshot()
    for n in range(3):
        begin(healthy, receiver, f"r{n}", n, SOURCE, DESTINATION[32:], 128)
        succeed(f"r{n}", healthy, receiver)
    assert not any(receiver.final(f"stuck{n}") for n in range(8))


def test_a_receiver_that_freezes_before_the_first_write_delays_no_other(cluster, path):
    """Mooncake's first contact with it blocks a whole engine for 60 s."""
    config = path | {"peer_timeout_s": 600, "transfer_timeout_s": 600}
    sender = cluster.sender(SHAPE, **config)
    frozen, known, new = (cluster.receiver(SHAPE, **config) for _ in range(3))
    transfer(sender, known, "before", 9)
    sender.run(planted.delay_connects)
    begin(sender, frozen, "stuck", 1, SOURCE, DESTINATION, 30)
    until(lambda: sender.run(lambda host: host.connecting)[0])
    freeze(frozen)
    started = time.monotonic()
    sender.run(lambda host: host.may_connect.set())
    planted.poll_for(0.2, sender)
    for room, receiver in enumerate((known, new), 2):
        begin(sender, receiver, f"r{room}", room, SOURCE[32:], DESTINATION, 30)
        succeed(f"r{room}", sender, receiver)
    assert time.monotonic() - started < IN_TIME_S and sender.final("stuck") is None
    frozen.thaw()
    succeed("stuck", sender, frozen)
