"""For a GPU without vLLM: the connector's scheduler half here, and its worker halves in real processes."""

import dataclasses
import json
import math
import os
import random
import uuid
from types import SimpleNamespace

import torch

from tests.hosts.vllm.stand_ins import PdfsmConnector, Role
from tests.pools import heads_of

LAYERS = ["layers.0.attn", "layers.1.attn"]
BLOCKS, CONTENT = 32, 6


@dataclasses.dataclass(frozen=True)
class Model:
    """`order` is the tensors' memory order: layer, block, head, token (N) and content."""

    backend: str = "FLASH_ATTN"
    isa: str = ""
    spec: str = "FullAttentionSpec"
    heads: int = 2
    block_size: int = 4
    kernel_block_size: int | None = None
    order: str = "LBNHC"
    name: str = "model"
    device: str = "cpu"
    needs_zeroing: bool = False

    def tensors(self, heads):
        """As in vLLM, all layers are views of one allocation of bytes."""
        tokens = self.kernel_block_size or self.block_size
        blocks = BLOCKS * self.block_size // tokens
        sizes = {"L": len(LAYERS), "B": blocks, "H": heads, "N": tokens, "C": CONTENT}
        raw = torch.zeros(4 * math.prod(sizes.values()), dtype=torch.int8, device=self.device)
        pool = raw.view(torch.float32).view([sizes[axis] for axis in self.order])
        return dict(zip(LAYERS, pool.permute(*map(self.order.index, "LBHNC")), strict=True))


