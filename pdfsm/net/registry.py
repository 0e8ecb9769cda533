"""What the bootstrap server knows: the sender ranks that have registered."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence

import attrs
import msgspec

from pdfsm.wire.messages import Address
from pdfsm.wire.routes import (
    NO_WIRE,
    ROUTES_VERSION,
    Complaint,
    Payload,
    Registration,
    RouteTable,
    SenderGroup,
)

REFRESH_INTERVAL_S = 2.0
MAX_REGISTRATIONS = 65536
_LISTED_STAGES, _KEPT_COMPLAINTS = 16, 64
_STALE_AFTER_S = 3 * REFRESH_INTERVAL_S


def unlisted_group(addresses: Sequence[Address]) -> SenderGroup:
    """TokenSpeed has no epoch, but its ports are random, which serves as one."""
    digest = hashlib.blake2b(repr(list(addresses)).encode(), digest_size=7).digest()
    return SenderGroup(int.from_bytes(digest), tuple(addresses), wire=NO_WIRE)


@attrs.frozen
class _Entry:
    registration: Registration
    time_s: float

    def is_stale(self, now: float) -> bool:
        return self.registration.pdfsm is not None and now - self.time_s > _STALE_AFTER_S


def _deployment(registration: Registration) -> tuple[Payload, int, int, int]:
    listing = registration.pdfsm
    if listing is None:
        return "embedding", ROUTES_VERSION, registration.dp_size, 1
    return listing.payload, listing.protocol, registration.dp_size, listing.pp_size


class Registry:
    def __init__(self) -> None:
        self._entries: dict[tuple[int, int, int], _Entry] = {}
        """By DP rank, pipeline stage and rank."""
        self.latest: Registration | None = None
        self._table: RouteTable | None = None
        self._complaints: dict[Address, Complaint] = {}
        """The latest of each receiver rank."""

    def complain(self, complaint: Complaint) -> None:
        self._complaints.pop(complaint.receiver, None)
        if complaint.problem:
            self._complaints[complaint.receiver] = complaint
        if len(self._complaints) > _KEPT_COMPLAINTS:
            del self._complaints[next(iter(self._complaints))]

    def complaints_about(self, registration: Registration) -> list[Complaint]:
        address = registration.rank_ip, registration.rank_port
        return [each for each in self._complaints.values() if each.sender == address]

    def put(self, registration: Registration, now: float) -> None:
        """Raises `ValueError` if it contradicts ranks that are still alive."""
        place, listing = registration.place, registration.pdfsm
        if place not in self._entries or self._entries[place].registration != registration:
            self._table = None
        if listing is not None and listing.leaving:
            known = self._entries.get(place)
            if known and known.registration.pdfsm and known.registration.pdfsm.epoch == listing.epoch:
                del self._entries[place]
            return
        if self.latest is not None and _deployment(self.latest) != _deployment(registration):
            if any(not entry.is_stale(now) for other, entry in self._entries.items() if other != place):
                raise ValueError(
                    f"(payload, protocol, dp_size, pp_size) is {_deployment(registration)}, but "
                    f"{_deployment(self.latest)} for the ranks that have registered"
                )
            self._entries.clear()
        if place not in self._entries and len(self._entries) >= MAX_REGISTRATIONS:
            raise ValueError(f"the limit of {MAX_REGISTRATIONS} registered ranks is reached")
        self._entries[place], self.latest = _Entry(registration, now), registration

    def address(self, dp_rank: int, rank: int) -> Address | None:
        entry = self._entries.get((dp_rank, 0, rank))
        return None if entry is None else (entry.registration.rank_ip, entry.registration.rank_port)

    def table(self) -> RouteTable | None:
        if self.latest is None or self._table is not None:
            return self._table
        payload, protocol, dp_size, pp_size = _deployment(self.latest)
        groups, partial, missing = dict[int, SenderGroup](), dict[int, SenderGroup](), list[str]()
        for dp_rank in dict.fromkeys(place[0] for place in self._entries):
            stages = [self._group(dp_rank, stage, pp_size) for stage in range(pp_size)]
            if found := list(filter(None, stages)):
                listed = groups if all(stages) else partial
                listed[dp_rank] = msgspec.structs.replace(found[0], later_stages=tuple(found[1:]))
            if pp_size > 1:
                missing += [_name(dp_rank, stage, pp_size) for stage in range(pp_size) if not stages[stage]]
        names = ", ".join(missing[:_LISTED_STAGES])
        self._table = RouteTable(protocol, payload, dp_size, groups, names, partial)
        return self._table

    def model_id(self) -> str | None:
        return _model_id(entry.registration for entry in self._entries.values())

    def errors(self, now: float) -> list[str]:
        if self.latest is None:
            return ["no rank has registered"]
        *_, dp_size, pp_size = _deployment(self.latest)
        problems: list[str] = []
        for dp_rank, stage in itertools.product(range(dp_size), range(pp_size)):
            first = self._entries.get((dp_rank, stage, 0))
            for rank in range(first.registration.ranks if first else 1):
                entry = self._entries.get((dp_rank, stage, rank))
                who = f"rank {rank} of {_name(dp_rank, stage, pp_size)}"
                if entry is None or entry.is_stale(now):
                    problems.append(f"{who} {'has gone silent' if entry else 'is not registered'}")
                elif entry.registration.pdfsm and entry.registration.pdfsm.error:
                    problems.append(f"{who}: {entry.registration.pdfsm.error}")
            if len(problems) >= MAX_REGISTRATIONS:
                break
        return problems

    def _group(self, dp_rank: int, stage: int, pp_size: int) -> SenderGroup | None:
        if (dp_rank, stage, 0) not in self._entries:
            return None
        first = self._entries[dp_rank, stage, 0].registration
        entries = [self._entries.get((dp_rank, stage, rank)) for rank in range(first.ranks)]
        members = [entry.registration for entry in entries if entry is not None]
        if len(members) < first.ranks or len({each.pdfsm and each.pdfsm.epoch for each in members}) > 1:
            return None
        addresses, listing = tuple((each.rank_ip, each.rank_port) for each in members), first.pdfsm
        if listing is None:
            return unlisted_group(addresses)
        pp_rank = stage if pp_size > 1 else None
        return SenderGroup(
            listing.epoch, addresses, listing.layout, wire=listing.wire, pp_rank=pp_rank,
            model_id=_model_id(members),
        )  # fmt: skip


def _model_id(registrations: Iterable[Registration]) -> str | None:
    """None while the ranks differ."""
    found = {each.pdfsm.model_id if each.pdfsm else None for each in registrations}
    return found.pop() if len(found) == 1 else None


def _name(dp_rank: int, stage: int, pp_size: int) -> str:
    return f"{f'stage {stage} of ' * (pp_size > 1)}DP group {dp_rank}"
