"""Servers of both engines, any two of them behind a real router, and one client for all: OpenAI's API."""

import contextlib
from typing import NamedTuple

from tools.engines import sglang_servers, vllm_servers
from tools.engines.process import PATIENCE_S, free_port

MIDDLEWARE = "--middleware pdfsm.hosts.vllm.SGLangRouterMiddleware"
TOP_LOGPROBS = 3


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    best: list[list[float]]
    """For each token, the highest logprobs in its place."""


def body(prompt, new_tokens=4, **fields):
    greedy = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True}
    details = {"logprobs": TOP_LOGPROBS, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"model": "model", "prompt": prompt, **greedy, **details, **fields}


def complete(server, prompt, new_tokens=4, patience_s=PATIENCE_S, **fields):
    """An `Answer` for each sample of each prompt."""
    status, answer = server.post("v1/completions", body(prompt, new_tokens, **fields), patience_s)
    if status != 200:
        raise RuntimeError(f"status {status}: {answer}")
    return [_answer(each) for each in sorted(answer["choices"], key=lambda each: each["index"])]


def _answer(choice):
    logprobs = choice.get("logprobs") or {"token_logprobs": [], "top_logprobs": []}
    best = [sorted(each.values(), reverse=True)[:TOP_LOGPROBS] for each in logprobs["top_logprobs"]]
    return Answer(choice.get("prompt_token_ids"), choice.get("token_ids"), logprobs["token_logprobs"], best)


class Fleet(contextlib.ExitStack):
    """Each server starts when it is added. `await_start` waits for all of them."""

    def __init__(self, model, logs, router_python=sglang_servers.PYTHON, **environment):
        super().__init__()
        self.model, self._logs, self._environment = model, logs, environment
        self._router_python, self._servers, self._routers = router_python, [], {}

    def vllm(self, role, options=MIDDLEWARE, **settings):
        port = free_port()
        transfer = role and vllm_servers.connector(role, port=port)
        server = self._add(vllm_servers.Server, role, transfer=transfer, options=options, **settings)
        server.bootstrap_port = port
        return server

    def sglang(self, role, options="", **settings):
        options = f"--served-model-name model --enable-metrics {options}"
        return self._add(sglang_servers.Server, role, role=role, options=options, **settings)

    def await_start(self):
        for server in self._servers:
            server.await_start()

    def router(self, prefill, decode, kind="sglang"):
        """`kind` is `sglang` for sglang-router, or a protocol of vllm-router: `nixl` or `mooncake`."""
        if (key := (prefill, decode, kind)) not in self._routers:
            log = self._logs / f"router-{len(self._routers)}.log"
            if kind == "sglang":
                router = sglang_servers.Router(prefill, decode, log, self._router_python)
            else:
                port = prefill.bootstrap_port if kind == "mooncake" else ""
                router = vllm_servers.Router(prefill, decode, log, kind, port)
            self._routers[key] = self.enter_context(router)
            router.await_start()
        return self._routers[key]

    def _add(self, kind, name, /, **settings):
        log = self._logs / f"{kind.engine}-{name or 'alone'}.log".lower()
        settings = {"model": self.model, "log": log} | self._environment | settings
        self._servers.append(self.enter_context(kind(**settings)))
        return self._servers[-1]


def counted(server, name, **labels):
    """One of pdfsm's metrics, which each engine serves under its own prefix."""
    return server.metric(f"{server.engine.lower()}:pdfsm_{name}", **labels)
