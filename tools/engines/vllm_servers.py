"""Real vLLM servers on the CPU or a GPU, and the real `vllm-router` in front of them."""

import contextlib
import json
import uuid

from tools.engines.process import PATIENCE_S, ROOT, HttpProcess, free_port

PYTHON = ROOT / ".venv-vllm/bin/python"
BLOCK_SIZE = 32
_ENVIRONMENT = {
    "UCX_NET_DEVICES": "lo",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOG_STATS_INTERVAL": "2",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_ON_THE_CPU = (
    f"--served-model-name model --dtype float32 --enforce-eager --block-size {BLOCK_SIZE} "
    f"--max-num-batched-tokens 128 --max-num-seqs 8 --kv-cache-memory-bytes {128 << 20} "
    "--max-model-len 256 --gpu-memory-utilization 0.1"
)
_ON_A_GPU = (
    "--served-model-name model --dtype float16 --attention-backend TRITON_ATTN --max-model-len 8192 "
    "--max-num-seqs 32 --max-num-batched-tokens 4096 --gpu-memory-utilization 0.05"
)


def on_the_cpu(_role):
    """The options and variables that a server needs here, beside its own."""
    options = _ON_THE_CPU.removeprefix("--served-model-name model ")
    return options.split(), _ENVIRONMENT


def connector(role, policy="fail", **settings):
    return {
        "kv_connector": "PdfsmConnector",
        "kv_connector_module_path": "pdfsm.hosts.vllm",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": settings,
    }


class _Completes(HttpProcess):
    def ask(self, prompt, new_tokens=12, patience_s=PATIENCE_S, **fields):
        """The status and the body of a greedy completion."""
        return self.post("v1/completions", _body(prompt, new_tokens) | fields, patience_s)

    def choices(self, prompt, new_tokens=12, **fields):
        status, body = self.ask(prompt, new_tokens, **fields)
        if status != 200:
            raise RuntimeError(f"status {status}: {body}")
        return [choice["token_ids"] for choice in body["choices"]]

    def generate(self, prompt, new_tokens=12, **fields):
        return self.choices(prompt, new_tokens, **fields)[0]

    def tokens(self, prompt, new_tokens=12, patience_s=PATIENCE_S, **fields):
        """Yields each token id as it is streamed."""
        with contextlib.closing(
            self.stream("v1/completions", _body(prompt, new_tokens) | fields, patience_s)
        ) as events:
            for event in events:
                if "error" in event:
                    raise RuntimeError(str(event["error"]))
                yield from event["choices"][0]["token_ids"]


def _body(prompt, new_tokens):
    greedy = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True}
    return {"model": "model", "prompt": prompt, "return_token_ids": True, **greedy}


class Server(_Completes):
    engine = "vLLM"

    def __init__(self, model, log, transfer=None, options="", python=PYTHON, gpu=False, **environment):
        port, self.transfer = free_port(), transfer
        # The server behind `vllm serve`, a command that does not start in the vllm-cpu build.
        command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
        command += f"--host 127.0.0.1 --port {port} {_ON_A_GPU if gpu else _ON_THE_CPU} {options}".split()
        command += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
        side_channel = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        super().__init__(command, port, log, _ENVIRONMENT | side_channel | environment)

    def alone(self, prompt, new_tokens=12, **fields):
        """One engine's answer. The salt keeps it from reading or feeding the prefix cache."""
        return self.generate(prompt, new_tokens, cache_salt=uuid.uuid4().hex, **fields)

    def prefill(self, prompt, **fields):
        """A proxy's first call. The second is `generate(prompt, kv_transfer_params=...)` on decode."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        status, body = self.ask(prompt, 1, **({"kv_transfer_params": params} | fields))
        if status != 200:
            raise RuntimeError(f"status {status}: {body}")
        return body["kv_transfer_params"]

    def loaded_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def is_idle(self):
        return self.metric("vllm:kv_cache_usage_perc") == 0


class Router(_Completes):
    def __init__(self, prefill, decode, log, protocol="nixl", bootstrap_port=""):
        port = free_port()
        options = (
            f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
            f"--vllm-pd-disaggregation --kv-connector {protocol} --prefill {prefill.url} {bootstrap_port} "
            f"--decode {decode.url} --worker-startup-check-interval 1 "
            # A retry would hide a failure, and an open breaker a recovery.
            "--disable-retries --disable-circuit-breaker --health-check-interval-secs 86400"
        )
        super().__init__([PYTHON.with_name("vllm-router"), *options.split()], port, log, {})


class Deployment(contextlib.ExitStack):
    """One prefill and one decode behind the router. `prefill` and `decode` are each server's settings."""

    def __init__(self, model, logs, prefill=None, decode=None, **both):
        super().__init__()
        with contextlib.ExitStack() as stack:
            self.prefill, self.decode = (
                stack.enter_context(
                    Server(
                        log=logs / f"{role}.log",
                        **({"model": model, "transfer": connector(role)} | both | (own or {})),
                    )
                )
                for role, own in (("kv_producer", prefill), ("kv_consumer", decode))
            )
            self.prefill.await_start()
            self.decode.await_start()
            self.router = stack.enter_context(Router(self.prefill, self.decode, logs / "router.log"))
            self.router.await_start()
            self.push(stack.pop_all())
