"""vLLM's own engine core, scheduler, cache manager and V2 connector hooks, with threads for workers."""

import concurrent.futures
import contextlib
import inspect
import json
import threading
import time
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.aux_output_connector.connector import AuxRequestOutput
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import ModelRegistry
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import kv_connector as runner_hooks
from vllm.v1.worker.utils import allocate_kv_cache

from pdfsm.engine.metrics import parts
from pdfsm.hosts.vllm import _worker
from tests.engine import checkpoints
from tests.hosts.vllm.model_stand_in import BLOCK_SIZE, MAX_TOKENS, PAGE_BYTES, Architecture, Shard, histories

PDFSM = {"kv_connector": "PdfsmConnector", "kv_connector_module_path": "pdfsm.hosts.vllm"}
TELLS_OF_SLEEP = hasattr(KVConnectorBase_V1, "restore_kv_caches")
_own = threading.local()
_worker.get_tp_group, _worker.get_pp_group = lambda: _own.worker.ranks, lambda: _own.worker.stages
_worker.get_pcp_group = lambda: _own.worker.contexts
_worker._DRAIN_S = 0
# What the CPU's kernels cannot do is no concern here.
type(current_platform).check_and_update_config = classmethod(lambda *_: None)
runner_hooks.get_kv_transfer_group = lambda: _own.worker.connector
for _name in "LlamaForCausalLM", "EagleLlamaForCausalLM", "MixtralForCausalLM", "DeepSeekMTPModel":
    ModelRegistry.register_model(_name, Architecture)


class _Encoded(Request):
    has_encoder_inputs = False


class Ranks:
    def __init__(self, rank, size, store):
        self.rank_in_group, self.world_size, self._store = rank, size, store
        self.cpu_group = torch.distributed.ProcessGroupGloo(store, rank, size) if size > 1 else None

    def broadcast_object(self, value):
        if not self.rank_in_group:
            self._store.set("object", json.dumps(value))
        return tuple(json.loads(self._store.get("object")))


