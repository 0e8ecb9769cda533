"""The rows that need a CUDA device. Both sides use the first one that they see."""

from __future__ import annotations

from collections.abc import Iterator

from pdfsm.bench.link import Load
from pdfsm.bench.results import Contender, Result, Target, compare
from pdfsm.bench.session import Session

_DEVICE = "cuda:0"


def gpu_kernels(bench: Session) -> Iterator[Result]:
    """The copy kernel, the DCP plans, the metadata buffers and the step counter."""
    for each in bench.alone("kernels").call("measure", rounds=bench.settings.rounds or bench.sized(200, 2)):
        ours, baseline = Contender("pdfsm"), Contender(each["baseline"])
        ours.samples["time_s"], baseline.samples["time_s"] = each["samples_s"], each["baseline_samples_s"]
        target = Target("speed", each["target_ratio"]) if each["target_ratio"] else None
        yield compare(each["name"], ours, baseline, target)


def gpu_local(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request from `send` to done, between two processes through CUDA IPC."""
    if bench.settings.decode_half is not None:
        bench.note("gpu-local was left out: it needs both sides on one host")
        return
    load, label = Load([bench.pages]), "Mooncake nvlink_intra, 512 descriptors a call"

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
    name, size_bytes = "standard request on the card, local", bench.pages * bench.shape.page_bytes
    yield compare(
        name, ours, baseline, Target("speed", 25) if peer else None, limit=limit, size_bytes=size_bytes
    )


def gpu_mooncake(bench: Session, device: str = _DEVICE) -> Iterator[Result]:
    """The standard request between device tensors, over Mooncake."""
    if not bench.has_mooncake:
        return
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    ours = bench.pdfsm(load, transport="mooncake", device=device).under(load)
    write, limit = (bench.contiguous(load, kind, device=device) for kind in ("blocking", "sleeping"))
    bench.interleave(ours, write, limit, rounds=11)
    name = f"standard request on the card, {bench.mooncake}"
    yield compare(name, ours, write, Target("speed", 1), limit=limit, size_bytes=size_bytes)
