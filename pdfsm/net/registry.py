"""What the bootstrap server knows: the sender ranks that have registered."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import attrs

from pdfsm.wire.messages import WIRE_VERSION, Address
from pdfsm.wire.routes import ROUTES_VERSION, Payload, Registration, RouteTable, SenderGroup

REFRESH_INTERVAL_S = 2.0
MAX_REGISTRATIONS = 65536
_STALE_AFTER_S = 3 * REFRESH_INTERVAL_S


def foreign_group(addresses: Sequence[Address]) -> SenderGroup:
    """TokenSpeed has no epoch, but its ports are random, which serves as one."""
    digest = hashlib.blake2b(repr(list(addresses)).encode(), digest_size=7).digest()
    return SenderGroup(int.from_bytes(digest), tuple(addresses), foreign=True, wire=WIRE_VERSION)


@attrs.frozen
class _Entry:
    registration: Registration
    time_s: float

    def is_stale(self, now: float) -> bool:
        return self.registration.pdfsm is not None and now - self.time_s > _STALE_AFTER_S


def _deployment(registration: Registration) -> tuple[Payload, int, int]:
    listing = registration.pdfsm
    return (
        listing.payload if listing else "embedding",
        listing.protocol if listing else ROUTES_VERSION,
        registration.dp_size,
    )


class Registry:
    def __init__(self) -> None:
        self._entries: dict[tuple[int, int], _Entry] = {}
        self.latest: Registration | None = None

    def put(self, registration: Registration, now: float) -> None:
        """Raises `ValueError` if it contradicts ranks that are still alive."""
        place, listing = divmod(registration.engine_rank, registration.ranks), registration.pdfsm
        if listing is not None and listing.leaving:
            known = self._entries.get(place)
            if known and known.registration.pdfsm and known.registration.pdfsm.epoch == listing.epoch:
                del self._entries[place]
            return
        if self.latest is not None and _deployment(self.latest) != _deployment(registration):
            if any(not entry.is_stale(now) for other, entry in self._entries.items() if other != place):
                raise ValueError(
                    f"(payload, protocol, dp_size) is {_deployment(registration)}, but "
                    f"{_deployment(self.latest)} for the ranks that have registered"
                )
            self._entries.clear()
        if place not in self._entries and len(self._entries) >= MAX_REGISTRATIONS:
            raise ValueError(f"the limit of {MAX_REGISTRATIONS} registered ranks is reached")
        self._entries[place], self.latest = _Entry(registration, now), registration

    def address(self, dp_rank: int, rank: int) -> Address | None:
        entry = self._entries.get((dp_rank, rank))
        return None if entry is None else (entry.registration.rank_ip, entry.registration.rank_port)

    def table(self) -> RouteTable | None:
        if self.latest is None:
            return None
        payload, protocol, dp_size = _deployment(self.latest)
        groups = {dp_rank: self._group(dp_rank) for dp_rank, rank in self._entries if rank == 0}
        return RouteTable(
            protocol, payload, dp_size, {dp_rank: group for dp_rank, group in groups.items() if group}
        )

    def errors(self, now: float) -> list[str]:
        if self.latest is None:
            return ["no rank has registered"]
        problems = []
        for dp_rank in range(self.latest.dp_size):
            first = self._entries.get((dp_rank, 0))
            for rank in range(first.registration.ranks if first else 1):
                entry = self._entries.get((dp_rank, rank))
                if entry is None or entry.is_stale(now):
                    problems.append(
                        f"rank {rank} of DP group {dp_rank} "
                        f"{'has gone silent' if entry else 'is not registered'}"
                    )
                elif entry.registration.pdfsm and entry.registration.pdfsm.error:
                    problems.append(f"rank {rank} of DP group {dp_rank}: {entry.registration.pdfsm.error}")
        return problems

    def _group(self, dp_rank: int) -> SenderGroup | None:
        first = self._entries[dp_rank, 0].registration
        entries = [self._entries.get((dp_rank, rank)) for rank in range(first.ranks)]
        members = [entry.registration for entry in entries if entry is not None]
        if len(members) < first.ranks or len({each.pdfsm and each.pdfsm.epoch for each in members}) > 1:
            return None
        addresses = tuple((each.rank_ip, each.rank_port) for each in members)
        return (
            SenderGroup(first.pdfsm.epoch, addresses, first.pdfsm.layout, wire=first.pdfsm.wire)
            if first.pdfsm
            else foreign_group(addresses)
        )
