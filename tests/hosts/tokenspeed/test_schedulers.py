"""TokenSpeed's real schedulers on both sides, in separate processes, over TCP."""

import contextlib
import itertools
import random
import socket

import pytest

from pdfsm import FailureReason
from pdfsm.hosts import tokenspeed as ts
from tests.cluster import until
from tests.conftest import skip_or_fail
from tests.hosts.tokenspeed.engine import NEW, VERSIONS, Engine, candidates, first_token, scheduler_path

pytestmark = pytest.mark.mooncake
versions = pytest.mark.parametrize("version", VERSIONS)
both_ways = pytest.mark.parametrize("layerwise", [False, True], ids=["whole", "layerwise"])


def prompt(seed, length):
    return [1000 * seed + position for position in range(length)]


class Instance:
    def __init__(self, side, *arguments, **options):
        self.side, self.log = side, {}
        side.run(lambda host: setattr(host, "engine", Engine(host, *arguments, **options)))

    def call(self, function):
        return self.side.run(lambda host: function(host.engine))

    def submit(self, *arguments):
        self.call(lambda engine: engine.submit(*arguments))

    def step(self, plan=True):
        self.log, *others = self.call(lambda engine: engine.step(plan))
        assert all(log == self.log for log in others), "the ranks disagree"

    def reached(self, stage, *request_ids):
        return all(self.log.get(each, {}).get("stage") == stage for each in request_ids)

    def run_until(self, stage, *request_ids, plan=True):
        """A fast transfer may end in the very step that reaches the stage."""
        until(
            lambda: (
                self.step(plan) or self.reached(stage, *request_ids) or self.reached("ended", *request_ids)
            )
        )

    def has_everything_back(self):
        self.step()
        return all(
            self.call(
                lambda engine: engine.has_all_pages() and not engine.transfer.endpoint.stats().in_flight
            )
        )


class Pair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode, self.prompts, self._rooms = prefill, decode, {}, itertools.count(1)

    def submit(self, tokens):
        room = next(self._rooms)
        self.prompts[request_id := f"r{room}"] = tokens
        for instance in (self.prefill, self.decode):
            instance.submit(request_id, tokens, room)
        return request_id

    def finish(self, *request_ids):
        both = self.prefill, self.decode
        until(lambda: all([each.step() or each.reached("ended", *request_ids) for each in both]))  # noqa: C419

    def check(self, request_id):
        sent, got = self.prefill.log[request_id], self.decode.log[request_id]
        assert sent["events"] == ["Bootstrapped", "Succeeded"], sent
        assert got["events"] == ["Bootstrapped", "RemotePrefillDone"], got
        assert (got["wrong rows"], got["decoded from"]) == (0, first_token(self.prompts[request_id]))
        return sent, got

    def serve(self, tokens):
        self.finish(request_id := self.submit(tokens))
        return self.check(request_id)

    def failures(self, request_id):
        self.finish(request_id)
        return [each.log[request_id]["failure"] for each in (self.prefill, self.decode)]

    def has_everything_back(self):
        return self.prefill.has_everything_back() and self.decode.has_everything_back()


@pytest.fixture
def deploy(cluster):
    with contextlib.ExitStack() as servers:

        def start(version, ranks=(1, 1), prefill=(), decode=(), **shared):
            if not scheduler_path(version).is_dir():
                skip_or_fail("schedulers", f"tokenspeed-scheduler {version} is missing: run tools/run test")
            kind = ts.get_kv_class(shared.get("backend", "mooncake"), ts.KVClassType.BOOTSTRAP_SERVER)
            port = servers.enter_context(kind(0)).port
            return Pair(
                Instance(
                    cluster.side(ranks[0]),
                    version,
                    "prefill",
                    port,
                    **{"chunk": 10, **shared, **dict(prefill)},
                ),
                Instance(cluster.side(ranks[1]), version, "decode", port, **{**shared, **dict(decode)}),
            )

        yield start


