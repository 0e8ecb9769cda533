"""What a scheduler asks of prefill's HTTP process, or tells it. No call here waits."""

from __future__ import annotations

import contextlib
import http.client
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from sglang.srt.utils.network import NetworkAddress

from pdfsm import Config
from pdfsm.engine.bootstrap import PrefillInfo, ask_prefill, tell_dp_rank

_THREADS = 16


def parse_address(text: str) -> tuple[str, int]:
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
        self._config = config

    def look_up(self, address: str) -> bool:
        if address not in self.prefills and address not in self._asking:
            self._asking.add(address)
            self.executor.submit(self._look_up, address).add_done_callback(
                lambda _: self._asking.discard(address)
            )
        return address in self.prefills

    def tell_dp_rank(self, server: tuple[str, int], room: int, on_error: Callable[[str], None]) -> None:
        def tell() -> None:
            try:
                tell_dp_rank(self._config, server, room)
            except ConnectionError as error:
                on_error(str(error))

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

    def close(self) -> None:
        for threads in self.executor, self._recomputes:
            threads.shutdown(wait=False, cancel_futures=True)

    def _look_up(self, address: str) -> None:
        try:
            self.prefills[address] = ask_prefill(self._config, parse_address(address))
        except ConnectionError as error:
            self.last_error = address, str(error)
        except ValueError as error:
            self.prefills[address] = PrefillInfo("unknown", problem=str(error))
