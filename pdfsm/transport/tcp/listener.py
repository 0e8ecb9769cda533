"""A rank's one port. It passes on the connections that prove a key, and bounds what all others cost."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
import socket
import struct
import time
from collections.abc import Callable, Generator

import attrs

from pdfsm import _ports
from pdfsm.transport.base import TransportError
from pdfsm.transport.tcp import calls, handshake
from pdfsm.transport.tcp.handshake import Key
from pdfsm.transport.tcp.workers import NOTHING, READABLE, RESUMED, Steps, Watch, Workers

_log = logging.getLogger("pdfsm")
MAX_CALLERS, PATIENCE_S = 32, 5.0
_BACKLOG = 1024
_NEXT_SWEEP = struct.pack("llll", 0, 0, 0, 250_000_000)


@attrs.define(eq=False)
class _Caller:
    """A connection that has yet to prove a key."""

    connection: socket.socket
    deadline_s: float
    has_greeted: bool = False
    admit: Callable[[], None] | None = None


class Listener:
    def __init__(self, ip: str, port_range: _ports.PortRange | None, clerk: Workers) -> None:
        """`clerk` has one thread, which alone deals with callers."""
        self.keys: dict[Key, Callable[[socket.socket, bytes], None]] = {}
        """Each with what takes over a connection that has proved it, and the name that it gave."""
        self._clerk, self._callers, self._has_warned = clerk, dict[_Caller, Watch](), False
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(_listen(ip, port_range))
            self._timer = calls.checked(calls.libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))
            stack.callback(os.close, self._timer)
            self.port: int = self._socket.getsockname()[1]
            _ports.listening.add(self.port)
            stack.callback(_ports.listening.discard, self.port)
            stack.callback(self._drop_all)
            self._accepting = Watch(clerk, self._socket.fileno(), self._accept(), _report)
            for watch in (self._accepting, Watch(clerk, self._timer, self._sweep(), _report)):
                stack.callback(watch.stop)
                watch.start(READABLE)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _accept(self) -> Steps:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError as error:
                yield self._after(error)
                continue
            if len(self._callers) >= MAX_CALLERS:
                self._drop_one()
            self._welcome(_Caller(connection, time.monotonic() + PATIENCE_S))
            yield NOTHING

    def _after(self, error: OSError) -> int:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
            return READABLE  # None waits, or it has gone again.
        if any(not each.has_greeted for each in self._callers):
            self._drop_one()
            return READABLE
        if not self._has_warned:
            self._has_warned, limit = True, handshake.descriptor_limit()
            _log.warning(
                "tcp port %d takes no peer: %s. The limit (ulimit -n) is %d", self.port, error, limit
            )
        self._sweep_soon()
        return RESUMED

    def _welcome(self, caller: _Caller) -> None:
        if not self._callers:
            self._sweep_soon()
        on_end = functools.partial(self._see_off, caller)
        watch = Watch(self._clerk, caller.connection.fileno(), self._examine(caller), on_end)
        self._callers[caller] = watch
        try:
            watch.start(READABLE)
        except OSError:
            watch.stop()
        watch.serve()  # Its greeting is usually there, and then a flood of others cannot displace it.

    def _examine(self, caller: _Caller) -> Steps:
        connection = caller.connection
        greeting = yield from _read(connection, handshake.MESSAGE_BYTES)
        for key, admit in self.keys.copy().items():
            if key.made(greeting, "greeting"):
                caller.has_greeted = True
                calls.send_now(connection, challenge := key.message("challenge", greeting))
                response = yield from _read(connection, handshake.MESSAGE_BYTES)
                if key.made(response, "response", challenge):
                    caller.admit = functools.partial(admit, connection, response[: handshake.NAME_BYTES])
                return

    def _see_off(self, caller: _Caller, _: Exception | None) -> None:
        self._callers.pop(caller, None)
        if caller.admit is None:
            caller.connection.close()
        else:
            caller.admit()

    def _sweep(self) -> Steps:
        while True:
            for caller, watch in self._callers.copy().items():
                if caller.deadline_s <= time.monotonic():
                    watch.stop()
            self._accepting.resume(READABLE)
            self._set_timer(_NEXT_SWEEP if self._callers else bytes(len(_NEXT_SWEEP)))
            yield READABLE

    def _sweep_soon(self) -> None:
        self._set_timer(_NEXT_SWEEP)

    def _set_timer(self, when: bytes) -> None:
        calls.libc_with_gil.timerfd_settime(self._timer, 0, when, None)

    def _drop_one(self) -> None:
        """The oldest, and if possible one that has shown no sign of the key."""
        self._callers[min(self._callers, key=lambda each: each.has_greeted)].stop()

    def _drop_all(self) -> None:
        for watch in self._callers.copy().values():
            watch.stop()


def _listen(ip: str, port_range: _ports.PortRange | None) -> socket.socket:
    def bind(port: int) -> socket.socket:
        family, *_, address = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=ip == "::")

    try:
        listening = _ports.bind_within(port_range, bind)
    except OSError as error:
        raise TransportError(f"tcp cannot listen on {ip}: {error}") from None
    listening.setblocking(False)
    with contextlib.suppress(OSError):  # The kernel keeps a silent caller to itself for that long.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, int(PATIENCE_S))
    return listening


def _read(connection: socket.socket, size_bytes: int) -> Generator[int, None, bytes]:
    data = b""
    while len(data := data + calls.receive_now(connection, size_bytes - len(data))) < size_bytes:
        yield READABLE
    return data


def _report(error: Exception | None) -> None:
    if error is not None:
        _log.error("the tcp port takes no more peers", exc_info=error)
