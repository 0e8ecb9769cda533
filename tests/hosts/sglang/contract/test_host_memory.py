"""Decode receives into SGLang's own host pool while its device is short of pages, and with HiSparse."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll, KVTransferDestination
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hisparse_memory_pool import HiSparseDSATokenToKVPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.runtime_context import get_disagg

from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import (
    DESTINATION,
    ROOM,
    SOURCE,
    Pair,
    check_transfer,
    components,
    randomize,
)

HOST_PAGES, WINDOW_PAGES, SENT_WINDOW = [60, 2, 41, 33, 8], [70, 5, 38], [4, 12, 2]
"""Some lie beyond the device's pool."""


def parts_of(pool):
    if hasattr(pool, "swa_kv_pool"):
        return {PoolName.KV: pool.full_kv_pool, PoolName.SWA: pool.swa_kv_pool}
    return {PoolName.KV: pool}


def host_pool(pool):
    place = {"device_capacity_tokens": pool.size, "start_layer": 0, "end_layer": pool.layer_num}
    host = MHATokenToKVPoolHost(pool._mha_buffer_info(), 3, 0, 16, "layer_first", pin_memory=False, **place)
    randomize(host.kv_buffer)
    return host


@pytest.fixture(params=[queues.mha, queues.swa])
def pair(address, request):
    def sides():
        yield queues.queue("prefill", request.param())
        decode = queues.queue("decode", request.param())
        parts = parts_of(decode.token_to_kv_pool)
        group = HostPoolGroup([PoolEntry(name, host_pool(pool), pool, int) for name, pool in parts.items()])
        decode.tree_cache = SimpleNamespace(host_pool_group=group, sidecar_pool_specs=[])
        with get_disagg().override(disaggregation_decode_host_receive_threshold=0.5):
            yield decode

    with Pair(address, sides()) as pair:
        yield pair


def test_each_request_lands_in_the_memory_that_sglang_names(pair):
    parts, group = parts_of(pair.queues[0].token_to_kv_pool), pair.queues[1].tree_cache.host_pool_group
    hosts, has_window = [group.get_pool(name).kv_buffer.view(torch.int16) for name in parts], len(parts) > 1
    expected, device = [each.clone() for each in hosts], components(pair.managers[1].kv_args)[:-1]
    moves = (SOURCE, HOST_PAGES), (SENT_WINDOW, WINDOW_PAGES)
    for result, pool, (source, destination) in zip(expected, parts.values(), moves, strict=False):
        sent = torch.stack([torch.stack(pool.k_buffer), torch.stack(pool.v_buffer)]).view(torch.int16)
        result.unflatten(2, (-1, 16))[:, :, destination] = sent.unflatten(2, (-1, 16))[:, :, source]
    before, (sender, receiver) = [each.copy() for part in device for each in part], pair.open()
    assert receiver.supports_host_destination and receiver.poll() == KVPoll.WaitingForInput
    receiver.send_metadata(
        np.int32(HOST_PAGES), 1, [WINDOW_PAGES] * has_window, 0, KVTransferDestination.HOST
    )
    assert not receiver.is_abort_release_safe()
    sender.init(len(SOURCE), 3)
    sender.send(np.int32(SOURCE), [SENT_WINDOW] * has_window)
    pair.until(lambda: sender.poll() == receiver.poll() == KVPoll.Success)
    assert all(map(np.array_equal, before, (each for part in device for each in part)))
    check_transfer(pair, [SENT_WINDOW] * has_window, [[13, 3, 10]] * has_window)
    assert all(map(torch.equal, hosts, expected))


@pytest.mark.parametrize("has_pages", [False, True])
def test_a_cancel_reaches_prefill_and_then_frees_the_host_s_pages(pair, has_pages):
    (sender, receiver), states = pair.open(ROOM), [WINDOW_PAGES] * len(pair.managers[1].kv_args.state_types)
    if has_pages:
        receiver.send_metadata(np.int32(HOST_PAGES), 1, states, 0, KVTransferDestination.HOST)
    receiver.abort()
    assert receiver.is_abort_release_safe() != has_pages
    pair.until(lambda: sender.poll() == receiver.poll() == KVPoll.Failed and not pair.managers[1].live)
    assert receiver.is_abort_release_safe()
    assert sender.failed_by_requested_abort() and receiver.failed_by_requested_abort()


class TestHiSparse:
    INDEX_PAGES = (30, 4, 44, 17, 3)

    @pytest.fixture
    def pair(self, address):
        decode = queues.queue("decode", queues.dsa(HiSparseDSATokenToKVPool))
        pool = decode.token_to_kv_pool
        place = {"device_capacity_tokens": pool.size, "start_layer": 0, "end_layer": 3, "target_layer_num": 3}
        info = pool.get_device_pool_infos()[0].buffer_info
        host = MLATokenToKVPoolHost(info, 2, 0, 64, "layer_first", False, override_kv_cache_dim=40, **place)
        decode.scheduler.enable_hisparse = True
        decode.scheduler.hisparse_coordinator = SimpleNamespace(mem_pool_host=host)
        with Pair(address, [queues.queue("prefill", queues.dsa()), decode]) as pair:
            yield pair

    def test_the_kv_lands_in_host_memory_and_its_index_on_the_device(self, pair):
        check_transfer(pair, [SOURCE], [list(self.INDEX_PAGES)])
        ours, host = (
            pair.queues[0].token_to_kv_pool,
            pair.queues[1].scheduler.hisparse_coordinator.mem_pool_host,
        )
        sent, got = (
            each.view(torch.int16).unflatten(1, (-1, 64))
            for each in (torch.stack(ours.kv_buffer), host.kv_buffer)
        )
        assert got[:, DESTINATION].equal(sent[:, SOURCE])
        assert not any(each.any() for each in pair.queues[1].token_to_kv_pool.kv_buffer)

    @pytest.mark.parametrize("troubled", [0, 1])
    def test_it_fails_with_either_part_and_only_once_both_have_ended(self, pair, troubled):
        (sender, receiver), decode = pair.open(), pair.managers[1]
        receiver.send_metadata(np.int32(DESTINATION), 1, [self.INDEX_PAGES], 0)
        pair.until(lambda: sender.poll() == KVPoll.WaitingForInput)
        decode.endpoints[troubled].abort(f"r@{ROOM}", "trouble")
        pair.until(lambda: receiver.poll() == KVPoll.Failed)
        assert "trouble" in receiver._problem and not any(each.stats().in_flight for each in decode.endpoints)
        pair.until(lambda: sender.poll() == KVPoll.Failed)
