"""One process: a production node, its host, and the commands that its threads have not finished."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import attrs

from pdfsm._config import Config
from pdfsm.check import memory
from pdfsm.check.host import SERVER, Host, Stream
from pdfsm.check.memory import RING_BYTES, RINGS_BASE, Cells, Pool
from pdfsm.check.properties import Property, Violation
from pdfsm.check.scenarios import Scenario
from pdfsm.embedding.bridge import EncoderNode, PrefillNode
from pdfsm.fsm.agreement import Vote
from pdfsm.fsm.machine import Machine
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Copy, DestroyInlet, HangUp, LookUp, Opened, OpenInlet, Post, Watch, Write
from pdfsm.protocol.receiver import ReceiverNode
from pdfsm.protocol.sender import SenderNode
from pdfsm.wire.messages import Card, Path, Register
from pdfsm.wire.routes import NoRoute, RouteTable

_NODES = {"kv": (ReceiverNode, SenderNode), "embedding": (PrefillNode, EncoderNode)}


class Store(NamedTuple):
    """Bytes for another rank's memory. If `late`, they land at any time, until their inlet is destroyed."""

    to: int
    inlet: str
    cells: Cells
    late: bool


@attrs.define(eq=False)
class Job:
    command: Any
    cells: Cells = ()
    """What a write would store, were it carried out the moment it was asked for."""
    given_up: bool = False


