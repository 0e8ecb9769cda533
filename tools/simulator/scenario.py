"""A deployment, its requests, and what goes wrong."""

from __future__ import annotations

import random
from collections.abc import Sequence

import attrs

from pdfsm._config import Config
from pdfsm.check.fake.transport import Path
from pdfsm.wire.messages import Address
from pdfsm.wire.routes import Payload


@attrs.define(eq=False)
class Instance:
    """One tensor-parallel group, through all its restarts."""

    name: str
    is_sender: bool
    ranks: int
    config: Config
    page_size: int = 1
    pages: int = 0
    heads_first: bool = False
    shard_rows: bool = False
    server: Address = ("", 0)
    defect: str | None = None
    """What happens to each write to it: `frozen_receiver` or `unwritable_receiver`."""
    layers: range | None = None
    later_stages: list[Instance] = attrs.field(factory=list, repr=False)
    """The first stage of a pipeline stands for all."""

    @property
    def stages(self) -> list[Instance]:
        return [self, *self.later_stages]


@attrs.define(eq=False)
class Item:
    """What one room carries: `size` tokens or rows, whose values follow from `content`."""

    sender: Instance
    room: int
    size: int
    content: int
    deepstack: bool = False


@attrs.define(eq=False)
class RoutedRequest:
    """A request as the router sees it. With `after`, it reuses that one's rooms once it has ended."""

    name: str
    receiver: Instance
    items: list[Item]
    start_s: float
    fingerprint: str | None = None
    flaw: str | None = None
    after: RoutedRequest | None = None
    queue_s: float = 0.0
    """How long a host sits on it once both sides have registered."""
    more_receivers: list[Instance] = attrs.Factory(list)

    @property
    def places(self) -> int:
        """How many receivers the sender is told of."""
        return len(self.receivers) - (self.flaw == "surplus")

    @property
    def receivers(self) -> list[Instance]:
        return [self.receiver, *self.more_receivers]


@attrs.frozen
class Fault:
    kind: str
    time_s: float
    sender: Instance
    receiver: Instance
    at_transfer: int = 0
    """If set, it strikes as the run's nth write or read starts, and not at `time_s`."""


@attrs.define
class Scenario:
    payload: Payload
    paths: tuple[Path, ...]
    layers: int = 2
    heads: int = 2
    width: int = 1
    """Cells per head, or per row of an embedding."""
    cell_bytes: int = 8
    max_size: int = 8
    codec: bool = True
    noise_rate: float = 0.0
    """Of the messages, the share that arrives again, as it was or as garbage."""
    operation_fault_rate: float = 0.0
    call_fault_rate: float = 0.0
    transfer_s: float = 0.008
    """How long a write or a read takes on average."""
    senders: list[Instance] = attrs.Factory(list)
    receivers: list[Instance] = attrs.Factory(list)
    requests: list[RoutedRequest] = attrs.Factory(list)
    faults: list[Fault] = attrs.Factory(list)
    updates: list[tuple[float, Instance, int]] = attrs.Factory(list)
    """When an instance takes which weights. Each rank is `update_lag_s` behind the one before."""
    update_lag_s: float = 0.0
    _contents: int = 0

    @property
    def instances(self) -> list[Instance]:
        return [stage for each in (*self.senders, *self.receivers) for stage in each.stages]

    @property
    def unit_bytes(self) -> int:
        """The most that must move at once."""
        return self.cell_bytes * self.width * (self.heads if self.payload == "kv" else 1)

    def add_request(
        self,
        dice: random.Random,
        start_s: float,
        receiver: Instance | None = None,
        senders: Sequence[Instance] = (),
    ) -> RoutedRequest:
        count = 1 if self.payload == "kv" else dice.choice((1, 1, 1, 2, 2, 3))
        items = [
            self._item(sender, dice.randint(1, self.max_size), dice.random() < 0.3)
            for sender in senders or dice.choices(self.senders, k=count)
        ]
        items += [attrs.evolve(items[0], sender=stage) for stage in items[0].sender.later_stages]
        name, receiver = f"r{len(self.requests)}", receiver or dice.choice(self.receivers)
        self.requests.append(RoutedRequest(name, receiver, items, start_s, dice.choice((name, None))))
        return self.requests[-1]

    def add_twin(self, dice: random.Random, first: RoutedRequest, start_s: float) -> RoutedRequest:
        """Another request of the same shape in the same rooms, so that only its values tell it apart."""
        twin = self.add_request(dice, start_s)
        twin.items = [self._item(each.sender, each.size, each.deepstack, each.room) for each in first.items]
        for item in twin.items[1:] if self.payload == "kv" else ():
            item.content = twin.items[0].content
        twin.fingerprint = first.fingerprint and twin.name
        return twin

    def _item(self, sender: Instance, size: int, deepstack: bool, room: int | None = None) -> Item:
        self._contents += 1
        return Item(sender, room or 100 + self._contents, size, self._contents, deepstack)
