"""Serves one rank's `/metrics`, `/health` and `/requests` at `Config.metrics_port`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pdfsm.access.policy import SECRET_CURE, Access
from pdfsm.net.http_server import HttpServer, Reply, Request
from pdfsm.net.signing import Signer

_MAX_CONNECTIONS = 16
_Pages = Mapping[str, Callable[[Request], Reply]]


class StatusServer(HttpServer):
    def __init__(self, ip: str, port: int, access: Access, public: _Pages, private: _Pages) -> None:
        """`private` pages are served only to those who could be the endpoint's peers."""
        if port > 65535:
            raise ValueError(f"this rank would serve metrics at port {port}, past 65535: lower metrics_port")
        signer, pages = Signer(access.secret), {**public, **private}

        def answer(request: Request) -> Reply:
            path = request.path.partition("?")[0]
            if request.command != "GET" or path not in pages:
                return 404, f"there are {', '.join(pages)}".encode()
            if path in private and signer.issued_ns(request) is None:
                return 401, b"it needs the secret: use `pdfsm requests`, with the same PDFSM_SECRET"
            if path in private and access.secret is None and not access.trusts(request.connection):
                return 403, f"without a secret, it serves only its own user. {SECRET_CURE}".encode()
            return pages[path](request)

        cure = "Each rank adds its number to metrics_port: give every endpoint a free range"
        super().__init__(
            "metrics", ip, port, lambda each: signer.reply(each, *answer(each)), _MAX_CONNECTIONS, cure
        )
