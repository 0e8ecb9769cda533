"""A fence that raises or hangs ends its requests in time, and says which pages are not safe."""

import threading

import pytest

from pdfsm import FailureReason as Reason
from pdfsm import _config
from pdfsm.runtime import endpoint, startup
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.conftest import PATHS
from tests.faults import planted
from tests.faults.planted import HOLD, fit_valve
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
pytestmark = pytest.mark.parametrize("fault", ["raises", "hangs"])


def start_write(cluster, path, fault, ranks=1, **config):
    """The write of request "r" is kept back, and the fence of the receiver's last rank is broken."""

    def hurry(host):
        _config._MIN_FENCE_TIMEOUT_S, endpoint._CLOSE_TIMEOUT_S, startup._JOIN_TIMEOUT_S = 0.5, 1, 0.1

    def plant(host):
        def fence():
            if fault == "raises":
                raise OSError("the planted error")
            host.may_fence.wait()
            real()

        (registration,) = planted.executor(host).registrations.values()
        real, registration.fence, host.may_fence = registration.fence, fence, threading.Event()

    sender, receiver = fit_valve(cluster.sender(SHAPE, **path), r=HOLD), cluster.side(ranks)
    receiver.run(hurry)
    receiver.start("KVReceiver", SHAPE, **path, **config).only(ranks - 1).run(plant)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    until(lambda: sender.run(lambda host: len(host.valve.kept)) == [ranks])
    return sender, receiver


def assert_names_the_pages(ending):
    assert ending.reason is Reason.FENCE_FAILED, ending
    assert str(DESTINATION[:8]) in ending.detail and "Restart the process" in ending.detail


@pytest.mark.mooncake
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_request_names_the_pages_that_may_still_be_written(cluster, fault, ranks):
    sender, receiver = start_write(cluster, PATHS["direct"], fault, ranks, drain_timeout_s=0.1)
    receiver.abort("r")
    (ending,) = endings("r", receiver)
    assert_names_the_pages(ending)
    assert ("the planted error" if fault == "raises" else "did not end in time") in ending.detail
    assert not receiver.stats()[-1].healthy
    receiver.snapshot()
    assert planted.release(sender)[-1] or ranks > 1
    assert receiver.wrong_bytes()[-1], "the warning was true"
    receiver.snapshot()
    transfer(sender, receiver, "next", 2)
    (choice,) = receiver.transports()[-1].values()
    assert choice.path == "staged" and "its fence failed" in choice.why
    assert receiver.close() == [[]] * ranks


@pytest.mark.mooncake
@pytest.mark.parametrize("draining", [True, False], ids=["draining", "transferring"])
def test_close_still_gives_the_final_event(cluster, fault, draining):
    _, receiver = start_write(cluster, PATHS["direct"], fault, drain_timeout_s=600)
    if draining:
        receiver.abort("r")
        until(lambda: receiver.story("r")[0].state == "Draining", receiver)
    receiver.events += receiver.close()[0]
    assert_names_the_pages(receiver.final("r"))


def test_pages_behind_a_ring_stay_safe(cluster, transport, fault):
    sender, receiver = start_write(cluster, transport, fault, drain_timeout_s=0.1)
    receiver.abort("r")
    assert endings("r", receiver)[0].reason is Reason.ABORTED
    until(lambda: not receiver.stats()[0].healthy)
    receiver.snapshot()
    planted.release(sender)
    assert receiver.is_intact()
    if fault == "hangs":  # One that ends after all makes the path usable again.
        receiver.run(lambda host: host.may_fence.set())
        until(lambda: receiver.stats()[0].healthy)
        transfer(sender, receiver, "after", 2)
