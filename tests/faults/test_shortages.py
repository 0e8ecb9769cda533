"""Memory, threads or descriptors run out. That fails a start or a request, and never an open endpoint."""

import itertools
import mmap
import os
import resource
import threading

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.layout import planner
from pdfsm.transports import shm
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.tcp import handshake
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.conftest import path_name
from tests.faults import planted
from tests.faults.crowd import Crowd
from tests.faults.planted import FAIL, await_idle, fit_valve, raise_once
from tests.faults.test_mooncake_engine import descriptors_left
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
SMALL = {"staging_bytes": 1 << 20, "drain_timeout_s": 0.2}
NO_MEMORY = OSError(12, "the planted shortage")
ALLOCATIONS = [(os, "memfd_create"), (os, "eventfd"), (threading.Thread, "start")]


def fail_allocation(host, index):
    """The main thread's allocation with that number fails. `host.allocations` lists those asked for."""

    def counted(name):
        if threading.current_thread() is threading.main_thread():
            host.allocations.append(name)
            if len(host.allocations) - 1 == host.failing:
                raise RuntimeError("the planted shortage") if name == "start" else OSError(*NO_MEMORY.args)

    class CountedMap(mmap.mmap):
        def __new__(cls, *args, **kwargs):
            counted("mmap")
            return super().__new__(cls, *args, **kwargs)

    if not hasattr(host, "failing"):
        mmap.mmap = CountedMap
        for owner, name in ALLOCATIONS:
            real = getattr(owner, name)
            setattr(owner, name, lambda *args, name=name, real=real: counted(name) or real(*args))
    host.allocations, host.failing = [], index


@pytest.mark.parametrize("kind", ["KVSender", "KVReceiver"])
def test_each_allocation_of_a_start_may_fail_and_leaves_nothing(cluster, transport, kind):
    def start(host):
        try:
            host.start(kind, SHAPE, config, {})
        except (OSError, RuntimeError, TransportError) as error:
            return str(error)
        return ""

    side = cluster.side().start(kind, SHAPE, **transport, **SMALL)
    config = transport | SMALL | {"port": side.port or 0}
    side.close()
    side.run(lambda host: vars(host).update(endpoint=None))
    before = side.run(planted.footprint)
    for index in itertools.count():
        side.run(lambda host, index=index: fail_allocation(host, index))
        if not (error := side.run(start)[0]):
            break
        assert "the planted shortage" in error
        planted.await_footprint(side, before)
    (allocations,) = side.run(lambda host: host.allocations)
    assert len(allocations) == index > 3, "no failure was passed over"
    assert "mmap" in allocations or (kind, config["transport"]) == ("KVSender", "local")
    side.run(lambda host: fail_allocation(host, None))
    if kind == "KVSender":
        transfer(side, cluster.receiver(SHAPE, **transport))
    else:
        transfer(cluster.sender(SHAPE, **transport), side)