def configs(model, role="kv_producer", ranks=1, dp_index=0, **settings):
    layer = SimpleNamespace(
        isa=model.isa, impl=None, get_attn_backend=lambda: SimpleNamespace(get_name=lambda: model.backend)
    )
    vllm_config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(
            engine_id=str(uuid.uuid4()),
            is_kv_producer=role != "kv_consumer",
            is_kv_consumer=role != "kv_producer",
            kv_connector_extra_config=settings,
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=ranks,
            data_parallel_index=dp_index,
            data_parallel_size=1,
            use_ubatching=False,
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        model_config=SimpleNamespace(
            model=model.name,
            model_weights="",
            revision=None,
            hf_config=SimpleNamespace(to_dict=dict),
            hf_text_config=None,
            dtype=torch.float32,
            quantization=None,
            enable_sleep_mode=False,
            get_total_num_kv_heads=lambda: model.heads,
            get_total_num_hidden_layers=lambda: len(LAYERS),
        ),
        load_config=SimpleNamespace(load_format="auto", download_dir=None),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(LAYERS, layer)),
        scheduler_config=SimpleNamespace(policy="priority"),
        speculative_config=None,
        aux_output_config=SimpleNamespace(enabled=False),
        num_reprefillable_tokens=0,
    )
    spec = type(model.spec, (SimpleNamespace,), {})(
        block_size=model.block_size,
        num_kv_heads=max(1, model.heads // ranks),
        head_size=CONTENT // 2,
        head_size_v=CONTENT // 2,
        tokens_per_state=1,
        num_head_slots=None,
        state_content_bytes=None,
        max_tp_shards=None,
        prefix_cacheable=True,
        dcp_sharded=True,
    )
    group = SimpleNamespace(
        kv_cache_spec=spec, layer_names=LAYERS, enable_kv_transfer=True, host_resident=False
    )
    return vllm_config, SimpleNamespace(
        num_blocks=BLOCKS, kv_cache_groups=[group], needs_kv_cache_zeroing=model.needs_zeroing
    )


class Worker:
    def __init__(self, host, model, role, dp_index, settings):
        self.model, self.heads = model, heads_of(model.heads, host.rank, host.ranks)
        self.tensors = model.tensors(len(self.heads))
        vllm_config, kv_cache_config = configs(model, role, host.ranks, dp_index, **settings)
        self.connector = PdfsmConnector(vllm_config, Role.WORKER, kv_cache_config)
        self.connector.register_kv_caches(self.tensors)

    def step(self, metadata):
        self.connector.bind_connector_metadata(metadata)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        return self.connector.get_transfer_results(set())

    def cells(self, prompt, blocks):
        """Each token's place in each layer, and what the model would put there."""
        size = self.model.block_size
        for position, token in enumerate(prompt):
            slot = blocks[position // size] * size + position % size
            for layer, tensor in enumerate(self.tensors.values()):
                seed = torch.Generator().manual_seed(hash((token, position, layer)) % 2**32)
                values = 1 + torch.rand(self.model.heads, CONTENT, generator=seed).to(tensor.device)
                yield position, tensor[slot // tensor.shape[2], :, slot % tensor.shape[2]], values[self.heads]

    def compute(self, prompt, blocks):
        for _, cell, values in self.cells(prompt, blocks):
            cell.copy_(values)

    def wrong_positions(self, prompt, blocks):
        return {position for position, cell, values in self.cells(prompt, blocks) if not cell.equal(values)}


class Request:
    def __init__(self, request_id, prompt, params):
        self.request_id, self.prompt_token_ids, self.kv_transfer_params = request_id, list(prompt), params
        self.num_prompt_tokens, self.num_computed_tokens = len(prompt), 0
        self.all_token_ids, self.abort_immediately = self.prompt_token_ids, False
        self.skip_reading_external_kv, self.status = False, SimpleNamespace(name="WAITING")
        self.lora_request = self.mm_features = self.prompt_embeds = None
        self.blocks, self.finish_reason, self.priority = [], None, 0
        self.output_token_ids, self.sampling_params = [], None

    def get_finished_reason(self):
        return self.finish_reason


class Engine:
    """`sending` and `loading` are the ids that vLLM would be waiting for. Reporting any other crashes it."""

    def __init__(self, cluster, role, model=None, ranks=1, dp_index=0, environment=(), **settings):
        self.model, self.side = model or Model(), cluster.side(ranks)
        self.side.run(lambda _: os.environ.update(environment))
        self.sending, self.loading, self.outcomes, self.events = set(), set(), {}, []
        self._free = random.Random(role).sample(range(1, BLOCKS), BLOCKS - 1)
        arguments = self.model, role, dp_index, settings
        self.side.run(lambda host: setattr(host, "worker", Worker(host, *arguments)))
        vllm_config, kv_cache_config = configs(self.model, role, ranks, dp_index, **settings)
        self.connector = PdfsmConnector(vllm_config, Role.SCHEDULER, kv_cache_config)
        handshakes = self.on_workers(lambda worker: worker.connector.get_handshake_metadata())
        self.connector.set_xfer_handshake_metadata(
            {rank: each for rank, each in enumerate(handshakes) if each}
        )

    def on_workers(self, function):
        return self.side.run(lambda host: function(host.worker))

    def poll(self, scheduled=()):
        """One engine step."""
        metadata = self.connector.build_connector_meta(SimpleNamespace(num_scheduled_tokens=dict(scheduled)))
        results, *others = self.on_workers(lambda worker: worker.step(metadata))
        assert all(each == results for each in others)
        assert results.failed_recving <= results.finished_recving <= self.loading
        assert results.finished_sending <= self.sending
        self.sending -= results.finished_sending
        self.loading -= results.finished_recving
        for request_id in results.finished_recving:
            self.outcomes[request_id] = "failed" if request_id in results.failed_recving else "loaded"
        return []

    def add(self, request_id, prompt, params, abort_immediately=False, **fields):
        request = Request(request_id, prompt, json.loads(json.dumps(params)))
        vars(request).update(fields)
        request.abort_immediately = abort_immediately
        self.connector.on_new_request(request)
        return request

    def schedule(self, request, cached_tokens=0):
        """Returns how many tokens are to be loaded."""
        tokens, is_async = self.connector.get_num_new_matched_tokens(request, cached_tokens)
        assert is_async == (tokens > 0)
        while len(request.blocks) * self.model.block_size < request.num_prompt_tokens:
            request.blocks.append(self._free.pop())
        blocks = SimpleNamespace(get_block_ids=lambda: (list(request.blocks),))
        self.connector.update_state_after_alloc(request, blocks, tokens)
        if tokens:
            self.loading.add(request.request_id)
        return tokens

    def finish(self, request, reason):
        request.finish_reason = reason
        holds_blocks, params = self.connector.request_finished(request, request.blocks)
        if holds_blocks:
            self.sending.add(request.request_id)
        return params

    def prefill(self, request_id, prompt, reason="length", **fields):
        request = self.add(request_id, prompt, {"do_remote_decode": True, "remote_host": None}, **fields)
        assert self.schedule(request) == 0
        self.poll()
        self.on_workers(lambda worker: worker.compute(request.prompt_token_ids, request.blocks))
        request.num_computed_tokens = len(prompt)
        return self.finish(request, reason)

    def wrong_positions(self, request):
        found = self.on_workers(
            lambda worker: worker.wrong_positions(request.prompt_token_ids, request.blocks)
        )
        return set().union(*found)
