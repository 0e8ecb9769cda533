"""The rows that need a CUDA device. Both sides use the first one that they see."""

from __future__ import annotations

from collections.abc import Iterator

from pdfsm.bench import display
from pdfsm.bench.link import GIB, Load
from pdfsm.bench.results import Contender, Result, Target, compare
from pdfsm.bench.rows import busy
from pdfsm.bench.session import EMBEDDING, Session, fastest

_DEVICE = "cuda:0"
_STAGED_REQUESTS = 8


def gpu_kernels(bench: Session) -> Iterator[Result]:
    """The copy kernel, the DCP plans, the metadata buffers and the step counter."""
    for each in bench.alone("kernels").call("measure", rounds=bench.settings.rounds or bench.sized(200, 2)):
        ours, baseline = Contender("pdfsm"), Contender(each["baseline"])
        ours.samples["time_s"], baseline.samples["time_s"] = each["samples_s"], each["baseline_samples_s"]
        target = Target("speed", each["target_ratio"]) if each["target_ratio"] else None
        yield compare(each["name"], ours, baseline, target)


def gpu_local(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request from `send` to done, between two processes through CUDA IPC."""
    if not bench.is_one_host("gpu-local"):
        return
    load, label = Load([bench.pages]), "Mooncake's CUDA IPC (nvlink_intra), 512 descriptors a call"

    def nvlink() -> Contender:
        link = bench.link(label, load, kind="nvlink_intra", device=device)
        link.move(load)  # Whether the engine has this transport shows only in a write.
        return link.under(load)

    ours = bench.pdfsm(load, transport="local", device=device).under(load)
    limit, peer = bench.copy("one contiguous copy", load, device), bench.attempt(label, nvlink)
    baseline = peer or bench.copy(
        "torch indexing per buffer, in one process (stated)", load, device, by_index=True
    )
    bench.interleave(ours, baseline, limit, rounds=31)
    name, size_bytes = "standard request on the GPU, local", bench.pages * bench.shape.page_bytes
    yield compare(name, ours, limit, Target("cost", 2), peer=baseline, size_bytes=size_bytes)


def gpu_hand_over(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request against the least possible: from `send`, and with the pages given ahead."""
    if not bench.is_one_host("gpu-hand-over"):
        return
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    link, ring = (
        bench.pdfsm(load, transport="local", device=device, expandable=each, is_exportable=False)
        for each in (False, True)
    )
    floor = bench.link(
        "one message, one launch and its wait", load, kind="floor", device=device, shape=bench.shape.folded()
    )
    loads = {
        "from send": (load, 2.5),
        "from the end of its forward pass": (load._replace(is_ahead=True), 1.5),
    }
    trios = [[each.under(load) for each in (link, floor, ring)] for load, _ in loads.values()]
    bench.interleave(*(each for trio in trios for each in trio), rounds=31)
    for (when, (_, bound)), (ours, limit, staged) in zip(loads.items(), trios, strict=True):
        name = f"standard request on the GPU, {when}"
        yield compare(f"{name} ({link.path()})", ours, limit, Target("cost", bound), size_bytes=size_bytes)
        yield compare(f"{name} ({ring.path()})", staged, limit, size_bytes=size_bytes)


def gpu_tcp(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request between device tensors, over `tcp` and over plain sockets."""
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    ours = bench.pdfsm(load, transport="tcp", device=device).under(load)
    sockets = bench.sockets(load, device=device)
    bench.interleave(ours, *sockets, rounds=21)
    name = "standard request on the GPU, tcp"
    yield compare(name, ours, fastest(sockets), Target("cost", 1.5), size_bytes=size_bytes)


def gpu_mooncake(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request between device tensors, over Mooncake."""
    if not bench.has_mooncake:
        return
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    ours = bench.pdfsm(load, transport="mooncake", device=device).under(load)
    write, limit = (bench.contiguous(load, kind, device=device) for kind in ("blocking", "sleeping"))
    bench.interleave(ours, write, limit, rounds=11)
    name = f"standard request on the GPU, {bench.mooncake}"
    yield compare(name, ours, write, Target("speed", 1), limit=limit, size_bytes=size_bytes)


def gpu_burst(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """64 requests of one page, sent at once, through CUDA IPC."""
    if not bench.is_one_host("gpu-burst"):
        return
    link = bench.pdfsm(bench.burst, transport="local", device=device)
    ours, size_bytes = link.under(bench.burst), len(bench.burst.pages) * bench.shape.page_bytes
    bench.interleave(ours, rounds=31)
    name = f"burst on the GPU, local ({link.path()})"
    yield compare(name, ours, None, Target("value", 0.006), size_bytes=size_bytes)


def gpu_no_ipc(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request from virtual memory, and an embedding as large, against an IPC handle."""
    if not bench.is_one_host("gpu-no-ipc"):
        return
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    rows = Load([-(-size_bytes // EMBEDDING.page_bytes)])
    plain, mapped, staged = (
        bench.pdfsm(
            load, transport="local", device=device, expandable=is_virtual, is_exportable=is_exportable
        )
        for is_virtual, is_exportable in ((False, True), (True, True), (True, False))
    )
    encoder = bench.pdfsm(rows, (1, 1), kind="embedding", shape=EMBEDDING, transport="local", device=device)
    baseline, *requests = (each.under(load) for each in (plain, mapped, staged))
    bench.interleave(baseline, *requests, embedding := encoder.under(rows), rounds=31)
    baseline.label = f"the standard request from a cache with a handle ({plain.path()})"
    for link, request, bound in zip((mapped, staged), requests, (1.5, 2), strict=True):
        name = f"standard request, expandable segments{' not exported' * (link is staged)} ({link.path()})"
        yield compare(name, request, baseline, Target("cost", bound), size_bytes=size_bytes)
    size_bytes = rows.pages[0] * EMBEDDING.page_bytes
    name = f"embedding of {display.amount(size_bytes, 'bytes')} on the GPU ({encoder.path()})"
    yield compare(name, embedding, baseline, Target("cost", 2), size_bytes=size_bytes)


def gpu_staged(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """What staging can feed: 8 standard requests at once through both rings, with a copy for the write."""
    if not bench.is_one_host("gpu-staged"):
        return
    load = Load([bench.pages] * _STAGED_REQUESTS)
    size_bytes = sum(load.pages) * bench.shape.page_bytes
    sizes = (bench.sized(GIB, 1 << 20), Target("rate", 100e9)), (None, Target("rate", 50e9))
    for staging_bytes, target in sizes:
        link = bench.pdfsm(
            load,
            transport="local",
            device=device,
            expandable=True,
            is_exportable=False,
            stages_twice=True,
            staging_bytes=staging_bytes,
        )
        hosts = {"idle": link.under(load), "busy": link.under(load._replace(holds_gil=True))}
        bench.interleave(*hosts.values())
        staging = display.amount(staging_bytes, "bytes") if staging_bytes else "the default"
        for state, ours in hosts.items():
            name = f"{len(load.pages)} requests, {staging} of staging, {state} hosts ({link.path()})"
            yield compare(name, ours, None, target, size_bytes=size_bytes)
        bench.close()


def gpu_busy_host(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """As busy-host, through CUDA IPC, from virtual memory, over tcp and Mooncake."""
    if bench.is_one_host("gpu-busy-host's local transport"):
        yield from busy.against_idle(bench, "GPU, local", transport="local", device=device)
        yield from busy.against_idle(
            bench, "GPU, expandable", transport="local", device=device, expandable=True
        )
    yield from busy.against_idle(bench, "GPU, tcp", transport="tcp", device=device)
    if bench.has_mooncake:
        yield from busy.against_idle(bench, f"GPU, {bench.mooncake}", transport="mooncake", device=device)


def gpu_busy_step(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """As busy-step, between device tensors."""
    yield from busy.busy_step(bench, device)