class Rank:
    def __init__(
        self, scenario: Scenario, machines: Mapping[str, Machine], index: int, start: int = 0
    ) -> None:
        is_sender = index < scenario.senders
        rank, ranks = (
            (index, scenario.senders) if is_sender else (index - scenario.senders, scenario.receivers)
        )
        pool = Pool(scenario, rank, ranks)
        card = Card(
            group=10 * start + 1 + is_sender,
            rank=rank,
            ranks=ranks,
            address=("rank", 1 + index),
            machine="here",
            paths=dict.fromkeys(scenario.paths, ""),
            staging_bytes=RING_BYTES,
            verify=scenario.verify,
            layout=pool.layout,
            bases=pool.bases,
        )
        seed = 10_000 * start + 1000 * (1 + index)
        self.node: Any = _NODES[scenario.cargo][is_sender](
            card, Config(staging_bytes=RING_BYTES), machines, seed
        )
        self.host, self.index, self.start = Host(self.node, pool), index, start
        self.jobs: list[Job] = []
        self.inlets: list[str] = []
        self.inlets_opened = 0
        self.alive, self.in_group = True, ranks > 1
        self.outputs: list[Any] = []

    def run(self, method: str, *arguments: Any) -> tuple[Rank, list[Any]]:
        """Returns the rank that follows, and its posts, stores and events."""
        successor = getattr(self, method)(*arguments) or self
        self._flush()
        if (
            self.node.SIDE not in self.host.scenario.late_polls
            and not self.in_group
            and self.node.driver.votes
        ):
            self.poll()
            self._flush()
        self.jobs = [job for job in self.jobs if not (isinstance(job.command, Watch) and job.command.over)]
        events, self.node.driver.events = self.node.driver.events, []
        outputs, self.outputs = self.outputs + [self.host.take(event) for event in events], []
        return successor, outputs

    def _flush(self) -> None:
        for command in self.node.flush():
            self._accept(command)

    def _accept(self, command: Any) -> None:
        if isinstance(command, Post):
            self.outputs.append(command)
        elif not isinstance(command, HangUp):
            self.jobs.append(Job(command, self._read(command) if isinstance(command, Write) else ()))
        else:
            for job in self.jobs:
                if isinstance(job.command, Write) and job.command.link == command.link and not job.given_up:
                    self._store(job, memory.junk(job.cells), late=True)
                    job.given_up = True

    # The host's steps.

    def call(self, request_id: str) -> None:
        self.host.call(request_id)

    def abort(self, request_id: str) -> None:
        self.node.signal(self.host.scripts[request_id].request, "abort", "")

    def poll(self) -> None:
        while self.node.driver.votes:
            self.node.driver.count([self.node.driver.take_ballot()])

    def ballot(self, held_back: int) -> tuple[Vote, ...]:
        """As it was taken before the last few votes were cast."""
        driver = self.node.driver
        split = len(driver.votes) - held_back
        later, urgent, driver.votes = driver.votes[split:], driver.urgent, driver.votes[:split]
        ballot = tuple(driver.take_ballot())
        driver.votes, driver.urgent = later, urgent and bool(later)
        return ballot

    def count(self, held_back: int, ballots: tuple[tuple[Vote, ...], ...]) -> None:
        self.ballot(held_back)
        self.node.driver.count(ballots)

    def gather(self, cells: Cells) -> None:
        assert self.host.gathers is not None
        self.host.store(cells, "the gather")
        while self.host.gathers:
            self.node.signal(self.host.gathers.pop(0), "gathered")

    def leave_group(self) -> None:
        self.in_group = False
        self.node.leave_group("its group failed")

    def close(self) -> None:
        if not self.in_group:
            self.poll()
        self.in_group = False
        for progress in self.host.scripts.values():
            progress.ended |= not progress.calls_made
        self.node.close()

    def restart(self) -> Rank:
        """The new process serves the requests that the old one had not seen."""
        for job in self.jobs:
            if isinstance(job.command, Write) and not job.given_up:
                self._store(job, memory.junk(job.cells), late=True)
        successor = Rank(self.host.scenario, self.node.driver.machines, self.index, self.start + 1)
        for request_id, progress in self.host.scripts.items():
            successor.host.scripts[request_id].ended = progress.ended or bool(progress.calls_made)
        return successor

    def crash(self) -> Rank:
        successor = self.restart()
        successor.alive = successor.in_group = False
        for progress in successor.host.scripts.values():
            progress.ended = True
        return successor

    # The steps of the network and the clock.

    def link_up(self, table: RouteTable) -> None:
        self.node.tables[SERVER] = table
        self.node.dial(table.groups[0])

    def deliver(self, parcel: Any) -> None:
        self.node.deliver(parcel.post.envelope, parcel.post.frame)

    def disconnected(self, link: int) -> None:
        self.node.disconnected(link)

    def land(self, store: Store) -> None:
        if store.inlet in self.inlets:
            self.host.store(store.cells, "a late write" if store.late else "a write")

    def ring(self, index: int) -> None:
        record, clock = self.clocks()[index]
        if clock == "unclaimed" and self.host.scenario.every_ending_is_told:
            raise Violation(
                Property.TOLD_AT_ONCE,
                f"{record.id} waits until claim_timeout_s, though its partner has ended",
            )
        self.node.driver.ring(record, clock)

    # The steps of the threads.

    def finish(self, index: int, outcome: Any, *found: Any) -> None:
        job = self.jobs.pop(index)
        match command := job.command:
            case Write():
                self._finish_write(job, outcome)
            case Copy():
                self._finish_copy(command, outcome, *found)
            case _ if outcome == "hung":
                pass
            case Watch(gate=Stream() as stream):
                self.jobs.insert(index, job)
                command.passed = outcome
                self.host.compute(stream, outcome if outcome < command.stages else self.host.scenario.layers)
                self.node.signal(command.request, "computed")
            case LookUp():
                self._answer(command, *found)
            case OpenInlet() if outcome == "error":
                self.node.signal(command.inlet, "broken", "it failed")
            case OpenInlet():
                self._open(command)
            case DestroyInlet():
                self.inlets.remove(command.handle)
                self.node.signal(command.inlet, "destroyed")

    def _read(self, write: Write) -> Cells:
        moves = memory.write_moves(write, self.host.scenario.cell_bytes, write.pull.path is Path.DIRECT)
        return tuple((dst, self.host.memory.get(src)) for src, dst in moves)

    def _store(self, job: Job, cells: Cells, late: bool) -> None:
        write: Write = job.command
        if write.landing is not None and write.pull.path is not Path.CUDA_IPC:
            self.outputs.append(Store(write.leg[1].peer.address[1] - 1, write.landing.name, cells, late))

    def _finish_write(self, job: Job, outcome: str) -> None:
        write: Write = job.command
        if outcome in ("done", "corrupt"):
            # The source is read at some time between the command and now, so it must be right at both.
            cells = tuple(
                then if then == now else (then[0], None)
                for then, now in zip(job.cells, self._read(write), strict=True)
            )
            write.checksum = memory.checksum(value for _, value in cells) if write.verify else None
            self._store(job, cells if outcome == "done" else memory.junk(cells), late=False)
        else:
            write.error, write.clean = "it failed", outcome == "skipped"
            if not (write.clean or job.given_up):
                self._store(job, memory.junk(job.cells), late=True)
        if outcome != "hung":
            self.node.written(write)

    def _finish_copy(self, copy: Copy, outcome: str, in_place: Cells = ()) -> None:
        if outcome == "done":
            source = dict(in_place) if isinstance(copy.source, Memory) else self.host.memory
            moves = memory.moves(copy, copy.source or 0, copy.destination, self.host.scenario.cell_bytes)
            if copy.source is not None:
                self.host.store(tuple((dst, source.pop(src, None)) for src, dst in moves), "a copy")
            if copy.verify:
                copy.checksum = memory.checksum(self.host.memory.get(dst) for _, dst in moves)
        elif outcome == "error":
            copy.error = "it failed"
        self.node.copied(copy)

    def _answer(self, command: LookUp, table: RouteTable | NoRoute | None = None) -> None:
        if isinstance(table, NoRoute):
            self.node.driver.now = math.inf  # The sender is gone for good, so any time may have passed.
        self.node.signal(command.route, "answered", table or NoRoute("it failed"))
        self.node.driver.now = 0.0

    def _open(self, command: Any) -> None:
        self.inlets_opened += 1
        name, base = f"{self.node.card.group}.{self.inlets_opened}", RINGS_BASE * self.inlets_opened
        self.node.signal(
            command.inlet, "opened", Opened(Register(command.path, name, base, RING_BYTES), name)
        )
        if command.inlet.opened is not None:
            self.inlets.append(name)

    # What the other ranks and the properties see.

    def clocks(self) -> list[tuple[Any, str]]:
        return [clock for running in self.node.driver.clocks.values() for clock in running]

    def links(self) -> frozenset[Hashable]:
        return frozenset(
            (peer.link, peer.nonce, peer.sent, peer.received) for peer in self.node.peers.values()
        )

    def leftovers(self) -> list[str]:
        """What is held, though no request is live."""
        node = self.node
        held = {
            "a request": node.driver.voters,
            "votes": node.driver.tally.entries,
            "a room": node.rooms or node.collisions,
            "a claim": any(peer.legs for peer in node.peers.values()),
        }
        if node.IS_SENDER:
            held["a remembered room"] = node.parked or node.endings
        else:
            lanes, inlets = node.intake.lanes.values(), node.intake.inlets.values()
            held["a route"] = node.routes
            held["a peer's share"] = any(
                lane.used_bytes or lane.unanswered or lane.legs or lane.next_piece for lane in lanes
            )
            held["a ring slot or piece"] = any(
                each.pieces or (each.ring and each.ring.used_bytes) for each in inlets
            )
            held["an inlet"] = len(self.inlets) > (0 if node.closed else len(inlets))
        return [what for what, there in held.items() if there]
