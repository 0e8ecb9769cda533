"""Device memory of one process, mapped into another on the same host."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import uuid
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Annotated, Literal

import msgspec
import torch

from pdfsm.kernels.cuda_driver import CudaError, call, device_handle, on_gpu
from pdfsm.transports.base import TransportError

_HANDLE_BYTES = 64
_MAX_ADDRESSES = 2**16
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
    handle: Annotated[bytes, msgspec.Meta(min_length=_HANDLE_BYTES, max_length=_HANDLE_BYTES)]
    base: _Offset


class _Export(msgspec.Struct, frozen=True):
    version: Literal[1]
    process: str
    gpu: uuid.UUID
    allocations: Annotated[list[_Allocation], msgspec.Meta(max_length=_MAX_ADDRESSES)]
    places: Annotated[list[tuple[_Offset, _Offset]], msgspec.Meta(max_length=_MAX_ADDRESSES)]
    """Per address: which allocation holds it, and how far in."""


def export_memory(device: torch.device, addresses: Sequence[int]) -> bytes:
    """What another process needs to map the allocations that hold `addresses`. Keep them alive meanwhile.

    The importer can read and write each whole allocation, with whatever else torch has placed in it.
    """
    if len(addresses) > _MAX_ADDRESSES:
        raise IpcUnavailable(f"{len(addresses)} buffers exceed the limit of {_MAX_ADDRESSES}: merge some")
    try:
        with on_gpu(device) as index:
            holders = [(_holder(int(address), index), int(address)) for address in addresses]
            numbers = {base: n for n, base in enumerate(dict.fromkeys(base for base, _ in holders))}
            allocations = [_Allocation(_handle_of(base), base) for base in numbers]
            places = [(numbers[base], address - base) for base, address in holders]
            return msgspec.msgpack.encode(_Export(1, _this_process(), _uuid_of(index), allocations, places))
    except CudaError as error:
        raise IpcUnavailable(f"cannot export from {device} ({error}): name a visible CUDA device") from None


class ImportedMemory:
    """Exported memory, mapped for kernels on `device`.

    `addresses` are the exported ones as seen here, and `room_bytes` says how much is mapped from each on.
    The driver counts references, so one allocation may be imported many times and closed in any order.
    The memory stays allocated and readable until `close`, even if its exporter is killed.
    """

    def __init__(self, exported: bytes, device: torch.device) -> None:
        export = _decode(exported)
        self._opened: list[int] = []
        self.addresses: list[int] = []
        self.room_bytes: list[int] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                with on_gpu(device) as index:
                    self._device = torch.device("cuda", index)
                    self._map(export, index)
            except CudaError as error:
                raise IpcUnavailable(
                    f"cannot map the memory of GPU {export.gpu} on {device} ({error}): its process must be "
                    "alive on this host, in the same IPC namespace, with its GPU visible here; "
                    f"{_OTHER_TRANSPORT}"
                ) from None
            on_failure.pop_all()

    def close(self) -> None:
        """Unmap. Idempotent. Waits for all work queued on the GPU, so keep it off the scheduler's thread."""
        opened, self._opened, self.addresses, self.room_bytes = self._opened, [], [], []
        for base in opened:
            # A context that has failed takes its mappings with it, and the rest must still be tried.
            with contextlib.suppress(CudaError), on_gpu(self._device):
                call("cuIpcCloseMemHandle", c_uint64(base))

    def _map(self, export: _Export, index: int) -> None:
        owner = next((n for n in range(torch.cuda.device_count()) if _uuid_of(n) == export.gpu), None)
        if owner is not None and owner != index:
            _require_peer_access(index, owner)
        # The driver refuses a process its own handles, and it needs none.
        own = export.process == _this_process()
        bases = [allocation.base if own else self._open(allocation) for allocation in export.allocations]
        ends = [sum(_range_of(base)) for base in bases]
        self.addresses = [bases[number] + offset for number, offset in export.places]
        self.room_bytes = [ends[number] - bases[number] - offset for number, offset in export.places]
        if min(self.room_bytes, default=1) <= 0:
            raise _malformed("an address lies outside its allocation")

    def _open(self, allocation: _Allocation) -> int:
        base = c_uint64()
        call(
            "cuIpcOpenMemHandle_v2",
            byref(base),
            _Handle.from_buffer_copy(allocation.handle),
            _LAZY_PEER_ACCESS,
        )
        self._opened.append(base.value)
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


def _holder(address: int, index: int) -> int:
    """The base of the allocation on GPU `index` that holds `address`."""
    memory_type, owner = c_int(), c_int()
    with contextlib.suppress(CudaError):
        call("cuPointerGetAttribute", byref(memory_type), _ATTRIBUTE_MEMORY_TYPE, c_uint64(address))
        call("cuPointerGetAttribute", byref(owner), _ATTRIBUTE_DEVICE, c_uint64(address))
        if (memory_type.value, owner.value) == (_MEMORY_TYPE_DEVICE, index):
            return _range_of(address)[0]
    raise IpcUnavailable(f"address {address:#x} is not memory of cuda:{index}: keep the cache on that GPU")


def _handle_of(base: int) -> bytes:
    handle = _Handle()
    try:
        call("cuIpcGetMemHandle", byref(handle), c_uint64(base))
    except CudaError as error:
        raise IpcUnavailable(
            f"the allocation at {base:#x} has no CUDA IPC handle ({error}), as happens with expandable "
            "segments, cudaMallocAsync and sleep-mode allocators: allocate the cache with torch's plain "
            f"allocator (PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False), {_OTHER_TRANSPORT}"
        ) from None
    return bytes(handle)


def _require_peer_access(index: int, owner: int) -> None:
    """Opening a handle enables the access. Doing that here would take a context on the owner's GPU."""
    possible = c_int()
    call("cuDeviceCanAccessPeer", byref(possible), device_handle(index), device_handle(owner))
    if not possible.value:
        raise IpcUnavailable(
            f"cuda:{index} has no peer access to cuda:{owner}: choose GPUs that "
            f"`nvidia-smi topo -p2p r` shows as connected, {_OTHER_TRANSPORT}"
        )
