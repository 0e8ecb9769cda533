"""The methods of Mooncake's C++ engine that RDMA needs, and that its Python class lacks or wraps badly."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from pdfsm.transport.base import TransportError

_CLASS = "8mooncake14TransferEngine"
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_SEARCHED_WORDS = 64
_UNDER_WAY = (0, 1, 5)  # WAITING, PENDING, and TIMEOUT, which ends nothing.


class _Record(ctypes.Structure):
    """Room for a `Status` or a `TransferStatus`, which both start with their code."""

    _fields_ = (("code", ctypes.c_uint16), ("rest", ctypes.c_size_t * 15))


class _String(ctypes.Structure):
    """A `std::string` that is only read."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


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
            self._transport = quick[f"_ZN{_CLASS}12getTransportE{_STRING}"]
            self._delete_endpoint = slow[f"_ZN8mooncake11RdmaContext14deleteEndpointE{_STRING}"]
        except AttributeError as error:
            raise TransportError(
                f"this Mooncake build lacks what RDMA needs ({error}): install 0.3.13.post1 or 0.3.14"
            ) from None
        self._status.restype, self._transport.restype = _Record, ctypes.c_void_p

    def count_cards(self, engine: Any) -> int:
        return int(self._count_cards(self._this(engine)))

    def is_under_way(self, engine: Any, batch: int) -> bool:
        """Python's calls either spin until a batch ends, or look only at its first run."""
        status = _Record()
        self._status(self._this(engine), ctypes.c_uint64(batch), ctypes.byref(status))
        return status.code in _UNDER_WAY

    def free_queue_pairs(self, engine: Any, peer_cards: Iterable[str]) -> None:
        """Each is named as `host:port@card`. The engine destroys them within a second or two."""
        for card, peer_card in itertools.product(self._cards(engine), peer_cards):
            self._delete_endpoint(ctypes.c_void_p(card), _string(peer_card))

    def free(self, engine: Any) -> None:
        """What the destructor does, but without the GIL. The Python object must not be used again."""
        # Its destructor would call into the freed engine, so the empty shell is kept for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        self._free(self._this(engine))

    def _cards(self, engine: Any) -> list[int]:
        """No method returns them. They are a vector of shared pointers, and each points back to its owner."""
        transport, count = self._transport(self._this(engine), _string("rdma")), self.count_cards(engine)
        for start, stop in itertools.pairwise(_words(transport or 0, _SEARCHED_WORDS)):
            cards = _words(start, 2 * count)[::2] if stop - start == 16 * count else []
            if cards and all(transport in _words(card, 8) for card in cards):
                return cards
        return []

    def _this(self, engine: Any) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._pointer(engine))


def _string(text: str) -> object:
    return ctypes.byref(_String(data := text.encode(), len(data)))


def _words(address: int, count: int) -> list[int]:
    """Read through the kernel, so that a wrong address gives nothing instead of a crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return list(struct.unpack(f"{count}Q", os.pread(memory.fileno(), 8 * count, address)))
    except (OSError, OverflowError, struct.error):
        return []


bind = functools.cache(Native)
