"""The enums, records and errors that TokenSpeed's code names."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


class DisaggregationMode(enum.StrEnum):
    NULL = "null"
    PREFILL = "prefill"
    DECODE = "decode"
    ENCODE = "encode"


class TransferBackend(enum.StrEnum):
    """Two names for one transport, which is asynchronous."""

    MOONCAKE = "mooncake"
    MOONCAKE_ASYNC = "mooncake_async"


class KVClassType(enum.StrEnum):
    MANAGER_PREFILL = "manager_prefill"
    MANAGER_DECODE = "manager_decode"
    MANAGER = "manager"
    SENDER = "sender"
    RECEIVER = "receiver"
    BOOTSTRAP_SERVER = "bootstrap_server"


class TransferPoll(enum.IntEnum):
    Failed = 0
    Bootstrapping = 1
    Bootstrapped = 2
    WaitingForInput = 3
    Transferring = 4
    Success = 5


@dataclass
class BootstrapInfo:
    bootstrap_host: str
    bootstrap_port: int
    bootstrap_room: int


@dataclass
class KVArgs:
    """One rank's buffers, as raw addresses. The host keeps that memory alive."""

    engine_rank: int
    kv_data_ptrs: list[int]
    kv_data_lens: list[int]
    kv_item_lens: list[int]
    offsets: list[Sequence[int]]
    aux_data_ptrs: list[int]
    aux_data_lens: list[int]
    aux_item_lens: list[int]
    ib_device: str | None
    gpu_id: int
    target_layer_num: int
    draft_layer_num: int
    kv_layer_ids: list[int] = field(default_factory=list)
    kv_unit_lens: list[int] = field(default_factory=list)
    state_data_ptrs: list[int] = field(default_factory=list)
    state_data_lens: list[int] = field(default_factory=list)
    state_item_lens: list[int] = field(default_factory=list)
    state_unit_lens: list[int] = field(default_factory=list)
    state_type: str = "none"
    state_layer_ids: list[int] = field(default_factory=list)
    mamba_offsets: list[int] | None = None

    # What TokenSpeed's own fields cannot say. `None` is unknown, and is never guessed.
    page_size: int | None = None
    dtype: torch.dtype | None = None
    total_heads: int | None = None
    replicated: bool = False
    draft_dtype: torch.dtype | None = None
    draft_total_heads: int | None = None
    draft_replicated: bool = False
    state_dtypes: Sequence[torch.dtype] | None = None
    state_segments: Sequence[Sequence[int]] | None = None
    """Per state buffer: the total channels of each stretch that the ranks shard separately."""
    kv_group: str = "kv"
    state_group: str = "state"
    """The names in `block_tables`, for a scheduler with several cache groups."""


@dataclass
class KVManagerArgs:
    bootstrap_port: int
    dist_init_addr: str | None
    world_size: int
    dp_size: int
    attn_tp_rank: int
    attn_dp_rank: int
    is_mla_backend: bool = False
    draft_is_mla_backend: bool = False
    enable_metrics: bool = False
    enable_dp_attention: bool = False
    enable_mla_l1_5_cache: bool = False
    served_model_name: str | None = None
    app_key: str | None = None
    metrics_reporters: Any = None


@dataclass
class PageTransferMetadata:
    """This rank owns the pages where the mask is true, and keeps them at `page_local_indices`."""

    indices_are_local: bool
    page_transfer_mask: Any
    page_local_indices: Any = None


class RoomError(Exception):
    def __init__(self, bootstrap_room: int, failure_reason: str, remote_endpoint: str | None = None) -> None:
        super().__init__(bootstrap_room, failure_reason, remote_endpoint)
        self.bootstrap_room = bootstrap_room
        self.failure_reason = failure_reason
        self.remote_endpoint = remote_endpoint

    def __str__(self) -> str:
        endpoint = f", remote_endpoint={self.remote_endpoint}" if self.remote_endpoint else ""
        return f"{type(self).__name__}(bootstrap_room={self.bootstrap_room}{endpoint}): {self.failure_reason}"


class KVTransferError(RoomError):
    """What a handle's `failure_exception` raises."""
