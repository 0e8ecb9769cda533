"""The host of both explorers: it makes a request's calls, checks its events, and takes its pages back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from pdfsm._events import (
    BootstrapInfo,
    Bootstrapped,
    Event,
    Failed,
    FailureReason,
    FirstToken,
    Later,
    RemotePrefillDone,
    UserEvent,
)
from pdfsm.check.fake.memory import Cells
from pdfsm.check.fake.places import Place, Position, Rows
from pdfsm.check.fake.rank import Rank
from pdfsm.check.properties import Property, Violation
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest, Wanted
from pdfsm.protocol.receive.kv import DstPages, KVRecvRequest
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.send.embedding import EmbeddingSendRequest, Tensors
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVChunk, KVSendRequest

ALL_LAYERS = sys.maxsize
_NO_TENSOR: Any = None


class Value(NamedTuple):
    """It differs from every other value in the run."""

    content: int
    model_id: str | None
    position: Position


@attrs.define(eq=False)
class Stream:
    """A `ReadyEvent`: the host's device work on some tokens."""

    request_id: str
    tokens: range
    is_layerwise: bool = False
    done: int = 0
    hung: bool = False

    def layers_done(self) -> int:
        return self.done

    def poll_interval_s(self, layers: int, wake: Callable[[], None]) -> float:
        return 0.001 if self.is_layerwise else 0.00025


def first_token(content: int) -> FirstToken | None:
    return FirstToken(content, logprob=-0.5, top_logprobs=[(content, -0.5)]) if content % 4 else None


