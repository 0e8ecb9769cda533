"""The state that models and drafts keep besides their KV, at the indices that SGLang's own code gives."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool
from sglang.srt.mem_cache.minimax_m3_nvfp4_pool import MiniMaxM3Nvfp4KVPool
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.dflash_draft_ring import DFlashDraftKVRing
from sglang.srt.speculative.domino_corrector import CorrectorContext

from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import (
    DESTINATION,
    SOURCE,
    Pair,
    check_listed,
    check_pages,
    components,
    listed_states,
    move_between_ranks,
    pair_of,
    randomize,
    scramble,
)

ROLES = "prefill", "decode"


def deepseek_v4(ratios=(0, 4, 128), **settings):
    tokens = queues.PAGES * 256
    sizes = {"swa_size": tokens, "c4_size": tokens // 4, "c128_size": tokens // 128, "full_size": tokens}
    states = {"c4_state_pool_size": (queues.PAGES + 1) * 8, "c128_state_pool_size": 0, "max_num_reqs": 4}
    types = {"dtype": torch.float8_e4m3fn, "c4_state_dtype": torch.float32, "c128_state_dtype": torch.float32}
    heads = {"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128}
    layers = {"layer_num": len(ratios), "compression_ratios": list(ratios)}
    about = sizes | states | types | heads | layers | queues.ON_THE_CPU | settings
    return DeepSeekV4TokenToKVPool(page_size=256, swa_page_size=256, **about), None


def minimax(kind=MiniMaxSparseKVPool, dense=(0,), ranks=1, page_size=16, **settings):
    sparse = [each for each in range(3) if each not in dense]
    layers = {
        "dense_layer_ids": [*dense],
        "sparse_layer_ids": sparse,
        "disable_value_sparse_layer_ids": sparse,
    }
    heads = {"head_num": queues.HEADS // ranks, "head_dim": 128, "idx_head_dim": 128}
    about = queues.sized(page_size) | layers | heads | queues.ON_THE_CPU | settings
    return kind(start_layer=0, end_layer=3, **about), None


def minimax_nvfp4(ranks=1):
    return minimax(MiniMaxM3Nvfp4KVPool, (), ranks, 128, dtype=torch.float4_e2m1fn_x2)


@pytest.mark.parametrize("prefix_pages", [0, 2])
class TestListedPools:
    @pytest.mark.parametrize("spare_tokens", [0, 101, 250])
    def test_deepseek_v4(self, address, prefix_pages, spare_tokens):
        with pair_of(address, deepseek_v4) as pair:
            check_listed(pair, ["swa", "c128_state"], prefix_pages, spare_tokens)

    def test_minimax(self, address, prefix_pages):
        with pair_of(address, minimax) as pair:
            check_listed(pair, ["minimax_index_k", "minimax_dense_kv"], prefix_pages)

    def test_minimax_in_nvfp4(self, address, prefix_pages):
        with pair_of(address, minimax_nvfp4) as pair:
            check_listed(pair, ["minimax_index_k"], prefix_pages, 5)


def test_deepseek_v4_with_its_draft(address):
    sides = [queues.queue(role, deepseek_v4(), deepseek_v4([0])[0]) for role in ROLES]
    for each in sides:
        each.draft_token_to_kv_pool.register_mapping(each.token_to_kv_pool.full_to_swa_index_mapping)
    with Pair(address, sides) as pair:
        check_listed(pair, ["swa", "c128_state", "swa"], spare_tokens=3)


def test_each_rank_of_a_wider_decode_gets_all_of_deepseek_v4_s_state():
    sides, lists = [queues.queue("prefill", deepseek_v4()) for _ in range(3)], []
    for seed, built in enumerate(sides):
        with queues.manager_of(built) as manager:
            scramble(manager.kv_args, seed)
            lists.append(components(manager.kv_args)[:-1])
    assert not move_between_ranks(sides[:1], sides[1:], [[4], [3]], [[2], [1]])
    for got in lists[1:]:
        for ours, theirs, source, place in zip(
            lists[0], got, (SOURCE, 4, 3), (DESTINATION, 2, 1), strict=True
        ):
            assert all((b[place] == a[source]).all() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("pools", "is_ahead"), [(queues.mamba, True), (minimax, False), (deepseek_v4, False)]
)
def test_only_state_that_follows_its_layer_is_sent_ahead(pools, is_ahead):
    with queues.manager_of(built := queues.queue("prefill", pools())):
        assert hasattr(built.scheduler.model_worker.forward_batch_generation, "__wrapped__") == is_ahead


def test_deepseek_v4_s_layers_are_never_taken_for_those_of_another_stage(address):
    stage = deepseek_v4((0, 4, 128) * 2, layer_num=3, start_layer=3, end_layer=6)
    with Pair(address, map(queues.queue, ROLES, (stage, deepseek_v4()))) as pair:
        states = map(listed_states, pair.queues, (3, 1), (SOURCE, DESTINATION), (1280, 1280))
        assert "layers0to2" in pair.transfer(*states)[1]._problem


def test_a_window_that_prefill_lists_in_part_fails_the_request(address):
    with pair_of(address, queues.swa) as pair:
        sender, receiver = pair.transfer([[12, 2]], [[13, 3, 10]])
        assert receiver.poll() == KVPoll.Failed and "lists 2 pages of 'swa'" in sender._problem


def test_minimax_moves_between_unequal_tp():
    *halves, whole = pools = [minimax(ranks=ranks)[0] for ranks in (2, 2, 1)]
    for pool in halves:
        randomize(*pool.main_pool.k_buffer, *pool.main_pool.v_buffer)
        torch.manual_seed(0)
        randomize(*pool.index_k_pool.k_buffer)
        torch.seed()
    *senders, receiver = (queues.queue("prefill", (pool, None)) for pool in pools)
    assert not move_between_ranks(senders, [receiver], [SOURCE] * 2, [DESTINATION] * 2)
    joined = {
        name: [torch.cat(each, 1) for each in zip(*(getattr(p.main_pool, name) for p in halves), strict=True)]
        for name in ("k_buffer", "v_buffer")
    }
    check_pages(SimpleNamespace(**joined), whole.main_pool)
    for ours, theirs in zip(halves[0].index_k_pool.k_buffer, whole.index_k_pool.k_buffer, strict=True):
        assert theirs.unflatten(0, (-1, 16))[DESTINATION].equal(ours.unflatten(0, (-1, 16))[SOURCE])


def test_heads_that_move_as_bytes_need_equal_tp():
    *senders, receiver = (queues.queue("prefill", minimax_nvfp4(ranks)) for ranks in (2, 2, 1))
    assert "TP 2" in move_between_ranks(senders, [receiver], [SOURCE], [DESTINATION])


def with_rings(role, is_paged, dcp_size=1, dcp_rank=0):
    built = queues.queue(role, queues.mla())
    pool = queues.mha(layers=1)[0] if is_paged else queues.mla(layers=1)[0]
    size = {"rows_per_req": 64, "page_size": 16} if is_paged else {"rows_per_req": 50 // dcp_size}
    place = {"dcp_size": dcp_size, "dcp_rank": dcp_rank, "req_to_token_rows": 5, "device": "cpu"}
    built.draft_kv_ring = DFlashDraftKVRing(**size, **place, window_left=40, pool=pool)
    block = SimpleNamespace(cross_kv=torch.nn.Linear(4, 8))
    corrector = SimpleNamespace(context_window=7, blocks=[block, block])
    built.corrector_context = CorrectorContext(corrector, pool=pool, req_pool_rows=5)
    return built


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("prefix_pages", [0, 4])
def test_dflash_s_ring_and_corrector(address, is_paged, prefix_pages):
    with Pair(address, (with_rings(role, is_paged) for role in ROLES)) as pair:
        check_listed(pair, ["corrector_ring", "request_row", "draft_ring", "request_row"], prefix_pages)


@pytest.mark.parametrize("rank", [0, 1])
def test_dflash_s_ring_is_dealt_to_the_ranks_of_dcp(address, rank):
    with Pair(address, [with_rings("prefill", False), with_rings("decode", False, 2, rank)]) as pair:
        (ours, theirs), positions = (each.draft_kv_ring for each in pair.queues), torch.arange(39, 80)
        mine, expected = positions[positions % 2 == rank], theirs.pool.kv_buffer[0].clone()
        expected[theirs.locs(torch.tensor(1), mine) // 2] = ours.pool.kv_buffer[0][
            ours.locs(torch.tensor(3), mine)
        ]
        states = map(listed_states, pair.queues, (3, 1), (SOURCE, DESTINATION), (80, 80))
        assert pair.transfer(*states)[1].poll() == KVPoll.Success
        assert theirs.pool.kv_buffer[0].view(torch.int16).equal(expected.view(torch.int16))


def mamba_rank(rank, ranks, groups, is_mamba2):
    """With the model's number of each channel that it convolves. For Mamba2, its weight loader tells."""
    listed = None if is_mamba2 else (16, 16, 32)
    built = queues.queue("prefill", queues.mamba(ranks, listed, groups))
    if not is_mamba2:
        return built, torch.cat([each.chunk(ranks)[rank] for each in torch.arange(64).split(listed)])
    with get_parallel().override(
        tp_size=ranks,
        attn_tp_size=ranks,
        moe_tp_size=ranks,
        tp_rank=rank,
        attn_tp_rank=rank,
        moe_tp_rank=rank,
    ):
        mixer = MambaMixer2(queues.mamba_params(ranks, None, groups), 16, True, False, groups)
        # On a CPU, the loader pads a lone group instead of repeating it.
        with mock.patch("sglang.srt.layers.attention.mamba.mamba.is_cpu", bool):
            mixer.conv1d.bias.weight_loader(mixer.conv1d.bias, torch.arange(32.0 + 2 * groups * 8))
    built.scheduler.tp_worker.model_runner.model.mixer = mixer
    return built, mixer.conv1d.bias.long()