@versions
@pytest.mark.parametrize(("layerwise", "backend"), [(False, "mooncake"), (True, "mooncake_async")])
def test_chunks_prefix_hits_and_a_full_batch(deploy, version, layerwise, backend):
    transport = {"PDFSM_TRANSPORT": "mooncake"} if layerwise else {}
    pair = deploy(version, layerwise=layerwise, backend=backend, environment=transport)
    sent, got = pair.serve(prompt(1, 26))
    assert (sent["chunks"], got["prefix"], got["candidates"]) == ([(0, 10), (10, 20), (20, 26)], 0, None)
    sent, got = pair.serve(prompt(1, 31))
    assert (sent["chunks"][0][0], got["prefix"]) == (26 if version == NEW else 24, 24)
    pair.serve(prompt(1, 24))
    pair.serve(prompt(2, 1))
    draw = random.Random(0)
    batch = [pair.submit(prompt(draw.randrange(3, 6), draw.randint(2, 30))) for _ in range(20)]
    pair.finish(*batch)
    for request_id in batch:
        pair.check(request_id)
    assert pair.decode.call(
        lambda engine: {each.name for each in engine.transfer.endpoint.transports().values()}
    ) == [{"mooncake" if layerwise else "tcp"}]
    assert pair.has_everything_back()


@versions
@pytest.mark.parametrize("forgetful", ["prefill", "decode"])
def test_a_prefix_hit_on_one_side_only(deploy, version, forgetful):
    pair = deploy(version, layerwise=True, **{forgetful: {"prefix_cache": False}})
    pair.serve(prompt(1, 16))
    moved = pair.decode.call(lambda engine: engine.transfer.endpoint.stats().bytes_moved)[0]
    sent, got = pair.serve(prompt(1, 23))
    assert (sent["chunks"][0][0], got["prefix"]) == ((0, 16) if forgetful == "prefill" else (16, 0))
    total = pair.decode.call(lambda engine: engine.transfer.endpoint.stats().bytes_moved)[0]
    assert total - moved == (23 - got["prefix"]) * moved // 16
    assert pair.has_everything_back()


@versions
def test_layerwise_bytes_arrive_before_the_send_op(deploy, version):
    stable = {"prefix_cache": False, "pages_are_stable": True} if version == NEW else {}
    pair = deploy(version, layerwise=True, prefill=stable)
    request_id = pair.submit(prompt(1, 26))
    pair.decode.run_until("allocated", request_id)
    pair.prefill.run_until("prefilled", request_id)
    until(lambda: pair.decode.call(lambda engine: engine.inspect(request_id)) == [{"wrong rows": 0}])
    pair.finish(request_id)
    pair.check(request_id)


@pytest.mark.parametrize(("version", "state"), [("0.1.0", True), (NEW, False)])
@pytest.mark.parametrize("trusting", [False, True])
def test_pages_that_the_scheduler_swaps_are_not_streamed(deploy, version, state, trusting):
    """Twins compute equal pages, and one's are freed for others before a slow decode has read them."""
    pair = deploy(version, layerwise=True, state=state, prefill={"chunk": 40, "pages_are_stable": trusting})
    for seed in (7, 8, 9):  # Fills the pool with cached pages, so that freed ones are the next to be used.
        pair.serve(prompt(seed, 60))
    batch = [pair.submit(prompt(seed, 18)) for seed in (1, 1, 2, 2)]
    pair.decode.run_until("allocated", *batch)
    pair.prefill.run_until("bootstrapped", *batch, plan=False)
    pair.decode.side.freeze()
    pair.prefill.run_until("sent", *batch)
    pair.prefill.call(lambda engine: engine.prefill_unrelated(prompt(3, 40)))
    pair.decode.side.thaw()
    pair.finish(*batch)
    assert any(pair.decode.log[each]["wrong rows"] for each in batch) == trusting
    assert pair.has_everything_back()


