"""TokenSpeed's prefill for vLLM's and SGLang's decode, and the reverse: `tools/run tokenspeed mixed`.

The test stands in for the router, and gives both sides the same host, port and room.
"""

import concurrent.futures
import os

import pytest

from pdfsm.hosts.tokenspeed.plugin import PROVEN_MODEL_TYPES
from tests.hosts.tokenspeed.pairs import (
    SETTINGS,
    ask,
    assert_decoded,
    assert_greedy,
    eventually,
    failure,
    new_room,
    parallel,
    prompt,
    started,
)
from tools.engines.fleet import MIDDLEWARE, Fleet, body, counted
from tools.tokenspeed import models

pytestmark = [
    pytest.mark.opt_in,
    pytest.mark.timeout(1800),
    pytest.mark.skipif("TEST_MIXED_SERVERS" not in os.environ, reason="run tools/run tokenspeed mixed"),
]
engines = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@pytest.fixture(scope="module", params=sorted(PROVEN_MODEL_TYPES))
def fleet(request, tmp_path_factory):
    folder, dtype = tmp_path_factory.mktemp(request.param), "--dtype bfloat16"
    blocks = "--block-size 16" * (request.param == "deepseek_v3")
    with Fleet(models.save(folder / "model", request.param), folder, **SETTINGS) as fleet:
        both, options = (
            fleet.vllm("kv_both", f"{MIDDLEWARE} {dtype} {blocks}"),
            f"{dtype} --context-length 256",
        )
        fleet.prefills = {"vllm": both, "sglang": fleet.sglang("prefill", options)}
        fleet.decodes = {"vllm": both, "sglang": fleet.sglang("decode", options)}
        fleet.await_start()
        yield fleet


@pytest.fixture(scope="module")
def ours(launcher, fleet):
    """It has other pages than either engine, and two ranks."""
    with started(
        launcher, fleet.model, prefix_granularity=64, chunked_prefill_size=64, **parallel(tp=2)
    ) as pair:
        for side in pair.sides:
            side.call("metrics")
        yield pair


def ask_other(server, tokens, port, room):
    place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
    fields = body(tokens, 3, **place) | {"logprobs": 0}
    return concurrent.futures.ThreadPoolExecutor(1).submit(server.post, "v1/completions", fields)


@engines
def test_from_tokenspeed(fleet, ours, engine):
    decode, port = fleet.decodes[engine], ours.prefill.bootstrap_port
    for count, tokens in enumerate([prompt(7), prompt(75)], 1):
        sent, answer = (
            ask(ours.prefill, tokens, port, room := new_room()),
            ask_other(decode, tokens, port, room),
        )
        status, reply = answer.result()
        assert status == 200, reply
        [choice] = reply["choices"]
        assert_greedy(fleet.model, tokens, choice["token_ids"], choice["logprobs"]["token_logprobs"])
        assert sent.result()["meta_info"]["finish_reason"]["type"] == "length"
        eventually(
            lambda count=count: counted(decode, "transfers_total", direction="load", outcome="done") == count,
            "it has been loaded, and not computed there",
        )


@engines
def test_to_tokenspeed(fleet, ours, engine):
    prefill = fleet.prefills[engine]
    for tokens in prompt(7), prompt(150):
        sent = ask_other(prefill, tokens, prefill.bootstrap_port, room := new_room())
        assert_decoded(ours.decode, ask(ours.decode, tokens, prefill.bootstrap_port, room, 3), tokens)
        assert sent.result()[0] == 200


@engines
def test_another_prompt_is_refused(fleet, ours, engine):
    prefill = fleet.prefills[engine]
    ask_other(prefill, prompt(20), prefill.bootstrap_port, room := new_room())
    assert "REQUEST_MISMATCH" in failure(ask(ours.decode, prompt(20), prefill.bootstrap_port, room))
