"""After `release`, the sender's pages are the host's at once, and what is read from them never counts."""

import pytest
import torch

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.conftest import PATHS
from tests.faults import planted
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def stop_the_progress_thread(host):
    """As if it never got the GIL. The host's own calls still take turns."""
    progress = host.endpoint._progress
    real = progress.turn.take
    progress.turn.take = lambda then: real(then) if progress._is_inline else float("inf")


def check_ending(call, sender, receiver):
    """`abort` only queues, so it is the control: reusing the pages after it does bring wrong bytes."""
    ending = endings("a", receiver, *[sender] * (call == "release"))[0]
    if call == "release":
        assert ending.reason is Reason.PEER_ABORTED and "the client left" in ending.detail
    else:
        assert ending == pdfsm.RemotePrefillDone("a") and not receiver.is_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["release", "abort"])
def test_pages_that_are_overwritten_before_the_read_bring_no_success(cluster, call):
    """A read over CUDA IPC needs nothing of the sender's threads."""

    def keep_reads_back(host):
        executor, host.reads = planted.executor(host), []
        host.read, executor._start = executor._start, lambda *job: host.reads.append(job)

    def read(host):
        with host.endpoint._progress.lock:
            for job in host.reads:
                host.read(*job)

    sender, receiver = cluster.sender(attention(device="cuda")), cluster.receiver(attention(device="cuda"))
    receiver.run(keep_reads_back)
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 30)
    until(lambda: receiver.run(lambda host: len(host.reads))[0], receiver)
    sender.run(stop_the_progress_thread)
    getattr(sender, call)("a", "the client left")
    sender.fill(SOURCE, 30, seed=2)
    sender.run(lambda _: torch.cuda.synchronize())
    receiver.run(read)
    check_ending(call, sender, receiver)


@pytest.mark.mooncake
@pytest.mark.parametrize("call", ["release", "abort"])
def test_a_write_that_ends_while_many_calls_are_queued_brings_no_success(cluster, call):
    sender = planted.fit_valve(cluster.sender(SHAPE, **PATHS["direct"]), a=planted.HOLD)
    receiver = cluster.receiver(SHAPE, **PATHS["direct"])
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 30)
    planted.await_kept_write(sender, "a")
    sender.run(stop_the_progress_thread)
    sender.run(lambda host: [host.endpoint.register(str(room), room) for room in range(2, 1200)])
    getattr(sender, call)("a", "the client left")
    sender.fill(SOURCE, 30, seed=2)
    assert planted.release(sender) == [True]
    sender.poll()
    check_ending(call, sender, receiver)


def test_a_write_that_reads_the_next_owners_values_brings_no_success(cluster, path):
    sender = planted.fit_valve(cluster.sender(SHAPE, **path), a=planted.HOLD)
    receiver = cluster.receiver(SHAPE, **path)
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 30)
    planted.await_kept_write(sender, "a")
    sender.release("a")
    sender.fill(SOURCE, 30, seed=2)
    sender.run(lambda host: host.valve.open())
    assert [each.reason for each in endings("a", sender, receiver)] == [Reason.ABORTED, Reason.PEER_ABORTED]
    receiver.snapshot()
    transfer(sender, receiver, "b", 3)


def test_one_rank_releases_between_polls_and_the_group_ends_alike(cluster):
    sender, receiver = cluster.sender(SHAPE, 2), cluster.receiver(SHAPE)
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 16, last=False)
    sender.only(1).release("a")
    assert endings("a", sender)[0].reason is Reason.ABORTED
    sender.release("a")
    sender.release("never registered")
