"""SGLang beside an engine that knows only the canonical names."""

import contextlib
import os
import time
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll

import pdfsm
from pdfsm.engine.bootstrap import PrefillInfo, PrefillServer
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.handover import PREEMPTED, next_room
from tests.engine import peers
from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import DESTINATION, ROOM, scramble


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
