"""The situations that are explored. Each is small enough to be explored completely."""

from __future__ import annotations

from typing import Any

from attrs import evolve

from pdfsm.check.fake.transport import Path
from pdfsm.check.scenario import Scenario, Script

_WRITE, _STAGED_WRITE = Path("direct", "write", 128), Path("staged", "staged", 128)
_SHARED, _READ = Path("shared", "shared", 128), Path("read", "read", 128)
_WIDE_WRITE = evolve(_WRITE, max_transfer_bytes=256)
_READ_IN_PLACE = Path("in-place", "read", 128, publishes_stops=True)

_EVERY = "abort timeout silence ping cut lose repeat fail hang crash restart close"
_MOST = "abort timeout cut fail hang crash close"
_SETUP = ("connect", "disconnect", "gather")

_SEND, _RECEIVE = Script("a", ("register send",)), Script("a", ("register receive",))
_SPARED_SEND, _SPARED_RECEIVE = evolve(_SEND, spared=True), evolve(_RECEIVE, spared=True)
_RETRY: dict[str, Any] = {"doomed": True, "sooner": "unpaired", "instant": _SETUP}
_REGISTER = Script("a", ("register",))


def _pair(first: Script, **changes: Any) -> tuple[Script, Script]:
    return first, evolve(first, id="b", **changes)


def _two_requests(**second: Any) -> dict[str, Any]:
    return {"sends": _pair(_SEND, **second), "receives": _pair(_RECEIVE, **second)}


_SURPLUS: dict[str, Any] = {
    "senders": 2, "receivers": 2, "independent": True, "together": True, "doomed": True, "losers": 1,
    "sends": (evolve(_SPARED_SEND, receivers=2),), "paths": (_READ_IN_PLACE,), "instant": _SETUP,
    "receives": (*_pair(evolve(_RECEIVE, ranks=(0,))), evolve(_RECEIVE, id="c", ranks=(1,))),
}  # fmt: skip


def _batched(name: str, path: Path) -> Scenario:
    return Scenario(
        f"batched-{name}", "two requests in one transfer, and one is aborted", 1, "abort",
        **_two_requests(rooms=(2,), spared=True), together=True, harmless_clocks=("overdue",),
        paths=(evolve(path, max_transfer_bytes=256),),
    )  # fmt: skip


