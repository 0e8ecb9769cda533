"""Ways to write pages into another process's pool without pdfsm: Mooncake's own calls, and NIXL."""

from __future__ import annotations

import importlib
import os
import secrets
import time
from typing import Any

import numpy as np

from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.work import BenchError, Place, Setup
from pdfsm.layout.plan import Indices
from pdfsm.transports.mooncake import engine as mooncake_engine

_DESCRIPTORS_A_CALL = {"blocking": 4096, "nvlink_intra": 512}
_SLEEP_S = 0.0005


def load_mooncake(place: Place, kind: str) -> Any:
    """The engine's module, with its queue limits raised as pdfsm raises them."""
    if kind == "nvlink_intra":
        os.environ["MC_INTRANODE_NVLINK"] = "1"
        os.environ.pop("MC_FORCE_TCP", None)
    elif place.rdma_device is None:
        os.environ["MC_FORCE_TCP"] = "1"
    if place.port_range is not None:
        mooncake_engine.keep_within(place.port_range)
    return mooncake_engine.load()


class MooncakeWriter:
    """One descriptor for each buffer and each run of pages that are neighbours on both sides."""

    def __init__(self, place: Place, setup: Setup, pool: Pool) -> None:
        self._pool, self._kind = pool, setup.kind
        module = load_mooncake(place, setup.kind)
        if pool.device.type == "cuda" and not getattr(module, "SUPPORT_CUDA", False):
            raise BenchError("this Mooncake wheel has no CUDA: install the cuda12 or cuda13 extra")
        if setup.kind == "nvlink_intra" and not getattr(module, "SUPPORT_INTRA_NVLINK", False):
            raise BenchError("this Mooncake wheel has no nvlink_intra, and would use TCP instead")
        self._engine = module.TransferEngine()
        protocol = setup.kind if setup.kind == "nvlink_intra" else "rdma" if place.rdma_device else "tcp"
        _require(not self._engine.initialize(place.host, "P2PHANDSHAKE", protocol, place.rdma_device or ""))
        _require(not self._engine.register_memory(pool.words.data_ptr(), pool.words.nbytes))
        self.card = (f"{place.host}:{self._engine.get_rpc_port()}", pool.words.data_ptr())

    def write(self, card: Any, source: Indices, destination: Indices) -> None:
        (target, base), words, run_bytes = card, self._pool.words, self._pool.run_bytes
        starts = np.flatnonzero(np.append(True, (np.diff(source) != 1) | (np.diff(destination) != 1)))
        buffers = np.arange(len(words))[:, None] * words[0].nbytes
        columns = [
            (words.data_ptr() + buffers + source[starts] * run_bytes).ravel().tolist(),
            (base + buffers + destination[starts] * run_bytes).ravel().tolist(),
            np.tile(np.diff(starts, append=len(source)) * run_bytes, len(words)).tolist(),
        ]
        if self._kind == "sleeping":
            for number in [
                self._engine.transfer_submit_write(target, *run) for run in zip(*columns, strict=True)
            ]:
                _require(number not in (0, (1 << 64) - 1))
                while not (status := self._engine.transfer_check_status(number)):
                    time.sleep(_SLEEP_S)
                _require(status > 0)
            return
        step = _DESCRIPTORS_A_CALL[self._kind]
        for first in range(0, len(columns[0]), step):
            batch = (column[first : first + step] for column in columns)
            _require(not self._engine.batch_transfer_sync_write(target, *batch))


class NixlWriter:
    """As vLLM drives it: the pool's descriptors are prepared once, and a request picks them by index."""

    def __init__(self, place: Place, setup: Setup, pool: Pool) -> None:
        os.environ.update(UCX_TLS="self,sm,tcp", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        api = importlib.import_module("nixl_cu12._api")
        self._pool, self._agent = pool, api.nixl_agent(secrets.token_hex(8), api.nixl_agent_config())
        self._agent.register_memory([(pool.words.data_ptr(), pool.words.nbytes, 0, "")], "DRAM")
        self.card = (self._agent.get_agent_metadata(), pool.words.data_ptr())
        self._ours, self._theirs = self._prepare("NIXL_INIT_AGENT", pool.words.data_ptr()), None

    def write(self, card: Any, source: Indices, destination: Indices) -> None:
        if self._theirs is None:
            self._theirs = self._prepare(self._agent.add_remote_agent(card[0]), card[1])
        buffers = np.arange(len(self._pool.words))[:, None] * self._pool.words.shape[1]
        ours, theirs = ((buffers + pages).ravel().astype(np.int32) for pages in (source, destination))
        handle = self._agent.make_prepped_xfer("WRITE", self._ours, ours, self._theirs, theirs)
        state = self._agent.transfer(handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        self._agent.release_xfer_handle(handle)
        if state != "DONE":
            raise BenchError(f"NIXL's write ended as {state}")

    def _prepare(self, agent: str, base: int) -> Any:
        run_bytes = self._pool.run_bytes
        runs = [(start, run_bytes, 0) for start in range(base, base + self._pool.words.nbytes, run_bytes)]
        return self._agent.prep_xfer_dlist(agent, runs, "DRAM")


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise BenchError("a Mooncake call failed: --verbose shows why")
