"""Memory that bytes pass through: private, shared between processes, or on a GPU."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from pdfsm.kernels import cuda_driver
from pdfsm.transports.base import TransportError

MACHINE = "machine (with one user and process namespace)"
_SHARED_PREFIX = "pdfsm-"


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

    def shut_out_users(self) -> bool:
        """Whether no `is_user` maps it any more. Then none can again."""
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False


def map_shared(name: str, size_bytes: int, is_user: bool = False) -> mmap.mmap:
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
            if is_user:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return mmap.mmap(descriptor, size_bytes)
        finally:
            os.close(descriptor)
    except (OSError, ValueError, OverflowError) as error:
        raise TransportError(f"the shared memory {name} cannot be mapped: {error}") from None


class Block:
    """`address` is for a transport and `copy_address` for the copier. It lives as long as this object."""

    def __init__(self, memory: mmap.mmap | cuda_driver.DeviceMemory, device: torch.device) -> None:
        self._memory = memory
        if not isinstance(memory, mmap.mmap):
            self.address = self.copy_address = memory.address
            self.size_bytes = memory.size_bytes
            weakref.finalize(self, _in_background, memory.free).atexit = False
            return
        self.address = self.copy_address = np.frombuffer(memory, np.uint8).ctypes.data
        self.size_bytes = len(memory)
        if device.type == "cuda":
            self.copy_address = cuda_driver.pin(self.address, len(memory), device)
            weakref.finalize(self, _in_background, _unpin, memory, self.address, device).atexit = False

    @classmethod
    def private(cls, size_bytes: int, device: torch.device, on_device: bool = False) -> Block:
        if on_device and device.type == "cuda":
            return cls(cuda_driver.DeviceMemory(size_bytes, device), device)
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            memory.madvise(mmap.MADV_HUGEPAGE)
        return cls(memory, device)


def _unpin(_kept_mapped: mmap.mmap, address: int, device: torch.device) -> None:
    cuda_driver.unpin(address, device)


def _in_background(release: Callable[..., None], *arguments: object) -> None:
    """Releasing waits for all work on the GPU, and the last reference may be dropped on any thread."""
    with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
        threading.Thread(target=release, args=arguments, name="pdfsm-release", daemon=False).start()


def merged_regions(regions: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Mooncake refuses regions that overlap, and NIXL looks for a descriptor in only one."""
    merged: list[list[int]] = []
    for start, size_bytes in sorted(regions):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start + size_bytes)
        else:
            merged.append([start, start + size_bytes])
    return [(start, stop - start) for start, stop in merged]
