"""The few CUDA driver calls that torch does not offer.

Pinning, unpinning and freeing hold a lock in the driver, and launches on other threads wait for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

from pdfsm.kernels.raw_memory import indexed

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_STREAM_NON_BLOCKING = 0x1
_CAPTURE_MODE_RELAXED = 2
_NOT_READY = 600
EVENT_BLOCKING_SYNC, EVENT_DISABLE_TIMING = 0x1, 0x2


class CudaError(RuntimeError):
    """A driver call failed. `code` is the driver's name for the error."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def check_vendor(device: torch.device) -> None:
    """torch calls AMD's GPUs "cuda" too."""
    if device.type == "cuda" and torch.version.hip:
        raise ValueError(
            f"this is a ROCm build of torch (HIP {torch.version.hip}), and pdfsm copies on a GPU through "
            "NVIDIA's driver. Use the engine's own transfer layer, or keep the cache in host memory"
        )


@functools.cache
def _library(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    if not torch.cuda.is_available():
        raise CudaError("this process sees no CUDA device")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    try:
        return kind("libcuda.so.1")
    except OSError as error:
        raise CudaError(f"the CUDA driver did not load: {error}") from None


def call(function: str, *arguments: object) -> None:
    """Call the driver, releasing the GIL. Anything wider than an int must be passed as its ctypes type."""
    if status := getattr(_library(ctypes.CDLL), function)(*arguments):
        raise _error(function, status)


def call_with_gil(function: str, *arguments: object) -> None:
    """For calls that never wait: getting the GIL back could take far longer than they do."""
    if status := getattr(_library(ctypes.PyDLL), function)(*arguments):
        raise _error(function, status)


def query(function: str, handle: c_void_p) -> bool:
    """The answer of `cuStreamQuery` or `cuEventQuery`. Keeps the GIL."""
    status: int = getattr(_library(ctypes.PyDLL), function)(handle)
    if status not in (0, _NOT_READY):
        raise _error(function, status)
    return not status


def _error(function: str, status: int) -> CudaError:
    name = ctypes.c_char_p()
    _library(ctypes.PyDLL).cuGetErrorName(status, byref(name))
    code = name.value.decode() if name.value else f"error {status}"
    return CudaError(f"{function} gave {code}", code)


def ignore_captures() -> None:
    """Let this thread query and allocate, for good, without invalidating another thread's graph capture."""
    call_with_gil("cuThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))


def device_handle(index: int) -> c_int:
    handle = c_int()
    call("cuDeviceGet", byref(handle), index)
    return handle


@functools.cache
def primary_context(index: int) -> c_void_p:
    """The context that torch uses on that GPU, retained for the life of the process."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), device_handle(index))
    return context


class InContext:
    """Makes the GPU's context current, which in a new thread none is, and ignores captures meanwhile."""

    __slots__ = ("_context", "_mode")

    def __init__(self, index: int) -> None:
        self._context, self._mode = primary_context(index), byref(c_int(_CAPTURE_MODE_RELAXED))

    def __enter__(self) -> None:
        call_with_gil("cuCtxPushCurrent_v2", self._context)
        _library(ctypes.PyDLL).cuThreadExchangeStreamCaptureMode(self._mode)

    def __exit__(self, *_: object) -> None:
        driver = _library(ctypes.PyDLL)
        driver.cuThreadExchangeStreamCaptureMode(self._mode)
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))


@contextlib.contextmanager
def on_gpu(device: torch.device | str) -> Iterator[int]:
    """`InContext` for a device that is yet to be checked. Yields its index."""
    _library(ctypes.CDLL)
    device = indexed(device)
    if device.type != "cuda":
        raise CudaError(f"{device} is not a CUDA device")
    with InContext(device.index):
        yield device.index


class DeviceMemory:
    """Memory from the driver itself, which has an IPC handle whichever allocator torch uses."""

    def __init__(self, size_bytes: int, device: torch.device | str) -> None:
        if size_bytes <= 0:
            raise ValueError(f"size_bytes must be positive, not {size_bytes}")
        address = c_uint64()
        with on_gpu(device) as index:
            call("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
        self.address, self.size_bytes = address.value, size_bytes
        self._free = weakref.finalize(self, _free, index, address)
        self._free.atexit = False

    def free(self) -> None:
        """Idempotent, and done on dropping it. Waits for all work queued on the GPU."""
        self._free()


def _free(index: int, address: c_uint64) -> None:
    # A context that has failed takes its memory with it.
    with contextlib.suppress(CudaError), InContext(index):
        call("cuMemFree_v2", address)


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream of top priority that nobody else has: torch deals its own out of a small shared pool."""
    stream, lowest, highest = c_void_p(), c_int(), c_int()
    with on_gpu(device):
        call("cuCtxGetStreamPriorityRange", byref(lowest), byref(highest))
        call("cuStreamCreateWithPriority", byref(stream), _STREAM_NON_BLOCKING, highest)
    return torch.cuda.ExternalStream(stream.value, device)  # type: ignore[no-untyped-call]


def pin(address: int, size_bytes: int, device: torch.device | str = "cuda") -> int:
    """Page-lock host memory, shared mappings included, and return the address at which kernels reach it."""
    mapped = c_uint64()
    with on_gpu(device):
        call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size_bytes), _REGISTER_PORTABLE_AND_MAPPED)
        call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), 0)
    return mapped.value


def unpin(address: int, device: torch.device | str = "cuda") -> None:
    """Undo `pin`, given the host address, before unmapping. Waits for all work queued on the GPU."""
    with on_gpu(device):
        call("cuMemHostUnregister", c_void_p(address))
