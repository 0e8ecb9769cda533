"""Pipeline stages on either side, in real processes."""

import itertools
import urllib.error
import urllib.request

import pytest
import torch

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import endings, until
from tests.pools import Buf, Shape, attention, shuffled
from tests.topology.pipelines import TOKEN, receive, receivers, register, send, senders, succeed, table


def split(*cuts, **fields):
    return [attention(range(*pair), **fields) for pair in itertools.pairwise(cuts)]


@pytest.mark.parametrize(
    ("sent", "sender_tp", "wanted", "receiver_tp"),
    [
        ((0, 1, 4, 5), [1, 2, 1], (0, 5), [2]),
        ((0, 5), [2], (0, 3, 5), [1, 4]),
        ((0, 2, 5), [2, 1], (0, 1, 3, 5), [1, 2, 1]),
    ],
    ids=["3 to 1", "1 to 2", "2 to 3"],
)
def test_any_split_to_any_other(cluster, path, sent, sender_tp, wanted, receiver_tp):
    prefill = senders(cluster, split(*sent), sender_tp, **path)
    decode = receivers(cluster, split(*wanted, page_size=2), receiver_tp, **path)
    register(prefill, decode)
    receive(decode, prefix_tokens=5)
    send(prefill)
    succeed(prefill, decode)
    moved = [sum(each.bytes_moved for stage in side for each in stage.stats()) for side in (prefill, decode)]
    assert moved == [25 * 5 * 2 * 4 * 8 * 2] * 2


def test_a_stage_sends_its_layers_and_chunks_before_the_next_has_computed(cluster, transport):
    prefill, decode = (
        senders(cluster, split(0, 2, 3), **transport),
        receivers(cluster, split(0, 3), **transport),
    )
    register(prefill, decode)
    receive(decode)
    first, moved = prefill[0], 0
    for start, stop in [(0, 14), (14, 30)]:

        def hand_over(host, stop=stop):
            host.endpoint.send("r", table(0, 0), stop, last=stop == 30, ready=host.endpoint.begin_forward())

        first.run(hand_over)
        for layer in range(2):
            first.fill(table(0, 0), stop, 1, start, layer)
            first.run(lambda host: host.endpoint.step_counter.record_cache())
            moved += (stop - start) * 2 * 4 * 8 * 2
            until(lambda moved=moved: decode[0].stats()[0].bytes_moved == moved)
    assert endings("r", first) == [pdfsm.Succeeded("r")]
    until(lambda: "sender stage 1 rank 0" in decode[0].story("r")[0].waiting_for, *decode)
    assert decode[0].final("r") is None
    prefill[1].fill(table(1, 0), 30, 1)
    prefill[1].send("r", table(1, 0), 30, first_token=TOKEN)
    succeed(prefill, decode)


def test_a_hybrid_model_with_a_draft_layer_on_the_last_stage(cluster, path):
    groups = {"swa": pdfsm.BufferGroup(window=10), "state": pdfsm.BufferGroup(slots=True)}
    buffers = [
        Buf("ssm", heads=8, layer=0, group="state", axes="slot channel dim"),
        Buf("full", layer=1),
        Buf("swa", layer=2, group="swa"),
        Buf("latent", layer=3, axes="page token dim"),
        Buf("draft", heads=1, dim=3, layer=4),
    ]

    def stages(*cuts):
        parts = [buffers[start:stop] for start, stop in itertools.pairwise(cuts)]
        return [
            Shape(tuple(p), groups={b.group: groups[b.group] for b in p if b.group != "kv"}) for p in parts
        ]

    def tables(shape, seed):
        return {buf.group: [seed] if buf.group == "state" else shuffled(8, seed) for buf in shape.buffers}

    sent, wanted = stages(0, 1, 3, 5), stages(0, 2, 5)
    prefill, decode = senders(cluster, sent, [2, 1, 2], **path), receivers(cluster, wanted, [1, 2], **path)
    register(prefill, decode)
    for stage, shape in zip(decode, wanted, strict=True):
        stage.expect(tables(shape, 3), 30, 1)
        stage.receive("r", tables(shape, 3), 30)
    for stage, shape in zip(prefill, sent, strict=True):
        stage.fill(tables(shape, 5), 30, 1)
        stage.send("r", tables(shape, 5), 30, first_token=TOKEN)
    succeed(prefill, decode)


