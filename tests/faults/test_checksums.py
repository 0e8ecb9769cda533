"""With `Config.verify` on either side, one flipped bit fails the request. Without it, it gets through."""

import pytest
import torch

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.transports.copier import HostCopier
from tests.cluster import begin, endings, shuffled_pair, transfer
from tests.faults.planted import HOLD, await_kept_write, fit_valve, release
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def flip(host, pages):
    host.pool.bytes["layer1.v"][pages[3], 2, 1, 5, 0] ^= 0x10


@pytest.mark.parametrize("verifier", ["sender", "receiver", "nobody"])
def test_a_bit_that_flips_on_the_way(cluster, path, verifier):
    sender = fit_valve(cluster.sender(SHAPE, verify=verifier == "sender", **path), r=HOLD)
    receiver = cluster.receiver(SHAPE, verify=verifier == "receiver", **path)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    await_kept_write(sender, "r")
    sender.run(lambda host: flip(host, SOURCE))
    release(sender)
    sender.run(lambda host: flip(host, SOURCE))
    both = endings("r", sender, receiver)
    assert receiver.wrong_bytes() == [1]
    if verifier == "nobody":
        assert both[1] == pdfsm.RemotePrefillDone("r")
    else:
        assert [each.reason for each in both] == [Reason.CHECKSUM_MISMATCH] * 2
    receiver.snapshot()
    transfer(sender, receiver, "after", 2, 101, 8)


def test_a_bit_that_flips_in_one_rank_s_last_copy(cluster, path):
    def plant(host):
        real = HostCopier.checksum
        HostCopier.checksum = lambda *args, **kwargs: flip(host, DESTINATION) or real(*args, **kwargs)

    sender, receiver = cluster.sender(SHAPE, **path), cluster.receiver(SHAPE, 2, verify=True, **path)
    transfer(sender, receiver, "before", 2)
    receiver.only(1).run(plant)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    assert [each.reason for each in endings("r", sender, receiver)] == [Reason.CHECKSUM_MISMATCH] * 2


def test_a_bit_that_flips_in_an_embedding(cluster, transport):
    def send(host):
        host.tensor = torch.arange(64).view(8, 8)
        host.endpoint.send("r", host.tensor)

    encoder = fit_valve(cluster.side().start("EmbeddingSender", **transport), r=HOLD)
    prefill = cluster.side().start("EmbeddingReceiver", verify=True, **transport)
    encoder.register("r", 1)
    encoder.run(send)
    prefill.register("r", [pdfsm.EmbeddingItem(encoder.info(1), 8, 8, torch.int64)])
    await_kept_write(encoder, "r")
    encoder.run(lambda host: host.tensor[7, 7].bitwise_xor_(1))
    release(encoder)
    assert [each.reason for each in endings("r", encoder, prefill)] == [Reason.CHECKSUM_MISMATCH] * 2
