"""What must be true inside one rank: after every step, whenever bytes land, and at rest."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

from pdfsm.check.fake.io import Call, FakeIO, Operation
from pdfsm.check.fake.memory import RINGS_BASE, Cells
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.record import Record
from pdfsm.layout import planner
from pdfsm.layout.ring import Ring
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.request import RecvRequest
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

    def started(self, record: Record, now: float) -> None:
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
        if isinstance(record, Transfer) and self.transfers.pop(record.number).holds():
            raise Violation(
                Property.HOLDS, f"a transfer is {record.state}, and holds {_list(record.holds())}"
            )
        self.observer.ended(record, now)

    def check(self, executor: CommandExecutor) -> None:
        manager = executor.manager
        for transfer in self.transfers.values():
            said = set(manager.driver.machines[transfer.SPEC].spec.states[transfer.state].holds)
            if transfer.holds() != said:
                problem = f"holds {_list(transfer.holds())}, and its spec says {_list(said)}"
                raise Violation(Property.HOLDS, f"a transfer in {transfer.state} {problem}")
        if isinstance(manager, RecvManager):
            self._check_accounts(manager)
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
        held = {
            "a request": manager.driver.voters,
            "votes": manager.driver.tally.entries,
            "a room": manager.collisions or (manager.rooms.by_number if manager.IS_SENDER else None),
            "a claim": any(peer.sessions for peer in manager.peers.values()),
            "a link": closed and manager.peers,
            "a watch": executor.watches,
            "a task": len(executor.tasks) > sum(isinstance(work, Call) for work in hung),
        }
        if manager.IS_SENDER:
            held["a remembered room"] = manager.rooms.parked or manager.rooms.endings
            held["a write"] = manager.writes.batches and not hung
        else:
            held["a room"] = held["a room"] or manager.routes.rooms
            held["a route"] = manager.routes.searches
            held["a peer's share"] = any(
                peer.transfers or peer.staged_bytes or peer.waiting for peer in manager.peers.values()
            )
            held["a transfer"] = self.transfers or any(
                job.number not in self.unfenced for job in manager.queue.copying
            )
        # What hangs is the transport's to end. Only a staged write that lost its slot to it waits along.
        stuck = {work.job for work in hung if isinstance(work, Operation)}
        links = {job.link for job in stuck if job is not None}
        held["a job"] = any(job.link not in links for job in executor.running)
        remotes = {*executor.remotes.values(), *(other for _, other in executor.running.values())}
        in_use = sum(getattr(each, "connection", None) is not None for each in remotes)
        held["a connection"] = io.connections - io.unclosed > in_use + _count(hung, "disconnect") or any(
            each.link not in manager.peers for each in executor.remotes.values()
        )
        registered = 0 if closed else len(executor.registrations)
        fences = io.unfenced + _count(hung, "fence")
        held["a registration"] = sum("/" in name for name in io.open) > registered + fences
        return [what for what, there in held.items() if there]

    def _check_accounts(self, manager: RecvManager) -> None:
        """What the requests, peers and rings have counted is what the transfers hold."""
        transfers = self.transfers.values()
        parts = Counter([part.session.source.in_flight for each in transfers for part in each.segments])
        holds = Counter([session.source.in_flight for each in transfers for session in each.page_holds or ()])
        live = [each.in_flight for each in manager.driver.voters.values() if isinstance(each, RecvRequest)]
        for in_flight in (*live, *parts):
            if (in_flight.transfers, in_flight.page_holds) != (parts[in_flight], holds[in_flight]):
                raise Violation(
                    Property.HOLDS, "a request miscounts its transfers, or those that hold its pages"
                )
        for peer in manager.peers.values():
            slots = [each for each in transfers if each.peer is peer and each.offset is not None]
            if peer.staged_bytes != sum([each.size_bytes for each in slots if each.number in peer.transfers]):
                raise Violation(Property.HOLDS, "a peer's share of the ring is not what its transfers hold")
        for buffer in manager.queue.buffers.values():
            if buffer.ring is not None:
                mine = [each for each in transfers if each.buffer is buffer]
                _check_ring(buffer.ring, [(each.offset, each.size_bytes) for each in mine], "transfers")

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
            elif session.source.in_flight.unsafe:
                return {address for address, _ in cells}
        return pages

    def _gathered_into(self, executor: CommandExecutor, number: int) -> set[int]:
        """Two receivers may number their transfers alike."""
        held: set[int] = set()
        for job, (handle, _) in executor.running.items():
            write: Any = handle
            if job.number == number and getattr(write, "_offset", None) is not None:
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


def _list(names: set[str]) -> str:
    return " and ".join(sorted(names)) or "nothing"
