"""A minimal embedding peer that knows only TokenSpeed's frames and `/route`. It uses none of pdfsm."""

import http.server
import json
import os
import threading
import urllib.parse
import urllib.request

import torch
import zmq

FAILED, SUCCESS = 0, 5
LOOPBACK = "127.0.0.1"
ARENA_BYTES = 8 << 20


def ascii_parts(*values):
    return [str(value).encode() for value in values]


def use_tcp():
    os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR", no_proxy="*", NO_PROXY="*")


class Arena:
    """Registered memory, handed out front to back."""

    def __init__(self):
        self.memory, self.used = torch.zeros(ARENA_BYTES, dtype=torch.uint8), 0
        self.address = self.memory.data_ptr()

    def zeros(self, rows, width, dtype):
        start, self.used = self.used, self.used + rows * width * dtype.itemsize + 64
        return self.memory[start : self.used - 64].view(dtype).view(rows, width)

    def copy(self, tensor):
        return None if tensor is None else self.zeros(*tensor.shape, tensor.dtype).copy_(tensor)


class _Peer:
    def __init__(self, rank, ranks):
        use_tcp()
        from mooncake.engine import TransferEngine

        self.rank, self.ranks, self.arena, self.engine = rank, ranks, Arena(), TransferEngine()
        assert self.engine.initialize(LOOPBACK, "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(self.arena.address, ARENA_BYTES) == 0
        self.session, self.statuses, self._pushes = f"{LOOPBACK}:{self.engine.get_rpc_port()}", {}, {}
        self._pull = zmq.Context.instance().socket(zmq.PULL)
        self.rank_port = self._pull.bind_to_random_port(f"tcp://{LOOPBACK}")

    def push(self, port, parts):
        if port not in self._pushes:
            self._pushes[port] = zmq.Context.instance().socket(zmq.PUSH)
            self._pushes[port].connect(f"tcp://{LOOPBACK}:{port}")
        self._pushes[port].send_multipart(parts)

    def received(self):
        while self._pull.poll(0):
            yield self._pull.recv_multipart()


class Encoder(_Peer):
    """It works only when asked for a status."""

    def __init__(self, rank, ranks, port=None):
        super().__init__(rank, ranks)
        self.items, self.frames, self.port = {}, {}, port or serve_routes()
        body = json.dumps({"world_size": ranks, "engine_rank": rank, "rank_port": self.rank_port}).encode()
        urllib.request.urlopen(
            urllib.request.Request(f"http://{LOOPBACK}:{self.port}/route", body, method="PUT")
        )

    def send(self, room, tensor, deepstack=None):
        self.items[room] = self.arena.copy(tensor), self.arena.copy(deepstack)

    def status(self, room):
        for parts in self.received():
            assert len(parts) == (6 if parts[0] == b"None" else 13)
            if parts[0] != b"None":
                self.frames.setdefault(int(parts[0]), []).append(parts)
        for each, frames in list(self.frames.items()):
            if each in self.items and len(frames) == int(frames[0][10]):
                self._serve(each, self.frames.pop(each), *self.items.pop(each))
        return self.statuses.get(room)

    def _serve(self, room, frames, tensor, deepstack):
        expected = ascii_parts(tensor.shape[1], tensor.dtype, int(deepstack is not None), len(tensor))
        fits = all([*parts[7:10], parts[12]] == expected for parts in frames)
        self.statuses[room] = SUCCESS if fits else FAILED
        for parts in frames:
            rows = slice(int(parts[11]), int(parts[11]) + int(parts[6]))
            for source, address in zip((tensor, deepstack), parts[4:6], strict=True):
                if fits and source is not None and int(parts[6]):
                    write = (
                        [source[rows].data_ptr()],
                        [int.from_bytes(address, "little")],
                        [source[rows].nbytes],
                    )
                    assert self.engine.batch_transfer_sync_write(parts[3].decode(), *write) == 0
            self.push(int(parts[2]), ascii_parts(room, self.statuses[room], self.rank))


def serve_routes():
    ranks = {}

    class Routes(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            rank = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ranks[rank["engine_rank"]] = rank
            self._reply({})

        def do_GET(self):
            rank = int(urllib.parse.parse_qs(self.path.partition("?")[2])["engine_rank"][0])
            if rank < 0:
                self._reply({"prefill_tp_size": ranks[0]["world_size"], "prefill_dp_size": 1})
            else:
                self._reply({"rank_ip": LOOPBACK, "rank_port": ranks[rank]["rank_port"]})

        def _reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    server = http.server.HTTPServer((LOOPBACK, 0), Routes)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def route(port, rank):
    url = f"http://{LOOPBACK}:{port}/route?engine_rank={rank}&target_dp_group={min(rank, 0)}"
    with urllib.request.urlopen(url) as reply:
        return json.load(reply)


class Prefill(_Peer):
    def ask(self, port, room, addresses, rows, row_start, span, hidden, dtype):
        fanout = self.ranks // route(port, -1)["prefill_tp_size"]
        encoder = route(port, self.rank // fanout)["rank_port"]
        self.push(encoder, self.head("None", 0, 0))
        tail = ascii_parts(rows, hidden, dtype, int(bool(addresses[1])), fanout, row_start, span)
        self.push(encoder, self.head(room, *addresses) + tail)

    def head(self, room, *addresses):
        return ascii_parts(room, LOOPBACK, self.rank_port, self.session) + [
            each.to_bytes(8, "little") for each in addresses
        ]

    def status(self, room):
        for each, status, _ in self.received():
            self.statuses[int(each)] = int(status)
        return self.statuses.get(room)