@attrs.define(eq=False)
class HostRequest:
    """One request on one rank. An explorer only says when each thing happens. It is the metadata slot too."""

    rank: Rank
    id: str
    model_id: str | None
    """Of the weights, as it is registered."""
    content: int = 0
    """What a sender's values follow from."""
    places: Sequence[Place] = ()
    """One for each room."""
    prefix: int = 0
    request: Any = None
    is_bootstrapped: bool = False
    holds_slot: bool = False
    token: FirstToken | None = None
    has_ended: bool = False

    # The calls.

    def register_send(self, room: int, fingerprint: str | None, receivers: int = 1) -> None:
        manager, layout = self.rank.manager, self.rank.info.layout
        if layout is None:
            self._register(EmbeddingSendRequest(manager, self.id, room, fingerprint))
        else:
            about = manager, self.id, room, fingerprint, layout.num_layers
            self._register(KVFanOutRequest(*about, receivers) if receivers > 1 else KVSendRequest(*about))

    def register_receive(self, info: BootstrapInfo, fingerprint: str | None) -> None:
        self._register(KVRecvRequest(self.rank.manager, self.id, info, fingerprint))

    def register_items(
        self,
        infos: Sequence[BootstrapInfo],
        fingerprint: str | None,
        stream: Stream,
        gathers: list[Any] | None,
    ) -> None:
        wanted = [
            Wanted(info, rows.shape, rows.memory(rows.size), _NO_TENSOR, None)
            for info, rows in zip(infos, self.places, strict=True)
            if isinstance(rows, Rows)
        ]
        self._register(
            EmbeddingRecvRequest(self.rank.manager, self.id, wanted, _event(stream), gathers, fingerprint)
        )

    def receive(self, stream: Stream, priority: int = 0) -> None:
        (place,), self.prefix = self.places, stream.tokens.start
        wanted = RecvRange(place.memory(place.size), place.size, self.prefix, place.size)
        self.signal("receive", DstPages(wanted, _event(stream), priority))

    def send(self, stream: Stream, is_last: bool, token: FirstToken | Later | None = None) -> None:
        (place,), stop = self.places, stream.tokens.stop
        about = stop, is_last, place.memory(stop), _event(stream)
        self.signal(
            "send", Tensors(*about, shape=place.shape) if isinstance(place, Rows) else KVChunk(*about, token)
        )

    def signal(self, signal: str, fact: object) -> None:
        self.rank.submit(self.rank.driver.signal, self.request, signal, fact)

    def _register(self, request: Any) -> None:
        self.request, self.holds_slot = request, self.rank.info.layout is not None
        request.slot = self if self.holds_slot else None
        self.rank.submit(self.rank.manager.register, request)

    # The device, and the metadata slot.

    def advance(self, stream: Stream, layers: int = ALL_LAYERS) -> Stream:
        """The device is done with the first `layers`: a source has its values, and a destination is free."""
        stream.done, memory = layers, self.rank.memory
        for place in self.places:
            tokens = range(stream.tokens.start, min(stream.tokens.stop, place.size))
            cells = place.cells(tokens, None if layers == ALL_LAYERS else layers)
            if self.rank.manager.IS_SENDER:
                memory.values.update(
                    {at: Value(self.content, self.model_id, each) for at, each in cells.items()}
                )
            else:
                memory.lent.update(cells)
        return stream

    def overwrite(self) -> None:
        """Another request gets the pages."""
        for address, _ in self._cells():
            self.rank.memory.values.pop(address, None)

    def shard(self) -> Cells:
        """This rank's rows, for the gather."""
        info, values = self.rank.info, self.rank.memory.values
        shards = [
            (each, each.shape.shard(info.rank, info.ranks)) for each in self.places if isinstance(each, Rows)
        ]
        cells = [rows.cells(range(each.row_start, each.row_start + each.rows)) for rows, each in shards]
        return tuple((address, values.get(address)) for each in cells for address in each)

    def fill(self, token: FirstToken | None) -> None:
        if not self.holds_slot:
            raise Violation(
                Property.HANDS_OFF, f"the metadata slot of {self._where} is filled after it was freed"
            )
        self.token = token

    def free(self) -> None:
        if not self.holds_slot:
            raise Violation(Property.HANDS_OFF, f"the metadata slot of {self._where} is freed twice")
        self.holds_slot = False

    # The events.

    def take(self, event: Event, meant: Sequence[Sequence[int]] = ()) -> list[int]:
        """A receiver that is done must hold, for each room, one of the contents `meant`. Returns which."""
        name, found = type(event).__name__, []
        if self.has_ended or (self.is_bootstrapped and isinstance(event, Bootstrapped)):
            raise Violation(Property.ONE_ENDING, f"{self._where} gets one event too many: {name}")
        if isinstance(event, Bootstrapped | UserEvent):
            self.is_bootstrapped |= isinstance(event, Bootstrapped)
            return []
        if isinstance(event, Failed):
            if event.reason is FailureReason.MODEL_MISMATCH:
                self.check_no_other_model()
        elif not self.is_bootstrapped:
            raise Violation(Property.ONE_ENDING, f"{self._where} gets {name} without Bootstrapped")
        elif not self.rank.manager.IS_SENDER:
            found = [self._content_of(*each) for each in zip(self.places, meant, strict=True)]
            if isinstance(event, RemotePrefillDone) and not event.first_token == self.token == first_token(
                found[0]
            ):
                raise Violation(Property.DONE_MEANS_RIGHT, f"{self._where} is done without its first token")
        if self.holds_slot:
            raise Violation(Property.NO_LEAK, f"{self._where} has ended, and keeps its metadata slot")
        self.has_ended = True
        self.overwrite()
        is_alarm = isinstance(event, Failed) and event.reason is FailureReason.FENCE_FAILED
        if not (is_alarm and self.is_unsafe):
            self.rank.memory.lent.difference_update(address for address, _ in self._cells())
        return found

    @property
    def is_unsafe(self) -> bool:
        return bool(getattr(self.request, "unsafe_cause", ""))

    def lacks(self, place: Place, content: int) -> Position | None:
        """The first that does not hold its value."""
        values, cells = self.rank.memory.values, place.cells(range(self.prefix, place.size))
        return next(
            (at for address, at in cells.items() if values.get(address) != (content, self.model_id, at)), None
        )

    def _content_of(self, place: Place, meant: Sequence[int]) -> int:
        matches = [each for each in meant if self.lacks(place, each) is None]
        if not matches:
            at = self.lacks(place, meant[0]) if meant else "every position"
            raise Violation(Property.DONE_MEANS_RIGHT, f"{self._where} is done, but {at} holds a wrong value")
        # A request that is all prefix is known only by its token.
        return next((each for each in matches if first_token(each) == self.token), matches[0])

    def check_no_other_model(self) -> None:
        for address, _ in self._cells():
            if (
                isinstance(found := self.rank.memory.values.get(address), Value)
                and found.model_id != self.model_id
            ):
                raise Violation(Property.HANDS_OFF, f"{self._where} was sent another model's {found}")

    def _cells(self) -> Iterator[tuple[int, Position]]:
        return (each for place in self.places for each in place.cells(range(self.prefix, place.size)).items())

    @property
    def _where(self) -> str:
        return f"{self.id} on {self.rank.name}"


def _event(stream: Stream) -> Stream | None:
    return None if stream.done == ALL_LAYERS else stream
