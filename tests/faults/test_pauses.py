"""Time in which a rank did not run is no silence of its peer, and no slowness of a transfer."""

import ctypes
import sys
import time
import types

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, shuffled_pair, succeed, until
from tests.faults import planted
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
TIMEOUT_S, PAUSE_S = 2, 2.5
IMPATIENT = {"peer_timeout_s": TIMEOUT_S, "transfer_timeout_s": TIMEOUT_S}
PATIENT = {"peer_timeout_s": 600, "transfer_timeout_s": 600}
# What the host calls first after its pause, before any other thread has run.
FIRST_CALLS = {
    "poll": lambda endpoint: endpoint.poll(),
    "story": lambda endpoint: endpoint.story("r") and [],
}


def start_pair(cluster, impatient):
    """Each side has the clock of a transfer running, or that of its peer's silence."""
    sender = cluster.sender(SHAPE, **(IMPATIENT if "sender" in impatient else PATIENT))
    return sender, cluster.receiver(SHAPE, **(IMPATIENT if "receiver" in impatient else PATIENT))


def start_requests(pairs):
    for sender, _ in pairs:
        planted.fit_valve(sender, r=planted.HOLD)
    for sender, receiver in pairs:
        begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
        planted.await_kept_write(sender, "r")


def paused(pair, impatient):
    return [side for side, name in zip(pair, ("sender", "receiver"), strict=True) if name in impatient]


CASES = [["sender"], ["receiver"], ["sender", "receiver"]]


def test_a_stopped_process_fails_nothing(cluster):
    pairs = [start_pair(cluster, case) for case in CASES]
    start_requests(pairs)
    stopped = [side for pair, case in zip(pairs, CASES, strict=True) for side in paused(pair, case)]
    for side in stopped:
        planted.freeze(side)
    time.sleep(PAUSE_S)
    for side in stopped:
        side.thaw()
    for sender, _ in pairs:
        planted.release(sender)
    for pair in pairs:
        succeed("r", *pair)


@pytest.mark.parametrize("first_call", FIRST_CALLS)
def test_a_host_that_holds_the_gil_fails_nothing(cluster, first_call):
    def hold(host):
        sys.setswitchinterval(60)
        ctypes.PyDLL(None).usleep(int(PAUSE_S * 1e6))
        events = FIRST_CALLS[first_call](host.endpoint)
        sys.setswitchinterval(0.005)
        time.sleep(0.05)
        if hasattr(host, "valve"):
            host.valve.open()
        return events

    pairs = [start_pair(cluster, case) for case in CASES]
    start_requests(pairs)
    holding = [side for pair, case in zip(pairs, CASES, strict=True) for side in paused(pair, case)]
    for side in holding:
        side.ranks[0].submit(hold)
    for side in holding:
        events, error = side.ranks[0].outcome()
        assert error is None
        side.events += events
    for sender, _ in pairs:
        planted.release(sender)
    for pair in pairs:
        succeed("r", *pair)


def test_a_peer_that_froze_during_the_pause_is_still_given_up(cluster):
    sender = cluster.sender(SHAPE, **PATIENT)
    receiver = cluster.receiver(SHAPE, peer_timeout_s=0.5)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30, first_token=pdfsm.LATER)
    until(receiver.is_intact)
    planted.freeze(receiver)
    planted.freeze(sender)
    time.sleep(0.7)
    receiver.thaw()
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.PEER_LOST and "silent for peer_timeout_s=0.5" in ending.detail


def test_a_wait_whose_time_runs_out_as_it_begins_returns(cluster):
    def wait_briefly(host):
        # With this clock, exactly a microsecond is left. Now and then the kernel takes longer.
        sys.modules["pdfsm.runtime.waiter"].time = types.SimpleNamespace(monotonic=float)
        with host.endpoint._waiter._leading:  # As if another thread took the turns.
            return any(host.endpoint.wait(1e-6) for _ in range(50_000))

    assert cluster.receiver(SHAPE, transport="local").run(wait_briefly) == [False]
