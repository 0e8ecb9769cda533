"""Several initiators that take a peer's transfers in turn, since each copies with one core.

NIXL has a pool of threads for this, but it spins on a frozen peer, and keeps closed connections' sockets.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from pdfsm.layout.plan import Plan
from pdfsm.transports.base import Connection, Handle, Registration, Transport
from pdfsm.wire.messages import Descriptor


class LanedTransport(Transport):
    def __init__(self, start: Callable[[], Transport], count: int) -> None:
        with contextlib.ExitStack() as stack:
            self._lanes = [stack.enter_context(contextlib.closing(start())) for _ in range(count)]
            self.caps, self._stack = self._lanes[0].caps, stack.pop_all()

    def register(self) -> Registration:
        return self._lanes[0].register()

    def connect(self, descriptor: Descriptor) -> Connection:
        with contextlib.ExitStack() as stack:
            lanes = [
                stack.enter_context(contextlib.closing(each.connect(descriptor))) for each in self._lanes
            ]
            return _LanedConnection(lanes, stack.pop_all())

    def close(self) -> None:
        self._stack.close()


class _LanedConnection(Connection):
    def __init__(self, lanes: Sequence[Connection], stack: contextlib.ExitStack) -> None:
        self._lanes, self._stack, self._submitted = lanes, stack, 0
        self.addresses, self.sizes = lanes[0].addresses, lanes[0].sizes

    def submit(self, plan: Plan) -> Handle:
        self._submitted += 1
        return self._lanes[self._submitted % len(self._lanes)].submit(plan)

    def close(self) -> None:
        self._stack.close()
