"""Drives TokenSpeed 0.1.1's own managers, senders and receivers, as its executors do.

Its logger, settings and address probe are replaced, since they import the whole engine or call out. Its own
Mooncake build needs a CUDA driver, so the one call that it adds is made of the stock engine's batch writes.
"""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import time
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pdfsm._ports import listen_within
from pdfsm.bench.actors.ends import End
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.actors.writers import load_mooncake
from pdfsm.bench.work import Address, BenchError, Job, Place, Setup
from pdfsm.layout.plan import Indices

_FAILED, _BOOTSTRAPPED, _SUCCESS = 0, 2, 5
_POLL_INTERVAL_S = 0.0005
_RECIPES = "layers.attention.kv_cache.recipes"
_DEFAULT_SETTINGS = {
    "DISAGGREGATION_BOOTSTRAP_TIMEOUT": 120,
    "DISAGGREGATION_FAILED_SESSION_TTL": 30,
    "DISAGGREGATION_HEARTBEAT_INTERVAL": 5.0,
    "DISAGGREGATION_HEARTBEAT_MAX_FAILURE": 2,
    "DISAGGREGATION_QUEUE_SIZE": 4,
    "DISAGGREGATION_THREAD_POOL_SIZE": -1,
    "DISAGGREGATION_WAITING_TIMEOUT": 300,
    "PD_LAYERWISE_DEBUG": False,
    "PD_PREFILL_METADATA_TIMEOUT": 5.0,
}


