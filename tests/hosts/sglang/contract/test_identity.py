"""KV of another prompt, adapter or model is never a success."""

import re
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.req_types import MM_PAD_SHIFT_VALUE
from sglang.srt.multimodal.media_io import ImageData

from pdfsm.hosts.sglang import _prompts
from tests.engine import checkpoints
from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import ROOM, Pair, check_transfer, outcome, pair_of


def with_image(address, url, sentinel=MM_PAD_SHIFT_VALUE + 5):
    """As the tokenizer's process and the scheduler leave it."""
    req = queues.request(address, ROOM, [1, *[sentinel] * 78, 2])
    _prompts.note_media(SimpleNamespace(image_data=[ImageData(url)]), req)
    return req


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
    with Pair(address, sides) as pair:
        assert re.search("differ in kv_scales: .*kv_scales=0.25.*kv_scales=1", outcome(pair))
