"""Serves one rank's `/metrics` and `/health` at `Config.metrics_port`."""

from __future__ import annotations

import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from typing import Any

from pdfsm.wire.messages import format_addr

_MAX_CONNECTIONS = 16
_CLIENT_TIMEOUT_S = 5.0


class StatusServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, ip: str, port: int, pages: Mapping[str, Callable[[], tuple[int, bytes]]]) -> None:
        if port > 65535:
            raise ValueError(f"this rank would serve metrics at port {port}, past 65535: lower metrics_port")
        self.address_family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        try:
            super().__init__((ip, port), _Handler)
        except OSError as error:
            cure = "Each rank adds its number to metrics_port: give every endpoint a free range"
            raise OSError(
                error.errno, f"cannot serve metrics at {format_addr((ip, port))}: {error.strerror}. {cure}"
            ) from None
        self.pages = pages
        self.port: int = self.server_address[1]
        self._clients: set[object] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="pdfsm-status", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients.add(request)
        return len(self._clients) <= _MAX_CONNECTIONS

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):
            super().finish_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._clients.discard(request)
        super().shutdown_request(request)

    def _serve(self) -> None:
        while not self._stopping:
            self.handle_request()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: StatusServer
    timeout = _CLIENT_TIMEOUT_S
    wbufsize = -1

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0])
        status, body = page() if page else (404, b"there are /metrics and /health")
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
