"""A write that outlives its request never reaches the pages' next owner."""

import time

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.net.channel import Channel
from pdfsm.transports.base import Handle
from pdfsm.wire import codec
from pdfsm.wire.messages import ChunkReady
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.conftest import PATHS
from tests.faults import planted
from tests.faults.planted import FAIL, HOLD, await_idle, await_kept_write, fit_valve, freeze, release
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
DIRECT = PATHS["direct"]
NEVER_S = 600


def keep_back(cluster, path, fault, **config):
    """A sender that will keep back the write of request "a", and a receiver."""
    sender = fit_valve(cluster.sender(SHAPE, **path, **config), a=fault)
    receiver = cluster.receiver(SHAPE, **path, **config)
    return sender, receiver


def start_and_fail(sender, receiver, fault):
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 30)
    await_kept_write(sender, "a")
    if fault == HOLD:
        receiver.abort("a")


def give_pages_to_b(sender, receiver):
    receiver.snapshot()
    begin(sender, receiver, "b", 2, SOURCE[32:], DESTINATION, 30)
    succeed("b", sender, receiver)


@pytest.mark.parametrize("fault", [HOLD, FAIL])
def test_a_late_write_lands_in_a_retired_slot(cluster, transport, fault):
    sender, receiver = keep_back(cluster, transport, fault, drain_timeout_s=NEVER_S)
    start_and_fail(sender, receiver, fault)
    assert endings("a", receiver)[0].reason is (Reason.ABORTED if fault == HOLD else Reason.TRANSPORT_ERROR)
    give_pages_to_b(sender, receiver)
    before = receiver.run(planted.ring_sum)
    assert release(sender) == [True]
    assert receiver.run(planted.ring_sum) != before
    assert isinstance(endings("a", sender)[0], pdfsm.Failed)
    transfer(sender, receiver, "c", 3, 1)


@pytest.mark.parametrize("protected", [True, False], ids=["pdfsm", "control"])
def test_a_failed_write_does_not_spoil_the_next_transfer_in_the_ring(cluster, transport, protected):
    """The stray write lands after b's bytes are in the ring, and before they are copied out."""

    def delay_copies(host):
        class DelayedCopy(Handle):
            poll_interval_s = 0.002

            def __init__(self, plan):
                self.plan, host.is_due = plan, True

            def poll(self):
                return real(self.plan).poll() if host.may_copy else "pending"

        copier, host.is_due, host.may_copy = planted.executor(host).copier, False, False
        real, copier.start = copier.start, DelayedCopy

    sender, receiver = keep_back(cluster, transport, FAIL, drain_timeout_s=NEVER_S)
    receiver.run(delay_copies)
    if not protected:
        receiver.run(planted.trust_errors)
    start_and_fail(sender, receiver, FAIL)
    endings("a", sender, receiver)
    begin(sender, receiver, "b", 2, SOURCE[32:], DESTINATION, 30)
    until(lambda: receiver.run(lambda host: host.is_due)[0])
    assert release(sender) == [True]
    receiver.run(lambda host: setattr(host, "may_copy", True))
    assert endings("b", receiver) == [pdfsm.RemotePrefillDone("b")]
    assert receiver.is_intact() == protected


@pytest.mark.parametrize("fault", [HOLD, FAIL])
def test_a_write_after_the_fence_changes_nothing(cluster, path, fault):
    sender, receiver = keep_back(cluster, path, fault, drain_timeout_s=0.2)
    transfer(sender, receiver, "first", 9)
    fenced = receiver.run(planted.registrations)
    start_and_fail(sender, receiver, fault)
    endings("a", sender, receiver)
    until(lambda: receiver.run(planted.registrations) != fenced)
    give_pages_to_b(sender, receiver)
    # Shared memory takes the write into a mapping that nobody reads. Mooncake has nowhere to put it.
    assert release(sender) == [path["transport"] == "local"]
    assert receiver.is_intact()
    await_idle(receiver)


@pytest.mark.mooncake
@pytest.mark.parametrize("fault", [HOLD, FAIL])
def test_control_without_the_fence_a_direct_write_overwrites_the_next_owner(cluster, fault):
    sender, receiver = keep_back(cluster, DIRECT, fault, drain_timeout_s=0.2)
    receiver.run(planted.disable_the_fence)
    start_and_fail(sender, receiver, fault)
    endings("a", sender, receiver)
    give_pages_to_b(sender, receiver)
    assert release(sender) == [True]
    assert not receiver.is_intact()


