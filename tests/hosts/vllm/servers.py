"""Real vLLM servers on loopback, and the two hops that vLLM's prefill/decode proxies make."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

BLOCK_SIZE = 32
START_TIMEOUT_S = 900
PATIENCE_S = 240
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
SMALL_MACHINE = {"OMP_NUM_THREADS": "1", "VLLM_CPU_CI_ENV": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    def __init__(self, python, model, role, options, log, policy, **settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        transfer = {
            "kv_connector": "PdfsmConnector",
            "kv_connector_module_path": "pdfsm.hosts.vllm",
            "kv_role": role,
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": settings,
        }
        options = (
            f"--host 127.0.0.1 --port {self.port} --served-model-name smol --dtype float32 --enforce-eager "
            f"--block-size {BLOCK_SIZE} --max-model-len 256 --max-num-batched-tokens 128 --max-num-seqs 8 "
            f"--kv-cache-memory-bytes {128 << 20} --gpu-memory-utilization 0.1 {options}"
        )
        # The server behind `vllm serve`, a command that does not start in the vllm-cpu build.
        command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, *options.split()]
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.log, self.policy = log, policy
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--kv-transfer-config", json.dumps(transfer)],
                env=environment | OFFLINE | SMALL_MACHINE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def await_start(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self.get("health")
            time.sleep(1)
        raise AssertionError(f"vLLM did not start:\n{self.log.read_text()[-6000:]}")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def get(self, path):
        with _open(f"http://127.0.0.1:{self.port}/{path}", timeout=PATIENCE_S) as response:
            return response.read().decode()

    def post(self, prompt, **fields):
        """The status and the body of a greedy completion."""
        body = {"model": "smol", "prompt": prompt, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/v1/completions",
            json.dumps(body | {"return_token_ids": True} | fields).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            response = _open(request, timeout=PATIENCE_S)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def generate(self, prompt, **fields):
        status, body = self.post(prompt, **fields)
        assert status == 200, body
        return body["choices"][0]["token_ids"]

    def prefill(self, prompt):
        """A proxy's first hop. The second is `generate(prompt, kv_transfer_params=...)` on decode."""
        blanks = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
        params = {"do_remote_decode": True, "do_remote_prefill": False, **blanks}
        status, body = self.post(prompt, max_tokens=1, kv_transfer_params=params)
        assert status == 200, body
        return body["kv_transfer_params"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("metrics"))
        samples = [each for family in families for each in family.samples if each.name == f"vllm:{name}"]
        values = [each.value for each in samples if labels.items() <= each.labels.items()]
        assert values, f"vLLM has no metric {name}"
        return sum(values)

    def loaded_tokens(self):
        return self.metric("prompt_tokens_by_source_total", source="external_kv_transfer")

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0
