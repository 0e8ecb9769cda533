"""One scheduler's endpoint, and the one place where it is polled."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import attrs
import prometheus_client
from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore
from sglang.srt.environ import envs
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import get_local_ip_auto

from pdfsm import Config, Event, Failed, FailureReason, KVReceiver, KVSender
from pdfsm.engine.bootstrap import on_this_machine
from pdfsm.engine.gpu_memory import needed_bytes
from pdfsm.engine.hooks import wrap
from pdfsm.engine.metrics import Metrics
from pdfsm.engine.outcomes import Tally
from pdfsm.engine.settings import layer_interval, read_config, variables, with_cards
from pdfsm.hosts.sglang import _plugin
from pdfsm.hosts.sglang._aux_rows import AuxRows
from pdfsm.hosts.sglang._directory import Directory, parse_address
from pdfsm.hosts.sglang._identity import identity_of
from pdfsm.hosts.sglang._layout import PoolLayout, Ranks
from pdfsm.hosts.sglang._passes import Passes
from pdfsm.hosts.sglang._prompts import prompts_of
from pdfsm.hosts.sglang._refusals import check_supported
from pdfsm.hosts.status import StatusHandles

_log = logging.getLogger("sglang.pdfsm")
# As long as SGLang itself tries to reach a new prefill.
_BOOTSTRAP_TIMEOUT_S = 15.0
# SGLang kills a scheduler 15 s after it has asked it to stop.
_DRAIN_S = 5.0
_MAX_RID = 200


class PdfsmManager(BaseKVManager):  # type: ignore[misc]
    """SGLang polls requests at irregular times, so the group polls once an iteration, in its own hook."""

    deferred_bootstrap, supports_role_switch = None, True
    kv_shard_size, enable_all_cp_ranks_for_transfer = 1, False

    def __init__(self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False):
        self.kv_args, self._sends = args, disaggregation_mode.value == "prefill"
        self.live: set[str] = set()
        self.awaiting_pages: dict[Any, None] = {}
        """The senders whose page tables are still on their way from the GPU."""
        self.from_threads: collections.deque[Callable[[], None]] = collections.deque()
        self._until_teardown = contextlib.ExitStack()
        try:
            self._set_up(_plugin.building[-1])
        except AttributeError as error:
            raise _plugin.lacking(f"{type(error.obj).__name__}.{error.name}") from error

    @property
    def endpoint(self) -> Any:
        return self.endpoints[0]

    def name_request(self, rid: object, room: object) -> str:
        """Every rank builds its requests between the same two polls, so all pick the same name."""
        first = f"{str(rid)[:_MAX_RID].encode(errors='replace').decode()}@{room}"  # A client may choose rid.
        names = itertools.chain([first], (f"{first}/{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self.live)

    def hook(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """It lasts as long as this role."""
        self._until_teardown.callback(setattr, owner, name, getattr(owner, name))
        wrap(owner, name, around)

    def follow_weights(self) -> int:
        """How often they have changed. SGLang may update them between two requests of one iteration."""
        if self._identity is not None:
            self._identity.set_version(str(get_serving().weight_version))
        return self._weight_updates

    def hand_over(self) -> bool:
        """Returns whether a sender still waits for a page table."""
        if self.awaiting_pages:
            self.awaiting_pages = {each: None for each in self.awaiting_pages if each.hand_over()}
        return bool(self.awaiting_pages)

    def poll(self) -> None:
        self.hand_over()
        self.follow_weights()
        while self.from_threads:
            self.from_threads.popleft()()
        for handles in self.handles:
            handles.poll()
            if self.group is not None:
                handles.poll()  # The first tells the other ranks that there is news.
        self._observe(self._tally.take(self.endpoint))

    def count(self, endpoint: Any, event: Event, name: str, since_s: float | None, is_wanted: bool) -> None:
        self._tally.add(endpoint, event, name, since_s, is_wanted)
        self._observe(self._tally.take(self.endpoint))

    def check_health(self, event: Event) -> None:
        """A scheduler that raises is restarted. One that went on would reuse unsafe pages, or fail all."""
        if isinstance(event, Failed):
            is_unsafe = event.reason is FailureReason.FENCE_FAILED and not self._sends
            if is_unsafe or (not self._is_released and any(each.error for each in self.endpoints)):
                raise RuntimeError(f"pdfsm cannot go on: {event.detail}")

    # What SGLang calls.

    def register_to_bootstrap(self) -> None:
        """The endpoint keeps itself registered."""

    def should_verify_kv_checksum(self, bootstrap_addr: str) -> bool:
        """A row holds the checksum of one rank only. `Config.verify` checks every rank in its place."""
        return False

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.directory.look_up(bootstrap_addr)

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        return bootstrap_addr in self.prefill_info_table

    def submit_prefill_recompute(self, kv_receiver: Any, payload: Any) -> None:
        if (
            self.is_first_rank
            and not self.config.pp_rank
            and kv_receiver.route
            and kv_receiver.route.http_port
        ):
            address = kv_receiver.bootstrap_addr
            if (adapter := self.prompts.adapter_name(kv_receiver.lora_id)) is not None:
                payload = {"lora_path": adapter, **payload}  # SGLang leaves it out.
            self.directory.recompute(address, kv_receiver.route, payload, kv_receiver.fail_from_thread)

    def deregister_buffer_to_engine(self) -> None:
        """SGLang is about to unmap the cache."""
        self._is_released = True
        for endpoint, handles in zip(self.endpoints, self.handles, strict=True):
            handles.deal(endpoint.close())

    def register_buffer_to_engine(self) -> None:
        if self._is_released:
            kind = KVSender if self._sends else KVReceiver
            self.endpoints: list[Any] = [
                kind(cache, self._config_for(at), self.group) for at, cache in enumerate(self.layout.caches)
            ]
            self.handles: list[StatusHandles] = [StatusHandles(each) for each in self.endpoints]
            self._is_released = False

    def teardown(self) -> None:
        """The server stops, or takes the other role. Transfers that are under way may finish first."""
        was_released, self._is_released = self._is_released, True
        with self._until_teardown:
            self.hand_over()
            for endpoint, handles in zip(self.endpoints, self.handles, strict=True):
                handles.deal(() if was_released else endpoint.drain(_DRAIN_S))
        self._observe(self._tally.take_last())
        _log.info("pdfsm has drained its transfers")

    def _ensure_prefill_recompute_executor(self) -> Executor:
        return self.directory.executor

    # Start-up.

    def _set_up(self, queue: Any) -> None:
        scheduler, parallel = queue.scheduler, get_parallel()
        check_supported(queue, self.kv_args, self._sends)
        self.config = _read_config(self.kv_args, self._sends, scheduler.model_config.num_hidden_layers)
        runner, self._weight_updates = scheduler.tp_worker.model_runner, 0
        self.prompts = prompts_of(runner)
        self._identity = identity_of(runner) if self.config.model_id is None else None
        if self._identity is not None:
            self._identity.listeners.append(self._note_identity)
            self._until_teardown.callback(self._identity.listeners.remove, self._note_identity)
            self.config = attrs.evolve(self.config, model_id=self._identity.kv_id)
        self.is_first_rank = parallel.attn_tp_rank == 0
        self.is_last_stage = parallel.pp_rank == parallel.pp_size - 1
        self.speculates = not scheduler.spec_algorithm.is_none()
        self._tally = Tally(self.is_first_rank and self.is_last_stage)
        self._observe = _metrics().observer(self.config.dp_rank)
        self.group = scheduler.attn_tp_cpu_group if parallel.attn_tp_size > 1 else None
        ranks = Ranks(parallel.attn_tp_size, parallel.attn_dcp_size, parallel.attn_dcp_rank)
        self.layout = PoolLayout(queue, self.kv_args, ranks, self.is_last_stage, _window(scheduler))
        self.supports_host_destination = len(self.layout.caches) > 1 and not self.layout.is_split
        self.awaits_prefill = get_disagg().disaggregation_decode_allocation_policy == "prefill_complete"
        """Prefill opens a room once it has computed it, and only then does decode allocate pages."""
        self.aux = AuxRows(queue.metadata_buffers, self.kv_args)
        self.directory = Directory(self.config, envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())
        self._until_teardown.callback(self.directory.close)
        self.prefill_info_table = self.directory.prefills
        self.stage_endings = None
        if self._sends and parallel.pp_size > 1:
            self.stage_endings = PPConsensusStore(parallel.pp_size, parallel.pp_rank, parallel.pp_group)
        self._is_released = True
        self.register_buffer_to_engine()
        if self._sends:
            Passes(scheduler, self)
        self.hook(scheduler, "ingest_requests", self._ingest_and_poll)
        self.hook(scheduler, "release_host_resources", self._drain_and_release)
        _log.info("pdfsm moves the KV cache, with transport=%r", self.config.transport)

    def _config_for(self, cache: int) -> Config:
        """Caches that each hold some of a request's buffers look like pipeline stages to prefill."""
        config = attrs.evolve(self.config, metrics_port=None) if cache else self.config
        return attrs.evolve(config, pp_rank=cache, pp_size=2) if self.layout.is_split else config

    def _ingest_and_poll(self, ingest: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        received = ingest(*args, **kwargs)
        self.poll()
        return received

    def _drain_and_release(self, release: Callable[[], None]) -> None:
        try:
            self.teardown()
        finally:
            release()

    def _note_identity(self, is_stale: bool) -> None:
        assert self._identity is not None
        self._weight_updates += is_stale
        self.config = attrs.evolve(self.config, model_id=self._identity.kv_id)
        for endpoint in self.endpoints:
            endpoint.set_model_id(self.config.model_id)


def ring_bytes(gpu_id: int) -> int:
    """What the endpoint will take of that GPU."""
    options = get_disagg()
    config = with_cards(read_config(host=_host()), _cards(options.disaggregation_ib_device, gpu_id))
    roles = (True, False) if options.enable_pd_role_switch else (options.disaggregation_mode == "prefill",)
    return max(needed_bytes(config, sends=sends, receives=not sends) for sends in roles)


@functools.cache
def _metrics() -> Metrics:
    """With `--enable-metrics`, SGLang serves what any of its processes counts, whatever the registry."""
    kinds = prometheus_client.Counter, prometheus_client.Histogram, prometheus_client.Gauge
    counter, histogram, gauge = (functools.partial(each, registry=None) for each in kinds)
    return Metrics(_plugin.ENGINE, counter, histogram, gauge, ["dp_rank"])


def _window(scheduler: Any) -> int | None:
    storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    return max(storage.retained_window_lengths().values(), default=None)


def _read_config(kv_args: Any, sends: bool, num_layers: int) -> Config:
    parallel, options = get_parallel(), get_disagg()
    defaults = {
        "host": _host(),
        "layer_interval": layer_interval(num_layers),
        "bootstrap_timeout_s": _BOOTSTRAP_TIMEOUT_S,
        "claim_timeout_s": envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(),
        "verify": bool(options.disaggregation_enable_kv_checksum),
        "pp_rank": parallel.pp_rank,
        "pp_size": parallel.pp_size,
        "dp_rank": parallel.attn_dp_rank if parallel.dp_size == 1 else kv_args.system_dp_rank or 0,
        "dp_size": parallel.num_dp_ranks,
    }
    if sends:  # The first node's HTTP process runs the server.
        host = parse_address(parallel.dist_init_addr)[0] if parallel.nnodes > 1 else get_serving().host
        defaults["bootstrap"] = on_this_machine(host, options.disaggregation_bootstrap_port)
    return with_cards(read_config(**defaults), _cards(kv_args.ib_device, kv_args.gpu_id))


def _host() -> str:
    """A server on loopback needs no secret. SGLang's own lookup may probe the network."""
    given, is_local = variables(), get_serving().host in ("127.0.0.1", "localhost", "::1")
    if given.get("host"):
        return str(given["host"])
    is_open = given.get("secret") or given.get("insecure") or os.environ.get("SGLANG_HOST_IP")
    return str(
        get_serving().host if is_local and get_parallel().nnodes == 1 and not is_open else get_local_ip_auto()
    )


def _cards(ib_device: str | None, gpu_id: int) -> str | None:
    """`--disaggregation-ib-device` is a list, or a map by GPU, or a file with one."""
    if not ib_device:
        return None
    from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import get_ib_devices_for_gpu

    names: str | None = get_ib_devices_for_gpu(ib_device, gpu_id)
    return names
