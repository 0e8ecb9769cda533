"""The HTTP server through which receivers find a sender's ranks."""

from __future__ import annotations

import contextlib
import hmac
import http.server
import ipaddress
import secrets
import socket
import socketserver
import threading
import time
import urllib.parse
import warnings
from collections.abc import Callable
from typing import Any, Self

import msgspec

from pdfsm._config import Config, secret_key
from pdfsm.net.channel import resolve
from pdfsm.net.registry import Registry
from pdfsm.wire.codec import sign
from pdfsm.wire.messages import format_addr
from pdfsm.wire.routes import Registration

CHALLENGE, NONCE, SIGNATURE = "Pdfsm-Challenge", "Pdfsm-Nonce", "Pdfsm-Signature"
MAX_BODY_BYTES = 4 << 20
_MAX_CONNECTIONS = 256
_CLIENT_TIMEOUT_S = 5.0
_CHALLENGE_LIFE_NS = 30 * 10**9
_Reply = tuple[int, bytes]


def warn_if_exposed(ip: str, config: Config) -> None:
    if config.secret is None and not ipaddress.ip_address(ip).is_loopback:
        warnings.warn(
            f"pdfsm listens on {ip} without a secret, so whoever reaches it can read and forge transfers. "
            "Set Config.secret on both sides.",
            stacklevel=4,
        )


