"""CUDA's virtual memory, which has no IPC handle. Each of its chunks is shared as an open file instead."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from pdfsm.kernels.cuda_driver import CudaError, call

_FILE_DESCRIPTOR, _ON_DEVICE, _READ_AND_WRITE = 1, 1, 3


class _Access(ctypes.Structure):
    _fields_ = (("kind", c_int), ("device", c_int), ("flags", c_int))


def open_chunk(address: int) -> int:
    """A descriptor of the chunk that is mapped there, if its allocator has allowed that."""
    handle, descriptor = c_uint64(), c_int()
    call("cuMemRetainAllocationHandle", byref(handle), c_void_p(address))
    try:
        call("cuMemExportToShareableHandle", byref(descriptor), handle, _FILE_DESCRIPTOR, c_uint64(0))
    finally:
        call("cuMemRelease", handle)
    return descriptor.value


def map_chunks(sizes: Sequence[int], files: Iterable[int], index: int, undo: contextlib.ExitStack) -> int:
    """Maps them end to end for GPU `index`, and returns where. They stay allocated until `undo` is closed."""
    base, total = c_uint64(), c_size_t(sum(sizes))
    call("cuMemAddressReserve", byref(base), total, c_size_t(0), c_uint64(0), c_uint64(0))
    undo.callback(call_if_alive, "cuMemAddressFree", base, total)
    address = base.value
    for size_bytes, descriptor in zip(sizes, files, strict=False):
        handle, place = c_uint64(), (c_uint64(address), c_size_t(size_bytes))
        call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _FILE_DESCRIPTOR)
        try:
            call("cuMemMap", *place, c_size_t(0), handle, c_uint64(0))
        finally:
            call("cuMemRelease", handle)
        undo.callback(call_if_alive, "cuMemUnmap", *place)
        address += size_bytes
    call("cuMemSetAccess", base, total, byref(_Access(_ON_DEVICE, index, _READ_AND_WRITE)), c_size_t(1))
    return base.value


def call_if_alive(function: str, *arguments: object) -> None:
    """A context that has failed takes its mappings with it."""
    with contextlib.suppress(CudaError):
        call(function, *arguments)