@pytest.mark.mooncake
def test_the_direct_path_drains_until_the_sender_acknowledges(cluster):
    sender, receiver = keep_back(cluster, DIRECT, HOLD, drain_timeout_s=NEVER_S)
    start_and_fail(sender, receiver, HOLD)
    engine = receiver.run(planted.registrations)
    until(lambda: receiver.story("a")[0].state == "Draining", receiver)
    planted.poll_for(0.3, sender, receiver)
    assert receiver.final("a") is None and "writes from sender" in receiver.story("a")[0].waiting_for
    assert not receiver.is_intact()
    assert release(sender) == [True]
    assert [each.reason for each in endings("a", sender, receiver)] == [Reason.PEER_ABORTED, Reason.ABORTED]
    assert receiver.is_intact(), "the write came after the abort, and before Failed"
    give_pages_to_b(sender, receiver)
    assert receiver.run(planted.registrations) == engine, "a drain that ends well needs no fence"


@pytest.mark.mooncake
def test_an_error_does_not_end_the_drain(cluster):
    sender, receiver = keep_back(cluster, DIRECT, FAIL, drain_timeout_s=NEVER_S)
    start_and_fail(sender, receiver, FAIL)
    assert "the planted error" in endings("a", sender)[0].detail
    planted.poll_for(0.3, receiver)
    assert receiver.final("a") is None and receiver.story("a")[0].state == "Draining"
    (remaining,) = receiver.close()
    assert remaining[-1].reason is Reason.TRANSPORT_ERROR
    receiver.snapshot()
    assert release(sender) == [False]
    assert receiver.is_intact()


@pytest.mark.parametrize("same_sender", [True, False], ids=["same sender", "other sender"])
def test_a_healthy_transfer_survives_the_fence(cluster, path, same_sender):
    sender, receiver = keep_back(cluster, path, FAIL, drain_timeout_s=0.2)
    other = sender if same_sender else fit_valve(cluster.sender(SHAPE, **path))
    other.run(lambda host: host.valve.faults.update(healthy=HOLD))
    begin(other, receiver, "healthy", 5, SOURCE[32:], DESTINATION[32:], 30)
    await_kept_write(other, "healthy")
    other.run(lambda host: host.valve.faults.pop("healthy"))
    fenced = receiver.run(planted.registrations)
    sender.fill(SOURCE, 30, 1)
    sender.register("a", 1)
    sender.send("a", SOURCE, 30)
    receiver.register("a", sender.info(1))
    receiver.receive("a", DESTINATION, 30)
    assert endings("a", receiver)[0].reason is Reason.TRANSPORT_ERROR
    succeed("healthy", other, receiver)
    assert receiver.run(planted.registrations) != fenced
    assert sum(step.count for step in receiver.story("healthy")[0].steps if step.signal == "granted") == 2


@pytest.mark.mooncake
@pytest.mark.parametrize("name", ["staged", "direct"])
def test_the_fence_does_not_stall_the_scheduler(cluster, name):
    """Left to itself, the engine's destructor holds the GIL for up to a second."""

    def longest_pause_s(host):
        fenced, longest_s, last = planted.registrations(host), 0, time.monotonic()
        host.endpoint.abort(host.victim)
        (buffer,) = planted.manager(host).queue.buffers.values()
        while buffer.info in (None, *fenced):
            host.endpoint.poll()
            time.sleep(0.001)
            longest_s, last = max(longest_s, time.monotonic() - last), time.monotonic()
        assert planted.registrations(host) != fenced
        return longest_s

    sender = fit_valve(cluster.sender(SHAPE, **PATHS[name]), **{f"a{n}": HOLD for n in range(5)})
    receiver = cluster.receiver(SHAPE, drain_timeout_s=0.05, **PATHS[name])
    pauses_s = []
    for n in range(5):
        transfer(sender, receiver, f"b{n}", 10 + n)
        begin(sender, receiver, f"a{n}", n, SOURCE, DESTINATION, 30)
        await_kept_write(sender, f"a{n}")
        receiver.run(lambda host, n=n: setattr(host, "victim", f"a{n}"))
        pauses_s += receiver.run(longest_pause_s)
        receiver.snapshot()
    assert sorted(pauses_s)[2] < 0.25, pauses_s


