"""The GPU benchmarks that need no transfer: the copy kernel, DCP plans, metadata and the step counter."""

from __future__ import annotations

import functools
import operator
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import TypeAlias

import attrs
import numpy as np
import torch

from pdfsm import dcp
from pdfsm.bench import gpu_peers
from pdfsm.bench.gpu_peers import Baseline
from pdfsm.kernels import copy_table
from pdfsm.kernels.device_copy import DeviceCopier
from pdfsm.kernels.raw_memory import indexed
from pdfsm.kv.metadata import MetadataBuffers
from pdfsm.kv.steps import StepCounter
from pdfsm.layout.plan import Rect, Side

_Work: TypeAlias = Callable[[], object]

_WARM_UP_ROUNDS = 10
# The standard request: keys and values of 32 layers, 128 pages of 16 tokens, 8 heads of 128 in bf16.
_BUFFERS, _PAGES, _PAGE_TOKENS, _TOKEN_BYTES = 64, 128, 16, 2048
_POOL_PAGES = 512
_REQUESTS, _MAX_TOKENS, _DCP_RANK, _DCP_SIZE, _TOP_LOGPROBS = 64, 8192, 3, 8, 20


@attrs.frozen
class Comparison:
    """Interleaved timings. `target_ratio` is the least `ratio` that passes, or `None` where none is set."""

    name: str
    samples_s: list[float]
    baseline: str
    baseline_samples_s: list[float]
    target_ratio: float | None

    @property
    def ratio(self) -> float:
        """How many times as fast as the baseline, by medians."""
        return statistics.median(self.baseline_samples_s) / statistics.median(self.samples_s)


def measure_all(
    device: torch.device | str = "cuda", peers: Path | None = None, rounds: int = 200
) -> list[Comparison]:
    """`peers` is a folder with the unpacked sglang 0.5.16 and tokenspeed 0.1.1 wheels. Its code is run."""
    device = indexed(device)
    with torch.cuda.device(device):
        return [
            *measure_copies(device, rounds),
            *measure_decode_plan(device, peers, rounds),
            measure_extend_plan(device, peers, rounds),
            measure_set_buf_by_batch(device, peers, rounds),
            measure_record_cache(device, peers, rounds),
        ]


def measure_copies(device: torch.device, rounds: int) -> list[Comparison]:
    """The standard request's 256 MiB between shuffled pages: the kernel alone, and the whole call."""
    from pdfsm.kernels.copy_kernel import launch

    src = torch.randint(
        256, (_BUFFERS, _POOL_PAGES, _PAGE_TOKENS, _TOKEN_BYTES), dtype=torch.uint8, device=device
    )
    dst = torch.empty_like(src)
    flat_src, flat_dst = (
        pool.view(-1)[: _BUFFERS * _PAGES * _PAGE_TOKENS * _TOKEN_BYTES] for pool in (src, dst)
    )
    baseline = Baseline("one contiguous copy", functools.partial(flat_dst.copy_, flat_src), True)
    copier, results = DeviceCopier(device), []
    for name, senders, target in (("equal TP", 1, 0.8), ("TP 2 to 1", 2, 0.7), ("TP 8 to 1", 8, 0.7)):
        plan = _checked_plan(copier, src, dst, senders)
        table = copy_table.encode(plan)
        entries = torch.from_numpy(table.entries).to(device)
        kernel = functools.partial(launch, (table.num_tiles, 1), (entries,), table.num_rects)
        results.append(_compare(f"copy kernel, {name}", kernel, baseline, target, rounds, _card_time_s))
        whole = functools.partial(copier.copy, plan)
        results.append(_compare(f"whole copy call, {name}", whole, baseline, None, rounds, _wall_time_s))
    return results


def _checked_plan(copier: DeviceCopier, src: torch.Tensor, dst: torch.Tensor, senders: int) -> list[Rect]:
    """One rectangle per sender, each with its own pool, pages and heads. Run once and compared."""
    rng, run_bytes = np.random.default_rng(0), _TOKEN_BYTES // senders
    given, plan = rng.permutation(_POOL_PAGES)[:_PAGES], []
    pools = src.view(senders, _BUFFERS, _POOL_PAGES, _PAGE_TOKENS, run_bytes).unbind()
    expected = dst.zero_().clone()
    for pool, heads, expected_heads in zip(
        pools, dst.chunk(senders, 3), expected.chunk(senders, 3), strict=True
    ):
        taken = rng.permutation(_POOL_PAGES)[:_PAGES]
        expected_heads[:, given] = pool[:, taken]
        sides = [
            Side(t.data_ptr() + np.arange(_BUFFERS) * t.stride(0), pages * t.stride(1), t.stride()[2:3])
            for t, pages in ((pool, taken), (heads, given))
        ]
        plan.append(Rect(sides[0], sides[1], (_PAGE_TOKENS,), run_bytes))
    torch.cuda.synchronize()
    copier.copy(plan)
    _require_equal("the copy kernel", [dst], [expected])
    return plan


