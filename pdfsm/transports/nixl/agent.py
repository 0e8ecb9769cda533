"""One NIXL agent with its memory. Every call may block, and only one thread at a time may make any."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import secrets
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from pdfsm.layout.plan import Indices
from pdfsm.transports.base import TransportError
from pdfsm.transports.memory import merged_regions

Operation: TypeAlias = Literal["READ", "WRITE"]
_OLDEST_VERSION = (1, 5, 2)
# How long NIXL's thread sleeps when no packet wakes it. Its Python wrapper fixes this at 0, which spins.
_IDLE_SLEEP_US = 100_000
# The native module can be initialised only once, and the import lock does not cover our way to load it.
_loading = threading.Lock()


class Memory(NamedTuple):
    regions: Sequence[tuple[int, int]]
    """An address and a size for each. They may overlap."""
    gpu: int | None


class Backend(NamedTuple):
    name: str
    params: Mapping[str, str]


def load() -> Any:
    with _loading:
        return _load()


@functools.cache
def _load() -> Any:
    """NIXL's native module, from the wheel for torch's CUDA. Its package would reset the host's logging."""
    majors = [torch.version.cuda.split(".")[0]] if torch.version.cuda else ["12", "13"]
    cure = f"pip install 'pdfsm[nixl]', or just 'nixl-cu{majors[0]}>={'.'.join(map(str, _OLDEST_VERSION))}'"
    package = next(filter(None, (importlib.util.find_spec(f"nixl_cu{major}") for major in majors)), None)
    if package is None:
        raise ImportError(f"transport='nixl' needs NIXL, which is not installed: {cure}")
    version = importlib.metadata.version(package.name)
    if tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_VERSION:
        raise ImportError(f"transport='nixl' needs a later NIXL than {version}: {cure}")
    name = f"{package.name}._bindings"
    try:
        if name not in sys.modules:
            spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
            if spec is None or spec.loader is None:
                raise ImportError(f"{name} is missing")
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
    except ImportError as error:
        raise ImportError(f"NIXL does not load ({error}): install what it lacks, or {cure}") from None
    return sys.modules[name]


class Agent:
    def __init__(self, backend: Backend, memory: Memory) -> None:
        self._nixl = nixl = load()
        # A peer refuses a name that it knows with another address.
        self.name, self._gpu = f"pdfsm-{secrets.token_hex(16)}", memory.gpu
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, _IDLE_SLEEP_US
        # No local variable names it, so that no traceback keeps it alive.
        self._native: Any = nixl.nixlAgent(self.name, config)
        try:
            self._start(backend)
            self._register(memory)
        except BaseException:
            self.destroy()
            raise

    def metadata(self) -> bytes:
        return bytes(self._native.getLocalMD())

    def add_peer(self, name: str, metadata: bytes) -> None:
        try:
            found = self._native.loadRemoteMD(metadata).decode()
        except Exception as error:
            raise TransportError(
                f"NIXL cannot reach the peer ({error}): give both sides devices on one network"
            ) from None
        if found != name:
            self.remove_peer(found)
            raise TransportError("the peer's NIXL metadata is another agent's")

    def remove_peer(self, name: str) -> None:
        """This stops no request."""
        try:
            self._native.invalidateRemoteMD(name)
        except self._nixl.nixlNotFoundError:  # NIXL removes a peer itself when it disconnects.
            return

    def prepare(
        self, operation: Operation, peer: str, peer_gpu: int | None, ours: Indices, theirs: Indices
    ) -> int:
        """The last two are from `rows`. NIXL refuses what lies outside either side's registered memory."""
        local, remote = (
            self._nixl.nixlXferDList(self._kind(gpu), table)
            for gpu, table in ((self._gpu, ours), (peer_gpu, theirs))
        )
        return int(self._native.createXferReq(getattr(self._nixl, f"NIXL_{operation}"), local, remote, peer))

    def post(self, request: int) -> bool:
        """Returns whether it is done. Between CPU processes of one machine, this call makes the copy."""
        return bool(self._native.postXferReq(request) == self._nixl.NIXL_SUCCESS)

    def is_done(self, request: int) -> bool:
        return bool(self._native.getXferStatus(request) == self._nixl.NIXL_SUCCESS)

    def release(self, request: int) -> None:
        """One that is under way goes on."""
        self._native.releaseXferReq(request)

    def destroy(self) -> None:
        """The only call that stops requests, this agent's and its peers'. It holds the GIL."""
        if self._native is not None:
            watch, self._native = weakref.ref(self._native), None
            if watch() is not None:
                raise TransportError("the NIXL agent is still in use, so it could not be destroyed")

    def _start(self, backend: Backend) -> None:
        if backend.name not in (present := self._native.getAvailPlugins()):
            raise TransportError(f"NIXL has no backend {backend.name!r}: choose one of {', '.join(present)}")
        try:
            self._native.createBackend(backend.name, dict(backend.params))
        except Exception as error:
            raise TransportError(
                f"NIXL's {backend.name} backend does not start with {dict(backend.params)} ({error}): its "
                "log says why. Check that the devices are up, and that UCX_TLS has a transport for them, "
                "and cuda_copy on a machine with a GPU"
            ) from None

    def _register(self, memory: Memory) -> None:
        regions = [(*region, memory.gpu or 0, "") for region in merged_regions(memory.regions)]
        try:
            self._native.registerMem(self._nixl.nixlRegDList(self._kind(memory.gpu), regions))
        except Exception as error:
            cure = (
                "raise the locked-memory limit (ulimit -l)"
                if memory.gpu is None
                else "UCX_TLS must allow cuda_copy, and a network card needs GPU-direct support"
            )
            size_bytes = sum(region[1] for region in regions)
            raise TransportError(f"NIXL cannot register {size_bytes} bytes ({error}): {cure}") from None

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG


def rows(addresses: Indices, lengths: Indices, gpu: int | None) -> Indices:
    """Descriptors, as NIXL takes them."""
    return np.stack([addresses, lengths, np.full_like(lengths, gpu or 0)], axis=1)
