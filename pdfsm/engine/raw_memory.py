"""For an engine that gives addresses in place of tensors."""

from __future__ import annotations

import ctypes

import torch

from pdfsm.kernels import cuda_driver
from pdfsm.kernels.raw_memory import tensor_at

_POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL, _MEMORY_TYPE_DEVICE = 2, 9, 2


def bytes_at(address: int, size_bytes: int) -> torch.Tensor:
    """A uint8 tensor on whichever device has that memory. The engine keeps it alive."""
    return tensor_at(address, size_bytes, _device_of(address))


def _device_of(address: int) -> torch.device:
    """Asks the driver, since an engine may name a GPU for a pool on the CPU."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return torch.device("cpu")
    kind, ordinal = ctypes.c_uint(), ctypes.c_int()
    questions = (ctypes.c_int * 2)(_POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL)
    answers = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(ordinal))
    # Unlike its singular form, this call succeeds for memory that the driver does not know.
    with cuda_driver.on_gpu("cuda"):
        cuda_driver.call("cuPointerGetAttributes", 2, questions, answers, ctypes.c_uint64(address))
    return torch.device("cuda", ordinal.value) if kind.value == _MEMORY_TYPE_DEVICE else torch.device("cpu")
