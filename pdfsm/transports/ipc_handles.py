"""Device memory of one process, mapped into another on the same host."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import os
import secrets
import uuid
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64
from itertools import accumulate
from typing import Annotated, Literal

import msgspec
import torch

from pdfsm.kernels.cuda_driver import CudaError, InContext, call, device_handle, on_gpu
from pdfsm.kernels.virtual_memory import call_if_alive, map_chunks, open_chunk
from pdfsm.transports.base import TransportError
from pdfsm.transports.sharing import Share, fetch

_HANDLE_BYTES = 64
_MAX_ADDRESSES = _MAX_CHUNKS = 2**16
_LAZY_PEER_ACCESS = 0x1
_ATTRIBUTE_MEMORY_TYPE, _ATTRIBUTE_DEVICE = 2, 9
_MEMORY_TYPE_DEVICE = 2
_OTHER_TRANSPORT = 'or use transport="tcp"'
# Process ids repeat across containers, and a fork inherits this value: only both together name a process.
_NONCE = secrets.token_hex(16)

_Offset = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class IpcUnavailable(TransportError):
    """CUDA IPC cannot serve this memory. The text names the cause and the cure."""


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * _HANDLE_BYTES),)


class _Allocation(msgspec.Struct, frozen=True):
    """Plain memory has a handle. Virtual memory has the sizes of its chunks, which are shared as files."""

    base: _Offset
    handle: Annotated[bytes, msgspec.Meta(min_length=_HANDLE_BYTES, max_length=_HANDLE_BYTES)] | None = None
    chunks: Annotated[list[_Offset], msgspec.Meta(max_length=_MAX_CHUNKS)] = []


class _Export(msgspec.Struct, frozen=True):
    version: Literal[1]
    process: str
    gpu: uuid.UUID
    allocations: Annotated[list[_Allocation], msgspec.Meta(max_length=_MAX_ADDRESSES)]
    places: Annotated[list[tuple[_Offset, _Offset]], msgspec.Meta(max_length=_MAX_ADDRESSES)]
    """Per address: which allocation holds it, and how far in."""
    share: str = ""


class ExportedMemory:
    """`handles` lets another process map the allocations under `regions`. Keep those alive meanwhile.

    The importer can read and write each whole allocation, with whatever else torch has placed in it.
    """

    def __init__(self, device: torch.device, regions: Sequence[tuple[int, int]]) -> None:
        if len(regions) > _MAX_ADDRESSES:
            raise IpcUnavailable(f"{len(regions)} buffers exceed the limit of {_MAX_ADDRESSES}: merge some")
        try:
            with on_gpu(device) as index:
                allocations, gpu = _allocations(regions, index), _uuid_of(index)
        except CudaError as error:
            cure = "name a visible CUDA device"
            raise IpcUnavailable(f"cannot export from {device} ({error}): {cure}") from None
        bases = [each.base for each in allocations]
        numbers = [bisect.bisect_right(bases, address) - 1 for address, _ in regions]
        places = [(n, int(address) - bases[n]) for n, (address, _) in zip(numbers, regions, strict=True)]
        chunks = [at for each in allocations for at in [*accumulate(each.chunks, initial=each.base)][:-1]]

        def open_file(number: int) -> int:
            with InContext(index):
                return open_chunk(chunks[number])

        share = Share(open_file) if chunks else None
        self.close = weakref.finalize(self, share.close if share else lambda: None)
        self.close.atexit = False
        export = _Export(1, _this_process(), gpu, allocations, places, share.name if share else "")
        self.handles = msgspec.msgpack.encode(export)


class ImportedMemory:
    """Exported memory, mapped for kernels on `device`.

    `addresses` are the exported ones as seen here, and `room_bytes` says how much is mapped from each on.
    The driver counts references, so one allocation may be imported many times and closed in any order.
    The memory stays allocated and readable until `close`, even if its exporter is killed.
    """

    def __init__(self, handles: bytes, device: torch.device, timeout_s: float) -> None:
        export = _decode(handles)
        self._mapped, self._device = contextlib.ExitStack(), device
        self.addresses: list[int] = []
        self.room_bytes: list[int] = []
        with contextlib.ExitStack() as on_failure:
            try:
                with on_gpu(device) as index:
                    self._device = torch.device("cuda", index)
                    on_failure.callback(self.close)
                    self._map(export, index, timeout_s)
            except IpcUnavailable:
                raise
            except (CudaError, TransportError) as error:
                raise IpcUnavailable(
                    f"cannot map the memory of GPU {export.gpu} on {device} ({error}): its process must be "
                    "alive on this host, in the same IPC namespace, with its GPU visible here; "
                    f"{_OTHER_TRANSPORT}"
                ) from None
            on_failure.pop_all()

    def close(self) -> None:
        """Unmap. Idempotent. Waits for all work queued on the GPU, so keep it off the scheduler's thread."""
        self.addresses, self.room_bytes = [], []
        with contextlib.suppress(CudaError), on_gpu(self._device):
            self._mapped.close()

    def _map(self, export: _Export, index: int, timeout_s: float) -> None:
        owner = next((n for n in range(torch.cuda.device_count()) if _uuid_of(n) == export.gpu), None)
        if owner is not None and owner != index:
            _require_peer_access(index, owner)
        # The driver refuses a process its own handles, and it needs none.
        own, count = export.process == _this_process(), sum(len(each.chunks) for each in export.allocations)
        with contextlib.closing(fetch(export.share, count, timeout_s)) as files:
            bases = [each.base if own else self._open(each, files, index) for each in export.allocations]
        sizes = [
            sum(each.chunks) or _range_of(base)[1]
            for each, base in zip(export.allocations, bases, strict=True)
        ]
        self.addresses = [bases[number] + offset for number, offset in export.places]
        self.room_bytes = [sizes[number] - offset for number, offset in export.places]
        if min(self.room_bytes, default=1) <= 0:
            raise _malformed("an address lies outside its allocation")

    def _open(self, allocation: _Allocation, files: Iterator[int], index: int) -> int:
        if allocation.handle is None:
            return map_chunks(allocation.chunks, files, index, self._mapped)
        base, handle = c_uint64(), _Handle.from_buffer_copy(allocation.handle)
        call("cuIpcOpenMemHandle_v2", byref(base), handle, _LAZY_PEER_ACCESS)
        self._mapped.callback(call_if_alive, "cuIpcCloseMemHandle", base)
        return base.value