# fmt: off
_QUICK = {each.name: each for each in (
    # One request on each kind of path.
    Scenario("first-contact", "lookup, handshake and one transfer", 1, _EVERY, linked=False, instant=_SETUP),
    Scenario(
        "staged", "two transfers through both rings, behind a prefix", 1, "abort timeout cut fail hang crash",
        tokens=3, prefix_tokens=1, instant=("disconnect",),
    ),
    Scenario("direct", "a write straight into the pages", 1, _EVERY, paths=(_WRITE,)),
    Scenario(
        "late-polls", "both hosts call and poll at any time", 1, "abort",
        sends=(Script("a", ("register", "send")),), receives=(Script("a", ("register", "receive")),),
        paths=(_WRITE,), late_polls=("sender", "receiver"), instant=_SETUP,
    ),
    Scenario(
        "in-place", "the receiver reads the source, or falls back to its ring", 1, _EVERY,
        paths=(_READ_IN_PLACE, _SHARED),
    ),
    Scenario("read", "the receiver reads, and asks if the source was held", 1, _MOST, paths=(_READ,)),
    Scenario(
        "shared-ring", "the sender writes the receiver's ring, which a fence replaces", 1, "abort fail hang",
        paths=(_SHARED,),
    ),
    Scenario("checksums", "a transfer changes on its way", 1, "abort corrupt fail", verify=True),
    Scenario(
        "layerwise", "two chunks of two layers, and a late first token", 1, "hang",
        sends=(Script("a", ("register chunk", "send_without_token", "token")),),
        layers=2, tokens=2, streams="layerwise", cell_bytes=2048, instant=_SETUP,
    ),

    Scenario(
        "ahead-read", "a read is planned during the forward pass", 1, "abort fail hang crash close",
        paths=(_READ_IN_PLACE, _SHARED), streams="at once", instant=("disconnect",),
    ),
    Scenario(
        "ahead-slot", "a slot is granted during the forward pass", 1, "abort timeout fail hang crash",
        paths=(evolve(_STAGED_WRITE, max_transfer_bytes=512),), streams="at once", instant=_SETUP,
    ),

    # Groups.
    Scenario(
        "two-senders", "two sender ranks, a head each", 1, "abort",
        senders=2, heads=2, paths=(_WRITE,), instant=_SETUP,
    ),
    Scenario(
        "two-receivers", "two receiver ranks, a head each, written directly", 1, "abort",
        receivers=2, heads=2, paths=(_WRITE,), instant=_SETUP,
    ),

    # Two requests.
    Scenario(
        "reused-room", "a second request in the room, pages and ring slot of the first", 1,
        "abort timeout repeat fail hang restart", **_two_requests(after="a"), instant=_SETUP,
    ),
    Scenario(
        "bystander", "a healthy request is caught in another's fence", 1, "fail",
        **_two_requests(rooms=(2,), spared=True), paths=(_WRITE,), harmless_clocks=("overdue",),
        instant=_SETUP,
    ),
    _batched("direct", _WRITE), _batched("staged", _STAGED_WRITE), _batched("shared", _SHARED),
    _batched("read", _READ), _batched("in-place", _READ_IN_PLACE),
    Scenario(
        "stuck-write", "one receiver's write fills the sender's ring, and another waits", 1, "fail hang",
        sends=_pair(_SEND, rooms=(2,), spared=True), together=True, receivers=2, independent=True,
        receives=_pair(evolve(_RECEIVE, ranks=(0,)), rooms=(2,), ranks=(1,), spared=True),
        cell_bytes=4096, instant=(*_SETUP, "scatter"),
    ),
    Scenario("collision", "two live requests in one room", 0, **_two_requests(), doomed=True, instant=_SETUP),
    Scenario(
        "mixed-origins", "two sender ranks mean different requests by one room", 0, doomed=True,
        sends=_pair(evolve(_SEND, ranks=(0,)), ranks=(1,)), senders=2, heads=2, instant=_SETUP,
    ),

    Scenario(
        "retraction", "decode registers the room again before prefill has polled", 0, instant=_SETUP,
        sends=_pair(_SPARED_SEND, after="a"), receives=_pair(_SPARED_RECEIVE, after="a", hasty=True),
        late_polls=("sender",),
    ),

    Scenario(
        "retry-sender", "a request fails on the sender alone, and is retried in its room", 0, **_RETRY,
        sends=(Script("a", ("register abort",)), evolve(_SEND, id="b", after="a")),
        receives=(evolve(_RECEIVE, id="b", after="a"),),
    ),
    Scenario(
        "retry-receiver", "the same on a receiver alone, and the retry goes to another", 0, **_RETRY,
        sends=(evolve(_SEND, id="b", after="a"),), receivers=2, independent=True,
        receives=(Script("a", ("register abort",), ranks=(0,)), evolve(_RECEIVE, id="b", after="a",
        ranks=(1,))),
    ),

    # Pipeline stages, and several receivers.
    Scenario(
        "sender-stages", "two sender stages, a layer each", 1, "abort",
        senders=2, sender_stages=(1, 1), layers=2, paths=(_WIDE_WRITE,), instant=_SETUP,
    ),
    Scenario(
        "missing-stage", "sender stage 1 never starts, and the receiver gives up",
        0, doomed=True, linked=False,
        senders=2, sender_stages=(1, 1), layers=2, sends=(evolve(_SEND, ranks=(0,)),), absent=(1,),
        sooner="unreached", instant=_SETUP,
    ),
    Scenario(
        "receiver-stages", "two receiver stages, a layer each", 1, "abort",
        receivers=2, receiver_stages=(1, 1), layers=2, paths=(_WIDE_WRITE,), instant=_SETUP,
    ),
    Scenario(
        "fan-out", "two receivers, and one of them aborts", 1, "abort", receivers=2, independent=True,
        sends=(evolve(_SPARED_SEND, receivers=2),), paths=(_WRITE,), instant=_SETUP,
        receives=_pair(evolve(_RECEIVE, ranks=(0,)), ranks=(1,), spared=True),
    ),
    Scenario(
        "fan-out-read", "two receivers read, and one may be given up", 1, "abort timeout silence",
        sends=(evolve(_SEND, receivers=2),), receives=_pair(evolve(_RECEIVE, ranks=(0,)), ranks=(1,)),
        receivers=2, independent=True, paths=(_READ_IN_PLACE,), instant=_SETUP,
    ),
    Scenario(
        "surplus", "three claims on two places, at a sender of two stages or ranks", 0,
        sender_stages=(1, 1), layers=2, **_SURPLUS,
    ),
    Scenario(
        "samples", "two requests of one receiver read one source", 1, "abort fail",
        sends=(evolve(_SEND, receivers=2),), receives=_pair(_RECEIVE), together=True,
        paths=(_READ_IN_PLACE,), instant=_SETUP,
    ),

    # Weights that change.
    Scenario("update", "either side updates its weights, at any time", 2, "update abort", instant=_SETUP),
    Scenario(
        "update-both", "both sides update with one request in flight, and serve it and the next", 0,
        sends=_pair(evolve(_SPARED_SEND, calls=("register", "update", "send")), calls=_SEND.calls, after="a"),
        receives=_pair(
            evolve(_SPARED_RECEIVE, calls=("register", "update", "receive")), calls=_RECEIVE.calls, after="a",
        ),
        paths=(_WRITE,), instant=_SETUP,
    ),
    Scenario(
        "update-ranks", "one rank of each side has updated, and those two are partners", 0, doomed=True,
        sends=(evolve(_SEND, updated=(1,)),), receives=(evolve(_RECEIVE, updated=(1,)),),
        senders=2, receivers=2, heads=2, paths=(_WRITE,), instant=(*_SETUP, "write"),
    ),
    Scenario(
        "update-fan-out", "one of two receivers has updated", 0, doomed=True, receivers=2, independent=True,
        sends=(evolve(_SPARED_SEND, receivers=2),), paths=(_WRITE,), instant=_SETUP,
        receives=_pair(evolve(_RECEIVE, ranks=(0,), updated=(0,)), ranks=(1,), spared=True),
    ),

    # Paths that fail.
    Scenario(
        "fallback", "paths fail to connect or register, and the next is taken", 3, "fail",
        sends=(evolve(_SEND, spared=True),), receives=(evolve(_RECEIVE, spared=True),), tokens=2,
        paths=(_READ_IN_PLACE, _SHARED, _WRITE, _STAGED_WRITE), targets=("connect", "register"), masked=True,
    ),
    Scenario(
        "failed-fence", "a write into the pages is in doubt, and its fence fails or hangs", 2, "fail hang",
        paths=(_WRITE,), targets=("write", "fence"), instant=_SETUP,
    ),
    Scenario(
        "failed-ring-fence", "the same in the ring, and then a second request", 2, "fail hang",
        **_two_requests(after="a"), targets=("write", "fence"), instant=_SETUP,
    ),
    Scenario(
        "recovery", "a read or its connection fails or hangs, and the next request is served", 1, "fail hang",
        **_two_requests(after="a", spared=True), paths=(_READ,), targets=("connect", "read"),
    ),
    Scenario(
        "stuck-read", "a read is in doubt, and its connection does not close", 2, "fail hang",
        paths=(_READ,), targets=("read", "disconnect"),
    ),

    # Embeddings.
    Scenario(
        "embedding", "one item with a deepstack", 1, _MOST,
        payload="embedding", receives=(_REGISTER,), layers=2, streams="both", instant=_SETUP,
    ),
    Scenario(
        "row-shards", "two ranks get a row each, and gather", 1, "fail",
        payload="embedding", receives=(_REGISTER,), receivers=2, tokens=2, sharded=True, instant=_SETUP,
    ),
    Scenario(
        "two-items", "one request with two images", 1, "abort", payload="embedding",
        sends=_pair(_SEND, rooms=(2,)), receives=(evolve(_REGISTER, rooms=(1, 2)),), instant=_SETUP,
    ),
)}
# fmt: on


