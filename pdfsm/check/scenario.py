"""What a scenario can say: who takes part, what the hosts call, and what may go wrong."""

from __future__ import annotations

import enum
from typing import Literal

import attrs

from pdfsm.check.fake.transport import Path


class Fault(enum.StrEnum):
    """Each costs one of a scenario's budget. Delay is free: anything may happen arbitrarily late."""

    ABORT = "abort"
    TIMEOUT = "timeout"
    """A deadline runs out although there is still work to do."""
    SILENCE = "silence"
    """The same for a link's deadline: the other end seems frozen, and may go on afterwards."""
    PING = "ping"
    CUT = "cut"
    """A connection breaks, with all that is on its way."""
    LOSE = "lose"
    REPEAT = "repeat"
    FAIL = "fail"
    """A write, read, copy or task reports an error. A write or a read may still land."""
    HANG = "hang"
    """A write, read, task or forward pass never reports. A write or a read may still land."""
    CORRUPT = "corrupt"
    CRASH = "crash"
    RESTART = "restart"
    CLOSE = "close"
    LAG = "lag"
    """A rank casts votes, or its host aborts, between handing in its ballot and counting."""
    GUARD = "guard"
    """From now on a user's Python guard gives the opposite answer on one rank, or calls `sys.exit`."""
    UPDATE = "update"
    """One rank's host loads other weights, and calls `set_model_id`."""


@attrs.frozen
class Script:
    """What one side's hosts do for one request."""

    id: str
    calls: tuple[str, ...]
    """In order, with anything between them. The words of one entry are called back to back."""
    rooms: tuple[int, ...] = (1,)
    after: str = ""
    """It is registered once that request has ended on every rank of both sides, and reuses its pages."""
    hasty: bool = False
    """With `after`: it waits only for its own side."""
    receivers: int = 1
    ranks: tuple[int, ...] = (0, 1, 2)
    """The processes of its side that take part."""
    updated: tuple[int, ...] = ()
    """Those of them that have other weights from the start."""
    spared: bool = False
    """No fault touches it, so it must succeed."""


def _faults(names: str | frozenset[Fault]) -> frozenset[Fault]:
    return frozenset(map(Fault, names.split() if isinstance(names, str) else names))


@attrs.frozen(eq=False)
class Scenario:
    name: str
    about: str
    budget: int
    faults: frozenset[Fault] = attrs.field(default="", converter=_faults)
    deep: bool = False

    sends: tuple[Script, ...] = (Script("a", ("register send",)),)
    receives: tuple[Script, ...] = (Script("a", ("register receive",)),)
    senders: int = 1
    receivers: int = 1
    independent: bool = False
    """Whether each receiver is a group of its own."""
    sender_stages: tuple[int, ...] = ()
    receiver_stages: tuple[int, ...] = ()
    """If given, each process of the side is a pipeline stage, with so many layers."""
    together: bool = False
    """Whether a host makes its calls for all requests in one turn."""
    linked: bool = True
    """Whether the ranks have shaken hands already."""
    late_polls: tuple[Literal["sender", "receiver"], ...] = ()
    """The sides that poll at any time. The others poll as soon as they have news, and so release soonest."""
    doomed: bool = False
    """Whether the scripts alone are reason to fail."""
    sooner: str = ""
    """A deadline that is shorter than `claim_timeout_s`, and after which everyone must have been told."""
    absent: tuple[int, ...] = ()
    """The processes that never start."""
    losers: int | None = None
    """How many receivers must fail, if the scripts alone decide that."""
    targets: tuple[str, ...] = ()
    """The kinds of work that faults hit. By default any."""
    masked: bool = False
    """Whether the faults must fail no request, and so hit the work of spared ones too."""
    instant: tuple[str, ...] = ()
    """The kinds of work that end at once, and never fail."""
    harmless_clocks: tuple[str, ...] = ()
    """The deadlines that may run out at any time, at no cost."""

    payload: Literal["kv", "embedding"] = "kv"
    paths: tuple[Path, ...] = (Path("staged", "staged", 128),)
    layers: int = 1
    """For embeddings, the second is the deepstack."""
    tokens: int = 1
    prefix_tokens: int = 0
    heads: int = 1
    cell_bytes: int = 128
    """The size of one head of one token. A transfer is 128 bytes or one token, and a ring 4096."""
    streams: Literal["", "layerwise", "both", "at once"] = ""
    """How sources and destinations wait for the hosts' streams. With "at once", only sources do."""
    sharded: bool = False
    verify: bool = False

    def group_of(self, index: int) -> range:
        """Processes are numbered senders first."""
        is_sender = index < self.senders
        if self.stage_of(index)[1] > 1 or (self.independent and not is_sender):
            return range(index, index + 1)
        return range(self.senders) if is_sender else range(self.senders, self.senders + self.receivers)

    def stage_of(self, index: int) -> tuple[int, int, range]:
        """A process's `pp_rank`, `pp_size` and layers."""
        stages, place = (
            (self.sender_stages, index)
            if index < self.senders
            else (self.receiver_stages, index - self.senders)
        )
        if not stages:
            return 0, 1, range(self.layers)
        return place, len(stages), range(sum(stages[:place]), sum(stages[: place + 1]))

    @property
    def loses_messages(self) -> bool:
        return not self.faults.isdisjoint({Fault.CUT, Fault.LOSE, Fault.REPEAT})

    @property
    def every_ending_is_told(self) -> bool:
        """No word is lost and no room is ambiguous, so nobody may be left to wait for `claim_timeout_s`."""
        gentle = self.faults <= {Fault.ABORT, Fault.FAIL, Fault.CORRUPT, Fault.LAG, Fault.GUARD, Fault.UPDATE}
        return gentle and (
            bool(self.sooner) or not (self.doomed or any(script.after for script in self.sends))
        )
