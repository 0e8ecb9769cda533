"""One process: the production turn, manager, executor and staging code, over fake I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from pdfsm._config import Config
from pdfsm.check.fake.invariants import Invariants
from pdfsm.check.fake.io import FAILURE, Call, FakeIO, Operation, Outcome, Source, Store, Work
from pdfsm.check.fake.memory import CellMemory, Cells, junk
from pdfsm.check.fake.transport import FakeConnection, Path, make_transport
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.machine import Machine
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.transfer import SendTransfer
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.runtime.turn import Turn
from pdfsm.wire.messages import PeerInfo
from pdfsm.wire.routes import NoRoute, RouteTable

_GONE = Source()


class Rank:
    """An explorer submits calls, fills `io.incoming`, ends `io.pending`, and empties `io.outbox`."""

    def __init__(
        self,
        name: str,
        is_sender: bool,
        info: PeerInfo,
        config: Config,
        machines: Mapping[str, Machine],
        seed: int,
        paths: Sequence[Path],
        bases: Sequence[int],
        cell_bytes: int,
        observer: Observer | None = None,
    ) -> None:
        """`name` has no slash, and is new with every start. `info` gets its `paths` and `readable` here."""
        self.name, self.memory = name, CellMemory(cell_bytes)
        self.io = io = FakeIO(name, self.memory)
        transports = {path.name: make_transport(io, path, bases, config.staging_bytes) for path in paths}
        readable = {
            path.name: transports[path.name].register()
            for path in paths
            if is_sender and path.kind == "read" and not path.unavailable_reason
        }
        self.info = msgspec.structs.replace(
            info,
            paths=tuple(each.caps for each in transports.values()),
            readable={path: each.descriptor for path, each in readable.items()},
        )
        self.invariants = Invariants(io, observer)
        side = SendManager if is_sender else RecvManager
        self.manager: Any = side(self.info, config, machines, seed, self.invariants)
        self.driver = self.manager.driver
        self.executor = CommandExecutor(self.manager, io, io, io, transports, readable)
        self.turn = Turn(self.executor, io.clock)

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.turn.inbox.append((function, arguments))

    def take_turn(self, then: Callable[[], None] | None = None) -> float:
        """And makes the checks that hold after each. Returns when the next one is due."""
        due_s = self.turn.take(then)
        for job, (handle, _) in self.executor.running.items():
            operation = getattr(handle, "_step", handle)  # A staged write gathers, and then writes.
            if isinstance(operation, Operation):
                operation.job = job
        self.invariants.check(self.executor)
        return due_s

    def crash(self) -> None:
        """Its writes may still land. The rank takes no step after this."""
        for work in self.io.pending:
            if isinstance(work, Operation) and work.kind == "write" and not work.hung:
                self._store(work, junk(work.cells), late=True)
        self.io.open.clear()

    def source(self) -> Source:
        """What a read of this rank finds now. A mapping outlives the registration that it came from."""
        return Source(self.memory.values, self.io.stops)

    def leftovers(self) -> list[str]:
        """What is held, though no request is live and nothing is pending but what hangs."""
        return self.invariants.leftovers(self.executor)

    def finish(self, work: Work, outcome: Outcome, found: Source | RouteTable | NoRoute = _GONE) -> None:
        """`found` is the answer to a lookup, or what a read finds. The next turn sees the outcome."""
        if outcome is not Outcome.HUNG:
            self.io.pending.remove(work)
        if isinstance(work, Operation):
            assert isinstance(found, Source)
            self._carry_out(work, outcome, found)
        elif outcome is not Outcome.HUNG:
            self._call(work, outcome, found)
        work.hung |= outcome is Outcome.HUNG

    def land(self, store: Store) -> bool:
        """Returns whether it could still reach this rank."""
        if store.through not in self.io.open:
            return False
        self._change(store.number, store.cells, "a late write" if store.late else "a write")
        return True

    def cells_of(self, operation: Operation, found: Source = _GONE) -> Cells:
        """The source is read at some time between the start and now, so it must be right at both."""
        if operation.kind == "read":
            return tuple([(dst, found.values.get(src)) for src, dst in operation.moves])
        pairs, values = zip(operation.moves, operation.cells, strict=True), self.memory.values
        return tuple([(dst, then if then == values.get(src) else None) for (src, dst), (_, then) in pairs])

    def _call(self, call: Call, outcome: Outcome, found: Source | RouteTable | NoRoute) -> None:
        self.io.failing = outcome is Outcome.FAILED
        self.io.answer = None if isinstance(found, Source) else found
        call.task.run()
        self.io.failing, self.io.answer = False, None
        if (error := getattr(call.task, "error", None)) not in (None, FAILURE):
            raise Violation(Property.NO_EXCEPTION, f"the task `{call.kind}` raises {error}")

    def _carry_out(self, operation: Operation, outcome: Outcome, found: Source) -> None:
        cells = self.cells_of(operation, found) if outcome is Outcome.DONE else junk(operation.cells)
        late = outcome in (Outcome.IN_DOUBT, Outcome.HUNG)
        if not (late and operation.hung):
            self._store(operation, cells, late)
        if isinstance(operation.connection, FakeConnection):
            operation.connection.seen_stops = found.stops
        if outcome in (Outcome.DONE, Outcome.CORRUPT):
            operation.status = "done"
        elif outcome is not Outcome.HUNG:
            operation.status, operation.error = "in_doubt" if late else "failed", FAILURE

    def _store(self, operation: Operation, cells: Cells, late: bool) -> None:
        if operation.job is None:
            raise Violation(Property.NO_LEAK, f"a {operation.kind} runs, and nothing waits for it")
        number = operation.number
        if operation.kind == "write":
            self.io.outbox.append(Store(operation.peer, operation.through, number, cells, late))
        elif late:
            assert isinstance(operation.connection, FakeConnection)
            operation.connection.reads_in_doubt.add(through := f"read {number}")
            self.io.open.add(through)
            self.io.outbox.append(Store(self.name, through, number, cells, late))
        else:
            self._change(number, cells, f"a {operation.kind}")

    def _change(self, number: int, cells: Cells, writer: str) -> None:
        self.memory.store(cells, writer)
        self.invariants.check_landing(self.executor, number, cells, writer)


def owners_of(job: Any) -> list[Request]:
    """The requests that have a part in it."""
    if isinstance(job.owner, SendTransfer):
        return [request for request, _ in job.owner.members]
    return [each.session.request for each in job.owner.segments]