@pytest.mark.parametrize("kind", ["KVSender", "KVReceiver"])
def test_a_start_with_too_few_descriptors_raises_and_leaves_nothing(cluster, kind):
    def start(host, count):
        with descriptors_left(count):
            try:
                host.start(kind, SHAPE, config, {})
            except Exception as error:
                return repr(error)
        return ""

    config = SMALL | {"transport": "local", "port": 0}
    side = cluster.side().start(kind, SHAPE, **config)
    side.close()
    side.run(lambda host: vars(host).update(endpoint=None))
    side.run(lambda host: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    before = side.run(planted.footprint)
    for count in itertools.count():
        if not (error := side.run(lambda host, count=count: start(host, count))[0]):
            break
        assert "too many open files" in error.lower(), count
        planted.await_footprint(side, before)
    assert count > 3


def test_no_ring_is_allocated_while_serving(cluster, path):
    def forbid(host):
        class PeersMemory(mmap.mmap):
            def __new__(cls, descriptor, *args, **kwargs):
                assert descriptor != -1
                return super().__new__(cls, descriptor, *args, **kwargs)

        mmap.mmap, os.memfd_create = PeersMemory, None

    sides = cluster.sender(SHAPE, **path), cluster.receiver(SHAPE, **path)
    for side in sides:
        side.run(forbid)
    transfer(*sides)


def assert_fails_alone(sender, receiver):
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    for ending in endings("r", sender, receiver):
        assert ending.reason is Reason.TRANSPORT_ERROR and "the planted shortage" in ending.detail
    receiver.snapshot()
    planted.poll_for(0.1, receiver)  # A path that did not open rests for a moment.
    transfer(sender, receiver, "after", 2)
    assert sender.stats()[0].healthy and receiver.stats()[0].healthy


@pytest.mark.parametrize("short", [0, 1], ids=["sender", "receiver"])
def test_a_plan_that_finds_no_memory_fails_alone(cluster, transport, short):
    sides = cluster.sender(SHAPE, **transport, **SMALL), cluster.receiver(SHAPE, **transport, **SMALL)
    raise_once(sides[short], planner, "plan_all", error=MemoryError("the planted shortage"))
    assert_fails_alone(*sides)
    await_idle(*sides)


def opening(path):
    """What a sender calls to reach a peer's memory, and a receiver to open its own."""
    if path["transport"] == "tcp":
        return handshake.Key, "__init__"
    return (shm, "Block") if path["transport"] == "local" else (mooncake_engine.Engine, "_start")


def test_a_connection_that_finds_no_memory_fails_alone(cluster, path):
    sender, receiver = cluster.sender(SHAPE, **path, **SMALL), cluster.receiver(SHAPE, **path, **SMALL)
    raise_once(sender, *opening(path), error=NO_MEMORY)
    if path_name(path).endswith("direct"):  # The staged path is left.
        transfer(sender, receiver)
        assert all("the planted shortage" in each.why for each in receiver.transports()[0].values())
    else:
        assert_fails_alone(sender, receiver)
    await_idle(sender, receiver)


def test_memory_that_cannot_be_opened_again_after_a_fence_is_tried_once_more(cluster, path):
    def state(host):
        (buffer,) = planted.manager(host).queue.buffers.values()
        return buffer.state

    sender = fit_valve(cluster.sender(SHAPE, **path, **SMALL), r=FAIL)
    receiver = cluster.receiver(SHAPE, **path, **SMALL)
    raise_once(receiver, *opening(path), error=NO_MEMORY)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    endings("r", sender, receiver)
    until(lambda: receiver.run(state) == ["Idle"])
    receiver.snapshot()
    transfer(sender, receiver, "after", 2)
    assert receiver.stats()[0].healthy


@pytest.mark.mooncake
def test_22_receivers_exhaust_a_limit_of_256_descriptors(cluster):
    def limit(host):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    config = SMALL | {"transport": "mooncake"}
    sender, crowd = cluster.sender(SHAPE, **config), Crowd(cluster, SHAPE, 22, **config)
    sender.run(limit)
    sender.run(lambda host: setattr(host, "files", [os.dup(0) for _ in range(64)]))
    first = crowd.begin(sender, "first", 100, 30, range(2))
    crowd.succeed(sender, first)

    def note_endings(host):
        events = [event for member in host.members for event in member.poll()]
        host.endings |= {each.request_id: each for each in events if not isinstance(each, pdfsm.Bootstrapped)}
        return all(name in host.endings for name in names) and [host.endings[name] for name in names]

    names = crowd.begin(sender, "r", 200, 30)
    outcomes = until(lambda: crowd.side.run(note_endings)[0], sender)
    failures = [each for each in outcomes if isinstance(each, pdfsm.Failed)]
    assert failures and {each.reason for each in failures} == {Reason.LIMIT_EXCEEDED}
    for each in failures:
        assert "limit of 256 open files" in each.detail
        sender.abort(each.request_id)  # A peer that is refused never gets to claim.
    until(lambda: all(map(sender.final, names)), sender)
    assert sender.stats()[0].healthy
    crowd.succeed(sender, crowd.begin(sender, "known", 300, 30, range(2)))
    refused = int(failures[-1].request_id[1:])
    crowd.side.run(lambda host: [each.close() for n, each in enumerate(host.members) if n != refused])
    until(lambda: sender.stats()[0].peers <= 1)
    until(lambda: sender.run(lambda host: len(planted.executor(host).tasks)) == [0])
    crowd.succeed(sender, crowd.begin(sender, "again", 400, 30, [refused]))
    await_idle(sender)
