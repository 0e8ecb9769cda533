"""The plugin against SGLang's own classes, for what its CPU servers cannot run.

The reference is what SGLang lists for its own backends: an address and a page size for each buffer.
"""

import concurrent.futures
import contextlib
import ctypes
import importlib.metadata
import logging
import os
import re
import socket
import time
from types import SimpleNamespace
from unittest import mock

import attrs
import numpy as np
import pytest
import torch

pytest.importorskip("sglang", reason="this runs in SGLang's environment: tools/run sglang contract")

from sglang.srt import plugins
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.req_types import MM_PAD_SHIFT_VALUE
from sglang.srt.multimodal.media_io import ImageData
from sglang.srt.runtime_context import get_context, get_disagg, get_parallel, get_schedule, get_serving

import pdfsm
from pdfsm.engine.bootstrap import PrefillInfo, PrefillServer
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.handover import PREEMPTED, next_room
from pdfsm.hosts.sglang import _manager, _plugin, _prompts
from pdfsm.hosts.sglang._layout import PoolLayout

plugins.load_plugins()

from sglang.srt.disaggregation.utils import get_kv_class  # noqa: E402

from tests.engine import checkpoints, peers  # noqa: E402
from tests.hosts.sglang import queues  # noqa: E402

SOURCE, DESTINATION, ROOM = [7, 3, 11, 5, 9], [2, 14, 6, 1, 8], 77
RANKS = dict.fromkeys(["tp_rank", "pp_rank", "attn_tp_rank", "attn_dp_rank", "attn_cp_rank", "dp_rank"], 0)


def backend(kind):
    return get_kv_class(TransferBackend("pdfsm"), KVClassType[kind])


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


def rows(addresses, sizes, row_sizes):
    return [
        np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)).reshape(-1, row_size)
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
    def __init__(self, address, prefill, decode):
        super().__init__()
        self.address, self.queues = address, (prefill, decode)
        self.managers = [self.enter_context(queues.manager_of(each)) for each in self.queues]
        for seed, manager in enumerate(self.managers):
            scramble(manager.kv_args, seed)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            for each in self.queues:
                each.scheduler.ingest_requests()
            time.sleep(0.001)

    def open(self, room=ROOM, requests=None):
        tokens = range(len(SOURCE) * self.managers[0].kv_args.page_size)
        requests = requests or [queues.request(self.address, room, tokens) for _ in self.queues]
        sender, receiver = (
            queues.sender(self.queues[0], requests[0]),
            queues.receiver(self.queues[1], requests[1]),
        )
        self.until(lambda: self.managers[1].try_ensure_parallel_info(self.address))
        receiver.init(0)
        return sender, receiver

    def transfer(self, sent_states=(), received_states=(), prefix_pages=0, handles=None):
        sender, receiver = handles or self.open()
        prefix = prefix_pages * self.managers[1].kv_args.page_size
        receiver.send_metadata(np.int32(DESTINATION[prefix_pages:]), 1, received_states, prefix)
        self.until(lambda: sender.poll() != KVPoll.Bootstrapping)
        skipped = sender.pop_decode_prefix_len() // self.managers[0].kv_args.page_size
        sender.init(len(SOURCE) - skipped, 3)
        sender.send(np.int32(SOURCE[skipped:3]))
        sender.send(np.int32(SOURCE[3:]), sent_states)
        self.until(lambda: {sender.poll(), receiver.poll()} <= {KVPoll.Success, KVPoll.Failed})
        return sender, receiver


def pair_of(address, pools, **settings):
    return Pair(address, *(queues.queue(role, pools(**settings)) for role in ("prefill", "decode")))


