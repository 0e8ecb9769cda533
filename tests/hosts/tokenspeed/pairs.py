"""A prefill and a decode server of TokenSpeed, with the test in the gateway's place."""

import concurrent.futures
import contextlib
import itertools
import random

import pytest
import torch

from tests.hosts.tokenspeed import reference
from tools.engines.process import until
from tools.tokenspeed import models
from tools.tokenspeed.servers import PATIENCE_S

# Far above the tests' patience, so that whatever ends does so because it was told.
SETTINGS = {f"PDFSM_{each}_TIMEOUT_S": "3600" for each in ("CLAIM", "PEER", "TRANSFER")} | {
    "PDFSM_SECRET": "shared"
}
LOGPROB_TOLERANCE = 0.15
_rooms = itertools.count(1)
_threads = concurrent.futures.ThreadPoolExecutor(32)


def new_room():
    return next(_rooms)


def prompt(length):
    return random.Random(new_room()).choices(range(5, 240), k=length)


def eventually(condition, what):
    return until(condition, what, PATIENCE_S)


def ask(server, tokens, port, room, new_tokens=2, **fields):
    """A future of the answer. The request's id is its room."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
    fields = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, **place, **fields}
    return _threads.submit(server.call, "generate", rid=str(room), **fields)


def failure(answer):
    reason = answer.result(PATIENCE_S)["meta_info"]["finish_reason"]
    assert reason["type"] == "abort", reason
    return reason["message"]


def assert_greedy(model, tokens, output, logprobs, **inputs):
    expected = (
        models.forward(model, tokens + output[:-1], **inputs).logits[0, len(tokens) - 1 :].log_softmax(-1)
    )
    wanted = [expected[at, token].item() for at, token in enumerate(output)]
    assert logprobs == pytest.approx(wanted, abs=LOGPROB_TOLERANCE)
    assert wanted == pytest.approx(expected.max(-1).values.tolist(), abs=LOGPROB_TOLERANCE)


def assert_decoded(decode, answer, tokens, model=None, draft=None, inputs=lambda _: {}):
    """The answer, and every value that landed on each of decode's ranks."""
    answer, model = answer.result(PATIENCE_S), model or decode.model
    about, output = answer["meta_info"], answer["output_ids"]
    assert about["finish_reason"]["type"] == "length", about
    logprobs = [each[0] for each in about["output_token_logprobs"]]
    assert_greedy(model, tokens, output, logprobs, **inputs(tokens + output[:-1]))
    files, computed = (
        sorted(decode.folder.glob(f"{about['id']}.*.pt")),
        models.forward(model, tokens, **inputs(tokens)),
    )
    assert files
    for rank, file in enumerate(files):
        landed, expected = torch.load(file), reference.cache_of(model, computed, rank, len(files))
        if draft is not None:
            expected |= reference.draft_cache_of(model, draft, tokens, output[0], rank, len(files))
            assert landed["candidates"][0] == output[0] and len(landed["candidates"]) == 3
        reference.assert_close(landed, expected)
    return about


class Pair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = self.sides = prefill, decode

    def ask(self, tokens, room=None, sides=None, **fields):
        room = room or new_room()
        return [
            ask(each, tokens, self.prefill.bootstrap_port, room, **fields) for each in sides or self.sides
        ]

    def assert_served(self, answers, tokens, **about):
        result = assert_decoded(self.decode, answers[1], tokens, **about)
        assert answers[0].result(PATIENCE_S)["meta_info"]["finish_reason"]["type"] == "length"
        return result

    def check(self, *prompts, **about):
        """All at once. Returns what decode says of the last."""
        answers = [self.ask(each) for each in prompts]
        results = [self.assert_served(*each, **about) for each in zip(answers, prompts, strict=True)]
        self.await_idle()
        return results[-1]

    def loaded_bytes(self):
        return self.decode.counted("bytes_total", direction="load")

    def await_idle(self):
        for side in self.sides:
            eventually(side.is_idle, "every block is back")

    @contextlib.contextmanager
    def held(self, layer):
        """Prefill's forward pass stops before that layer. It yields what waits for that."""
        hold, holding = self.prefill.folder / f"hold.{layer}", self.prefill.folder / "holding"
        holding.unlink(missing_ok=True)
        hold.touch()
        try:
            yield lambda: eventually(holding.exists, "the pass has reached the layer")
        finally:
            hold.unlink()


@contextlib.contextmanager
def started(launcher, model, prefill=None, decode=None, env=None, **both):
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(
                launcher.start(model, mode, **{"env": SETTINGS | (env or {})} | both | (own or {}))
            )
            for mode, own in (("prefill", prefill), ("decode", decode))
        ]
        yield Pair(*sides)


def parallel(tp=1, stages=1):
    return {"attn_tp_size": tp, "pipeline_parallel_size": stages, "world_size": tp * stages}
