"""The benchmark's rows. Each is a function that starts its contenders, interleaves them and compares them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pdfsm.bench.results import Result
from pdfsm.bench.rows import busy, calls, gpu, nixl, scaling, scheduler, transfers
from pdfsm.bench.session import Session

Row = Callable[[Session], Iterator[Result]]


def _by_name(*rows: Row) -> dict[str, Row]:
    return {row.__name__.replace("_", "-"): row for row in rows}


CPU = _by_name(
    calls.poll,
    calls.poll_ranks,
    calls.register,
    calls.request_cpu,
    calls.plan,
    transfers.standard,
    transfers.unequal_tp,
    transfers.compression,
    transfers.local,
    transfers.one_page,
    transfers.burst,
    transfers.layerwise,
    transfers.embedding,
    transfers.paths,
    nixl.nixl,
    nixl.nixl_tcp,
    nixl.nixl_busy_host,
    busy.busy_host,
    busy.busy_step,
    scheduler.host_step,
    scheduler.latency,
    scheduler.overtake,
    scheduler.idle,
    scaling.scale_tokens,
    scaling.scale_requests,
    scaling.scale_peers,
)
GPU = _by_name(
    gpu.gpu_kernels,
    gpu.gpu_local,
    gpu.gpu_hand_over,
    gpu.gpu_tcp,
    gpu.gpu_mooncake,
    gpu.gpu_burst,
    gpu.gpu_no_ipc,
    gpu.gpu_staged,
    gpu.gpu_busy_host,
    gpu.gpu_busy_step,
    nixl.gpu_nixl,
)
