"""Embeddings to and from peers that know only TokenSpeed's frames: a minimal one, and the real one."""

import itertools
import os
import urllib.error

import pytest
import torch

import pdfsm
from pdfsm import FailureReason
from tests.cluster import endings, until
from tests.hosts.tokenspeed import frames_peer, real_peer
from tests.hosts.tokenspeed.frames_peer import FAILED, SUCCESS, ascii_parts, route

pytestmark = pytest.mark.mooncake
HIDDEN, WIDTH, DTYPE = 48, 96, torch.bfloat16
MOONCAKE = {"transport": "mooncake", "staging_bytes": 1 << 20}
NEEDS_TOKENSPEED = pytest.mark.skipif(
    real_peer.PATH_VARIABLE not in os.environ, reason="run tools/run tokenspeed"
)


@pytest.fixture(
    params=[
        pytest.param(frames_peer, id="minimal"),
        pytest.param(real_peer, id="tokenspeed", marks=[pytest.mark.opt_in, NEEDS_TOKENSPEED]),
    ]
)
def peer(request):
    return request.param


def item(room, rows, deepstack=False):
    values = torch.randn(rows, HIDDEN + WIDTH, generator=torch.Generator().manual_seed(room)).to(DTYPE)
    return values[:, :HIDDEN].contiguous(), values[:, HIDDEN:].contiguous() if deepstack else None


def foreign_prefill(cluster, peer, ranks=1):
    side, kind = cluster.side(ranks), peer.Prefill
    side.run(lambda host: vars(host).update(peer=kind(host.rank, host.ranks), wanted={}))
    return side


def foreign_encoder(cluster, peer, ranks=1):
    side, kind = cluster.side(ranks), peer.Encoder
    side.only(0).run(lambda host: setattr(host, "peer", kind(0, ranks)))
    side.host, side.port = "127.0.0.1", (port := side.only(0).run(lambda host: host.peer.port)[0])
    side.only(*range(1, ranks)).run(lambda host: setattr(host, "peer", kind(host.rank, ranks, port)))
    return side


def ask(prefill, encoder, room, shards, span, deepstack=False, hidden=HIDDEN, dtype=DTYPE):
    """`shards` has each rank's first row and number of rows."""
    port = encoder.port

    def run(host):
        start, rows = shards[host.rank]
        host.wanted[room] = [host.peer.arena.zeros(span + 1, width, dtype) for width in (hidden, WIDTH)]
        addresses = [
            host.wanted[room][0][start].data_ptr(),
            host.wanted[room][1][start].data_ptr() * deepstack,
        ]
        host.peer.ask(port, room, addresses, rows, start, span, hidden, dtype)

    prefill.run(run)


def statuses(side, room):
    return until(lambda: None not in (found := side.run(lambda host: host.peer.status(room))) and found)


def is_untouched(prefill, room):
    return not any(prefill.run(lambda host: any(each.any() for each in host.wanted[room])))


@pytest.mark.parametrize("encoders", [1, 2])
def test_a_foreign_prefill_gets_copies_and_shards(cluster, peer, encoders):
    encoder = cluster.side(encoders).start("EmbeddingSender", **MOONCAKE)
    prefill = foreign_prefill(cluster, peer, 2)
    cases = [
        ([(0, 7), (0, 7)], 7, False),
        ([(0, 4), (4, 3)], 7, True),
        ([(0, 1), (1, 0)], 1, True),
        ([(0, 2500), (2500, 2500)], 5000, True),  # Larger than the encoder's ring.
    ]
    for room, (shards, span, deepstack) in enumerate(cases):
        tensors, name = item(room, span, deepstack), f"r{room}"
        if room % 2:
            ask(prefill, encoder, room, shards, span, deepstack)
        encoder.register(name, room)
        encoder.send(name, *tensors)
        if not room % 2:
            ask(prefill, encoder, room, shards, span, deepstack)
        assert statuses(prefill, room) == [SUCCESS] * 2
        assert endings(name, encoder) == [pdfsm.Succeeded(name)]
        for (start, rows), got in zip(
            shards,
            prefill.run(lambda host, room=room: [each.clone() for each in host.wanted[room]]),
            strict=True,
        ):
            for sent, arrived in zip(tensors, got, strict=True):
                expected = torch.zeros_like(arrived)
                if sent is not None:
                    expected[start : start + rows] = sent[start : start + rows]
                assert torch.equal(arrived, expected)
    assert {each.dropped_messages for each in encoder.stats()} == {0}


