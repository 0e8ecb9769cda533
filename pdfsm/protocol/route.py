"""The search for a sender's ranks through its bootstrap server: `specs/route.toml`."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.commands import LookUp
from pdfsm.wire.messages import Address, spell
from pdfsm.wire.routes import NoRoute, RouteTable

if TYPE_CHECKING:
    from pdfsm.protocol.claims import Item
    from pdfsm.protocol.receiver import ReceiverNode


class Route(Record):
    __slots__ = ("ended", "node", "problem", "server", "waiting")

    SPEC = "route"
    SIGNALS = frozenset({"wanted", "answered", "closing"})

    def __init__(self, node: ReceiverNode, server: Address) -> None:
        super().__init__()
        self.node, self.server = node, server
        self.problem = "it has not answered yet"
        self.waiting: dict[Item, None] = {}
        self.ended: OrderedDict[int, tuple[Item, float]] = OrderedDict()
        """By room: items that ended before the sender heard of them, and until when it is to be told."""

    def add(self, item: Item) -> None:
        self.waiting[item] = None
        self.ended.pop(item.info.room, None)

    def keep_ending(self, item: Item) -> None:
        del self.waiting[item]
        self.ended[item.info.room] = item, self.node.driver.now + self.node.config.bootstrap_timeout_s
        if len(self.ended) > self.node.config.max_unclaimed_rooms:
            self.ended.popitem(last=False)

    @guard
    def has_no_waiters(self) -> bool:
        return not (self.waiting or self.ended)

    @guard
    def has_table(self, answer: RouteTable | NoRoute) -> bool:
        return isinstance(answer, RouteTable)

    @guard
    def is_final(self, answer: NoRoute) -> bool:
        return answer.final

    @action
    def look_up(self) -> None:
        self.node.commands.append(LookUp(self, self.server))

    @action
    def hand_out(self, table: RouteTable) -> None:
        self.node.tables[self.server] = table
        self.problem = (
            f"of its {table.dp_size} DP groups only {sorted(table.groups)} have registered all ranks"
        )
        for room, (item, _) in list(self.ended.items()):
            if self.node.can_route(item):
                del self.ended[room]
                item.close(self.node.claim(item))
        for item in [item for item in self.waiting if self.node.can_route(item)]:
            del self.waiting[item]
            self.node.signal(item.request, "routed", item)

    @action
    def note_problem(self, answer: NoRoute) -> None:
        self.problem = answer.why

    @action
    def fail_waiting(self) -> None:
        problem = f"the bootstrap server at {spell(self.server)} cannot be used: {self.problem}"
        failure = self.node.failure(FailureReason.BOOTSTRAP_REFUSED, problem)
        for item in self.waiting:
            self.node.signal(item.request, "broken", failure)

    @action
    def drop_old_endings(self) -> None:
        while self.ended and next(iter(self.ended.values()))[1] <= self.node.driver.now:
            self.ended.popitem(last=False)

    @action
    def forget(self) -> None:
        del self.node.routes[self.server]
