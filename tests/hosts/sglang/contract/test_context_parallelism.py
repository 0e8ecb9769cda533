"""DCP, against the rows that SGLang's pool says a rank owns, and the ranks of attention CP."""

import contextlib

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_parallel

from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import DESTINATION, ROOM, SOURCE, Pair, check_transfer, listed_states


@contextlib.contextmanager
def on_rank(rank, size=2):
    """Each rank is an endpoint of its own here, so they need no process group."""
    with get_parallel().override(attn_dcp_size=size, attn_dcp_rank=rank, dcp_enabled=size > 1):
        yield


def slots(pages, page_size, tokens):
    return torch.tensor(pages)[tokens // page_size] * page_size + tokens % page_size


def draft_of(kind, dcp_size):
    """An MLA draft is dealt out like its target. Any other holds every token on every rank."""
    if kind == "mha":
        return queues.mha(16 * dcp_size, layers=1)[0]
    return queues.mla(layers=1)[0] if kind else None


def per_token(built):
    pools = filter(None, [built.token_to_kv_pool, built.draft_token_to_kv_pool])
    for pool in pools:
        is_whole = isinstance(pool, MHATokenToKVPool)
        for each in pool.k_buffer + pool.v_buffer if is_whole else pool.kv_buffer:
            yield each.view(torch.int16), is_whole


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("pools", "draft", "prefill_size", "prefix_pages"),
    [
        (queues.mla, None, 1, 0),
        (queues.mla, None, 2, 1),
        (queues.mla, "mla", 1, 1),
        (queues.mla, "mha", 1, 1),
        (queues.dsa, None, 1, 0),
        (queues.dsa, None, 1, 1),
    ],
)
def test_each_rank_gets_the_tokens_that_it_owns(address, rank, pools, draft, prefill_size, prefix_pages):
    def sides():
        for role, size in ("prefill", prefill_size), ("decode", 2):
            with on_rank(rank % size, size):
                yield queues.queue(role, pools(), draft_of(draft, size))

    with Pair(address, sides()) as pair:
        prefill, decode = pair.queues
        ours, theirs = (each.token_to_kv_pool_allocator.page_size for each in pair.queues)
        num_tokens, prefix = 2 * theirs + 7, prefix_pages * theirs
        source, destination = SOURCE[: -(-num_tokens // ours)], DESTINATION[:3]
        tokens = torch.arange(prefix, num_tokens)
        sent, wanted = slots(source, ours, tokens), slots(destination, theirs, tokens)
        with on_rank(rank):
            rows = decode.token_to_kv_pool.owned_write_rows(wanted)
            received_states = listed_states(decode, 1, destination, num_tokens, prefix)
        expected = [each.clone() for each, _ in per_token(decode)]
        for result, (values, is_whole) in zip(expected, per_token(prefill), strict=True):
            if is_whole:
                result[wanted] = values[sent]
            else:
                result[rows[rows >= 0]] = values[sent[rows >= 0] // prefill_size]
        sender, receiver = pair.open(
            requests=[queues.request(address, ROOM, range(num_tokens)) for _ in "pd"]
        )
        receiver.send_metadata(np.int32(destination[prefix_pages:]), 1, received_states, prefix)
        sender.init(len(source), 3)
        sender.send(np.int32(source[:1]), None, ours)
        sender.send(np.int32(source[1:]), listed_states(prefill, 3, source, num_tokens), num_tokens - ours)
        pair.until(lambda: receiver.poll() in (KVPoll.Success, KVPoll.Failed))
        assert receiver.poll() == KVPoll.Success, receiver._problem
        assert all(map(torch.equal, (each for each, _ in per_token(decode)), expected))
        if pools is queues.dsa:
            indexes = (each.token_to_kv_pool.index_key_cache.buffer for each in pair.queues)
            for values, got in zip(*indexes, strict=True):
                assert got[wanted // 64].equal(values[sent // 64])


@pytest.mark.parametrize(
    ("role", "pools", "cause"),
    [("decode", queues.mha, "any cache but MLA's"), ("prefill", queues.dsa, "sparse index")],
)
def test_other_caches_are_refused_under_dcp(role, pools, cause):
    with on_rank(0), pytest.raises(ValueError, match=cause):
        queues.queue(role, pools())._init_kv_manager()


def on_cp_rank(rank, **more):
    return get_parallel().override(
        tp_size=2, moe_tp_size=2, tp_rank=rank, moe_tp_rank=rank, attn_cp_size=2, attn_cp_rank=rank, **more
    )


def test_the_first_rank_of_attention_cp_alone_sends_and_decides(address):
    def sides():
        with on_cp_rank(0):
            yield queues.queue("prefill", queues.mha())
        yield queues.queue("decode", queues.mha())

    with Pair(address, sides()) as pair:
        with on_cp_rank(1):
            second = queues.queue("prefill", queues.mha())
            second.kv_manager = second._init_kv_manager()
            replica = queues.sender(second, queues.request(address, ROOM))
        assert all(min(state, replica.poll()) == state for state in range(KVPoll.Success + 1))
        check_transfer(pair)


@pytest.mark.parametrize(
    ("role", "more", "cause"),
    [
        ("decode", {}, "on a decode"),
        ("prefill", {"enable_cp_tp_group_sharing": True}, "lack part of the cache"),
    ],
)
def test_attention_cp_is_refused_where_one_rank_will_not_do(role, more, cause):
    with on_cp_rank(0, **more), pytest.raises(ValueError, match=cause):
        queues.queue(role, queues.mha())._init_kv_manager()
