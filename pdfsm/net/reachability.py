"""Finds out why a link gets no answer, so that the log and the failures can name the address."""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
import time
from collections.abc import Callable

import msgspec

from pdfsm.access.policy import SECRET_CURE, Access
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.wire.messages import Address, format_addr, printable
from pdfsm.wire.routes import Complaint

_log = logging.getLogger("pdfsm")
_ZMQ_GREETING = b"\xff"
_TIMEOUT_S, _PATIENCE_S, _PROBE_INTERVAL_S = 2.0, 0.5, 5.0
_MAX_REMEMBERED = 1024
_SILENT = "it takes connections, but waiting for it timed out: its process is frozen or busy"


def knock(address: Address) -> str:
    """The kernel accepts for a frozen or busy process too, but only a running one sends ZMQ's greeting."""
    try:
        with socket.create_connection(address, _TIMEOUT_S) as connection:
            try:
                first = connection.recv(1)
            except TimeoutError:
                return _SILENT
    except (OSError, UnicodeError) as error:
        return str(error)
    if not first:
        return f"it hung up, as it does on another user. {SECRET_CURE}"
    return "" if first == _ZMQ_GREETING else "another program has its port"


class Reachability:
    def __init__(
        self, own: Address, access: Access, start: Callable[[str, Callable[[], None]], None]
    ) -> None:
        self.notes: dict[Address, str] = {}
        """What cannot be reached: on a receiver by bootstrap server, and on a sender by receiver rank."""
        self.unanswered: dict[int, tuple[Address, float]] = {}
        self.servers: dict[Address, Address] = {}
        """Where each sender rank was looked up."""
        self._own, self._access, self._start = own, access, start
        self._probed_s: dict[Address, float] = {}
        self._problems: dict[Address, str] = {}

    def note_greeting(self, link: int, address: Address) -> None:
        self.unanswered.setdefault(link, (address, time.monotonic()))

    def note_retry(self, link: int) -> None:
        address, since_s = self.unanswered[link]
        if time.monotonic() - since_s > _PATIENCE_S:
            self._probe(address)

    def note_hang_up(self, link: int, is_closing: bool) -> None:
        if (greeted := self.unanswered.pop(link, None)) is not None and not is_closing:
            self._probe(greeted[0])

    def note_answer(self, link: int) -> None:
        address, _ = self.unanswered.pop(link)
        self._probed_s.pop(address, None)
        self.notes.pop(self.servers.get(address, address), None)
        if self._problems.pop(address, None):
            self._run(self._tell, address, "")

    def note_server(self, server: Address, addresses: list[Address]) -> None:
        kept = {address: other for address, other in self.servers.copy().items() if other != server}
        self.servers = kept | dict.fromkeys(addresses, server)

    def _probe(self, address: Address) -> None:
        now = time.monotonic()
        if now - self._probed_s.get(address, -_PROBE_INTERVAL_S) >= _PROBE_INTERVAL_S:
            self._probed_s[address] = now
            self._run(self._diagnose, address)
        for each in (self._probed_s, self._problems, self.notes):
            if len(each) > _MAX_REMEMBERED:
                each.pop(next(iter(each.copy())), None)

    def _run(self, function: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # No thread is to be had, and this is only a diagnosis.
            self._start("probe", functools.partial(function, *arguments))

    def _diagnose(self, address: Address) -> None:
        own, theirs = format_addr(self._own), format_addr(address)
        if obstacle := knock(address):
            problem = f"the rank at {own} cannot reach {theirs}: {obstacle}"
        elif address in self.servers:
            time.sleep(_PATIENCE_S)  # It runs, so this is time enough, even if it has only just resumed.
            problem = (
                f"the sender at {theirs} takes connections and does not answer, so it cannot reach {own}"
            )
        else:
            return
        if address in self._probed_s:
            self.notes[self.servers.get(address, address)] = problem = printable(problem)
            if obstacle == _SILENT:  # The network is fine, and this often passes.
                return
            if address not in self._problems:
                _log.warning(
                    "%s. %s", ascii(problem)[1:-1], "Check the firewall, advertise_host and port_range"
                )
            self._problems[address] = problem
            if obstacle:
                self._tell(address, problem)

    def _tell(self, address: Address, problem: str) -> None:
        """A sender rank that cannot be reached learns of it through its bootstrap server."""
        if (server := self.servers.get(address)) is not None:
            with contextlib.suppress(BootstrapError):
                complaint = msgspec.json.encode(Complaint(self._own, address, problem))
                client = BootstrapClient(server, self._access.secret, self._access.insecure)
                client.request("PUT", "/unreachable", complaint)
