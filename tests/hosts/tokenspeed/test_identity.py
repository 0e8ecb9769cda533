"""The executors beneath an event loop that is shaped like TokenSpeed's, and beneath another host."""

import sys
from types import SimpleNamespace

import pytest
import torch

import pdfsm
from pdfsm.hosts import tokenspeed as ts
from tests.cluster import until
from tests.engine import checkpoints
from tests.hosts.tokenspeed.pools import PAGE, AttentionPool, manager_args
from tests.hosts.tokenspeed.test_executors import DESTINATION, SOURCE, TOKENS, op, scheduler_stand_in


def executor(mode, port, served_model_name):
    kv_args = ts.get_kv_args(0, 0, None, pool := AttentionPool((0, 1)), None)
    args, config = manager_args(port, served_model_name=served_model_name), pdfsm.Config(transport="local")
    made = ts.create_kv_transfer(mode, "mooncake", args, kv_args, None, PAGE, config=config)
    made.pool = pool
    return made


class EventLoop:
    def __init__(self, mode, port, path):
        hf_config = SimpleNamespace(to_dict=lambda: checkpoints.CONFIG)
        config = SimpleNamespace(
            model_path=path, revision=None, hf_config=hf_config, dtype=torch.bfloat16, quantization=None
        )
        self.model, self.port = checkpoints.Model(), port
        self.server_args = SimpleNamespace(
            load_format="auto", download_dir=None, quantization_param_path=None
        )
        self.model_executor = SimpleNamespace(
            model_runner=SimpleNamespace(model=self.model, model_config=config)
        )
        self.output_processor = SimpleNamespace(rid_to_state={})
        self.kv_transfer = executor(mode, port, f"the name of {mode}")

    def admit(self, tokens):
        self.output_processor.rid_to_state["r"] = SimpleNamespace(prompt_input_ids=tokens)
        self.kv_transfer.register("r", ts.BootstrapInfo("127.0.0.1", self.port, 1))


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenspeed_scheduler", scheduler_stand_in())
    with ts.get_kv_class("mooncake", ts.KVClassType.BOOTSTRAP_SERVER)(0) as server:
        yield server.port


@pytest.fixture
def loops(port, tmp_path):
    paths = {
        mode: checkpoints.save(tmp_path / mode, checkpoints.weights(0)) for mode in ("prefill", "decode")
    }
    made = [EventLoop(mode, port, path) for mode, path in paths.items()]
    yield made
    for each in made:
        each.kv_transfer.close()


def outcome(prefill, decode):
    decode.execute(op(DESTINATION))
    prefill.store_prefill_token("r", 3, 7)
    prefill.execute(op(SOURCE, 0))
    for side in prefill, decode:
        until(lambda side=side: any(each[0] != "Bootstrapped" for each in side.generate_events()))
    failure = decode.pop_failure("r")
    return "served" if failure is None else f"{failure.reason.name}: {failure.detail}"


def serve(loops, prompts=(TOKENS, TOKENS), meanwhile=lambda: None):
    for loop, tokens in zip(loops, prompts, strict=True):
        loop.admit(tokens)
    meanwhile()
    return outcome(*(each.kv_transfer for each in loops))


def test_another_prompt_in_the_room_is_refused(loops):
    assert "REQUEST_MISMATCH" in serve(loops, (TOKENS, TOKENS[::-1]))
    assert serve(loops) == "served"


@pytest.mark.parametrize("side", [0, 1])
def test_the_id_follows_an_update(loops, side):
    def update(side):
        loops[side].model.load_weights(iter(checkpoints.weights(1).items()))

    assert "updated while it was in flight" in serve(loops, meanwhile=lambda: update(side))
    assert "the models differ in weights" in serve(loops)
    update(1 - side)
    assert serve(loops) == "served"


@pytest.mark.parametrize(
    ("seed", "tokens", "expected"),
    [(0, TOKENS, "served"), (1, TOKENS, "MODEL_MISMATCH"), (0, TOKENS[::-1], "REQUEST_MISMATCH")],
)
def test_another_host_gives_the_path_as_the_served_name_and_the_tokens(
    port, tmp_path, seed, tokens, expected
):
    prefill = executor("prefill", port, checkpoints.save(tmp_path / "a", checkpoints.weights(0)))
    decode = executor("decode", port, checkpoints.save(tmp_path / "b", checkpoints.weights(seed)))
    with prefill.endpoint, decode.endpoint:
        prefill.register("r", ts.BootstrapInfo("127.0.0.1", port, 1), tokens=TOKENS)
        decode.register("r", ts.BootstrapInfo("127.0.0.1", port, 1), tokens=tokens)
        assert expected in outcome(prefill, decode)
