"""Faults that a test plants inside a rank's process, and probes that look inside it. Most take the `Host`."""

import gc
import itertools
import os
import threading
import time
from pathlib import Path

import msgspec

from pdfsm.kernels.host_copy import host_bytes
from pdfsm.net.channel import Channel
from pdfsm.runtime import group_sync
from pdfsm.transports.base import Connection, Handle, TransportError
from pdfsm.transports.mooncake import paths as mooncake
from pdfsm.wire import codec
from pdfsm.wire.messages import TransferFailed
from tests.cluster import until

HOLD, FAIL = "hold", "fail"


def executor(host):
    return host.endpoint._progress.executor


def manager(host):
    return host.endpoint._manager


class Valve:
    """Stands between a sender and its real transport, past the last point where pdfsm can revoke a write.

    A write with a part of a request in `faults` is kept back. With FAIL it is reported as in doubt meanwhile.
    """

    def __init__(self, faults, lock):
        self.faults, self.lock, self.kept, self.is_open = faults, lock, [], False
        self.requests = []
        """Those of the write that is being submitted."""

    def submit(self):
        """Hands the kept writes to the transport, whatever has become of their requests."""
        with self.lock:
            return all([late.advance() for late in self.kept])  # noqa: C419

    def release(self):
        """Returns, for each kept write, whether the transport says that it landed."""
        self.faults = {}
        until(self.submit)
        kept, self.kept = self.kept, []
        return [late.status == "done" for late in kept]

    def let_go(self):
        """Submits the kept writes, and no longer keeps their connections from closing."""
        self.submit()
        while self.kept:
            self.kept.pop().connection.late.clear()

    def open(self):
        """The sender itself goes on with the kept writes."""
        self.faults, self.is_open = {}, True


class _LateWrite(Handle):
    poll_interval_s = 0.002

    def __init__(self, connection, plan, fault):
        self.connection, self.plan, self.requests = connection, plan, connection.valve.requests
        self.real, self.status, self.error = None, "pending", "the planted error" if fault == FAIL else ""

    def advance(self):
        if self.status == "pending":
            try:
                self.real = self.real or self.connection.real.submit(self.plan)
            except TransportError as error:
                self.status, self.error = "failed", self.error or str(error)
                return True
            self.status = self.real.poll()
            self.error = self.error or self.real.error
        return self.status != "pending"

    def poll(self):
        if self.connection.valve.is_open:
            self.advance()
        return "in_doubt" if self.error else self.status

    def cancel(self):
        self.error = "the write was given up"


class _ValveConnection(Connection):
    def __init__(self, valve, real):
        self.valve, self.real, self.late = valve, real, []
        self.addresses, self.sizes = real.addresses, real.sizes

    def submit(self, plan):
        faults = [self.valve.faults[each] for each in self.valve.requests if each in self.valve.faults]
        if not faults:
            return self.real.submit(plan)
        self.late.append(_LateWrite(self, plan, faults[0]))
        self.valve.kept.append(self.late[-1])
        return self.late[-1]

    def close(self):
        """Closing does not stop a write that is on its way."""
        if all(late.status != "pending" for late in self.late):
            self.real.close()


def wrap_connections(host, wrap):
    """From now on `wrap(connect, descriptor)` makes the endpoint's connections, on every path."""
    for transport in executor(host).transports.values():
        transport.connect = lambda descriptor, real=transport.connect: wrap(real, descriptor)


def fit_valve(side, **faults):
    """Call after the side's start, and before its first write."""

    def fit(host):
        host.valve = valve = Valve(faults, host.endpoint._progress.lock)
        real = executor(host)._start

        def start(job, remote):
            valve.requests = [request.id for request, _ in job.owner.members]
            real(job, remote)

        executor(host)._start = start
        wrap_connections(host, lambda connect, descriptor: _ValveConnection(valve, connect(descriptor)))

    side.run(fit)
    return side


def delay_connects(host):
    """New connections wait for `host.may_connect`. `host.connecting` counts those that wait or connect."""
    host.may_connect, host.connecting = threading.Event(), 0

    def delayed(connect, descriptor):
        host.connecting += 1
        assert host.may_connect.wait(60)
        try:
            return connect(descriptor)
        finally:
            host.connecting -= 1

    wrap_connections(host, delayed)


