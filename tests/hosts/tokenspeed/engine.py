"""TokenSpeed's event loop in small, around its real scheduler, with a model whose output can be checked."""

import os
import random
import sys
from pathlib import Path

from pdfsm.hosts import tokenspeed as ts
from tests.hosts.tokenspeed.pools import PAGE, SEGMENTS, AttentionPool, MambaPool, manager_args

NEW = "0.1.42"
VERSIONS = ["0.1.0", "0.1.3", NEW]
PAGES = 48


def scheduler_path(version):
    return Path(sys.prefix) / "schedulers" / version


def first_token(tokens):
    return sum(tokens) % 1000


def candidates(tokens):
    return [first_token(tokens) + offset for offset in range(3)]


def make_scheduler(api, version, mode, chunk, state, prefix_cache):
    config = api.SchedulerConfig()
    config.role = api.SchedulerConfig.Role.P if mode == "prefill" else api.SchedulerConfig.Role.D
    config.num_device_pages, config.max_scheduled_tokens, config.max_batch_size = PAGES, chunk, 8
    config.disable_l2_cache, config.disable_prefix_cache = True, not prefix_cache
    if version == "0.1.0":
        config.page_size, config.enable_mamba = PAGE, state
        config.mamba_pool_total_chunks, config.mamba_cache_chunk_size = PAGES * state, PAGE
    elif version == "0.1.3":
        config.block_size, config.paged_cache_groups = PAGE, [api.PagedCacheGroupConfig("kv", PAGE, 1, PAGES)]
    else:
        kinds, policies = api.AttnKind, api.CacheTransferPolicy
        groups = [
            api.CacheGroupConfig("kv", PAGE, PAGES, kinds.Full, transfer_policy=policies.FullSuffix),
            api.CacheGroupConfig("state", 0, PAGES, kinds.State, transfer_policy=policies.LatestSnapshot),
        ]
        config.prefix_granularity, config.num_snapshot_pages, config.cache_groups = (
            PAGE,
            1,
            groups[: 1 + state],
        )
    return api.Scheduler(config)


