"""Layers leave while prefill still computes, and the first token's data follows."""

import pytest

import pdfsm
from pdfsm import FailureReason, FirstToken
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.pools import attention

LAYERS = 4
SHAPE = attention(LAYERS)
TOKEN = FirstToken(
    7, logprob=-0.25, top_logprobs=[(7, -0.25), (1, -3.0)], spec_candidates=[8, 9], cached_tokens=12
)


def send_layerwise(sender, request_id, pages, num_tokens, **arguments):
    def send(host):
        step = host.endpoint.begin_forward()
        host.endpoint.send(request_id, pages, num_tokens, ready=step, **arguments)

    sender.run(send)


def record(sender):
    sender.run(lambda host: host.endpoint.step_counter.record_cache())


def meet(sender, receiver, destination, num_tokens):
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", destination, num_tokens)


@pytest.mark.parametrize("interval", [1, 3])
def test_each_layer_of_each_chunk_leaves_when_computed_and_not_before(cluster, path, interval):
    sender, receiver = (
        cluster.sender(SHAPE, 2, layer_interval=interval, **path),
        cluster.receiver(SHAPE, **path),
    )
    source, destination = shuffled_pair(1)
    meet(sender, receiver, destination, 30)
    expected_bytes = 0
    for start, stop in [(0, 14), (14, 30)]:
        send_layerwise(sender, "r", source, stop, last=stop == 30, first_token=pdfsm.LATER)
        for layer in range(LAYERS):
            sender.fill(source, stop, 1, start, layer)
            record(sender)
            expected_bytes += (stop - start) * 2 * 4 * 8 * 2
            if (layer + 1) % interval == 0 or layer == LAYERS - 1:
                until(lambda moved=expected_bytes: receiver.stats()[0].bytes_moved == moved)
    receiver.expect(destination, 30, 1)
    assert receiver.is_intact()
    until(lambda: sender.story("r")[0].waiting_for.startswith("set_first_token"), sender, receiver)
    assert sender.final("r") is receiver.final("r") is None
    sender.only(0).set_first_token("r", None)
    sender.only(1).set_first_token("r", TOKEN)
    assert succeed("r", sender, receiver).first_token == TOKEN


@pytest.mark.parametrize("waits_for", ["forward pass to finish layer 2 of 4", "set_first_token"])
def test_what_never_finishes_fails_and_holds_up_no_other(cluster, transport, waits_for):
    sender, receiver = (
        cluster.sender(SHAPE, transfer_timeout_s=1.5, **transport),
        cluster.receiver(SHAPE, **transport),
    )
    transfer(sender, receiver, "warm", 3, pages=32)
    meet(sender, receiver, [40, 41], 8)
    send_layerwise(sender, "r", [40, 41], 8, first_token=pdfsm.LATER)
    for _ in range(1 if "forward" in waits_for else LAYERS):
        record(sender)
    until(lambda: receiver.stats()[0].bytes_moved == 30 * 512 + 8 * (128 if "forward" in waits_for else 512))
    receiver.snapshot()
    transfer(sender, receiver, "other", 2, pages=32)
    for event in endings("r", sender, receiver):
        assert event.reason is FailureReason.TRANSFER_TIMEOUT and waits_for in event.detail


def test_a_small_request_does_not_queue_behind_a_huge_one(cluster, transport):
    shape, config = attention(LAYERS, page_size=16, pages=512), {**transport, "staging_bytes": 1 << 16}
    sender, receiver = cluster.sender(shape, **config), cluster.receiver(shape, **config)
    requests = {"huge": (1, range(500), 8000), "small": (2, [505], 16)}
    for name, (room, pages, num_tokens) in requests.items():
        sender.fill(pages, num_tokens, room)
        receiver.expect(pages, num_tokens, room)
        sender.register(name, room)
        receiver.register(name, sender.info(room))
        receiver.receive(name, pages, num_tokens)
    until(lambda: len(sender.events) == 2, sender)
    sender.run(lambda host: [host.endpoint.send(name, *rest) for name, (_, *rest) in requests.items()])
    succeed("huge", sender, receiver)
    assert [event.request_id for event in receiver.events[-2:]] == ["small", "huge"]


def with_metadata(cluster, kind, ranks, **config):
    side = cluster.side(ranks)

    def start(host):
        host.metadata = pdfsm.MetadataBuffers(1, 4)
        return host.start(
            kind, SHAPE, {"port": 0, "max_top_logprobs": 4, **config}, {"metadata": host.metadata}
        )

    side.port, side.host = side.run(start)[0], "127.0.0.1"
    return side


def test_metadata_reaches_every_rank_and_a_reused_slot_has_no_stale_tail(cluster, transport):
    sender, receiver = (
        with_metadata(cluster, "KVSender", 1, **transport),
        with_metadata(cluster, "KVReceiver", 2, **transport),
    )
    for room, count in enumerate([0, 4, 1]):
        name, tops = f"r{room}", [(n + 1, -0.5 * n) for n in range(count)]
        token = FirstToken(room + 5, logprob=-0.5, top_logprobs=tops, cached_tokens=room)
        begin(sender, receiver, name, room, *shuffled_pair(room), 9, first_token=pdfsm.LATER)
        with pytest.raises(ValueError, match="all 1 metadata slots are in use"):
            sender.register("one too many", 99)
        with pytest.raises(ValueError, match="5 top logprobs exceed max_top_logprobs=4"):
            sender.set_first_token(name, FirstToken(1, top_logprobs=[(1, 0.0)] * 5))
        assert receiver.metadata_slot(name) == [0, 0]
        sender.run(lambda host, token=token: host.metadata.write([0], [token]))
        sender.set_first_tokens([name, "not live"])
        assert succeed(name, sender, receiver).first_token == token
        assert receiver.run(lambda host: host.metadata.read([0])) == [[token]] * 2
        ids = receiver.run(lambda host: host.metadata.output_top_logprobs_idx[0].tolist())
        assert ids == [[*range(1, count + 1), *[0] * (4 - count)]] * 2
    receiver.register("aborted", sender.info(7))
    receiver.abort("aborted")
    endings("aborted", receiver)
    receiver.register("has the slot again", sender.info(8))


def test_more_top_logprobs_than_the_receiver_allows_fail_only_that_request(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, max_top_logprobs=1)
    begin(sender, receiver, "r", 1, [1], [2], 3, 3, first_token=TOKEN)
    assert all("2 top logprobs" in event.detail for event in endings("r", sender, receiver))
    transfer(sender, receiver, "next", 2, first_token=FirstToken(1, top_logprobs=[(1, 0.0)]))
