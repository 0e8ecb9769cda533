"""Carries out the protocol's commands. Whatever can block runs on a thread, and reports back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.channel import Channel
from pdfsm.protocol import commands
from pdfsm.protocol.commands import Command, Opened, Watch
from pdfsm.runtime.threads import Threads, Worker
from pdfsm.transport.base import Landing
from pdfsm.transport.memory import TransportError
from pdfsm.transport.mover import Mover
from pdfsm.transport.outlet import Outlet
from pdfsm.wire import codec
from pdfsm.wire.routes import Cargo, NoRoute, RouteTable


class World:
    def __init__(
        self,
        node: Any,
        cargo: Cargo,
        secret: bytes | None,
        channel: Channel,
        mover: Mover,
        threads: Threads,
        report: Callable[..., None],
    ) -> None:
        """`report(function, *arguments)` has the function called under the node's lock."""
        self._node, self._cargo, self._secret = node, cargo, secret
        self._channel, self._mover, self._threads, self._report = channel, mover, threads, report
        self._outlets: dict[int, Outlet] = {}
        self._lookups: set[BootstrapClient] = set()
        self._copier, self._chores = Worker(threads, "copier"), Worker(threads, "inlets")
        self.watches: list[Watch] = []
        if not node.IS_SENDER:
            # Not on demand: if no thread could be started then, a failing request could never drain.
            self._copier.start()
            self._chores.start()

    def execute(self, command: Command) -> None:
        match command:
            case commands.Post(link, address, envelope, frame):
                parts = frame if envelope is None else codec.encode(envelope, frame, self._secret)
                if not self._channel.send(link, address, parts):
                    self._channel.hang_up(link)
                    self._report(self._node.disconnected, link)
            case commands.Write():
                self._outlet(command.link).submit(command)
            case commands.Copy():
                self._copier.submit(functools.partial(self._copy, command))
            case commands.Watch():
                self.watches.append(command)
            case commands.HangUp(link):
                self._hang_up(link)
            case commands.LookUp():
                self._threads.start("lookup", functools.partial(self._look_up, command))
            case commands.OpenInlet():
                self._chores.submit(functools.partial(self._open, command))
            case commands.DestroyInlet():
                self._chores.submit(functools.partial(self._destroy, command))

    def check_watches(self) -> None:
        """Call under the node's lock."""
        for watch in self.watches:
            if not watch.over and (passed := watch.gate.stages_passed()) > watch.passed:
                watch.passed = passed
                self._node.signal(watch.request, "computed")
        self.watches = [watch for watch in self.watches if not watch.over]

    def stop(self) -> None:
        for client in self._lookups.copy():
            client.interrupt()
        for link in list(self._outlets):
            self._hang_up(link)
        self._copier.stop()
        self._chores.stop()

    def _outlet(self, link: int) -> Outlet:
        if link not in self._outlets:
            report = functools.partial(self._report, self._node.written)
            self._outlets[link] = Outlet(self._mover.transports, self._mover.copier, report)
            self._threads.start("outlet", self._outlets[link].run)
        return self._outlets[link]

    def _hang_up(self, link: int) -> None:
        self._channel.hang_up(link)
        if link in self._outlets:
            self._outlets.pop(link).stop()
        elif not self._node.IS_SENDER:
            self._copier.submit(functools.partial(self._mover.forget, link))

    def _copy(self, copy: commands.Copy) -> None:
        try:
            self._mover.copy_in(copy)
        except BaseException as error:
            copy.error = repr(error)
            raise
        finally:
            self._report(self._node.copied, copy)

    def _look_up(self, command: commands.LookUp) -> None:
        client = BootstrapClient(command.server, self._secret)
        answer: RouteTable | NoRoute = NoRoute("the lookup failed")
        self._lookups.add(client)
        try:
            answer = client.look_up(self._cargo)
        finally:
            self._lookups.discard(client)
            self._report(self._node.signal, command.route, "answered", answer)

    def _open(self, command: commands.OpenInlet) -> None:
        try:
            landing = self._mover.open_landing(command.path)
        except (TransportError, OSError) as error:
            self._report(self._node.signal, command.inlet, "broken", str(error))
        else:
            self._report(self._admit, command.inlet, landing)

    def _admit(self, inlet: Any, landing: Landing) -> None:
        self._node.signal(inlet, "opened", Opened(landing.register, landing))
        if inlet.opened is None:  # It has given up waiting.
            landing.destroy()

    def _destroy(self, command: commands.DestroyInlet) -> None:
        command.handle.destroy()
        self._report(self._node.signal, command.inlet, "destroyed")
