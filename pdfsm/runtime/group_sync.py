"""How the ranks of a group meet in the constructor, and exchange their votes in `poll()`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable, Sequence

import msgspec

from pdfsm.fsm.agreement import Vote
from pdfsm.net.doorbell import BYTES_PER_RANK, Doorbell, SharedDoorbell, SocketDoorbell
from pdfsm.net.group import Group, GroupError
from pdfsm.transports.base import TransportError
from pdfsm.transports.memory import SharedFile, map_shared
from pdfsm.transports.sharing import machine
from pdfsm.wire.messages import Address, Failure, Receipt, Served

_encode = msgspec.msgpack.Encoder().encode
_decode_votes = msgspec.msgpack.Decoder(list[tuple[bytes, str, Failure | Receipt | Served | None]]).decode


class _Member(msgspec.Struct, frozen=True):
    problem: str = ""
    address: tuple[str, int] = ("", 0)
    bootstrap: tuple[str, int] | None = None
    config_hash: bytes = b""
    epoch: int = 0
    machine: str = ""
    process: int = 0
    doorbell: str = ""
    specs: str = ""


def report_failed_start(group: Group, error: BaseException) -> None:
    """Joins the constructor's collective all the same, so that the other ranks fail now and learn why."""
    with contextlib.suppress(RuntimeError):
        group.gather(_encode(_Member(problem=ascii(error))))


class GroupSync:
    def __init__(
        self,
        group: Group,
        address: Address,
        bootstrap: Address | None,
        common: object,
        specs: str,
        timeout_s: float,
    ) -> None:
        """`common` is whatever must be the same on all ranks."""
        self.group, self.polls, self._nudged = group, 0, 0
        self.nudge: Callable[[list[Address], int], None] = lambda _siblings, _polls: None
        shared = SharedFile(BYTES_PER_RANK * group.size) if group.rank == 0 and group.size > 1 else None
        digest = hashlib.sha256(repr(common).encode()).digest()
        ours = _Member(
            "",
            address,
            bootstrap,
            digest,
            secrets.randbits(62),
            machine(),
            os.getpid(),
            shared.name if shared else "",
            specs,
        )
        try:
            members = [msgspec.msgpack.decode(each, type=_Member) for each in group.gather(_encode(ours))]
        except GroupError as error:
            cause = f"not every rank made this endpoint within group_timeout_s={timeout_s:g}"
            raise GroupError(f"{cause}: {error}") from None
        for rank, member in enumerate(members):
            if member.problem:
                raise RuntimeError(f"rank {rank} of the group could not start: {member.problem}")
        for rank, member in enumerate(members):
            if member.config_hash != members[0].config_hash:
                raise ValueError(
                    f"ranks 0 and {rank} of the group differ in their role, cache shape, secret or DP rank, "
                    "or in their pipeline stage or Config.insecure"
                )
            if member.specs != members[0].specs:
                raise ValueError(
                    f"ranks 0 and {rank} of the group run different specs ({members[0].specs} and "
                    f"{member.specs}): give all ranks the same files in spec_dir"
                )
        self.epoch, self.bootstrap = members[0].epoch, members[0].bootstrap
        others = [rank for rank in range(group.size) if rank != group.rank]
        self._siblings = [(group.hosts[rank], members[rank].address[1]) for rank in others]
        self.doorbell = self._choose_doorbell(members, timeout_s) if group.size > 1 else None

    def has_news(self) -> bool:
        """A poll is this and `ring`. It counts once `ring` returns, and until then may be repeated."""
        assert self.doorbell is not None
        return self.doorbell.listen(self.polls, self._wake_laggards)

    def exchange(self, votes: Sequence[Vote]) -> list[Sequence[Vote]]:
        return [_decode_votes(each) for each in self.group.gather(_encode(votes))]

    def ring(self, news: bool) -> None:
        assert self.doorbell is not None
        self.doorbell.ring(self.polls + 1, news)
        if news:
            self._ask_for(self.polls + 2)
        self.polls += 1

    def leave(self) -> None:
        doorbell, self.doorbell = self.doorbell, None
        if doorbell is not None:
            doorbell.close()
            self.group.close()
            self._ask_for(self.polls + 2)  # The second poll finds this rank gone.

    def _wake_laggards(self) -> None:
        self._ask_for(self.polls)

    def _ask_for(self, polls: int) -> None:
        if polls > self._nudged:
            self.nudge(self._siblings, polls)
            self._nudged = polls

    def _choose_doorbell(self, members: list[_Member], timeout_s: float) -> Doorbell:
        memory = None
        if all(member.machine == members[0].machine for member in members):
            with contextlib.suppress(TransportError):
                memory = map_shared(members[0].doorbell, BYTES_PER_RANK * len(members), timeout_s)
        if all(self.group.gather(b"" if memory is None else b"mapped")) and memory is not None:
            for link in self.group.doorbell_links.values():
                link.close()
            return SharedDoorbell(memory, self.group.rank, [member.process for member in members], timeout_s)
        return SocketDoorbell(self.group)
