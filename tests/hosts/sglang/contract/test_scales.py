"""FP4 and block-scaled pools. The reference is every tensor that a pool keeps for each layer."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization import fp4_kv_cache_quant_method as methods
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from tests.hosts.sglang.contract import queues
from tests.hosts.sglang.contract.pairs import (
    DESTINATION,
    SOURCE,
    check_listed,
    move_between_ranks,
    pair_of,
    randomize,
)

FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn


def fp4(method, ranks=1):
    return queues.mha(ranks=ranks, head_dim=64, dtype=FP4, quant_method=method)[0]


def nvfp4(ranks=1, backends=("flashinfer", "trtllm_mha"), is_native=False, scale=1.0):
    method = methods.NVFP4KVCacheMethod(3, "cpu", 16, is_native)
    method.configure_attention_backends(*backends)
    method.k_scales_gpu[1] = scale
    return fp4(method, ranks)


def mxfp8(ranks=1, page_size=16):
    shape = queues.sized(page_size) | {"dtype": FP8, "head_num": queues.HEADS // ranks, "head_dim": 64}
    return memory_pool.MHATokenToKVPoolMXFP8(
        **shape, layer_num=3, enable_alt_stream=False, **queues.ON_THE_CPU
    )


POOLS = {
    "nvfp4": nvfp4,
    "nvfp4-both-layouts": lambda ranks: nvfp4(ranks, is_native=True),
    "nvfp4-tiled": lambda ranks: nvfp4(ranks, ("trtllm_mha", "trtllm_mha"), is_native=True),
    "fp4_mx_block16": lambda ranks: fp4(methods.FP4MXBlock16KVCacheMethod(), ranks),
    "fp4_e4m3_block16": lambda ranks: fp4(methods.FP4E4M3Block16KVCacheMethod(), ranks),
    "mxfp8": mxfp8,
    "mxfp8-tiled": lambda ranks: mxfp8(ranks, 128),
}


def tensors(pool):
    """By page."""
    lists = [each for name, each in vars(pool).items() if name.endswith("_buffer") and isinstance(each, list)]
    found = [each.view(torch.uint8) for layers in lists for each in layers]
    return [each.unflatten(0, (queues.PAGES + 1, -1)) for each in found]


def move(senders, receivers):
    sides = [[queues.queue("prefill", (pool, None)) for pool in side] for side in (senders, receivers)]
    has_list = getattr(senders[0], "k_scale_buffer", None) is not None
    return move_between_ranks(*sides, [SOURCE] * has_list, [DESTINATION] * has_list)


@pytest.mark.parametrize("kind", POOLS)
def test_values_and_scales_move_between_unequal_tp(kind):
    halves, whole = [POOLS[kind](2) for _ in range(2)], POOLS[kind](1)
    randomize(*(each for pool in (*halves, whole) for each in tensors(pool)))
    expected = [each.clone() for each in tensors(whole)]
    assert len(expected) == (18 if "both" in kind else 12)
    for result, *parts in zip(expected, *map(tensors, halves), strict=True):
        result[DESTINATION] = torch.cat(parts, 2)[SOURCE]
    assert not move(halves, [whole])
    assert all(map(torch.equal, tensors(whole), expected))


def test_decode_reads_what_it_would_have_quantized_itself():
    """This format keeps no axis for heads in its scales."""

    def store(pool, pages, heads):
        slots = (torch.tensor(pages)[:, None] * 16 + torch.arange(16)).flatten()
        pool.set_kv_buffer(SimpleNamespace(layer_id=1), slots, *(each[:, heads].contiguous() for each in kv))

    kv = (torch.randn(2, 80, queues.HEADS, 64) * 4.0 ** torch.arange(queues.HEADS)[:, None]).bfloat16()
    *halves, whole, alone = (POOLS["fp4_mx_block16"](ranks) for ranks in (2, 2, 1, 1))
    with torch.compiler.set_stance("force_eager"):
        store(alone, DESTINATION, slice(4))
        for rank, half in enumerate(halves):
            store(half, SOURCE, slice(2 * rank, 2 * rank + 2))
        assert not move(halves, [whole])
        assert whole.get_key_buffer(1).any() and whole.get_key_buffer(1).equal(alone.get_key_buffer(1))
        assert whole.get_value_buffer(1).equal(alone.get_value_buffer(1))


def test_an_fp4_latent_moves_with_the_scales_that_sglang_does_not_list():
    shape = queues.sized(16) | {"dtype": FP4, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "layer_num": 3}
    ours, theirs = (memory_pool.MLATokenToKVPoolFP4(**shape, **queues.ON_THE_CPU) for _ in range(2))
    randomize(*tensors(ours), *tensors(theirs))
    expected = [each.clone() for each in tensors(theirs)]
    for result, source in zip(expected, tensors(ours), strict=True):
        result[DESTINATION] = source[SOURCE]
    assert not move([ours], [theirs])
    assert len(expected) == 6 and all(map(torch.equal, tensors(theirs), expected))


@pytest.mark.parametrize("prefix_pages", [0, 3])
def test_scales_follow_a_sliding_window_and_a_cached_prefix(address, prefix_pages):
    def pools():
        shape = queues.sized(16) | {
            "dtype": FP8,
            "size_swa": queues.PAGES * 16,
            "head_num": 4,
            "head_dim": 64,
        }
        layers = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
        kind = memory_pool.MHATokenToKVPoolMXFP8
        return SWAKVPool(
            **shape, **layers, token_to_kv_pool_class=kind, enable_alt_stream=False, device="cpu"
        ), None

    with pair_of(address, pools) as pair:
        check_listed(pair, ["swa", "block_scale", "block_scale_swa"], prefix_pages)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: POOLS["fp4_e4m3_block16"](1), "nvfp4"),
        (lambda: nvfp4(scale=6.0), "the global scales 6 and 1"),
        (lambda: nvfp4(is_native=True), "tiled_scale"),
    ],
)
def test_scales_that_mean_something_else_are_refused_before_any_write(other, cause):
    ours, theirs = nvfp4(), other()
    randomize(*tensors(ours))
    assert cause in move([ours], [theirs])
    assert not any(each.any() for each in tensors(theirs))
