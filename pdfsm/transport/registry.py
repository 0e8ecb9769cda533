"""One rank's transports: what it can offer its peers, and the last copy on the receiving side."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pdfsm._config import Config
from pdfsm.layout import planner
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Copy
from pdfsm.transport import mooncake_engine
from pdfsm.transport.base import Landing, Transport
from pdfsm.transport.cuda_ipc import IpcUnavailable
from pdfsm.transport.in_place import Export, Import
from pdfsm.transport.local import LocalTransport
from pdfsm.transport.memory import Copier, TransportError
from pdfsm.transport.mooncake import MooncakeTransport
from pdfsm.wire.messages import Path


class Mover:
    def __init__(
        self, config: Config, host: str, device: torch.device, cache: Sequence[torch.Tensor], is_sender: bool
    ) -> None:
        """`cache` is empty where each request brings its own tensors."""
        self.copier = Copier(device)
        self.transports: dict[str, Transport] = {
            "local": LocalTransport(self.copier, config.staging_bytes),
            "mooncake": MooncakeTransport(config, host, self.copier, _extents(cache)),
        }
        self.export: Export | None = None
        self._imports: dict[int, Import] = {}
        local = "" if config.transport != "mooncake" else "transport is 'mooncake'"
        remote = _mooncake_obstacle(config, host)
        self.paths = {
            Path.CUDA_IPC: local or self._export(device, cache, is_sender),
            Path.SHARED_MEMORY: local,
            Path.DIRECT: remote or _direct_obstacle(config, device, cache, is_sender),
            Path.STAGED: remote,
        }

    def open_landing(self, path: Path) -> Landing:
        return self.transports[path.transport].open_landing(direct=path is Path.DIRECT)

    def copy_in(self, copy: Copy) -> None:
        try:
            if copy.revoked:
                return
            if isinstance(copy.source, Memory):
                if copy.link not in self._imports:
                    self._imports[copy.link] = Import(copy.ipc, self.copier)
                self._imports[copy.link].read(copy, copy.source)
            elif copy.source is not None:
                source = copy.handle.ring.copy_address + copy.source - copy.handle.register.base
                self.copier.copy(planner.plan(copy.parts, copy.cuts, source, copy.destination))
            if copy.verify:
                copy.checksum = self.copier.checksum(copy.parts, copy.cuts, copy.destination, is_source=False)
        except (IpcUnavailable, ValueError) as error:
            copy.error = str(error)

    def forget(self, link: int) -> None:
        if link in self._imports:
            self._imports.pop(link).close()

    def _export(self, device: torch.device, cache: Sequence[torch.Tensor], is_sender: bool) -> str:
        if device.type != "cuda":
            return "the data is in host memory"
        if not cache:
            return "embeddings have no pool to share"
        try:
            self.export = Export(device, cache) if is_sender else None
        except IpcUnavailable as error:
            return str(error)
        return ""


def _mooncake_obstacle(config: Config, host: str) -> str:
    if config.transport == "local":
        return "transport is 'local'"
    if config.rdma_device is not None:
        present = mooncake_engine.rdma_devices()
        # Mooncake would take TCP without a word.
        if missing := set(config.rdma_device.split(",")) - set(present):
            raise ValueError(
                f"rdma_device {min(missing)!r} does not exist; this machine has {present or 'none'}"
            )
        if mooncake_engine.forces_tcp():
            raise ValueError("rdma_device is set, but MC_FORCE_TCP would make Mooncake take TCP: unset one")
    try:
        mooncake_engine.load(ipv6=":" in host)
    except TransportError as error:
        if config.transport == "mooncake":
            raise ImportError(f"transport='mooncake' was asked for, but {error}") from None
        return str(error)
    return ""


def _direct_obstacle(
    config: Config, device: torch.device, cache: Sequence[torch.Tensor], is_sender: bool
) -> str:
    if not cache:
        return "embeddings have no pool to share"
    if not is_sender and config.mooncake_path != "direct":
        return "mooncake_path is 'staged'"
    if device.type == "cuda" and not getattr(mooncake_engine.load(), "SUPPORT_CUDA", False):
        return "the Mooncake wheel has no CUDA support"
    return ""


def _extents(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """The memory under the tensors, as ranges that do not overlap, which Mooncake would refuse."""
    merged: list[list[int]] = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        stop = start + (last + 1) * tensor.element_size()
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return [(start, stop - start) for start, stop in merged]