def test_dp_groups_with_different_splits_share_one_server_and_a_secret(cluster):
    config = {"dp_size": 2, "secret": "s"}
    even = senders(cluster, split(0, 1, 4), **config)
    odd = senders(cluster, split(0, 3, 4), server=("127.0.0.1", even[0].port), dp_rank=1, **config)
    decode = receivers(cluster, split(0, 2, 4), secret="s")
    for room, prefill in enumerate([even, odd]):
        register(prefill, decode, f"r{room}", room)
        receive(decode, f"r{room}", room)
        send(prefill, f"r{room}", room)
        succeed(prefill, decode, f"r{room}")


def test_from_layers_numbers_a_stage_from_its_first_layer():
    prefill, decode = torch.randn(2, 5, 8, 4, 2, 8), torch.zeros(2, 5, 8, 4, 2, 8)

    def cache(pool, start, stop):
        return pdfsm.KVCache.from_layers(*pool[:, start:stop], first_layer=start)

    with (
        pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server,
        pdfsm.KVSender(cache(prefill, 0, 2), stage_config(0, server.port)) as first,
        pdfsm.KVSender(cache(prefill, 2, 5), stage_config(1, server.port)) as last,
        pdfsm.KVReceiver(cache(decode, 0, 5)) as receiver,
    ):
        for sender in (first, last):
            sender.register("r", 1)
            sender.send("r", [5, 0], 8)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", server.port, 1))
        receiver.receive("r", [2, 7], 8)
        assert receiver.drain(30)[-1] == pdfsm.RemotePrefillDone("r")
    assert torch.equal(decode[:, :, [2, 7]], prefill[:, :, [5, 0]])


def stage_config(stage, port):
    return pdfsm.Config(bootstrap=("127.0.0.1", port), pp_rank=stage, pp_size=2)


@pytest.mark.parametrize("how", ["aborts", "dies", "freezes", "never registers the request"])
def test_a_stage_in_trouble_fails_every_receiver_with_its_name(cluster, how):
    prefill = senders(cluster, split(0, 1, 2, 4))
    limits = {"claim_timeout_s": 2} if "never" in how else {"peer_timeout_s": 2} if how == "freezes" else {}
    decode = receivers(cluster, split(0, 2, 4), **limits)
    others = [prefill[0], prefill[2]]
    register(others if "never" in how else prefill, decode)
    receive(decode)
    until(lambda: all(stage.events for stage in (*others, *decode)), *others, *decode)
    {"aborts": lambda: prefill[1].abort("r"), "dies": prefill[1].kill, "freezes": prefill[1].freeze}.get(
        how, lambda: None
    )()
    for ending in endings("r", *decode, *others):
        assert isinstance(ending, pdfsm.Failed) and "sender stage 1" in ending.detail


def test_a_stage_that_never_starts_is_named(cluster):
    prefill = senders(cluster, split(0, 1, 2), size=3)
    decode = receivers(cluster, split(0, 3), bootstrap_timeout_s=1)
    register(prefill, decode)
    (ending,) = endings("r", *decode)
    assert ending.reason is Reason.BOOTSTRAP_TIMEOUT and "stage 2 of DP group 0" in ending.detail
    with pytest.raises(urllib.error.HTTPError) as answer:
        urllib.request.urlopen(f"http://127.0.0.1:{prefill[0].port}/health")
    assert "rank 0 of stage 2 of DP group 0 is not registered" in answer.value.read().decode()


def test_a_receiver_stage_that_never_registers_is_named(cluster):
    prefill, decode = senders(cluster, split(0, 2), claim_timeout_s=1), receivers(cluster, split(0, 1, 2))
    register(prefill, decode[:1])
    for ending in endings("r", *prefill, decode[0]):
        assert ending.reason is Reason.CLAIM_TIMEOUT and "its stage 1 has not" in ending.detail


