"""What the faults so far may have broken. Every other request must end as if there had been none."""

from __future__ import annotations

from collections.abc import Iterable

from tools.simulator.scenario import Instance, RoutedRequest


class Affected:
    def __init__(self) -> None:
        self.instances: set[Instance] = set()
        self.pairs: set[frozenset[Instance]] = set()
        self.rooms: set[int] = set()
        self.by_any_fault = False
        """Even by one that must fail nothing."""

    def add(self, *instances: Instance, rooms: Iterable[int] = ()) -> None:
        """One instance as a whole, or the links between two."""
        self.by_any_fault = True
        self.rooms.update(rooms)
        if len(instances) == 1:
            self.instances.add(instances[0])
        elif instances:
            self.pairs.add(frozenset(instances))

    def clear(self) -> None:
        self.instances, self.pairs, self.rooms, self.by_any_fault = set(), set(), set(), False

    def has_a_side_of(self, request: RoutedRequest) -> bool:
        receivers = [stage for each in request.receivers for stage in each.stages]
        return not self.instances.isdisjoint([*receivers, *(item.sender for item in request.items)])

    def has(self, request: RoutedRequest) -> bool:
        return any(self.has_the_way_to(request, each) for each in request.receivers)

    def has_the_way_to(self, request: RoutedRequest, receiver: Instance) -> bool:
        return any(
            item.room in self.rooms
            or not self.instances.isdisjoint((item.sender, stage))
            or frozenset((item.sender, stage)) in self.pairs
            for item in request.items
            for stage in receiver.stages
        )