def test_a_foreign_prefill_that_expects_something_else(cluster, peer):
    encoder, prefill = cluster.side().start("EmbeddingSender", **MOONCAKE), foreign_prefill(cluster, peer, 2)
    whole = [(0, 6)] * 2
    cases = {
        "hidden size 32, and the item has 48": (whole, {"hidden": 32}),
        "dtype torch.float16, and the item has torch.bfloat16": (whole, {"dtype": torch.float16}),
        "deepstack present, and the item has absent": (whole, {"deepstack": True}),
        "rows 8, and the item has 6": (whole, {"span": 8}),
        "leave a gap": ([(0, 2), (3, 3)], {}),
        "overlap": ([(0, 4), (3, 3)], {}),
    }
    for room, (cause, (shards, fields)) in enumerate(cases.items()):
        encoder.register(cause, room)
        encoder.send(cause, *item(room, 6))
        ask(prefill, encoder, room, shards, **{"span": 6, **fields})
        assert statuses(prefill, room) == [FAILED] * 2
        (failed,) = endings(cause, encoder)
        assert failed.reason is FailureReason.REQUEST_MISMATCH and cause in failed.detail
        assert is_untouched(prefill, room)


def test_a_foreign_prefill_hears_of_an_abort_an_unknown_room_and_a_close(cluster, peer):
    encoder = cluster.side().start("EmbeddingSender", claim_timeout_s=2, peer_timeout_s=2, **MOONCAKE)
    prefill = foreign_prefill(cluster, peer)
    ask(prefill, encoder, 1, [(0, 6)], 6)
    encoder.register("r", 2)
    encoder.abort("r")
    endings("r", encoder)
    ask(prefill, encoder, 2, [(0, 6)], 6)
    assert statuses(prefill, 1) == statuses(prefill, 2) == [FAILED]
    ask(prefill, encoder, 3, [(0, 6)], 6)
    encoder.register("open", 3)
    until(lambda: encoder.history("open"), encoder)
    encoder.close()
    assert statuses(prefill, 3) == [FAILED]


def test_a_stale_prealloc_expires_on_a_busy_link(cluster):
    encoder = cluster.side().start("EmbeddingSender", claim_timeout_s=0.2, **MOONCAKE)
    prefill, rooms = foreign_prefill(cluster, frames_peer), itertools.count()
    until(
        lambda: (
            ask(prefill, encoder, next(rooms), [(0, 1)], 1)
            or prefill.run(lambda host: host.peer.status(0)) == [FAILED]
        )
    )


def receive(prefill, encoder, name, items):
    """Takes (room, rows, deepstack) per item, and gives each rank's final event."""
    prefill.register(
        name,
        [
            pdfsm.EmbeddingItem(encoder.info(room), rows, HIDDEN, DTYPE, WIDTH * deepstack)
            for room, rows, deepstack in items
        ],
    )

    def poll():
        encoder.run(lambda host: host.peer.status(None))
        ranks = prefill.run(lambda host: host.endpoint.poll())
        return [event for events in ranks for event in events if not isinstance(event, pdfsm.Bootstrapped)]

    return until(poll)


@pytest.mark.parametrize(
    ("encoders", "ranks", "shard_rows"), [(1, 2, False), (1, 3, True), (2, 2, True), (2, 1, False)]
)
def test_a_foreign_encoder_serves_copies_and_shards(cluster, peer, encoders, ranks, shard_rows):
    encoder = foreign_encoder(cluster, peer, encoders)
    prefill = cluster.side(ranks).start("EmbeddingReceiver", options={"shard_rows": shard_rows}, **MOONCAKE)
    # The first leaves a rank without rows before it has ever pulled.
    for number, items in enumerate([[(1, 1, True)], [(2, 7, False), (3, 2, True), (4, 2000, True)]]):
        for each in items:
            encoder.run(lambda host, each=each: host.peer.send(each[0], *item(*each)))
        events = receive(prefill, encoder, f"r{number}", items)
        assert [type(event) for event in events] == [pdfsm.EmbeddingsReady] * ranks, events
        for event in events:
            for each, embedding, deepstack in zip(items, event.embeddings, event.deepstack, strict=True):
                assert torch.equal(embedding, item(*each)[0])
                assert deepstack is None if not each[2] else torch.equal(deepstack, item(*each)[1])
        assert all(statuses(encoder, room) == [SUCCESS] * encoders for room, _, _ in items)


