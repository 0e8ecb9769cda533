"""What two ranks conclude from each other's `PeerInfo`. Both conclude the same."""

from __future__ import annotations

import attrs
import msgspec

from pdfsm._events import FailureReason
from pdfsm.layout import pairing, planner
from pdfsm.layout.pairing import Ranked, ShardMapping
from pdfsm.wire.messages import Caps, Failure, PeerInfo, format_addr, printable


@attrs.define
class Terms:
    agreed: tuple[Caps, ...] = ()
    """The paths that both can take, with the lower of their limits."""
    paths: tuple[Caps, ...] = ()
    """Those that have not been rejected since. The first is in use."""
    passed_over: tuple[str, ...] = ()
    mappings: tuple[ShardMapping, ...] = ()
    verify: bool = False
    refusal: Failure | None = None

    @property
    def why(self) -> str:
        caps = self.paths[0]
        shared = f"both are on one {caps.scope_name}" if caps.scope else f"both have {caps.transport}"
        carrier = [f"{caps.carrier} carries the bytes"] if caps.carrier else []
        return "; ".join([shared, *carrier, *self.passed_over])

    @property
    def carrier(self) -> str:
        return self.paths[0].carrier or self.paths[0].transport if self.paths else ""

    def has_mode(self, mode: str) -> bool:
        return any(caps.mode == mode for caps in self.paths)

    def can_reject(self, path: str) -> bool:
        return any(caps.path != path for caps in self.paths)

    def reject(self, path: str, why: str) -> bool:
        """Falls back to the next path, if there is one. Returns whether that changed anything."""
        left = tuple(caps for caps in self.paths if caps.path != path)
        if not 0 < len(left) < len(self.paths):
            return False
        self.paths, self.passed_over = left, (*self.passed_over, f"not {path}, as {why}")
        return True


def name(info: PeerInfo, sender: bool) -> str:
    side = "sender" if sender else "receiver"
    stage = f" stage {info.pp_rank}" * (info.pp_size > 1)
    who = f"{info.title} {side}" if info.title else f"{side}{stage} rank {info.rank}"
    return f"{who} at {format_addr(info.address)}"


def version_problem(sender: int, receiver: int) -> str | None:
    versions = f"the sender speaks wire version {sender}, and the receiver version {receiver}"
    return None if sender == receiver else f"{versions}. Install one release on both."


def conclude(sender: PeerInfo, receiver: PeerInfo) -> Terms:
    def refuse(reason: FailureReason, problem: str) -> Terms:
        detail = f"{name(sender, True)} and {name(receiver, False)} {problem}"
        return Terms(refusal=Failure(reason.value, printable(detail), by_sender=True))

    if problem := version_problem(sender.wire, receiver.wire):
        return refuse(FailureReason.TRANSPORT_ERROR, f"cannot talk: {problem}")
    if (sender.layout is None) != (receiver.layout is None):
        return refuse(FailureReason.LAYOUT_MISMATCH, "differ: one moves KV cache, and the other embeddings")
    mappings: tuple[ShardMapping, ...] = ()
    if sender.layout is not None and receiver.layout is not None:
        if problem := pairing.mismatch(sender.layout, receiver.layout, sender.pp_size + receiver.pp_size > 2):
            cure = "Load the same model and cache type on both sides."
            return refuse(FailureReason.LAYOUT_MISMATCH, f"cannot map their caches: {problem}. {cure}")
        ours = Ranked(sender.layout, sender.rank, sender.ranks)
        mappings = pairing.mappings(ours, Ranked(receiver.layout, receiver.rank, receiver.ranks))
    paths, passed_over = _common_paths(sender, receiver)
    if not paths:
        offers = f"the sender offers {_transports(sender)}, and the receiver {_transports(receiver)}"
        return refuse(
            FailureReason.TRANSPORT_ERROR, f"share no transport: {'; '.join([offers, *passed_over])}"
        )
    if mappings and any(caps.min_run_bytes or caps.max_runs for caps in paths):
        run_bytes = planner.mean_run_bytes(mappings)
        # Also those that are only there to fall back to.
        kept = [*(caps for caps in paths[:-1] if run_bytes >= caps.min_run_bytes), paths[-1]]
        for caps in paths[: paths.index(kept[0])]:
            passed_over += (f"not {caps.path}, as runs of {run_bytes} bytes are too short for it",)
        paths = tuple(_for_runs(caps, run_bytes) for caps in kept)
    verify = (sender.verify or receiver.verify) and sender.has_checksums and receiver.has_checksums
    return Terms(paths, paths, passed_over, mappings, verify)


def _for_runs(caps: Caps, run_bytes: int) -> Caps:
    """Only whole transfers count as progress, so none may take long."""
    if not caps.max_runs or caps.mode == "staged":
        return caps
    limit_bytes = min(caps.max_transfer_bytes, caps.max_runs * max(run_bytes, 1))
    return msgspec.structs.replace(caps, max_transfer_bytes=limit_bytes)


def _offered(info: PeerInfo, other: PeerInfo) -> list[Caps]:
    knows_no_other = len(other.paths) == 1
    return [
        msgspec.structs.replace(caps, unavailable_reason="")
        if caps.is_last_resort and knows_no_other
        else caps
        for caps in info.paths
    ]


def _transports(info: PeerInfo) -> str:
    names = dict.fromkeys(repr(caps.transport) for caps in info.paths if not caps.unavailable_reason)
    return " or ".join(names) or "none"


def _common_paths(sender: PeerInfo, receiver: PeerInfo) -> tuple[tuple[Caps, ...], tuple[str, ...]]:
    """In the receiver's order, and why the better ones were passed over."""
    offered = {(caps.transport, caps.path, caps.mode): caps for caps in _offered(sender, receiver)}
    paths: list[Caps] = []
    reasons: dict[str, list[str]] = {}
    for theirs in _offered(receiver, sender):
        ours = offered.get((theirs.transport, theirs.path, theirs.mode))
        if ours is None:
            reason = "the sender does not support it"
        elif ours.unavailable_reason == theirs.unavailable_reason != "":
            reason = ours.unavailable_reason
        elif ours.unavailable_reason or theirs.unavailable_reason:
            side, caps = ("receiver", theirs) if theirs.unavailable_reason else ("sender", ours)
            reason = f"on the {side} {caps.unavailable_reason}"
        elif ours.carrier_setting and theirs.carrier_setting and ours.carrier != theirs.carrier:
            cure = f"set {theirs.carrier_setting} on both sides or on neither"
            reason = f"the sender uses {ours.carrier} and the receiver {theirs.carrier}: {cure}"
        elif ours.scope != theirs.scope:
            reason = f"the two are not on one {theirs.scope_name}"
        elif ours.mode == "read" and ours.path not in sender.readable:
            reason = "the sender has not registered its cache"
        else:
            limits = ("max_transfer_bytes", "max_in_flight")
            lower = {limit: min(getattr(ours, limit), getattr(theirs, limit)) for limit in limits}
            is_near = ours.near_carrier and ours.near_scope == theirs.near_scope
            carrier = (is_near and theirs.near_carrier) or theirs.carrier or ours.carrier
            paths.append(msgspec.structs.replace(theirs, **lower, carrier=carrier))
            continue
        if not paths:
            reasons.setdefault(reason, []).append(theirs.path)
    return tuple(paths), tuple(f"not {' or '.join(names)}, as {why}" for why, names in reasons.items())
