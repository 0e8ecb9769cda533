"""Frozen and restarted peers and delayed packets, over real verbs."""

import ctypes
import mmap
import os
import signal
import subprocess
import time

import numpy as np
import pytest

import pdfsm
from pdfsm.layout.plan import contiguous
from pdfsm.transports.mooncake import rdma as mooncake_rdma
from pdfsm.transports.mooncake.engine import Site
from pdfsm.transports.mooncake.paths import MooncakeTransport
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.rdma import soft_roce
from tests.rdma.soft_roce import packets_held, start_receiver, start_sender

pytestmark = soft_roce.IN_THE_GUEST
SOURCE, DESTINATION = shuffled_pair(1)
ADDRESS = 1 << 44
PATHS = ["staged", "direct"]


def connected_pair(cluster, path, **config):
    sender = start_sender(cluster.side())
    receiver = start_receiver(cluster.side(), mooncake_path=path, **config)
    transfer(sender, receiver, "first", 9)
    return sender, receiver


def freeze_in_mid_write(sender, receiver, has_sent):
    begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 32)
    until(has_sent)
    planted.freeze(sender)


@pytest.mark.parametrize("protected", [True, False], ids=["pdfsm", "control"])
def test_delayed_packets_do_not_pass_the_fence(cluster, protected):
    sender, receiver = connected_pair(cluster, "direct", drain_timeout_s=1)
    receiver.run(soft_roce.watch_the_gil if protected else planted.disable_the_fence)
    with packets_held(then="delivered") as has_sent:
        freeze_in_mid_write(sender, receiver, has_sent)
        receiver.abort("a")
        assert endings("a", receiver)[0].reason is pdfsm.FailureReason.ABORTED
        until(lambda: all(receiver.run(planted.registrations)))
        if protected:
            print(f"the fence held the GIL for at most {soft_roce.longest_stall_s(receiver):.2f} s")
        receiver.snapshot()
    assert receiver.is_intact() == protected
    if protected:
        # The memory is registered again, and the sender wakes up to retry.
        sender.thaw()
        assert isinstance(endings("a", sender)[0], pdfsm.Failed)
        assert receiver.is_intact()
        transfer(sender, receiver, "c", 3)


def test_delayed_packets_do_not_spoil_the_ring(cluster):
    sender, receiver = connected_pair(cluster, "staged", drain_timeout_s=600)
    other = start_sender(cluster.side(), rdma_device="rxe1")  # It needs no cable.
    with packets_held(then="delivered") as has_sent:
        freeze_in_mid_write(sender, receiver, has_sent)
        receiver.abort("a")
        endings("a", receiver)
        receiver.snapshot()
        begin(other, receiver, "b", 2, SOURCE, DESTINATION, 32)
        succeed("b", other, receiver)
        before = receiver.run(planted.ring_sum)
    assert receiver.run(planted.ring_sum) != before and receiver.is_intact()


@pytest.mark.parametrize("protected", [True, False], ids=["pdfsm", "control"])
def test_a_retried_write_does_not_land_in_a_receiver_that_took_the_old_port_and_address(cluster, protected):
    def start_with_one_port_and_address(host):
        os.environ["MC_MIN_RPC_PORT"] = os.environ["MC_MAX_RPC_PORT"] = "18000"
        address, size_bytes, flags = ADDRESS, 1 << 20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        place = ctypes.CDLL(None).mmap
        place.restype, rights = ctypes.c_void_p, mmap.PROT_READ | mmap.PROT_WRITE
        assert place(ctypes.c_void_p(address), size_bytes, rights, flags, -1, 0) == address
        host.memory = np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))
        regions = [(address, size_bytes)]
        host.registration = MooncakeTransport(Site(), "rxe1", regions).register()
        return host.registration.descriptor

    def connect(host):
        host.source = np.full(1 << 20, 7, np.uint8)
        host.writer = mooncake_rdma.RdmaWriter(Site(), "rxe0", None)
        host.writer.engine.register([(host.source.ctypes.data, len(host.source))])
        host.connection = host.writer.connect(old)
        if not protected:
            host.connection.relay.alias = old.name

    def write(host):
        host.handle = host.connection.submit([contiguous(host.source.ctypes.data, ADDRESS, 1 << 20)])
        return host.handle.poll()

    def outcome():
        return until(
            lambda: (status := sender.run(lambda host: host.handle.poll())[0]) != "pending" and status
        )

    sender, first, second = cluster.side(), cluster.side(), cluster.side()
    (old,) = first.run(start_with_one_port_and_address)
    sender.run(connect)
    assert sender.run(write) == ["pending"] and outcome() == "done"
    with packets_held(then="lost") as has_sent:
        sender.run(write)
        until(has_sent)
        planted.freeze(sender)
        first.kill()
        (new,) = second.run(start_with_one_port_and_address)
    assert (new.name, new.addresses) == (old.name, old.addresses)
    sender.thaw()
    assert outcome() == ("in_doubt" if protected else "done")
    assert second.run(lambda host: int(host.memory.sum())) == [0 if protected else 7 << 20]
    if protected:
        assert "another engine has taken its port" in sender.run(lambda host: host.handle.error)[0]
        with pytest.raises(Exception, match="another engine has taken its port"):
            sender.run(lambda host: host.writer.connect(old))
        sender.run(lambda host: setattr(host, "connection", host.writer.connect(new)))
        assert sender.run(write) == ["pending"] and outcome() == "done"


