"""Faults that a test plants inside a rank's process, and probes that look inside it. Most take the `Host`."""

import gc
import os
import threading
import time
from pathlib import Path

from pdfsm.kernels.host_copy import host_bytes
from pdfsm.net.channel import Channel
from pdfsm.protocol.intake import Intake
from pdfsm.runtime import assembly
from pdfsm.transport import local, mooncake
from pdfsm.transport.memory import TransportError
from pdfsm.wire import codec
from tests.cluster import until

HOLD, FAIL = "hold", "fail"


class Valve:
    """Stands between a sender and its real transport, past the last point where pdfsm can revoke a write.

    A write of a request in `faults` is kept back. With FAIL it is reported as failed meanwhile.
    """

    def __init__(self, faults):
        self.faults, self.kept, self.is_open = faults, [], False

    def submit(self):
        """Hands the kept writes to the transport, whatever has become of their requests."""
        for late in self.kept:
            late.advance()

    def release(self):
        """Returns, for each kept write, whether the transport says that it landed."""
        self.faults = {}
        until(lambda: all([late.advance() for late in self.kept]))  # noqa: C419
        kept, self.kept = self.kept, []
        return [late.error is None for late in kept]

    def let_go(self):
        """Submits the kept writes, and no longer keeps their writers from closing."""
        self.submit()
        while self.kept:
            self.kept.pop().writer.late.clear()

    def open(self):
        """The sender's own threads go on with the kept writes."""
        self.faults, self.is_open = {}, True


class _LateWrite:
    def __init__(self, writer, write):
        self.writer, self.write = writer, write
        self.progress, self.ended, self.error = None, False, None

    def advance(self):
        with self.writer.lock:
            if not self.ended:
                try:
                    self.progress = self.progress or self.writer.real.start(self.write)
                    self.ended = bool(self.progress and self.progress())
                except TransportError as error:
                    self.ended, self.error = True, error
        return self.ended


class _Writer:
    def __init__(self, valve, real):
        self.valve, self.real, self.lock, self.late = valve, real, threading.Lock(), []

    def start(self, write):
        fault = self.valve.faults.get(write.leg[0].id)
        if fault is None:
            with self.lock:
                return self.real.start(write)
        late, write.clean = _LateWrite(self, write), False
        self.late.append(late)
        self.valve.kept.append(late)

        def progress():
            if self.valve.is_open:
                late.advance()
            if fault == FAIL or late.error:
                raise late.error or TransportError("the planted error")
            return late.ended

        return progress

    def close(self):
        """Closing does not stop a write that is on its way."""
        if all(late.ended for late in self.late):
            self.real.close()


def fit_valve(side, **faults):
    """Call before the side's first write."""

    def fit(host):
        host.valve = valve = Valve(faults)
        for transport in (local.LocalTransport, mooncake.MooncakeTransport):
            transport.open_writer = lambda self, landing, real=transport.open_writer: _Writer(
                valve, real(self, landing)
            )

    side.run(fit)
    return side


def await_kept_write(side, request_id):
    def is_kept(host):
        return any(late.write.leg[0].id == request_id for late in host.valve.kept)

    until(lambda: all(side.run(is_kept)))


def release(side):
    return [landed for rank in side.run(lambda host: host.valve.release()) for landed in rank]


def disable_the_fence(host):
    """For the controls, which show that a test would notice the late write."""
    host.undestroyed = []
    mooncake._Landing.destroy = lambda landing: host.undestroyed.append(landing)


def trust_errors(host):
    """For the controls: takes a failed write for one that has stopped."""
    Intake._retire = Intake.release


def take_the_gloo_doorbell(host):
    assembly.machine = lambda: f"machine {host.rank}"


def lose_messages(side, kind):
    """From now on the side's connections swallow every envelope that holds such a message."""

    def plant(host):
        real, host.lost = Channel.send, 0

        def send(channel, link, address, parts):
            if any(isinstance(each, kind) for each in codec.decode(parts, None)[0].messages):
                host.lost += 1
                return True
            return real(channel, link, address, parts)

        Channel.send = send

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


def landings(host):
    """Where peers may write now."""
    with host.endpoint._loop.lock:
        inlets = host.endpoint._node.intake.inlets.values()
        return [inlet.opened.register for inlet in inlets if inlet.opened]


def ring_sum(host):
    """Changes when something lands in the receiver's ring."""
    (inlet,) = host.endpoint._node.intake.inlets.values()
    size_bytes = min(inlet.ring.size_bytes, 64 << 20)
    return int(host_bytes(inlet.opened.handle.ring.address, size_bytes).view("u8").sum())


def leftovers(host):
    """What an idle endpoint must have none of."""
    endpoint, node = host.endpoint, host.endpoint._node
    with endpoint._loop.lock:
        counts = {
            "requests": len(endpoint._live) + len(node.driver.voters) + len(node.driver.tally.entries),
            "legs": sum(len(peer.legs) for peer in node.peers.values()),
        }
        if node.IS_SENDER:
            counts["ring bytes"] = endpoint._loop._world._mover.transports["mooncake"]._slots.used_bytes
        else:
            inlets = node.intake.inlets.values()
            counts["pieces"] = sum(len(inlet.pieces) for inlet in inlets)
            counts["ring bytes"] = sum(inlet.ring.used_bytes for inlet in inlets if inlet.ring)
            counts["rooms"] = len(node.rooms)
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
