"""The settings under which pdfsm could not move all that decode reads, or could not show that it does."""

from __future__ import annotations

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.layers.dcp.layout import dsa_shards_index_k
from sglang.srt.runtime_context import get_disagg, get_parallel


def check_supported(queue: Any, kv_args: Any, sends: bool) -> None:
    parallel, pool = get_parallel(), queue.token_to_kv_pool
    unsupported = {
        "DeepSeek-V4's bounded replay of its window": getattr(pool, "request_window", None) is not None,
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
    }
    if queue.scheduler.enable_hisparse:
        unsupported |= {
            "HiSparse with DeepSeek-V4, MiniMax or a draft model": (
                type(pool).__name__ != "HiSparseDSATokenToKVPool" or queue.draft_token_to_kv_pool is not None
            ),
            "HiSparse on a prefill": sends or get_disagg().enable_pd_role_switch,
            "HiSparse with pipeline stages": parallel.pp_size > 1,
        }
    if parallel.attn_cp_size > 1:
        is_whole = not (
            parallel.enable_cp_tp_group_sharing or is_cp_sharded_padded() or kv_args.is_hybrid_mla_backend
        )
        unsupported |= {
            "attention context parallelism on a decode": not sends or get_disagg().enable_pd_role_switch,
            "attention context parallelism whose first rank may lack part of the cache": not is_whole,
        }
    if (size := parallel.attn_dcp_size) > 1:
        latents = getattr(pool, "full_kv_pool", pool)
        is_dealt = (
            type(latents).__name__ in ("MLATokenToKVPool", "DSATokenToKVPool")
            and latents.rows_are_dcp_collapsed
            and queue.scheduler.token_to_kv_pool_allocator.page_size == kv_args.page_size * size
        )
        kinds = {each.value for each in kv_args.state_types}
        unsupported |= {
            "decode context parallelism with any cache but MLA's": not is_dealt or "swa" in kinds,
            "decode context parallelism with a sparse index that is sharded, or on a prefill": (
                "dsa" in kinds and (sends or dsa_shards_index_k())
            ),
        }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise ValueError(f"pdfsm does not support {', or '.join(used)}. Turn it off, or use another backend")
