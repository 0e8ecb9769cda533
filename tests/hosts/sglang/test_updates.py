"""Rollouts and weight updates on real SGLang servers behind the real router: `tools/run sglang`."""

import base64
import concurrent.futures
import json
import os
import pickle
import shutil
import subprocess
import urllib.request

import pytest
from safetensors.torch import load_file

from tests.hosts.sglang.test_servers import CACHING, await_full_pools, installed, parallel  # noqa: F401
from tools.engines import models
from tools.engines.models import prompt
from tools.engines.process import ROOT, free_port, until
from tools.engines.sglang_servers import ENVIRONMENT, PYTHON, Deployment

pytestmark = [pytest.mark.opt_in, pytest.mark.hub, pytest.mark.timeout(1800)]
ADMIN = "--admin-api-key test"


class Pair:
    """Prefill at TP 2 and decode at TP 1, each with a path and a name of its own."""

    def __init__(self, deployment, folders):
        self.prefill, self.decode, self.router = deployment.prefill, deployment.decode, deployment.router
        self.prefill.headers = self.decode.headers = {"Authorization": "Bearer test"}
        self.prefill.ranks, self.decode.ranks, self.folders, self._seed = 2, 1, folders, 0

    def listed_id(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.prefill.bootstrap_port}/route") as reply:
            return json.load(reply)["model_id"]

    def serves(self, weights):
        tokens = self.prompt()
        answer = self.router.generate(tokens)["output_ids"]
        assert answer == models.greedy(self.folders[weights], tokens, len(answer))

    def refuses(self, cause):
        status, body = self.router.ask(self.prompt())
        assert status != 200 and "MODEL_MISMATCH" in str(body) and cause in str(body), body
        await_full_pools(self.prefill, self.decode)

    def prompt(self):
        self._seed += 1
        return prompt(self._seed, 100)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("sglang")
    folders = [models.with_random_weights(root / f"seed{seed}", seed=seed) for seed in range(3)]
    decode = {"options": f"{ADMIN} {CACHING}", "model": shutil.copytree(folders[1], root / "latest")}
    with Deployment(folders[0], root, parallel("tp", more=ADMIN), decode) as deployment:
        yield Pair(deployment, [*folders, decode["model"]])


def call(server, path, **body):
    status, answer = server.post(path, body)
    assert status == 200, answer


def from_disk(server, folder, **fields):
    call(server, "update_weights_from_disk", model_path=str(folder), **fields)


def send_tensors(server, tensors, **fields):
    payloads = [base64.b64encode(pickle.dumps([*tensors.items()])).decode()] * server.ranks
    call(server, "begin_weight_update")
    call(server, "update_weights_from_tensor", serialized_named_tensors=payloads, **fields)
    call(server, "end_weight_update")


def from_tensors(server, folder):
    send_tensors(server, load_file(folder / "model.safetensors"))


def from_a_trainer(server, folder):
    names, tensors = zip(*sorted(load_file(folder / "model.safetensors").items()), strict=True)
    port, size, group = free_port(), server.ranks + 1, {"group_name": f"group{free_port()}"}
    command = [PYTHON, ROOT / "tools/engines/sglang_trainer.py", folder, port, size, group["group_name"]]
    environment = os.environ | ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([*map(str, command)], env=environment) as trainer:
        try:
            place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
            call(server, "init_weights_update_group", backend="gloo", **place, **group)
            call(server, "begin_weight_update")
            about = {"dtypes": ["float32"] * len(names), "shapes": [each.shape for each in tensors]}
            call(server, "update_weights_from_distributed", names=names, **about, **group)
            call(server, "end_weight_update")
        finally:
            trainer.kill()


def test_other_weights_are_refused_and_the_same_at_another_path_are_served(pair):
    tokens = pair.prompt()
    status, body = pair.router.ask(tokens)
    assert status != 200 and "the models differ in weights:" in str(body) and "PDFSM_MODEL_ID" in str(body)
    assert pair.listed_id() in pair.prefill.log.read_text()
    # Decode keeps its weights and its prefix cache, so KV that it had kept of that request would be used now.
    from_disk(pair.prefill, pair.folders[1])
    assert pair.router.generate(tokens)["output_ids"] == models.greedy(pair.folders[1], tokens, 8)
    shutil.copytree(pair.folders[0], pair.folders[-1], dirs_exist_ok=True)
    pair.serves(1)
    from_disk(pair.decode, pair.folders[-1])
    pair.refuses("the models differ in weights:")


@pytest.mark.parametrize(
    ("first", "second"),
    [(from_disk, from_disk), (from_tensors, from_disk), (from_a_trainer, from_tensors)],
    ids=lambda update: update.__name__,
)
def test_an_update_of_one_side_fails_requests_and_of_both_serves_them(pair, first, second):
    for server in pair.prefill, pair.decode:
        from_disk(server, pair.folders[0])
    pair.serves(0)
    before = pair.listed_id()
    first(pair.prefill, pair.folders[2])
    until(lambda: pair.listed_id() not in (before, None), "an idle prefill lists its new id")
    pair.refuses("the models differ in weights:")
    second(pair.decode, pair.folders[2])
    pair.serves(2)


def test_an_update_that_fails_before_it_writes_changes_nothing(pair, tmp_path):
    for server in pair.prefill, pair.decode:
        from_disk(server, pair.folders[0])
    assert pair.decode.post("update_weights_from_disk", {"model_path": str(tmp_path)})[0] != 200
    pair.serves(0)


def test_parameters_that_are_written_directly_pair_by_their_version(pair):
    norm = {"model.norm.weight": load_file(pair.folders[0] / "model.safetensors")["model.norm.weight"] * 2}
    for server in pair.prefill, pair.decode:
        from_disk(server, pair.folders[0])
    for server in pair.prefill, pair.decode:
        send_tensors(server, norm, load_format="direct")
        pair.refuses("unversioned")
    call(pair.prefill, "update_weight_version", new_version="step 9")
    pair.refuses("the models differ in weights and version:")
    call(pair.decode, "update_weight_version", new_version="step 9")
    pair.serves(0)  # A scale on all logits keeps their order.


def test_another_prompt_of_the_same_length_in_the_room_is_refused(pair):
    for server in pair.prefill, pair.decode:
        from_disk(server, pair.folders[0], weight_version="last")
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.prefill.bootstrap_port, "bootstrap_room": 5}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(pair.prefill.ask, pair.prompt(), **room)
        status, body = pair.decode.ask(pair.prompt(), **room)
    assert status != 200 and "REQUEST_MISMATCH" in str(body), body
