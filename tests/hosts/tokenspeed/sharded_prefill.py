"""Run by `test_servers`, where TokenSpeed can be imported. No backend with DCP runs on a CPU.

Two prefill ranks hold the blocks that TokenSpeed deals them, in its real arena and by its real scheduler's
tables. They send to one decode rank.
"""

import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from tokenspeed.runtime.engine import scheduler_utils
from tokenspeed.runtime.layers.attention.kv_cache.arena import CacheArena
from tokenspeed.runtime.layers.attention.kv_cache.mla import MLATokenToKVPool
from tokenspeed.runtime.layers.attention.kv_cache.recipes.plan import CacheFieldSpec, pack
from tokenspeed.runtime.layers.attention.kv_cache.recipes.spec import CacheGroupSpec
from tokenspeed.runtime.layers.attention.kv_cache.virtual_blocks import owned_local_pages
from tokenspeed_scheduler import PD, Scheduler

import pdfsm
from pdfsm.hosts.tokenspeed.plugin._arena import Arena, blocks_of

PAGE, TOKENS, FIELD = 4, 27, "layer.0.latent_kv"
ROWS = torch.arange(7 * PAGE * 8).view(7, PAGE, 1, 8).bfloat16()


def side(role, rank, ranks):
    """Its arena, as pdfsm and as TokenSpeed see it, and a request's blocks."""
    spec = CacheGroupSpec(
        "kv", "full_history", PAGE, 1, replayable=False, transfer_policy="full_suffix", shard_count=ranks
    )
    fields = (CacheFieldSpec(FIELD, "slot.0", (PAGE, 1, 8), "bfloat16"),)
    pool = object.__new__(MLATokenToKVPool)
    plan = pack([(spec, fields)], prefix_granularity=PAGE, cache_blocks_per_lcm_block={"kv": 1}).bind(16)
    pool.arena = CacheArena(plan, "cpu", cache_group_specs=(spec,))
    groups = scheduler_utils.pool_to_cache_groups(pool)
    scheduler = Scheduler(
        scheduler_utils.make_config(17, 64, 4, PAGE, 0, True, False, role, cache_groups=groups)
    )
    scheduler.submit_requests(
        [scheduler_utils.make_spec("r", [*range(TOKENS)], max_cached_prefix_tokens=TOKENS)]
    )
    scheduler_utils.advance_scheduler(scheduler, [PD.BootstrappedEvent("r")])
    planned = scheduler.next_execution_plan()
    [blocks] = blocks_of(planned.remote_prefill or planned.forward[0])
    model = SimpleNamespace(num_attention_layers=1, hf_text_config=None)
    runner = SimpleNamespace(model_config=model, model=torch.nn.Module())
    executor = SimpleNamespace(token_to_kv_pool=pool, model_runner=runner, _draft_model_runner=None)
    blocks = {"kv": blocks["kv"].copy()}
    return Arena(executor, [[FIELD]], rank, ranks), pool.arena.field(FIELD).view(-1, PAGE, 1, 8), blocks


def main(store):
    rank = int(not os.fork())
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    arena, pages, blocks = side("prefill", rank, 2)
    is_owned, local = owned_local_pages(blocks["kv"][:7], shard_count=2, rank=rank, virtual_block_count=33)
    assert 0 < is_owned.sum() < 7
    pages[local] = ROWS[is_owned]
    arena_there, landed, blocks_there = side("decode", 0, 1)
    with (
        pdfsm.KVSender(arena.cache, pdfsm.Config(port=0), dist.group.WORLD) as sender,
        pdfsm.KVReceiver(arena_there.cache) as receiver,
    ):
        sender.register("r", 1)
        sender.send("r", arena.tables(arena.history(blocks, 2 * PAGE), 2 * PAGE), 2 * PAGE, last=False)
        sender.send("r", arena.tables(blocks, TOKENS), TOKENS)
        if rank == 0:
            receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
            receiver.receive("r", arena_there.tables(blocks_there, TOKENS), TOKENS)
        assert isinstance(sender.drain(60)[-1], pdfsm.Succeeded)
        if rank == 0:
            assert isinstance(receiver.drain(60)[-1], pdfsm.RemotePrefillDone)
            assert landed[blocks_there["kv"][:7]].flatten(0, 1)[:TOKENS].equal(ROWS.flatten(0, 1)[:TOKENS])
            assert os.wait()[1] == 0


if __name__ == "__main__":
    main(sys.argv[1])