@pytest.mark.parametrize(
    ("version", "ranks", "heads", "layerwise"),
    [
        ("0.1.0", (2, 1), 4, True),
        ("0.1.3", (1, 2), 4, False),
        (NEW, (1, 2), 4, True),
        (NEW, (4, 2), 2, False),
    ],
)
def test_unequal_tp_with_a_draft_model_and_candidates(deploy, version, ranks, heads, layerwise):
    pair = deploy(version, ranks, heads=heads, layerwise=layerwise, speculate=True)
    for tokens in (prompt(1, 26), prompt(1, 31)):
        _, got = pair.serve(tokens)
        assert got["candidates"] == (got["slot"], candidates(tokens))
    assert pair.has_everything_back()


@both_ways
@pytest.mark.parametrize(("version", "ranks"), [("0.1.0", (1, 2)), (NEW, (2, 1))])
def test_recurrent_state(deploy, version, ranks, layerwise):
    pair = deploy(version, ranks, state=True, layerwise=layerwise, prefill={"chunk": 12})
    for tokens in (prompt(1, 26), prompt(1, 31)):
        _, got = pair.serve(tokens)
        if version == "0.1.0" and layerwise:
            assert got["wrong checkpoint rows"] == 0
    assert pair.has_everything_back()


def advance_to(pair, request_id, stage):
    """Steps only the side that must move, so that the request rests at that stage."""
    if stage == "registered":
        return
    pair.decode.run_until("bootstrapped", request_id, plan=False)
    if stage != "decode bootstrapped":
        pair.decode.run_until("allocated", request_id)
    if stage == "sent":
        pair.prefill.run_until("bootstrapped", request_id, plan=False)
        pair.decode.side.freeze()
    if stage not in ("decode bootstrapped", "allocated"):
        pair.prefill.run_until(stage, request_id)


STAGES = [
    "registered",
    "decode bootstrapped",
    "allocated",
    "bootstrapped",
    "between chunks",
    "prefilled",
    "sent",
]


@versions
@both_ways
def test_cancel_at_every_stage_on_either_side(deploy, version, layerwise):
    pair = deploy(version, layerwise=layerwise)
    for seed, (stage, side) in enumerate(itertools.product(STAGES, ["prefill", "decode"])):
        request_id, canceller = pair.submit(prompt(seed, 26)), getattr(pair, side)
        advance_to(pair, request_id, stage)
        if side == "decode":
            pair.decode.side.thaw()
        is_live = canceller.call(lambda engine, name=request_id: engine.transfer.cancel(name, "gone"))
        pair.decode.side.thaw()
        assert is_live == [not canceller.reached("ended", request_id)]
        pair.finish(request_id)
        log, other = (
            canceller.log[request_id],
            (pair.decode if side == "prefill" else pair.prefill).log[request_id],
        )
        if stage not in ("prefilled", "sent"):  # Later, success may win.
            assert log["failure"].reason is FailureReason.ABORTED
            assert (other["failure"].reason, "gone" in other["failure"].detail) == (
                FailureReason.PEER_ABORTED,
                True,
            )
        assert not pair.decode.log[request_id].get("wrong rows")
        assert len(log["events"]) <= 2 >= len(other["events"])
        assert canceller.call(lambda engine, name=request_id: engine.transfer.cancel(name)) == [False]
        assert pair.has_everything_back(), (stage, side)
    pair.serve(prompt(50, 26))


@versions
def test_cancel_on_one_rank_of_two(deploy, version):
    pair = deploy(version, (2, 2), layerwise=True)
    advance_to(pair, request_id := pair.submit(prompt(1, 40)), "between chunks")
    pair.prefill.side.only(1).run(lambda host: host.engine.transfer.cancel(request_id))
    assert [each.reason for each in pair.failures(request_id)] == [
        FailureReason.ABORTED,
        FailureReason.PEER_ABORTED,
    ]
    assert pair.has_everything_back()