def check_transfer(pair, sent_states=(), received_states=(), prefix_pages=0):
    ours, theirs = (components(manager.kv_args) for manager in pair.managers)
    expected = [[buffer.copy() for buffer in component] for component in theirs]
    moves = zip([SOURCE, *sent_states, [3]], [DESTINATION[prefix_pages:], *received_states, [1]], strict=True)
    for (source, destination), sources, results in zip(moves, ours, expected, strict=True):
        for buffer, result in zip(sources, results, strict=True):
            result[destination] = buffer[source[-len(destination) :]]
    sender, receiver = pair.transfer(sent_states, received_states, prefix_pages)
    if receiver.poll() == KVPoll.Failed:
        receiver.failure_exception()
    assert sender.poll() == KVPoll.Success and sender.get_transfer_metric().transfer_total_bytes > 0
    for component, results in zip(theirs, expected, strict=True):
        assert component and all(map(np.array_equal, component, results))
    sender.clear()
    receiver.clear()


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
        with Pair(address, *sides) as pair:
            assert len(pair.managers[0].kv_args.kv_data_ptrs) == 8
            check_transfer(pair, prefix_pages=prefix_pages)


@pytest.mark.parametrize("drafting", ["prefill", "decode"])
def test_one_side_alone_runs_a_draft_model(address, drafting):
    sides = [
        queues.queue(role, queues.mha(), *([queues.mha(layers=1)[0]] if role == drafting else [None, 16]))
        for role in ("prefill", "decode")
    ]
    with Pair(address, *sides) as pair:
        ours, theirs = (each.token_to_kv_pool for each in sides)
        assert {each.poll() for each in pair.transfer()} == {KVPoll.Success}
        check_pages(ours, theirs)
        rows = [each.metadata_buffers for each in sides]
        assert (
            rows[0].output_ids[3].equal(rows[1].output_ids[1]) and not rows[1].output_hidden_states[1].any()
        )


def check_pages(ours, theirs, layers=range(3)):
    for layer in layers:
        for sent, got in (
            (ours.k_buffer[layer], theirs.k_buffer[layer]),
            (ours.v_buffer[layer], theirs.v_buffer[layer]),
        ):
            sent, got = (each.view(torch.int16).unflatten(0, (-1, 16)) for each in (sent, got))
            assert got[DESTINATION].equal(sent[SOURCE])


class Event:
    """In place of CUDA's."""

    has_fired = False

    def query(self):
        return self.has_fired


def test_a_page_table_is_read_only_once_it_has_come_from_the_gpu(address):
    with pair_of(address, queues.mha) as pair:
        (sender, receiver), table, copied = pair.open(), torch.zeros(len(SOURCE), dtype=torch.int32), Event()
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() != KVPoll.Bootstrapping)
        sender.init(len(SOURCE), 3)
        sender.send(table, [], 80, indices_event=copied)
        assert sender.poll() == KVPoll.Transferring
        table[:], copied.has_fired = torch.tensor(SOURCE), True
        pair.queues[0].scheduler.process_batch_result(None, SimpleNamespace(copy_done=Event()))
        while receiver.poll() == KVPoll.Transferring:  # Prefill is asleep through a pass.
            time.sleep(0.001)
        check_pages(*(each.token_to_kv_pool for each in pair.queues))