def _decode(exported: bytes) -> _Export:
    try:
        export = msgspec.msgpack.decode(exported, type=_Export)
    except (msgspec.DecodeError, TypeError, UnicodeDecodeError, RecursionError) as error:
        raise _malformed(str(error)) from None
    if any(number >= len(export.allocations) for number, _ in export.places):
        raise _malformed("an address names no allocation")
    return export


def _malformed(why: str) -> IpcUnavailable:
    return IpcUnavailable(f"the CUDA IPC handles are malformed ({why}): run one pdfsm version on both sides")


def _this_process() -> str:
    return f"{os.getpid()}-{_NONCE}"


def _uuid_of(index: int) -> uuid.UUID:
    raw = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", raw, device_handle(index))
    return uuid.UUID(bytes=raw.raw)


def _range_of(address: int) -> tuple[int, int]:
    base, size_bytes = c_uint64(), c_size_t()
    call("cuMemGetAddressRange_v2", byref(base), byref(size_bytes), c_uint64(address))
    return base.value, size_bytes.value


def _holder(address: int, index: int) -> tuple[int, int]:
    """The allocation, or the chunk of virtual memory, that holds `address` on GPU `index`."""
    memory_type, owner = c_int(), c_int()
    with contextlib.suppress(CudaError):
        call("cuPointerGetAttribute", byref(memory_type), _ATTRIBUTE_MEMORY_TYPE, c_uint64(address))
        call("cuPointerGetAttribute", byref(owner), _ATTRIBUTE_DEVICE, c_uint64(address))
        if (memory_type.value, owner.value) == (_MEMORY_TYPE_DEVICE, index):
            return _range_of(address)
    raise IpcUnavailable(f"address {address:#x} is not memory of cuda:{index}: keep the cache on that GPU")


def _allocations(regions: Sequence[tuple[int, int]], index: int) -> list[_Allocation]:
    """In the order of their addresses. Chunks that one region runs across make one allocation."""
    found: list[_Allocation] = []
    covered = 0
    for start, size_bytes in sorted(regions):
        while (address := max(int(start), covered)) < start + size_bytes:
            base, length = _holder(address, index)
            handle, covered = _handle_of(base), base + length
            if handle is not None or address == start:
                found.append(_Allocation(base, handle))
            if handle is None:
                found[-1].chunks.append(length)
    return found


def _handle_of(base: int) -> bytes | None:
    """None for virtual memory that can be shared as a file."""
    handle = _Handle()
    with contextlib.suppress(CudaError):
        call("cuIpcGetMemHandle", byref(handle), c_uint64(base))
        return bytes(handle)
    try:
        os.close(open_chunk(base))
    except CudaError as error:
        raise IpcUnavailable(
            f"the allocation at {base:#x} has neither a CUDA IPC handle nor a file descriptor ({error}), as "
            "happens with cudaMallocAsync and sleep-mode allocators: allocate the cache with torch's own "
            f"allocator, {_OTHER_TRANSPORT}"
        ) from None
    return None


def _require_peer_access(index: int, owner: int) -> None:
    """Opening a handle enables the access. Doing that here would take a context on the owner's GPU."""
    possible = c_int()
    call("cuDeviceCanAccessPeer", byref(possible), device_handle(index), device_handle(owner))
    if not possible.value:
        raise IpcUnavailable(
            f"cuda:{index} has no peer access to cuda:{owner}: choose GPUs that "
            f"`nvidia-smi topo -p2p r` shows as connected, {_OTHER_TRANSPORT}"
        )