@pytest.mark.mooncake
@pytest.mark.parametrize("case", ["staged", "direct", "direct control"])
def test_a_frozen_sender_goes_on_writing_when_it_thaws(cluster, case):
    """The write is inside the real engine, and larger than the sockets' buffers, when the sender stops."""
    shape, pages = attention(heads=8, dim=128, page_size=256, pages=16), list(range(16))
    config = PATHS[case.split()[0]] | {"staging_bytes": 1 << 30, "peer_timeout_s": 60}
    sender, other = fit_valve(cluster.sender(shape, **config), a=HOLD), cluster.sender(shape, **config)
    receiver = cluster.receiver(shape, drain_timeout_s=NEVER_S if case == "staged" else 0.3, **config)
    if case == "direct control":
        receiver.run(planted.disable_the_fence)
    transfer(sender, receiver, "first", 9, pages=16)
    begin(sender, receiver, "a", 1, pages, pages, 4096)
    await_kept_write(sender, "a")
    freeze(receiver)
    sender.run(lambda host: host.valve.submit())
    freeze(sender)
    receiver.thaw()
    receiver.abort("a")
    assert endings("a", receiver)[0].reason is Reason.ABORTED
    receiver.snapshot()
    begin(other, receiver, "b", 2, pages, pages, 4096)
    succeed("b", other, receiver)
    before = case == "staged" and receiver.run(planted.ring_sum)
    sender.thaw()
    assert all(release(sender)) == (case != "direct")
    assert case != "staged" or receiver.run(planted.ring_sum) != before
    assert receiver.is_intact() == (case != "direct control")


@pytest.mark.parametrize("ending", ["abort", "close"])
def test_a_request_whose_source_was_reused_is_never_done(cluster, path, ending):
    sender = fit_valve(cluster.sender(SHAPE, drain_timeout_s=0.1, **path), a=HOLD)
    receiver = cluster.receiver(SHAPE, drain_timeout_s=0.5, **path)
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 30)
    await_kept_write(sender, "a")
    freeze(receiver)
    if ending == "abort":
        sender.abort("a")
        assert endings("a", sender)[0].reason is Reason.ABORTED
    else:
        assert sender.close()[0][-1].reason is Reason.CLOSED
    sender.fill(SOURCE, 30, 2)
    receiver.thaw()
    release(sender)
    assert endings("a", receiver)[0].reason is (
        Reason.PEER_ABORTED if ending == "abort" else Reason.PEER_LOST
    )


def test_a_delayed_first_token_leaves_the_slot_s_new_owner_alone(cluster, path):
    def delay_from_the_token_on(host):
        real, host.delayed = Channel.send, []

        def send(channel, link, address, parts):
            messages = codec.decode(parts, None).messages
            if host.delayed or any(isinstance(each, ChunkReady) and each.token for each in messages):
                host.delayed.append(lambda: real(channel, link, address, parts))
                return True
            return real(channel, link, address, parts)

        def deliver():
            Channel.send = real
            for each in host.delayed:
                each()

        Channel.send, host.deliver = send, lambda: host.endpoint._progress.submit(deliver)

    def start(host):
        host.metadata = pdfsm.MetadataBuffers(1)
        config = {"max_top_logprobs": host.metadata.max_top_logprobs_num, **path}
        host.start("KVReceiver", SHAPE, config, {"metadata": host.metadata})

    slow, other, receiver = cluster.sender(SHAPE, **path), cluster.sender(SHAPE, **path), cluster.side()
    receiver.run(start)
    slow.run(delay_from_the_token_on)
    begin(slow, receiver, "a", 1, SOURCE, DESTINATION, 30, first_token=pdfsm.LATER)
    until(receiver.is_intact)
    slow.set_first_token("a", pdfsm.FirstToken(111))
    until(lambda: slow.run(lambda host: len(host.delayed))[0])
    receiver.abort("a")
    endings("a", receiver)
    done = transfer(other, receiver, "b", 1, first_token=pdfsm.FirstToken(222))
    slow.run(lambda host: host.deliver())
    sent = slow.run(lambda host: next(iter(planted.manager(host).peers.values())).sent)[0]
    until(
        lambda: (
            receiver.run(lambda host: next(iter(planted.manager(host).peers.values())).received)[0] >= sent
        )
    )
    assert receiver.poll() == [] and done.first_token.id == 222
    assert receiver.run(lambda host: host.metadata.read([0])[0].id) == [222]