class TestLayerByLayer:
    @staticmethod
    def forward(pair, room, layers, before_layer=lambda layer: None):
        """Each layer's pages hold something else until it has run."""
        requests = [queues.request(pair.address, room) for _ in range(2)]
        (sender, receiver), req, prefill = pair.open(room, requests), requests[0], pair.queues[0]
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() != KVPoll.Bootstrapping)
        sender.init(len(SOURCE), 3)
        req.kv.req_pool_idx, req.pending_bootstrap, req.extend_end = 1, False, 80
        prefill.req_to_token_pool.req_to_token[1, :80] = (
            torch.tensor(SOURCE)[:, None] * 16 + torch.arange(16)
        ).flatten()

        def run(attention):
            for layer in layers:
                attention.forward(None, None, None, SimpleNamespace(layer_id=layer))
                before_layer(layer)
                prefill.token_to_kv_pool.k_buffer[layer].uniform_()

        extend = SimpleNamespace(is_extend=lambda: True)
        batch = SimpleNamespace(
            reqs=[req], chunked_req=None, hicache_consumer_index=-1, forward_mode=extend, run=run
        )
        prefill.scheduler.model_worker.forward_batch_generation(batch)
        sender.send(np.int32(SOURCE), [], 80)
        pair.until(lambda: {sender.poll(), receiver.poll()} <= {KVPoll.Success, KVPoll.Failed})
        return receiver.poll()

    def test_each_layer_arrives_while_the_next_is_computed(self, address):
        def await_earlier_layers(layer):
            stats = pair.managers[1].endpoint.stats
            pair.until(lambda: stats().bytes_moved == (3 + layer) * 80 * 2 * queues.HEADS * 8 * 2)
            check_pages(*pools, range(layer))

        with pair_of(address, queues.mha) as pair:
            pools = [each.token_to_kv_pool for each in pair.queues]
            assert self.forward(pair, 1, range(3)) == KVPoll.Success
            assert self.forward(pair, 2, range(3), await_earlier_layers) == KVPoll.Success
            check_pages(*pools)

    def test_a_model_that_loops_over_its_layers_is_sent_after_its_pass(self, address):
        with pair_of(address, queues.mha) as pair:
            for room in 1, 2:
                assert self.forward(pair, room, [0, 1, 2] * 2, lambda _: time.sleep(0.01)) == KVPoll.Success
                check_pages(*(each.token_to_kv_pool for each in pair.queues))

    def test_a_loop_that_comes_as_a_surprise_fails_its_request(self, address):
        with pair_of(address, queues.mha) as pair:
            orders = range(3), [0, 1, 0, 2], [0, 1, 0, 2]
            endings = [self.forward(pair, 1 + room, each) for room, each in enumerate(orders)]
            assert endings == [KVPoll.Success, KVPoll.Failed, KVPoll.Success]


def test_mamba_state_moves_between_unequal_tp():
    def rank(number, store):
        group = torch.distributed.ProcessGroupGloo(store, number, 2)
        with pdfsm.KVSender(layouts[number].cache, config, group) as sender:
            port.append(sender.port)
            sender.register("r", ROOM)
            sender.send("r", layouts[number].whole(np.int32(SOURCE), [[4]], 80)[0], 80)
            return sender.drain(30)[-1]

    sides, layouts, port = [queues.queue("prefill", queues.mamba(ranks)) for ranks in (2, 2, 1)], [], []
    for seed, (side, ranks) in enumerate(zip(sides, (2, 2, 1), strict=True)):
        with queues.manager_of(side) as manager:
            scramble(manager.kv_args, seed)
            layouts.append(PoolLayout(side, manager.kv_args, ranks, True, None))
    config, store = pdfsm.Config(port=0, transport="local"), torch.distributed.HashStore()
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        pdfsm.KVReceiver(layouts[2].cache, config) as receiver,
    ):
        senders = [pool.submit(rank, number, store) for number in range(2)]
        while not port and not senders[0].done():
            time.sleep(0.01)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port[0], ROOM))
        receiver.receive("r", layouts[2].whole(np.int32(DESTINATION), [[2]], 80)[0], 80)
        assert receiver.drain(30)[-1] == pdfsm.RemotePrefillDone("r")
    *halves, whole = (side.req_to_token_pool.mamba_pool.mamba_cache for side in sides)
    temporal = torch.cat([half.temporal[:, 4] for half in halves], 1)
    assert torch.equal(whole.temporal[:, 2].view(torch.int32), temporal.view(torch.int32))
    parts = zip(*(half.conv[0][:, 4].split([8, 8, 16], 1) for half in halves), strict=True)
    conv = torch.cat([each for pair in parts for each in pair], 1)
    assert torch.equal(whole.conv[0][:, 2].view(torch.int16), conv.view(torch.int16))


