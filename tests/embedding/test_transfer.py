"""Embeddings between real processes."""

import gc
import sys
import weakref

import pytest
import torch

import pdfsm
from pdfsm import FailureReason
from pdfsm.embedding.allocator import Allocator
from tests.cluster import endings, until
from tests.pools import attention


def values(room, rows, width, dtype=torch.bfloat16):
    return (
        torch.randn(rows, width, generator=torch.Generator().manual_seed(room * 1000 + width)).to(dtype)
        if width
        else None
    )


def encode(encoder, room, rows, hidden=32, deepstack_width=0):
    encoder.register(f"item{room}", room)
    encoder.send(f"item{room}", values(room, rows, hidden), values(room, rows, deepstack_width))


def item(encoder, room, rows, hidden=32, deepstack_width=0, dtype=torch.bfloat16):
    return pdfsm.EmbeddingItem(encoder.info(room), rows, hidden, dtype, deepstack_width)


def watch(receiver):
    """Has every rank keep its own events, since tensors do not count when events are compared."""

    def install(host):
        poll, host.ready = host.endpoint.poll, {}

        def keeping():
            events = poll()
            host.ready |= {
                each.request_id: each for each in events if isinstance(each, pdfsm.EmbeddingsReady)
            }
            return events

        host.endpoint.poll = keeping

    receiver.run(install)
    return receiver


def check(receiver, request_id, items):
    assert isinstance(receiver.final(request_id), pdfsm.EmbeddingsReady), receiver.final(request_id)
    for event in receiver.run(lambda host: host.ready[request_id]):
        for each, embedding, deepstack in zip(items, event.embeddings, event.deepstack, strict=True):
            assert torch.equal(embedding.cpu(), values(each.info.room, each.rows, each.hidden))
            if each.deepstack_width:
                assert torch.equal(deepstack.cpu(), values(each.info.room, each.rows, each.deepstack_width))
            else:
                assert deepstack is None


def start(cluster, ranks=1, encoder_ranks=1, shard_rows=False, **config):
    encoder = cluster.side(encoder_ranks).start("EmbeddingSender", **config)
    return encoder, watch(
        cluster.side(ranks).start("EmbeddingReceiver", None, {"shard_rows": shard_rows}, **config)
    )


@pytest.mark.parametrize(
    ("encoder_ranks", "ranks", "shard_rows"),
    [(1, 1, False), (1, 3, False), (1, 3, True), (2, 4, True), (2, 1, False)],
)
def test_items_from_several_encoders_reach_every_rank(cluster, transport, encoder_ranks, ranks, shard_rows):
    first, receiver = start(cluster, ranks, encoder_ranks, shard_rows, staging_bytes=1 << 16, **transport)
    second = cluster.side().start("EmbeddingSender", **transport)
    items = [item(first, 1, 301, 32, 96), item(second, 2, 2), item(first, 3, 17, 8)]
    encode(first, 1, 301, 32, 96)
    receiver.register("r", items)
    encode(second, 2, 2)
    encode(first, 3, 17, 8)
    endings("r", receiver)
    check(receiver, "r", items)
    assert [*endings("item1", first), *endings("item2", second)] == [
        pdfsm.Succeeded("item1"),
        pdfsm.Succeeded("item2"),
    ]
    total_bytes = (301 * 128 + 2 * 32 + 17 * 8) * 2
    assert sum(stats.bytes_moved for stats in receiver.stats()) == total_bytes * (1 if shard_rows else ranks)


def test_a_large_item_leaves_without_staging(cluster, transport):
    encoder, receiver = start(cluster, **transport)
    encoder.register("item1", 1)
    encoder.run(lambda host: host.endpoint.send("item1", values(1, 3000, 1024), values(1, 3000, 512)))
    receiver.register("r", [item(encoder, 1, 3000, 1024, 512)])
    endings("r", receiver)
    check(receiver, "r", [item(encoder, 1, 3000, 1024, 512)])


