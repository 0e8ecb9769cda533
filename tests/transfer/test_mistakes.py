"""The caller's own mistakes raise and change nothing. What comes from outside gives `Failed`."""

import sys

import numpy as np
import pytest
import torch

import pdfsm
from pdfsm import Buffer, BufferGroup, Config, FailureReason, KVCache
from tests.cluster import begin, endings, succeed, transfer, until
from tests.pools import attention

SHAPE = attention()
BAD_PAGES = [
    ([1, 64], "page 64 is out of range"),
    ([1, -1], "page -1 is out of range"),
    (np.array([1, 2**63], np.uint64), "out of range"),
    ([1], "need 2 pages"),
    ([1.0, 2.0], "integers"),
    ([[1, 2]], "flat list"),
    ([1, 2**70], "integers"),
    (None, "no table"),
    ({"other": [1, 2]}, "names the group 'other'"),
]


def test_bad_calls_raise_and_the_request_goes_on(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    calls = [
        *(
            (call, ("r", pages, 7), {}, match)
            for pages, match in BAD_PAGES
            for call in (sender.send, receiver.receive)
        ),
        (sender.register, ("r", 2), {}, "is live"),
        (receiver.register, ("r", sender.info(2)), {}, "is live"),
        (sender.register, (5, 2), {}, "is a string"),
        (sender.register, ("x", -1), {}, "room must be"),
        (sender.register, ("x", 2**64), {}, "room must be"),
        (sender.register, ("x", True), {}, "room must be"),
        (sender.register, ("x", 2), {"fingerprint": 1.5}, "fingerprint"),
        (receiver.register, ("x", 2), {}, "BootstrapInfo"),
        (sender.send, ("r", [1, 2], -1), {}, "num_tokens"),
        (sender.send, ("r", [1, 2], 7), {"first_token": 5}, "FirstToken"),
        (sender.send, ("r", [1, 2], 7), {"ready": 3}, "begin_forward"),
        (sender.send, ("r", pdfsm.OwnedPages([True, False], [1]), 7), {}, "partial=True"),
        (receiver.receive, ("r", [3, 3], 7), {}, "page 3 stands twice"),
        (receiver.receive, ("r", [1, 2], 7), {"prefix_tokens": 8}, "prefix_tokens"),
    ]
    for call, arguments, keywords, match in calls:
        with pytest.raises(ValueError, match=match):
            call(*arguments, **keywords)
    sender.fill([1, 2], 7, 1)
    receiver.expect([5, 4], 7, 1)
    sender.send("r", torch.tensor([1, 2, -1], dtype=torch.int32), 5, last=False)
    with pytest.raises(ValueError, match="from 5"):
        sender.send("r", [1, 2], 4)
    sender.send("r", (1, 2), np.int64(7))
    with pytest.raises(ValueError, match="has had its last chunk"):
        sender.send("r", [1, 2], 7)
    receiver.receive("r", np.array([5, 4, 999]), 7)
    with pytest.raises(ValueError, match="call receive once"):
        receiver.receive("r", [5, 4], 7)
    succeed("r", sender, receiver)
    assert [stats.in_flight for stats in sender.stats() + receiver.stats()] == [0, 0]


def test_pages_are_copied_at_the_call(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)

    def scribbling(method):
        def call(host):
            pages = np.array([1, 2])
            getattr(host.endpoint, method)("r", pages, 7)
            pages[:] = 9

        return call

    sender.fill([1, 2], 7, 1)
    receiver.expect([1, 2], 7, 1)
    sender.register("r", 2**63 - 1)
    sender.run(scribbling("send"))
    receiver.register("r", sender.info(2**63 - 1))
    receiver.run(scribbling("receive"))
    succeed("r", sender, receiver)


def test_calls_for_an_id_that_is_not_live_are_ignored(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    transfer(sender, receiver, "ended")
    for name in ("ended", "unknown"):
        sender.send(name, [999], 4)
        sender.set_first_token(name, pdfsm.FirstToken(1))
        receiver.receive(name, [1], 4)
        sender.abort(name)
        receiver.abort(name)
    assert sender.poll() == receiver.poll() == []
    assert receiver.is_intact()


def test_fingerprints_are_compared_before_any_write(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    for room, (ours, theirs) in enumerate(
        [("abc", "abd"), (b"\x01", b"\x01"), ("x" * 999, "x" * 999), (5, None)]
    ):
        sender.register(f"r{room}", room, fingerprint=ours)
        receiver.register(f"r{room}", sender.info(room), fingerprint=theirs)
        receiver.receive(f"r{room}", [1], 4, prefix_tokens=4 if room else 0)
        sender.send(f"r{room}", [2], 4)
    for event in endings("r0", sender, receiver):
        assert (
            event.reason is FailureReason.REQUEST_MISMATCH
            and "'abc'" in event.detail
            and "'abd'" in event.detail
        )
    for room in (1, 2, 3):
        succeed(f"r{room}", sender, receiver)


def test_close_returns_the_remaining_endings_once(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    begin(sender, receiver, "r", 1, [1], [2], 4, last=False)
    until(lambda: sender.events, sender)
    [[event]] = sender.close()
    assert (event.request_id, event.reason) == ("r", FailureReason.CLOSED)
    assert sender.close() == [[]] and sender.poll() == []
    assert endings("r", receiver)[0].reason is FailureReason.PEER_LOST
    with pytest.raises(ValueError, match="closed"):
        sender.register("late", 2)


def test_a_rank_that_cannot_start_tells_the_others(cluster):
    side = cluster.side(2)

    taken = cluster.sender(SHAPE).port

    def start_on_taken_port(host):
        with pytest.raises((OSError, RuntimeError)) as caught:
            host.start("KVSender", SHAPE, {"port": taken}, {})
        return str(caught.value)

    assert all("cannot serve bootstrap" in message for message in side.run(start_on_taken_port))
    with pytest.raises(ValueError, match="ranks 0 and 1 of the group differ"):
        side.run(lambda host: host.start("KVReceiver", attention(layers=1 + host.rank), {}, {}))


@pytest.mark.parametrize(
    ("failure", "cure"),
    [
        (ModuleNotFoundError("No module named 'mooncake'"), "mooncake-transfer-engine-non-cuda"),
        (ImportError("libibverbs.so.1: cannot open shared object file"), "libibverbs1"),
    ],
)
def test_without_mooncake_asking_names_what_is_missing_and_auto_goes_local(cluster, failure, cure):
    class Unloadable:
        def find_spec(self, name, *_):
            if name.startswith("mooncake"):
                raise failure

    sender, receiver = cluster.side(), cluster.receiver(SHAPE)
    sender.run(lambda host: sys.meta_path.insert(0, Unloadable()))
    with pytest.raises(ImportError, match=cure):
        sender.start("KVSender", SHAPE, transport="mooncake")
    transfer(sender.start("KVSender", SHAPE), receiver)
    [choice] = sender.transports()[0].values()
    assert choice.name == "local" and "one machine" in choice.why


def test_auto_takes_tcp_between_machines_and_says_why(cluster):
    def elsewhere(config):
        side = cluster.side()
        side.run(lambda host: setattr(sys.modules["pdfsm.transports.shm"], "reach", lambda: "another"))
        return side.start("KVReceiver", SHAPE, **config)

    sender, receiver = cluster.sender(SHAPE), elsewhere({})
    transfer(sender, receiver)
    [choice] = receiver.transports()[0].values()
    assert choice.name == "tcp" and "not on one machine" in choice.why
    stranded = elsewhere({"transport": "local"})
    begin(sender, stranded, "x", 2, [1], [1], 4)
    for event in endings("x", sender, stranded):
        assert event.reason is FailureReason.TRANSPORT_ERROR and "share no transport" in event.detail


@pytest.mark.mooncake
def test_old_mooncake_and_missing_rdma_devices_are_refused(cluster):
    side = cluster.side()
    with pytest.raises(ValueError, match="'mlx5_99' does not exist"):
        side.start("KVSender", SHAPE, rdma_device="mlx5_99")
    old = {"mooncake-transfer-engine": "0.3.11.post1"}
    side.run(
        lambda host: setattr(sys.modules["pdfsm.transports.mooncake.engine"], "installed_wheels", lambda: old)
    )
    with pytest.raises(ImportError, match="reports writes that have not landed"):
        side.start("KVSender", SHAPE, transport="mooncake")


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"port": 70000}, "port"),
        ({"transport": "udp"}, "auto, tcp, mooncake, local"),
        ({"peer_timeout_s": 0}, "peer_timeout_s"),
        ({"claim_timeout_s": float("nan")}, "claim_timeout_s"),
        ({"dp_rank": 1}, "below dp_size"),
        ({"host": "0.0.0.0"}, "advertise_host"),
        ({"bootstrap": "host:1"}, "pair"),
        ({"secret": ""}, "secret"),
    ],
)
def test_bad_config(fields, match):
    with pytest.raises(ValueError, match=match):
        Config(**fields)


