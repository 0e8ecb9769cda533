"""SGLang's own queues and pools, small, and without the scheduler and the model around them."""

import array
import contextlib
from types import SimpleNamespace

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.disaggregation.utils import MetadataBuffers, TransferBackend
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.request_list import IndexedReqList, ListKind
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.sampling.sampling_params import SamplingParams

from tests.engine import checkpoints

PAGES, HEADS, HIDDEN = 24, 4, 32
WINDOW = 47
"""As SGLang counts it. pdfsm moves one token more, which makes three whole pages."""
DTYPE = torch.bfloat16
ON_THE_CPU = {"device": "cpu", "enable_memory_saver": False}


def sized(page_size):
    return {"size": PAGES * page_size, "page_size": page_size, "dtype": DTYPE}


def mha(page_size=16, layers=3, ranks=1, **settings):
    shape = sized(page_size) | {"head_num": HEADS // ranks, "head_dim": 8, "layer_num": layers} | settings
    return memory_pool.MHATokenToKVPool(**shape, enable_alt_stream=False, **ON_THE_CPU), None


def mla():
    shape = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "layer_num": 3}
    return memory_pool.MLATokenToKVPool(**sized(16), **shape, **ON_THE_CPU), None


def dsa():
    shape = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "kv_cache_dim": 40, "index_head_dim": 128}
    return memory_pool.DSATokenToKVPool(**sized(64), **shape, layer_num=3, **ON_THE_CPU), None


def swa():
    shape = {"size_swa": PAGES * 16, "head_num": HEADS, "head_dim": 8, "enable_alt_stream": False}
    layers = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
    return SWAKVPool(**sized(16), **shape, **layers, device="cpu"), None


def mamba(ranks=1, conv_shard_groups=(16, 16, 32)):
    shape = Mamba2StateShape.create(
        tp_world_size=ranks,
        intermediate_size=32,
        n_groups=2,
        num_heads=4,
        head_dim=8,
        state_size=8,
        conv_kernel=4,
        conv_shard_groups=conv_shard_groups and list(conv_shard_groups),
    )
    dtype = Mamba2StateDType(conv=DTYPE, temporal=torch.float32)
    requests = memory_pool.HybridReqToTokenPool(
        size=4,
        mamba_size=6,
        mamba_spec_state_size=0,
        row_width=512,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2], dtype=dtype),
        mamba_layer_ids=[0, 2],
        enable_mamba_extra_buffer=False,
        **ON_THE_CPU,
    )
    attention = {"head_num": HEADS // ranks, "head_dim": 8, "full_attention_layer_ids": [1]}
    pool = memory_pool.HybridLinearKVPool(
        **sized(16), **attention, mamba_pool=requests.mamba_pool, device="cpu"
    )
    return pool, requests


def queue(role, pools, draft=None, hidden=HIDDEN, **aux):
    """Call its `_init_kv_manager()`, as its constructor would."""
    pool, requests = pools
    requests = requests or memory_pool.ReqToTokenPool(4, 512, "cpu", False)
    about = {"size": pool.size, "page_size": pool.page_size, "dtype": DTYPE, "device": "cpu"}
    if isinstance(pool, SWAKVPool):
        allocator = SWATokenToKVPoolAllocator(size_swa=pool.size_swa, kvcache=pool, need_sort=False, **about)
    else:
        allocator = PagedTokenToKVPoolAllocator(kvcache=pool, need_sort=False, **about)
    kv_storage_of(requests, allocator).bind_window_retention(WINDOW, None)
    model = SimpleNamespace(
        num_hidden_layers=3,
        hf_text_config=SimpleNamespace(full_attention_layer_ids=[1]),
        full_attention_layer_ids=None,
        swa_attention_layer_ids=None,
        get_total_num_kv_heads=lambda: HEADS,
        get_num_kv_heads=lambda ranks: HEADS // ranks,
        get_swa_num_kv_heads=lambda ranks: HEADS // ranks,
    )
    runner = SimpleNamespace(
        model=checkpoints.Model(),
        model_config=SimpleNamespace(
            hf_config=SimpleNamespace(to_dict=dict), hf_text_config=None, dtype=DTYPE, quantization=None
        ),
        load_config=SimpleNamespace(load_format="dummy"),
        kv_cache_dtype=pool.dtype,
        kv_cache_dtype_str="auto",
        attn_backend=SimpleNamespace(forward=lambda q, k, v, layer: None),
    )
    scheduler = SimpleNamespace(
        model_config=model,
        req_to_token_pool=requests,
        token_to_kv_pool_allocator=allocator,
        tp_worker=SimpleNamespace(model_runner=runner),
        spec_algorithm=SimpleNamespace(is_dflash_family=lambda: False, is_none=lambda: draft is None),
        enable_hisparse=False,
        disaggregation_mode=DisaggregationMode(role),
        rust_server=None,
        server_args=None,
        ingest_requests=list,
        model_worker=SimpleNamespace(forward_batch_generation=lambda batch: batch.run(runner.attn_backend)),
        process_batch_result=lambda batch, result: None,
        tree_cache=SimpleNamespace(supports_prefix_sharing=lambda: False),
        dllm_config=None,
        is_generation=True,
        enable_unified_memory=False,
    )
    built = object.__new__(PrefillBootstrapQueue if role == "prefill" else DecodePreallocQueue)
    vars(built).update(
        scheduler=scheduler,
        token_to_kv_pool=pool,
        token_to_kv_pool_allocator=allocator,
        req_to_token_pool=requests,
        draft_token_to_kv_pool=draft,
        metadata_buffers=MetadataBuffers(4, hidden, DTYPE, 0, **aux),
        transfer_backend=TransferBackend("pdfsm"),
        is_mla_backend=isinstance(pool, memory_pool.MLATokenToKVPool),
        tp_rank=0,
        bootstrap_port=0,
        queue=IndexedReqList(ListKind.PD_PREALLOC, abort=None, req_of=lambda each: each.req),
        pp_rank=0,
        draft_kv_ring=None,
        host_pool=None,
        enable_staging=False,
    )
    return built


def request(address, room, tokens=range(80), **fields):
    host, port = address.split(":")
    place = {"bootstrap_host": host, "bootstrap_port": int(port), "bootstrap_room": room}
    return Req("r", "", array.array("q", tokens), SamplingParams(), **place, **fields)


def sender(built, req):
    built.create_sender(req, HEADS)
    return req.disagg_kv_sender


def receiver(built, req):
    return built._create_receiver_and_enqueue(req).kv_receiver


@contextlib.contextmanager
def manager_of(built):
    manager = built.kv_manager = built._init_kv_manager()
    with manager.endpoint:
        yield manager
