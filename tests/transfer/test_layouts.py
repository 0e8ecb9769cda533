"""Caches of different shapes on the two sides, in real processes."""

import dataclasses

import numpy as np
import pytest
import torch

import pdfsm
from pdfsm import BufferGroup, FailureReason, OwnedPages
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer
from tests.pools import Buf, Shape, attention, shuffled

TOKEN = pdfsm.FirstToken(
    5, logprob=-1.5, top_logprobs=[(5, -1.5)], spec_candidates=[1, 2, 3], cached_tokens=4
)
MLA = {"axes": "page token dim", "dim": 36}


def plus(shape, *buffers, **groups):
    return dataclasses.replace(shape, buffers=shape.buffers + buffers, groups=shape.groups | groups)


def moved(side):
    return [stats.bytes_moved for stats in side.stats()]


@pytest.mark.parametrize(
    ("heads", "senders", "receivers"), [(4, 2, 1), (4, 1, 2), (12, 4, 6), (2, 4, 1), (2, 1, 4)]
)
def test_any_tp_to_any_tp(cluster, path, heads, senders, receivers):
    shape = attention(heads=heads)
    sender, receiver = cluster.sender(shape, senders, **path), cluster.receiver(shape, receivers, **path)
    assert transfer(sender, receiver, num_tokens=37, prefix_tokens=5, first_token=TOKEN).first_token == TOKEN
    assert len(set(moved(sender))) == 1, "replicas share the sending"
    assert sum(moved(sender)) == sum(moved(receiver)) == 32 * 4 * max(heads, receivers) * 8 * 2


def test_mla_is_sent_once_per_destination_and_an_idle_rank_finishes(cluster, transport):
    shape = Shape((Buf("latent", **MLA),))
    sender, receiver = cluster.sender(shape, 4, **transport), cluster.receiver(shape, 2, **transport)
    transfer(sender, receiver)
    assert sorted(moved(sender)) == [0, 0, 30 * 72, 30 * 72]


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        (attention(page_size=4), attention(page_size=6, axes="page head token dim")),
        (
            attention(page_size=16, axes="kv page token head dim"),
            attention(page_size=1, axes="head page dim token"),
        ),
        (
            attention(page_size=2, axes="page head token dim"),
            attention(page_size=8, axes="page token kv head dim"),
        ),
        (attention(opaque=True, axes="page head token dim"),) * 2,
    ],
    ids=["head-major", "fused to transposed", "to fused", "opaque"],
)
def test_axis_orders_and_page_sizes(cluster, path, sent, wanted):
    transfer(
        cluster.sender(sent, 2, **path), cluster.receiver(wanted, 1, **path), num_tokens=45, prefix_tokens=4
    )


def test_fp8_with_scales_and_a_draft_model(cluster, transport):
    scales = Buf("scales", dtype=torch.float32, axes="page token head")
    shape = plus(attention(dtype=torch.float8_e4m3fn), scales, Buf("draft.k", heads=1, dim=3, layer=9))
    transfer(cluster.sender(shape, 2, **transport), cluster.receiver(shape, 4, **transport))


def hybrid(page_size):
    return plus(
        attention(page_size=page_size),
        Buf("swa", layer=2, group="swa"),
        Buf("ssm", heads=8, layer=3, group="state", axes="slot channel dim"),
        Buf("conv", dim=3, layer=3, group="state", axes="slot dim channel", segments=(8, 2, 4)),
        swa=BufferGroup(window=10),
        state=BufferGroup(slots=True),
    )


@pytest.mark.parametrize("sent_slots", [[7], [7, 0]])
def test_recurrent_state_and_a_sliding_window(cluster, path, sent_slots):
    sender, receiver = cluster.sender(hybrid(4), 2, **path), cluster.receiver(hybrid(2), 1, **path)
    for room, prefix_tokens in enumerate([8, 41]):
        source = {"kv": shuffled(11, 1), "swa": [-1] * 7 + [4, 9, 2, 5], "state": sent_slots}
        destination = {"kv": shuffled(21, 2), "swa": [-1] * 15 + shuffled(6, 3), "state": [3, 11]}
        sender.fill(source, 41, room)
        receiver.expect(destination, 41, room, prefix_tokens, sent_slots=len(sent_slots))
        sender.register(f"r{room}", room)
        receiver.register(f"r{room}", sender.info(room))
        receiver.receive(f"r{room}", destination, 41, prefix_tokens=prefix_tokens)
        sender.send(f"r{room}", {"kv": source["kv"]}, 20, last=False)
        sender.send(f"r{room}", source, 41)
        succeed(f"r{room}", sender, receiver)


def owned(mask, seed):
    return OwnedPages(np.array(mask, bool), shuffled(sum(mask), seed))


def begin_with_masks(sender, receiver, sent, wanted):
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    for rank, mask in enumerate(wanted):
        receiver.only(rank).expect(owned(mask, rank), 18, 1)
        receiver.only(rank).receive("r", owned(mask, rank), 18)
    for rank, mask in enumerate(sent):
        sender.only(rank).fill(owned(mask, 9 + rank), 18, 1)
        sender.only(rank).send("r", owned(mask, 9 + rank), 18)


PARTIAL = attention(group=BufferGroup(partial=True), **MLA)


def test_pages_owned_by_some_ranks_only(cluster, path):
    sender, receiver = cluster.sender(PARTIAL, 2, **path), cluster.receiver(PARTIAL, 3, **path)
    begin_with_masks(
        sender, receiver, [[1, 0, 1, 1, 0], [0, 1, 1, 0, 1]], [[1, 1, 0, 0, 1], [0, 0, 1, 1, 0], [0] * 5]
    )
    succeed("r", sender, receiver)
    assert moved(receiver) == [10 * 288, 8 * 288, 0]


