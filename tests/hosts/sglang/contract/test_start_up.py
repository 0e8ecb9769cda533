"""What the plugin checks before it serves."""

import importlib.metadata
import logging
import sys
from types import SimpleNamespace

import pytest
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.pd_disaggregation_hook import handle_pd_disaggregation
from sglang.srt.arg_groups.resolution_hooks import run_hook
from sglang.srt.arg_groups.speculative_hook import _resolve_dflash_draft_kv_ring
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_serving, get_spec
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from pdfsm.hosts.sglang import _manager, _plugin
from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import ROOM, backend, outcome, pair_of


def test_what_cannot_be_served_is_refused_at_start_up():
    pool, _ = queues.mha()
    pool.__class__ = type("AnotherPool", (type(pool),), {})
    with pytest.raises(ValueError, match="cannot move a AnotherPool"):
        queues.queue("prefill", (pool, None))._init_kv_manager()
    built = queues.queue("decode", queues.dsa())
    built.scheduler.enable_hisparse = True
    built.scheduler.hisparse_coordinator = SimpleNamespace(mem_pool_host=built.token_to_kv_pool)
    with pytest.raises(ValueError, match="HiSparse with DeepSeek-V4, MiniMax or a draft"):
        built._init_kv_manager()


@pytest.mark.parametrize(
    "options",
    [
        {"disaggregation_mode": "decode", "dcp_size": 2},
        {
            "disaggregation_mode": "prefill",
            "pp_size": 2,
            "disaggregation_decode_allocation_policy": "prefill_complete",
        },
    ],
)
def test_sglang_admits_pdfsm_to_features_that_it_keeps_for_listed_backends(options):
    def resolved(name):
        args = ServerArgs(model_path="dummy", disaggregation_transfer_backend=name, **options)
        run_hook(handle_pd_disaggregation, args)
        return resolving_view(args).disaggregation_transfer_backend

    assert resolved("pdfsm") == "pdfsm"
    with pytest.raises(ValueError, match=r"(?i)mooncake"):
        resolved("another")


@pytest.mark.parametrize(("name", "cause"), [("pdfsm", "no window index path"), ("mori", "does not send")])
def test_sglang_admits_pdfsm_to_dflash_s_ring(name, cause):
    """It goes on to its next check, which is of the draft's attention backend."""

    def handle_speculative_decoding(args):
        _resolve_dflash_draft_kv_ring(args)

    args = ServerArgs(model_path="dummy", disaggregation_mode="decode", disaggregation_transfer_backend=name)
    with envs.SGLANG_ENABLE_DFLASH_DRAFT_KV_RING.override(True), pytest.raises(ValueError, match=cause):
        run_hook(handle_speculative_decoding, args)
    assert resolving_view(args).disaggregation_transfer_backend == name


def test_sglang_admits_pdfsm_to_dflash_s_corrector(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}')
    args = ServerArgs(model_path="dummy", speculative_draft_model_path=str(tmp_path))
    with get_spec().override(speculative_draft_model_path=str(tmp_path)):
        SpeculativeAlgorithm.DFLASH.create_worker(args)
    check = sys.modules["sglang.srt.speculative.dflash_worker_v2"].check_corrector_pd_transfer
    check(disaggregation_mode="prefill", transfer_backend="pdfsm")
    with pytest.raises(ValueError, match="corrector"):
        check.__wrapped__(disaggregation_mode="prefill", transfer_backend="pdfsm")


def test_only_a_server_on_loopback_starts_without_a_secret(address, monkeypatch):
    monkeypatch.delenv("PDFSM_HOST")
    monkeypatch.delenv("SGLANG_HOST_IP")
    monkeypatch.setattr(_manager, "get_local_ip_auto", lambda: "192.0.2.1")
    with pair_of(address, queues.mha) as pair:
        assert outcome(pair, [queues.request(address, ROOM) for _ in range(2)]) == "served"
    with get_serving().override(host="0.0.0.0"), pytest.raises(ValueError, match="PDFSM_SECRET"):
        queues.queue("decode", queues.mha())._init_kv_manager()
    with pytest.raises(ValueError, match="PDFSM_SECRET"):
        backend("BOOTSTRAP_SERVER")("0.0.0.0", 0)


def test_a_missing_member_is_named(monkeypatch):
    built = queues.queue("prefill", queues.mha())
    del built.scheduler.ingest_requests
    with pytest.raises(RuntimeError, match=r"needs .*\.ingest_requests, which SGLang 1\.0\.1 lacks"):
        built._init_kv_manager()
    monkeypatch.delattr("sglang.srt.disaggregation.utils.ABORT_REASON_DECODE")
    with pytest.raises(RuntimeError, match="ABORT_REASON_DECODE, which SGLang"):
        _plugin._select.__wrapped__(TransferBackend)


def test_an_untested_version_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "9.9")
    with caplog.at_level(logging.WARNING):
        _plugin._select.__wrapped__(TransferBackend)
    assert "tested with SGLang 1.0.1, and this is 9.9" in caplog.text


def test_other_backends_are_left_alone():
    assert get_kv_class(TransferBackend("fake"), KVClassType.SENDER).__name__ == "FakeKVSender"
    with pytest.raises(ValueError, match="pdfsn"):
        TransferBackend("pdfsn")
