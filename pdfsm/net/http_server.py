"""A small HTTP server. A request gets a thread once all of it has come, and none is left after `close`."""

from __future__ import annotations

import contextlib
import http.server
import io
import re
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

from pdfsm import _ports
from pdfsm.access.door import MAX_HELD_BYTES, Dialogue, Door, read_exactly
from pdfsm.wire.messages import format_addr

Reply = tuple[int, bytes]
MAX_HEAD_BYTES, MAX_BODY_BYTES = 16 << 10, 4 << 20
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d{1,10})[ \t]*\r?\n", re.IGNORECASE)


class Request(http.server.BaseHTTPRequestHandler):
    timeout = 5.0
    wbufsize = -1

    def __init__(self, connection: socket.socket, data: bytes, answer: Callable[[Request], None]) -> None:
        self._data, self._answer = data, answer
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = io.BytesIO(self._data)

    def do_GET(self) -> None:
        self._answer(self)

    do_POST = do_PUT = do_GET

    def reply(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        self.send_response(status)
        kind = "application/json" if body.startswith(b"{") else "text/plain; charset=utf-8"
        for name, value in {"Content-Type": kind, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class HttpServer:
    def __init__(
        self, name: str, ip: str, port: int, handle: Callable[[Request], None], max_clients: int, cure: str
    ) -> None:
        """`cure` is the advice to give if the port cannot be bound."""
        try:
            listener = _ports.listen(ip, port)
        except OSError as error:
            text = f"cannot serve {name} at {format_addr((ip, port))}: {error.strerror}. {cure}"
            raise OSError(error.errno, text) from None
        self._handle, self._max_clients = handle, max_clients
        self._clients: dict[socket.socket, tuple[threading.Thread, int]] = {}
        """With the size of each request."""
        self._door = Door(name, listener, _read_request, self._admit)
        self.port = self._door.port

    def close(self) -> None:
        self._door.close()
        for client, (thread, _) in self._clients.copy().items():
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _admit(self, client: socket.socket, data: bytes) -> None:
        sizes = [size_bytes for _, size_bytes in self._clients.copy().values()]
        if len(sizes) < self._max_clients and sum(sizes) < MAX_HELD_BYTES:
            thread = threading.Thread(
                target=self._attend, args=(client, data), name="pdfsm-http", daemon=True
            )
            self._clients[client] = thread, len(data)
            with contextlib.suppress(RuntimeError):
                thread.start()
                return
        self._dismiss(client)

    def _attend(self, client: socket.socket, data: bytes) -> None:
        try:
            with contextlib.suppress(OSError):
                Request(client, data, self._handle)
                client.shutdown(socket.SHUT_WR)
        finally:
            self._dismiss(client)

    def _dismiss(self, client: socket.socket) -> None:
        client.close()
        self._clients.pop(client, None)


def _read_request(_client: socket.socket) -> Dialogue[bytes]:
    """A body that is too large stays unread. Refusing it is the handler's part."""
    data = bytearray()
    while (end := _END_OF_HEAD.search(data, 0, MAX_HEAD_BYTES)) is None:
        if len(data) >= MAX_HEAD_BYTES:
            return None
        data += yield MAX_HEAD_BYTES
    length = _LENGTH.search(data, 0, end.end())
    if length is not None and int(length[1]) <= MAX_BODY_BYTES:
        data += yield from read_exactly(end.end() + int(length[1]) - len(data))
    return bytes(data)