@pytest.mark.parametrize(("senders", "receivers"), [(2, 1), (1, 2)])
@pytest.mark.parametrize(("groups", "is_mamba2"), [(2, False), (2, True), (1, True)])
def test_mamba_state_moves_between_unequal_tp(senders, receivers, groups, is_mamba2):
    def shares(side):
        for rank, (built, channels) in enumerate(side):
            cache = built.req_to_token_pool.mamba_pool.mamba_cache
            yield cache.conv[0], conv[:, channels]
            yield cache.temporal, temporal.chunk(len(side), 1)[rank]

    conv, temporal = torch.randn(2, 32 + 16 * groups, 3).bfloat16(), torch.randn(2, 4, 8, 8)
    sides = [
        [mamba_rank(at, ranks, groups, is_mamba2) for at in range(ranks)] for ranks in (senders, receivers)
    ]
    for slots, share in shares(sides[0]):
        slots[:, 4] = share
    assert not move_between_ranks(*([built for built, _ in side] for side in sides), [[4]], [[2]])
    assert all(slots[:, 2].equal(share) for slots, share in shares(sides[1]))


def test_a_convolution_of_an_unknown_order_needs_equal_tp():
    *senders, receiver = (queues.queue("prefill", queues.mamba(ranks, None)) for ranks in (2, 2, 1))
    assert "conv0" in move_between_ranks(senders, [receiver], [[4]], [[2]])
