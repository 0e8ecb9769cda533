"""Carries out the protocol's commands without blocking. It runs on whichever thread takes a turn."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping

import attrs

from pdfsm.layout import planner
from pdfsm.layout.plan import Rect
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link import commands
from pdfsm.protocol.link.commands import Command, EventWatch, Job, Range
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.link.peer import Peer
from pdfsm.runtime.tasks import Helpers, Network, Runnable, Task, explain
from pdfsm.transports.base import Connection, Copier, Handle, Registration, Transport, TransportError
from pdfsm.wire.messages import Descriptor
from pdfsm.wire.routes import NoRoute, RouteTable

_log = logging.getLogger("pdfsm")
_WATCH_INTERVAL_S = 0.00025


@attrs.define(eq=False)
class _Remote:
    """One peer's memory, over one path. After a failure or a fence, the next job connects anew."""

    link: int
    path: str
    descriptor: Descriptor
    connection: Connection | None = None
    waiting: list[Job] = attrs.Factory(list)
    running: int = 0
    retired: bool = False
    checked: bool = False
    in_doubt: list[Job] = attrs.Factory(list)
    """They may touch this rank's memory until the connection is closed, so they keep it allocated."""

    def is_lost(self) -> bool:
        return self.connection is not None and self.connection.is_lost()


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
        self.remotes: dict[tuple[int, str], _Remote] = {}
        """By link and path: after a fallback, the earlier path still ends the jobs that it has."""
        self.running: dict[Job, tuple[Handle, _Remote | Registration]] = {}
        self.tasks: list[Runnable] = []
        self.watches: list[EventWatch] = []
        self.closed = False
        self._commands: deque[Command] = deque()
        """Kept here, so that one which raises does not lose those behind it."""

    def step(self, advance_clock: Callable[[], None] = lambda: None) -> bool:
        """Reports what has ended and starts what is asked for, until neither is left. Returns if any was."""
        worked = False
        while True:
            found = self._collect()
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
        return min(filter(None, [*intervals, _WATCH_INTERVAL_S * bool(self.watches)]), default=None)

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
                self._send(command)
            case commands.Scatter():
                self._start(command, self.registrations[command.path])
            case commands.Checksum():
                self._run(Task[Job, None]("checksum", self._checksum, command, self._summed))
            case commands.CancelJob(job):
                self._cancel(job)
            case commands.EventWatch():
                self.watches.append(command)
            case commands.PublishStops(count):
                for registration in self.registrations.values():
                    registration.publish_stops(count)
            case commands.HangUp(link):
                self.network.hang_up(link)
                for path in self.transports:
                    self._give_up(link, path, "the link has ended")
            case commands.LookUp():
                self._run(Task("lookup", self._look_up, command, self._looked_up))
            case commands.Register(buffer, path) if path in self.registrations:
                self.manager.ctx.signal(buffer, "opened", self.registrations[path].descriptor)
            case commands.Register():
                self._run(Task("register", self._register, command, self._registered))
            case commands.Fence(_, path):
                self._run(Task("fence", self._fence, (command, self.registrations.pop(path)), self._fenced))

    def _collect(self) -> bool:
        found = False
        for job, (handle, _) in list(self.running.items()):
            try:
                status = handle.poll()
            except Exception as error:
                status, handle.error = "in_doubt", explain(error)
            if status != "pending":
                found = True
                self._end(job, None if status == "done" else handle.error, status == "in_doubt")
        for task in [task for task in self.tasks if task.done]:
            found = True
            self.tasks.remove(task)
            task.finish()
        for watch in self.watches:
            if not watch.over and (done := watch.event.layers_done()) > watch.done:
                found, watch.done = True, done
                self.manager.ctx.signal(watch.request, "computed")
        self.watches = [watch for watch in self.watches if not watch.over]
        return found

    def _run(self, task: Runnable) -> None:
        self.tasks.append(task)
        self.helpers.submit(task)

    # Jobs.

    def _send(self, job: Job) -> None:
        assert job.descriptor is not None
        remote = self.remotes.get((job.link, job.path))
        if remote is None or remote.descriptor != job.descriptor or remote.is_lost():
            self._give_up(job.link, job.path, "the peer has replaced its memory", but=job.descriptor)
            remote = self.remotes[job.link, job.path] = _Remote(job.link, job.path, job.descriptor)
            self._run(Task("connect", self._connect, remote, self._connected))
        if remote.connection is None:
            remote.waiting.append(job)
        else:
            self._start(job, remote)

    def _start(self, job: Job, other: _Remote | Registration) -> None:
        try:
            if plan := self._plan(job, other):
                connection = other.connection if isinstance(other, _Remote) else None
                self.running[job] = connection.submit(plan) if connection else self.copier.start(plan), other
                if isinstance(other, _Remote):
                    other.running += 1
                return
        except Exception as error:
            job.error = explain(error)
            if isinstance(other, _Remote):
                self._retire(other)
        self.manager.completed(job)

    def _plan(self, job: Job, other: _Remote | Registration) -> list[Rect]:
        plan: list[Rect] = []
        for each in job.ranges:
            try:
                if each.error is None:
                    far = (
                        other.address + _offset(each)
                        if isinstance(other, Registration)
                        else _far(other, each, isinstance(job, commands.Write))
                    )
                    ends = (each.local, far) if isinstance(job, commands.Write) else (far, each.local)
                    plan += planner.plan(each.mappings, each.slices, *ends)
            except (ValueError, IndexError) as error:
                each.error = str(error)
        return plan

    def _end(self, job: Job, error: str | None, in_doubt: bool) -> None:
        (_, remote), job.error, job.in_doubt = self.running.pop(job), error, in_doubt
        if isinstance(remote, _Remote) and remote.connection is not None:
            remote.running -= 1
            remote.in_doubt += [job] * in_doubt
            job.stops = remote.connection.stops()
            if error is not None or remote.retired:
                self._retire(remote)
            if in_doubt and isinstance(job, commands.Read):
                return  # It may write the pages until the connection is closed.
        self.manager.completed(job)

    def _cancel(self, job: Job) -> None:
        if job in self.running:
            handle, other = self.running[job]
            handle.cancel()
            if isinstance(other, _Remote):
                self._retire(other)  # Or else a later read could keep it from closing.
        elif (remote := self.remotes.get((job.link, job.path))) is not None and job in remote.waiting:
            remote.waiting.remove(job)
            job.error = "it was cancelled"
            self.manager.completed(job)
            self._reconnect(remote)  # Its connect may never end, and no fence makes a read connect anew.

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
        self.manager.completed(task.about)

    # Connections.

    def _connect(self, remote: _Remote) -> Connection | None:
        connection = self.transports[remote.path].connect(remote.descriptor)
        if remote.retired:  # The endpoint may be gone by now.
            connection.close()
            return None
        return connection

    def _connected(self, task: Task[_Remote, Connection | None]) -> None:
        remote = task.about
        remote.connection = task.result
        while remote.waiting and remote.connection is not None and not remote.retired:
            self._start(remote.waiting.pop(0), remote)
        if task.error is not None:
            self._retire(remote)
            self._fail_waiting(remote, task.error, unusable=True)
        elif remote.retired:
            self._reconnect(remote)

    def _reconnect(self, remote: _Remote) -> None:
        jobs, remote.waiting = remote.waiting, []
        self._retire(remote)
        for job in jobs:
            self._send(job)

    def _give_up(self, link: int, path: str, why: str, but: Descriptor | None = None) -> None:
        """Jobs on their way to `but` go on: their connection was retired only over another job's failure."""
        for job, (handle, _) in self.running.items():
            if (job.link, job.path) == (link, path) and job.descriptor not in (None, but):
                handle.cancel()
        if (remote := self.remotes.get((link, path))) is not None:
            self._retire(remote)
            self._fail_waiting(remote, why, unusable=False)

    def _fail_waiting(self, remote: _Remote, why: str, unusable: bool) -> None:
        jobs, remote.waiting = remote.waiting, []
        for job in jobs:
            job.error, job.unusable = why, unusable
            self.manager.completed(job)

    def _retire(self, remote: _Remote) -> None:
        remote.retired = True
        if self.remotes.get((remote.link, remote.path)) is remote:
            del self.remotes[remote.link, remote.path]
        if remote.connection is not None and not remote.running:
            connection, remote.connection = remote.connection, None
            self._run(Task("disconnect", self._disconnect, (connection, remote.in_doubt), self._disconnected))

    def _disconnect(self, about: tuple[Connection, list[Job]]) -> None:
        about[0].close()

    def _disconnected(self, task: Task[tuple[Connection, list[Job]], None]) -> None:
        for job in task.about[1]:
            if isinstance(job, commands.Read) and task.error is None:
                self.manager.completed(job)

    # Routes and registrations.

    def _look_up(self, command: commands.LookUp) -> RouteTable | NoRoute:
        return self.network.look_up(command.server)

    def _looked_up(self, task: Task[commands.LookUp, RouteTable | NoRoute]) -> None:
        self.manager.ctx.signal(task.about.route, "answered", task.result or NoRoute(task.error or ""))

    def _register(self, command: commands.Register) -> Registration | None:
        registration = self.transports[command.path].register()
        if self.closed:
            registration.fence()
            return None
        return registration

    def _registered(self, task: Task[commands.Register, Registration | None]) -> None:
        if task.result is None:
            self.manager.ctx.signal(task.about.buffer, "broken", task.error or "the endpoint is closed")
            return
        self.registrations[task.about.path] = task.result
        self.manager.ctx.signal(task.about.buffer, "opened", task.result.descriptor)
        if self.closed:
            self._fence_all()

    def _fence(self, about: tuple[commands.Fence, Registration]) -> None:
        about[1].fence()

    def _fenced(self, task: Task[tuple[commands.Fence, Registration], None]) -> None:
        self.manager.ctx.signal(
            task.about[0].buffer, "fenced" if task.error is None else "broken", task.error
        )

    def _fence_unused(self, registration: Registration) -> None:
        registration.fence()

    def _warn(self, task: Task[Registration, None]) -> None:
        if task.error is not None:
            _log.warning("peers can still reach this endpoint's memory after close(): %r", task.error)


def _offset(each: Range) -> int:
    assert isinstance(each.remote, int)
    return each.remote


def _far(remote: _Remote, each: Range, is_write: bool) -> Memory | int:
    """The peer's end of a range. Raises `TransportError` if the peer registered less than it described."""
    assert remote.connection is not None
    addresses, sizes = remote.connection.addresses, remote.connection.sizes
    if isinstance(each.remote, int):
        if not len(addresses) or (sizes is not None and each.remote + each.size_bytes > sizes[0]):
            raise TransportError("the peer's ring is smaller than it said")
        return int(addresses[0]) + each.remote
    if sizes is not None and not remote.checked:  # A link's mappings never change.
        for mapping in each.mappings:
            theirs = mapping.dst if is_write else mapping.src
            if mapping.extent_bytes(theirs) > sizes[theirs.buffers].min():
                raise TransportError("the peer registered other buffers than it described")
        remote.checked = True
    return Memory(addresses, each.remote)