def test_a_config_does_not_show_its_secret():
    assert "hunter2" not in repr(Config(secret="hunter2"))


POOL = torch.zeros(4, 2, 6, 8)


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: KVCache.from_layers([], []), "1 to 4096 buffers"),
        (lambda: KVCache.from_layers([POOL], [POOL, POOL]), "1 layers of keys and 2"),
        (lambda: KVCache.from_layers([POOL], None, "page token dim"), "each of its 4 dimensions"),
        (lambda: KVCache.from_layers([POOL], None, "block token head dim"), "no page"),
        (lambda: KVCache.from_layers([POOL.numpy()]), "tensor, not ndarray"),
        (lambda: KVCache.from_layers([POOL[:1].expand(4, -1, -1, -1)]), "share memory"),
        (lambda: KVCache.from_layers([POOL, POOL[:, :1]]), r"page sizes \[1, 2\]"),
        (lambda: KVCache([Buffer("a", POOL), Buffer("a", POOL)]), "two buffers are named 'a'"),
        (lambda: KVCache([Buffer("a", POOL)], {"b": BufferGroup()}), "no buffer belongs"),
        (lambda: KVCache([Buffer("a", POOL[:, 0], "page head dim")]), "page_size, or slots"),
        (
            lambda: pdfsm.KVReceiver(KVCache.from_layers([POOL], total_heads=12)),
            "has 6 heads, but .* holds 12",
        ),
        (lambda: KVCache.from_layers([POOL], total_heads=6)._describe(0, 4), "cannot be shared equally by 4"),
        (lambda: pdfsm.KVReceiver([POOL]), "must be a pdfsm.KVCache"),
    ],
)
def test_bad_caches(build, match):
    with pytest.raises(ValueError, match=match):
        build()


@pytest.mark.parametrize("first", [0, 1], ids=["sender first", "receiver first"])
def test_a_late_second_request_fails_with_a_collision_that_the_other_side_saw(cluster, first):
    sides = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    rooms = 5, sides[0].info(5)
    for name in "ab":
        sides[first].register(name, rooms[first])
        until(lambda: first == 0 or sides[0].stats()[0].peers)
    # Two claims may be a fan-out, so they are accepted until the sender's host says that it expects one.
    until(lambda: all(sides[first].history(name) for name in "ab"), sides[first])
    late = sides[1 - first]
    late.register("a", rooms[1 - first])
    until(lambda: late.story("a")[0].cause)
    late.register("b", rooms[1 - first])
    assert {event.reason for name in "ab" for event in endings(name, *sides)} == {
        FailureReason.ROOM_COLLISION
    }
    transfer(*sides, "reuse", 5)
