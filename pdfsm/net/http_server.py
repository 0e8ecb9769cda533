"""A small HTTP server: a thread for each connection, up to a limit, and none left after `close`."""

from __future__ import annotations

import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from typing import Any

from pdfsm import _ports
from pdfsm.wire.messages import format_addr

Reply = tuple[int, bytes]


class Request(http.server.BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 5.0
    wbufsize = -1

    def do_GET(self) -> None:
        self.server.handle(self)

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


class HttpServer(socketserver.TCPServer):
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(
        self, name: str, ip: str, port: int, handle: Callable[[Request], None], max_clients: int, cure: str
    ) -> None:
        """`cure` is the advice to give if the port cannot be bound."""
        self.address_family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        try:
            super().__init__((ip, port), Request)
        except OSError as error:
            text = f"cannot serve {name} at {format_addr((ip, port))}: {error.strerror}. {cure}"
            raise OSError(error.errno, text) from None
        self.handle, self._max_clients, self._stopping = handle, max_clients, False
        self.port: int = self.server_address[1]
        _ports.listening.add(self.port)
        self._clients: dict[socket.socket, threading.Thread] = {}
        self._thread = threading.Thread(target=self._serve, name=f"pdfsm-{name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.server_close()
        _ports.listening.discard(self.port)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return len(self._clients) < self._max_clients

    def process_request(self, request: Any, client_address: Any) -> None:
        thread = self._clients[request] = threading.Thread(
            target=self._attend, args=(request, client_address), name="pdfsm-http", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            self.shutdown_request(request)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._clients.pop(request, None)

    def _serve(self) -> None:
        while not self._stopping:
            self.handle_request()
        for client, thread in self._clients.copy().items():
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _attend(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                self.finish_request(request, client_address)
        finally:
            self.shutdown_request(request)