def _deeper(name: str, suffix: str, budget: int, faults: str, **changes: Any) -> Scenario:
    if "paths" in changes:
        changes["about"] = f"as {name}, over {' or '.join(path.name for path in changes['paths'])}"
    return evolve(_QUICK[name], name=f"{name}-{suffix}", budget=budget, faults=faults, deep=True, **changes)


_BOTH_SPARED = {
    "sends": _pair(evolve(_SEND, spared=True), rooms=(2,)),
    "receives": _pair(evolve(_RECEIVE, spared=True), rooms=(2,)),
}
_DEEP = (
    _deeper("first-contact", "twice", 2, "abort ping cut repeat fail restart"),
    _deeper("staged", "twice", 2, "abort fail hang close", instant=()),
    _deeper("direct", "twice", 2, f"{_MOST} lose repeat restart"),
    _deeper("direct", "verified", 2, "abort cut fail corrupt", verify=True),
    _deeper("late-polls", "more", 1, _MOST),
    _deeper("late-polls", "read", 1, "abort fail hang close", paths=(_READ_IN_PLACE,)),
    _deeper("in-place", "twice", 2, f"{_MOST} restart"),
    _deeper("in-place", "verified", 2, "abort cut fail crash", verify=True),
    _deeper("read", "twice", 2, _MOST),
    _deeper("shared-ring", "twice", 2, _MOST),
    _deeper("layerwise", "more", 1, "abort hang"),
    _deeper("layerwise", "read", 1, "abort", paths=(_READ_IN_PLACE,)),
    _deeper("two-senders", "more", 1, "fail crash close"),
    _deeper("two-senders", "timeout", 1, "timeout"),
    _deeper("two-senders", "verified", 1, "corrupt", verify=True),
    _deeper("two-senders", "read", 1, "abort fail close", paths=(_READ_IN_PLACE,)),
    _deeper("two-senders", "one-slot", 1, "fail hang crash", paths=(_SHARED,), cell_bytes=4096),
    _deeper("two-receivers", "more", 1, "fail crash close"),
    _deeper("two-receivers", "late", 1, "lag", late_polls=("receiver",)),
    _deeper("two-receivers", "timeout", 1, "timeout"),
    _deeper("two-receivers", "read", 1, "abort", paths=(_READ_IN_PLACE,)),
    Scenario(
        "two-by-two", "two ranks on each side, pairwise", 1, "fail", deep=True,
        senders=2, receivers=2, heads=2, instant=_SETUP,
    ),
    _deeper("reused-room", "twice", 2, "abort fail hang restart"),
    _deeper("reused-room", "read", 1, "abort timeout repeat fail hang restart", paths=(_READ_IN_PLACE,)),
    _deeper("bystander", "staged", 1, "fail hang", paths=(_STAGED_WRITE,)),
    _deeper("bystander", "read", 1, "fail hang", paths=(_READ,)),
    _deeper("bystander", "busy", 1, "fail", tokens=2, together=True),
    _deeper("batched-direct", "twice", 2, "abort fail hang", **_two_requests(rooms=(2,)), instant=_SETUP),
    _deeper("batched-staged", "twice", 2, "abort fail hang", **_two_requests(rooms=(2,)), instant=_SETUP),
    _deeper("batched-in-place", "twice", 2, "abort fail hang close", **_two_requests(rooms=(2,))),
    _deeper("batched-staged", "verified", 1, "abort", verify=True),
    _deeper("stuck-write", "twice", 2, "abort fail hang"),
    _deeper("retraction", "group", 0, "", receivers=2, heads=2, paths=(_WRITE,)),
    _deeper("sender-stages", "more", 1, "timeout fail crash close restart"),
    _deeper("receiver-stages", "more", 1, "timeout fail crash close"),
    Scenario(
        "uneven-stages", "layers split 1 and 2 go to layers split 2 and 1", 0, deep=True,
        instant=(*_SETUP, "write"),
        senders=2, receivers=2, sender_stages=(1, 2), receiver_stages=(2, 1), layers=3, paths=(_WIDE_WRITE,),
    ),
    _deeper("fan-out-read", "direct", 1, "abort timeout fail hang crash", paths=(_WRITE,)),
    _deeper("samples", "group", 1, "abort", senders=2, heads=2),
    _deeper("samples", "surplus", 0, "", receives=(*_pair(_RECEIVE), evolve(_RECEIVE, id="c")), doomed=True),
    _deeper("sender-stages", "update", 2, "update"),
    _deeper("receiver-stages", "update", 2, "update"),
    _deeper("two-senders", "update", 2, "update"),
    _deeper("two-receivers", "update", 2, "update"),
    _deeper("two-items", "update", 2, "update"),
    _deeper("ahead-read", "twice", 2, "abort cut fail hang close"),
    _deeper("ahead-slot", "twice", 2, "abort timeout fail hang close"),
    _deeper("ahead-slot", "chunks", 1, "abort fail", tokens=2, sends=(Script("a", ("register chunk",
    "send")),)),
    _deeper("ahead-slot", "verified", 1, "abort timeout corrupt", verify=True),
    _deeper("surplus", "ranks", 0, "", sender_stages=(), layers=1, heads=2),
    _deeper("collision", "more", 1, "abort"),
    _deeper("fallback", "under-way", 1, "fail", **_BOTH_SPARED, tokens=1, paths=(_SHARED, _WRITE)),
    _deeper(
        "fallback", "more", 2, "abort timeout fail hang close",
        sends=(_SEND,), receives=(_RECEIVE,), targets=(), masked=False,
    ),
    _deeper("failed-fence", "more", 2, "timeout fail hang close", **_two_requests(after="a")),
    _deeper("failed-fence", "group", 2, "fail", receivers=2, heads=2),
    _deeper("failed-ring-fence", "more", 2, "timeout fail hang close"),
    _deeper("recovery", "direct", 1, "fail hang", paths=(_WRITE,), targets=("connect", "write")),
    _deeper("embedding", "twice", 2, "abort cut fail hang crash close"),
    _deeper("embedding", "shared", 1, _MOST, paths=(_SHARED,)),
    _deeper("row-shards", "more", 1, "abort crash"),
    Scenario(
        "empty-shard", "one row for two ranks", 1, "abort", deep=True,
        payload="embedding", receives=(_REGISTER,), receivers=2, sharded=True, instant=_SETUP,
    ),
)  # fmt: skip

SCENARIOS = _QUICK | {each.name: each for each in _DEEP}
