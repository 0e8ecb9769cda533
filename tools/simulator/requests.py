"""When a host acts for one request, whatever it moves: as a group, and on each of its ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from pdfsm._events import BootstrapInfo, Event, Failed, FailureReason
from pdfsm.check.fake.host import ALL_LAYERS, HostRequest, Stream
from pdfsm.check.properties import Property, Violation
from pdfsm.protocol.link.request import Request
from tools.simulator.affected import Affected
from tools.simulator.host import Host, Scheduler
from tools.simulator.scenario import Item, RoutedRequest, Scenario

ABORT_DETAIL = "the user left"
LAYER_S = 0.01
_LAG_S = 0.004


class Router(Protocol):
    scenario: Scenario
    affected: Affected

    def rivals(self, routed: RoutedRequest, item: Item) -> Sequence[Item]:
        """The items that a receiver cannot tell from its own."""

    def note_ended(self, routed: RoutedRequest) -> None: ...


def has_mixed_versions(sides: Iterable[GroupRequest]) -> bool:
    return len({rank.live.model_id for side in sides for rank in side.ranks if rank.request is not None}) > 1


class RankRequest:
    """A `HostRequest` in time."""

    live: HostRequest

    def __init__(self, group: GroupRequest, scheduler: Scheduler) -> None:
        self.group, self.scheduler, self.process = group, scheduler, scheduler.process
        self.where = f"{group.id} on {scheduler.name}"
        self.ending: Event | None = None
        self.handed_over_s: float | None = None
        self.is_over = False
        self.next_call_s = self._stream_free_s = 0.0

    @property
    def request(self) -> Request | None:
        return self.live.request if hasattr(self, "live") else None

    @property
    def lacks_a_rank(self) -> bool:
        return self.group.flaw == "absent_rank"

    @property
    def may_lack_a_rank(self) -> bool:
        return bool(self.group.flaw) or self.process.instance in self.group.router.affected.instances

    def on_stream(self, stream: Stream, layers: int = ALL_LAYERS) -> None:
        """Queues work on the device. The scheduler drops it once the request has ended."""
        clock = self.process.clock
        self._stream_free_s = max(self._stream_free_s, clock.now) + clock.jitter(LAYER_S)
        clock.at(self._stream_free_s, self._work, stream, layers)

    def device_work(self, tokens: range, is_busy: bool) -> Stream:
        """It is done now, or soon, or for a stuck request never."""
        stream = Stream(self.group.id, tokens)
        if not is_busy:
            self.live.advance(stream)
        elif self.group.flaw != "stuck":
            self.on_stream(stream)
        return stream

    def on_event(self, event: Event) -> None:
        found = self.live.take(event, self.group.meant())
        if not self.live.has_ended:
            self.group.bootstrap()
            return
        self.ending = event
        if found:
            self.group.compare(self, found)
        if isinstance(event, Failed) and event.reason is FailureReason.FENCE_FAILED:
            self.group.give_up_pages(event)
        self.retire()

    def retire(self) -> None:
        if not self.is_over:
            self.is_over = True
            self.group.note_retired()

    def _work(self, stream: Stream, layers: int) -> None:
        if not self.is_over:
            self.live.advance(stream, layers)
            self.process.wake()


class GroupRequest:
    """One side of a routed request. Each call reaches each rank at a time of its own, and in order."""

    def __init__(
        self,
        router: Router,
        routed: RoutedRequest,
        host: Host,
        item: Item | None,
        flaw: str | None,
        sample: int = 0,
    ) -> None:
        """A sender has one `item`, and a receiver all. `sample` tells the receivers of one room apart."""
        self.router, self.routed, self.host, self.flaw = router, routed, host, flaw
        self.clock, self.scenario, self.item = host.clock, router.scenario, item or routed.items[0]
        is_one_of_many = item is not None and len(routed.items) > 1 and self.scenario.payload != "kv"
        self.id = f"{routed.name}/{routed.items.index(self.item)}" if is_one_of_many else routed.name
        self.id, self.sample = self.id + f"+{sample}" * bool(sample), sample
        self.ranks = [RankRequest(self, each) for each in host.schedulers]
        self.pages: list[int] = []
        self.created_s, self.ended_s, self.is_over = host.clock.now, 0.0, False
        self._found: list[int] = []
        self._is_bootstrapped = self._has_begun = False

    def start(self) -> None:
        clock, odd = self.clock, self.clock.random.choice(self.ranks)
        if clock.chance(0.15):
            odd.next_call_s = clock.now + clock.random.uniform(0, 0.2)
        if self.flaw == "late_rank":
            timeout_s = self.host.instance.config.group_timeout_s
            odd.next_call_s = clock.now + timeout_s * clock.random.uniform(0.9, 1.5)
        for each in self.ranks:
            if (
                self.flaw == "lonely"
                or not each.process.is_alive
                or (each is odd and self.flaw == "absent_rank")
            ):
                each.retire()
        self.call(self._register)
        if clock.chance(0.5):
            self._begin()
        if self.flaw == "abort":
            clock.after(clock.jitter(0.06), self.abort)

    def abort(self) -> None:
        for each in [self.clock.random.choice(self.ranks)] if self.clock.chance(0.5) else self.ranks:
            self._call_on(each, self._abort, ())

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        for each in self.ranks:
            self._call_on(each, function, arguments)

    def bootstrap(self) -> None:
        if not self._is_bootstrapped:
            self._is_bootstrapped = True
            self._begin()
            self.host.deal_pages()

    def give_up_pages(self, event: Failed) -> None:
        if not any(each.cannot_fence for each in self.host.processes):
            raise Violation(Property.FENCE_FAILED_IS_TRUE, f"every fence of {self.host.name} worked: {event}")
        self.router.affected.add(self.host.instance)
        self.host.doom()

    def note_retired(self) -> None:
        if all(each.is_over for each in self.ranks):
            self.is_over, self.ended_s = True, self.clock.now
            if not self.host.is_doomed:
                self.host.free_pages += self.pages
                self.host.deal_pages()
            self.router.note_ended(self.routed)

    def info(self, item: Item) -> BootstrapInfo:
        config = item.sender.config
        return BootstrapInfo(*item.sender.server, item.room, config.dp_rank if config.dp_size > 1 else None)

    def meant(self) -> list[list[int]]:
        """The values must be the item's own. Without a fingerprint, a rival's are all that anyone can ask."""
        rivals = (
            [item] if self.routed.fingerprint else self.router.rivals(self.routed, item)
            for item in self.items
        )
        return [[each.content for each in items] for items in rivals]

    def compare(self, rank: RankRequest, found: list[int]) -> None:
        if has_mixed_versions([self]):
            raise Violation(Property.DONE_MEANS_RIGHT, f"{rank.where} is done on mixed weights")
        self._found = self._found or found
        if self._found != found:
            raise Violation(Property.DONE_MEANS_RIGHT, f"{rank.where} has other values than its other ranks")

    def _call_on(self, rank: RankRequest, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if not rank.is_over:
            rank.next_call_s = max(rank.next_call_s, self.clock.now + self.clock.jitter(_LAG_S))
            self.clock.at(
                rank.next_call_s, self.host.call, rank.scheduler, self._run, function, rank, arguments
            )

    def _run(self, function: Callable[..., None], rank: RankRequest, arguments: tuple[Any, ...]) -> None:
        if rank.scheduler.is_closing and rank.request is None:
            rank.retire()
        elif not rank.is_over:
            if self.clock.transcript:
                name = function.__name__.lstrip("_")
                self.clock.say(rank.process.name, f"{name}({self.id}) {arguments or ''}")
            function(rank, *arguments)
            rank.process.wake()
            if self.clock.chance(0.05):
                self.host.wake()

    def _register(self, rank: RankRequest) -> None:
        rank.live = HostRequest(rank.process.rank, self.id, rank.scheduler.model_id, self.item.content)
        rank.scheduler.live[self.id] = rank
        self.register(rank)

    def _abort(self, rank: RankRequest) -> None:
        if rank.request is not None:
            rank.live.signal("abort", ABORT_DETAIL)
            if self.host.instance.is_sender and self.page_count and self.clock.chance(0.5):
                rank.process.turn()  # As `release` does. Then another request gets the pages.
                rank.live.overwrite()

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.clock.after(self.routed.queue_s if self.flaw == "queue" else 0, self._leave_queue)

    def _leave_queue(self) -> None:
        self.host.waiting.append(self._take_pages)
        self.host.deal_pages()

    def _take_pages(self) -> bool:
        """Freed pages go out again first. A send ahead of `Bootstrapped` must leave enough for one behind."""
        instance, free = self.host.instance, self.host.free_pages
        is_ahead = bool(self.page_count) and instance.is_sender and not self._is_bootstrapped
        if self.is_over:
            return True
        if self.page_count + is_ahead * -(-self.scenario.max_size // instance.page_size) > len(free):
            return False
        self.pages = [free.pop() for _ in range(self.page_count)]
        self.hand_over()
        return True

    # What a payload and a side add.

    @property
    def page_count(self) -> int:
        return 0

    @property
    def items(self) -> Sequence[Item]:
        return [self.item]

    def register(self, rank: RankRequest) -> None:
        raise NotImplementedError

    def hand_over(self) -> None:
        """The pages are there."""
