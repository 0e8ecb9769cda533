"""A layer leaves after its own record, whatever layers without KV stand before it."""

import pytest
import torch

import pdfsm
from tests.cluster import until


def cache_of(pool, layers):
    return pdfsm.KVCache(
        [pdfsm.Buffer(f"k{at}", each, layer=at) for at, each in zip(layers, pool, strict=True)]
    )


@pytest.mark.parametrize(
    ("layers", "passed"),
    [((1, 3, 5), range(6)), ((0, 2, 4), range(6)), ((3, 4, 5), range(6)), ((1, 3, 5), (1, 3, 5))],
)
def test_each_leaves_once_computed_and_not_before(layers, passed):
    source, destination, config = torch.zeros(3, 1, 4, 1, 8), torch.zeros(3, 1, 4, 1, 8), pdfsm.Config(port=0)
    expected = 1 + torch.rand(source.shape)
    with (
        pdfsm.KVSender(cache_of(source, layers), config) as sender,
        pdfsm.KVReceiver(cache_of(destination, layers), config) as receiver,
    ):
        sender.register("r", 1)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
        receiver.receive("r", [0], 4)
        step = sender.begin_forward(len(passed))
        sender.send("r", [0], 4, ready=step)
        for layer in passed:
            done = sum(each <= layer for each in layers)
            source[:done] = expected[:done]
            sender.step_counter.record_cache()
            assert min(step.layers_done(), len(layers)) == done
            until(lambda done=done: receiver.stats().bytes_moved >= done * source[0].nbytes)
        until(lambda: pdfsm.RemotePrefillDone("r") in receiver.poll())
    assert torch.equal(destination, expected)


@pytest.mark.parametrize(("layers", "records"), [((1, 3, 5), None), ((3, 4, 5), None), ((1, 3, 5), 4)])
def test_a_call_that_could_mean_two_things_raises(layers, records):
    with (
        pdfsm.KVSender(cache_of(torch.zeros(3, 1, 4, 1, 8), layers), pdfsm.Config(port=0)) as sender,
        pytest.raises(ValueError, match=r"layers=3 if after each of those, or else .* at least 6"),
    ):
        sender.begin_forward(records)


def test_a_later_stage_counts_back_from_its_end():
    cache, done = cache_of(torch.zeros(2, 1, 4, 1, 8), (9, 11)), []
    with pdfsm.KVSender(cache, pdfsm.Config(port=0, pp_rank=1, pp_size=2)) as sender:
        step = sender.begin_forward(4)  # Its layers are 8 to 11.
        for _ in range(4):
            sender.step_counter.record_cache()
            done.append(min(step.layers_done(), 2))
    assert done == [0, 1, 1, 2]
