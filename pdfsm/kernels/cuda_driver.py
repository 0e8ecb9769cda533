"""The few CUDA driver calls that torch does not offer. Each releases the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

from pdfsm.kernels.raw_memory import indexed

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_STREAM_NON_BLOCKING = 0x1


class CudaError(RuntimeError):
    """A driver call failed. `code` is the driver's name for the error."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def _library() -> ctypes.CDLL:
    if not torch.cuda.is_available():
        raise CudaError("this process sees no CUDA device")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CudaError(f"the CUDA driver did not load: {error}") from None


def call(function: str, *arguments: object) -> None:
    """Call the driver. Anything wider than an int must be passed as its ctypes type."""
    status = getattr(_library(), function)(*arguments)
    if status:
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(name))
        code = name.value.decode() if name.value else f"error {status}"
        raise CudaError(f"{function} gave {code}", code)


def card(index: int) -> c_int:
    handle = c_int()
    call("cuDeviceGet", byref(handle), index)
    return handle


@functools.cache
def primary_context(index: int) -> c_void_p:
    """The context that torch uses on that card, retained for the life of the process."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), card(index))
    return context


@contextlib.contextmanager
def on_card(device: torch.device | str) -> Iterator[int]:
    """Make the card's context current, which in a new thread none is. Yields the card's index."""
    _library()
    device = indexed(device)
    if device.type != "cuda":
        raise CudaError(f"{device} is not a CUDA device")
    call("cuCtxPushCurrent_v2", primary_context(device.index))
    try:
        yield device.index
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream of top priority that nobody else has: torch deals its own out of a small shared pool."""
    stream, lowest, highest = c_void_p(), c_int(), c_int()
    with on_card(device):
        call("cuCtxGetStreamPriorityRange", byref(lowest), byref(highest))
        call("cuStreamCreateWithPriority", byref(stream), _STREAM_NON_BLOCKING, highest)
    return torch.cuda.ExternalStream(stream.value, device)  # type: ignore[no-untyped-call]


def pin(address: int, size_bytes: int, device: torch.device | str = "cuda") -> int:
    """Page-lock host memory, shared mappings included, and return the address at which kernels reach it."""
    mapped = c_uint64()
    with on_card(device):
        call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size_bytes), _REGISTER_PORTABLE_AND_MAPPED)
        call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), 0)
    return mapped.value


def unpin(address: int, device: torch.device | str = "cuda") -> None:
    """Undo `pin`, given the host address, before unmapping. Waits for all work queued on the card."""
    with on_card(device):
        call("cuMemHostUnregister", c_void_p(address))
