"""Keeps one sender rank listed with its bootstrap server, also across restarts of that server."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable

import msgspec

from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.net.registry import REFRESH_INTERVAL_S
from pdfsm.wire.messages import format_addr
from pdfsm.wire.routes import Registration

_log = logging.getLogger("pdfsm")
_RETRY_INTERVAL_S = 0.1
_QUIET_RETRIES = 50


class Registrar:
    def __init__(self, client: BootstrapClient, registration: Registration, error: Callable[[], str]) -> None:
        self._client, self._registration, self._error = client, registration, error
        self._stirred, self._stopping = threading.Event(), False
        self.tried = threading.Event()

    def run(self) -> None:
        failures = 0
        while not self._stopping:
            try:
                self._put(error=self._error())
                failures = 0
            except BootstrapError as error:
                failures += 1
                if failures == (1 if error.final else _QUIET_RETRIES):
                    _log.warning(
                        "cannot register with the bootstrap server at %s: %r",
                        format_addr(self._client.server),
                        str(error),
                    )
            self.tried.set()
            self._stirred.wait(_RETRY_INTERVAL_S if failures else REFRESH_INTERVAL_S)
            self._stirred.clear()
        with contextlib.suppress(BootstrapError):
            self._put(leaving=True)

    def refresh(self) -> None:
        self._stirred.set()

    def stop(self) -> None:
        self._stopping = True
        self._stirred.set()

    def _put(self, **news: object) -> None:
        assert self._registration.pdfsm is not None
        listing = msgspec.structs.replace(self._registration.pdfsm, **news)
        self._client.register(msgspec.structs.replace(self._registration, pdfsm=listing))
