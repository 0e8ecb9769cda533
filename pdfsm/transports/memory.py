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
from pdfsm.transports.sharing import Share, fetch


class SharedFile:
    """Anonymous shared memory. It has no name in any directory, so it dies with its last process."""

    def __init__(self, size_bytes: int) -> None:
        with contextlib.ExitStack() as resources:
            self._descriptor = descriptor = os.memfd_create(f"pdfsm-{secrets.token_hex(16)}")
            resources.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size_bytes)
            # Opened anew for each, since a lock belongs to an open file.
            share = Share(lambda _: os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR))
            resources.callback(share.close)
            self.name, self.close = share.name, weakref.finalize(self, resources.pop_all().close)
            self.close.atexit = False

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0)

    def shut_out_users(self) -> bool:
        """Whether no `is_user` maps it any more. Then none can again."""
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False


def map_shared(name: str, size_bytes: int, timeout_s: float, is_user: bool = False) -> mmap.mmap:
    """Maps the `SharedFile` of that name, which its process must hand over."""
    try:
        with contextlib.closing(fetch(name, 1, timeout_s)) as files:
            descriptor = next(files)
            if is_user:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return mmap.mmap(descriptor, size_bytes)
    except (OSError, ValueError, OverflowError, TransportError) as error:
        raise TransportError(f"the shared memory cannot be mapped: {error}") from None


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

    @classmethod
    def holding(cls, data: bytes, device: torch.device) -> Block:
        memory = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE)
        memory.write(data)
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
