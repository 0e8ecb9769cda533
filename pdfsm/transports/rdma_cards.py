"""This machine's RDMA cards as sysfs shows them: which are usable, and which are nearest a GPU."""

from __future__ import annotations

import functools
import logging
import os
import re
import resource
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

_log = logging.getLogger("pdfsm")
ROOT = Path("/")
MEMLOCK_CURE = "run `ulimit -l unlimited`, or give the container --ulimit memlock=-1"
GPU_DIRECT_CURE = "run `modprobe nvidia_peermem`, or set WITH_NVIDIA_PEERMEM=0 to use DMA-BUF"
NOT_CONNECTED = "lacks the reliable connections that Mooncake's RDMA needs"
_CAP_IPC_LOCK = 14
# By `node_type` in sysfs, which EFA leaves unspecified.
_DATAGRAM_KINDS = {"5": "usNIC", "6": "usNIC", "7": "EFA"}


@attrs.frozen
class Card:
    name: str
    link: str
    """Such as "InfiniBand, 400 Gb/sec (4X NDR)"."""
    rate_gbps: float
    place: Path
    """Its folder in the tree of devices."""
    datagram_kind: str = ""
    """Such as "EFA", for a card without reliable connections."""
    problem: str = ""
    cure: str = ""


def cards(root: Path | None = None) -> list[Card]:
    root = root or ROOT
    return [_examine(folder, root) for folder in sorted(root.glob("sys/class/infiniband/*"))]


def choose_connected(rdma_device: str | None, device: torch.device) -> tuple[list[str], str]:
    """Cards with reliable connections, or why there are none to take."""
    if rdma_device is None:
        return [], "rdma_device is not set"
    present = cards()
    if rdma_device != "auto":
        names = choose(rdma_device, device)
        for card in present:
            if card.name in names and card.datagram_kind:
                raise ValueError(
                    f"rdma_device {card.name!r} is a card of the kind {card.datagram_kind}, which "
                    f"{NOT_CONNECTED}: set it to 'auto' or unset it, and pdfsm uses tcp"
                )
        return names, ""
    connected = [card for card in present if not card.datagram_kind]
    # A card beside them that is not usable is no reason to refuse either.
    if any(not card.problem for card in connected) or len(connected) == len(present):
        return choose("auto", device, connected), ""
    kind = next(card.datagram_kind for card in present if card.datagram_kind)
    why = f"this machine's cards are of the kind {kind}, which {NOT_CONNECTED}"
    _log.warning("bytes between machines go over TCP, as %s", why)
    return [], why


def choose(rdma_device: str, device: torch.device, among: Sequence[Card] | None = None) -> list[str]:
    """The cards that `Config.rdma_device` stands for. Raises `ValueError` unless all are usable."""
    present = {card.name: card for card in (cards() if among is None else among)}
    if rdma_device == "auto":
        if usable := [card for card in present.values() if not card.problem]:
            return [card.name for card in _best(usable, _gpu_place(device))]
        found = "; ".join(f"{each.name} {each.problem}: {each.cure}" for each in present.values())
        found = found or "sysfs lists none: load the card's driver, or unset rdma_device to use TCP"
        raise ValueError(f"rdma_device is 'auto', but no RDMA card is usable: {found}")
    names = list(dict.fromkeys(name.strip() for name in rdma_device.split(",")))
    for name in names:
        if name not in present:
            raise ValueError(f"rdma_device {name!r} does not exist; this machine has {[*present] or 'none'}")
        if present[name].problem:
            raise ValueError(f"rdma_device {name!r} {present[name].problem}: {present[name].cure}")
    return names


def rate_gbps(names: Sequence[str]) -> float:
    return sum(card.rate_gbps for card in cards() if card.name in names)


@functools.cache
def warn_if_unused() -> None:
    """Once in a process."""
    if usable := [card.name for card in cards() if not (card.problem or card.datagram_kind)]:
        warnings.warn(
            f"pdfsm uses TCP, though this machine has usable RDMA cards ({', '.join(usable)}). "
            "Set Config.rdma_device='auto' on both sides.",
            stacklevel=2,
        )


def has_gpu_direct(root: Path | None = None) -> bool:
    """Whether a card can be given GPU memory. With DMA-BUF, only trying would tell."""
    modules = (root or ROOT) / "sys/module"
    uses_dma_buf = os.environ.get("WITH_NVIDIA_PEERMEM", "").lower() in ("0", "off", "false", "no")
    return uses_dma_buf or any((modules / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


def lockable_bytes(root: Path | None = None) -> int | None:
    """How much host memory this process may register, if there is a limit."""
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    rights = re.search(r"CapEff:\s*(\w+)", _read((root or ROOT) / "proc/self/status"))
    is_exempt = rights is not None and int(rights[1], 16) >> _CAP_IPC_LOCK & 1
    return None if is_exempt or limit_bytes == resource.RLIM_INFINITY else limit_bytes


def _examine(folder: Path, root: Path) -> Card:
    port = folder / "ports" / os.environ.get("MC_IB_PORT", "1")
    rate = _read(port / "rate")
    speed = re.match(r"\d+(\.\d+)?", rate)
    link, place = f"{_read(port / 'link_layer')}, {rate}", (folder / "device").resolve()
    kind = _DATAGRAM_KINDS.get(_read(folder / "node_type").partition(":")[0], "")
    kind = "EFA" if (place / "driver").resolve().name == "efa" else kind
    rate_gbps = float(speed[0]) if speed else 0
    return Card(folder.name, link, rate_gbps, place, kind, *_trouble(folder.name, port, root))


def _trouble(name: str, port: Path, root: Path) -> tuple[str, str]:
    verbs = [each.name for each in root.glob("sys/class/infiniband_verbs/*") if _read(each / "ibdev") == name]
    if not verbs:
        return "has no device node", "run `modprobe ib_uverbs`"
    node = root / "dev/infiniband" / verbs[0]
    if not node.exists():
        return f"lacks its device node {node}", "give the container --device=/dev/infiniband"
    if not os.access(node, os.R_OK | os.W_OK):
        return f"has a device node that this user cannot open, {node}", "allow reading and writing it"
    if (state := _read(port / "state").rpartition(" ")[2]) != "ACTIVE":
        return f"has port {port.name} {state or 'missing'}", "check its cable, switch and subnet manager"
    index = os.environ.get("MC_GID_INDEX") or os.environ.get("NCCL_IB_GID_INDEX")
    if not any(_read(gid).strip("0:") for gid in port.glob(f"gids/{index or '*'}")):
        if index:
            return f"has no GID at index {index}", "unset MC_GID_INDEX and NCCL_IB_GID_INDEX, or correct them"
        return "has no GID", "give its network interface an address, in this network namespace"
    return "", ""


def _best(usable: Sequence[Card], gpu: Path | None) -> list[Card]:
    """The fastest, which leaves out a management card. Of those, the ones behind the GPU's PCIe switch."""

    def merit(card: Card) -> tuple[float, int, bool]:
        if gpu is None:
            return card.rate_gbps, 0, False
        shared = Path(os.path.commonpath([card.place, gpu])).parts
        bridges = sum(":" in part for part in shared)
        return card.rate_gbps, bridges, _read(card.place / "numa_node") == _read(gpu / "numa_node")

    best = max(map(merit, usable))
    return [card for card in usable if merit(card) == best]


def _gpu_place(device: torch.device) -> Path | None:
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    if not hasattr(gpu, "pci_bus_id"):  # An older torch.
        return None
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    folder = ROOT / "sys/bus/pci/devices" / address
    return folder.resolve() if folder.exists() else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