@pytest.mark.parametrize("encoder_first", [True, False])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rows": 11}, "rows 11, and the item has 10"),
        ({"hidden": 16}, "hidden size 16, and the item has 32"),
        ({"dtype": torch.float16}, "dtype torch.float16, and the item has torch.bfloat16"),
        ({"deepstack_width": 0}, "deepstack absent, and the item has present"),
        ({"deepstack_width": 96}, "deepstack width 96, and the item has 64"),
    ],
)
def test_a_mismatch_fails_both_sides_before_a_write(cluster, fields, message, encoder_first):
    encoder, receiver = start(cluster)
    if encoder_first:
        encode(encoder, 1, 10, 32, 64)
    receiver.register("item1", [item(encoder, 1, **{"rows": 10, "deepstack_width": 64, **fields})])
    if not encoder_first:
        encoder.register("item1", 1)
        until(lambda: encoder.events, encoder)
        encoder.send("item1", values(1, 10, 32), values(1, 10, 64))
    for event in endings("item1", encoder, receiver):
        assert event.reason is FailureReason.REQUEST_MISMATCH and message in event.detail
    assert encoder.stats()[0].bytes_moved == 0


@pytest.mark.parametrize(("start_row", "problem"), [(6, "leave a gap"), (4, "overlap")])
def test_shards_must_tile_the_item(cluster, start_row, problem):
    def misplace(host):
        rows = sys.modules["pdfsm.protocol.link.rows"]
        rows.Shape.shard = lambda self, *_: rows.Shard(start_row, 10 - start_row, 10, 32, self.dtype, 0)

    encoder, receiver = start(cluster, 2, shard_rows=True)
    receiver.only(1).run(misplace)
    encode(encoder, 1, 10)
    receiver.register("item1", [item(encoder, 1, 10)])
    for event in endings("item1", encoder, receiver):
        assert f"{problem}: one ends at row 5, and the next begins at {start_row}" in event.detail


def test_a_destination_outside_the_registered_ring_is_refused(cluster, transport):
    def stray(host):
        transfer = sys.modules["pdfsm.protocol.receive.transfer"]
        request = transfer.TransferRequest
        transfer.TransferRequest = lambda number, path, _, segments: request(
            number, path, (128 << 20) - 8, segments
        )

    encoder, receiver = start(cluster, **transport)
    receiver.run(stray)
    encode(encoder, 1, 10)
    receiver.register("item1", [item(encoder, 1, 10)])
    for event in endings("item1", encoder, receiver):
        assert "but registered only" in event.detail


@pytest.mark.parametrize("decode_first", [True, False])
@pytest.mark.parametrize("dies", [True, False])
def test_an_encoders_trouble_reaches_decode_with_its_cause(cluster, decode_first, dies):
    """Prefill runs both endpoints on one group, as a real one does."""
    encoder, prefill = start(cluster, 2)
    decode = cluster.receiver(attention())

    def add_sender(host):
        from tests.pools import Pool

        host.sender = pdfsm.KVSender(Pool(attention(), host.rank, 2).cache, pdfsm.Config(port=0), host.group)
        host.sender.register("r", 9)
        poll = host.endpoint.poll

        def poll_both():
            events = poll()
            for event in events:
                if isinstance(event, pdfsm.Failed):
                    host.sender.abort(event.request_id, event.detail)
            host.sender.poll()
            return events

        host.endpoint.poll = poll_both
        return host.sender.port

    info = pdfsm.BootstrapInfo("127.0.0.1", prefill.run(add_sender)[0], 9)
    if decode_first:
        decode.register("r", info)
        decode.receive("r", [1], 4)
    prefill.register("r", [item(encoder, room, 4) for room in (1, 2, 3)])
    encode(encoder, 1, 4)
    encoder.register("item2", 2)
    until(lambda: prefill.events, prefill)
    if dies:
        encoder.kill()
    else:
        encoder.abort("item2", "the image is corrupt")
    cause = "it died" if dies else "the image is corrupt"
    assert cause in endings("r", prefill)[0].detail
    if not decode_first:
        decode.register("r", info)
    until(lambda: decode.final("r"), prefill, decode)
    assert cause in decode.final("r").detail


def test_200_requests_against_a_slow_encoder_with_a_small_ring(cluster, transport):
    encoder, receiver = start(cluster, 2, shard_rows=True, staging_bytes=16384, **transport)
    items = {room: [item(encoder, room, 20 + room % 50)] for room in range(200)}
    receiver.run(lambda host: [host.endpoint.register(f"r{room}", each) for room, each in items.items()])
    for room in reversed(range(200)):
        encode(encoder, room, 20 + room % 50)
        if room % 25 == 0:
            receiver.only(1).abort(f"r{max(room - 1, 0)}")
            receiver.poll()
    until(lambda: not any(stats.in_flight for stats in encoder.stats() + receiver.stats()), encoder, receiver)
    for room, each in items.items():
        if isinstance(receiver.final(f"r{room}"), pdfsm.Failed):
            assert room % 25 == 24 or room == 0, receiver.final(f"r{room}")
        else:
            check(receiver, f"r{room}", each)
        assert encoder.final(f"item{room}")


