"""A prefill and a decode server of one engine, with a client in the router's place."""

import concurrent.futures
import contextlib
import random
import signal
import time
import uuid

from tools.engines import sglang_servers, vllm_servers
from tools.engines.fleet import counted
from tools.engines.process import free_port

PATIENCE_S = 90
_NIXL = {
    # On one GPU, UCX reads through CUDA IPC only if it is told to, and only from plain memory.
    "nixl": {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"},
    # It would copy each few KiB from the GPU by itself.
    "nixl_tcp": {"UCX_TLS": "tcp,cuda_copy,self", "UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"},
}
_callers = concurrent.futures.ThreadPoolExecutor(256)


class Pair:
    """Each engine's has `answer`, with a logprob for each token, and `stream`, which yields tokens."""

    def __init__(self, name, prefill, decode):
        self.name, self.prefill, self.decode = name, prefill, decode
        self.traces = None
        """The folder into which both write, if they do."""

    @property
    def servers(self):
        return self.prefill, self.decode

    def await_start(self):
        for each in self.servers:
            each.await_start()

    def kill(self):
        for each in self.servers:
            each.kill()

    def is_idle(self):
        return all(each.is_idle() for each in self.servers)

    def loads(self):
        return counted(self.decode, "transfers_total", direction="load", outcome="done")

    def times(self, tokens, count, **options):
        """When each token came, in seconds from the call."""
        started = time.perf_counter()
        return [time.perf_counter() - started for _ in self.stream(tokens, count, **options)]

    def time_tokens(self, tokens, count):
        """When the call began, and when its last token came."""
        return (start_s := time.time()), start_s + self.times(tokens, count)[-1]

    def stop(self):
        for each in self.servers:
            each.signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def turn(self):
        """Idle servers spin, so those that wait for their turn are stopped."""
        for each in self.servers:
            each.signal(signal.SIGCONT)
        try:
            self.times([random.randrange(3, 99) for _ in range(40)], 2)
            yield
        finally:
            self.stop()


class SGLangPair(Pair):
    ENGINE, PEERS = "sglang", ("mooncake_tcp",)
    SMALL = "--max-total-tokens 16384 --sleep-on-idle"

    @classmethod
    def start(cls, name, layer, options, logs, **settings):
        """`layer` is pdfsm's transport, or one of `PEERS`. `options` are prefill's and decode's."""
        settings |= {"backend": layer} if layer in cls.PEERS else {"PDFSM_TRANSPORT": layer}
        servers = (
            sglang_servers.Server(
                log=logs / f"{name}-{role}.log", role=role, options=f"--enable-metrics {own}", **settings
            )
            for role, own in zip(("prefill", "decode"), options, strict=True)
        )
        return cls(name, *servers)

    def answer(self, tokens, count):
        room = self._prefill(tokens, return_logprob=True)
        meta = self.decode.generate(tokens, count, patience_s=PATIENCE_S, return_logprob=True, **room)[
            "meta_info"
        ]
        if meta["finish_reason"]["type"] != "length":
            raise RuntimeError(str(meta["finish_reason"]))
        return [(token, logprob) for logprob, token, _ in meta["output_token_logprobs"]]

    def stream(self, tokens, count, patience_s=PATIENCE_S):
        return self.decode.tokens(tokens, count, patience_s, **self._prefill(tokens, patience_s))

    def preemptions(self):
        with contextlib.suppress(LookupError):
            return self.decode.metric("sglang:num_retracted_requests_total")
        return 0

    def _prefill(self, tokens, patience_s=PATIENCE_S, **fields):
        room = {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": self.prefill.bootstrap_port,
            "bootstrap_room": 1 + random.getrandbits(62),
        }
        _callers.submit(self.prefill.ask, tokens, 1, patience_s, **room, **fields)
        return room


class VllmPair(Pair):
    ENGINE, PEERS = "vllm", ("nixl", "nixl_tcp")
    SMALL = f"--kv-cache-memory-bytes {1 << 30}"

    @classmethod
    def start(cls, name, layer, options, logs, **settings):
        port, servers = free_port(), []
        for role, own in zip(("kv_producer", "kv_consumer"), options, strict=True):
            transfer = vllm_servers.connector(
                role, transport=layer, port=port * (role == "kv_producer"), trust_transfer_id=True
            )
            if layer in cls.PEERS:
                transfer = {"kv_connector": "NixlConnector", "kv_role": role}
            log, more = logs / f"{name}-{role}.log", _NIXL.get(layer, {})
            servers.append(vllm_servers.Server(log=log, transfer=transfer, options=own, **settings, **more))
            if name == "virtual" and len(servers) == 1:  # Or it would count decode's cache as its own memory.
                servers[0].await_start()
        servers[0].bootstrap = (
            None if layer in cls.PEERS else f"{settings.get('PDFSM_HOST', '127.0.0.1')}:{port}"
        )
        return cls(name, *servers)

    def answer(self, tokens, count):
        """By either protocol, at random."""
        params = self._prefill(tokens, PATIENCE_S, at_once=random.random() < 0.5)
        status, body = self.decode.ask(tokens, count, PATIENCE_S, kv_transfer_params=params, logprobs=0)
        if status != 200:
            raise RuntimeError(f"status {status}: {body}")
        choice = body["choices"][0]
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    def stream(self, tokens, count, patience_s=PATIENCE_S, at_once=True):
        params = self._prefill(tokens, patience_s, at_once)
        return self.decode.tokens(tokens, count, patience_s, kv_transfer_params=params)

    def time_decode(self, tokens):
        """When decode's call began and ended. It follows prefill's, and holds the transfer."""
        params, start_s = self.prefill.prefill(tokens), time.time()
        self.decode.generate(tokens, 1, kv_transfer_params=params)
        return start_s, time.time()

    def preemptions(self):
        return self.decode.metric("vllm:num_preemptions_total")

    def _prefill(self, tokens, patience_s, at_once):
        """`NixlConnector` has no protocol for calling both at once."""
        if not at_once or self.prefill.bootstrap is None:
            return self.prefill.prefill(tokens, patience_s=patience_s)
        name = {"transfer_id": uuid.uuid4().hex}
        _callers.submit(
            self.prefill.ask, tokens, 1, patience_s, kv_transfer_params=name | {"do_remote_decode": True}
        )
        return name | {"do_remote_prefill": True, "remote_bootstrap_addr": self.prefill.bootstrap}
