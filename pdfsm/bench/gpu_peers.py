"""What the GPU benchmarks are compared with: a peer's own source if given, or else a stated baseline."""

from __future__ import annotations
import __future__

import ast
import ctypes
import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from pdfsm.dcp import _with_torch
from pdfsm.dcp._batch import ExtendBatch

_SGLANG_DCP = {
    "sglang/kernels/ops/attention/dcp_kernels.py": ("create_dcp_kv_indices", "update_kv_lens_and_indices"),
    "sglang/kernels/ops/kvcache/kv_indices.py": ("create_chunked_prefix_cache_kv_indices",),
    "sglang/srt/layers/dcp/layout.py": ("get_dcp_lens", "update_local_kv_lens_for_dcp"),
    "sglang/srt/layers/dcp/metadata.py": ("DecodeContextParallelMetadata",),
    "sglang/srt/layers/dcp/planner.py": (
        "prepare_decode_context_parallel_metadata",
        "plan_dcp_decode_metadata",
    ),
}
_TOKENSPEED_PD = {"tokenspeed/runtime/pd/utils.py": ("MetadataBuffers", "StepCounter")}


class Baseline(NamedTuple):
    label: str
    run: Callable[..., object]
    is_peer: bool


def _load(root: Path, wanted: Mapping[str, tuple[str, ...]], **scope: object) -> SimpleNamespace:
    """Run only the named definitions, unchanged, since their modules import the whole engine."""
    scope |= {"__name__": __name__, "torch": torch}
    for relative, names in wanted.items():
        path = root / relative
        if not path.is_file():
            raise ValueError(f"{path} is missing: unpack sglang 0.5.16 and tokenspeed 0.1.1 into {root}")
        found = [node for node in ast.parse(path.read_bytes()).body if getattr(node, "name", None) in names]
        if len(found) != len(names):
            raise ValueError(
                f"{path} does not define {', '.join(names)}: use sglang 0.5.16 and tokenspeed 0.1.1"
            )
        flags = 0 if "kernels" in relative or "metadata" in relative else __future__.annotations.compiler_flag
        exec(compile(ast.Module(found, []), str(path), "exec", flags, dont_inherit=True), scope)
    return SimpleNamespace(**scope)


def dcp_planners(peers: Path | None, device: torch.device, rank: int, size: int) -> tuple[Baseline, Baseline]:
    """The decode and the extend planner, with SGLang's arguments."""
    if peers is None:
        label = "stated baseline: the same plan in vectorised torch"
        return (
            Baseline(label, lambda *arguments: _with_torch.plan_decode(*arguments[:3], rank, size), False),  # type: ignore[call-arg]
            Baseline(label, functools.partial(_extend_with_torch, rank, size), False),
        )
    import triton

    parallel = SimpleNamespace(dcp_enabled=True, dcp_rank=rank, dcp_size=size)
    server = SimpleNamespace(device=device)
    getters = {"get_parallel": lambda: parallel, "get_server_args": lambda: server}
    names = {
        "triton": triton,
        "tl": triton.language,
        "dataclass": dataclasses.dataclass,
        "Optional": typing.Optional,
    }
    sglang = _load(peers, _SGLANG_DCP, **getters, **names)
    extend = functools.partial(
        sglang.prepare_decode_context_parallel_metadata,
        create_chunked_prefix_cache_kv_indices_fn=sglang.create_chunked_prefix_cache_kv_indices,
    )
    return Baseline("SGLang", sglang.plan_dcp_decode_metadata, True), Baseline("SGLang", extend, True)


def _extend_with_torch(rank: int, size: int, *arguments: Any) -> object:
    seq_lens, prefix_lens, on_host, new_lens, pool_rows, table, num_tokens = arguments[:7]
    batch = ExtendBatch(seq_lens, prefix_lens, new_lens, pool_rows, table, num_tokens, sum(on_host))
    return _with_torch.plan_extend(batch, rank, size)


def batch_setter(peers: Path | None, device: torch.device, size: int) -> Baseline:
    """`set_buf_by_batch` on buffers of `size` slots."""
    if peers is not None:
        buffers = _load(peers, _TOKENSPEED_PD).MetadataBuffers(size, device=device)
        return Baseline("TokenSpeed", buffers.set_buf_by_batch, True)
    tokens = torch.zeros(size, dtype=torch.int32, device=device)
    logprobs, ids = torch.zeros((size, 128), device=device), tokens.new_zeros((size, 128))

    def per_request(output_ids: torch.Tensor, slots: list[int], output: Any, _: None, pairs: Any) -> None:
        tokens[slots] = output_ids
        lists = ((logprobs, output.next_token_top_logprobs_val), (ids, output.next_token_top_logprobs_idx))
        for row, slot in pairs:
            for buffer, values in lists:
                buffer[slot, : len(values[row][0])] = torch.tensor(values[row][0])

    return Baseline("stated baseline: one copy per request and list", per_request, False)


def step_recorder(peers: Path | None, device: torch.device) -> Baseline:
    """`StepCounter.record_cache`."""
    if peers is not None:
        counter = _load(peers, _TOKENSPEED_PD, ctypes=ctypes).StepCounter("cuda", device.index)
        return Baseline("TokenSpeed", counter.record_cache, True)
    count, on_host = (
        torch.zeros(1, dtype=torch.int64, device=device),
        torch.zeros(1, dtype=torch.int64).pin_memory(),
    )
    label = "stated baseline: add on the GPU, then copy to pinned memory"
    return Baseline(label, lambda: on_host.copy_(count.add_(1), non_blocking=True), False)