def measure_decode_plan(device: torch.device, peers: Path | None, rounds: int) -> list[Comparison]:
    lens = torch.from_numpy(np.random.default_rng(0).integers(1, _MAX_TOKENS + 1, _REQUESTS))
    indptr = torch.nn.functional.pad(lens.cumsum(0), (1, 0))
    inputs = [t.to(device, torch.int32) for t in (lens, indptr, torch.randperm(int(lens.sum())))]
    tensors = [tensor.clone() for tensor in inputs]
    on_host = {"kv_len_arr_cpu": (lens + _DCP_SIZE - 1 - _DCP_RANK) // _DCP_SIZE}
    baseline, _ = gpu_peers.dcp_planners(peers, device, _DCP_RANK, _DCP_SIZE)
    ours = functools.partial(dcp.plan_dcp_decode_metadata, dcp_rank=_DCP_RANK, dcp_size=_DCP_SIZE)

    def time_s(work: _Work) -> float:
        for tensor, original in zip(tensors, inputs, strict=True):
            tensor.copy_(original)
        return _wall_time_s(work)

    def outcome(work: _Work) -> list[torch.Tensor]:
        time_s(work)
        return [tensor.clone() for tensor in tensors]

    results = []
    for name, replay in (("DCP decode plan", False), ("DCP decode plan, replay mode", True)):
        mine, theirs = (
            functools.partial(f, *tensors, replay, on_host, _REQUESTS) for f in (ours, baseline.run)
        )
        _require_equal(name, outcome(mine), outcome(theirs))
        results.append(_compare(name, mine, baseline._replace(run=theirs), 4, rounds, time_s))
    return results


def measure_extend_plan(device: torch.device, peers: Path | None, rounds: int) -> Comparison:
    rng = np.random.default_rng(0)
    lens = rng.integers(1, _MAX_TOKENS + 1, _REQUESTS)
    prefixes = rng.integers(0, lens)
    table = rng.permutation(_REQUESTS * _MAX_TOKENS).reshape(_REQUESTS, -1)
    arrays = (lens, prefixes, lens - prefixes, rng.permutation(_REQUESTS), table)
    tensors = [torch.from_numpy(array).to(device, torch.int32) for array in arrays]
    arguments = (
        *tensors[:2],
        prefixes.tolist(),
        *tensors[2:],
        int(lens.sum()),
        (0, 1, 576),
        torch.bfloat16,
        device,
    )
    _, baseline = gpu_peers.dcp_planners(peers, device, _DCP_RANK, _DCP_SIZE)
    ours = functools.partial(
        dcp.prepare_decode_context_parallel_metadata, dcp_rank=_DCP_RANK, dcp_size=_DCP_SIZE
    )
    mine, theirs = (functools.partial(f, *arguments) for f in (ours, baseline.run))
    if baseline.is_peer:
        indices = operator.attrgetter("dcp_kv_indptr", "dcp_kv_indices", "dcp_local_prefix_kv_indices")
        _require_equal("DCP extend plan", list(indices(mine())), list(indices(theirs())))
    return _compare("DCP extend plan", mine, baseline._replace(run=theirs), 3, rounds, _wall_time_s)


def measure_set_buf_by_batch(device: torch.device, peers: Path | None, rounds: int) -> Comparison:
    rng, size = np.random.default_rng(0), 4 * _REQUESTS
    slots = rng.permutation(size)[:_REQUESTS].tolist()
    output = SimpleNamespace(
        next_token_top_logprobs_val=(-rng.random((_REQUESTS, 1, _TOP_LOGPROBS))).tolist(),
        next_token_top_logprobs_idx=rng.integers(128_000, size=(_REQUESTS, 1, _TOP_LOGPROBS)).tolist(),
    )
    tokens = torch.randint(128_000, (_REQUESTS,), dtype=torch.int32, device=device)
    arguments = (tokens, slots, output, None, list(enumerate(slots)))
    baseline = gpu_peers.batch_setter(peers, device, size)
    ours = MetadataBuffers(size, device=device).set_buf_by_batch
    mine, theirs = (functools.partial(f, *arguments) for f in (ours, baseline.run))
    return _compare("set_buf_by_batch", mine, baseline._replace(run=theirs), 10, rounds, _wall_time_s)


def measure_record_cache(device: torch.device, peers: Path | None, rounds: int) -> Comparison:
    baseline, ours = gpu_peers.step_recorder(peers, device), StepCounter(device).record_cache
    return _compare("record_cache, host time", ours, baseline, 1, rounds, _host_time_s)


def _compare(
    name: str,
    ours: _Work,
    baseline: Baseline,
    target: float | None,
    rounds: int,
    time_s: Callable[[_Work], float],
) -> Comparison:
    """A target is a ratio to the real peer or limit, so a stand-in for it carries none."""
    pairs = [(time_s(ours), time_s(baseline.run)) for _ in range(_WARM_UP_ROUNDS + rounds)]
    mine, theirs = zip(*pairs[_WARM_UP_ROUNDS:], strict=True)
    return Comparison(name, list(mine), baseline.label, list(theirs), target if baseline.is_peer else None)


def _wall_time_s(work: _Work) -> float:
    """From the call on an idle GPU until its work is done there."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    start_s = time.perf_counter()
    work()
    stream.synchronize()
    return time.perf_counter() - start_s


def _host_time_s(work: _Work, calls: int = 32) -> float:
    """One of a forward pass's worth of calls, without the wait for the GPU."""
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start_s) / calls


def _card_time_s(work: _Work) -> float:
    """Between two events, queued behind a pause so that the host's launch time is not counted."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(500_000)  # type: ignore[no-untyped-call]
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _require_equal(name: str, ours: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    if not all(map(torch.equal, ours, expected)):
        raise RuntimeError(f"{name} gave a wrong result, so its time means nothing")
