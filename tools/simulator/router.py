"""Hands each request to its hosts, and judges how it ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pdfsm._events import Failed
from pdfsm.check.properties import Property, Violation
from pdfsm.protocol.link.request import Request
from tools.simulator import checks
from tools.simulator.affected import Affected
from tools.simulator.clock import Clock
from tools.simulator.embedding import EmbeddingReceive, EmbeddingSend
from tools.simulator.host import Host
from tools.simulator.kv import KVReceive, KVSend
from tools.simulator.requests import GroupRequest, RankRequest, has_mixed_versions
from tools.simulator.scenario import Instance, Item, RoutedRequest, Scenario

_QUIET_S = 0.5
"""Longer than any message or transfer takes without a fault."""
_TRANSFER_S = 0.1
"""Longer than each of a long series of transfers takes."""
_SIDES: dict[str, tuple[type[GroupRequest], type[GroupRequest]]] = {
    "kv": (KVSend, KVReceive),
    "embedding": (EmbeddingSend, EmbeddingReceive),
}


class Router:
    def __init__(
        self, clock: Clock, scenario: Scenario, hosts: Mapping[Instance, Host], affected: Affected
    ) -> None:
        self.clock, self.scenario, self.hosts, self.affected = clock, scenario, hosts, affected
        self.unended = 0
        self._sides: dict[RoutedRequest, list[GroupRequest]] = {}
        """Of each request that has not ended: its senders, and then its receivers."""
        self._followers: dict[RoutedRequest, RoutedRequest] = {}
        self._hasty: set[RoutedRequest] = set()
        """The requests that reuse a room while news of its last use may still be about."""
        self.is_timed = all(each.kind != "pause" for each in scenario.faults)
        """Whether a request that nothing holds up must end soon."""
        self.has_unnoticed_deaths = False
        """Whether a request may first go to a dead peer, which costs a ping's interval."""

    def add(self, routed: RoutedRequest) -> None:
        self.unended += 1
        if routed.after is None:
            self.clock.after(routed.start_s, self._start, routed)
        else:
            self._followers[routed.after] = routed

    def live_ranks(self) -> list[RankRequest]:
        return [
            rank
            for sides in self._sides.values()
            for side in sides
            for rank in side.ranks
            if not rank.is_over
        ]

    def abort(self, request: Request, at_sender: bool) -> None:
        """On any side of it, or on a sender."""
        for rank in self.live_ranks():
            if rank.request is request:
                sides = self._sides[rank.group.routed]
                self.clock.random.choice(
                    sides[: len(rank.group.routed.items)] if at_sender else sides
                ).abort()

    def rivals(self, routed: RoutedRequest, item: Item) -> Sequence[Item]:
        if routed.flaw != "collision" and self._is_sound(routed):
            return [item]
        return [each for other in self.scenario.requests for each in other.items if each.room == item.room]

    def note_ended(self, routed: RoutedRequest) -> None:
        sides = self._sides[routed]
        if not all(each.is_over for each in sides):
            return
        del self._sides[routed]
        self.unended -= 1
        # Requests that collide meet each other's sides.
        is_mixed = has_mixed_versions(sides) or (routed.flaw == "collision" and bool(self.scenario.updates))
        if is_sound := self._is_sound(routed):
            self._check_time(routed, sides)
            checks.check_endings(routed, sides, is_mixed)
            if routed.flaw == "surplus" and not is_mixed:
                checks.check_one_is_refused(routed, sides)
        elif routed.flaw is None and routed not in self._hasty and not self.affected.has_a_side_of(routed):
            checks.check_that_news_came(sides[-1])
        if (
            routed.more_receivers
            and routed not in self._hasty
            and routed.flaw not in ("collision", "surplus")
        ):
            self._check_each_receiver(routed, sides)
        ending = next((rank.ending for rank in sides[-1].ranks if rank.ending), None)
        outcome = ending.reason.value if isinstance(ending, Failed) else "done" if ending else "receiver_gone"
        self.clock.counts["outcome", outcome] += 1
        if follower := self._followers.pop(routed, None):
            # News of a failure may still be on its way, or be kept for a side that never came.
            has_settled = routed.flaw in ("abort", "mismatch", "stuck") and follower.start_s >= _QUIET_S
            if not is_sound or is_mixed or not (routed.flaw is None or has_settled):
                self._hasty.add(follower)
            self.clock.after(follower.start_s, self._start, follower)

    def check_progress_without_polls(self) -> None:
        for routed, sides in self._sides.items():
            receiver, is_due = sides[-1], self._waited_s(sides) > 2 * _QUIET_S
            is_fair = not self.affected.by_any_fault and routed.flaw is None and routed not in self._hasty
            if is_due and is_fair and isinstance(receiver, KVReceive) and not has_mixed_versions(sides):
                for rank in receiver.ranks:
                    if not rank.is_over and rank.live.lacks(rank.live.places[0], receiver.item.content):
                        raise Violation(
                            Property.SERVED_AT_ONCE, f"the bytes of {rank.where} waited for a poll"
                        )

    def _start(self, routed: RoutedRequest) -> None:
        clock, (send, receive) = self.clock, _SIDES[self.scenario.payload]
        parts: list[tuple[type[GroupRequest], Host, Item | None, int]]
        parts = [(send, self.hosts[item.sender], item, 0) for item in routed.items]
        for sample, receiver in enumerate(routed.receivers):
            parts += [(receive, self.hosts[stage], None, sample) for stage in receiver.stages]
        suspects = parts
        if routed.flaw in ("absent_rank", "late_rank"):
            suspects = [part for part in parts if part[1].instance.ranks > 1]
            routed.flaw = routed.flaw if suspects else None
        if routed.flaw == "stuck" and self.scenario.payload == "kv":  # No earlier stage's token is awaited.
            suspects = parts[len(routed.items) - 1 :]
        culprit = clock.random.choice(suspects or parts)
        clock.counts["requests"] += 1
        if routed.flaw:
            clock.counts["fault", routed.flaw] += 1
        clock.say("router", f"{routed.name} flaw={routed.flaw} rooms={[item.room for item in routed.items]}")
        sides = self._sides[routed] = []
        for part in parts:
            is_guilty = part is culprit or (routed.flaw == "abort" and clock.chance(0.2))
            flaw = (routed.flaw or ("queue" if routed.queue_s else None)) if is_guilty else None
            sides.append(part[0](self, routed, part[1], part[2], flaw, part[3]))
            clock.after(clock.jitter(0.1 if clock.chance(0.1) else 0.01), sides[-1].start)

    def _check_each_receiver(self, routed: RoutedRequest, sides: Sequence[GroupRequest]) -> None:
        """Whatever became of the others, one whose own way was clear succeeds, and does not wait for them."""
        senders, receivers = sides[: len(routed.items)], sides[len(routed.items) :]
        for sample, receiver in enumerate(routed.receivers):
            own = [*senders, *(each for each in receivers if each.sample == sample)]
            is_flawed = any(each.flaw for each in own) or has_mixed_versions(own)
            if not (self.affected.has_the_way_to(routed, receiver) or is_flawed):
                checks.check_success(own)
                fault_rate = self.scenario.operation_fault_rate + self.scenario.call_fault_rate
                is_quiet = self.is_timed and not fault_rate
                done_s = max(each.ended_s for each in own[len(senders) :])
                if is_quiet and (waited_s := self._waited_s(own) - (self.clock.now - done_s)) > 3 * _QUIET_S:
                    problem = f"{own[-1].id} waited {waited_s:.2f} s for another receiver"
                    raise Violation(Property.SERVED_AT_ONCE, problem)

    def _is_sound(self, routed: RoutedRequest) -> bool:
        room = routed.items[0].room
        twins = self.scenario.requests if routed.flaw == "collision" else [routed]
        return routed not in self._hasty and not any(
            self.affected.has(each) for each in twins if each.items[0].room == room
        )

    def _waited_s(self, sides: Sequence[GroupRequest]) -> float:
        """Since every rank of every side had handed over all that it will."""
        times = [rank.handed_over_s for side in sides for rank in side.ranks]
        return 0 if None in times else self.clock.now - max(filter(None, times))

    def _check_time(self, routed: RoutedRequest, sides: Sequence[GroupRequest]) -> None:
        scenario, affected = self.scenario, self.affected
        if not self.is_timed or len(scenario.requests) > 6:
            return
        is_smooth = not (affected.by_any_fault or self._hasty or self.has_unnoticed_deaths) and all(
            each.flaw in (None, "abort", "mismatch") and not each.queue_s for each in scenario.requests
        )
        moved_bytes = max(rank.request.moved_bytes if rank.request else 0 for rank in sides[-1].ranks)
        transfers = moved_bytes / max(path.max_transfer_bytes * path.max_in_flight for path in scenario.paths)
        took_s = self.clock.now - sides[0].created_s
        if is_smooth and took_s > max(2 * _QUIET_S, transfers * _TRANSFER_S):
            raise Violation(
                Property.TOLD_AT_ONCE, f"{routed.name} took {took_s:.2f} s with nothing to wait for"
            )
        if routed.flaw is not None or scenario.operation_fault_rate or scenario.call_fault_rate:
            return
        # Lost senders keep their slots of a receiver's ring until the fence, and a few wide units fill it.
        is_shared = len(scenario.senders) > 1 and scenario.unit_bytes > 256
        if not is_shared and (waited_s := self._waited_s(sides)) > 3 * _QUIET_S:
            problem = f"{routed.name} waited {waited_s:.2f} s, though both its sides and their link were well"
            raise Violation(Property.SERVED_AT_ONCE, problem)
