"""A scheduler that follows its scripts, takes its pages back at the final event, and checks each event."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import attrs

from pdfsm._events import (
    LATER,
    BootstrapInfo,
    Bootstrapped,
    Event,
    Failed,
    FailureReason,
    FirstToken,
    RemotePrefillDone,
    UserEvent,
)
from pdfsm.check.fake.memory import CellMemory, Cells
from pdfsm.check.pool import Pool, Value
from pdfsm.check.properties import Property, Violation
from pdfsm.check.scenario import Script
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest, Wanted
from pdfsm.protocol.receive.kv import DstPages, KVRecvRequest
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.send.embedding import EmbeddingSendRequest, Tensors
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVChunk, KVSendRequest

SERVER = ("bootstrap", 1)
_NO_TENSOR: Any = None


@attrs.define(eq=False)
class Stream:
    """A `ReadyEvent`: the host's device work on these tokens."""

    request: str
    start: int
    stop: int
    done: int = 0
    hung: bool = False

    def layers_done(self) -> int:
        return self.done


@attrs.define(eq=False)
class Progress:
    """How far one script has come. It also stands in for the request's metadata slot."""

    script: Script
    places: range
    calls_made: int = 0
    request: Any = None
    model_id: str | None = None
    tokens_sent: int = 0
    bootstrapped: bool = False
    holds_slot: bool = False
    slot_token: int | None = None
    unsafe: bool = False
    ended: bool = False

    def fill(self, token: FirstToken | None) -> None:
        if not self.holds_slot:
            raise Violation(
                Property.HANDS_OFF, f"the metadata slot of {self.script.id} is filled after it was freed"
            )
        self.slot_token = None if token is None else token.id

    def free(self) -> None:
        if not self.holds_slot:
            raise Violation(Property.HANDS_OFF, f"the metadata slot of {self.script.id} is freed twice")
        self.holds_slot = False


