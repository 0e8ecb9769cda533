"""The situations that are explored. Each is small enough to be explored completely."""

from __future__ import annotations

import enum
from typing import Any, Literal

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


@attrs.frozen
class Script:
    """What one side's hosts do for one request."""

    id: str
    calls: tuple[str, ...]
    """In order, with anything between them. The words of one entry are called back to back."""
    rooms: tuple[int, ...] = (1,)
    after: str = ""
    """It is registered once that request has ended on every rank of both sides, and reuses its pages."""
    ranks: tuple[int, ...] = (0, 1)
    spared: bool = False
    """No fault touches it, so it must succeed."""


_SEND, _RECEIVE = Script("a", ("register send",)), Script("a", ("register receive",))

_WRITE, _STAGED_WRITE = Path("direct", "write", 128), Path("staged", "staged", 128)
_SHARED, _READ = Path("shared", "shared", 128), Path("read", "read", 128)
_READ_IN_PLACE = Path("in place", "read", 128, publishes_stops=True)


def _faults(names: str | frozenset[Fault]) -> frozenset[Fault]:
    return frozenset(map(Fault, names.split() if isinstance(names, str) else names))


@attrs.frozen(eq=False)
class Scenario:
    name: str
    about: str
    budget: int
    faults: frozenset[Fault] = attrs.field(default="", converter=_faults)
    deep: bool = False

    sends: tuple[Script, ...] = (_SEND,)
    receives: tuple[Script, ...] = (_RECEIVE,)
    senders: int = 1
    receivers: int = 1
    independent: bool = False
    """Whether each receiver is a group of its own."""
    together: bool = False
    """Whether a host makes its calls for all requests in one turn."""
    linked: bool = True
    """Whether the ranks have shaken hands already."""
    late_polls: tuple[Literal["sender", "receiver"], ...] = ()
    """The sides that poll at any time. The others poll as soon as they have news, and so release soonest."""
    doomed: bool = False
    """Whether the scripts alone are reason to fail."""
    targets: tuple[str, ...] = ()
    """The kinds of work that faults hit, even of spared requests. By default any, but never of those."""
    instant: tuple[str, ...] = ()
    """The kinds of work that end at once, and never fail."""
    harmless_clocks: tuple[str, ...] = ()
    """The deadlines that may run out at any time, at no cost."""

    payload: Literal["kv", "embedding"] = "kv"
    paths: tuple[Path, ...] = (_STAGED_WRITE,)
    layers: int = 1
    """For embeddings, the second is the deepstack."""
    tokens: int = 1
    prefix_tokens: int = 0
    heads: int = 1
    cell_bytes: int = 128
    """The size of one head of one token. A transfer is 128 bytes or one token, and a ring 4096."""
    streams: bool = False
    """Whether sources and destinations wait for the hosts' streams."""
    sharded: bool = False
    verify: bool = False

    def group_of(self, index: int) -> range:
        """Processes are numbered senders first."""
        if index < self.senders:
            return range(self.senders)
        return (
            range(index, index + 1)
            if self.independent
            else range(self.senders, self.senders + self.receivers)
        )

    @property
    def every_ending_is_told(self) -> bool:
        """No word is lost and no room is ambiguous, so nobody may be left to wait for `claim_timeout_s`."""
        gentle = self.faults <= {Fault.ABORT, Fault.FAIL, Fault.CORRUPT, Fault.LAG}
        return gentle and not self.doomed and not any(script.after for script in self.sends)


def _pair(first: Script, **changes: Any) -> tuple[Script, Script]:
    return first, attrs.evolve(first, id="b", **changes)


_EVERY = "abort timeout silence ping cut lose repeat fail hang crash restart close"
_DIRECT = (_WRITE,)
_SETUP = ("connect", "disconnect", "gather")
_REGISTER = Script("a", ("register",))
_STEPWISE: dict[str, Any] = {
    "sends": (Script("a", ("register", "send")),), "receives": (Script("a", ("register", "receive")),),
}  # fmt: skip

