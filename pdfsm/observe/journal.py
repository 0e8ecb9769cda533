"""Remembers what happened to live and recent requests, and where their time went.

States change only in `poll()`, so their own times would mostly measure the host's loop. Time is therefore
booked to a request's *stage*, the state that this rank's own votes lead to, and to one of three phases.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from pdfsm._events import FailureReason
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.observe.story import Step, Story
from pdfsm.observe.trace_rows import PHASES, Phase
from pdfsm.protocol.link.handshake import Terms
from pdfsm.protocol.link.request import Request

MAX_RECENT_REQUESTS = 1024


class Account:
    """One request's steps and times. It outlives the request, so it does not refer to it."""

    __slots__ = (
        "born_s", "cause", "is_logged", "moved_bytes", "phase", "reason", "since_s", "spent_s", "stage",
        "state", "steps", "terms",
    )  # fmt: skip

    def __init__(self, state: str, now: float) -> None:
        self.state = self.stage = state
        self.phase: Phase = "queue"
        self.born_s = self.since_s = now
        self.is_logged = False
        self.terms: Terms | None = None
        """Of the link on which it last had news."""
        self.spent_s: dict[tuple[str, Phase], float] = {}
        # Keyed by what a spec can name, so its size does not grow with the request's. The collector
        # ignores plain tuples, where lists would bring on its full passes, which stall the host.
        self.steps: dict[tuple[str, str, str, bool], tuple[float, float, int]] = {}
        self.moved_bytes, self.cause = 0, ""
        self.reason: FailureReason | None = None

    def note(self, step: tuple[str, str, str, bool], now: float) -> None:
        times = self.steps.get(step)
        self.steps[step] = (now, now, 1) if times is None else (times[0], now, times[2] + 1)

    def book(self, now: float) -> None:
        if now > self.since_s:  # What a single turn passes through is no stay.
            key = self.stage, self.phase
            self.spent_s[key] = self.spent_s.get(key, 0.0) + now - self.since_s
            self.since_s = now

    def settle(self, request: Request, now: float) -> None:
        self.book(now)
        self.state, self.moved_bytes = request.state, request.moved_bytes
        if request.verdict is not None:
            failed = request.failed()
            self.reason, self.cause = failed.reason, failed.detail


class Journal(Observer):
    def __init__(self) -> None:
        self.accounts: dict[Any, Account] = {}
        """Those of the live requests, oldest first."""
        self._live: dict[str, Request] = {}
        self._recent: OrderedDict[str, Account] = OrderedDict()
        self._stages: dict[tuple[str, ...], tuple[str, bool]] = {}

    def started(self, record: Record, now: float) -> None:
        if isinstance(record, Request):
            self._live[record.id], self.accounts[record] = record, Account(record.state, now)

    def note_moving(self, record: Any, account: Account, now: float) -> bool:
        """Returns whether that changed the phase."""
        if account.phase == "poll" or record.is_moving() == (account.phase == "transfer"):
            return False
        account.book(now)
        account.phase = "queue" if account.phase == "transfer" else "transfer"
        return True

    def ended(self, record: Record, now: float) -> None:
        if isinstance(record, Request):
            del self._live[record.id]
            self._recent.pop(record.id, None)
            account = self._recent[record.id] = self.accounts.pop(record)
            account.settle(record, now)
            if len(self._recent) > MAX_RECENT_REQUESTS:
                self._recent.popitem(last=False)

    def last_state(self, request_id: str) -> str | None:
        account = self._recent.get(request_id)
        return None if account is None else account.state

    def oldest_s(self, now: float) -> float:
        """It needs no lock."""
        while True:
            with contextlib.suppress(RuntimeError):  # Another thread's turn came in between.
                return next((now - each.born_s for each in self.accounts.values()), 0.0)

    def ids(self) -> tuple[list[str], list[str]]:
        """Of the live requests, oldest first, and of the recent ones, newest first."""
        return list(self._live), [each for each in reversed(self._recent) if each not in self._live]

    def story(self, request_id: str) -> Story | None:
        request = self._live.get(request_id)
        account = self._recent.get(request_id) if request is None else self.accounts[request]
        if account is None:
            return None
        if request is not None:
            account.settle(request, request.ctx.driver.now)
        steps = [
            Step(first_s, *step, count, last_s) for step, (first_s, last_s, count) in account.steps.items()
        ]
        spent = account.spent_s.items()
        return Story(
            request_id=request_id,
            state=account.state,
            steps=tuple(steps),
            waiting_for="" if request is None else _waiting_for(request),
            reason=account.reason,
            cause=account.cause or (request.failure.detail if request and request.failure else ""),
            moved_bytes=account.moved_bytes,
            phases_s={name: sum(time_s for (_, phase), time_s in spent if phase == name) for name in PHASES},
            carrier=account.terms.carrier if account.terms else "",
        )

    def restage(self, record: Any, account: Account, now: float) -> None:
        key = (record.SPEC, record.state, *record.voted)
        if (found := self._stages.get(key)) is None:
            machine = record.ctx.driver.machines[record.SPEC]
            stage = _follow(machine, record.state, record.voted)
            found = self._stages[key] = stage, stage in machine.final
        stage, is_final = found
        phase: Phase = "poll" if is_final else "transfer" if record.is_moving() else "queue"
        if stage != account.stage or phase != account.phase:
            account.book(now)
            account.stage, account.phase = stage, phase


def _follow(machine: Machine, state: str, votes: Sequence[str]) -> str:
    """Where these votes lead if the other ranks cast them too, and no guard objects."""
    for signal, rule in machine.agreed:
        if signal in votes and rule != "absent":
            for transition in machine.spec.leaving(state, signal):
                if not transition.guarded:
                    return _follow(
                        machine, transition.to or state, [each for each in votes if each != signal]
                    )
    return state


def _waiting_for(request: Request) -> str:
    waits = [wait for wait in (_awaited_ranks(request), request.waiting_for()) if wait]
    return ", and for ".join(waits) or "the next poll"


def _awaited_ranks(request: Request) -> str:
    """Who in this rank's own group is behind, as of the last exchange of votes."""
    driver = request.ctx.driver
    if driver.tally.size == 1:
        return ""
    machine, entry = driver.machines[request.SPEC], driver.tally.entries.get(request.key)
    if entry is not None and entry.absent and driver.rank not in entry.absent:
        return f"{_ranks(sorted(entry.absent))} of this group to register it"
    for signal, rule in machine.agreed:
        if signal in request.voted and signal in machine.handled[request.state]:
            votes = entry.votes.get(signal, {}) if entry else {}
            if rule == "all" and driver.rank in votes:
                behind = [rank for rank in range(driver.tally.size) if rank not in votes]
                return f"{_ranks(behind)} of this group to vote {signal}"
            if not machine.spec.signals[signal].lazy:
                return "the next poll of every rank"
    return ""


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
