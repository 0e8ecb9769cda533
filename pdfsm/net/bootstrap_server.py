"""The HTTP server through which receivers find a sender's ranks."""

from __future__ import annotations

import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Self

import attrs
import msgspec

from pdfsm._config import Config, check_exposure
from pdfsm._ports import bind_within
from pdfsm.access.policy import SECRET_CURE, Access
from pdfsm.net.channel import resolve
from pdfsm.net.http_server import MAX_BODY_BYTES, HttpServer, Reply, Request
from pdfsm.net.registry import Registry
from pdfsm.net.signing import UNSIGNED, Signer
from pdfsm.wire.routes import Complaint, Registration

_MAX_CONNECTIONS = 64


@attrs.frozen
class HostRoute:
    """A route that an engine's router or decode side expects on the bootstrap port."""

    answer: Callable[[bytes], Reply]
    """Takes the request's body."""
    is_signed: bool = True
    """If not, then with a secret it answers anyone."""


class BootstrapServer:
    """Serves `/route` and `/health` at the config's `host` and `port`.

    A sender's first rank starts one itself. To keep it apart, name your own in `Config.bootstrap`.
    """

    def __init__(
        self,
        config: Config,
        *,
        _metrics: Callable[[], Reply] | None = None,
        _host_routes: Mapping[str, HostRoute] | None = None,
    ) -> None:
        ip = resolve(config.host)
        check_exposure(config, ip)
        cure = "Choose another port, or join the server that has it with Config(bootstrap=(host, port))"
        routes = _Routes(Access.of(config), _metrics, _host_routes or {})
        self._server = bind_within(
            None if config.port else config.port_range,
            lambda port: HttpServer(
                "bootstrap", ip, config.port or port, routes.handle, _MAX_CONNECTIONS, cure
            ),
        )
        self.port: int = self._server.port

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Routes:
    def __init__(
        self, access: Access, metrics: Callable[[], Reply] | None, host_routes: Mapping[str, HostRoute]
    ) -> None:
        self.access, self.secret, self.metrics = access, access.secret, metrics
        self.registry, self.lock = Registry(), threading.Lock()
        self._host_routes = {"/unreachable": HostRoute(self.note_complaint), **host_routes}
        self._signer = Signer(access.secret)
        self._last_put_ns: dict[tuple[int, int, int], int] = {}

    def handle(self, request: Request) -> None:
        self._signer.reply(request, *self._answer(request))

    def put(self, body: bytes, issued_ns: int) -> Reply:
        try:
            registration = msgspec.json.decode(body, type=Registration)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            return 400, str(error).encode(errors="replace")
        with self.lock:
            if self.secret is not None and issued_ns <= self._last_put_ns.get(registration.place, 0):
                return 401, b"this registration is older than the last one for its rank"
            try:
                self.registry.put(registration, time.monotonic())
            except ValueError as error:
                return 409, str(error).encode()
            if self.secret is not None:
                self._last_put_ns[registration.place] = issued_ns
            complaints = self.registry.complaints_about(registration)
        return 200, msgspec.json.encode(complaints) if complaints else b"OK"

    def note_complaint(self, body: bytes) -> Reply:
        with self.lock:
            self.registry.complain(msgspec.json.decode(body, type=Complaint))
        return 200, b"OK"

    def route(self, query: str) -> Reply:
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
                    "model_id": self.registry.model_id(),
                }
                return 200, msgspec.json.encode(sizes | {"pdfsm": self.registry.table()})
        if address is None:
            return 404, b"that rank has not registered"
        return 200, msgspec.json.encode({"rank_ip": address[0], "rank_port": address[1]})

    def health(self, is_trusted: bool) -> Reply:
        with self.lock:
            errors = self.registry.errors(time.monotonic())
        if not errors:
            return 200, b"OK"
        # Anyone may ask, so a stranger is told nothing more.
        return 503, "\n".join(errors[:64]).encode() if is_trusted else b"not healthy"

    def _answer(self, request: Request) -> Reply:
        path, _, query = request.path.partition("?")
        length = request.headers.get("Content-Length", "0")
        is_trusted = self.access.trusts(request.connection)
        if (request.command, path) == ("GET", "/health"):
            return self.health(is_trusted)
        if self.secret is None and not is_trusted:
            return 403, f"without a secret, it serves only its own user. {SECRET_CURE}".encode()
        if (request.command, path) == ("GET", "/metrics") and self.metrics is not None:
            if self._signer.issued_ns(request) is None:
                return 401, b"with a secret, metrics are served only at Config.metrics_port"
            return self.metrics()
        host_route = self._host_routes.get(path)
        if host_route is None and (path != "/route" or request.command == "POST"):
            return 404, b"there are /route and /health"
        if not (length.isascii() and length.isdecimal()) or len(length) > 10 or int(length) > MAX_BODY_BYTES:
            return 413, b"the limit is %d bytes" % MAX_BODY_BYTES
        body = request.rfile.read(int(length))
        issued_ns = self._signer.issued_ns(request, body)
        if host_route is not None and (issued_ns is not None or not host_route.is_signed):
            try:
                return host_route.answer(body)
            except (msgspec.MsgspecError, ValueError, RecursionError) as error:
                return 400, str(error).encode(errors="replace")
        if issued_ns is None:
            return UNSIGNED
        return self.put(body, issued_ns) if request.command == "PUT" else self.route(query)
