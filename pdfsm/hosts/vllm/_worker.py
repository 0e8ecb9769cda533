"""The connector's half in each of vLLM's workers: its endpoints, and their place among the ranks."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping

import attrs
import torch
from vllm.distributed.parallel_state import get_pcp_group, get_pp_group, get_tp_group

from pdfsm import Config, HostReceiver, KVReceiver, KVSender
from pdfsm.engine.bootstrap import PrefillInfo, PrefillServer, Whereabouts
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.metrics import Figures
from pdfsm.engine.outcomes import Tally
from pdfsm.hosts.vllm._early_loading import EarlyLoading
from pdfsm.hosts.vllm._engine import Engine
from pdfsm.hosts.vllm._identity import ENGINE, WorkerWeights
from pdfsm.hosts.vllm._layout import CacheLayout
from pdfsm.hosts.vllm._loading import Loading
from pdfsm.hosts.vllm._orders import Linger, Orders, Send
from pdfsm.hosts.vllm._sending import Sending
from pdfsm.hosts.vllm._steps import StepEnds

_NEVER_S = 1e9
# vLLM gives a worker 5 s to exit.
_DRAIN_S = 3.0


class Worker:
    """All ranks of a stage get the same orders at the same step, and poll equally often, as a group must."""

    def __init__(self, engine: Engine, tensors: Mapping[str, torch.Tensor], num_blocks: int) -> None:
        logging.getLogger("pdfsm").parent = logging.getLogger("vllm")  # For its format and its level.
        ranks, stages = get_tp_group(), get_pp_group()
        self._engine, self._group = engine, ranks.cpu_group if ranks.world_size > 1 else None
        weights = WorkerWeights.of_this_worker(engine.vllm_config)
        self._layout = CacheLayout(
            tensors, engine.groups, engine.vllm_config, num_blocks, ranks.rank_in_group, weights.model
        )
        self._config = attrs.evolve(engine.config, pp_rank=stages.rank_in_group, pp_size=stages.world_size)
        self._steps = StepEnds(self._layout.cache.device)
        self._workers = ranks.world_size * stages.world_size
        # Under prefill context parallelism, the first ranks hold all of the cache.
        is_parallel = engine.vllm_config.parallel_config.prefill_context_parallel_size > 1
        self._is_spare = is_parallel and get_pcp_group().rank_in_group > 0
        self.tally = Tally(ranks.rank_in_group == 0 and stages.rank_in_group == stages.world_size - 1)
        self.sending: Sending | None = None
        self.loading: Loading | None = None
        self.early: EarlyLoading | None = None
        self.address: tuple[str, int] | None = None
        self._freed, self._ended = set[str](), dict[str, bool]()
        self._settled = set[str]()
        self._identity: ModelIdentity | None = None
        with contextlib.ExitStack() as self._resources:
            if self._config.model_id is None:
                self._identity = weights.identity
                self._config = attrs.evolve(self._config, model_id=self._identity.kv_id)
                self._identity.listeners.append(self._note_identity)
                self._resources.callback(self._identity.listeners.remove, self._note_identity)
            if engine.sends and not self._is_spare:
                port = self._serve() if ranks.rank_in_group == stages.rank_in_group == 0 else 0
                ours = Whereabouts.here(self._config, port)
                server = Whereabouts(*stages.broadcast_object(ranks.broadcast_object(ours)))
                self.address, self._server = (server.host, server.port), server.from_this_rank()
            self._resources.callback(self.stop)
            self.start()
            self._resources = self._resources.pop_all()

    @property
    def is_alone(self) -> bool:
        return self._group is None

    def start(self) -> None:
        engine, cache = self._engine, self._layout.cache
        if self.address is not None and self.sending is None:
            # A room is open from the request's arrival. Its lease starts when the blocks are ready.
            config = attrs.evolve(self._place(0), bootstrap=self._server, claim_timeout_s=_NEVER_S)
            self.sending = Sending(
                KVSender(cache, config, self._group), self._layout, self.tally, self._steps
            )
        if engine.receives and self.loading is None:
            receiver = KVReceiver(cache, self._place(engine.sends), self._group)
            self.loading = Loading(receiver, self._layout, self.tally, self._steps, engine.zeroes_blocks)
            if budget_bytes := engine.options.host_memory_bytes:
                config = self._place(engine.sends + 1)
                receiver = HostReceiver(cache, config, self._group, budget_bytes=budget_bytes)
                self.early = EarlyLoading(
                    receiver, self._layout, self.tally, self._steps, engine.zeroes_blocks
                )

    def stop(self) -> None:
        """Afterwards nothing touches the cache. What this ends is reported with the next step."""
        sending, loadings = self.sending, self._loadings
        self.sending = self.loading = self.early = None
        if sending is not None:
            sending.hear(sending.sender.close())
            self._freed |= sending.poll(0)
            self._settled |= sending.settled
        for loading in loadings:
            loading.hear(loading.receiver.close(), can_retry=False)
            self._ended |= loading.poll(0)
            self._freed |= loading.take_freed()

    def close(self) -> None:
        """Decodes may still take the blocks that are held for them. What is loading has no use any more."""
        with self._resources:
            if self.sending is not None:
                self.sending.drain(_DRAIN_S)

    def obey(self, orders: Orders) -> None:
        if self._identity is not None:
            self._identity.refresh()
        if self.sending is not None:
            self.sending.obey(orders)
        else:
            self._freed.update(each.request_id for each in orders.sender if isinstance(each, Send))
            self._settled.update(each.transfer_id for each in orders.sender if not self._is_spare)
        if self.loading is not None:
            self.loading.obey(orders.receiver if self.early is None else self.early.take(orders.receiver))
        else:
            self._freed.update(each.request_id for each in orders.receiver if isinstance(each, Linger))

    def poll(self) -> tuple[set[str], dict[str, bool]]:
        """The requests whose sends ended, and for each whose load ended, whether it failed."""
        polls = 1 if self.is_alone else 2  # The first tells the other ranks that there is news.
        freed, ended, self._freed, self._ended = self._freed, self._ended, set(), {}
        if self.sending is not None:
            freed |= self.sending.poll(polls)
        for loading in self._loadings:
            ended |= loading.poll(polls)
            freed |= loading.take_freed()
        return freed, ended

    def take_settled(self) -> set[str]:
        settled, self._settled = self._settled, set()
        if self.sending is not None and self.sending.settled:
            settled |= self.sending.settled
            self.sending.settled.clear()
        return settled

    @property
    def _loadings(self) -> list[Loading]:
        return [each for each in (self.loading, self.early) if each is not None]

    def take_figures(self) -> Figures:
        senders = [self.sending.sender] if self.sending else []
        return self.tally.take(*senders, *(each.receiver for each in self._loadings))

    def _note_identity(self, is_stale: bool) -> None:
        assert self._identity is not None
        self._config = attrs.evolve(self._config, model_id=self._identity.kv_id)
        for side in (self.sending, *self._loadings):
            if side is not None:
                side.set_model_id(self._identity.kv_id, is_stale)

    def _place(self, role: int) -> Config:
        """Each DP engine, and each of its endpoints, serves metrics on ports of its own."""
        engine, port = self._engine, self._config.metrics_port
        roles = engine.sends + engine.receives * (2 if engine.options.host_memory_bytes else 1)
        earlier = engine.vllm_config.parallel_config.data_parallel_index * roles
        return attrs.evolve(self._config, metrics_port=port and port + (earlier + role) * self._workers)

    def _serve(self) -> int:
        """It outlives a sleep, so that the port does."""
        server = PrefillServer(self._config, PrefillInfo(ENGINE), self._engine.id, self._scrape)
        self._resources.callback(server.close)
        return server.port

    def _scrape(self) -> bytes:
        sending = self.sending
        return b"" if sending is None else sending.sender.metrics_text()
