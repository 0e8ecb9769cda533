"""Serves one rank's `/metrics` and `/health` at `Config.metrics_port`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pdfsm.net.http_server import HttpServer, Reply, Request

_MAX_CONNECTIONS = 16


class StatusServer(HttpServer):
    def __init__(self, ip: str, port: int, pages: Mapping[str, Callable[[Request], Reply]]) -> None:
        def handle(request: Request) -> None:
            page = pages.get(request.path.partition("?")[0]) if request.command == "GET" else None
            request.reply(*(page(request) if page else (404, b"there are /metrics and /health")))

        if port > 65535:
            raise ValueError(f"this rank would serve metrics at port {port}, past 65535: lower metrics_port")
        cure = "Each rank adds its number to metrics_port: give every endpoint a free range"
        super().__init__("metrics", ip, port, handle, _MAX_CONNECTIONS, cure)
