"""A request ends while its write waits for a first connection, as they do if the peer has just frozen.

No byte has moved, so there is nothing to drain. Every deadline is longer than the tests' patience.
"""

import threading

import pytest

from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, shuffled_pair, succeed, until
from tests.conftest import path_params
from tests.faults import planted
from tests.pools import attention

SHAPE = attention()
PATIENT = {"drain_timeout_s": 600, "peer_timeout_s": 600, "transfer_timeout_s": 600}
SOURCE, DESTINATION = shuffled_pair(1)


def await_connect(side):
    until(lambda: side.run(lambda host: host.connecting)[0])


@pytest.mark.parametrize("verify", [False, True], ids=["", "verified"])
@pytest.mark.parametrize("way", path_params("local", "staged", "direct", "tcp_staged", "tcp_direct"))
def test_a_sender_gives_the_source_back_at_once(cluster, way, verify):
    config = way | PATIENT | {"verify": verify}
    sender, receiver = cluster.sender(SHAPE, **config), cluster.receiver(SHAPE, **config)
    sender.run(planted.delay_connects)
    receiver.register("ended", sender.info(1))
    receiver.receive("ended", DESTINATION, 30)
    sender.register("ended", 1)
    sender.fill(SOURCE, 30, 1)
    sender.send("ended", SOURCE, 30)
    begin(sender, receiver, "kept", 2, SOURCE[32:], DESTINATION[32:], 30)
    await_connect(sender)
    sender.abort("ended")
    assert endings("ended", sender)[0].reason is Reason.ABORTED
    sender.run(lambda host: host.may_connect.set())
    assert endings("ended", receiver)[0].reason is Reason.PEER_ABORTED
    succeed("kept", sender, receiver)  # It also finds the other's destination untouched.
    planted.await_idle(sender, receiver)


def test_a_receiver_that_is_dropped_does_not_keep_the_source_from_the_host(cluster):
    sender = cluster.sender(SHAPE, **PATIENT)
    served, dropped = (cluster.receiver(SHAPE, **PATIENT) for _ in range(2))
    sender.fill(SOURCE, 30, 1)
    served.expect(DESTINATION, 30, 1)
    sender.register("r", 1, receivers=2)
    sender.send("r", SOURCE, 30)
    served.register("r", sender.info(1))
    served.receive("r", DESTINATION, 30)
    until(lambda: served.final("r"), sender, served)
    sender.run(planted.delay_connects)
    dropped.register("r", sender.info(1))
    dropped.receive("r", DESTINATION, 30)
    await_connect(sender)
    dropped.abort("r")
    succeed("r", sender, served)
    sender.run(lambda host: host.may_connect.set())
    planted.await_idle(sender, dropped)
    assert dropped.is_intact()


def test_a_request_that_ends_while_it_is_summed_does_not_wait_for_the_connection(cluster):
    def delay_checksums(host):
        executor = planted.executor(host)
        real, host.is_summing, host.may_sum = executor._checksum, False, threading.Event()

        def checksum(job):
            host.is_summing = True
            assert host.may_sum.wait(60)
            real(job)

        executor._checksum = checksum

    sender, receiver = (start(SHAPE, verify=True, **PATIENT) for start in (cluster.sender, cluster.receiver))
    sender.run(planted.delay_connects)
    sender.run(delay_checksums)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    until(lambda: sender.run(lambda host: host.is_summing)[0])
    sender.abort("r")
    until(lambda: sender.story("r")[0].state == "Draining", sender)
    planted.poll_for(0.05, sender)
    assert sender.final("r") is None, "the checksum still reads the source"
    sender.run(lambda host: host.may_sum.set())
    assert endings("r", sender)[0].reason is Reason.ABORTED
    sender.run(lambda host: host.may_connect.set())
    assert endings("r", receiver)[0].reason is Reason.PEER_ABORTED
    planted.await_idle(sender, receiver)
