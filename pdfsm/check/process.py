"""One process of a scenario: a rank over fake I/O, and its host. Each public method is a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any

from pdfsm._config import Config
from pdfsm.check import user_code
from pdfsm.check.equivalence import normalise, normalised
from pdfsm.check.fake.host import ALL_LAYERS
from pdfsm.check.fake.io import Call, Operation, Outcome, Source, Store, Work
from pdfsm.check.fake.memory import Cells
from pdfsm.check.fake.places import Pool
from pdfsm.check.fake.rank import Rank, owners_of
from pdfsm.check.properties import Property, Violation
from pdfsm.check.scenario import Scenario
from pdfsm.check.scripts import POOL_PAGES, SERVER, Scripts
from pdfsm.fsm.agreement import Vote
from pdfsm.fsm.machine import Machine
from pdfsm.protocol.link.commands import Post
from pdfsm.transports.staging import MIN_PATIENCE_S, StagedTransport
from pdfsm.wire.messages import Envelope, PeerInfo, TransferDone, TransferFailed, TransferRequest
from pdfsm.wire.routes import RouteTable

RING_BYTES = 4096


class Process:
    def __init__(
        self, scenario: Scenario, machines: Mapping[str, Machine], index: int, start: int = 0
    ) -> None:
        is_sender, group = index < scenario.senders, scenario.group_of(index)
        pp_rank, pp_size, layers = scenario.stage_of(index)
        pool = Pool(
            layers, 1, scenario.heads, 1, scenario.cell_bytes, index - group.start, len(group), POOL_PAGES
        )
        epoch, seed = 10 * start + 1 + group.start, 10_000 * start + 1000 * (1 + index)
        info = PeerInfo(
            epoch,
            pool.rank,
            pool.ranks,
            ("rank", 1 + index),
            (),
            RING_BYTES,
            scenario.verify,
            pool.layout if scenario.payload == "kv" else None,
            pp_rank=pp_rank,
            pp_size=pp_size,
        )
        config, cells = Config(staging_bytes=RING_BYTES), (pool.bases, scenario.cell_bytes)
        self.rank = Rank(f"{index}.{start}", is_sender, info, config, machines, seed, scenario.paths, *cells)
        self.manager, self.driver, self.io = self.rank.manager, self.rank.driver, self.rank.io
        self.driver.machines = MappingProxyType(machines)  # Snapshots share these instead of copying them.
        self.driver.timeouts = MappingProxyType(self.driver.timeouts)
        self.manager.ctx.on_user_error = user_code.raise_violation
        self.host = Scripts(scenario, self.rank, pool, index - (0 if is_sender else scenario.senders))
        self.scenario, self.index, self.start = scenario, index, start
        self.alive, self.in_group, self.gave_up = index not in scenario.absent, len(group) > 1, False
        self.unanswered: dict[int, tuple[str, list[str]]] = {}
        """As the wire shows them, the writes asked into the pages: the registration, and the requests."""
        self.outputs: list[Any] = []

    def run(self, method: str, *arguments: Any) -> tuple[Process, list[Any]]:
        """Returns the process that follows, and its posts, stores and events."""
        successor = getattr(self, method)(*arguments)
        if successor is not None:
            return successor, list(self.io.outbox)
        self._step()
        side = "sender" if self.manager.IS_SENDER else "receiver"
        if side not in self.scenario.late_polls and not self.in_group:
            self.poll()
        events, self.driver.events = self.driver.events, []
        outputs, self.outputs = self.outputs + [self.host.take(event) for event in events], []
        normalise(self.rank, self.scenario)
        self.unanswered = {
            number: each for number, each in self.unanswered.items() if each[0] in self.io.open
        }
        return self, outputs

    def _step(self, then: Callable[[], None] | None = None) -> None:
        self.rank.take_turn(then)
        while work := next((each for each in self.io.pending if self._is_instant(each)), None):
            self.rank.finish(work, Outcome.DONE)
            self.rank.take_turn()
        for output in self.io.outbox:
            if isinstance(output, Post):
                self._note_asked(output)
                self.outputs.append(normalised(output, self.scenario))
            elif isinstance(output, Store):
                self.outputs.append(output)
        self.io.outbox.clear()
        self.host.check_alarms(self._may_be_written)

    def _is_instant(self, work: Work) -> bool:
        return self.kind_of(work) in self.scenario.instant

    # The host's steps.

    def call(self, *request_ids: str) -> None:
        for request_id in request_ids:
            self.host.call(request_id)

    def abort(self, request_id: str) -> None:
        self.host.request(request_id).signal("abort", "")
        if self.manager.IS_SENDER:  # As after `release`, which is harder to survive than a plain abort.
            self.rank.take_turn()
            self.host.request(request_id).overwrite()

    def update(self) -> None:
        self.host.update()

    def invert(self, guard: str) -> None:
        self.manager.ctx.shared[user_code.INVERTED] = guard

    def compute(self, index: int, layers: int) -> None:
        watch: Any = self.rank.executor.watches[index]
        self.host.request(watch.event.request_id).advance(
            watch.event, layers if layers < watch.layers else ALL_LAYERS
        )

    def hang_stream(self, index: int) -> None:
        watch: Any = self.rank.executor.watches[index]
        watch.event.hung = True

    def poll(self) -> None:
        if self.driver.votes:
            self._step(self.rank.turn.count_own_votes)

    def ballot(self, held_back: int) -> tuple[Vote, ...]:
        """As it was taken before the last few votes were cast."""
        driver = self.driver
        split = len(driver.votes) - held_back
        later, urgent, driver.votes = driver.votes[split:], driver.urgent, driver.votes[:split]
        ballot = tuple(driver.take_votes())
        driver.votes, driver.urgent = later, urgent and bool(later)
        return ballot

    def count(self, held_back: int, ballots: tuple[tuple[Vote, ...], ...]) -> None:
        self.ballot(held_back)
        self._step(lambda: self.driver.count(ballots))

    def gather(self, cells: Cells) -> None:
        assert self.host.gathers is not None
        self.rank.memory.store(cells, "the gather")
        while self.host.gathers:
            self.rank.submit(self.driver.signal, self.host.gathers.pop(0), "gathered")

    def leave_group(self) -> None:
        self.in_group = False
        self.rank.submit(self.manager.leave_group, "its group failed")

    def close(self) -> None:
        if not self.in_group:
            self.poll()
        self.in_group = False
        for progress in self.host.scripts.values():
            progress.ended |= not progress.calls_made
        self.rank.submit(self.rank.turn.close)

    def give_up(self) -> None:
        self.gave_up = True
        self.rank.submit(self.manager.give_up)

    def restart(self) -> Process:
        """The new process serves the requests that the old one had not seen."""
        self.rank.crash()
        successor = Process(self.scenario, self.driver.machines, self.index, self.start + 1)
        for request_id, progress in self.host.scripts.items():
            successor.host.scripts[request_id].ended = progress.ended or bool(progress.calls_made)
        return successor

    def crash(self) -> Process:
        successor = self.restart()
        successor.alive = successor.in_group = False
        for progress in successor.host.scripts.values():
            progress.ended = True
        return successor

    # The steps of the network and the clock.

    def link_up(self, table: RouteTable) -> None:
        self.manager.senders.tables[SERVER] = table
        for stage in table.groups[0].stages:
            self.manager.senders.dial(stage)

    def deliver(self, parcel: Any) -> None:
        self._note_answered(parcel.post.message)
        self.io.incoming.append(parcel.post.message)

    def disconnected(self, link: int) -> None:
        self.rank.submit(self.manager.disconnected, link)

    def land(self, store: Store) -> None:
        self.rank.land(store)

    def ring(self, index: int) -> None:
        record, clock = self.clocks()[index]
        if clock == "unclaimed" and self.scenario.every_ending_is_told:
            raise Violation(
                Property.TOLD_AT_ONCE,
                f"{record.id} waits until claim_timeout_s, though its partner has ended",
            )
        running = next(each for each in self.driver.clocks.values() if (record, clock) in each)
        running[record, clock] = self.io.now
        running.move_to_end((record, clock), last=False)

    def outstay(self, index: int) -> None:
        """A staged write has taken longer than its connection's patience."""
        self.writes_in_the_way()[index].started_s = -MIN_PATIENCE_S

    # The steps of the transports and the helper threads.

    def finish(self, index: int, outcome: Outcome, *found: Any) -> None:
        work = self.io.pending[index]
        if work.kind == "read" and found:
            found = (Source(dict(found[0]), found[1]),)
        self.rank.finish(work, outcome, *found)

    # Whether `FENCE_FAILED` is true, judged without the transfers' own account.

    def _note_asked(self, post: Post) -> None:
        for message in post.message.messages:
            if isinstance(message, TransferRequest) and message.number in self.rank.invariants.transfers:
                transfer = self.rank.invariants.transfers[message.number]
                if transfer.caps.mode == "write" and transfer.peer.buffer is not None:
                    requests = [each.session.request.id for each in transfer.segments]
                    self.unanswered[message.number] = transfer.peer.buffer.descriptor.name, requests

    def _note_answered(self, envelope: Envelope) -> None:
        """An answer that comes once the fence has begun counts for nothing."""
        peer = self.manager.peers.get(envelope.link)
        registered = [each.descriptor.name for each in self.rank.executor.registrations.values()]
        for message in envelope.messages if peer and peer.received == envelope.sequence else ():
            if isinstance(message, TransferDone | TransferFailed) and message.number in self.unanswered:
                in_doubt = isinstance(message, TransferFailed) and message.in_doubt
                if not in_doubt and self.unanswered[message.number][0] in registered:
                    del self.unanswered[message.number]

    def _may_be_written(self, request_id: str) -> bool:
        asked = any(name in self.io.open and request_id in ids for name, ids in self.unanswered.values())
        return asked or any(request_id in requests_in(job) for job in self._unended_jobs())

    # What the steps, the other processes and the properties see.

    def kind_of(self, work: Work) -> str:
        if work.kind != "copy":
            return work.kind
        return "gather" if self.manager.IS_SENDER else "scatter"

    def requests_of(self, work: Work) -> list[str]:
        """Those that a fault of this work may fail."""
        if isinstance(work, Call):
            scripts = self.host.scripts.items()
            return [name for name, each in scripts if each.calls_made or not each.script.after]
        return requests_in(work.job)

    def _unended_jobs(self) -> list[Any]:
        """Also a read in doubt, whose connection has not closed."""
        executor = self.rank.executor
        summed = [getattr(task, "about") for task in executor.tasks if task.name == "checksum"]  # noqa: B009
        connections = [each for each in self.rank.invariants.records if each.SPEC == "connection"]
        kept = [job for each in connections for job in (*each.waiting, *each.in_doubt)]
        return [*executor.running, *summed, *kept, *executor.stuck_reads]

    def staged_writes(self, transport: StagedTransport) -> list[Any]:
        handles: list[Any] = [handle for handle, _ in self.rank.executor.running.values()]
        return [each for each in handles if getattr(each, "_transport", None) is transport]

    def writes_in_the_way(self) -> list[Any]:
        """The staged writes that are not yet counted as stuck, while another waits for a slot."""
        return [
            write
            for transport in self._staged()
            if any(each._step is None for each in self.staged_writes(transport))
            for write in transport.writing
            if not write.started_s and isinstance(write._step, Operation)
        ]

    def _staged(self) -> list[StagedTransport]:
        return [each for each in self.rank.executor.transports.values() if isinstance(each, StagedTransport)]

    def clocks(self) -> list[tuple[Any, str]]:
        return [clock for running in self.driver.clocks.values() for clock in running]

    def links(self) -> dict[Hashable, str]:
        """Each link's counters, and the path that it takes."""
        return {
            (peer.link, peer.nonce, peer.sent, peer.received): "".join(
                caps.path for caps in peer.terms.paths[:1]
            )
            for peer in self.manager.peers.values()
        }


def requests_in(job: Any) -> list[str]:
    return [request.id for request in owners_of(job)]
