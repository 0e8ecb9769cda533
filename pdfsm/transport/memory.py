"""Memory that bytes pass through, and the copier that fills and empties it."""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import threading
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pdfsm.kernels import cuda_driver, host_copy
from pdfsm.kernels.device_copy import DeviceCopier
from pdfsm.layout import planner
from pdfsm.layout.slices import Cut, size_bytes
from pdfsm.layout.pairing import Part
from pdfsm.layout.plan import Plan
from pdfsm.layout.planner import Memory

_SHARED_PREFIX = "pdfsm-"


class TransportError(Exception):
    """A transport cannot do what was asked. The text names the cause."""


def machine() -> str:
    """Equal for two processes if each can open the other's descriptors under /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.readlink('/proc/self/ns/user')} {os.geteuid()}"
    except OSError:
        return secrets.token_hex(16)


class SharedFile:
    """Anonymous shared memory. It has no name in any directory, so it dies with its last process."""

    def __init__(self, size_bytes: int) -> None:
        token = _SHARED_PREFIX + secrets.token_hex(16)
        self._descriptor = os.memfd_create(token)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        os.fchmod(self._descriptor, 0o600)
        os.ftruncate(self._descriptor, size_bytes)
        self.name = f"{os.getpid()}/{self._descriptor}/{token}"


def map_shared(name: str, size_bytes: int) -> mmap.mmap:
    """Maps the `SharedFile` of that name, and never whatever else its descriptor number has become."""
    try:
        process, number, token = name.split("/")
        link, expected = f"/proc/{int(process)}/fd/{int(number)}", f"/memfd:{token} (deleted)"
        if not token.startswith(_SHARED_PREFIX) or os.readlink(link) != expected:
            raise ValueError("it has been closed")
        descriptor = os.open(link, os.O_RDWR | os.O_NONBLOCK)
        try:
            if os.readlink(f"/proc/self/fd/{descriptor}") != expected:
                raise ValueError("it has been closed")
            return mmap.mmap(descriptor, size_bytes)
        finally:
            os.close(descriptor)
    except (OSError, ValueError, OverflowError) as error:
        raise TransportError(f"the shared memory {name} cannot be mapped: {error}") from None


class Block:
    """`address` is for Mooncake and `copy_address` for the copier. It lives as long as this object."""

    def __init__(self, memory: mmap.mmap | torch.Tensor, device: torch.device) -> None:
        self._memory = memory
        if isinstance(memory, torch.Tensor):
            self.address = self.copy_address = memory.data_ptr()
            return
        self.address = self.copy_address = np.frombuffer(memory, np.uint8).ctypes.data
        if device.type == "cuda":
            self.copy_address = cuda_driver.pin(self.address, len(memory), device)
            weakref.finalize(self, _unpin, memory, self.address, device).atexit = False

    @classmethod
    def private(cls, size_bytes: int, device: torch.device, on_device: bool = False) -> Block:
        if on_device and device.type == "cuda":
            return cls(torch.empty(size_bytes, dtype=torch.uint8, device=device), device)
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            memory.madvise(mmap.MADV_HUGEPAGE)
        return cls(memory, device)


def _unpin(memory: mmap.mmap, address: int, device: torch.device) -> None:
    """It waits for all work on the card, and the last reference may be dropped on any thread."""

    def unpin(_kept_mapped: mmap.mmap) -> None:
        cuda_driver.unpin(address, device)

    with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
        threading.Thread(target=unpin, args=(memory,), name="pdfsm-unpin", daemon=False).start()


class Copier:
    """Carries out plans where the cache lives. A copy has ended when the call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_card = DeviceCopier(device) if device.type == "cuda" else None

    def copy(self, plan: Plan) -> None:
        if self._on_card is None:
            host_copy.copy(plan)
        else:
            self._on_card.copy(plan)

    def checksum(self, parts: Sequence[Part], cuts: Sequence[Cut], memory: Memory, is_source: bool) -> int:
        """Reads the pages themselves, so it covers every copy and every link between the two caches."""
        scratch = torch.empty(
            size_bytes(parts, cuts), dtype=torch.uint8, device="cpu", pin_memory=bool(self._on_card)
        )
        if is_source:
            self.copy(planner.plan(parts, cuts, memory, scratch.data_ptr()))
        else:
            self.copy([rect.reversed() for rect in planner.plan(parts, cuts, scratch.data_ptr(), memory)])
        return zlib.crc32(scratch.numpy().data)
