"""Destinations that would overwrite something, and prefixes and segments that differ within a cache."""

import numpy as np
import pytest
import torch

import pdfsm
from tests.cluster import begin, endings, succeed, transfer
from tests.pools import Buf, Shape, attention, shuffled

SHAPE = attention(page_size=16)


def test_a_page_of_the_prefix_cannot_be_written(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    receiver.register("r", sender.info(1))
    with pytest.raises(ValueError, match="page 3 stands twice"):
        receiver.receive("r", [3, 3], 32, prefix_tokens=16)
    receiver.receive("r", [0, 0, 3], 48, prefix_tokens=32)  # Pages that are not written may repeat.


@pytest.mark.parametrize("ending", ["success", "abort"])
def test_two_live_requests_cannot_write_one_page(cluster, ending):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    begin(sender, receiver, "a", 1, [1, 2], [7, 9], 32, 16, first_token=pdfsm.LATER)
    receiver.register("b", sender.info(2))
    with pytest.raises(ValueError, match="page 9 of group 'kv' is the destination of the live request 'a'"):
        receiver.receive("b", [4, 9], 32)
    receiver.receive(
        "b", [7, 4], 32, prefix_tokens=16
    )  # The refusal took nothing, and a prefix may be shared.
    sender.set_first_token("a", None) if ending == "success" else sender.abort("a")
    endings("a", sender, receiver)
    receiver.snapshot()
    begin(sender, receiver, "c", 3, [5], [9], 16)
    succeed("c", sender, receiver)


def test_two_layers_of_a_destination_cannot_be_one_tensor():
    layer = torch.zeros(8, 4, 2, 8)
    cache = pdfsm.KVCache.from_layers([layer, layer[:]], [layer.clone(), layer.clone()])
    with pytest.raises(ValueError, match=r"'layer0\.k' and 'layer1\.k' are one tensor"):
        pdfsm.KVReceiver(cache)
    pdfsm.KVSender(cache, pdfsm.Config(port=0)).close()


def test_groups_with_tables_of_their_own_may_share_a_tensor():
    pool = torch.zeros(8, 4, 2, 8)
    pdfsm.KVReceiver(pdfsm.KVCache([pdfsm.Buffer(name, pool, group=name) for name in "ab"])).close()


def test_each_group_has_a_prefix_of_its_own(cluster, path):
    shape = Shape((Buf("full"), Buf("swa", group="swa")), groups={"swa": pdfsm.BufferGroup(window=10)})
    sender, receiver = cluster.sender(shape, **path), cluster.receiver(shape, 2, **path)
    source, destination = ({"kv": shuffled(8, seed), "swa": shuffled(8, seed + 1)} for seed in (1, 3))
    begin(sender, receiver, "r", 1, source, destination, 30, {"kv": 28})
    succeed("r", sender, receiver)
    assert sender.stats()[0].bytes_moved == (2 + 10) * 64
    receiver.register("wrong", sender.info(2))
    with pytest.raises(ValueError, match="prefix_tokens names the group 'full'"):
        receiver.receive("wrong", destination, 30, prefix_tokens={"full": 4})


@pytest.mark.parametrize(("senders", "receivers", "groups"), [(2, 1, 1), (1, 4, 1), (4, 2, 2), (2, 1, 8)])
def test_mamba2_segments_that_ranks_replicate(cluster, path, senders, receivers, groups):
    segments = (768, (64 * groups, groups), (64 * groups, groups))
    conv = Buf("conv", dim=3, group="state", axes="slot channel dim", segments=segments)
    shape = Shape((conv,), pages=4, groups={"state": pdfsm.BufferGroup(slots=True)})
    sender, receiver = cluster.sender(shape, senders, **path), cluster.receiver(shape, receivers, **path)
    begin(sender, receiver, "r", 1, [3], [1], 30)
    succeed("r", sender, receiver)


def test_segments_that_do_not_fit_name_the_cure(cluster):
    def start(host, segments):
        buffer = pdfsm.Buffer("conv", torch.zeros(4, 384 + 64 + 64), "slot channel", segments=segments)
        cache = pdfsm.KVCache([buffer], {"kv": pdfsm.BufferGroup(slots=True)})
        pdfsm.KVReceiver(cache, group=host.group).close()

    side = cluster.side(2)
    with pytest.raises(ValueError, match=r"512 channels.*holds 448.*\(size, parts\)"):
        side.run(lambda host: start(host, (768, 64, 64)))
    with pytest.raises(ValueError, match="64 channels are not 3 equal parts"):
        side.run(lambda host: start(host, (768, (64, 3), 64)))
    side.run(lambda host: start(host, (768, (64, 1), (64, 1))))


def test_odd_numbers_are_accepted_or_named(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    for timeout_s in (np.float32(0.01), torch.tensor(0.01), np.int64(0), -1):
        assert receiver.wait(timeout_s) == [False]
    for call in (receiver.wait, receiver.drain):
        for timeout_s in (float("nan"), "1"):
            with pytest.raises(ValueError, match="timeout_s must be a number of seconds"):
                call(timeout_s)
    token = pdfsm.FirstToken(1, top_logprobs=None, spec_candidates=None)
    assert transfer(sender, receiver, first_token=token).first_token == pdfsm.FirstToken(1)
    with pytest.raises(ValueError, match="top_logprobs must be"):
        pdfsm.FirstToken(1, top_logprobs=[1, 2])
    assert receiver.drain(np.float32(1)) == [[]]
