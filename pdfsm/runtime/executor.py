"""Carries out the protocol's commands without blocking. It runs on whichever thread takes a turn."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Mapping

import attrs

from pdfsm.fsm.record import Record
from pdfsm.layout import planner, probe
from pdfsm.layout.plan import Plan, Rect
from pdfsm.layout.planner import Memory, Part
from pdfsm.protocol.link import commands
from pdfsm.protocol.link.commands import Command, EventWatch, Job, Range
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.link.peer import Peer
from pdfsm.runtime.tasks import Helpers, Network, Runnable, Task, explain
from pdfsm.transports.base import Connection, Copier, Handle, Registration, Transport, TransportError
from pdfsm.transports.staging import RingMemory
from pdfsm.wire.routes import NoRoute, RouteTable

_log = logging.getLogger("pdfsm")


@attrs.define(eq=False)
class _Remote:
    connection: Connection
    checked: bool = False
    """Whether the peer's buffers were found to be as large as it said. A link's mappings never change."""


class CommandExecutor:
    def __init__(
        self,
        manager: Manager[Peer],
        network: Network,
        helpers: Helpers,
        copier: Copier,
        transports: Mapping[str, Transport],
        registrations: dict[str, Registration],
    ) -> None:
        """Both mappings are by path. `registrations` has those made at start-up, and is kept up to date."""
        self.manager, self.network, self.helpers, self.copier = manager, network, helpers, copier
        self.transports, self.registrations = transports, registrations
        self.remotes: dict[Record | None, _Remote] = {}
        """By the record of each connection that is open."""
        self.running: dict[Job, tuple[Handle, _Remote | Registration]] = {}
        self.stuck_reads: list[Job] = []
        """Their connection did not close, so they keep their memory allocated for good."""
        self.tasks: list[Runnable] = []
        self.watches: list[EventWatch] = []
        self.pattern: RingMemory | None = None
        """What a `Probe` sends."""
        self.wake: Callable[[], None] = lambda: None
        """Asks for a turn, from any thread."""
        self.closed, self._signal = False, manager.ctx.signal
        self._commands: deque[Command] = deque()
        """Kept here, so that one which raises does not lose those behind it."""

    def step(self, advance_clock: Callable[[], None] = lambda: None) -> bool:
        """Reports what has ended and starts what is asked for, until neither is left. Returns if any was."""
        worked = False
        while True:
            found = self._collect() | self.network.catch_up()
            self._commands += self.manager.flush()
            if not (found or self._commands):
                return worked
            worked = True
            while self._commands:
                self._execute(self._commands.popleft())
            advance_clock()

    def poll_interval_s(self) -> float | None:
        """How soon `step` should be called even if nothing wakes the endpoint."""
        intervals = [handle.poll_interval_s for handle, _ in self.running.values()]
        layers = self.manager.ctx.config.layer_interval
        intervals += [each.poll_interval_s(layers, self.wake) for each in self.watches]
        return min(filter(None, intervals), default=None)

    def close(self) -> None:
        """After the manager's. Goes on in `step`."""
        self.step()
        self.closed = True
        self._fence_all()

    def is_closing(self) -> bool:
        """Whether memory is still in use. A first contact or a lookup touches none, and may take long."""
        return bool(self.running) or any(task.name not in ("connect", "lookup") for task in self.tasks)

    def _fence_all(self) -> None:
        while self.registrations:
            self._run(Task("fence", self._fence_unused, self.registrations.popitem()[1], self._warn))

    def _execute(self, command: Command) -> None:
        match command:
            case commands.Post():
                if not self.network.post(command):
                    self.network.hang_up(command.link)
                    self.manager.disconnected(command.link)
            case commands.Write() | commands.Read():
                self._start(command, self.remotes[command.connection])
            case commands.Scatter():
                self._start(command, self.registrations[command.path])
            case commands.EventWatch():
                self.watches.append(command)
            case commands.PlanAhead(job):
                self._plan_ahead(job)
            case commands.Checksum():
                self._run(Task[Job, None]("checksum", self._checksum, command, self._summed))
            case commands.CancelJob(job) if job in self.running:
                self.running[job][0].cancel()
            case commands.PublishStops(count):
                for registration in self.registrations.values():
                    registration.publish_stops(count)
            case commands.HangUp(link):
                self.network.hang_up(link)
            case commands.Connect():
                self._run(Task("connect", self._connect, command, self._connected))
            case commands.Disconnect(record):
                about = command, self.remotes.pop(record).connection
                self._run(Task("disconnect", self._disconnect, about, self._disconnected))
            case commands.LookUp():
                self._run(Task("lookup", self._look_up, command, self._looked_up))
            case commands.Register(buffer, path) if path in self.registrations:
                self._signal(buffer, "opened", self.registrations[path].descriptor)
            case commands.Register():
                self._run(Task("register", self._register, command, self._registered))
            case commands.Fence(_, path):
                self._run(Task("fence", self._fence, (command, self.registrations.pop(path)), self._fenced))

    def _collect(self) -> bool:
        found = False
        for job, (handle, other) in list(self.running.items()) if self.running else ():
            try:
                status = handle.poll()
            except Exception as error:
                status, handle.error = "in_doubt", explain(error)
            if status != "pending":
                found, job.error, job.in_doubt = (
                    True,
                    None if status == "done" else handle.error,
                    status == "in_doubt",
                )
                job.stops = other.connection.stops() if isinstance(other, _Remote) else None
                del self.running[job]
                self._end(job)
        for task in [task for task in self.tasks if task.done] if self.tasks else ():
            found = True
            self.tasks.remove(task)
            task.finish()
        if self.watches:
            for watch in self.watches:
                if not watch.over and (done := watch.event.layers_done()) > watch.done:
                    found, watch.done = True, done
                    self._signal(watch.request, "computed")
            self.watches = [watch for watch in self.watches if not watch.over]
        return found

    def _run(self, task: Runnable) -> None:
        self.tasks.append(task)
        self.helpers.submit(task)

    # Jobs.

    def _start(self, job: Job, other: _Remote | Registration) -> None:
        if job.connection and job.may_move and isinstance(other, _Remote) and other.connection.is_lost():
            job.error = "its connection has ended"
            self._signal(job.connection, "lost", job)
            return
        try:
            if plan := self._plan(job, other):
                if isinstance(other, _Remote):
                    self.running[job] = other.connection.submit(plan), other
                else:
                    self.running[job] = (other.copier or self.copier).start(plan), other
                return
        except Exception as error:
            job.error = explain(error)
        self._end(job)

    def _plan_ahead(self, job: Job) -> None:
        if (remote := self.remotes.get(job.connection)) is not None:
            with contextlib.suppress(TransportError):  # Starting it meets this again.
                plan = self._plan(job, remote)
                if isinstance(job, commands.Read):
                    plan = self.copier.prepare(plan)
                job.planned = job.connection, [each for each in job.ranges if each.error is None], plan

    def _plan(self, job: Job, other: _Remote | Registration) -> Plan:
        if isinstance(job, commands.Probe) and isinstance(other, _Remote):
            return self._plan_probe(job, other)
        ranges, is_write = (
            [each for each in job.ranges if each.error is None],
            isinstance(job, commands.Write),
        )
        if job.planned is not None and job.planned[:2] == (job.connection, ranges):
            return job.planned[2]
        parts: list[Part] = []
        for each in ranges:
            far = _far(other, each, is_write) if isinstance(other, _Remote) else other.address + _offset(each)
            parts.append(
                (each.mappings, each.slices, each.local, far)
                if is_write
                else (each.mappings, each.slices, far, each.local)
            )
        with contextlib.suppress(ValueError, IndexError):
            return planner.plan_all(parts)
        plan: list[Rect] = []
        for each, part in zip(ranges, parts, strict=True):  # Only the range that is at fault is left out.
            try:
                plan += planner.plan(*part)
            except (ValueError, IndexError) as error:
                each.error = str(error)
        return plan

    def _plan_probe(self, job: commands.Probe, remote: _Remote) -> Plan:
        if self.pattern is None or job.size_bytes > self.transports[job.path].caps.max_transfer_bytes:
            raise TransportError("it sends no test bytes of that size")
        return probe.plan(
            self.pattern.copy_address, _slot(remote, job.offset, job.size_bytes), job.size_bytes, job.number
        )

    def _end(self, job: Job) -> None:
        self._signal(job.connection or job.owner, "ended" if job.connection else "copied", job)

    def _checksum(self, job: Job) -> None:
        for each in job.ranges:
            try:
                if each.error is None:
                    is_source = self.manager.IS_SENDER
                    ends = (each.local, 0) if is_source else (0, each.local)
                    plan = planner.plan(each.mappings, each.slices, *ends)
                    each.checksum = self.copier.checksum(
                        plan if is_source else [rect.reversed() for rect in plan]
                    )
            except ValueError as error:
                each.error = str(error)

    def _summed(self, task: Task[Job, None]) -> None:
        task.about.error = task.error
        self._end(task.about)

    # Connections.

    def _connect(self, command: commands.Connect) -> Connection | None:
        connection = self.transports[command.path].connect(command.descriptor)
        if self.closed:  # No turn may be left to take it.
            connection.close()
            return None
        return connection

    def _connected(self, task: Task[commands.Connect, Connection | None]) -> None:
        if task.result is None:
            self._signal(task.about.connection, "refused", task.error or "the endpoint is closed")
        else:
            self.remotes[task.about.connection] = _Remote(task.result)
            self._signal(task.about.connection, "connected")

    def _disconnect(self, about: tuple[commands.Disconnect, Connection]) -> None:
        about[1].close()

    def _disconnected(self, task: Task[tuple[commands.Disconnect, Connection], None]) -> None:
        command = task.about[0]
        if task.error is not None:
            self.stuck_reads += [job for job in command.in_doubt if isinstance(job, commands.Read)]
        self._signal(command.connection, "disconnected" if task.error is None else "refused", task.error)

    # Routes and registrations.

    def _look_up(self, command: commands.LookUp) -> RouteTable | NoRoute:
        return self.network.look_up(command.server)

    def _looked_up(self, task: Task[commands.LookUp, RouteTable | NoRoute]) -> None:
        self._signal(task.about.route, "answered", task.result or NoRoute(task.error or ""))

    def _register(self, command: commands.Register) -> Registration | None:
        registration = self.transports[command.path].register()
        if self.closed:
            registration.fence()
            return None
        return registration

    def _registered(self, task: Task[commands.Register, Registration | None]) -> None:
        if task.result is None:
            self._signal(task.about.buffer, "broken", task.error or "the endpoint is closed")
            return
        self.registrations[task.about.path] = task.result
        self._signal(task.about.buffer, "opened", task.result.descriptor)
        if self.closed:
            self._fence_all()

    def _fence(self, about: tuple[commands.Fence, Registration]) -> None:
        about[1].fence()

    def _fenced(self, task: Task[tuple[commands.Fence, Registration], None]) -> None:
        self._signal(task.about[0].buffer, "fenced" if task.error is None else "broken", task.error)

    def _fence_unused(self, registration: Registration) -> None:
        registration.fence()

    def _warn(self, task: Task[Registration, None]) -> None:
        if task.error is not None:
            _log.warning("peers can still reach this endpoint's memory after close(): %r", task.error)


def _offset(each: Range) -> int:
    assert isinstance(each.remote, int)
    return each.remote


def _slot(remote: _Remote, offset: int, size_bytes: int) -> int:
    addresses, sizes = remote.connection.addresses, remote.connection.sizes
    if not len(addresses) or (sizes is not None and offset + size_bytes > sizes[0]):
        raise TransportError("the peer's ring is smaller than it said")
    return int(addresses[0]) + offset


def _far(remote: _Remote, each: Range, is_write: bool) -> Memory | int:
    """The peer's end of a range. Raises `TransportError` if the peer registered less than it described."""
    addresses, sizes = remote.connection.addresses, remote.connection.sizes
    if isinstance(each.remote, int):
        return _slot(remote, each.remote, each.size_bytes)
    if sizes is not None and not remote.checked:
        for mapping in each.mappings:
            theirs = mapping.dst if is_write else mapping.src
            if mapping.extent_bytes(theirs) > sizes[theirs.buffers].min():
                raise TransportError("the peer registered other buffers than it described")
        remote.checked = True
    return Memory(addresses, each.remote)
