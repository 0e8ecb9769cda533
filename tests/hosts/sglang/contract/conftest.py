"""The plugin against SGLang's own classes, for what its CPU servers cannot run."""

import contextlib
import socket

import pytest

pytest.importorskip("sglang", reason="this runs in SGLang's environment: tools/run sglang contract")

from sglang.srt import plugins
from sglang.srt.runtime_context import get_context, get_parallel

plugins.load_plugins()

from tests.hosts.sglang.contract.pairs import backend  # noqa: E402

RANKS = dict.fromkeys(
    ["tp_rank", "pp_rank", "attn_tp_rank", "attn_dp_rank", "attn_cp_rank", "attn_dcp_rank", "dp_rank"], 0
)


@pytest.fixture(autouse=True)
def address(monkeypatch):
    monkeypatch.setenv("PDFSM_HOST", "127.0.0.1")
    monkeypatch.setenv("PDFSM_STAGING_BYTES", str(1 << 20))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        get_context().override_server_args(
            disaggregation_bootstrap_port=port,
            disaggregation_mode="prefill",
            disaggregation_transfer_backend="pdfsm",
            device="cpu",
        ),
        get_parallel().override(**RANKS),
        contextlib.closing(backend("BOOTSTRAP_SERVER")("127.0.0.1", port)),
    ):
        yield f"127.0.0.1:{port}"
