"""TokenSpeed's own embedding classes, behind the interface of `frames_peer`."""

import functools
import importlib
import os
import sys
from unittest import mock

from tests.hosts.tokenspeed.frames_peer import ARENA_BYTES, FAILED, LOOPBACK, SUCCESS, Arena, use_tcp

PATH_VARIABLE = "TEST_TOKENSPEED_PATH"
# Imported on the way to the embedding classes, and never used by them. Several need a GPU.
UNUSED = (
    "tokenspeed_kernel", "tokenspeed_kernel.platform", "tokenspeed.runtime.utils.server_args",
    "tokenspeed.runtime.layers.logits_processor", "tokenspeed.runtime.metrics.func_timer",
    "psutil", "pybase64", "starlette", "starlette.routing",
)  # fmt: skip


@functools.cache
def _prepare():
    use_tcp()
    sys.path.append(os.environ[PATH_VARIABLE])
    sys.modules.update({name: mock.MagicMock() for name in UNUSED})
    # Its own way to find its address opens a socket towards a public DNS server.
    network = importlib.import_module("tokenspeed.runtime.utils.network")
    network.get_local_ip_by_remote = network.get_ip = lambda: LOOPBACK

    from aiohttp import web
    from mooncake import engine

    web.TCPSite = functools.partial(web.TCPSite, host=LOOPBACK)
    # It insists on a method of its own Mooncake build, which only its KV path calls.
    engine.TransferEngine = type(
        "Engine", (engine.TransferEngine,), {"batch_transfer_sync_write_pages": None}
    )


def load(name):
    _prepare()
    return importlib.import_module(f"tokenspeed.runtime.epd.{name}")


def _arguments(arena, rank, ranks, port):
    entities = load("entities")
    return entities.EmbeddingManagerArgs(port, ranks, LOOPBACK), entities.EmbeddingArgs(
        rank, 0, None, arena.address, ARENA_BYTES
    )


def _final(status):
    return int(status) if status in (FAILED, SUCCESS) else None


class Encoder:
    def __init__(self, rank, ranks, port=None):
        if port is None:
            connection = load("mooncake.conn")
            port = sys.modules["tokenspeed.runtime.utils.network"].get_free_port()
            self.server = connection.MooncakeEmbeddingBootstrapServer(port)
        self.port, self.arena, self.senders = port, Arena(), {}
        self.manager = load("mooncake.encode").MooncakeEmbeddingManagerEncode(
            *_arguments(self.arena, rank, ranks, port)
        )

    def send(self, room, tensor, deepstack=None):
        tensor, deepstack, extra = self.arena.copy(tensor), self.arena.copy(deepstack), {}
        if deepstack is not None:
            extra = {
                "src_deepstack_ptr": deepstack.data_ptr(),
                "deepstack_width": deepstack.shape[1],
                "deepstack_nbytes": deepstack.nbytes,
            }
        self.senders[room] = load("mooncake.sender").MooncakeEmbeddingSender(self.manager, "", room)
        self.senders[room].send(
            src_embedding_ptr=tensor.data_ptr(),
            n_tokens=len(tensor),
            hidden=tensor.shape[1],
            dtype=str(tensor.dtype),
            nbytes=tensor.nbytes,
            **extra,
        )

    def status(self, room):
        return _final(self.senders[room].poll()) if room in self.senders else None


class Prefill:
    def __init__(self, rank, ranks):
        self.arena, self.receivers = Arena(), {}
        self.manager = load("mooncake.prefill").MooncakeEmbeddingManagerPrefill(
            *_arguments(self.arena, rank, ranks, 0)
        )

    def ask(self, port, room, addresses, rows, row_start, span, hidden, dtype):
        self.receivers[room] = load("mooncake.receiver").MooncakeEmbeddingReceiver(
            self.manager, f"{LOOPBACK}:{port}", room
        )
        self.receivers[room].pre_alloc(
            dst_embedding_ptr=addresses[0], dst_deepstack_ptr=addresses[1], has_deepstack=bool(addresses[1]),
            n_tokens=rows, row_start=row_start, span=span, hidden=hidden, dtype=str(dtype),
        )  # fmt: skip

    def status(self, room):
        return _final(self.receivers[room].poll())
