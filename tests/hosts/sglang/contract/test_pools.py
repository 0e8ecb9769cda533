"""Each kind of pool arrives whole, and nothing else is written."""

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError

from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import (
    DESTINATION,
    ROOM,
    SOURCE,
    Pair,
    check_pages,
    check_transfer,
    pair_of,
)


@pytest.mark.parametrize("prefix_pages", [0, 2])
class TestPools:
    @pytest.mark.parametrize("page_size", [1, 16])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
    def test_mha(self, address, prefix_pages, page_size, dtype):
        with pair_of(address, queues.mha, page_size=page_size, dtype=dtype) as pair:
            check_transfer(pair, prefix_pages=prefix_pages)

    def test_mla(self, address, prefix_pages):
        with pair_of(address, queues.mla) as pair:
            check_transfer(pair, prefix_pages=prefix_pages)

    def test_mla_with_a_sparse_index(self, address, prefix_pages):
        with pair_of(address, queues.dsa) as pair:
            check_transfer(pair, [SOURCE], [DESTINATION[prefix_pages:]], prefix_pages)

    def test_a_sliding_window(self, address, prefix_pages):
        with pair_of(address, queues.swa) as pair:
            check_transfer(pair, [[4, 12, 2]], [[13, 3, 10]], prefix_pages)

    @pytest.mark.parametrize("groups", [(16, 16, 32), None])
    def test_mamba_state(self, address, prefix_pages, groups):
        with pair_of(address, queues.mamba, conv_shard_groups=groups) as pair:
            check_transfer(pair, [[4]], [[2]], prefix_pages)

    def test_draft_kv(self, address, prefix_pages):
        sides = (queues.queue(role, queues.mha(), queues.mha(layers=1)[0]) for role in ("prefill", "decode"))
        with Pair(address, sides) as pair:
            assert len(pair.managers[0].kv_args.kv_data_ptrs) == 8
            check_transfer(pair, prefix_pages=prefix_pages)


@pytest.mark.parametrize("drafting", ["prefill", "decode"])
def test_one_side_alone_runs_a_draft_model(address, drafting):
    sides = [
        queues.queue(role, queues.mha(), *([queues.mha(layers=1)[0]] if role == drafting else [None, 16]))
        for role in ("prefill", "decode")
    ]
    with Pair(address, sides) as pair:
        ours, theirs = (each.token_to_kv_pool for each in sides)
        assert {each.poll() for each in pair.transfer()} == {KVPoll.Success}
        check_pages(ours, theirs)
        rows = [each.metadata_buffers for each in sides]
        assert (
            rows[0].output_ids[3].equal(rows[1].output_ids[1]) and not rows[1].output_hidden_states[1].any()
        )


@pytest.mark.parametrize("page_size", [1, 8, 64])
def test_page_sizes_may_differ_and_only_the_prompt_s_tokens_move(address, page_size):
    sides = queues.queue("prefill", queues.mha()), queues.queue("decode", queues.mha(page_size))
    tokens, pages = range(21), np.arange(-(-21 // page_size), 0, -1)
    with Pair(address, sides) as pair:
        ours, theirs = (each.token_to_kv_pool.k_buffer + each.token_to_kv_pool.v_buffer for each in sides)
        expected = [each.clone() for each in theirs]
        for source, result in zip(ours, expected, strict=True):
            for at in tokens:
                result[pages[at // page_size] * page_size + at % page_size] = source[
                    SOURCE[at // 16] * 16 + at % 16
                ]
        sender, receiver = pair.open(requests=[queues.request(address, ROOM, tokens) for _ in sides])
        receiver.send_metadata(pages, 1, [], 0)
        sender.init(2, 3)
        sender.send(np.int32(SOURCE[:1]), num_kv_tokens=16)
        sender.send(np.int32(SOURCE[1:2]), [], num_kv_tokens=5)
        pair.until(lambda: sender.poll() == receiver.poll() == KVPoll.Success)
        assert all(
            torch.equal(*(each.view(torch.int16) for each in both))
            for both in zip(theirs, expected, strict=True)
        )


@pytest.mark.parametrize(
    ("pools", "aux", "cause"),
    [
        ({"head_dim": 16}, {}, "LAYOUT_MISMATCH"),
        ({"dtype": torch.float16}, {}, "bfloat16.*float16"),
        ({}, {"kv_checksum_enabled": True}, "same options for sampling masks and checksums"),
    ],
)
def test_sides_that_differ_fail_the_request(address, pools, aux, cause):
    decode = queues.queue("decode", queues.mha(**pools), **aux)
    with Pair(address, [queues.queue("prefill", queues.mha()), decode]) as pair:
        _, receiver = pair.transfer()
        assert receiver.poll() == KVPoll.Failed
        with pytest.raises(KVTransferError, match=cause):
            receiver.failure_exception()
