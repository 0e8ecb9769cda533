"""Takes the host through a scenario's scripts, and checks what only those can tell of its events."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import attrs

from pdfsm._events import LATER, BootstrapInfo, Event, Failed, FailureReason, FirstToken, UserEvent
from pdfsm.check.fake.host import HostRequest, Stream, first_token
from pdfsm.check.fake.memory import Cells
from pdfsm.check.fake.places import Pages, Place, Pool, Rows
from pdfsm.check.fake.rank import Rank
from pdfsm.check.properties import Property, Violation
from pdfsm.check.scenario import Scenario, Script

SERVER = ("bootstrap", 1)
POOL_PAGES = 64


@attrs.define(eq=False)
class Progress:
    """How far one script has come."""

    script: Script
    first_place: int
    calls_made: int = 0
    tokens_sent: int = 0
    live: HostRequest | None = None
    is_alarm_checked: bool = False
    ended: bool = False


class Scripts:
    def __init__(self, scenario: Scenario, rank: Rank, pool: Pool, place_on_side: int) -> None:
        self.scenario, self.rank, self.pool = scenario, rank, pool
        self.gathers: list[Any] | None = [] if scenario.sharded else None
        self.failures = 0
        self.model_id: str | None = None
        self.scripts: dict[str, Progress] = {}
        for index, script in enumerate(scenario.sends if rank.manager.IS_SENDER else scenario.receives):
            place = 0 if script.after else 2 * index
            self.scripts[script.id] = Progress(script, place, ended=place_on_side not in script.ranks)
            if place_on_side in script.updated:
                self.update()

    def request(self, request_id: str) -> HostRequest:
        if (live := self.scripts[request_id].live) is None:
            raise Violation(Property.ONE_ENDING, f"{request_id} gets one event too many")
        return live

    def call(self, request_id: str) -> None:
        progress = self.scripts[request_id]
        for word in progress.script.calls[progress.calls_made].split():
            getattr(self, f"_{word}")(progress)
        progress.calls_made += 1

    def update(self) -> None:
        self.model_id = self.rank.manager.ctx.model_id = "updated"

    def check_alarms(self, may_be_written: Callable[[str], bool]) -> None:
        """Pages may be called unsafe only while something can still write them."""
        for request_id, progress in self.scripts.items():
            if progress.live is not None and progress.live.is_unsafe and not progress.is_alarm_checked:
                progress.is_alarm_checked = True
                if not may_be_written(request_id):
                    problem = f"the pages of {request_id} are called unsafe, and nothing can write them"
                    raise Violation(Property.FENCE_FAILED_IS_TRUE, problem)

    def shards(self) -> Cells:
        """This rank's rows of the requests that wait for the others'."""
        return tuple(cell for each in self.gathers or () for cell in self.request(each.id).shard())

    def take(self, event: Event) -> Hashable:
        """Returns what must be the same on every rank."""
        request, script = self.request(event.request_id), self.scripts[event.request_id].script
        sends = [each for each in self.scenario.sends if each.after == script.after]
        if isinstance(event, Failed):  # Here no other model's request takes over a released source.
            request.check_no_other_model()
        found = request.take(
            event, [[ord(each.id) for each in sends if room in each.rooms] for room in script.rooms]
        )
        outcome = f", from {' and '.join(map(chr, found))}" * bool(found)
        outcome += f" of the model {request.model_id}" * bool(found and request.model_id)
        if isinstance(event, Failed):
            self.failures, outcome = (
                self.failures + 1 if self.scenario.losers else 1,
                f", {event.reason.name}",
            )
            if event.reason is FailureReason.FENCE_FAILED:
                self._check_alarm(request, event)
            if script.spared and event.reason is not FailureReason.POLICY:
                raise Violation(
                    Property.NO_NEEDLESS_FAILURE, f"no fault touched {script.id}: {event.reason.name}"
                )
        if request.has_ended:
            self.scripts[script.id] = Progress(script, 0, ended=True)
        return f"{event.name if isinstance(event, UserEvent) else type(event).__name__}({script.id}{outcome})"

    def _check_alarm(self, request: HostRequest, event: Failed) -> None:
        if self.pool.ranks == 1 and not request.is_unsafe:
            raise Violation(Property.FENCE_FAILED_IS_TRUE, f"no fence of {request.id} failed")
        # A kept failure may have the wording of an equal one. This one was made in the same step.
        if self.pool.ranks == 1 and "receiver" not in self.scenario.late_polls:
            for pages in [each.memory(each.size).tables[0].tolist() for each in request.places]:
                if str(pages) not in event.detail:
                    problem = f"the failure of {request.id} does not name the unsafe pages {pages}"
                    raise Violation(Property.FENCE_FAILED_IS_TRUE, problem)
        for later in self.scripts.values():
            if later.script.after == request.id:  # It must not get these pages.
                later.first_place += 2

    def _place(self, number: int) -> Place:
        """The sides use different pages, so that one's table is of no use to the other."""
        scenario = self.scenario
        if scenario.payload == "embedding":
            return Rows(number, scenario.tokens, scenario.cell_bytes, (1,) * scenario.layers)
        first = number * scenario.tokens + (0 if self.rank.manager.IS_SENDER else POOL_PAGES // 2)
        return Pages(self.pool, tuple(range(first, first + scenario.tokens)), scenario.tokens)

    def _stream(self, request: HostRequest, start: int, stop: int) -> Stream:
        streams = self.scenario.streams
        is_pending = streams and (self.rank.manager.IS_SENDER or streams != "at once")
        stream = Stream(request.id, range(start, stop), streams == "layerwise")
        return stream if is_pending else request.advance(stream)

    # The words of a script.

    def _update(self, progress: Progress) -> None:
        self.update()

    def _register(self, progress: Progress) -> None:
        script = progress.script
        places = tuple(self._place(progress.first_place + index) for index in range(len(script.rooms)))
        progress.live = request = HostRequest(self.rank, script.id, self.model_id, ord(script.id), places)
        infos = [BootstrapInfo(*SERVER, room) for room in script.rooms]
        if self.rank.manager.IS_SENDER:
            request.register_send(script.rooms[0], None, script.receivers)
        elif self.scenario.payload == "kv":
            request.register_receive(infos[0], None)
        else:
            request.register_items(infos, None, self._stream(request, 0, self.scenario.tokens), self.gathers)

    def _receive(self, progress: Progress) -> None:
        request = self.request(progress.script.id)
        request.receive(self._stream(request, self.scenario.prefix_tokens, self.scenario.tokens))

    def _abort(self, progress: Progress) -> None:
        self.request(progress.script.id).signal("abort", "")

    def _chunk(self, progress: Progress) -> None:
        self._hand_over(progress, progress.tokens_sent + 1, None)

    def _send(self, progress: Progress) -> None:
        self._hand_over(progress, self.scenario.tokens, first_token(ord(progress.script.id)))

    def _send_without_token(self, progress: Progress) -> None:
        self._hand_over(progress, self.scenario.tokens, LATER)

    def _token(self, progress: Progress) -> None:
        self.request(progress.script.id).signal("first_token", first_token(ord(progress.script.id)))

    def _hand_over(self, progress: Progress, stop: int, token: Any) -> None:
        request, is_last = self.request(progress.script.id), stop == self.scenario.tokens
        if is_last and self.pool.layers.stop < self.scenario.layers:
            token = FirstToken(0)  # An earlier stage's must be ignored.
        request.send(self._stream(request, progress.tokens_sent, stop), is_last, token)
        progress.tokens_sent = stop
