"""What must be true inside one rank: after every step, whenever bytes land, and at rest."""

from __future__ import annotations

import itertools
from typing import Any

from pdfsm.check.fake.holds import Holds
from pdfsm.check.fake.io import Call, FakeIO, Operation
from pdfsm.check.fake.memory import RINGS_BASE, Cells
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.record import Record
from pdfsm.layout import planner
from pdfsm.layout.ring import Ring
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.transfer import Transfer
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.transports.staging import StagedTransport


class Invariants(Observer):
    def __init__(self, io: FakeIO, observer: Observer | None) -> None:
        self.io, self.observer = io, observer or Observer()
        self.transfers: dict[int, Transfer] = {}
        """The live ones, by number."""
        self.unfenced: set[int] = set()
        """Those that a failed fence ended. They may land anywhere but in the host's pages."""
        self.records: dict[Any, None] = {}
        """All that are live."""
        self._ended: list[Record] = []

    def started(self, record: Record, now: float) -> None:
        self.records[record] = None
        if isinstance(record, Transfer):
            self.transfers[record.number] = record
        self.observer.started(record, now)

    def fired(self, record: Record, signal: str, source: str, now: float) -> None:
        if isinstance(record, Transfer) and signal in ("unfenced", "fence_overdue"):
            self.unfenced.add(record.number)
        self.observer.fired(record, signal, source, now)

    def voted(self, record: Record, signal: str, now: float) -> None:
        self.observer.voted(record, signal, now)

    def ended(self, record: Record, now: float) -> None:
        del self.records[record]
        self._ended.append(record)
        if isinstance(record, Transfer):
            del self.transfers[record.number]
        self.observer.ended(record, now)

    def check(self, executor: CommandExecutor) -> None:
        manager, holds = executor.manager, Holds(executor, self.records)
        ended, self._ended = self._ended, []
        for record in (*ended, *self.records):
            holds.check(record)
        if isinstance(manager, RecvManager):
            for buffer in manager.queue.buffers.values():
                if buffer.ring is not None:
                    mine = [each for each in self.transfers.values() if each.buffer is buffer]
                    _check_ring(buffer.ring, [(each.offset, each.size_bytes) for each in mine], "transfers")
        for transport in executor.transports.values():
            if isinstance(transport, StagedTransport) and manager.IS_SENDER:
                writes = _staged_writes(executor, transport)
                _check_ring(transport.ring, [(each._offset, each._size_bytes) for each in writes], "writes")

    def check_landing(self, executor: CommandExecutor, number: int, cells: Cells, writer: str) -> None:
        if number in self.unfenced:
            return
        if executor.manager.IS_SENDER:
            held: range | set[int] = self._gathered_into(executor, number)
        else:
            held = self._held_by(number, cells)
        if any(address not in held for address, _ in cells):
            place = "a slot" if cells[0][0] >= RINGS_BASE else "pages"
            raise Violation(Property.HANDS_OFF, f"{writer} lands in {place} that its transfer does not hold")

    def leftovers(self, executor: CommandExecutor) -> list[str]:
        manager: Any = executor.manager
        io, closed = self.io, manager.ctx.closed
        hung = [work for work in io.pending if work.hung]
        held: dict[str, object] = {
            "a request": manager.driver.voters,
            "votes": manager.driver.tally.entries,
            "a room": manager.collisions or (manager.rooms.by_number if manager.IS_SENDER else None),
            "a claim": any(peer.sessions for peer in manager.peers.values()),
            "a link": closed and manager.peers,
            "a watch": executor.watches,
            "a task": len(executor.tasks) > sum(isinstance(work, Call) for work in hung),
        }
        if manager.IS_SENDER:
            held["a remembered room"] = manager.rooms.parked or manager.rooms.endings or manager.rooms.doubts
        else:
            held["a room"] = held["a room"] or manager.senders.rooms
            held["a route"] = manager.routes.searches or manager.routes.pending
            held["a peer's share"] = any(peer.transfers or peer.waiting for peer in manager.peers.values())
        # What hangs is the transport's to end. Only a staged write that lost its slot to it waits along.
        links = {work.job.link for work in hung if isinstance(work, Operation) and work.job is not None}
        held["a job"] = any(job.link not in links for job in executor.running)
        lasting = {"peer", "recv_buffer", "connection", *["send_transfer"] * bool(hung)}
        held |= {f"a {each.SPEC} in {each.state}": True for each in self.records if each.SPEC not in lasting}
        remotes: Any = executor.remotes
        held["a connection"] = io.connections - io.unclosed > len(remotes) + _count(
            hung, "disconnect"
        ) or any(each.link not in manager.peers and each.link not in links for each in remotes)
        registered = 0 if closed else len(executor.registrations)
        fences = io.unfenced + _count(hung, "fence")
        held["a registration"] = sum("/" in name for name in io.open) > registered + fences
        return [what for what, there in held.items() if there]

    def _held_by(self, number: int, cells: Cells) -> range | set[int]:
        transfer = self.transfers.get(number)
        if transfer is None:
            return set()
        if cells and cells[0][0] >= RINGS_BASE:
            start = cells[0][0] // RINGS_BASE * RINGS_BASE + (transfer.offset or 0)
            return range(start, start + (0 if transfer.offset is None else transfer.size_bytes))
        pages: set[int] = set()
        for each in transfer.segments:
            session, wanted = each.session, each.session.source.range
            if wanted is not None and session in (transfer.page_holds or ()):
                plan = planner.plan(session.mappings, each.slices, 0, wanted.memory)
                pages.update(dst for _, dst in self.io.memory.moves(plan))
            elif session.request.unsafe_cause:
                return {address for address, _ in cells}
        return pages

    def _gathered_into(self, executor: CommandExecutor, number: int) -> set[int]:
        """Two receivers may number their transfers alike."""
        held: set[int] = set()
        for job, (handle, _) in executor.running.items():
            write: Any = handle
            if getattr(job.owner, "number", None) == number and getattr(write, "_offset", None) is not None:
                start = write.connection.transport.memory.copy_address + write._offset
                held.update(range(start, start + write._size_bytes, self.io.memory.cell_bytes))
        return held


def _staged_writes(executor: CommandExecutor, transport: StagedTransport) -> list[Any]:
    handles = [handle for handle, _ in executor.running.values()]
    return [each for each in handles if getattr(each, "_transport", None) is transport]


def _check_ring(ring: Ring, slots: list[tuple[int | None, int]], holders: str) -> None:
    taken = sorted((at, min(at + size + -size % 64, ring.size_bytes)) for at, size in slots if at is not None)
    if any(stop > start for (_, stop), (start, _) in itertools.pairwise(taken)):
        raise Violation(Property.HOLDS, f"two {holders} hold the same slot")
    held_bytes = sum(stop - start for start, stop in taken)
    if ring.used_bytes != held_bytes:
        broken = Property.NO_LEAK if ring.used_bytes > held_bytes else Property.HOLDS
        raise Violation(
            broken, f"{ring.used_bytes} bytes of a ring are in use, and {holders} hold {held_bytes}"
        )


def _count(works: list[Any], kind: str) -> int:
    return sum(work.kind == kind for work in works)
