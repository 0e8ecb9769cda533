"""A transport and a copier that move nothing, and note every address that lies out of bounds."""

import numpy as np

from pdfsm.transports.base import Connection, Handle, Registration, Transport
from pdfsm.wire.messages import Caps, Descriptor

RING_BASE, RING_BYTES = 1 << 40, 16 << 10
CAPS = {
    "staged": Caps("mooncake", "staged", "staged", 1 << 20, 4),
    "direct": Caps("mooncake", "direct", "write", 1 << 20, 4),
    "in place": Caps("local", "cuda_ipc", "read", 1 << 20, 4),
}


class Bounds:
    """Address ranges: the request's pages on each side, the sender's cache, and the rings named to it."""

    def __init__(self, readable, writable, cache=()):
        self.readable, self.writable, self.cache, self.rings = readable, writable, cache, []
        self.violations = []

    def check(self, plan, side, ranges, problem):
        lows, highs = np.array(ranges, object).T
        for rect in plan:
            starts = rect.addresses(getattr(rect, side)).astype(object)[:, None]
            if not ((lows <= starts) & (starts + rect.run_bytes <= highs)).any(1).all():
                self.violations.append(problem)


class _Done(Handle):
    def poll(self):
        return "done"


class CheckedCopier:
    def __init__(self, bounds, is_sender):
        self.bounds, self.pages = bounds, bounds.readable if is_sender else bounds.writable

    def start(self, plan):
        self.bounds.check(plan, "src", [(RING_BASE, RING_BASE + RING_BYTES)], "a scatter reads past the ring")
        self.bounds.check(plan, "dst", self.pages, "a scatter writes other pages")
        return _Done()

    def checksum(self, plan):
        self.bounds.check(plan, "src", self.pages, "a checksum reads other pages")
        return 0


class CheckedTransport(Transport):
    def __init__(self, caps, bounds, bases):
        self.caps, self.bounds = caps, bounds
        self.descriptor = Descriptor("memory", (RING_BASE,) if caps.mode == "staged" else tuple(bases))

    def register(self):
        return _Registration(self.descriptor)

    def connect(self, descriptor):
        return _Connection(self.caps.mode, self.bounds, descriptor)


class _Registration(Registration):
    address = RING_BASE

    def __init__(self, descriptor):
        self.descriptor = descriptor

    def fence(self):
        pass


class _Connection(Connection):
    def __init__(self, mode, bounds, descriptor):
        self.mode, self.bounds, self.addresses = mode, bounds, np.array(descriptor.addresses, np.int64)
        if mode == "read":  # A mapping has its true place and size, whatever the peer says.
            self.addresses, stops = np.array(bounds.cache).T
            self.sizes = stops - self.addresses

    def submit(self, plan):
        bounds = self.bounds
        if self.mode == "read":
            bounds.check(plan, "src", bounds.cache, "a read leaves the sender's cache")
            bounds.check(plan, "dst", bounds.writable, "a read writes other pages")
        else:
            bounds.check(plan, "src", bounds.readable, "a write reads other pages")
        if self.mode == "staged":
            bounds.check(plan, "dst", bounds.rings, "a write lands outside the ring")
        return _Done()

    def close(self):
        pass