@pytest.mark.parametrize(
    ("sent", "wanted", "text"),
    [
        ([(0, 1), (2, 4)], [(0, 4)], "no stage of the sender holds layer1.k, layer1.v."),
        ([(0, 1), (1, 3)], [(0, 2), (2, 4)], "no stage of the sender holds layer3.k, layer3.v."),
        ([(0, 3), (2, 4)], [(0, 2), (2, 4)], "stages 0 and 1 of the sender both hold layer2.k, layer2.v."),
        ([(0, 2), (2, 4)], [(0, 3)], "no stage of the receiver holds layer3.k, layer3.v."),
        ([(0, 2), (2, 4)], [(0, 2), (3, 4)], "no stage of the receiver holds layer2.k, layer2.v."),
        ([(0, 2), (2, 4)], [(0, 2), (1, 4)], "stages 0 and 1 of the receiver both hold layer1.k, layer1.v."),
    ],
)
def test_a_gap_or_an_overlap_is_refused_before_any_write(cluster, sent, wanted, text):
    prefill = senders(cluster, [attention(range(*each)) for each in sent])
    decode = receivers(cluster, [attention(range(*each)) for each in wanted])
    for stage in prefill:
        stage.register("r", 1)
    send(prefill)
    for number, stage in enumerate(decode):
        stage.register("r", prefill[0].info(1))
        stage.receive("r", table(number, 1), 30)
    for ending in endings("r", *prefill, *decode):
        assert ending.reason is Reason.LAYOUT_MISMATCH and text in ending.detail
    assert all(stage.is_intact() for stage in decode)


def test_a_stage_with_another_dtype_is_named(cluster):
    shapes = [attention(range(1)), attention(range(1, 2), dtype=torch.float32)]
    prefill, decode = senders(cluster, shapes), receivers(cluster, split(0, 2))
    register(prefill, decode)
    (ending,) = endings("r", *decode)
    assert ending.reason is Reason.LAYOUT_MISMATCH
    assert "sender stage 1" in ending.detail and "torch.float32" in ending.detail


def test_stages_that_mean_different_requests_by_one_room_fail_it(cluster):
    prefill, decode = senders(cluster, split(0, 1, 2)), receivers(cluster, split(0, 2))
    register(prefill[:1], decode)
    receive(decode)
    prefill[1].register("other", 1)
    send(prefill[:1])
    send(prefill[1:], "other")
    assert endings("r", *decode)[0].reason is Reason.ROOM_COLLISION


def test_a_restarted_stage_serves_the_next_request(cluster):
    shapes = split(0, 1, 2)
    prefill, decode = senders(cluster, shapes), receivers(cluster, split(0, 2))
    for room in range(2):
        register(prefill, decode, f"r{room}", room)
        receive(decode, f"r{room}", room)
        send(prefill, f"r{room}", room)
        succeed(prefill, decode, f"r{room}")
        if not room:
            prefill[1].close()
            prefill[1] = cluster.sender(
                shapes[1], bootstrap=("127.0.0.1", prefill[0].port), pp_rank=1, pp_size=2
            )


def test_two_pipelines_share_a_request(cluster, transport):
    prefill = senders(cluster, split(0, 2, 4), **transport)
    first, second = (
        receivers(cluster, split(0, 1, 4), **transport),
        receivers(cluster, split(0, 3, 4), **transport),
    )
    register(prefill, first, receivers=2)
    for stage in second:
        stage.register("sample", prefill[0].info(1))
    receive(first)
    receive(second, "sample", prefix_tokens=8)
    send(prefill)
    succeed(prefill, first)
    succeed([], second, "sample")


def test_a_stage_is_told_that_the_receiver_gave_up_on_another(cluster):
    prefill = senders(cluster, [attention()], size=2)
    decode = receivers(cluster, [attention()], bootstrap_timeout_s=0.5)
    register(prefill, decode)
    for ending in endings("r", *prefill, *decode):
        assert ending.reason is Reason.BOOTSTRAP_TIMEOUT and "stage 1 of DP group 0" in ending.detail
