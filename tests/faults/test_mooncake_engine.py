"""Engines start while the host serves, so they must leave its environment, sockets and process alone."""

import contextlib
import os
import resource
import socket
import sys
import time

import pytest
import torch

from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake import paths as mooncake
from pdfsm.transports.mooncake import ports as mooncake_ports
from pdfsm.transports.mooncake.engine import Engine, Site
from tests.cluster import transfer, until
from tests.conftest import PATHS
from tests.faults import planted
from tests.pools import attention

pytestmark = pytest.mark.mooncake
SHAPE, SIZE_BYTES = attention(), 8 << 20


def watch_the_environment(host):
    host.changes = []
    sys.addaudithook(lambda event, args: event in ("os.putenv", "os.unsetenv") and host.changes.append(args))


def test_the_environment_does_not_change_while_serving(cluster):
    sides = cluster.sender(SHAPE, transport="mooncake"), cluster.receiver(SHAPE, transport="mooncake")
    for side in sides:
        side.run(watch_the_environment)
    transfer(*sides)
    assert [side.run(lambda host: host.changes) for side in sides] == [[[]], [[]]]


def test_a_load_that_fails_leaves_the_environment_as_it_was(cluster):
    def load(host):
        for name in [name for name in os.environ if name.startswith("MC_")]:
            del os.environ[name]
        before, sys.modules["mooncake"] = dict(os.environ), None
        with pytest.raises(TransportError, match="not installed"):
            mooncake_engine.load(ipv6=True)
        assert dict(os.environ) == before

    cluster.side().run(load)


def test_an_engine_that_does_not_take_tcp_is_refused(cluster):
    def start(host):
        os.environ["MC_FORCE_HCA"] = "1"
        with pytest.raises(TransportError, match=r"did not (start|take TCP)"):
            Engine(Site(), None)
        os.environ["MC_FORCE_TCP"] = "1"
        Engine(Site(), None).destroy()

    cluster.side().run(start)


def listen(host):
    host.engine, host.memory = Engine(Site(), None, True), torch.zeros(SIZE_BYTES, dtype=torch.uint8)
    host.engine.register([(host.memory.data_ptr(), SIZE_BYTES)])
    return host.engine.name, host.memory.data_ptr()


@contextlib.contextmanager
def descriptors_left(count):
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.eventfd(0))
    for _ in range(count):
        os.close(held.pop())
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)


def test_a_lack_of_descriptors_raises_and_leaks_nothing(cluster):
    ((target, address),) = cluster.side().run(listen)

    def starve(host):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A live engine logs every accept() that fails.
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        Engine(Site(), None).destroy()
        before, outcomes = planted.footprint()[1], []
        for count in (*range(8), 32):
            with descriptors_left(count):
                try:
                    Engine(Site(), None).destroy()
                    outcomes.append("started")
                except TransportError as error:
                    outcomes.append("refused" if "too many open files" in str(error) else str(error))
        engine, source = Engine(Site(), None), torch.ones(8)
        with descriptors_left(0), pytest.raises(TransportError, match="cannot reach"):
            engine.connect(target)
        engine.connect(target)
        with descriptors_left(0):
            number = engine.native.transfer_submit_write(target, source.data_ptr(), address, 8)
            assert until(lambda: engine.native.transfer_check_status(number)) == -1
            engine.destroy()
        return outcomes, planted.footprint()[1] - before

    assert cluster.side().run(starve) == [(["refused"] * 8 + ["started"], 0)]


def test_the_host_s_listeners_are_not_touched(cluster):
    """The host starts its own engine at the worst moment: between ours and the search for our sockets."""

    def start(host):
        module = mooncake_engine.load()
        real, theirs = module.TransferEngine, module.TransferEngine()

        class Raced(real):
            def initialize(self, *args):
                return real.initialize(self, *args) or theirs.initialize(*args)

        module.TransferEngine = Raced
        engine = Engine(Site(), None)
        descriptor = mooncake_ports.listeners(mooncake_ports.descriptors())[theirs.get_rpc_port()]
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            timeout = listener.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)
            engine.destroy()
            assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16) == timeout
        module.TransferEngine = real
        Engine(Site(), None).connect(f"127.0.0.1:{theirs.get_rpc_port()}")

    cluster.side().run(start)


@pytest.mark.parametrize("fault", ["freeze", "kill", "destroy"])
def test_after_connect_a_submit_returns_whatever_becomes_of_the_peer(cluster, fault):
    """A first contact with the frozen peer would return 0, after a minute."""
    peer, writer = cluster.side(), cluster.side()
    ((target, address),) = peer.run(listen)
    writer.run(listen)
    writer.run(lambda host: host.engine.connect(target))
    if fault == "destroy":
        peer.run(lambda host: host.engine.destroy())
    else:
        planted.freeze(peer) if fault == "freeze" else peer.kill()

    def submit(host):
        native = host.engine.native
        host.number = native.transfer_submit_write(
            target, host.memory.fill_(7).data_ptr(), address, SIZE_BYTES
        )
        assert host.number

    def status():
        return writer.run(lambda host: host.engine.native.transfer_check_status(host.number))[0]

    writer.run(submit)
    if fault == "freeze":
        time.sleep(0.1)
        assert status() == 0
        peer.thaw()
        assert until(status) == 1 and peer.run(lambda host: bool((host.memory == 7).all())) == [True]
    else:
        assert until(status) == -1
        with pytest.raises(TransportError, match=f"cannot reach {target}"):
            writer.run(lambda host: Engine(Site(), None).connect(target))


def test_progress_shows_long_before_many_short_runs_have_all_been_written(cluster):
    """Each run takes about 100 us, and a receiver sees progress only when a transfer ends."""

    def note_runs(host):
        real, host.runs = mooncake.descriptors, []
        mooncake.descriptors = lambda plan: host.runs.append(len(real(plan)[0])) or real(plan)

    shape = attention(layers=1, page_size=1, pages=3000, heads=1, dim=128)
    sides = [each(shape, **PATHS["direct"]) for each in (cluster.sender, cluster.receiver)]
    sides[0].run(note_runs)
    transfer(*sides, num_tokens=3000, pages=3000)
    (runs,) = sides[0].run(lambda host: host.runs)
    assert sum(runs) > 5900 and max(runs) <= 1024


def test_an_engine_that_was_reached_while_it_started_is_replaced(cluster):
    def start(host):
        def visit_and_confine(engine, listener, about, opened):
            if not visitors:
                visitors.append(socket.create_connection(("127.0.0.1", about["tcp_data_port"]), 30))
                until(lambda: [*mooncake_ports.descriptors().values()].count(about["tcp_data_port"]) == 2)
            confine(engine, listener, about, opened)

        visitors, confine, Engine._confine_tcp = [], Engine._confine_tcp, visit_and_confine
        host.engine = Engine(Site(), None, receives=True)
        return visitors[0].recv(1)

    assert cluster.side().run(start) == [b""]


def test_the_data_port_does_not_block_if_the_engine_s_thread_starts_late(cluster):
    def start(host):
        def confine_early(engine, listener, about, opened):
            data[:] = filter(None, [mooncake_ports.listeners(opened).get(about["tcp_data_port"])])
            for each in data:
                until(lambda each=each: not os.get_blocking(each))
                os.set_blocking(each, True)  # As it is until that thread has begun.
            confine(engine, listener, about, opened)

        data, confine, Engine._confine_tcp = [], Engine._confine_tcp, confine_early
        host.engine = Engine(Site(), None, receives=True)
        return os.get_blocking(data[-1])

    assert cluster.side().run(start) == [False]
