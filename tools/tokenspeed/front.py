"""Starts TokenSpeed servers, one for each line of JSON on its input, and prints their process ids.

Each is forked from this process, so TokenSpeed is imported once. Its `Engine` gets a small HTTP front in
place of the gateway: `POST /NAME` calls that method of `Front`.
"""

import asyncio
import http.server
import json
import multiprocessing
import os
import signal
import sys
import traceback

import psutil
import torch
from tokenspeed.runtime.engine.io_struct import GenerateReqInput, UpdateWeightsFromDistributedReqInput
from tokenspeed.runtime.entrypoints.engine import Engine
from tokenspeed.runtime.epd.encode_worker import EncodeRequest
from tokenspeed.runtime.models import registry  # noqa: F401 (It imports every model.)
from tokenspeed.runtime.multimodal.inputs import Modality, MultimodalDataItem, MultimodalInputs

from tools.tokenspeed import probes, staged_llama


class Front:
    def __init__(self, engine):
        self._engine, self._manager = engine, engine.tokenizer_manager

    def generate(self, rid, images=(), **fields):
        if images:
            fields["precomputed_multimodal_inputs"] = MultimodalInputs(
                mm_items=[_item(**each) for each in images]
            )
        request = GenerateReqInput(**fields)
        request.rid = rid
        return self._engine.llm.generate(request)

    def encode(self, image, room):
        request = EncodeRequest(
            request_id=str(room),
            bootstrap_host="",
            bootstrap_port=0,
            bootstrap_room=room,
            items=[_item(**image)],
        )
        self._in_loop(self._manager.engine_core_client.send_to_scheduler.send_pyobj, request)

    def abort(self, rid):
        self._in_loop(self._manager.abort_request, rid)

    def pause(self, mode):
        """As behind a gateway that talks to the schedulers itself, requests still reach them."""
        self._engine.pause_scheduler(mode)
        self._in_loop(self._manager.allow_generation_admission)

    def is_paused(self):
        """It takes the scheduler a round to answer."""
        return self._engine.llm.run(self._manager.is_scheduler_paused())

    def resume(self):
        self._engine.resume_scheduler()

    def update_weights(self, path, version, flush_cache=True):
        """Without the front end's lock, which would wait for the live requests."""
        request = UpdateWeightsFromDistributedReqInput(
            names=[],
            dtype_names=[],
            shapes=[],
            group_name=path,
            flush_cache=flush_cache,
            weight_version=version,
        )
        self._in_loop(self._manager.auto_create_handle_loop)
        [reply] = self._engine.llm.run(self._manager.update_weights_from_distributed_communicator(request))
        assert reply.success, reply.message

    def schedulers(self):
        return [
            each.pid
            for each in psutil.Process().children()
            if "scheduler" in each.name() + str(each.cmdline())
        ]

    def metrics(self):
        from prometheus_client import CollectorRegistry, generate_latest, multiprocess

        multiprocess.MultiProcessCollector(collected := CollectorRegistry())
        return generate_latest(collected).decode()

    def _in_loop(self, function, *args):
        async def call():
            function(*args)
            await asyncio.sleep(0)

        self._engine.llm.run(call())


def _item(grid, offset, seed, pixels=None, encoder=None):
    item = MultimodalDataItem(
        modality=Modality.IMAGE,
        hash=seed,
        offsets=[(offset, offset + grid[1] * grid[2] // 4 - 1)],
        feature=pixels and torch.tensor(pixels),
        model_specific_data={"image_grid_thw": torch.tensor([grid])},
        encode_handshake=encoder,
    )
    item.set_pad_value()
    return item


def _serve(options, env, log, port):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(env)
    front = Front(Engine(**options))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                answer = {"result": getattr(front, self.path[1:])(**fields)}
            except Exception as error:
                answer = {"error": f"{error!r}\n{traceback.format_exc()}"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer, default=str).encode())

        def log_message(self, *_):
            """TokenSpeed logs the requests."""

    http.server.ThreadingHTTPServer.request_queue_size = 128
    http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


def main():
    probes.install()
    staged_llama.install()
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                _serve(**json.loads(line))
            finally:
                traceback.print_exc()
                os.killpg(0, signal.SIGKILL)
        print(f"started {pid}", flush=True)


if __name__ == "__main__":
    main()
