"""Rollouts and weight updates on real vLLM servers behind the real router: `tools/run vllm`."""

import json
import shutil
import urllib.request

import pytest

from tests.hosts.vllm.test_servers import await_free_blocks, installed, side  # noqa: F401
from tools.engines import models
from tools.engines.models import prompt
from tools.engines.process import ROOT, free_port, until
from tools.engines.vllm_servers import Deployment

pytestmark = [pytest.mark.opt_in, pytest.mark.hub, pytest.mark.timeout(1800)]

TRAINABLE = (
    '--worker-extension-cls tools.engines.vllm_trainer.Extension --weight-transfer-config {"backend":"file"} '
    "--enable-lora"
)
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "PYTHONPATH": str(ROOT)}


class Pair:
    """Prefill at TP 2 and decode at TP 1, each with a path and a first name of its own."""

    def __init__(self, deployment, folders, port):
        self.prefill, self.decode, self.router = deployment.prefill, deployment.decode, deployment.router
        self.folders, self._port, self._seed = folders, port, 0

    def listed_id(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/route") as reply:
            return json.load(reply)["model_id"]

    def serves(self, weights=None, **fields):
        tokens, before = self._prompt(), self.decode.loaded_tokens()
        answer = self.router.generate(tokens, **fields)
        assert self.decode.loaded_tokens() - before == len(tokens)
        assert answer == self.prefill.alone(tokens, **fields) == self.decode.alone(tokens, **fields)
        assert weights is None or answer == models.greedy(self.folders[weights], tokens, len(answer))

    def refuses(self, cause, **fields):
        tokens, logged = self._prompt(), len(self.decode.log.read_text())
        assert self.router.ask(tokens, **fields)[0] == 500
        assert cause in self.decode.log.read_text()[logged:]
        hits = self.decode.metric("vllm:prefix_cache_hits_total")
        assert self.decode.generate(tokens, **fields) == self.decode.alone(tokens, **fields)
        assert self.decode.metric("vllm:prefix_cache_hits_total") == hits, "its prefix cache kept the load"
        await_free_blocks(self)

    def _prompt(self):
        self._seed += 1
        return prompt(self._seed, 100)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root, port = tmp_path_factory.mktemp("vllm"), free_port()
    folders = [models.with_random_weights(root / f"seed{seed}", seed=seed) for seed in range(3)]
    prefill = side("kv_producer", f"{TRAINABLE} --tensor-parallel-size 2", port=port)
    decode = side("kv_consumer", f"{TRAINABLE} --served-model-name canary model")
    decode |= {"model": shutil.copytree(folders[1], root / "latest")}
    with Deployment(folders[0], root, prefill, decode, **ENVIRONMENT) as deployment:
        yield Pair(deployment, [*folders, decode["model"]], port)


def call(server, path, **body):
    status, answer = server.post(path, body)
    assert status == 200, answer


def from_disk(server, folder):
    call(server, "collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})


def from_tensors(server, folder):
    call(server, "collective_rpc", method="reload_from_tensors", args=[str(folder)])


def by_an_extension(server, folder):
    call(server, "collective_rpc", method="load_directly", args=[str(folder)])


def by_a_backend(server, folder):
    call(server, "start_weight_update")
    call(server, "update_weights", update_info={"folder": str(folder)})
    call(server, "finish_weight_update", weight_version=folder.name)


def test_other_weights_are_refused_and_the_same_at_another_path_are_served(pair):
    pair.refuses("the models differ in weights:")
    assert (
        "PDFSM_MODEL_ID" in pair.decode.log.read_text() and pair.listed_id() in pair.prefill.log.read_text()
    )
    shutil.copytree(pair.folders[0], pair.folders[-1], dirs_exist_ok=True)
    pair.refuses("the models differ in weights:")
    call(pair.decode, "collective_rpc", method="reload_weights")
    pair.serves(0)


@pytest.mark.parametrize(
    ("first", "second"),
    [(from_disk, from_disk), (from_tensors, from_disk), (by_an_extension, from_tensors), (by_a_backend,) * 2],
    ids=lambda update: update.__name__,
)
def test_an_update_of_one_side_fails_requests_and_of_both_serves_them(pair, first, second):
    for server in pair.prefill, pair.decode:
        from_disk(server, pair.folders[0])
    pair.serves(0)
    before = pair.listed_id()
    first(pair.prefill, pair.folders[2])
    until(lambda: pair.listed_id() not in (before, None), "an idle prefill lists its new id")
    pair.refuses("the models differ in weights")
    second(pair.decode, pair.folders[2])
    pair.serves(2)


def test_the_weight_version_counts(pair):
    for server in pair.prefill, pair.decode:
        from_disk(server, pair.folders[1])
    call(pair.decode, "update_weight_version", new_version="step 9")
    pair.refuses("the models differ in version:")
    call(pair.prefill, "update_weight_version", new_version="step 9")
    pair.serves(1)


def test_an_adapter_is_known_by_its_weights(pair, tmp_path):
    def load(server, folder, seed):
        adapter = models.random_lora(tmp_path / folder, seed)
        call(server, "v1/load_lora_adapter", lora_name="tuned", lora_path=str(adapter), load_inplace=True)

    load(pair.prefill, "here", 0)
    load(pair.decode, "there", 1)
    pair.refuses("request_mismatch", model="tuned")
    load(pair.decode, "there", 0)
    pair.serves(model="tuned")