def test_mistakes_raise(cluster):
    encoder, receiver = start(cluster)
    encoder.register("item1", 1)
    for tensors, match in [
        ((torch.zeros(3),), r"shape \(3,\)"),
        (([[1.0]],), "not list"),
        ((torch.zeros(3, 2), torch.zeros(4, 2)), "deepstack has 4 rows"),
    ]:
        with pytest.raises(ValueError, match=match):
            encoder.send("item1", *tensors)
    for items, match in [([], "1 to 4096"), ([item(encoder, 1, 4)] * 2, "share a room")]:
        with pytest.raises(ValueError, match=match):
            receiver.register("r", items)
    with pytest.raises(ValueError, match="rows must be"):
        item(encoder, 1, 0)
    encoder.run(lambda host: host.endpoint.send("item1", values(1, 4, 32).T.contiguous().T.requires_grad_()))
    receiver.register("r", [item(encoder, 1, 4)])
    endings("r", receiver)
    check(receiver, "r", [item(encoder, 1, 4)])


def test_the_wrong_kind_of_sender_is_named_at_once(cluster):
    sender, (_, receiver) = cluster.sender(attention()), start(cluster)
    receiver.register("r", [item(sender, 1, 4)])
    [event] = endings("r", receiver)
    assert event.reason is FailureReason.BOOTSTRAP_REFUSED and "moves kv" in event.detail


def test_host_memory_is_reused_only_after_its_last_view_is_gone():
    allocator = Allocator(torch.device("cpu"), 3 << 20)
    tensor = allocator.empty(1024, 1024, torch.float16)
    address, view = tensor.data_ptr(), tensor[5:].numpy()
    del tensor
    other = allocator.empty(1024, 1024, torch.float16)
    assert other.data_ptr() != address
    del view
    again = allocator.empty(1000, 1024, torch.float16)
    assert again.data_ptr() == address
    del again, other
    assert len(allocator._kept) == 1


@pytest.mark.parametrize("aborted", [False, True])
def test_no_tensor_is_kept_after_the_final_event(cluster, transport, aborted):
    def track(host):
        gc.disable()
        memory, host.tensors = sys.modules["pdfsm.protocol.link.rows"].Shape.memory, []

        def tracking(shape, addresses, owner):
            host.tensors.append(weakref.ref(owner[0]))
            return memory(shape, addresses, owner)

        sys.modules["pdfsm.protocol.link.rows"].Shape.memory = tracking

    sides = (
        cluster.side().start("EmbeddingSender", **transport),
        cluster.side().start("EmbeddingReceiver", **transport),
    )
    for side in sides:
        side.run(track)
    encode(sides[0], 1, 10)
    if aborted:
        sides[0].abort("item1")
    sides[1].register("item1", [item(sides[0], 1, 10)])
    endings("item1", *sides)
    for side in sides:
        until(lambda side=side: side.run(lambda host: [each() is None for each in host.tensors]) == [[True]])


def test_work_per_item_does_not_grow_with_the_number_of_items(cluster):
    def count_calls(host):
        host.calls = 0

        def profile(*_):
            host.calls += 1

        turn = host.endpoint._turn
        work = type(turn).take

        def profiled(then):
            sys.setprofile(profile)
            try:
                return work(turn, then)
            finally:
                sys.setprofile(None)

        turn.take = profiled

    encoder, receiver = start(cluster)
    calls = []
    for first, count in [(0, 30), (30, 300)]:
        rooms = range(first, first + count)
        receiver.register(f"r{count}", [item(encoder, room, 1) for room in rooms])
        until(lambda count=count: receiver.history(f"r{count}"), receiver)
        receiver.run(count_calls)
        for room in rooms:
            encode(encoder, room, 1)
        assert isinstance(endings(f"r{count}", receiver)[0], pdfsm.EmbeddingsReady)
        calls.append(receiver.run(lambda host: host.calls)[0] / count)
    assert calls[1] < 2 * calls[0]