def raise_once(side, owner, name, when=lambda *_: True, error=None):
    def plant(host):
        real, calls = getattr(owner, name), itertools.count()

        def faulty(*args, **kwargs):
            if when(*args) and not next(calls):
                raise error or RuntimeError("the planted bug")
            return real(*args, **kwargs)

        setattr(owner, name, faulty)

    side.run(plant)


def await_kept_write(side, request_id):
    def is_kept(host):
        return any(request_id in late.requests for late in host.valve.kept)

    until(lambda: all(side.run(is_kept)))


def release(side):
    return [landed for rank in side.run(lambda host: host.valve.release()) for landed in rank]


def disable_the_fence(host):
    """For the controls, which show that a test would notice the late write."""
    host.unfenced = []
    mooncake._Registration.fence = lambda registration: host.unfenced.append(registration)


def trust_errors(host):
    """For the controls: takes a failed write for one that has stopped."""
    real = manager(host)._hear

    def hear(link, message):
        failed = isinstance(message, TransferFailed)
        real(link, msgspec.structs.replace(message, in_doubt=False) if failed else message)

    manager(host)._hear = hear


def take_the_socket_doorbell(host):
    group_sync.machine = lambda: f"machine {host.rank}"


def lose_messages(side, kind):
    """From now on the side's connections swallow every envelope that holds such a message."""

    def plant(host):
        real, host.lost = Channel.send, 0

        def send(channel, link, address, parts):
            if any(isinstance(each, kind) for each in codec.decode(parts, None).messages):
                host.lost += 1
                return True
            return real(channel, link, address, parts)

        Channel.send, host.stop_losing = send, lambda: setattr(Channel, "send", real)

    side.run(plant)


def freeze(side):
    """Returns once every thread has stopped, which is a little after the signal."""
    side.freeze()
    for rank in side.ranks:
        tasks = Path(f"/proc/{rank.process.pid}/task")
        until(lambda tasks=tasks: all(_is_stopped(task) for task in tasks.iterdir()))


def _is_stopped(task):
    try:
        return (task / "stat").read_text().rpartition(") ")[2][0] == "T"
    except OSError:
        return True


def registrations(host):
    """Where peers may write now."""
    with host.endpoint._progress.lock:
        return [each.info for each in manager(host).queue.buffers.values() if each.info]


def ring_sum(host):
    """Changes when something lands in the receiver's ring."""
    (info,) = registrations(host)
    address = executor(host).registrations[info.path].address
    return int(host_bytes(address, min(info.size_bytes, 64 << 20)).view("u8").sum())


def leftovers(host):
    """What an idle endpoint must have none of."""
    endpoint, core, driver = host.endpoint, manager(host), manager(host).driver
    with endpoint._progress.lock:
        counts = {
            "requests": len(endpoint._live) + len(driver.voters) + len(driver.tally.entries),
            "sessions": sum(len(peer.sessions) for peer in core.peers.values()),
            "jobs": len(executor(host).running),
        }
        if core.IS_SENDER:
            staged = executor(host).transports.get("staged")
            counts["ring bytes"] = staged and staged.ring.used_bytes
            counts["waiting jobs"] = sum(
                len(c.waiting) for p in core.peers.values() for c in p.connections.live
            )
        else:
            buffers = core.queue.buffers.values()
            counts["transfers"] = sum(len(peer.transfers) for peer in core.peers.values())
            counts["exposed transfers"] = sum(len(each.exposed) for each in buffers)
            counts["ring bytes"] = sum(each.ring.used_bytes for each in buffers if each.ring)
            counts["rooms"] = len(core.senders.rooms)
    return {name: count for name, count in counts.items() if count}


def await_idle(*sides):
    try:
        until(lambda: not any(any(side.run(leftovers)) for side in sides), *sides)
    except AssertionError as error:
        error.add_note(f"left over: {[side.run(leftovers) for side in sides]}")
        raise


def footprint(_host=None):
    """Threads, native ones too, and descriptors."""
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def await_footprint(side, limits):
    def excess():
        pairs = zip(side.run(footprint), limits, strict=True)
        return [(now, limit) for now, limit in pairs if now[0] > limit[0] or now[1] > limit[1]]

    try:
        until(lambda: not excess())
    except AssertionError as error:
        error.add_note(f"(threads, descriptors) and their limits: {excess()}")
        raise


def poll_for(duration_s, *sides):
    deadline = time.monotonic() + duration_s
    until(lambda: time.monotonic() > deadline, *sides)
