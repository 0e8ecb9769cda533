"""Prefill's bootstrap server, which answers alike in every engine, and what the others ask of it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from pdfsm._config import Config, secret_key
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.net.bootstrap_server import BootstrapServer, HostRoute
from pdfsm.net.channel import own_address, resolve
from pdfsm.net.http_server import Reply
from pdfsm.transports.sharing import machine
from pdfsm.wire.messages import format_addr

_INFO_PATH, _DP_RANK_PATH = "/prefill", "/prefill/dp_rank"
_REMEMBERED_ROOMS = 65536


class PrefillInfo(msgspec.Struct, frozen=True):
    engine: str
    dp_size: Annotated[int, Meta(ge=1)] = 1
    follow_bootstrap_room: bool = True
    """A request runs on the DP rank `room % dp_size`. Otherwise `/query_dp_ranks` says where."""
    http_port: int = 0
    """Where an SGLang decode may ask for a retracted request again."""
    problem: str = ""
    """Why every request to this address must fail."""

    def check_rooms_lead_to_ranks(self) -> None:
        if self.dp_size > 1 and not self.follow_bootstrap_room:
            raise ValueError(
                "decode could not tell which of prefill's DP ranks has the request. "
                "Start prefill with --load-balance-method follow_bootstrap_room"
            )


class _Placement(msgspec.Struct, frozen=True):
    room: int
    dp_rank: int


class _Query(msgspec.Struct):
    bootstrap_rooms: list[int]


class Whereabouts(NamedTuple):
    """Of a `PrefillServer`, for the rank that runs it to tell the others."""

    host: str
    """For decode, and for ranks on other machines."""
    port: int
    own_ip: str
    machine: str

    @classmethod
    def here(cls, config: Config, port: int) -> Whereabouts:
        ip = resolve(config.host)
        return cls(config.advertise_host or ip, port, own_address(ip), machine())

    def from_this_rank(self) -> tuple[str, int]:
        return self.own_ip if self.machine == machine() else self.host, self.port


class PrefillServer:
    def __init__(
        self, config: Config, info: PrefillInfo, engine_id: str, metrics: Callable[[], bytes] | None = None
    ) -> None:
        """`metrics` returns nothing while there is no endpoint."""
        self._dp_ranks, self._lock = OrderedDict[int, int](), threading.Lock()
        about = msgspec.json.encode(info)
        listing = msgspec.json.encode({"0": {"engine_id": engine_id, "worker_addr": {}}})
        routes = {
            _INFO_PATH: HostRoute(lambda _: (200, about)),
            _DP_RANK_PATH: HostRoute(self._note_dp_rank),
            # SGLang's own code asks the first, and routers that pair by `transfer_id` the second.
            "/query_dp_ranks": HostRoute(self._find_dp_ranks, is_signed=False),
            "/query": HostRoute(lambda _: (200, listing), is_signed=False),
        }

        def scrape() -> Reply:
            return (200, text) if metrics and (text := metrics()) else (503, b"not running")

        self._server = BootstrapServer(config, _metrics=scrape if metrics else None, _host_routes=routes)
        self.port = self._server.port

    def close(self) -> None:
        self._server.close()

    def _note_dp_rank(self, body: bytes) -> Reply:
        placement = msgspec.json.decode(body, type=_Placement)
        with self._lock:
            self._dp_ranks[placement.room] = placement.dp_rank
            if len(self._dp_ranks) > _REMEMBERED_ROOMS:
                self._dp_ranks.popitem(last=False)
        return 200, b"OK"

    def _find_dp_ranks(self, body: bytes) -> Reply:
        rooms = msgspec.json.decode(body, type=_Query).bootstrap_rooms
        with self._lock:
            found = {str(room): self._dp_ranks[room] for room in rooms if room in self._dp_ranks}
        return 200, msgspec.json.encode(found)


def ask_prefill(config: Config, server: tuple[str, int]) -> PrefillInfo:
    """It blocks. Raises `ConnectionError` if a later try may succeed."""
    try:
        return msgspec.json.decode(_client(config, server).request("GET", _INFO_PATH), type=PrefillInfo)
    except (BootstrapError, ValueError) as error:
        problem = f"the bootstrap server at {format_addr(server)} cannot be used: {error}"
        if isinstance(error, BootstrapError) and not (error.final or error.status):
            raise ConnectionError(problem) from None
        cure = (
            "Start prefill with this release of pdfsm as its backend or connector, and the same PDFSM_SECRET"
        )
        return PrefillInfo("unknown", problem=f"{problem}. {cure}")


def tell_dp_rank(config: Config, server: tuple[str, int], room: int) -> None:
    """It blocks. Raises `ConnectionError`."""
    try:
        body = msgspec.json.encode(_Placement(room, config.dp_rank))
        _client(config, server).request("PUT", _DP_RANK_PATH, body)
    except BootstrapError as error:
        raise ConnectionError(f"the bootstrap server was not told its DP rank: {error}") from None


def on_this_machine(host: str, port: int) -> tuple[str, int]:
    """Where a rank reaches a server that its own machine has bound to `host`."""
    return own_address(host), port


def url_of(host: str, port: int) -> str:
    return f"http://{format_addr((host, port))}"


def _client(config: Config, server: tuple[str, int]) -> BootstrapClient:
    return BootstrapClient(server, secret_key(config), config.insecure)
