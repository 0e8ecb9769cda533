"""TokenSpeed's transfer layer, name for name, on pdfsm. See `docs/tokenspeed_0_1_0.md`."""

from pdfsm.hosts.tokenspeed._embedding import (
    EmbeddingArgs,
    EmbeddingChunk,
    EmbeddingManagerArgs,
    EmbeddingTransferError,
)
from pdfsm.hosts.tokenspeed._executors import DisaggDecodeExecutor, DisaggPrefillExecutor, create_kv_transfer
from pdfsm.hosts.tokenspeed._frames import (
    REGISTER_ROOM_SENTINEL,
    EmbeddingArgsRegisterInfo,
    EmbeddingTransferInfo,
)
from pdfsm.hosts.tokenspeed._handles import get_kv_class
from pdfsm.hosts.tokenspeed._helpers import (
    FastQueue,
    PDRegistryRequest,
    group_concurrent_contiguous,
    kv_to_page_indices,
    kv_to_page_num,
    poll_and_all_reduce,
    prepare_abort,
    register_disaggregation_server,
)
from pdfsm.hosts.tokenspeed._pools import get_kv_args, is_mla_backend
from pdfsm.hosts.tokenspeed._records import (
    BootstrapInfo,
    DisaggregationMode,
    KVArgs,
    KVClassType,
    KVManagerArgs,
    KVTransferError,
    PageTransferMetadata,
    TransferBackend,
    TransferPoll,
)
from pdfsm.kv.metadata import MetadataBuffers, SlotAllocator
from pdfsm.kv.steps import StepCounter

ReqToMetadataIdxAllocator = SlotAllocator

__all__ = [
    "REGISTER_ROOM_SENTINEL",
    "BootstrapInfo",
    "DisaggDecodeExecutor",
    "DisaggPrefillExecutor",
    "DisaggregationMode",
    "EmbeddingArgs",
    "EmbeddingArgsRegisterInfo",
    "EmbeddingChunk",
    "EmbeddingManagerArgs",
    "EmbeddingTransferError",
    "EmbeddingTransferInfo",
    "FastQueue",
    "KVArgs",
    "KVClassType",
    "KVManagerArgs",
    "KVTransferError",
    "MetadataBuffers",
    "PDRegistryRequest",
    "PageTransferMetadata",
    "ReqToMetadataIdxAllocator",
    "StepCounter",
    "TransferBackend",
    "TransferPoll",
    "create_kv_transfer",
    "get_kv_args",
    "get_kv_class",
    "group_concurrent_contiguous",
    "is_mla_backend",
    "kv_to_page_indices",
    "kv_to_page_num",
    "poll_and_all_reduce",
    "prepare_abort",
    "register_disaggregation_server",
]
