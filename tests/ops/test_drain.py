"""Graceful drain: refuse new requests, finish the rest, close."""

import pytest

import pdfsm
from pdfsm import FailureReason
from tests.cluster import endings, shuffled_pair, until
from tests.ops.probes import LOCAL, SHAPE

SOURCE, DESTINATION = shuffled_pair(1)


def start_draining(side, timeout_s=None):
    for rank in side.ranks:
        rank.submit(lambda host: host.endpoint.drain(timeout_s))


def drained(side):
    (events, error), *others = [rank.outcome() for rank in side.ranks]
    assert error is None and all(other == (events, None) for other in others)
    side.events += events
    with pytest.raises(ValueError, match="closed"):
        side.register("late", 99) if side.port else side.register("late", pdfsm.BootstrapInfo("::1", 1, 99))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("leaving", ["sender", "receiver"])
def test_live_requests_finish_and_new_ones_fail_on_both_sides(cluster, ranks, leaving):
    sender, receiver = cluster.sender(SHAPE, ranks, **LOCAL), cluster.receiver(SHAPE, ranks, **LOCAL)
    ours, theirs = (sender, receiver) if leaving == "sender" else (receiver, sender)
    calls = {
        sender: lambda: sender.send("old", SOURCE, 30),
        receiver: lambda: receiver.receive("old", DESTINATION, 30),
    }
    sender.fill(SOURCE, 30, 1)
    receiver.expect(DESTINATION, 30, 1)
    sender.register("old", 1)
    receiver.register("old", sender.info(1))
    calls[ours]()
    ours.refuse_new()
    sender.register("new", 2)
    receiver.register("new", sender.info(2))
    refused, told = endings("new", ours, theirs)
    assert (refused.reason, told.reason) == (FailureReason.CLOSED, FailureReason.PEER_LOST)
    assert "draining" in refused.detail and "draining" in told.detail
    start_draining(ours)
    calls[theirs]()
    # The other side does not poll until this one has gone, and must succeed all the same.
    drained(ours)
    endings("old", theirs)
    assert sender.final("old") == pdfsm.Succeeded("old")
    assert receiver.final("old") == pdfsm.RemotePrefillDone("old") and receiver.is_intact()


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_outlasts_the_timeout_is_aborted(cluster, ranks):
    sender, receiver = cluster.sender(SHAPE, ranks, **LOCAL), cluster.receiver(SHAPE, ranks, **LOCAL)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    until(lambda: receiver.history("r"), sender, receiver)
    start_draining(sender, 0.1)
    drained(sender)
    assert sender.final("r").reason is FailureReason.ABORTED
    (told,) = endings("r", receiver)
    assert told.reason is FailureReason.PEER_ABORTED and "within 0.1 s of drain" in told.detail


def test_a_rank_with_nothing_to_finish_does_not_hang_the_other(cluster):
    sender = cluster.sender(SHAPE, 2, **LOCAL)
    sender.only(0).register("r", 1)
    (failed,), nothing = sender.drain(0.1)
    assert nothing == [] and failed.reason in (FailureReason.ABORTED, FailureReason.GROUP_FAILED)