class Engine:
    """`log` has, per request, its stage, the events it got, and what was seen on the way."""

    def __init__(
        self, host, version, mode, port, *, backend="mooncake", chunk=PAGES * PAGE, layerwise=False,
        state=False, speculate=False, heads=4, prefix_cache=True, pages_are_stable=False,
        environment=(),
    ):  # fmt: skip
        sys.path.insert(0, str(scheduler_path(version)))
        import tokenspeed_scheduler as api

        os.environ.update({"PDFSM_TRANSPORT": "tcp", **dict(environment)})
        self.api, self.version, self.mode, self.port, self.speculate = api, version, mode, port, speculate
        self.scheduler = make_scheduler(api, version, mode, chunk, state, prefix_cache)
        place = {"rank": host.rank, "ranks": host.ranks}
        self.pool = AttentionPool((0, 2) if state else (0, 1), heads, **place)
        self.draft = AttentionPool((0,), 2, name="draft", **place) if speculate else None
        self.mamba = MambaPool(**place) if state else None
        known = {"total_heads": heads, "draft_total_heads": 2, "state_segments": [SEGMENTS] * 2 * state}
        kv_args = ts.get_kv_args(host.rank, host.rank, None, self.pool, self.draft, self.mamba, **known)
        self.transfer = ts.create_kv_transfer(
            mode, backend, manager_args(port, **place), kv_args, host.group, PAGE
        )
        self.counter = ts.StepCounter("cpu", 0)
        if layerwise and mode == "prefill":
            self.transfer.register_layerwise_step_counter(self.counter, 1, pages_are_stable=pages_are_stable)
        self.prompts, self.log, self.places = {}, {}, {}
        self.withhold_token = False

    def submit(self, request_id, tokens, room, port=None):
        self.transfer.register(request_id, ts.BootstrapInfo("127.0.0.1", port or self.port, room))
        self.scheduler.submit_requests([self._spec(request_id, tokens)])
        self.prompts[request_id] = tokens
        self.log[request_id] = {"stage": "registered", "events": [], "chunks": []}

    def step(self, plan=True):
        """One iteration: plan, dispatch, then one `advance` with forward results before transfer events."""
        changes = self._dispatch(self.scheduler.next_execution_plan()) if plan else []
        for event in self.transfer.generate_events():
            changes += [event, *self._hear(event)]
        self._advance(changes)
        return self.log

    def prefill_unrelated(self, tokens):
        """Other traffic: a request that takes whatever pages are free, fills them, and is dropped."""
        self.scheduler.submit_requests([self._spec("other", tokens)])
        self.prompts["other"], self.log["other"] = tokens, {"stage": "bootstrapped", "chunks": []}
        self._advance([self.api.PD.BootstrappedEvent("other")])
        while self.log["other"]["stage"] != "prefilled":
            self.step()
        self._advance([self._change("Abort", "other")])

    def inject_failures(self, probability):
        random.seed(0)
        os.environ["DISAGGREGATION_TEST_FAILURE_PROB"] = probability

    def has_all_pages(self):
        if self.version == NEW:
            return (self.scheduler.available_lcm_blocks(), self.scheduler.active_lcm_blocks()) == (
                PAGES - 1,
                0,
            )
        if self.version == "0.1.3":
            return (self.scheduler.available_kv_pages(), self.scheduler.active_kv_pages()) == (PAGES - 1, 0)
        return self.scheduler.active_kv_pages() == 0 and self._fits_a_prompt_as_large_as_the_pool()

    def _fits_a_prompt_as_large_as_the_pool(self):
        """0.1.0 counts cached pages as neither free nor active, but evicts them for whoever needs them."""
        self.scheduler.submit_requests([self._spec("probe", [7777] * ((PAGES - 1) * PAGE - 1))])
        self._advance([self.api.PD.BootstrappedEvent("probe")])
        ops = [op for _ in range(PAGES) for op in self.scheduler.next_execution_plan().forward]
        held = max(len(table) for op in ops for table in op.occupied_pages)
        self._advance([self._change("Abort", "probe")])
        return held == PAGES - 1

    def _spec(self, request_id, tokens):
        spec = self.api.RequestSpec()
        spec.request_id, spec.tokens = request_id, tokens
        if self.version == NEW:
            spec.max_new_tokens = 4
        return spec

    def _advance(self, changes):
        batch = self.api.ExecutionEvent()
        for change in changes:
            batch.add_event(change)
        self.scheduler.advance(batch)

    def _change(self, kind, request_id, **fields):
        change = getattr(self.api.ForwardEvent, kind)()
        for name, value in {"request_id": request_id, **fields}.items():
            setattr(change, name, value)
        return change

    def _dispatch(self, plan):
        ops = list(plan.forward)
        if self.version == NEW:
            self._prepare_pages(plan)
            ops += filter(None, [plan.remote_prefill, plan.remote_decode])
        handlers = (self._send, self._prefill) if self.mode == "prefill" else (self._decode, self._receive)
        return [change for op in ops if op.request_ids for change in handlers[op.num_extends() > 0](op)]

    def _prepare_pages(self, plan):
        for tensor in self.pool.tensors + (self.draft.tensors if self.draft else []):
            for source, destination in plan.pages_to_copy.get("kv", ()):
                tensor[destination] = tensor[source]
            tensor[list(plan.pages_to_zero.get("kv", ()))] = 0

    def _place(self, op, row):
        """A row's pages, its working state slot, and its checkpoint slot or -1."""
        if self.version != NEW:
            return op.occupied_pages[row], op.mamba_pool_indices[row], op.mamba_checkpoint_dst_indices[row]
        return op.block_tables["kv"][row], op.block_tables["state"][row][-1] if self.mamba else -1, -1

    def _prefill(self, op):
        self.transfer.prepare_prefill(op)
        rows = []
        for row, request_id in enumerate(op.request_ids):
            start = op.extend_prefix_lens[row]
            self.log[request_id]["chunks"].append((start, start + op.input_lengths[row]))
            rows.append(
                (self.prompts[request_id], *self._place(op, row), *self.log[request_id]["chunks"][-1])
            )
        for layer in range(3 if self.mamba else 2):
            for tokens, table, working, checkpoint, start, stop in rows:
                self.pool.compute(tokens, table, start, stop, layer)
                if self.mamba and layer == 1:
                    self.mamba.compute(tokens[:stop], working)
                    if checkpoint >= 0:
                        self.mamba.compute(tokens[: stop - stop % PAGE], checkpoint)
            self.counter.record_cache()
        if self.draft:
            for tokens, table, _, _, start, stop in rows:
                self.draft.compute(tokens, table, start, stop)
            self.counter.record_cache()
        return [change for row in range(len(rows)) for change in self._commit(op, row)]

    def _commit(self, op, row):
        request_id = op.request_ids[row]
        tokens, log = self.prompts[request_id], self.log[request_id]
        if log["chunks"][-1][1] < len(tokens):
            log["stage"] = "between chunks"
            return [self._change("ExtendResult", request_id, tokens=[])] if self.version == NEW else []
        log["stage"], token, drafts = "prefilled", first_token(tokens), candidates(tokens) * self.speculate
        if self.version == NEW:
            return [self._change("ExtendResult", request_id, tokens=[token], spec_candidate_ids=drafts)]
        if not self.withhold_token:
            self.transfer.store_prefill_token(request_id, op.request_pool_indices[row], token, drafts or None)
        return [self._change("ExtendResult", request_id, tokens=[token])]

    def _send(self, op):
        self.transfer.execute(op)
        for request_id in op.request_ids:
            self.log[request_id]["stage"] = "sent"
        return []

    def _receive(self, op):
        self.transfer.execute(op)
        for row, request_id in enumerate(op.request_ids[: op.num_extends()]):
            self.places[request_id] = self._place(op, row)
            slot, prefix = op.request_pool_indices[row], op.extend_prefix_lens[row]
            self.log[request_id] |= {"stage": "allocated", "slot": slot, "prefix": prefix}
        return []

    def _decode(self, op):
        changes = []
        for request_id, token in zip(op.request_ids, op.decode_input_ids, strict=True):
            self.log[request_id] |= {"stage": "ended", "decoded from": token}
            changes += [
                self._change("ExtendResult", request_id, tokens=[9999]),
                self._change("Finish", request_id),
            ]
        return changes

    def _hear(self, event):
        request_id, kind = event.request_id, type(event).__name__.removesuffix("Event")
        assert isinstance(event, getattr(self.api.PD, f"{kind}Event"))
        log = self.log[request_id]
        log["events"].append(kind)
        log["stage"] = {"Bootstrapped": "bootstrapped", "RemotePrefillDone": "arrived"}.get(kind, "ended")
        if kind == "RemotePrefillDone":
            log |= self.inspect(request_id) | {"token": event.bootstrap_token}
            log["candidates"] = self.transfer.pop_remote_spec_candidate_ids(request_id)
        if kind != "Failed":
            return []
        log["failure"] = self.transfer.pop_failure(request_id)
        return [] if self.version == NEW else [self._change("Abort", request_id)]

    def inspect(self, request_id):
        tokens, (table, working, checkpoint) = self.prompts[request_id], self.places[request_id]
        wrong = sum(pool.wrong_rows(tokens, table) for pool in (self.pool, self.draft) if pool)
        found = {"wrong rows": wrong + (self.mamba.wrong_rows(tokens, working) if self.mamba else 0)}
        if self.mamba and checkpoint >= 0:
            found["wrong checkpoint rows"] = self.mamba.wrong_rows(
                tokens[: len(tokens) // PAGE * PAGE], checkpoint
            )
        return found
