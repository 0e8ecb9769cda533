"""How an engine is called on RDMA. Its Python class lacks or wraps badly some methods of the C++ engine.

Those are private, so they are used only on the builds with which they have run in `tools/run rdma`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import logging
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pdfsm.transports.base import Status

_log = logging.getLogger("pdfsm")
TESTED_VERSIONS, _TESTED_MACHINE = ("0.3.13.post1", "0.3.14"), "x86_64"
UNTESTED_COST = (
    "short runs are slower, a fence holds the GIL for seconds, and departed peers' queue pairs stay allocated"
)
_CLASS = "8mooncake14TransferEngine"
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_SEARCHED_WORDS = 64
_UNDER_WAY = (0, 1, 5)  # WAITING, PENDING, and TIMEOUT, which ends nothing.


def untested_build(module: ModuleType, wheels: Sequence[str]) -> str:
    """Names the build, unless it is a tested one."""
    package, found = Path(module.__file__ or "").parent.resolve(), []
    for name in wheels:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            wheel = importlib.metadata.distribution(name)
            if Path(str(wheel.locate_file("mooncake"))).resolve() == package:
                found.append(wheel.version)
    machine = os.uname().machine
    if len(found) == 1 and found[0] in TESTED_VERSIONS and machine == _TESTED_MACHINE:
        return ""
    return f"Mooncake {' over '.join(found) or 'from source'} on {machine}"


@functools.cache
def bind(module: ModuleType, wheels: Sequence[str]) -> Calls:
    if not (build := untested_build(module, wheels)):
        return _PrivateCalls(module)
    _log.warning(
        "RDMA is not tested with %s, so pdfsm keeps to its public calls: %s. The wheels %s are tested, on %s",
        build, UNTESTED_COST, " and ".join(TESTED_VERSIONS), _TESTED_MACHINE,
    )  # fmt: skip
    return Calls()


class Calls:
    """Through the Python class alone, which can poll only a single run. Each method takes the engine."""

    runs_per_batch, batches_per_poll, batches_per_write = 1, 256, 1024

    def submit(self, engine: Any, target: str, runs: Sequence[list[int]]) -> int:
        """`runs` are the sources, the destinations and the sizes."""
        return int(engine.transfer_submit_write(target, *[column[0] for column in runs]))

    def outcome(self, engine: Any, batch: int) -> Status:
        """Once it is not pending, the batch is freed."""
        code = engine.transfer_check_status(batch)
        return "done" if code == 1 else "in_doubt" if code == -1 else "pending"

    def free_queue_pairs(self, engine: Any, peer_cards: Iterable[str]) -> None:
        """Each is named as `host:port@card`. The engine destroys them within a second or two."""

    def disconnect_all(self, engine: Any) -> None:
        """Resets every queue pair."""

    def free(self, engine: Any) -> None:
        """Before the last reference is dropped. The engine must not be used again."""


class _Record(ctypes.Structure):
    """Room for a `Status` or a `TransferStatus`, which both start with their code."""

    _fields_ = (("code", ctypes.c_uint16), ("rest", ctypes.c_size_t * 15))


class _String(ctypes.Structure):
    """A `std::string` that is only read."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


class _PrivateCalls(Calls):
    # A poll submits one batch at most, since it often runs on the scheduler's thread.
    runs_per_batch, batches_per_poll, batches_per_write = 4096, 1, 4

    def __init__(self, module: ModuleType) -> None:
        # A call through the first keeps the GIL, and one through the second releases it.
        quick, slow = ctypes.PyDLL(module.__file__), ctypes.CDLL(module.__file__)
        self._pointer = module.TransferEngine.get_engine_ptr
        self._count_cards = quick[f"_ZNK{_CLASS}11numContextsEv"]
        self._status = quick[f"_ZN{_CLASS}22getBatchTransferStatusEmRNS_9Transport14TransferStatusE"]
        self._free = slow[f"_ZN{_CLASS}10freeEngineEv"]
        self._transport = quick[f"_ZN{_CLASS}12getTransportE{_STRING}"]
        self._delete_endpoint = slow[f"_ZN8mooncake11RdmaContext14deleteEndpointE{_STRING}"]
        self._disconnect_all = slow["_ZN8mooncake11RdmaContext22disconnectAllEndpointsEv"]
        self._status.restype, self._transport.restype = _Record, ctypes.c_void_p
        self._has_missed = False

    def submit(self, engine: Any, target: str, runs: Sequence[list[int]]) -> int:
        return int(engine.batch_transfer_async_write(target, *runs))

    def outcome(self, engine: Any, batch: int) -> Status:
        """Python's calls either spin until a batch ends, or look only at its first run."""
        status = _Record()
        self._status(self._this(engine), ctypes.c_uint64(batch), ctypes.byref(status))
        if status.code in _UNDER_WAY:
            return "pending"
        return "in_doubt" if engine.get_batch_transfer_status([batch]) else "done"

    def free_queue_pairs(self, engine: Any, peer_cards: Iterable[str]) -> None:
        for card, peer_card in itertools.product(self._cards(engine), peer_cards):
            self._delete_endpoint(ctypes.c_void_p(card), _string(peer_card))

    def disconnect_all(self, engine: Any) -> None:
        for card in self._cards(engine):
            self._disconnect_all(ctypes.c_void_p(card))

    def free(self, engine: Any) -> None:
        """What the destructor does, but without the GIL."""
        # Its destructor would call into the freed engine, so the empty shell is kept for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        self._free(self._this(engine))

    def _cards(self, engine: Any) -> list[int]:
        """No method returns them. They are a vector of shared pointers, and each points back to its owner."""
        this = self._this(engine)
        transport, count = self._transport(this, _string("rdma")), self._count_cards(this)
        for start, stop in itertools.pairwise(_words(transport or 0, _SEARCHED_WORDS)):
            cards = _words(start, 2 * count)[::2] if stop - start == 16 * count else []
            if cards and all(transport in _words(card, 8) for card in cards):
                return cards
        if not self._has_missed:
            self._has_missed = True
            _log.warning(
                "Mooncake's cards were not found through /proc/self/mem, so queue pairs that are no longer "
                "needed stay allocated. Check that this process may read that file"
            )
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
