"""The methods of Mooncake's C++ engine that RDMA needs, and that its Python class lacks or wraps badly."""

from __future__ import annotations

import ctypes
import functools
from types import ModuleType
from typing import Any

from pdfsm.transport.base import TransportError

_CLASS = "8mooncake14TransferEngine"
_UNDER_WAY = (0, 1, 5)  # WAITING, PENDING, and TIMEOUT, which ends nothing.


class _Record(ctypes.Structure):
    """Room for a `Status` or a `TransferStatus`, which both start with their code."""

    _fields_ = (("code", ctypes.c_uint16), ("rest", ctypes.c_size_t * 15))


class Native:
    """Each method takes the Python engine."""

    def __init__(self, module: ModuleType) -> None:
        # A call through the first keeps the GIL, and one through the second releases it.
        quick, slow = ctypes.PyDLL(module.__file__), ctypes.CDLL(module.__file__)
        try:
            self._pointer = module.TransferEngine.get_engine_ptr
            self._count_cards = quick[f"_ZNK{_CLASS}11numContextsEv"]
            self._status = quick[f"_ZN{_CLASS}22getBatchTransferStatusEmRNS_9Transport14TransferStatusE"]
            self._free = slow[f"_ZN{_CLASS}10freeEngineEv"]
        except AttributeError as error:
            raise TransportError(
                f"this Mooncake build lacks what RDMA needs ({error}): install 0.3.13.post1 or 0.3.14"
            ) from None
        self._status.restype = _Record

    def count_cards(self, engine: Any) -> int:
        return int(self._count_cards(self._this(engine)))

    def is_under_way(self, engine: Any, batch: int) -> bool:
        """Python's calls either spin until a batch ends, or look only at its first run."""
        status = _Record()
        self._status(self._this(engine), ctypes.c_uint64(batch), ctypes.byref(status))
        return status.code in _UNDER_WAY

    def free(self, engine: Any) -> None:
        """What the destructor does, but without the GIL. The Python object must not be used again."""
        # Its destructor would call into the freed engine, so the empty shell is kept for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        self._free(self._this(engine))

    def _this(self, engine: Any) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._pointer(engine))


bind = functools.cache(Native)
