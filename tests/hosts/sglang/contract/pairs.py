"""A prefill and a decode on SGLang's own queues and pools.

The reference is what SGLang lists for its own backends: an address and a page size for each buffer.
"""

import concurrent.futures
import contextlib
import ctypes
import queue
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class

import pdfsm
from pdfsm.hosts.sglang._layout import PoolLayout, Ranks
from pdfsm.hosts.sglang._manager import _window
from tests.hosts.sglang.contract import queues

SOURCE, DESTINATION, ROOM = [7, 3, 11, 5, 9], [2, 14, 6, 1, 8], 77


def backend(kind):
    return get_kv_class(TransferBackend("pdfsm"), KVClassType[kind])


def rows(addresses, sizes, row_sizes):
    return [
        np.ctypeslib.as_array((ctypes.c_uint8 * row_size * (size // row_size)).from_address(address))
        for address, size, row_size in zip(addresses, sizes, row_sizes, strict=True)
    ]


def components(args):
    """KV, then each kind of state, then the aux buffers."""
    states = zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens, strict=True)
    aux = rows(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)
    return [rows(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens), *(rows(*s) for s in states), aux]


def scramble(args, seed):
    random = np.random.default_rng(seed)
    for buffer in (each for component in components(args) for each in component):
        buffer[:] = random.integers(0, 128, buffer.shape)


class Pair(contextlib.ExitStack):
    def __init__(self, address, sides):
        """`sides` may be a generator that yields each queue under settings of its own."""
        super().__init__()
        self.address, self.queues, self.managers = address, [], []
        for seed, built in enumerate(sides):
            self.queues.append(built)
            self.managers.append(self.enter_context(queues.manager_of(built)))
            scramble(built.kv_manager.kv_args, seed)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            for each in self.queues:
                each.scheduler.ingest_requests()
            time.sleep(0.001)

    def open(self, room=ROOM, requests=None, spare_tokens=0):
        tokens = range(len(SOURCE) * self.managers[0].kv_args.page_size - spare_tokens)
        requests = requests or [queues.request(self.address, room, tokens) for _ in self.queues]
        sender, receiver = (
            queues.sender(self.queues[0], requests[0]),
            queues.receiver(self.queues[1], requests[1]),
        )
        self.until(lambda: self.managers[1].try_ensure_parallel_info(self.address))
        receiver.init(0)
        return sender, receiver

    def transfer(self, sent_states=(), received_states=(), prefix_pages=0, handles=None, spare_tokens=0):
        sender, receiver = handles or self.open(spare_tokens=spare_tokens)
        prefix = prefix_pages * self.managers[1].kv_args.page_size
        receiver.send_metadata(np.int32(DESTINATION[prefix_pages:]), 1, received_states, prefix)
        self.until(lambda: sender.poll() != KVPoll.Bootstrapping)
        skipped = sender.pop_decode_prefix_len() // self.managers[0].kv_args.page_size
        sender.init(len(SOURCE) - skipped, 3)
        sender.send(np.int32(SOURCE[skipped:3]))
        sender.send(np.int32(SOURCE[3:]), sent_states, 2 * self.managers[0].kv_args.page_size - spare_tokens)
        self.until(lambda: {sender.poll(), receiver.poll()} <= {KVPoll.Success, KVPoll.Failed})
        return sender, receiver


def pair_of(address, pools, **settings):
    return Pair(address, (queues.queue(role, pools(**settings)) for role in ("prefill", "decode")))


def check_transfer(pair, sent_states=(), received_states=(), prefix_pages=0, spare_tokens=0):
    ours, theirs = (components(manager.kv_args) for manager in pair.managers)
    expected = [[buffer.copy() for buffer in component] for component in theirs]
    # Some kinds of state list a cached prefix too, whose pages other requests are reading.
    written = [each[prefix_pages * (list(each) == DESTINATION) :] for each in (DESTINATION, *received_states)]
    moves = zip([SOURCE, *sent_states, [3]], [*written, [1]], strict=True)
    for (source, destination), sources, results in zip(moves, ours, expected, strict=True):
        for buffer, result in zip(sources, results, strict=True):
            result[destination] = buffer[source[-len(destination) :]]
    sender, receiver = pair.transfer(sent_states, received_states, prefix_pages, spare_tokens=spare_tokens)
    if receiver.poll() == KVPoll.Failed:
        receiver.failure_exception()
    assert sender.poll() == KVPoll.Success and sender.get_transfer_metric().transfer_total_bytes > 0
    for component, results in zip(theirs, expected, strict=True):
        assert component and all(map(np.array_equal, component, results))
    sender.clear()
    receiver.clear()


def listed_states(built, row, pages, num_tokens, prefix=0):
    """What SGLang lists for a request in that row and those pages. Both sides have this code."""
    allocator, req = built.token_to_kv_pool_allocator, SimpleNamespace(kv=SimpleNamespace(req_pool_idx=row))
    slots = (torch.tensor(pages)[:, None] * allocator.page_size + torch.arange(allocator.page_size)).flatten()
    built.req_to_token_pool.req_to_token[row, : len(slots)] = slots
    if hasattr(allocator, "set_full_to_swa_mapping"):
        allocator.set_full_to_swa_mapping(slots, slots + row * allocator.page_size)
    return DecodePreallocQueue.state_transfer_payloads(
        built, req, total_prefix_len=prefix, seq_len=num_tokens
    )


def check_listed(pair, kinds, prefix_pages=0, spare_tokens=0):
    (prefill, decode), args = pair.queues, pair.managers[0].kv_args
    assert [each.value for each in args.state_types] == kinds
    num_tokens = len(SOURCE) * args.page_size - spare_tokens
    sent = listed_states(prefill, 3, SOURCE, num_tokens)
    received = listed_states(decode, 1, DESTINATION, num_tokens, prefix_pages * args.page_size)
    check_transfer(pair, sent, received, prefix_pages, spare_tokens)


def layout_of(built, ranks):
    with queues.manager_of(built) as manager:
        return PoolLayout(built, manager.kv_args, Ranks(ranks), True, _window(built.scheduler))


def move_between_ranks(senders, receivers, sent_states=(), received_states=()):
    """Each side is a queue for each of its TP ranks. Returns why it failed, if it did."""

    def rank(layout, number, ranks, store, sends):
        group = torch.distributed.ProcessGroupGloo(store, number, ranks) if ranks > 1 else None
        pages, states = (SOURCE, sent_states) if sends else (DESTINATION, received_states)
        num_tokens = len(pages) * layout.page_size
        tables = layout.whole(np.int32(pages), states, num_tokens)[0]
        with (pdfsm.KVSender if sends else pdfsm.KVReceiver)(layout.cache, config, group) as endpoint:
            if sends:
                ports.put(endpoint.port)
                endpoint.register("r", ROOM)
                endpoint.send("r", tables, num_tokens)
            else:
                ports.put(port := ports.get(timeout=30))
                endpoint.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, ROOM))
                endpoint.receive("r", tables, num_tokens)
            return endpoint.drain(30)[-1]

    config, ports, jobs = pdfsm.Config(port=0, transport="local"), queue.SimpleQueue(), []
    for side in senders, receivers:
        store, sends = torch.distributed.HashStore(), side is senders
        jobs += [(layout_of(each, len(side)), at, len(side), store, sends) for at, each in enumerate(side)]
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        *_, ending = pool.map(lambda job: rank(*job), jobs)
    return "" if ending == pdfsm.RemotePrefillDone("r") else ending.detail


def randomize(*tensors):
    for each in tensors:
        each.view(torch.uint8).random_(1, 120)


def check_pages(ours, theirs, layers=range(3)):
    for layer in layers:
        for sent, got in (
            (ours.k_buffer[layer], theirs.k_buffer[layer]),
            (ours.v_buffer[layer], theirs.v_buffer[layer]),
        ):
            sent, got = (each.view(torch.int16).unflatten(0, (-1, 16)) for each in (sent, got))
            assert got[DESTINATION].equal(sent[SOURCE])


def outcome(pair, requests=None, handles=None):
    _, receiver = pair.transfer(handles=handles or pair.open(requests=requests))
    if receiver.poll() == KVPoll.Success:
        return "served"
    with pytest.raises(KVTransferError) as error:
        receiver.failure_exception()
    return str(error.value)
