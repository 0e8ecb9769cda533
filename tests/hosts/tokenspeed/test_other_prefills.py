"""TokenSpeed's decode behind a prefill that is made of the engine layer, with the KV of transformers."""

import pytest
import torch

import pdfsm
from pdfsm.engine import buffers
from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.handover import PREEMPTED, next_room
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.kv_format import KVFormat
from pdfsm.engine.model_settings import settings_parts
from tests.hosts.tokenspeed.pairs import SETTINGS, ask, assert_decoded, eventually, failure, new_room, prompt
from tools.tokenspeed import models

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]
PAGES, PAGE = 8, 5


class Prefill:
    def __init__(self, model):
        config, self._model = models.config_of(model), model
        settings, kv_format = settings_parts(config, torch.bfloat16, None), KVFormat("bfloat16")
        identity = ModelIdentity(
            Checkpoint(str(model)),
            settings,
            lambda: kv_format,
            engine="other",
            model_type=config["model_type"],
        )
        self._pool = torch.zeros(2, 2, PAGES, PAGE, 2, 32, dtype=torch.bfloat16)
        cache = pdfsm.KVCache(
            each for at, (k, v) in enumerate(self._pool) for each in buffers.attention(at, k, v, 2)
        )
        own = pdfsm.Config(port=0, secret=SETTINGS["PDFSM_SECRET"], model_id=identity.kv_id)
        self.sender = pdfsm.KVSender(cache, own)

    def admit(self, room, tokens):
        self.sender.register(str(room), room, fingerprint=fingerprint(tokens))
        return self.next_event()

    def send(self, room, tokens, has_token=True):
        output = models.forward(self._model, tokens)
        for stored, layer in zip(self._pool, output.past_key_values.layers, strict=True):
            stored.flatten(1, 2)[:, : len(tokens)] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
        logprob, token = output.logits[0, -1].log_softmax(-1).max(-1)
        first = pdfsm.FirstToken(token.item(), logprob=logprob.item()) if has_token else None
        self.sender.send(str(room), range(PAGES), len(tokens), first_token=first)
        return self.next_event()

    def next_event(self):
        return eventually(self.sender.poll, "prefill has news")[-1]


@pytest.fixture(scope="module")
def sides(launcher, tmp_path_factory):
    model = models.save(tmp_path_factory.mktemp("llama"), "llama")
    with launcher.start(model, "decode", SETTINGS) as decode, (prefill := Prefill(model)).sender:
        yield prefill, decode


def test_a_preempted_request_starts_over_in_the_next_room(sides):
    (prefill, decode), tokens, room = sides, prompt(33), new_room()
    answer = ask(decode, tokens, prefill.sender.port, room)
    assert isinstance(prefill.admit(room, tokens), pdfsm.Bootstrapped)
    prefill.sender.abort(str(room), PREEMPTED)
    assert isinstance(prefill.next_event(), pdfsm.Failed)
    prefill.admit(next_room(room), tokens)
    assert isinstance(prefill.send(next_room(room), tokens), pdfsm.Succeeded)
    assert_decoded(decode, answer, tokens)


def test_kv_without_a_first_token_is_refused(sides):
    (prefill, decode), tokens, room = sides, prompt(9), new_room()
    answer = ask(decode, tokens, prefill.sender.port, room)
    prefill.admit(room, tokens)
    prefill.send(room, tokens, has_token=False)
    assert "no first token" in failure(answer)


@pytest.mark.parametrize(
    ("kind", "settings", "options", "named"),
    [
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
            {},
            "sliding window",
        ),
        (
            "mistral",
            {"architectures": ["LlamaForCausalLM"], "sliding_window": None},
            {},
            "mistral is unproven",
        ),
        ("nemotron_h", {}, {"chunked_prefill_size": 128}, "only the receiver holds TokenSpeed's conv"),
    ],
)
def test_what_is_unproven_is_refused_by_name(launcher, tmp_path, kind, settings, options, named):
    model, tokens, room = models.save(tmp_path, kind, **settings), prompt(9), new_room()
    with launcher.start(model, "decode", SETTINGS, **options) as decode, (prefill := Prefill(model)).sender:
        answer = ask(decode, tokens, prefill.sender.port, room)
        assert isinstance(prefill.admit(room, tokens), pdfsm.Failed)
        assert named in failure(answer)