class BootstrapServer:
    """Serves `/route` and `/health` at the config's `host` and `port`.

    A sender's first rank starts one itself. To keep it apart, name your own in `Config.bootstrap`.
    """

    def __init__(self, config: Config, *, _metrics: Callable[[], _Reply] | None = None) -> None:
        ip = resolve(config.host)
        warn_if_exposed(ip, config)
        try:
            self._server = _Server(ip, config.port, secret_key(config))
        except OSError as error:
            cure = "Choose another port, or join the server that has it with Config(bootstrap=(host, port))"
            raise OSError(
                error.errno,
                f"cannot serve bootstrap at {format_addr((ip, config.port))}: {error.strerror}. {cure}",
            ) from None
        self._server.metrics = _metrics
        self.port: int = self._server.server_address[1]
        self._thread = threading.Thread(target=self._server.serve, name="pdfsm-bootstrap", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.stop()
        self._thread.join()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Server(socketserver.TCPServer):
    allow_reuse_address = True
    request_queue_size = 1024
    metrics: Callable[[], _Reply] | None = None

    def __init__(self, ip: str, port: int, secret: bytes | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self.secret, self.registry, self.lock = secret, Registry(), threading.Lock()
        self._epoch = secrets.token_hex(16)
        self._last_put_ns: dict[int, int] = {}
        self._clients: dict[socket.socket, threading.Thread] = {}
        self._stopping = False
        super().__init__((ip, port), _Handler)

    def serve(self) -> None:
        while not self._stopping:
            self.handle_request()
        for client, thread in self._clients.copy().items():
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            thread.join()

    def stop(self) -> None:
        self._stopping = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def process_request(self, request: Any, client_address: Any) -> None:
        if len(self._clients) >= _MAX_CONNECTIONS:
            self.shutdown_request(request)
            return
        thread = threading.Thread(
            target=self._attend, args=(request, client_address), name="pdfsm-http", daemon=True
        )
        self._clients[request] = thread
        try:
            thread.start()
        except RuntimeError:
            del self._clients[request]
            self.shutdown_request(request)

    def _attend(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                self.finish_request(request, client_address)
        finally:
            self.shutdown_request(request)
            del self._clients[request]

    def challenge(self) -> str:
        return f"{self._epoch}.{time.monotonic_ns()}"

    def issued_ns(self, challenge: str) -> int | None:
        """When this start of the server issued the challenge, if it did, and lately."""
        epoch, _, issued = challenge.partition(".")
        fresh = (
            epoch == self._epoch
            and issued.isdecimal()
            and time.monotonic_ns() - int(issued) < _CHALLENGE_LIFE_NS
        )
        return int(issued) if fresh else None

    def put(self, body: bytes, issued_ns: int) -> _Reply:
        try:
            registration = msgspec.json.decode(body, type=Registration)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            return 400, str(error).encode(errors="replace")
        with self.lock:
            if self.secret is not None and issued_ns <= self._last_put_ns.get(registration.engine_rank, 0):
                return 401, b"this registration is older than the last one for its rank"
            try:
                self.registry.put(registration, time.monotonic())
            except ValueError as error:
                return 409, str(error).encode()
            if self.secret is not None:
                self._last_put_ns[registration.engine_rank] = issued_ns
        return 200, b"OK"

    def route(self, query: str) -> _Reply:
        fields = dict(urllib.parse.parse_qsl(query))
        try:
            rank, dp_rank = (
                (int(fields[name]) for name in ("engine_rank", "target_dp_group")) if fields else (-1, -1)
            )
        except (KeyError, ValueError):
            return 400, b"engine_rank and target_dp_group must both be integers"
        with self.lock:
            latest, address = self.registry.latest, self.registry.address(dp_rank, rank)
            if (rank, dp_rank) == (-1, -1):
                sizes = {
                    "prefill_tp_size": latest and latest.world_size,
                    "prefill_dp_size": latest and latest.dp_size,
                }
                return 200, msgspec.json.encode(sizes | {"pdfsm": self.registry.table()})
        if address is None:
            return 404, b"that rank has not registered"
        return 200, msgspec.json.encode({"rank_ip": address[0], "rank_port": address[1]})

    def health(self) -> _Reply:
        with self.lock:
            ailments = self.registry.ailments(time.monotonic())
        if not ailments:
            return 200, b"OK"
        # This route needs no secret, so with one it tells a stranger nothing more.
        return 503, b"not healthy" if self.secret else "\n".join(ailments[:64]).encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = _CLIENT_TIMEOUT_S
    wbufsize = -1

    def do_GET(self) -> None:
        status, body = self._answer()
        self.send_response(status)
        self.send_header(
            "Content-Type", "application/json" if body.startswith(b"{") else "text/plain; charset=utf-8"
        )
        self.send_header("Content-Length", str(len(body)))
        if self.server.secret is not None:
            nonce = self.headers.get(NONCE, "").encode()
            self.send_header(CHALLENGE, self.server.challenge())
            self.send_header(SIGNATURE, sign(self.server.secret, b"reply", nonce, b"%d" % status, body).hex())
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self) -> _Reply:
        path, _, query = self.path.partition("?")
        length = self.headers.get("Content-Length", "0")
        if (self.command, path) == ("GET", "/health"):
            return self.server.health()
        if (self.command, path) == ("GET", "/metrics") and self.server.metrics is not None:
            if self._authenticate(b"") is None:
                return 401, b"with a secret, metrics are served only at Config.metrics_port"
            return self.server.metrics()
        if path != "/route":
            return 404, b"there are /route and /health"
        if not (length.isascii() and length.isdecimal()) or len(length) > 10 or int(length) > MAX_BODY_BYTES:
            return 413, b"the limit is %d bytes" % MAX_BODY_BYTES
        body = self.rfile.read(int(length))
        issued_ns = self._authenticate(body)
        if issued_ns is None:
            return 401, b"the secret is missing or differs: set the same Config.secret on both sides"
        return self.server.put(body, issued_ns) if self.command == "PUT" else self.server.route(query)

    def _authenticate(self, body: bytes) -> int | None:
        if self.server.secret is None:
            return 0
        challenge, nonce, signature = (self.headers.get(name, "") for name in (CHALLENGE, NONCE, SIGNATURE))
        fields = (each.encode() for each in (self.command, self.path, challenge, nonce))
        if not hmac.compare_digest(
            signature.encode(), sign(self.server.secret, *fields, body).hex().encode()
        ):
            return None
        return self.server.issued_ns(challenge)