def test_a_foreign_encoder_that_fails_or_dies(cluster, peer):
    encoder = foreign_encoder(cluster, peer)
    prefill = cluster.side().start("EmbeddingReceiver", **MOONCAKE)
    for room, rows in ((1, 6), (2, 6), (3, 20000)):
        encoder.run(lambda host, room=room, rows=rows: host.peer.send(room, *item(room, rows)))
    (failed,) = receive(prefill, encoder, "other rows", [(1, 5, False)])
    assert "TokenSpeed sends no reason" in failed.detail
    (failed,) = receive(prefill, encoder, "too large", [(3, 20000, False)])
    assert failed.reason is FailureReason.LIMIT_EXCEEDED and "staging_bytes" in failed.detail
    assert torch.equal(receive(prefill, encoder, "good", [(2, 6, False)])[0].embeddings[0], item(2, 6)[0])
    prefill.register("orphan", [pdfsm.EmbeddingItem(encoder.info(4), 6, HIDDEN, DTYPE)])
    until(lambda: prefill.history("orphan"), prefill)
    encoder.kill()
    assert endings("orphan", prefill)[0].reason is FailureReason.PEER_LOST


def test_malformed_frames_are_dropped_and_counted(cluster):
    encoder, prefill = (
        cluster.side().start("EmbeddingSender", **MOONCAKE),
        foreign_prefill(cluster, frames_peer),
    )
    good = prefill.run(lambda host: host.peer.head(9, 64, 0))[0] + ascii_parts(6, HIDDEN, DTYPE, 0, 1, 0, 6)
    edits = [
        (0, b"room"),
        (0, b"9" * 30),
        (1, b"\xff"),
        (2, b"70000"),
        (4, b"short"),
        (6, b"-1"),
        (9, b"2"),
        (10, b"0"),
        (12, b"9" * 30),
    ]
    frames = [[b""], good[:12], [b"None", b"x"], *([*good[:at], part, *good[at + 1 :]] for at, part in edits)]
    port = encoder.port
    prefill.run(lambda host: [host.peer.push(route(port, 0)["rank_port"], parts) for parts in frames])
    encoder.register("r", 1)
    encoder.send("r", *item(1, 6))
    ask(prefill, encoder, 1, [(0, 6)], 6)
    assert statuses(prefill, 1) == [SUCCESS]
    assert (encoder.stats()[0].dropped_messages, encoder.stats()[0].peers) == (len(frames), 1)


def test_malformed_and_stray_statuses_are_dropped_and_counted(cluster):
    encoder, prefill = (
        foreign_encoder(cluster, frames_peer),
        cluster.side().start("EmbeddingReceiver", **MOONCAKE),
    )
    prefill.register("r", [pdfsm.EmbeddingItem(encoder.info(1), 6, HIDDEN, DTYPE)])
    frame = until(lambda: encoder.run(lambda host: host.peer.status(1) or host.peer.frames.get(1))[0])[0]
    strays = [ascii_parts(*each) for each in [(1, 5), (1, "done", 0), (1, 3, 0), (2, 5, 0), (1, 5, 1)]]
    encoder.run(lambda host: [host.peer.push(int(frame[2]), parts) for parts in strays])
    until(lambda: prefill.stats()[0].dropped_messages == len(strays), prefill)
    encoder.run(lambda host: (host.peer.send(1, *item(1, 6)), host.peer.status(1)))
    assert torch.equal(endings("r", prefill)[0].embeddings[0], item(1, 6)[0])


def test_a_secret_shuts_foreign_peers_out(cluster):
    encoder, prefill = (
        cluster.side().start("EmbeddingSender", secret="s", **MOONCAKE),
        foreign_prefill(cluster, frames_peer),
    )
    encoder.register("r", 1)
    encoder.send("r", *item(1, 6))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        route(encoder.port, -1)
    port = encoder.run(lambda host: host.endpoint._manager.ctx.info.address[1])[0]
    tail = ascii_parts(6, HIDDEN, DTYPE, 0, 1, 0, 6)
    prefill.run(lambda host: host.peer.push(port, host.peer.head(1, host.peer.arena.address, 0) + tail))
    until(lambda: encoder.stats()[0].dropped_messages == 1)
    assert (encoder.stats()[0].peers, prefill.run(lambda host: bool(host.peer.arena.memory.any()))) == (
        0,
        [False],
    )

    encoder, prefill = (
        foreign_encoder(cluster, frames_peer),
        cluster.side().start("EmbeddingReceiver", secret="s", **MOONCAKE),
    )
    assert receive(prefill, encoder, "r", [(1, 6, False)])[0].reason is FailureReason.BOOTSTRAP_REFUSED
    assert encoder.run(lambda host: host.peer.frames) == [{}]
