"""Real SGLang servers on the CPU or a GPU, and the real `sglang-router` in front of them."""

import contextlib
import json
import os

from tools.engines.process import PATIENCE_S, ROOT, HttpProcess, free_port

PYTHON = ROOT / ".venv-sglang/bin/python"
PAGE_SIZE = 16
_ON_LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1"}
ENVIRONMENT = _ON_LOOPBACK | {
    "PYTHONPATH": f"{ROOT}/tools/sglang/without_gpu:{ROOT}",
    "SGLANG_USE_CPU_ENGINE": "1",
    # It makes an idle scheduler exit if any page or request slot is missing from its pools.
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
}
_ON_THE_CPU = (
    "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch "
    "--grammar-backend none --disable-overlap-schedule --max-total-tokens 4096 --context-length 2048 "
    f"--max-running-requests 8 --page-size {PAGE_SIZE} --chunked-prefill-size 128 --sleep-on-idle"
)
_ON_A_GPU = (
    "--dtype float16 --attention-backend triton --sampling-backend pytorch --grammar-backend none "
    "--max-total-tokens 32768 --context-length 8192 --max-running-requests 32 --mem-fraction-static 0.9 "
    "--chunked-prefill-size 2048"
)


def on_the_cpu(role, ranks=1):
    """The options and variables that a server needs here, beside its own."""
    cores, first = sorted(os.sched_getaffinity(0)), -1 if role == "decode" else 0
    bound = "|".join(str(cores[(first + rank) % len(cores)]) for rank in range(ranks))
    options = _ON_THE_CPU + " --disaggregation-decode-retraction-backup cpu_tensor" * (role == "decode")
    return options.split(), ENVIRONMENT | {"SGLANG_CPU_OMP_THREADS_BIND": bound}


class _Generates(HttpProcess):
    def ask(self, prompt, new_tokens=8, patience_s=PATIENCE_S, **fields):
        """The status and the body of a greedy answer. `prompt` is token ids, or a list of such."""
        return self.post("generate", _body(prompt, new_tokens) | fields, patience_s)

    def generate(self, prompt, new_tokens=8, **fields):
        status, body = self.ask(prompt, new_tokens, **fields)
        if status != 200:
            raise RuntimeError(f"status {status}: {body}")
        return body

    def tokens(self, prompt, new_tokens=8, patience_s=PATIENCE_S, **fields):
        """Yields each token id as it is streamed."""
        seen = 0
        with contextlib.closing(
            self.stream("generate", _body(prompt, new_tokens) | fields, patience_s)
        ) as events:
            for event in events:
                reason = event.get("error") or event["meta_info"]["finish_reason"]
                if reason and reason["type"] != "length":
                    raise RuntimeError(str(reason))
                yield from event["output_ids"][seen:]
                seen = len(event["output_ids"])


def _body(prompt, new_tokens):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling}


class Server(_Generates):
    engine = "SGLang"

    def __init__(
        self,
        model,
        log,
        role=None,
        options="",
        backend="pdfsm",
        ranks=1,
        python=PYTHON,
        gpu=False,
        **environment,
    ):
        port, self.bootstrap_port = free_port(), free_port()
        if role is not None:
            options += f" --disaggregation-mode {role} --disaggregation-transfer-backend {backend}"
            options += f" --disaggregation-bootstrap-port {self.bootstrap_port}"
        own, usual = (_ON_A_GPU.split(), _ON_LOOPBACK) if gpu else on_the_cpu(role, ranks)
        command = [python, "-m", "sglang.launch_server", "--model-path", model, *own]
        command += f"--host 127.0.0.1 --port {port} {options}".split()
        super().__init__(command, port, log, usual | environment)

    def is_idle(self):
        """No request is queued or running, and every page is free or merely cached."""
        loads = self.loads()
        counts = [
            count for each in loads for name, count in each["disaggregation"].items() if "_reqs" in name
        ]
        return not any(counts) and not any(
            each["num_running_reqs"] or each["num_used_tokens"] for each in loads
        )

    def loads(self):
        return json.loads(self.get("v1/loads"))["loads"]


class Router(_Generates):
    READY_PATH = "readiness"

    def __init__(self, prefill, decode, log, python=PYTHON):
        port = free_port()
        options = (
            f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
            f"--pd-disaggregation --prefill {prefill.url} {prefill.bootstrap_port} --decode {decode.url} "
            # A retry would hide a failure, and an open breaker a recovery.
            "--worker-startup-check-interval 1 --disable-retries --disable-circuit-breaker "
            "--disable-health-check"
        )
        super().__init__([python, "-m", "sglang_router.launch_router", *options.split()], port, log, {})


class Deployment(contextlib.ExitStack):
    """One prefill and one decode behind the router. `prefill` and `decode` are each server's settings."""

    def __init__(self, model, logs, prefill=None, decode=None, **both):
        super().__init__()
        with contextlib.ExitStack() as stack:
            self.prefill, self.decode = (
                stack.enter_context(
                    Server(log=logs / f"{role}.log", role=role, **({"model": model} | both | (own or {})))
                )
                for role, own in (("prefill", prefill), ("decode", decode))
            )
            self.prefill.await_start()
            self.decode.await_start()
            self.router = stack.enter_context(Router(self.prefill, self.decode, logs / "router.log"))
            self.router.await_start()
            self.push(stack.pop_all())