@pytest.mark.parametrize("path", PATHS)
def test_closing_in_mid_write_does_not_stall_the_host(cluster, path):
    sender, receiver = connected_pair(cluster, path)
    with packets_held(then="lost") as has_sent:
        begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 1024)
        until(has_sent)
        sender.run(soft_roce.watch_the_gil)
        start = time.monotonic()
        ((*_, event),) = sender.close()
        took_s = time.monotonic() - start
        assert event.reason is pdfsm.FailureReason.CLOSED
        until(lambda: not soft_roce.registered())
        stall_s = soft_roce.longest_stall_s(sender)
    print(f"close() took {took_s:.2f} s, and the GIL was held for at most {stall_s:.2f} s")
    assert stall_s < 3  # Mooncake's destructor holds it for 10 s.
    assert isinstance(endings("a", receiver)[0], pdfsm.Failed)


def test_first_contact_with_a_frozen_receiver_delays_no_other(cluster):
    sender, healthy = connected_pair(cluster, "direct")
    frozen, newcomer = start_receiver(cluster.side()), start_receiver(cluster.side())
    sender.run(planted.delay_connects)
    begin(sender, frozen, "a", 1, SOURCE, DESTINATION, 32)
    until(lambda: sender.run(lambda host: host.connecting) == [1])
    planted.freeze(frozen)
    sender.run(lambda host: host.may_connect.set())
    for room, receiver in enumerate([healthy, newcomer], 2):
        begin(sender, receiver, str(room), room, SOURCE[8:], DESTINATION, 32)
        succeed(str(room), sender, receiver)
    assert sender.run(lambda host: host.connecting) == [1]
    frozen.thaw()
    succeed("a", sender, frozen)


def test_a_receiver_that_freezes_just_before_its_queues_are_joined_fails_alone(cluster):
    def stop_it_after_first_contact(host):
        def connect_and_stop(connect, descriptor):
            connection = connect(descriptor)
            os.kill(victim, signal.SIGSTOP)
            time.sleep(0.5)
            return connection

        planted.wrap_connections(host, connect_and_stop)

    sender, healthy = connected_pair(cluster, "direct")
    frozen = start_receiver(cluster.side())
    victim = frozen.ranks[0].process.pid
    sender.run(stop_it_after_first_contact)
    begin(sender, frozen, "a", 1, SOURCE, DESTINATION, 32)
    until(lambda: any(step.signal == "written" for step in sender.story("a")[0].steps))
    begin(sender, healthy, "b", 2, SOURCE[8:], DESTINATION, 32)
    succeed("b", sender, healthy)
    frozen.thaw()
    for ending in endings("a", sender, frozen):
        assert "handshake" in ending.detail and "timed out" in ending.detail


@pytest.mark.parametrize("path", PATHS)
def test_a_cut_cable_fails_the_request_and_the_next_one_works(cluster, path):
    sender, receiver = connected_pair(cluster, path, drain_timeout_s=1)
    with packets_held(then="lost"):
        begin(sender, receiver, "a", 1, SOURCE, DESTINATION, 32)
        assert {each.reason for each in endings("a", sender, receiver)} == {
            pdfsm.FailureReason.TRANSPORT_ERROR
        }
    receiver.snapshot()
    transfer(sender, receiver, "b", 2)


@pytest.mark.parametrize("cable", ["whole", "cut"])
def test_the_queue_pairs_of_a_receiver_that_left_are_freed(cluster, cable):
    def queue_pairs():
        listing = subprocess.run(
            ["rdma", "resource", "show", "qp"], capture_output=True, text=True, check=True
        )
        return sum("rxe0" in line and " RC " in line for line in listing.stdout.splitlines())

    sender, staying = connected_pair(cluster, "direct")
    before, leaving = queue_pairs(), start_receiver(cluster.side())
    transfer(sender, leaving, "a", 1)
    assert queue_pairs() > before > 0
    if cable == "cut":
        with packets_held(then="lost"):
            begin(sender, leaving, "b", 2, SOURCE, DESTINATION, 32)
            endings("b", sender)
    leaving.kill()
    until(lambda: sender.stats()[0].peers == 1 and queue_pairs() == before, sender)
    transfer(sender, staying, "c", 3)
