"""Index planning for decode context parallelism, which deals each request's tokens round-robin over ranks."""

from pdfsm.dcp._planner import (
    DecodeContextParallelMetadata,
    plan_dcp_decode_metadata,
    prepare_decode_context_parallel_metadata,
)

__all__ = [
    "DecodeContextParallelMetadata",
    "plan_dcp_decode_metadata",
    "prepare_decode_context_parallel_metadata",
]