class TokenSpeedEnd(End):
    def __init__(self, place: Place, setup: Setup, pool: Pool, is_sender: bool, group: Any) -> None:
        _replace_surroundings(place)
        self._is_sender, self._page_tokens = is_sender, setup.shape.page_tokens
        self._live: dict[int, Any] = {}
        self._held: dict[int, Job] = {}
        self._bootstrapped: set[int] = set()
        if is_sender:
            self.port = _free_port(place)
            self._server = _import("pd.mooncake.conn").MooncakeKVBootstrapServer(self.port)
        rank, ranks, contract = group.rank(), group.size(), _contract(pool)
        topology = _import("pd.topology").PDParallelTopology(ranks, rank, 1, 0, ranks, rank)
        args = SimpleNamespace(
            bootstrap_port=self.port,
            dist_init_addr=place.host,
            topology=topology,
            enable_metrics=False,
            enable_dp_attention=False,
        )
        fields = (tuple(field.field_id for field in contract.plan.fields),)
        kv_args = _import("pd.mooncake.entities").KVArgs(
            rank, pool.words.data_ptr(), place.rdma_device, 0, contract, fields
        )
        if is_sender:
            self._manager = _import("pd.mooncake.prefill").MooncakeKVManagerPrefill(args, kv_args)
            self._request = _import("pd.mooncake.sender").MooncakeKVSender
        else:
            self._manager = _import("pd.mooncake.decode").MooncakeKVManagerDecode(args, kv_args)
            self._request = _import("pd.mooncake.receiver").MooncakeKVReceiver
        self._protocol = _import("pd.cache_protocol")
        self.bare_poll = functools.partial(
            _import("pd.utils").poll_and_all_reduce, self._live.values(), group
        )

    def register(self, job: Job, sender: Address) -> None:
        self._live[job.room] = self._request(self._manager, f"{sender.host}:{sender.port}", job.room)

    def hand_over(self, job: Job) -> None:
        if not self._is_sender:
            self._live[job.room].prefill(self._manifest(job.destination, job.prefix_tokens, job.tokens))
        elif job.room not in self._bootstrapped:
            self._held[job.room] = job
        else:
            wanted = next(iter(self._manager.transfer_infos[job.room].values())).block_manifest
            manifest = self._manifest(job.source, wanted.prefix_len, job.tokens)
            self._live[job.room].send(True, bootstrap_token=1, block_manifest=manifest)

    def poll(self) -> list[tuple[int, bool]]:
        events = []
        statuses: Any = self.bare_poll() if self._live else []
        for room, status in zip(list(self._live), statuses, strict=True):
            if status == _FAILED:
                raise BenchError(
                    f"TokenSpeed failed request {room}: {self._manager.failure_records.get(room)}"
                )
            if status >= _BOOTSTRAPPED and room not in self._bootstrapped:
                self._bootstrapped.add(room)
                events.append((room, False))
                if room in self._held:
                    self.hand_over(self._held.pop(room))
            if status == _SUCCESS:
                self._live.pop(room).clear()
                self._bootstrapped.remove(room)
                if self._is_sender:
                    self._manager.discard_room(room)
                events.append((room, True))
        return events

    def wait(self, timeout_s: float) -> None:
        """TokenSpeed has nothing to wait on."""
        time.sleep(min(timeout_s, _POLL_INTERVAL_S))

    def _manifest(self, pages: list[int], prefix_tokens: int, tokens: int) -> object:
        blocks = self._protocol.CachePDGroupBlocks("kv", tuple(pages[prefix_tokens // self._page_tokens :]))
        return self._protocol.CachePDBlockManifest((blocks,), prefix_tokens, tokens)


def _contract(pool: Pool) -> Any:
    plan, transfer = _import(f"{_RECIPES}.plan"), _import(f"{_RECIPES}.transfer")
    shape, (buffers, pages), run_bytes = pool.shape, pool.words.shape[:2], pool.run_bytes
    names = [f"layer.{number // 2}.{'kv'[number % 2]}" for number in range(buffers)]
    page = (shape.page_tokens, pool.words.shape[3], shape.head_dim)
    memory = plan.CacheMemoryPlan(
        shape.page_tokens,
        buffers * run_bytes,
        pages - 1,
        (plan.CacheGroupLayout("kv", 1, pages),),
        tuple(
            plan.CachePlaneLayout(name, run_bytes, at * pages * run_bytes) for at, name in enumerate(names)
        ),
        tuple(plan.CacheFieldLayout("kv", name, name, page, "bfloat16", 0, run_bytes) for name in names),
    )
    group = _import(f"{_RECIPES}.spec").CacheGroupSpec(
        "kv", "full_history", shape.page_tokens, 1, replayable=False, transfer_policy="full_suffix"
    )
    by_head = transfer.CacheFieldPartition(1, shape.heads)
    schema = transfer.CacheTransferSchema(
        tuple(transfer.CacheFieldTransferSpec(name, by_head) for name in names)
    )
    return _import("pd.cache_protocol").CacheTransferContract(memory, (group,), schema)


def _import(name: str) -> Any:
    return importlib.import_module(f"tokenspeed.runtime.{name}")


def _replace_surroundings(place: Place) -> None:
    def replace(name: str, **members: object) -> None:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)

    def setting(default: object) -> SimpleNamespace:
        return SimpleNamespace(get=lambda: default, get_set_value_or=lambda other: other)

    os.environ["no_proxy"] = "*"
    settings = {f"TOKENSPEED_{name}": setting(value) for name, value in _DEFAULT_SETTINGS.items()}
    replace("tokenspeed", __path__=[os.path.join(str(place.peers), "tokenspeed")])
    replace("tokenspeed.runtime.utils", get_colorful_logger=logging.getLogger)
    replace("tokenspeed.runtime.utils.env", envs=SimpleNamespace(**settings))
    replace("tokenspeed.runtime.layers.logits_processor", LogitsProcessorOutput=object)
    replace("tokenspeed.runtime.metrics.collector", KVTransferMetrics=object)
    replace(
        "tokenspeed.runtime.utils.network",
        get_ip=lambda: place.host,
        get_local_ip_by_remote=lambda: place.host,
        get_free_port=lambda: _free_port(place),
    )
    web = _import("pd.base.bootstrap").web
    web.TCPSite = functools.partial(web.TCPSite, host=place.host)
    load_mooncake(place, "tokenspeed").TransferEngine.batch_transfer_sync_write_pages = _write_pages


def _write_pages(
    engine: Any, target: str, source: Indices, destination: Indices, fields: Indices, step: int
) -> int:
    """A field is a source's base and stride, a destination's base and stride, and a length."""
    columns = [
        (fields[:, 0:1] + source * fields[:, 1:2]).ravel().tolist(),
        (fields[:, 2:3] + destination * fields[:, 3:4]).ravel().tolist(),
        np.repeat(fields[:, 4], len(source)).tolist(),
    ]
    for first in range(0, len(columns[0]), step):
        if engine.batch_transfer_sync_write(target, *(column[first : first + step] for column in columns)):
            return -1
    return 0


def _free_port(place: Place) -> int:
    with listen_within(place.host, place.port_range) as probe:
        return int(probe.getsockname()[1])
