"""What a scheduler asks of prefill's HTTP process, or tells it. No call here waits."""

from __future__ import annotations

import contextlib
import functools
import http.client
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from sglang.srt.utils.network import NetworkAddress

from pdfsm._config import Config, secret_key
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.wire.messages import Address

INFO_PATH, DP_RANK_PATH = "/sglang/info", "/sglang/dp_rank"
_THREADS = 16


class PrefillInfo(msgspec.Struct, frozen=True):
    dp_size: Annotated[int, Meta(ge=1)]
    follow_bootstrap_room: bool
    http_port: int
    problem: str = ""
    """Why every request to this address must fail."""


class Placement(msgspec.Struct, frozen=True):
    room: int
    dp_rank: int


def parse_address(text: str) -> Address:
    address = NetworkAddress.parse(text)
    return address.host, address.port


class Directory:
    def __init__(self, config: Config, recompute_timeout_s: float) -> None:
        self.prefills: dict[str, PrefillInfo] = {}
        self.last_error = "", ""
        """The address of the latest lookup that failed, and why."""
        self.executor = ThreadPoolExecutor(_THREADS, "pdfsm-sglang")
        # These last as long as a prefill, and must not keep lookups waiting.
        self._recomputes = ThreadPoolExecutor(_THREADS, "pdfsm-recompute")
        self._recompute_timeout_s, self._asking = recompute_timeout_s, set[str]()
        self._client = functools.partial(BootstrapClient, secret=secret_key(config), insecure=config.insecure)

    def look_up(self, address: str) -> bool:
        if address not in self.prefills and address not in self._asking:
            self._asking.add(address)
            self.executor.submit(self._look_up, address).add_done_callback(
                lambda _: self._asking.discard(address)
            )
        return address in self.prefills

    def tell_dp_rank(self, server: Address, placement: Placement, on_error: Callable[[str], None]) -> None:
        def tell() -> None:
            try:
                self._client(server).request("PUT", DP_RANK_PATH, msgspec.json.encode(placement))
            except BootstrapError as error:
                on_error(f"the bootstrap server was not told its DP rank: {error}")

        self.executor.submit(tell)

    def recompute(
        self, address: str, info: PrefillInfo, payload: Any, on_error: Callable[[str], None]
    ) -> None:
        """Asks prefill to compute a retracted request again, into the same room."""

        def ask() -> None:
            host, timeout_s = parse_address(address)[0], self._recompute_timeout_s
            try:
                with contextlib.closing(http.client.HTTPConnection(host, info.http_port, timeout_s)) as link:
                    body = msgspec.json.encode(payload)
                    link.request("POST", "/generate", body, {"Content-Type": "application/json"})
                    if (reply := link.getresponse()).status != 200:
                        on_error(f"prefill answered {reply.status} when asked to compute the request again")
            except (OSError, TypeError, http.client.HTTPException) as error:
                on_error(f"prefill could not be asked to compute the request again: {error}")

        self._recomputes.submit(ask)

    def _look_up(self, address: str) -> None:
        try:
            reply = self._client(parse_address(address)).request("GET", INFO_PATH)
            self.prefills[address] = msgspec.json.decode(reply, type=PrefillInfo)
        except (BootstrapError, ValueError) as error:
            problem = f"the bootstrap server at {address} cannot be used: {error}"
            if isinstance(error, BootstrapError) and not (error.final or error.status):
                self.last_error = address, problem
            else:
                cure = "Start prefill with --disaggregation-transfer-backend pdfsm, and the same PDFSM_SECRET"
                self.prefills[address] = PrefillInfo(1, True, 0, f"{problem}. {cure}")