@versions
def test_requests_that_never_bootstrap(deploy, version):
    pair = deploy(version, decode={"environment": {"PDFSM_BOOTSTRAP_TIMEOUT_S": "0.2"}})
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        pair.decode.submit("unreachable", prompt(1, 9), 100, silent.getsockname()[1])
        pair.decode.run_until("ended", "unreachable")
    log = pair.decode.log["unreachable"]
    assert log["failure"].reason is FailureReason.BOOTSTRAP_TIMEOUT
    assert log["events"] == (["Failed"] if version == NEW else ["Bootstrapped", "Failed"])
    pair.decode.submit("no room", prompt(2, 9), None)
    pair.prefill.submit("no room", prompt(2, 9), -1)
    assert all("room must be an integer" in each.detail for each in pair.failures("no room"))
    assert pair.has_everything_back()


@versions
def test_abort_of_a_request_that_prefill_never_admitted(deploy, version):
    pair = deploy(version)
    for room, decode_first in ((101, True), (102, False)):
        name, info = f"no embedding {room}", ts.BootstrapInfo("127.0.0.1", 1, room)
        if decode_first:
            pair.decode.submit(name, prompt(3, 9), room)
            pair.decode.run_until("allocated", name)
        pair.prefill.call(
            lambda engine, name=name, info=info: [engine.transfer.abort(name, info) for _ in "12"]
        )
        pair.prefill.step()
        if not decode_first:
            pair.decode.submit(name, prompt(3, 9), room)
        pair.decode.run_until("ended", name)
        assert "before admitting it" in pair.decode.log[name]["failure"].detail
    pair.serve(prompt(4, 9))
    assert pair.has_everything_back()


@versions
def test_failures_injected_at_random(deploy, version):
    pair = deploy(version, (2, 1), layerwise=True)
    for probability in ("1", "0.02"):
        for instance in (pair.prefill, pair.decode):
            instance.call(lambda engine, value=probability: engine.inject_failures(value))
        batch = [pair.submit(prompt(seed % 5, 5 + seed)) for seed in range(16)]
        pair.finish(*batch)
        logs = [pair.decode.log[each] for each in batch]
        assert all(
            "FAILURE_PROB" in log["failure"].detail for log in logs if "failure" in log or probability == "1"
        )
        assert all(log["wrong rows"] == 0 for log in logs if "failure" not in log)
        assert pair.has_everything_back()


@versions
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_killed_peer_costs_no_pages(deploy, version, victim):
    pair = deploy(version, layerwise=True, environment={"PDFSM_PEER_TIMEOUT_S": "2"})
    request_id = pair.submit(prompt(1, 40))
    advance_to(pair, request_id, "between chunks")
    getattr(pair, victim).side.kill()
    survivor = pair.decode if victim == "prefill" else pair.prefill
    survivor.run_until("ended", request_id)
    assert survivor.log[request_id]["failure"].reason in (
        FailureReason.PEER_LOST,
        FailureReason.TRANSPORT_ERROR,
    )
    assert survivor.has_everything_back()


def test_too_few_decode_pages_fail_both_sides_with_the_cure(deploy):
    pair = deploy("0.1.0", decode={"chunk": 12})
    for failure in pair.failures(pair.submit(prompt(1, 20))):
        assert "4 pages of 4 tokens to a prompt of 20. Raise its max_scheduled_tokens" in failure.detail
    pair.serve(prompt(2, 11))
    assert pair.decode.call(lambda engine: engine.scheduler.active_kv_pages()) == [0]
    assert pair.prefill.has_everything_back()


@pytest.mark.parametrize("decode_version", ["0.1.3", NEW])
def test_a_missing_first_token(deploy, cluster, decode_version):
    """After NaN logits the host stores no token. The new scheduler raises if it is handed -1."""
    pair = deploy("0.1.3", layerwise=True)
    pair.decode = Instance(
        cluster.side(), decode_version, "decode", pair.prefill.call(lambda engine: engine.port)[0]
    )
    pair.prefill.call(lambda engine: setattr(engine, "withhold_token", True))
    pair.finish(request_id := pair.submit(prompt(1, 9)))
    log = pair.decode.log[request_id]
    if decode_version == NEW:
        assert "no first token" in log["failure"].detail
    else:
        assert (log["token"], log["wrong rows"]) == (-1, 0)
    assert pair.has_everything_back()
