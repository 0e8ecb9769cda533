"""pdfsm's bootstrap server in prefill's HTTP process, with what decode needs to find a request's DP group."""

from __future__ import annotations

import threading
from collections import OrderedDict

import msgspec
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer
from sglang.srt.runtime_context import get_parallel, get_serving

from pdfsm._config import Config
from pdfsm.engine.settings import read_config
from pdfsm.hosts.sglang._directory import DP_RANK_PATH, INFO_PATH, Placement, PrefillInfo
from pdfsm.net.bootstrap_server import BootstrapServer, HostRoute
from pdfsm.net.http_server import Reply

_REMEMBERED_ROOMS = 65536


class _Query(msgspec.Struct):
    bootstrap_rooms: list[int]


class PdfsmBootstrapServer(BaseKVBootstrapServer):  # type: ignore[misc]
    def __init__(self, host: str, port: int) -> None:
        parallel = get_parallel()
        follows_room = parallel.load_balance_method == "follow_bootstrap_room"
        info = msgspec.json.encode(PrefillInfo(parallel.num_dp_ranks, follows_room, get_serving().port))
        self._dp_ranks, self._lock = OrderedDict[int, int](), threading.Lock()
        routes = {
            INFO_PATH: HostRoute(lambda _: (200, info)),
            DP_RANK_PATH: HostRoute(self._note_dp_rank),
            # SGLang's own code asks this, and knows no secret.
            "/query_dp_ranks": HostRoute(self._find_dp_ranks, is_signed=False),
        }
        ours = read_config()
        config = Config(
            host=host, advertise_host="unused", port=port, secret=ours.secret, insecure=ours.insecure
        )
        self._server = BootstrapServer(config, _host_routes=routes)

    def close(self) -> None:
        self._server.close()

    def _note_dp_rank(self, body: bytes) -> Reply:
        placement = msgspec.json.decode(body, type=Placement)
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
