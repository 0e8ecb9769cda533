"""Whether this machine's RDMA cards can be used. No engine is started."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch

from pdfsm.doctor.findings import Finding, ok, warning
from pdfsm.transports import rdma_cards
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake import native as mooncake_native
from pdfsm.transports.mooncake import ports as mooncake_ports


def check_rdma(root: Path | None = None) -> Iterator[Finding]:
    cards = rdma_cards.cards(root)
    if not cards:
        yield ok("rdma", "there is no device, so bytes between machines go over TCP")
        return
    driven = _driven_cards()
    for card in cards:
        if card.datagram_kind:
            text = f"{card.name} is of the kind {card.datagram_kind}, which {rdma_cards.NOT_CONNECTED}"
            yield warning("rdma", text, "leave transport at 'auto', which takes tcp here")
        elif card.problem:
            yield warning("rdma", f"{card.name} {card.problem}", card.cure)
        elif driven is not None and card.name not in driven:
            yield warning(
                "rdma", f"libibverbs has no driver for {card.name}", "apt-get install ibverbs-providers"
            )
        else:
            yield ok("rdma", f"{card.name} is usable: {card.link}")
    if (limit_bytes := rdma_cards.lockable_bytes(root)) is not None:
        text = f"at most {limit_bytes:,} bytes of host memory can be registered"
        yield warning("locked memory", text, rdma_cards.MEMLOCK_CURE)
    else:
        yield ok("locked memory", "there is no limit")
    if torch.cuda.is_available():
        if rdma_cards.has_gpu_direct(root):
            yield ok("gpu direct", "the cards may be given GPU memory")
        else:
            text = "the cards cannot reach GPU memory, so a GPU cache is staged through host memory"
            yield warning("gpu direct", text, rdma_cards.GPU_DIRECT_CURE)
    yield from _check_mooncake()


def _check_mooncake() -> Iterator[Finding]:
    if variable := mooncake_engine.variable_against_rdma():
        yield warning("rdma", f"{variable} is set, so Mooncake cannot take RDMA", f"unset {variable}")
    try:
        mooncake_ports.Seal(is_optional=False).listener.close()
    except OSError as error:
        text, _, cure = str(error.strerror).partition(". ")
        yield warning("rdma", text, cure or "allow this process to listen on loopback")
    try:
        module = mooncake_engine.load()
    except TransportError:  # Another check reports it.
        return
    if build := mooncake_native.untested_build(module, tuple(mooncake_engine.WHEELS)):
        cure = f"on x86-64, install the wheel {' or '.join(mooncake_native.TESTED_VERSIONS)}"
        yield warning("rdma", f"{build} is not tested, so {mooncake_native.UNTESTED_COST}", cure)


def _driven_cards() -> set[str] | None:
    """Those that libibverbs lists. If it is missing, another check says so."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return None
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    count = ctypes.c_int()
    if not (devices := verbs.ibv_get_device_list(ctypes.byref(count))):
        return set()
    names = {verbs.ibv_get_device_name(ctypes.c_void_p(each)).decode() for each in devices[: count.value]}
    verbs.ibv_free_device_list(devices)
    return names