def test_a_page_that_no_sender_owns_fails_both_sides(cluster, transport):
    sender, receiver = cluster.sender(PARTIAL, 2, **transport), cluster.receiver(PARTIAL, **transport)
    begin_with_masks(sender, receiver, [[1, 0, 0, 1, 0], [0, 1, 0, 0, 1]], [[1] * 5])
    for event in endings("r", sender, receiver):
        assert (
            event.reason is FailureReason.REQUEST_MISMATCH and "no sender rank owns token 8" in event.detail
        )


@pytest.mark.parametrize(("num_tokens", "prefix_tokens"), [(38, 0), (2, 0), (38, 13)])
def test_decode_context_parallelism_beside_a_replicated_draft(cluster, path, num_tokens, prefix_tokens):
    sent = plus(attention(**MLA), Buf("draft", layer=5, **MLA))
    wanted = plus(
        attention(group=BufferGroup(dcp_size=3), **MLA), Buf("draft", layer=5, group="draft", **MLA)
    )
    sender, receiver = cluster.sender(sent, 2, **path), cluster.receiver(wanted, 3, **path)
    destination = {"kv": shuffled(4, 1), "draft": shuffled(10, 2)}
    begin(sender, receiver, "r", 1, shuffled(10, 3), destination, num_tokens, prefix_tokens)
    succeed("r", sender, receiver)
    assert sum(moved(receiver)) == (num_tokens - prefix_tokens) * 72 * (4 + 3)


@pytest.mark.parametrize(
    ("wanted", "values"),
    [
        (attention(dtype=torch.bfloat16), ["torch.float16", "torch.bfloat16"]),
        (attention(layers=3), ["2 layers", "6 in 3"]),
        (attention(dim=16), ["dim=8", "dim=16"]),
        (attention(heads=8), ["heads 4", "and 8"]),
        (attention(opaque=True), ["token=4"]),
        (attention(group=BufferGroup(window=8)), ["window None", "and 8"]),
    ],
    ids=["dtype", "layers", "head size", "heads", "opaque", "window"],
)
def test_what_cannot_be_mapped_fails_both_sides_before_a_write(cluster, transport, wanted, values):
    sender, receiver = cluster.sender(attention(), 2, **transport), cluster.receiver(wanted, **transport)
    for room in (1, 2):
        begin(sender, receiver, f"r{room}", room, *shuffled_pair(room), 30, 30)
        for event in endings(f"r{room}", sender, receiver):
            assert event.reason is FailureReason.LAYOUT_MISMATCH
            assert all(value in event.detail for value in values), event.detail
    assert receiver.is_intact()


@pytest.mark.parametrize("holder", ["sender", "receiver"])
@pytest.mark.parametrize("optional", [True, False])
def test_only_an_optional_buffer_may_be_missing_on_the_other_side(holder, optional):
    def cache(side):
        tensors[side] = torch.randn(2, 4, 2, 1, 4)
        draft = [pdfsm.Buffer("draft", tensors[side][1], layer=1, packing="a draft's", optional=optional)]
        return pdfsm.KVCache([pdfsm.Buffer("model", tensors[side][0]), *draft * (side == holder)])

    tensors, config = {}, pdfsm.Config(port=0)
    with (
        pdfsm.KVSender(cache("sender"), config) as sender,
        pdfsm.KVReceiver(cache("receiver"), config) as receiver,
    ):
        expected = tensors["receiver"].clone()
        if optional:
            expected[0, [3, 1]] = tensors["sender"][0, [0, 2]]
        sender.register("r", 1)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
        receiver.receive("r", [3, 1], 4)
        sender.send("r", [0, 2], 4)
        assert isinstance(receiver.drain(30)[-1], pdfsm.RemotePrefillDone if optional else pdfsm.Failed)
    assert tensors["receiver"].equal(expected)


def test_opaque_pages_need_equal_sizes(cluster):
    shapes = [
        Shape((Buf("k", axes="page head dim"),), groups={"kv": BufferGroup(page_size=n)}) for n in (4, 8)
    ]
    sender, receiver = cluster.sender(shapes[0]), cluster.receiver(shapes[1])
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    assert all("size 4 on the sender and 8" in event.detail for event in endings("r", sender, receiver))


@pytest.mark.parametrize(("sent", "wanted"), [(30, 12), (12, 30)])
def test_token_counts_that_differ_fail_both_sides_and_no_other_request(cluster, transport, sent, wanted):
    sender, receiver = cluster.sender(attention(), **transport), cluster.receiver(attention(), **transport)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", range(8), wanted)
    sender.send("r", range(8), sent)
    for event in endings("r", sender, receiver):
        assert event.reason is FailureReason.REQUEST_MISMATCH
        assert f"sends {sent} tokens, and {wanted} are expected" in event.detail
    assert moved(receiver) == [0]
    transfer(sender, receiver, "next", 1)


def test_a_unit_larger_than_the_ring_is_refused_at_once(cluster, transport):
    shape, config = attention(dim=1024, pages=2), {**transport, "staging_bytes": 4096}
    sender, receiver = cluster.sender(shape, **config), cluster.receiver(shape, **config)
    begin(sender, receiver, "r", 1, [0], [1], 2)
    for event in endings("r", sender, receiver):
        assert event.reason is FailureReason.LIMIT_EXCEEDED and "staging_bytes is 4096" in event.detail
