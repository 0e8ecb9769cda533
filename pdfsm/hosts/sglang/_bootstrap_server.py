"""pdfsm's bootstrap server in prefill's HTTP process."""

from __future__ import annotations

from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer
from sglang.srt.runtime_context import get_parallel, get_serving

from pdfsm import Config
from pdfsm.engine.bootstrap import PrefillInfo, PrefillServer
from pdfsm.engine.settings import read_config
from pdfsm.hosts.sglang._plugin import ENGINE


class PdfsmBootstrapServer(BaseKVBootstrapServer):  # type: ignore[misc]
    def __init__(self, host: str, port: int) -> None:
        ours = read_config()
        config = Config(
            host=host, advertise_host="unused", port=port, secret=ours.secret, insecure=ours.insecure
        )
        self._server = PrefillServer(config, prefill_info(), ENGINE)

    def close(self) -> None:
        self._server.close()


def prefill_info() -> PrefillInfo:
    parallel = get_parallel()
    follows_room = parallel.load_balance_method == "follow_bootstrap_room"
    return PrefillInfo(ENGINE, parallel.num_dp_ranks, follows_room, get_serving().port)