class Worker:
    def __init__(self, engine, stage, context, rank):
        self.engine, self.stage, self.context, self.rank = engine, stage, context, rank
        self.thread = concurrent.futures.ThreadPoolExecutor(
            1, initializer=setattr, initargs=(_own, "worker", self)
        )
        self.model_runner = SimpleNamespace(model=checkpoints.Model())
        per_stage = -(-len(engine.layers) // engine.parallel.pipeline_parallel_size)
        self.layers = {
            f"model.layers.{index}.attn": (index, layer)
            for index, layer in enumerate(engine.layers)
            if index // per_stage == stage
        }

    def get_model(self):
        return self.model_runner.model

    def load_weights(self, seed):
        """As a trainer's extension does."""
        self.get_model().load_weights(checkpoints.weights(seed).items())

    def sleep(self, level=1):
        self.discard(("kv_cache",))

    def discard(self, tags):
        """As vLLM's worker does, which tells the connector from 0.33."""
        if TELLS_OF_SLEEP:
            self.connector.unregister_kv_caches()
        self.slept_with = self.connector._worker.sending, self.connector._worker.loading
        for _, shard in self.shards.values():
            shard.tensor.zero_()

    def wake_up(self, tags=None):
        if TELLS_OF_SLEEP and (tags is None or "kv_cache" in tags):
            self.connector.restore_kv_caches()

    def get_kv_cache_spec(self):
        ranks, cache = self.engine.parallel.tensor_parallel_size, self.engine.config.cache_config
        return {name: layer.describe(ranks, cache) for name, (_, layer) in self.layers.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return [self.engine.layout]

    def determine_available_memory(self):
        return 1 << 22

    def initialize_from_config(self, configs):
        engine, parallel, store = self.engine, self.engine.parallel, torch.distributed.PrefixStore
        config = configs[engine.workers.index(self)]
        own = store(f"{self.stage}-{self.context}", engine.store)
        self.ranks = Ranks(self.rank, parallel.tensor_parallel_size, own)
        self.stages = Ranks(
            self.stage, parallel.pipeline_parallel_size, store(f"r{self.rank}-{self.context}", engine.store)
        )
        self.contexts = SimpleNamespace(rank_in_group=self.context)
        split = engine.kernel_block_size and [engine.kernel_block_size] * len(config.kv_cache_groups)
        tensors = allocate_kv_cache(config, torch.device("cpu"), KVCacheLayout[engine.layout], split)
        self.shards = {}
        for group_index, group in enumerate(config.kv_cache_groups):
            block_size = getattr(group, "kv_cache_spec", group).block_size
            for name in group.layer_names:
                self.shards[name] = (
                    group_index,
                    Shard(*self.layers[name], tensors[name], self.rank, parallel, block_size),
                )
        self.connector = KVConnectorFactory.create_connector(engine.config, KVConnectorRole.WORKER, config)
        offered = {"vllm_config": engine.config, "kv_cache_config": config, "kv_caches_dict": tensors}
        wanted = inspect.signature(runner_hooks.ActiveKVConnector).parameters
        self.hooks = runner_hooks.ActiveKVConnector(**{name: offered.get(name) for name in wanted})

    def get_kv_connector_handshake_metadata(self):
        metadata = self.connector.get_handshake_metadata()
        return metadata and {(self.stage, self.rank): metadata}

    def execute_model(self, output, work):
        self.hooks.pre_forward(output)
        for name, (_, layer) in self.layers.items() if work else ():
            group, shard = self.shards[name]
            for request_id, history, tables, start, stop in work:
                if not shard.forward(history, tables[group], start, stop):
                    wrong = self.engine.wrong_drafts if layer.is_draft else self.engine.wrong
                    wrong.add((request_id, name, self.rank))
            if not layer.is_state:
                self.connector.save_kv_layer(name, shard.tensor, None)
            self.engine.after_layer(name)
        result = SimpleNamespace(kv_connector_output=self.hooks.post_forward(output.finished_req_ids))
        if take := getattr(self.hooks, "transfer_results_taker", lambda: None)():  # From 0.36.
            take(result)
        return result.kv_connector_output

    def shutdown(self):
        self.connector.shutdown()


class ThreadExecutor(Executor):
    def _init_executor(self):
        self.engine = Engine.starting

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False, **_):
        if not hasattr(self.engine.workers[0], str(method)):
            return []
        return self.engine.on_workers(lambda worker: getattr(worker, method)(*args, **(kwargs or {})))

    def execute_model(self, output, non_block=False):
        scheduler, work = self.engine.core.scheduler, []
        for request_id, count in output.num_scheduled_tokens.items():
            request = scheduler.requests[request_id]
            # Every draft token is rejected.
            span = request.num_computed_tokens - count, min(request.num_computed_tokens, request.num_tokens)
            tables = scheduler.kv_cache_manager.get_block_ids(request_id)
            work.append((request_id, histories(request.all_token_ids), tables, *span))
            self.engine.computed[request_id] = self.engine.computed.get(request_id, 0) + span[1] - span[0]
            self.engine.seen.update(work[-1][1][slice(*span)])
        ids = [each[0] for each in work]
        tokens = [[history[-1] % 97] if stop == len(history) else [] for _, history, _, _, stop in work]
        places = {"req_id_to_index": {each: at for at, each in enumerate(ids)}}
        places = (
            places if places.keys() <= ModelRunnerOutput.__dataclass_fields__.keys() else {}
        )  # Until 0.33.
        # Each row has the sampled token, and then the three best.
        sampled = np.array([history[-1] % 97 for _, history, *_ in work], int).reshape(-1, 1)
        best = np.tile([1, 2, 3], (len(ids), 1))
        logprobs = LogprobsLists(
            np.hstack([sampled, 100 + best]), -1.0 * np.hstack([sampled, best]), sampled[:, 0]
        )
        besides = self._prompt_outputs(output, [each for each, new in zip(work, tokens, strict=True) if new])
        results = [
            ModelRunnerOutput(
                ids,
                **places,
                sampled_token_ids=tokens,
                logprobs=logprobs,
                kv_connector_output=each,
                **besides,
            )
            for each in self.engine.on_workers(lambda worker: worker.execute_model(output, work))
        ]
        future = concurrent.futures.Future()
        future.set_result(self.kv_output_aggregator.aggregate(results))
        return future

    def _prompt_outputs(self, output, sampling):
        """Of the requests that sample a token. Ranks, and each second expert, are 1 on prefill."""
        engine, logprobs, experts = self.engine, {}, {}
        origin, routing = (
            engine.config.kv_transfer_config.is_kv_producer,
            engine.config.aux_output_config.enabled,
        )
        for name, history, *_ in sampling:
            request = engine.core.scheduler.requests[name]
            if (top := request.sampling_params.prompt_logprobs) is not None and not request.num_output_tokens:
                assert engine.computed[name] >= len(history)
                logprobs[name] = LogprobsTensors(
                    torch.tensor([[token, *range(top)] for token in request.prompt_token_ids[1:]]),
                    -torch.tensor(history[:-1])[:, None] % 997 - torch.arange(top + 1.0),
                    torch.full((len(history) - 1,), int(origin)),
                )
            if routing:
                first = output.aux_output_connector_metadata.requests[name]
                assert engine.seen.issuperset(history[first:])
                rows = np.array([[each % 251, origin] for each in history[first:]], np.uint8).reshape(
                    -1, 1, 2
                )
                experts[name] = AuxRequestOutput(first, rows)
        return {"prompt_logprobs_dict": logprobs, "aux_output_connector_output": experts}

    def check_health(self):
        pass


class Engine:
    def __init__(
        self,
        folder,
        layers,
        role,
        layout="LBNHC",
        settings=None,
        transfer=None,
        parallel=None,
        kernel_block_size=None,
        **arguments,
    ):
        """`parallel` is set after vLLM's checks, which want a GPU for most of it."""
        settings = {"staging_bytes": 16 * PAGE_BYTES, "claim_timeout_s": 3600} | (settings or {})
        transfer = transfer or PDFSM | {"kv_connector_extra_config": settings}
        arguments = {
            "block_size": BLOCK_SIZE,
            "max_model_len": MAX_TOKENS,
            "max_num_batched_tokens": 48,
            "max_num_seqs": 8,
            "enable_prefix_caching": True,
        } | arguments
        self.config = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            kv_transfer_config=KVTransferConfig(kv_role=role, **transfer),
            **arguments,
        ).create_engine_config()
        self.layers, self.layout, self.parallel = layers, layout, self.config.parallel_config
        vars(self.parallel).update(parallel or {})
        if any(layer.is_state for layer in layers):
            is_cached = self.config.cache_config.enable_prefix_caching
            vars(self.config.cache_config).update(
                mamba_cache_mode="align" if is_cached else "none",
                mamba_block_size=BLOCK_SIZE if is_cached else MAX_TOKENS,
            )
        self.store, self.wrong, self.computed, self.stats = torch.distributed.HashStore(), set(), {}, []
        self.kernel_block_size, self.wrong_drafts = kernel_block_size, set()
        self.seen, self.prompt_logprobs, self.experts = set(), {}, {}
        self.tokens, self.endings, self.after_layer = {}, {}, lambda name: None
        self.workers = [
            Worker(self, stage, context, rank)
            for stage in range(self.parallel.pipeline_parallel_size)
            for context in range(self.parallel.prefill_context_parallel_size)
            for rank in range(self.parallel.tensor_parallel_size)
        ]
        self.parallel.world_size = len(self.workers)
        for index, layer in enumerate(layers):
            backend = SimpleNamespace(get_name=lambda layer=layer: layer.backend)
            module = SimpleNamespace(get_attn_backend=lambda backend=backend: backend, isa=layer.isa)
            vars(module).update({} if layer.is_state else {"impl": None})
            module._k_scale = module._v_scale = torch.tensor(layer.scale)
            self.config.compilation_config.static_forward_context[f"model.layers.{index}.attn"] = module
        Engine.starting = self
        with set_current_vllm_config(self.config):
            self.core = EngineCore(self.config, ThreadExecutor, True)

    def on_workers(self, function):
        return [each.result() for each in [worker.thread.submit(function, worker) for worker in self.workers]]

    def add(self, request_id, prompt, params=None, max_tokens=1, image=None, fields=None, **sampling):
        """`image` is vLLM's name for it, and its pixels' value. `fields` are the request's."""
        extra = params and {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling)
        hasher = self.core.request_block_hasher
        request = Request(request_id, list(prompt), sampling, None, block_hasher=hasher, **(fields or {}))
        if image is not None:  # As if its encoder had run.
            name, pixel = image
            data = MultiModalKwargsItem(pixels=MultiModalFieldElem(torch.full((3, 8), pixel), None))
            request.mm_features = [MultiModalFeatureSpec(data, "image", name, PlaceholderRange(2, 4), name)]
            request.__class__ = _Encoded
        self.endings.pop(request_id, None)
        self.computed.pop(request_id, None)
        self.core.add_request(request)

    def step(self):
        for outputs in (self.core.step()[0] or {}).values():
            if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.stats.append(outputs.scheduler_stats.kv_connector_stats)
            for each in outputs.outputs:
                self.tokens.setdefault(each.request_id, []).extend(each.new_token_ids)
                if each.new_prompt_logprobs_tensors is not None:
                    self.prompt_logprobs.setdefault(each.request_id, []).append(
                        each.new_prompt_logprobs_tensors
                    )
                if each.routed_experts is not None:
                    self.experts.setdefault(each.request_id, []).append(each.routed_experts)
                if each.finished:
                    self.endings[each.request_id] = str(each.finish_reason), each.kv_transfer_params

    @property
    def is_idle(self):
        return not self.core.scheduler.requests and self.core.scheduler.kv_cache_manager.usage == 0

    @property
    def half(self):
        """The connector's, in the first worker."""
        return self.workers[0].connector._worker

    def count(self, *name):
        """The sum of the figures whose family and first labels are these."""
        figures = [figure for each in self.stats for figure in each.items()]
        return sum(sum(values) for key, values in figures if tuple(parts(key))[: len(name)] == name)

    @contextlib.contextmanager
    def full(self):
        """No request gets a block meanwhile."""
        pool = self.core.scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        yield
        pool.free_blocks(blocks)

    def close(self):
        self.on_workers(Worker.shutdown)
        while self.workers:
            self.workers.pop().thread.shutdown()


def until(condition, *engines):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        for engine in engines:
            engine.step()
        time.sleep(0.001)