class Host:
    def __init__(self, manager: Any, memory: CellMemory, pool: Pool, place_on_side: int) -> None:
        self.manager, self.memory, self.pool, self.scenario = manager, memory, pool, pool.scenario
        self.gathers: list[EmbeddingRecvRequest] | None = [] if self.scenario.sharded else None
        self.has_failed = False
        self.model_id: str | None = None
        self.scripts: dict[str, Progress] = {}
        for index, script in enumerate(self.scenario.sends if manager.IS_SENDER else self.scenario.receives):
            place = 0 if script.after else 2 * index
            places = range(place, place + len(script.rooms))
            self.scripts[script.id] = Progress(script, places, ended=place_on_side not in script.ranks)
            if place_on_side in script.updated:
                self.update()

    def call(self, request_id: str) -> None:
        progress = self.scripts[request_id]
        for word in progress.script.calls[progress.calls_made].split():
            getattr(self, f"_{word}")(progress)
        progress.calls_made += 1

    def update(self) -> None:
        self.model_id = self.manager.ctx.model_id = "updated"

    def check_alarms(self, may_be_written: Callable[[str], bool]) -> None:
        """Pages may be called unsafe only while something can still write them."""
        for request_id, progress in () if self.manager.IS_SENDER else self.scripts.items():
            if progress.request is not None and progress.request.in_flight.unsafe and not progress.unsafe:
                progress.unsafe = True
                if not may_be_written(request_id):
                    problem = f"the pages of {request_id} are called unsafe, and nothing can write them"
                    raise Violation(Property.FENCE_FAILED_IS_TRUE, problem)

    def compute(self, stream: Stream, layers: int) -> None:
        """The device is done with the first `layers`: a source has its values, and a destination is free."""
        for address, value in self._cells(self.scripts[stream.request]).items():
            if stream.start <= value.token < stream.stop:
                if not self.manager.IS_SENDER:
                    self.memory.lent.add(address)
                elif value.layer - self.pool.layers.start < layers:
                    self.memory.values[address] = value

    def overwrite(self, request_id: str) -> None:
        """Another request gets the pages."""
        for address in self._cells(self.scripts[request_id]):
            self.memory.values.pop(address, None)

    def shards(self) -> Cells:
        """This rank's rows of the requests that wait for the others'."""
        shard = self.pool.shape.shard(self.pool.rank, self.pool.ranks)
        return tuple(
            (address, self.memory.values.get(address))
            for request in self.gathers or ()
            for address, value in self._cells(self.scripts[request.id]).items()
            if 0 <= value.token - shard.row_start < shard.rows
        )

    def take(self, event: Event) -> Hashable:
        """Returns what must be the same on every rank."""
        progress, name = self.scripts[event.request_id], type(event).__name__
        if progress.ended or (progress.bootstrapped and isinstance(event, Bootstrapped)):
            raise Violation(Property.ONE_ENDING, f"{event.request_id} gets one event too many: {name}")
        if isinstance(event, UserEvent):
            return f"{event.name}({event.request_id})"
        if isinstance(event, Bootstrapped):
            progress.bootstrapped = True
            return f"Bootstrapped({event.request_id})"
        if isinstance(event, Failed):
            self.has_failed, outcome = True, f", {event.reason.name}"
            self._check_no_foreign_write(progress)
            if event.reason is FailureReason.FENCE_FAILED:
                self._check_alarm(progress, event)
            if progress.script.spared and event.reason is not FailureReason.POLICY:
                raise Violation(
                    Property.NO_NEEDLESS_FAILURE, f"no fault touched {event.request_id}: {event.reason.name}"
                )
        elif not progress.bootstrapped:
            raise Violation(Property.ONE_ENDING, f"{event.request_id} gets {name} without Bootstrapped")
        else:
            outcome = "" if self.manager.IS_SENDER else f", from {self._check_contents(progress, event)}"
            outcome += f" of the model {progress.model_id}" * bool(outcome and progress.model_id)
        self._release(progress, isinstance(event, Failed) and event.reason is FailureReason.FENCE_FAILED)
        return f"{name}({event.request_id}{outcome})"

    def _check_alarm(self, progress: Progress, event: Failed) -> None:
        if self.pool.ranks == 1 and not progress.unsafe:
            raise Violation(Property.FENCE_FAILED_IS_TRUE, f"no fence of {event.request_id} failed")
        # A kept failure may have the wording of an equal one. This one was made in the same step.
        if self.pool.ranks == 1 and "receiver" not in self.scenario.late_polls:
            for pages in [list(self.pool.pages(place)) for place in progress.places]:
                if str(pages) not in event.detail:
                    problem = f"the failure of {event.request_id} does not name the unsafe pages {pages}"
                    raise Violation(Property.FENCE_FAILED_IS_TRUE, problem)

    def _check_no_foreign_write(self, progress: Progress) -> None:
        for address in self._cells(progress):
            found: Any = self.memory.values.get(address)
            if isinstance(found, Value) and found.model_id != progress.model_id:
                raise Violation(Property.HANDS_OFF, f"{progress.script.id} was sent another model's {found}")

    def _check_contents(self, progress: Progress, event: Event) -> str:
        """Each room was filled by one sender request that may be meant. Returns which."""
        script, origins = progress.script, []
        for place, room in zip(progress.places, script.rooms, strict=True):
            meant = [
                each.id for each in self.scenario.sends if room in each.rooms and each.after == script.after
            ]
            for address, wanted in self.pool.cells(place, "", progress.model_id).items():
                found: Any = self.memory.values.get(address)
                if wanted.token < self.scenario.prefix_tokens:
                    continue
                if found is None or found.request not in meant or found[1:] != wanted[1:]:
                    raise Violation(
                        Property.DONE_MEANS_RIGHT,
                        f"{script.id} is done, but layer {wanted.layer}, token {wanted.token}, "
                        f"head {wanted.head} holds {found or 'junk'}, not the value of {' or '.join(meant)}",
                    )
                meant = [found.request]
            origins.append(meant[0])
        if isinstance(event, RemotePrefillDone):
            token = _first_token(origins[0])
            if event.first_token != token or progress.slot_token != token.id:
                raise Violation(Property.DONE_MEANS_RIGHT, f"{script.id} is done without its first token")
        return " and ".join(origins)

    def _release(self, progress: Progress, is_unsafe: bool) -> None:
        if progress.holds_slot:
            raise Violation(Property.NO_LEAK, f"{progress.script.id} has ended, and keeps its metadata slot")
        for address in self._cells(progress):
            self.memory.values.pop(address, None)
            if not (is_unsafe and progress.unsafe):
                self.memory.lent.discard(address)
        for later in self.scripts.values() if is_unsafe else ():
            if later.script.after == progress.script.id:  # It must not get these pages.
                later.places = range(later.places.start + 2, later.places.stop + 2)
        self.scripts[progress.script.id] = Progress(progress.script, progress.places, ended=True)

    def _cells(self, progress: Progress) -> dict[int, Value]:
        cells = [self.pool.cells(place, progress.script.id, progress.model_id) for place in progress.places]
        return {address: value for each in cells for address, value in each.items()}

    def _ready(self, progress: Progress, start: int, stop: int) -> Stream | None:
        stream = Stream(progress.script.id, start, stop)
        if self.scenario.streams:
            return stream
        self.compute(stream, self.scenario.layers)
        return None

    # The words of a script.

    def _update(self, progress: Progress) -> None:
        self.update()

    def _register(self, progress: Progress) -> None:
        progress.model_id = self.model_id
        manager, pool, script, is_kv = self.manager, self.pool, progress.script, self.scenario.payload == "kv"
        infos = [BootstrapInfo(*SERVER, room) for room in script.rooms]
        if manager.IS_SENDER and is_kv:
            about = manager, script.id, script.rooms[0], None, len(pool.layers)
            is_shared = script.receivers > 1
            progress.request = (
                KVFanOutRequest(*about, script.receivers) if is_shared else KVSendRequest(*about)
            )
            progress.request.slot = progress
        elif manager.IS_SENDER:
            progress.request = EmbeddingSendRequest(manager, script.id, script.rooms[0])
        elif is_kv:
            progress.request = KVRecvRequest(manager, script.id, infos[0], None, progress)
        else:
            wanted = [
                Wanted(info, pool.shape, pool.memory(place), _NO_TENSOR, None)
                for info, place in zip(infos, progress.places, strict=True)
            ]
            ready = self._ready(progress, 0, self.scenario.tokens)
            progress.request = EmbeddingRecvRequest(manager, script.id, wanted, ready, self.gathers)
        progress.holds_slot = is_kv
        manager.register(progress.request)

    def _receive(self, progress: Progress) -> None:
        prefix_tokens, tokens = self.scenario.prefix_tokens, self.scenario.tokens
        wanted = RecvRange(self.pool.memory(progress.places[0]), tokens, prefix_tokens, tokens)
        self.manager.ctx.signal(
            progress.request, "receive", DstPages(wanted, self._ready(progress, prefix_tokens, tokens))
        )

    def _chunk(self, progress: Progress) -> None:
        self._hand_over(progress, progress.tokens_sent + 1, None)

    def _send(self, progress: Progress) -> None:
        self._hand_over(progress, self.scenario.tokens, _first_token(progress.script.id))

    def _send_without_token(self, progress: Progress) -> None:
        self._hand_over(progress, self.scenario.tokens, LATER)

    def _token(self, progress: Progress) -> None:
        self.manager.ctx.signal(progress.request, "first_token", _first_token(progress.script.id))

    def _hand_over(self, progress: Progress, stop: int, token: Any) -> None:
        ready, last = self._ready(progress, progress.tokens_sent, stop), stop == self.scenario.tokens
        if last and self.pool.layers.stop < self.scenario.layers:
            token = FirstToken(0)  # An earlier stage's must be ignored.
        memory, progress.tokens_sent = self.pool.memory(progress.places[0], stop), stop
        if self.scenario.payload == "kv":
            self.manager.ctx.signal(progress.request, "send", KVChunk(stop, last, memory, ready, token))
        else:
            self.manager.ctx.signal(
                progress.request, "send", Tensors(stop, last, memory, ready, shape=self.pool.shape)
            )


def _first_token(request_id: str) -> FirstToken:
    return FirstToken(ord(request_id))
