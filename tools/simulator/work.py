"""When and how each piece of a rank's pending work ends. What it then does is up to the fake I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdfsm.check.fake.io import Call, Operation, Outcome, Store, Work
from pdfsm.check.fake.rank import owners_of
from pdfsm.protocol.link.commands import Job, Post
from pdfsm.protocol.link.request import Request
from tools.simulator.affected import Affected
from tools.simulator.clock import Clock
from tools.simulator.network import Network
from tools.simulator.process import Process
from tools.simulator.scenario import Scenario

_WORK_S = 0.004
_OUTCOMES = {
    "failed": Outcome.FAILED,
    "late": Outcome.IN_DOUBT,
    "hung": Outcome.HUNG,
    "corrupt": Outcome.CORRUPT,
    "slow": Outcome.DONE,
    "aborted": Outcome.DONE,
    "abandoned": Outcome.HUNG,
}
_REMOTE_FAULTS = ("failed", "late", "late", "hung", "slow", "aborted", "aborted", "abandoned", "abandoned")
_LOCAL_FAULTS = ("failed", "slow", "aborted", "aborted")
_CALL_FAULTS = ("failed", "failed", "slow", "hung")


class WorkScheduler:
    def __init__(self, clock: Clock, scenario: Scenario, network: Network, affected: Affected) -> None:
        self._clock, self._scenario, self._network, self._affected = clock, scenario, network, affected
        self.on_transfer: Callable[[], None] = lambda: None
        self.abort: Callable[[Request, bool], None] = lambda _request, _at_sender: None
        self.freeze: Callable[[Process, float], None] = lambda _process, _duration_s: None
        self._known: dict[Work, tuple[Process, bool]] = {}
        """What is pending: on which rank, and whether its cancelling has been seen."""

    def collect(self, process: Process) -> None:
        """Sends what the rank has put out, and decides the fate of the work that it has begun."""
        io = process.rank.io
        outbox, io.outbox = io.outbox, []
        for each in outbox:
            if isinstance(each, Post):
                self._network.send(process, each)
            elif not isinstance(each, Store):
                self._network.hang_up(process, each.link)
            elif each.late:
                self._clock.after(self._long_delay(), self._land, each)
            else:
                self._land(each)
        for work in io.pending if process.is_alive else ():
            if work not in self._known:
                self._known[work] = process, False
                if isinstance(work, Call):
                    self._begin_call(process, work)
                else:
                    self._begin_operation(process, work)
            if isinstance(work, Operation) and work.cancelled and not self._known[work][1]:
                self._known[work] = process, True
                process.later(self._clock.jitter(_WORK_S), self._finish, process, work, Outcome.IN_DOUBT)

    def has_hung_work(self) -> bool:
        return any(work.hung for work in self._known)

    def end_hung_work(self) -> None:
        for work in self._known:
            if work.hung:
                self._end_hung(work)

    def disturbance(self) -> str | None:
        """A rank needs its registrations and fences, but must do without anything else that hangs."""
        for work, (process, _) in self._known.items():
            if work.hung and (work.kind in ("register", "fence") or not process.is_listening):
                self._end_hung(work)
            elif work.hung:
                continue
            if process.is_alive:
                return f"{process.name} has a {work.kind} pending"
        return None

    def _end_hung(self, work: Work) -> None:
        ways = (Outcome.DONE, Outcome.FAILED) if isinstance(work, Call) else (Outcome.IN_DOUBT,)
        process, outcome = self._known[work][0], self._clock.random.choice(ways)
        process.later(self._clock.jitter(_WORK_S), self._finish, process, work, outcome)

    # Writes, reads and copies.

    def _begin_operation(self, process: Process, operation: Operation) -> None:
        clock, is_remote = self._clock, operation.kind != "copy"
        delay_s, outcome = clock.jitter(self._scenario.transfer_s if is_remote else _WORK_S), Outcome.DONE
        if is_remote:
            clock.counts["transfers"] += 1
            clock.counts["batches"] += len(_job(operation).ranges) > 1
            self.on_transfer()
            outcome = self._meet_defect(self._network.processes[operation.peer])
        if clock.chance(self._scenario.operation_fault_rate / (1 if is_remote else 4)):
            corrupts = ("corrupt",) * (is_remote and process.instance.config.verify)
            fault = clock.random.choice(_REMOTE_FAULTS + corrupts if is_remote else _LOCAL_FAULTS)
            clock.fault(f"{fault}_{operation.kind}", process.name, f"of transfer {operation.number}")
            outcome, delay_s = _OUTCOMES[fault], delay_s + self._strike(process, operation, fault)
        process.later(delay_s, self._end_operation, process, operation, outcome)

    def _strike(self, process: Process, operation: Operation, fault: str) -> float:
        """Notes whom the fault may fail, and returns how much longer the operation takes."""
        clock, job = self._clock, _job(operation)
        requests, delay_s = owners_of(job), 0.0
        is_stuck = fault in ("hung", "abandoned")
        if fault == "slow":
            delay_s = self._long_delay() if operation.kind != "copy" else clock.random.uniform(0, 0.3)
            is_stuck = not self._is_bearable(process, delay_s)
            requests = requests if is_stuck else []
        elif fault == "aborted" and requests:  # The others in its batch must not notice.
            requests, delay_s = [clock.random.choice(requests)], clock.random.uniform(0, 0.3)
            self._abort_under(process, operation, requests[0])
        elif fault == "abandoned" and requests:  # It hangs, and the abort must get the others past it.
            process.submit(process.driver.signal, victim := clock.random.choice(requests), "abort", "")
            if self._is_bearable(process, process.instance.config.drain_timeout_s):
                requests, is_stuck = [victim], False
        self._affected.add(rooms=[room for each in requests for room in each.rooms])
        # The next writes wait for their share of the ring, and a read in doubt for those beside it.
        if is_stuck and (operation.kind == "read" or (job.path == "staged" and process.instance.is_sender)):
            self._affect_link(process, job.link)
        return delay_s

    def _meet_defect(self, peer: Process) -> Outcome:
        if (defect := peer.instance.defect) is None or peer.is_frozen:
            return Outcome.DONE
        self._clock.fault(defect, peer.name)
        self._affected.add(peer.instance)
        if defect == "frozen_receiver":
            self.freeze(peer, self._clock.random.uniform(2.5, 5))
            return Outcome.DONE
        return self._clock.random.choice((Outcome.FAILED, Outcome.IN_DOUBT))

    def _abort_under(self, process: Process, operation: Operation, request: Request) -> None:
        self.abort(request, operation.kind == "read")
        if operation.kind == "read" and self._clock.chance(
            0.7
        ):  # So that the read can end before the news comes.
            peer = self._network.processes[operation.peer]
            self._network.delay(peer, process, 0.5)
            self._affected.add(peer.instance, process.instance)

    def _end_operation(self, process: Process, operation: Operation, outcome: Outcome) -> None:
        if (
            operation.kind == "write"
            and outcome in (Outcome.DONE, Outcome.CORRUPT)
            and operation in self._known
        ):
            peer = self._network.processes[operation.peer]
            if _job(operation).path == "shared":  # A copy into shared memory needs nothing of the peer.
                pass
            elif peer.is_frozen:
                delay_s = peer.thaws_s - self._clock.now + self._clock.jitter(0.02)
                process.later(delay_s, self._end_operation, process, operation, outcome)
                return
            elif operation.through not in peer.rank.io.open:
                outcome = Outcome.HUNG if peer.vanished else Outcome.IN_DOUBT
        self._finish(process, operation, outcome)

    def _land(self, store: Store) -> None:
        target = self._network.processes[store.to]
        if target.rank.land(store) and store.late:
            self._clock.counts["fault", "late_landing"] += 1
            self._clock.say(target.name, f"transfer {store.number} lands late")

    # Tasks on helper threads.

    def _begin_call(self, process: Process, call: Call) -> None:
        clock, kind, about = self._clock, call.kind, _about(call)
        if kind == "lookup":
            answer, delay_s = self._network.look_up(about.server)
            process.later(delay_s, self._finish, process, call, Outcome.DONE, answer)
            return
        delay_s, outcome = clock.jitter(5 * _WORK_S if kind == "fence" else _WORK_S), Outcome.DONE
        if clock.chance(self._scenario.call_fault_rate * (2 if kind == "fence" else 1)):
            fault = clock.random.choice(("failed", "slow", "slow") if kind == "checksum" else _CALL_FAULTS)
            clock.fault(f"{fault}_{kind}", process.name)
            outcome = _OUTCOMES[fault]
            delay_s += self._long_delay() * clock.random.choice((1, 3)) if fault == "slow" else 0
            if fault == "slow" and self._is_bearable(process, delay_s):
                self._affected.add()
            else:
                self._note_call_fault(process, kind, fault, about)
        process.later(delay_s, self._end_call, process, call, outcome)

    def _note_call_fault(self, process: Process, kind: str, fault: str, about: Any) -> None:
        process.cannot_fence |= kind in ("fence", "disconnect")
        if kind == "checksum":
            self._affected.add(rooms=[room for each in owners_of(about) for room in each.rooms])
        elif (
            kind in ("connect", "register")
            and fault == "failed"
            and about.path != self._scenario.paths[-1].name
        ):
            self._affected.add()  # The next path must serve its requests.
        elif kind == "connect":
            self._affect_link(process, about.connection.link)
        else:
            self._affected.add(process.instance)

    def _end_call(self, process: Process, call: Call, outcome: Outcome) -> None:
        if call.kind == "connect" and outcome is Outcome.DONE:
            about = _about(call)
            peer = self._network.processes[about.descriptor.name.partition("/")[0]]
            if peer.is_frozen and about.path != "shared":
                process.later(peer.thaws_s - self._clock.now, self._end_call, process, call, outcome)
                return
            if about.descriptor.name not in peer.rank.io.open:
                outcome = Outcome.FAILED
        self._finish(process, call, outcome)

    # Both.

    def _finish(self, process: Process, work: Work, outcome: Outcome, *found: Any) -> None:
        if work not in self._known:  # It was cancelled.
            return
        if outcome is not Outcome.HUNG:
            del self._known[work]
        if isinstance(work, Operation) and work.kind == "read":
            found = (self._network.processes[work.peer].rank.source(),)
        if self._clock.transcript:
            job = f" of transfer {work.number}" if isinstance(work, Operation) and work.job else ""
            self._clock.say(process.name, f"{work.kind}{job}: {outcome}")
        process.rank.finish(work, outcome, *found)
        self.collect(process)
        process.wake()

    def _affect_link(self, process: Process, link: int) -> None:
        if (peer := process.manager.peers.get(link)) is not None:
            self._affected.add(process.instance, self._network.listeners[peer.address].instance)

    def _is_bearable(self, process: Process, delay_s: float) -> bool:
        """Even several in a row stay within every timeout."""
        return delay_s < 0.5 and process.instance.config.transfer_timeout_s >= 3

    def _long_delay(self) -> float:
        return self._clock.random.uniform(0, self._clock.random.choice((0.1, 0.5, 3.0)))


def _job(operation: Operation) -> Job:
    assert operation.job is not None
    return operation.job


def _about(call: Call) -> Any:
    task: Any = call.task
    return task.about