@pytest.mark.parametrize("page_size", [1, 8, 64])
def test_page_sizes_may_differ_and_only_the_prompt_s_tokens_move(address, page_size):
    sides = queues.queue("prefill", queues.mha()), queues.queue("decode", queues.mha(page_size))
    tokens, pages = range(21), np.arange(-(-21 // page_size), 0, -1)
    with Pair(address, *sides) as pair:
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


class OtherEngine(contextlib.ExitStack):
    """A prefill that knows only the canonical names, with pages of 32, and SGLang's decode."""

    def __init__(self, decode):
        super().__init__()
        self.keys, self.values = torch.rand(2, 3, 4, 32, queues.HEADS, 8).to(queues.DTYPE)
        server = self.enter_context(
            contextlib.closing(PrefillServer(peers.CONFIG, PrefillInfo("other"), "e"))
        )
        config = attrs.evolve(peers.CONFIG, bootstrap=("127.0.0.1", server.port))
        self.sender = self.enter_context(
            pdfsm.KVSender(pdfsm.KVCache.from_layers(self.keys, self.values), config)
        )
        self.enter_context(mock.patch.dict(os.environ, PDFSM_MODEL_ID=peers.MODEL_ID))
        self.decode, self.manager = decode, self.enter_context(queues.manager_of(decode))
        self.address = f"127.0.0.1:{server.port}"

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.sender.poll()
            self.manager.poll()
            time.sleep(0.001)

    def claim(self, states=(), **fields):
        receiver = queues.receiver(self.decode, queues.request(self.address, ROOM, **fields))
        self.until(lambda: self.manager.try_ensure_parallel_info(self.address))
        receiver.init(0)
        receiver.send_metadata(np.int32(DESTINATION), 1, states, 0)
        return receiver

    def serve(self, receiver, token, room=ROOM, adapter=""):
        """Returns why it failed, if it did."""
        self.sender.register("r", room, fingerprint=fingerprint(list(range(80)), adapter))
        self.sender.send("r", [2, 0, 3], 80, first_token=token)
        self.until(lambda: receiver.poll() in (KVPoll.Success, KVPoll.Failed))
        return receiver._problem


TOKEN = pdfsm.FirstToken(9, logprob=-0.5, top_logprobs=[(4, -0.25), (9, -0.5)], cached_tokens=32)


@pytest.mark.parametrize("is_preempted", [False, True])
def test_another_engine_s_kv_and_first_token_arrive(is_preempted):
    with OtherEngine(queues.queue("decode", queues.mha())) as other:
        scramble(other.manager.kv_args, 0)
        receiver = other.claim(return_logprob=True, top_logprobs_num=2)
        if is_preempted:
            other.sender.register("lost", ROOM)
            other.sender.send("lost", [1], 32, last=False)
            other.until(lambda: other.manager.endpoint.stats().bytes_moved)
            other.sender.abort("lost", PREEMPTED)
        assert not other.serve(receiver, TOKEN, next_room(ROOM) if is_preempted else ROOM)
        pool = other.decode.token_to_kv_pool
        for got, sent in zip(pool.k_buffer + pool.v_buffer, [*other.keys, *other.values], strict=True):
            assert torch.equal(
                got.unflatten(0, (-1, 16))[DESTINATION].flatten(0, 1), sent[[2, 0, 3]].flatten(0, 1)[:80]
            )
        token, cached, logprob, _, best, best_ids, *_, room = other.decode.metadata_buffers.get_buf(1)
        assert [each[0].item() for each in (token, cached, logprob, room)] == [9, 32, -0.5, ROOM]
        assert (best_ids[:2].tolist(), best[:2].tolist()) == ([4, 9], [-0.25, -0.5])


@pytest.mark.parametrize(
    ("token", "cause"),
    [(None, "no first token"), (pdfsm.FirstToken(9), "did not send"), (TOKEN, "and the 3 best")],
)
def test_a_first_token_without_what_was_asked_for_fails_the_request(token, cause):
    with OtherEngine(queues.queue("decode", queues.mha())) as other:
        assert cause in other.serve(other.claim(return_logprob=True, top_logprobs_num=3), token)


@pytest.mark.parametrize(
    ("pools", "draft", "states", "cause"),
    [
        (queues.mamba, None, [[2]], "only the receiver holds SGLang's Mamba state"),
        (queues.mha, queues.mha, [], "cannot send the hidden states that speculative decoding starts from"),
    ],
)
def test_what_only_sglang_can_send_is_refused_by_name_before_any_write(pools, draft, states, cause):
    with OtherEngine(queues.queue("decode", pools(), draft and draft(layers=1)[0])) as other:
        assert cause in other.serve(other.claim(states), TOKEN)
        assert not other.manager.endpoint.stats().bytes_moved


def test_another_engine_s_kv_of_the_same_adapter_is_refused_by_name():
    with OtherEngine(queues.queue("decode", queues.mha())) as other:
        assert "LoRA is unproven" in other.serve(other.claim(lora_id="tuned"), TOKEN, adapter="tuned")
        assert not other.manager.endpoint.stats().bytes_moved


def test_sglang_s_first_token_has_its_logprobs_for_any_engine():
    with queues.manager_of(built := queues.queue("prefill", queues.mha())) as manager:
        req = queues.request("127.0.0.1:1", ROOM, return_logprob=True, top_logprobs_num=2)
        req.metadata_buffer_index, req.output_ids, req.cached_tokens = 2, [9], 32
        req.logprob.output_token_logprobs_val = [-0.5]
        req.logprob.output_top_logprobs_val, req.logprob.output_top_logprobs_idx = [[-0.25, -0.5]], [[4, 9]]
        built.metadata_buffers.set_buf(req)
        assert attrs.evolve(manager.aux.read(2, 2), extra=b"") == TOKEN


def test_pages_that_prefill_frees_at_once_are_never_a_success(address):
    with pair_of(address, queues.mha) as pair:
        sender, receiver = pair.open()
        sender.init(len(SOURCE), 0)
        sender.send(np.int32(SOURCE), [])
        sender.abort()
        sender.clear()
        scramble(pair.managers[0].kv_args, 9)
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: receiver.poll() in (KVPoll.Failed, KVPoll.Success))
        assert receiver.poll() == KVPoll.Failed and receiver.failed_by_requested_abort()
        check_transfer(pair)


def test_decode_frees_its_pages_only_after_the_final_event(address):
    with pair_of(address, queues.mha) as pair:
        sender, receiver = pair.open()
        receiver.send_metadata(np.int32(DESTINATION), 1, [], 0)
        pair.until(lambda: sender.poll() == KVPoll.WaitingForInput)
        sender.init(len(SOURCE), 0)
        sender.send(np.int32(SOURCE[:3]))
        with pytest.raises(KVTransferError, match="another rank failed it"):
            receiver.failure_exception()
        assert pair.managers[1].endpoint.stats().in_flight == 0
        pair.until(lambda: sender.poll() == KVPoll.Failed)


def test_a_retracted_request_uses_its_room_again(address):
    with pair_of(address, queues.mha) as pair:
        for seed in range(3):
            scramble(pair.managers[0].kv_args, 10 + seed)
            check_transfer(pair)


def test_memory_can_be_released_and_resumed(address):
    with pair_of(address, queues.mha) as pair:
        _, receiver = pair.open(5)
        for manager in pair.managers:
            manager.deregister_buffer_to_engine()
        assert receiver.poll() == KVPoll.Failed
        for manager in pair.managers:
            manager.register_buffer_to_engine()
            pair.enter_context(manager.endpoint)
        check_transfer(pair)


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
    with Pair(address, queues.queue("prefill", queues.mha()), decode) as pair:
        _, receiver = pair.transfer()
        assert receiver.poll() == KVPoll.Failed
        with pytest.raises(KVTransferError, match=cause):
            receiver.failure_exception()


@pytest.mark.parametrize("room", [0, -1, None, 1 << 64])
def test_a_bad_room_fails_only_its_request(address, room):
    with pair_of(address, queues.mha) as pair:
        for handle in pair.open(room):
            assert handle.poll() == KVPoll.Failed
            with pytest.raises(KVTransferError, match="bootstrap_room must be"):
                handle.failure_exception()
        check_transfer(pair)


def with_image(address, url, sentinel=MM_PAD_SHIFT_VALUE + 5):
    """As the tokenizer's process and the scheduler leave it."""
    req = queues.request(address, ROOM, [1, *[sentinel] * 78, 2])
    _prompts.note_media(SimpleNamespace(image_data=[ImageData(url)]), req)
    return req


def outcome(pair, requests=None, handles=None):
    _, receiver = pair.transfer(handles=handles or pair.open(requests=requests))
    if receiver.poll() == KVPoll.Success:
        return "served"
    with pytest.raises(KVTransferError) as error:
        receiver.failure_exception()
    return str(error.value)


@pytest.mark.parametrize(
    "other", [{"tokens": range(1, 81)}, {"lora_id": "tuned"}, {"input_embeds": [[0.5, 1.0]] * 80}]
)
def test_a_room_that_is_used_again_never_gives_another_prompt_s_kv(address, other):
    with pair_of(address, queues.mha) as pair:
        requests = queues.request(address, ROOM), queues.request(address, ROOM, **other)
        assert "REQUEST_MISMATCH" in outcome(pair, requests)
        assert not pair.managers[1].endpoint.stats().bytes_moved


def test_images_count_and_not_what_sglang_makes_of_them(address):
    with pair_of(address, queues.mha) as pair:
        assert "REQUEST_MISMATCH" in outcome(pair, [with_image(address, each) for each in ("cat", "dog")])
        assert (
            outcome(pair, [with_image(address, "cat", MM_PAD_SHIFT_VALUE + at) for at in (1, 2)]) == "served"
        )


def test_adapters_are_known_by_their_weights(address):
    def load(manager, lora_id, seed):
        adapters = SimpleNamespace(lora_refs={}, load_lora_adapter=None, unload_lora_adapter=None)
        adapters.load_lora_adapter_from_tensors = lambda *_: SimpleNamespace(success=True)
        manager.prompts = _prompts.Prompts(adapters)
        adapters.load_lora_adapter_from_tensors(
            SimpleNamespace(lora_id=lora_id), checkpoints.weights(seed), {}
        )
        return queues.request(address, ROOM, lora_id=lora_id)

    with pair_of(address, queues.mha) as pair:
        prefill, decode = pair.managers
        assert outcome(pair, [load(prefill, "drawn here", 0), load(decode, "drawn there", 0)]) == "served"
        assert "REQUEST_MISMATCH" in outcome(pair, [load(prefill, "one id", 0), load(decode, "one id", 1)])


@pytest.mark.parametrize("side", [0, 1])
def test_a_request_in_flight_across_an_update_fails_and_the_next_is_served(address, side):
    def update(side):
        pair.queues[side].scheduler.tp_worker.model_runner.model.load_weights(checkpoints.weights(1).items())

    with pair_of(address, queues.mha) as pair:
        handles = pair.open()
        update(side)
        assert "updated while it was in flight" in outcome(pair, handles=handles)
        assert "the models differ in weights" in outcome(pair)
        update(1 - side)
        check_transfer(pair)


def test_other_kv_scales_are_refused(address):
    sides = [queues.queue(role, queues.mha(dtype=torch.float8_e4m3fn)) for role in ("prefill", "decode")]
    layer = sides[0].scheduler.tp_worker.model_runner.model.attention = RadixAttention(4, 8, 1.0, 4, 0)
    layer.k_scale = layer.v_scale = 0.25
    with Pair(address, *sides) as pair:
        assert re.search("differ in kv_scales: .*kv_scales=0.25.*kv_scales=1", outcome(pair))


@pytest.mark.parametrize(
    ("is_on", "is_low_first", "expected"), [(True, False, 5), (True, True, -5), (False, False, 0)]
)
def test_the_request_s_priority_reaches_the_receiver(address, is_on, is_low_first, expected):
    options = {"enable_priority_scheduling": is_on, "schedule_low_priority_values_first": is_low_first}
    with pair_of(address, queues.mha) as pair, get_schedule().override(**options):
        endpoint = pair.managers[1].endpoint
        endpoint.receive = mock.Mock(wraps=endpoint.receive)
        assert outcome(pair, [queues.request(address, ROOM, priority=5) for _ in range(2)]) == "served"
        assert endpoint.receive.call_args.kwargs["priority"] == expected


def test_what_cannot_be_served_is_refused_at_start_up():
    pool, _ = queues.mha()
    pool.__class__ = type("AnotherPool", (type(pool),), {})
    with pytest.raises(ValueError, match="cannot move a AnotherPool"):
        queues.queue("prefill", (pool, None))._init_kv_manager()
    with get_disagg().override(enable_pd_role_switch=True), pytest.raises(ValueError, match="pd-role-switch"):
        queues.queue("prefill", queues.mha())._init_kv_manager()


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
