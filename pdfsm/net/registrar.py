"""Keeps one sender rank listed with its bootstrap server, also across restarts of that server."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable

import msgspec

from pdfsm.net.backoff import backoff_s
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.net.registry import REFRESH_INTERVAL_S
from pdfsm.wire.messages import Address, format_addr
from pdfsm.wire.routes import Complaint, Registration

_log = logging.getLogger("pdfsm")
# Long enough for a server that starts with its ranks to come up.
_QUIET_RETRIES = 15


class Registrar:
    def __init__(
        self,
        client: BootstrapClient,
        registration: Registration,
        news: Callable[[], dict[str, object]],
        unreachable: dict[Address, str],
    ) -> None:
        """`news` are the fields of the listing that change. What receivers report goes into `unreachable`."""
        self._client, self._registration, self._news = client, registration, news
        self._unreachable, self._complainers = unreachable, set[Address]()
        self._stirred, self._stopping = threading.Event(), False
        self.tried = threading.Event()
        self.problem = ""
        """Why receivers cannot find this rank."""

    def run(self) -> None:
        failures = 0
        while not self._stopping:
            try:
                self._note(self._put(**self._news()))
                failures, self.problem = 0, ""
            except BootstrapError as error:
                failures, server = failures + 1, format_addr(self._client.server)
                self.problem = f"cannot register with the bootstrap server at {server}: {str(error)!r}"
                if failures == (1 if error.final else _QUIET_RETRIES):
                    _log.warning("%s", self.problem)
            self.tried.set()
            self._stirred.wait(backoff_s(failures) if failures else REFRESH_INTERVAL_S)
            self._stirred.clear()
        with contextlib.suppress(BootstrapError):
            self._put(leaving=True)

    def refresh(self) -> None:
        self._stirred.set()

    def stop(self) -> None:
        self._stopping = True
        self._stirred.set()

    def _note(self, complaints: list[Complaint]) -> None:
        problems = {each.receiver: each.problem for each in complaints}
        for receiver in self._complainers - problems.keys():
            self._unreachable.pop(receiver, None)
        for receiver in problems.keys() - self._complainers:
            _log.warning(
                "a receiver reports that %a. Check the firewall, advertise_host and port_range",
                problems[receiver],
            )
        self._unreachable.update(problems)
        self._complainers = set(problems)

    def _put(self, **news: object) -> list[Complaint]:
        assert self._registration.pdfsm is not None
        listing = msgspec.structs.replace(self._registration.pdfsm, **news)
        return self._client.register(msgspec.structs.replace(self._registration, pdfsm=listing))