_FIRST_CONTACT = Scenario(
    "first-contact", "lookup, handshake and one transfer", 1, _EVERY, linked=False, instant=_SETUP
)
_STAGED = Scenario(
    "staged", "two transfers through both rings, behind a prefix", 1, "abort timeout cut fail hang crash",
    tokens=3, prefix_tokens=1,
)  # fmt: skip
_DIRECT_WRITE = Scenario("direct", "a write straight into the pages", 1, _EVERY, paths=_DIRECT)
_LATE_POLLS = Scenario(
    "late-polls", "both hosts call and poll at any time", 1, "abort",
    paths=_DIRECT, late_polls=("sender", "receiver"), instant=_SETUP, **_STEPWISE,
)  # fmt: skip
_IN_PLACE = Scenario(
    "in-place", "the receiver reads the source, or falls back to its ring", 1, _EVERY,
    paths=(_READ_IN_PLACE, _SHARED),
)  # fmt: skip
_LAYERWISE = Scenario(
    "layerwise", "two chunks of two layers, and a late first token", 1, "hang",
    sends=(Script("a", ("register chunk", "send_without_token", "token")),),
    layers=2, tokens=2, streams=True, cell_bytes=2048, instant=_SETUP,
)  # fmt: skip
_TWO_SENDERS = Scenario(
    "two-senders",
    "two sender ranks, a head each",
    1,
    "abort",
    senders=2,
    heads=2,
    paths=_DIRECT,
    instant=_SETUP,
)
_TWO_RECEIVERS = Scenario(
    "two-receivers", "two receiver ranks, a head each, written directly", 1, "abort",
    receivers=2, heads=2, paths=_DIRECT, instant=_SETUP,
)  # fmt: skip
_REUSED_ROOM = Scenario(
    "reused-room", "a second request in the room, pages and ring slot of the first", 1,
    "abort timeout repeat fail hang restart",
    sends=_pair(_SEND, after="a"), receives=_pair(_RECEIVE, after="a"), instant=_SETUP,
)  # fmt: skip
_COLLISION = Scenario(
    "collision",
    "two live requests in one room",
    0,
    doomed=True,
    sends=_pair(_SEND),
    receives=_pair(_RECEIVE),
    instant=_SETUP,
)
_EMBEDDING = Scenario(
    "embedding", "one item with a deepstack", 1, "abort timeout cut fail hang crash close",
    payload="embedding", receives=(_REGISTER,), layers=2, streams=True, instant=_SETUP,
)  # fmt: skip
_ROW_SHARDS = Scenario(
    "row-shards", "two ranks pull a row each, and gather", 1, "fail",
    payload="embedding", receives=(_REGISTER,), receivers=2, tokens=2, sharded=True, instant=_SETUP,
)  # fmt: skip
_CONFIRMED_READ = Scenario(
    "read", "the receiver reads, and asks if the source was held", 1, _EVERY, paths=(_READ,)
)
_SHARED_RING = Scenario(
    "shared-ring", "the sender writes the receiver's ring, which a fence replaces", 1,
    "abort timeout cut fail hang crash close", paths=(_SHARED,),
)  # fmt: skip
_FAILED_FENCE = Scenario(
    "failed-fence", "a write into the pages is in doubt, and its fence fails or hangs", 2, "fail hang close",
    paths=_DIRECT, targets=("write", "fence"), instant=_SETUP,
)  # fmt: skip
_STUCK_WRITE = Scenario(
    "stuck-write", "one receiver's write fills the sender's ring, and another receiver waits", 1, "fail hang",
    sends=_pair(_SEND, rooms=(2,), spared=True), receivers=2, independent=True, together=True, cell_bytes=4096,
    receives=_pair(attrs.evolve(_RECEIVE, ranks=(0,)), rooms=(2,), ranks=(1,), spared=True),
    instant=(*_SETUP, "scatter"),
)  # fmt: skip


def _batched(name: str, path: Path) -> Scenario:
    return Scenario(
        f"batched-{name}", "two requests in one transfer, and one is aborted", 1, "abort",
        sends=_pair(_SEND, rooms=(2,), spared=True), receives=_pair(_RECEIVE, rooms=(2,), spared=True),
        paths=(attrs.evolve(path, max_transfer_bytes=256),), together=True, harmless_clocks=("overdue",),
    )  # fmt: skip


_BATCHED = (
    _batched("direct", _WRITE), _batched("staged", _STAGED_WRITE), _batched("shared", _SHARED),
    _batched("read", _READ), _batched("in-place", _READ_IN_PLACE),
)  # fmt: skip

