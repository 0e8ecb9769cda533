"""The two planning functions: their checks, and the choice between Triton and torch."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType

import attrs
import torch

from pdfsm._events import integer
from pdfsm.dcp import _with_torch
from pdfsm.dcp._batch import ExtendBatch
from pdfsm.kernels.device_copy import triton_error

_INT32_MAX = 2**31 - 1
_INDEX_TYPES = (torch.int32, torch.int64)


@attrs.define(eq=False)
class DecodeContextParallelMetadata:
    """Describes a scratch buffer that holds all requests' prefix tokens first, and then their new tokens."""

    dcp_kv_indptr: torch.Tensor
    """0, then the running sum of the sequence lengths."""
    dcp_kv_buffer: torch.Tensor
    """The scratch buffer, uninitialised."""
    dcp_kv_indices: torch.Tensor
    """Per request: its prefix rows in the buffer, then its new rows."""
    dcp_local_prefix_kv_indices: torch.Tensor
    """The prefix slots that this rank owns, in order, as indices into its own cache."""
    dcp_extend_prefix_lens_sum: int
    """The number of prefix tokens."""


def prepare_decode_context_parallel_metadata(
    seq_lens: torch.Tensor,
    extend_prefix_lens: torch.Tensor,
    extend_prefix_lens_cpu: Sequence[int] | torch.Tensor,
    extend_seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    seq_lens_sum: int,
    kv_buffer_shape: Sequence[int],
    kv_cache_dtype: torch.dtype,
    kv_cache_device: torch.device | str,
    create_chunked_prefix_cache_kv_indices_fn: object = None,
    *,
    dcp_rank: int,
    dcp_size: int,
) -> DecodeContextParallelMetadata | None:
    """Plan an extend batch, or return `None` for one rank. The kernel argument is not used.

    Waits for the current stream once, because how many slots this rank owns decides a shape.
    """
    rank, size = _rank_and_size(dcp_rank, dcp_size)
    if size == 1:
        return None
    _check_indices("req_to_token", req_to_token, 2, req_to_token)
    per_request = {
        "seq_lens": seq_lens,
        "extend_prefix_lens": extend_prefix_lens,
        "extend_seq_lens": extend_seq_lens,
        "req_pool_indices": req_pool_indices,
    }
    for name, tensor in per_request.items():
        _check_indices(name, tensor, 1, req_to_token)
        _check_length(name, tensor.numel(), seq_lens.numel())
    on_host = extend_prefix_lens_cpu
    prefix_lens = on_host.tolist() if isinstance(on_host, torch.Tensor) else on_host
    _check_length("extend_prefix_lens_cpu", len(prefix_lens), seq_lens.numel())
    num_tokens = integer("seq_lens_sum", seq_lens_sum, 0, _INT32_MAX)
    batch = ExtendBatch(
        seq_lens.contiguous(),
        extend_prefix_lens.contiguous(),
        extend_seq_lens.contiguous(),
        req_pool_indices.contiguous(),
        req_to_token,
        num_tokens,
        integer("the sum of extend_prefix_lens_cpu", sum(prefix_lens), 0, num_tokens),
    )
    implementation = _implementation(req_to_token.device) if prefix_lens else _with_torch
    indptr, indices, owned = implementation.plan_extend(batch, rank, size)
    buffer = torch.empty((num_tokens, *kv_buffer_shape[1:]), dtype=kv_cache_dtype, device=kv_cache_device)
    return DecodeContextParallelMetadata(indptr, buffer, indices, owned, batch.num_prefix_tokens)


def plan_dcp_decode_metadata(
    kv_lens: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    init_metadata_replay: bool,
    fast_decode_kwargs: Mapping[str, object] | None,
    bs: int,
    *,
    dcp_rank: int,
    dcp_size: int,
) -> None:
    """Rewrite the three tensors in place to this rank's share, packed at the front.

    On a GPU it never waits for the stream and can be captured in a graph. It takes every length from
    `kv_lens`, so `init_metadata_replay` and `fast_decode_kwargs` change nothing.
    """
    rank, size = _rank_and_size(dcp_rank, dcp_size)
    bs = integer("bs", bs, 0, _INT32_MAX)
    for name, tensor in (("kv_lens", kv_lens), ("kv_indptr", kv_indptr), ("kv_indices", kv_indices)):
        _check_indices(name, tensor, 1, kv_lens)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} is rewritten in place and must be contiguous")
    _check_length("kv_lens", kv_lens.numel(), bs)
    if kv_indptr.numel() <= bs:
        raise ValueError(f"kv_indptr has {kv_indptr.numel()} entries, and {bs} requests need {bs + 1}")
    if bs:
        _implementation(kv_lens.device).plan_decode(kv_lens, kv_indptr, kv_indices, rank, size)
    else:
        kv_indptr[:1].zero_()


@functools.cache
def _implementation(device: torch.device) -> ModuleType:
    if device.type == "cuda" and not triton_error(device):
        return importlib.import_module("pdfsm.dcp._with_triton")
    return _with_torch


def _rank_and_size(dcp_rank: int, dcp_size: int) -> tuple[int, int]:
    size = integer("dcp_size", dcp_size, 1, 2**16)
    return integer("dcp_rank", dcp_rank, 0, size - 1), size


def _check_indices(name: str, tensor: object, ndim: int, beside: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _INDEX_TYPES:
        raise ValueError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, not of shape {tuple(tensor.shape)}")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, and the other tensors on {beside.device}")


def _check_length(name: str, length: int, num_requests: int) -> None:
    if length != num_requests:
        raise ValueError(f"{name} has {length} entries, for {num_requests} requests")
