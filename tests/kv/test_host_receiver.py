"""`HostReceiver`: the KV waits in host memory, and every byte of the cache is checked before and after."""

import dataclasses

import pytest
import torch

import pdfsm
from pdfsm import BufferGroup, OwnedPages
from tests.cluster import endings, shuffled_pair, until
from tests.pools import Buf, Pool, Shape, attention

DENSE = attention()
PAGE_BYTES = 4 * 4 * 4 * 8 * 2
HYBRID = Shape(
    (
        Buf("k"),
        Buf("recent", group="window", axes="head page dim token"),
        Buf("state", dim=200, group="state", axes="slot channel dim", dtype=torch.float32),
    ),
    {"kv": 4, "window": 8},
    groups={"window": BufferGroup(window=11), "state": BufferGroup(slots=True)},
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def start(cluster, shape=DENSE, ranks=1, budget_bytes=1 << 20, **config):
    return cluster.side(ranks).start("HostReceiver", shape, {"budget_bytes": budget_bytes}, **config)


def tables(shape, pages):
    return {"kv": pages, "window": pages, "state": pages[:1]} if "state" in shape.groups else pages


def arrive(sender, receiver, request_id, room, source, num_tokens):
    sender.fill(source, num_tokens, room)
    sender.register(request_id, room)
    sender.send(request_id, source, num_tokens, first_token=pdfsm.FirstToken(room))
    receiver.register(request_id, sender.info(room))
    receiver.reserve(request_id, num_tokens)
    done = pdfsm.RemotePrefillDone(request_id, pdfsm.FirstToken(room))
    assert endings(request_id, sender, receiver) == [pdfsm.Succeeded(request_id), done]
    assert receiver.is_intact()


def fill(receiver, request_id, room, pages, num_tokens, prefix_tokens=0):
    receiver.expect(pages, num_tokens, room, prefix_tokens)
    receiver.run(lambda host: host.endpoint.fill(request_id, pages, prefix_tokens=prefix_tokens))
    assert receiver.is_intact()


def free_bytes(receiver):
    [free] = set(receiver.run(lambda host: host.endpoint.free_bytes))
    return free


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("source", "destination", "receivers", "prefix_tokens"),
    [
        pytest.param(DENSE, attention(page_size=8, axes="kv page head token dim"), 2, 9, id="other-order"),
        pytest.param(attention(heads=1), attention(heads=1), 2, 0, id="replicated"),
        pytest.param(attention(opaque=True), attention(opaque=True), 1, 8, id="opaque"),
        pytest.param(attention(heads=1), attention(heads=1, group=BufferGroup(dcp_size=2)), 2, 3, id="dcp"),
        pytest.param(HYBRID, HYBRID, 2, 4, id="hybrid"),
    ],
)
def test_the_sender_is_free_before_the_pages_are_named(
    cluster, device, source, destination, receivers, prefix_tokens
):
    sender = cluster.sender(dataclasses.replace(source, device=device))
    receiver = start(cluster, dataclasses.replace(destination, device=device), receivers)
    budget_bytes, lengths = free_bytes(receiver), {1: 33, 2: 17, 3: 30}
    for room, length in lengths.items():  # Each overwrites the source of the one before.
        arrive(sender, receiver, str(room), room, tables(source, shuffled_pair(0)[0]), length)
    assert free_bytes(receiver) < budget_bytes
    sender.kill()
    for room in 2, 3, 1:
        fill(
            receiver,
            str(room),
            room,
            tables(destination, shuffled_pair(room)[1]),
            lengths[room],
            prefix_tokens,
        )
    assert free_bytes(receiver) == budget_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_the_budget_is_a_limit_and_its_room_is_used_again(cluster, path, device):
    shape = attention(device=device)
    sender, receiver = cluster.sender(shape, **path), start(cluster, shape, 1, 10 * PAGE_BYTES, **path)
    assert receiver.has_room(40) == [True] and receiver.has_room(41) == [False]
    arrive(sender, receiver, "kept", 9, range(64), 9)
    for room in 1, 2, 3:
        source, pages = shuffled_pair(room)
        arrive(sender, receiver, str(room), room, source, 28)
        assert receiver.has_room(1) == [False]
        fill(receiver, str(room), room, pages, 28)
    fill(receiver, "kept", 9, OwnedPages([True, False, True], [5, 3]), 9)


@pytest.mark.gpu
def test_room_is_not_used_again_before_a_queued_fill_has_read_it(cluster):
    shape = attention(device="cuda")
    sender, receiver = cluster.sender(shape), start(cluster, shape, 1, 10 * PAGE_BYTES)
    arrive(sender, receiver, "first", 1, range(10), 40)
    sender.fill(range(10), 40, 2)
    receiver.expect(range(10), 40, 1)
    receiver.run(lambda host: (torch.cuda._sleep(2_000_000_000), host.endpoint.fill("first", range(10))))
    arrive(sender, receiver, "second", 2, range(10), 40)
    fill(receiver, "second", 2, range(20, 30), 40)


@pytest.mark.parametrize("ending", ["abort", "kill", "discard"])
def test_every_ending_gives_the_room_back(cluster, ending):
    sender, receiver = cluster.sender(DENSE), start(cluster, ranks=2, budget_bytes=4 * PAGE_BYTES)
    if ending == "discard":
        arrive(sender, receiver, "r", 1, range(8), 30)
    else:
        sender.register("r", 1)
        receiver.register("r", sender.info(1))
        receiver.reserve("r", 30)
        until(lambda: sender.history("r"), sender, receiver)
    assert free_bytes(receiver) == 0
    sender.kill() if ending == "kill" else getattr(receiver, ending)("r")
    assert isinstance(endings("r", receiver)[0], pdfsm.Failed) == (ending != "discard")
    assert free_bytes(receiver) == 4 * PAGE_BYTES and receiver.is_intact()


def test_mistakes_are_named_and_lose_nothing(cluster):
    sender, receiver = cluster.sender(DENSE), start(cluster, budget_bytes=10 * PAGE_BYTES)
    arrive(sender, receiver, "here", 1, range(8), 30)
    for room, name in enumerate(("live", "reserved"), 2):
        receiver.register(name, sender.info(room))
    receiver.reserve("reserved", 1)
    for call, message in (
        (lambda end: end.reserve("live", 5), "5 tokens do not fit, as only 1024 of 10240 bytes are free"),
        (lambda end: end.reserve("live", 1, priority=""), "priority must be"),
        (lambda end: end.reserve("reserved", 1), "call reserve once"),
        (lambda end: end.has_room(-1), "num_tokens must be"),
        (lambda end: end.receive("live", [0], 1), "call reserve"),
        (lambda end: end.fill("reserved", [0]), "after RemotePrefillDone"),
        (lambda end: end.discard("reserved"), "abort it"),
        (lambda end: end.register("here", None), "fill or discard it first"),
        (lambda end: end.fill("here", range(7)), "30 tokens need 8 pages"),
        (lambda end: end.fill("here", range(60, 68)), "page 64 is out of range"),
    ):
        with pytest.raises(ValueError, match=message):
            receiver.run(lambda host, call=call: call(host.endpoint))
    assert free_bytes(receiver) == PAGE_BYTES
    fill(receiver, "here", 1, range(8), 30)


@pytest.mark.parametrize(
    ("budget_bytes", "message"), [(None, "budget_bytes must be"), (1023, "one takes 1024")]
)
def test_a_budget_must_hold_a_page(budget_bytes, message):
    with pytest.raises(ValueError, match=message):
        pdfsm.HostReceiver(Pool(DENSE).cache, budget_bytes=budget_bytes)