_QUICK = (
    _FIRST_CONTACT, _STAGED, _DIRECT_WRITE, _LATE_POLLS, _IN_PLACE, _CONFIRMED_READ, _SHARED_RING,
    Scenario("checksums", "a transfer changes on its way", 1, "abort corrupt", verify=True),
    _LAYERWISE, _TWO_SENDERS, _TWO_RECEIVERS, _REUSED_ROOM,
    Scenario(
        "bystander", "a healthy request is caught in another's fence", 1, "fail", paths=_DIRECT,
        harmless_clocks=("overdue",), instant=_SETUP,
        sends=_pair(_SEND, rooms=(2,), spared=True), receives=_pair(_RECEIVE, rooms=(2,), spared=True),
    ),
    *_BATCHED,
    Scenario(
        "fallback", "three of four paths fail to connect or register", 3, "fail",
        sends=(attrs.evolve(_SEND, spared=True),), receives=(attrs.evolve(_RECEIVE, spared=True),),
        paths=(_READ_IN_PLACE, _SHARED, _WRITE, _STAGED_WRITE), targets=("connect", "register"),
    ),
    _FAILED_FENCE,
    Scenario(
        "failed-ring-fence", "the same with a write into the ring, which leaves the pages safe", 2, "fail hang",
        targets=("write", "fence"), instant=_SETUP,
    ),
    _STUCK_WRITE, _COLLISION,
    Scenario(
        "mixed-origins", "two sender ranks mean different requests by one room", 0, doomed=True,
        sends=_pair(attrs.evolve(_SEND, ranks=(0,)), ranks=(1,)), senders=2, heads=2, instant=_SETUP,
    ),
    _EMBEDDING, _ROW_SHARDS,
    Scenario(
        "two-items", "one request with two images", 1, "abort",
        payload="embedding", sends=_pair(_SEND, rooms=(2,)), receives=(attrs.evolve(_REGISTER, rooms=(1, 2)),), instant=_SETUP,
    ),
)  # fmt: skip


def _deeper(quick: Scenario, suffix: str, budget: int, faults: str, **changes: Any) -> Scenario:
    return attrs.evolve(
        quick, name=f"{quick.name}-{suffix}", budget=budget, faults=faults, deep=True, **changes
    )


_DEEP = (
    _deeper(_FIRST_CONTACT, "twice", 2, "abort ping cut repeat fail restart"),
    _deeper(_DIRECT_WRITE, "twice", 2, "abort timeout cut lose repeat fail hang crash restart close"),
    _deeper(_LATE_POLLS, "more", 1, "abort timeout cut fail hang crash close"),
    _deeper(_IN_PLACE, "twice", 2, "abort timeout cut fail hang crash restart close"),
    _deeper(_LAYERWISE, "more", 1, "abort hang"),
    _deeper(_TWO_SENDERS, "more", 1, "fail crash close"),
    _deeper(_TWO_RECEIVERS, "more", 1, "fail crash close"),
    _deeper(_REUSED_ROOM, "twice", 2, "abort fail hang restart"),
    _deeper(_COLLISION, "more", 1, "abort"),
    _deeper(_ROW_SHARDS, "more", 1, "abort crash"),
    Scenario(
        "two-by-two", "two ranks on each side, pairwise", 1, "fail", deep=True,
        senders=2, receivers=2, heads=2, instant=_SETUP,
    ),
    Scenario(
        "empty-shard", "one row for two ranks", 1, "abort", deep=True,
        payload="embedding", receives=(_REGISTER,), receivers=2, sharded=True, instant=_SETUP,
    ),
    _deeper(_TWO_RECEIVERS, "late", 1, "lag", late_polls=("receiver",)),
    _deeper(_TWO_SENDERS, "timeout", 1, "timeout"),
    _deeper(_TWO_RECEIVERS, "timeout", 1, "timeout"),
    _deeper(_DIRECT_WRITE, "verified", 2, "abort cut fail corrupt", verify=True),
    _deeper(_IN_PLACE, "verified", 2, "abort cut fail crash", verify=True),
    _deeper(_CONFIRMED_READ, "twice", 2, "abort timeout cut fail hang crash close"),
    _deeper(_SHARED_RING, "twice", 2, "abort timeout cut fail hang crash close"),
    _deeper(_FAILED_FENCE, "group", 2, "fail", receivers=2, heads=2),
    _deeper(_BATCHED[1], "verified", 1, "abort", verify=True),
    _deeper(_EMBEDDING, "twice", 2, "abort cut fail hang crash close"),
)  # fmt: skip

SCENARIOS = {scenario.name: scenario for scenario in (*_QUICK, *_DEEP)}
