"""The transport between machines: staged through rings, or directly into the receiver's pages."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from pdfsm._config import Config
from pdfsm.layout import planner
from pdfsm.layout.plan import descriptors
from pdfsm.protocol.commands import Write
from pdfsm.layout.ring import Ring
from pdfsm.transport.base import Progress
from pdfsm.transport.memory import Block, Copier, TransportError
from pdfsm.transport.mooncake_engine import Engine
from pdfsm.wire.messages import Path, Register

_Descriptor = tuple[int, int, int]
_MAX_OUTSTANDING = 256
_RDMA_BATCH = 1024
# From this length on, a run costs less as a descriptor of its own than as part of a gather.
_MIN_UNSTAGED_RUN_BYTES = 512 << 10


class MooncakeTransport:
    def __init__(self, config: Config, host: str, copier: Copier, cache: Sequence[tuple[int, int]]) -> None:
        self.config, self.host, self.copier, self.cache = config, host, copier, cache
        self.rdma = config.rdma_device is not None
        self._lock = threading.Lock()
        self._slots = Ring(config.staging_bytes)
        self._ring: Block | None = None

    def open_landing(self, direct: bool) -> _Landing:
        return _Landing(self, direct)

    def open_writer(self, landing: Register) -> _Writer:
        return _Writer(self, landing)

    def new_ring(self) -> Block:
        """A network card reads device memory; TCP needs it in pinned host memory."""
        return Block.private(self.config.staging_bytes, self.copier.device, on_device=self.rdma)

    def sending_ring(self) -> Block:
        with self._lock:
            self._ring = self._ring or self.new_ring()
            return self._ring

    def take(self, size_bytes: int) -> int | None:
        with self._lock:
            return self._slots.take(size_bytes)

    def give_back(self, offset: int) -> None:
        with self._lock:
            self._slots.give_back(offset)


class _Landing:
    def __init__(self, transport: MooncakeTransport, direct: bool) -> None:
        self.ring = None if direct else transport.new_ring()
        base, size_bytes = (self.ring.address, transport.config.staging_bytes) if self.ring else (0, 0)
        self._engine = Engine(transport.host, transport.config.rdma_device, receives=True)
        self.register = Register(Path.DIRECT if direct else Path.STAGED, self._engine.name, base, size_bytes)
        try:
            self._engine.register(transport.cache if direct else [(base, size_bytes)])
        except TransportError:
            self.destroy()
            raise

    def destroy(self) -> None:
        self._engine.destroy()


class _Writer:
    """Each has an engine of its own, because first contact with a frozen peer blocks a whole engine."""

    def __init__(self, transport: MooncakeTransport, landing: Register) -> None:
        self._transport, self._target = transport, landing.name
        self._direct = landing.path is Path.DIRECT
        self._slots: set[int] = set()
        self._sources: dict[Write, None] = {}
        """A failed write may read on until the engine is gone, so its source stays allocated."""
        self._engine = Engine(transport.host, transport.config.rdma_device)
        if transport.rdma:  # TCP sources need no registration, and so stay out of a stranger's reach.
            try:
                ring = (
                    None
                    if self._direct
                    else (transport.sending_ring().address, transport.config.staging_bytes)
                )
                self._engine.register([ring] if ring else transport.cache)
            except TransportError:
                self.close()
                raise

    def start(self, write: Write) -> Progress | None:
        if write.destination is not None and self._direct:
            plan = planner.plan(write.parts, write.cuts, write.source, write.destination)
            return self._submit(write, zip(*(column.tolist() for column in descriptors(plan)), strict=True))
        if runs := self._long_runs(write):
            return self._submit(write, runs)
        transport, ring = self._transport, self._transport.sending_ring()
        offset = transport.take(write.size_bytes)
        if offset is None:
            return None
        self._slots.add(offset)

        def give_back() -> None:
            self._slots.remove(offset)
            transport.give_back(offset)

        transport.copier.copy(planner.plan(write.parts, write.cuts, write.source, ring.copy_address + offset))
        runs, source = [], ring.address + offset
        for address, size_bytes in write.spans:
            runs.append((source, address, size_bytes))
            source += size_bytes
        return self._submit(write, runs, give_back)

    def close(self) -> None:
        self._engine.destroy()
        self._sources.clear()
        while self._slots:
            self._transport.give_back(self._slots.pop())

    def _long_runs(self, write: Write) -> list[_Descriptor]:
        """The write without a gather, if its source is contiguous enough and needs no registration."""
        if (
            self._transport.rdma
            or self._transport.copier.device.type != "cpu"
            or len(write.spans) != len(write.cuts)
        ):
            return []
        runs: list[_Descriptor] = []
        for cut, (address, size_bytes) in zip(write.cuts, write.spans, strict=True):
            if size_bytes < _MIN_UNSTAGED_RUN_BYTES * (cut.last - cut.first):
                return []
            columns = descriptors(planner.plan(write.parts, [cut], write.source, address))
            if len(columns[0]) * _MIN_UNSTAGED_RUN_BYTES > size_bytes:
                return []
            runs += zip(*(column.tolist() for column in columns), strict=True)
        return runs

    def _submit(
        self, write: Write, runs: Iterable[_Descriptor], landed: Callable[[], None] | None = None
    ) -> Progress:
        """On TCP the blocking calls spin a core and cannot be given up, so we submit and look back later."""
        waiting, submitted = deque(runs), deque[int]()
        self._sources[write] = None

        def advance() -> bool:
            native = self._engine.native
            while submitted and (status := native.transfer_check_status(submitted[0])):
                submitted.popleft()
                if status < 0:
                    raise TransportError(f"Mooncake's write to {self._target} failed")
            while waiting and len(submitted) < _MAX_OUTSTANDING:
                write.clean = False
                if self._transport.rdma and len(waiting) > 1:
                    batch = [waiting.popleft() for _ in range(min(len(waiting), _RDMA_BATCH))]
                    if native.batch_transfer_sync_write(self._target, *map(list, zip(*batch, strict=True))):
                        raise TransportError(f"Mooncake's write to {self._target} failed")
                elif (number := native.transfer_submit_write(self._target, *waiting.popleft())) in (
                    0,
                    (1 << 64) - 1,
                ):
                    raise TransportError(f"Mooncake cannot reach {self._target}")
                else:
                    submitted.append(number)
            if submitted:
                return False
            del self._sources[write]
            if landed is not None:
                landed()
            return True

        return advance
