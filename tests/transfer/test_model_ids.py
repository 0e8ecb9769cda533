"""Two sides that hold different models exchange no byte, and pair again once they agree."""

import json
import logging
import urllib.request

import pytest
import torch
from prometheus_client import CollectorRegistry

import pdfsm
from pdfsm import FailureReason
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.embedding import test_transfer as embeddings
from tests.pools import attention
from tests.topology import pipelines

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def refused(request_id, *sides):
    found = endings(request_id, *sides)
    assert [getattr(each, "reason", each) for each in found] == [FailureReason.MODEL_MISMATCH] * len(sides)
    assert not any(stats.bytes_moved for side in sides for stats in side.stats())
    return [each.detail for each in found]


@pytest.mark.parametrize(("ours", "theirs"), [("v1", "v2"), ("v1", None), (None, "v2")])
def test_other_ids_fail_both_sides_before_any_write(cluster, path, ours, theirs):
    sender = cluster.sender(SHAPE, 2, model_id=ours, **path)
    receiver = cluster.receiver(SHAPE, model_id=theirs, **path)
    begin(sender, receiver, "refused", 9, SOURCE, DESTINATION, 30)
    for detail in refused("refused", sender, receiver):
        assert all((repr(each) if each else "no model id") in detail for each in (ours, theirs))
        assert "PDFSM_MODEL_ID" in detail
    receiver.set_model_id(ours)
    receiver.snapshot()
    transfer(sender, receiver)


def test_the_failure_names_the_parts_that_differ_and_outranks_the_fingerprint(cluster):
    sender = cluster.sender(SHAPE, model_id="weights=a,rope=x,kv=fp8,scales=1")
    receiver = cluster.receiver(SHAPE, model_id="weights=b,rope=x,kv=fp8")
    sender.register("r", 1, fingerprint="one tokenizer's")
    receiver.register("r", sender.info(1), fingerprint="another's")
    assert all("differ in weights and scales:" in each for each in refused("r", sender, receiver))


def test_a_request_keeps_the_id_that_it_was_registered_with(cluster):
    sender, receiver = cluster.sender(SHAPE, model_id="old"), cluster.receiver(SHAPE, 2, model_id="old")
    sender.register("r", 1)
    sender.register("late", 2)
    sender.set_model_id("new")
    receiver.register("r", sender.info(1))
    receiver.set_model_id("new")
    receiver.register("late", sender.info(2))
    refused("late", sender, receiver)
    sender.fill(SOURCE, 30, 1)
    receiver.expect(DESTINATION, 30, 1)
    receiver.receive("r", DESTINATION, 30)
    sender.send("r", SOURCE, 30)
    succeed("r", sender, receiver)


def test_one_rank_with_another_id_fails_all(cluster):
    sender, receiver = cluster.sender(SHAPE, 2, model_id="old"), cluster.receiver(SHAPE, 2, model_id="old")
    sender.only(1).set_model_id("new")
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    assert {each.reason for each in endings("r", sender, receiver)} == {FailureReason.MODEL_MISMATCH}
    assert receiver.stats()[1].bytes_moved == 0
    receiver.only(1).set_model_id("new")  # Each pair of ranks now agrees.
    begin(sender, receiver, "mixed", 2, SOURCE, DESTINATION, 30)
    (ending,) = endings("mixed", receiver)
    assert (
        ending.reason is FailureReason.MODEL_MISMATCH
        and "'old'" in ending.detail
        and "'new'" in ending.detail
    )


@pytest.mark.parametrize("side", [0, 1])
def test_one_stage_with_another_id_fails_every_stage(cluster, side):
    halves = [attention(range(1)), attention(range(1, 2))]
    sides = (
        pipelines.senders(cluster, halves, model_id="old"),
        pipelines.receivers(cluster, halves, model_id="old"),
    )
    sides[side][1].set_model_id("new")
    pipelines.register(*sides)
    pipelines.receive(sides[1])
    pipelines.send(sides[0])
    found = endings("r", *sides[0], *sides[1])
    assert {getattr(each, "reason", None) for each in found} == {FailureReason.MODEL_MISMATCH}


def test_of_several_receivers_only_the_one_with_another_id_fails(cluster):
    sender = cluster.sender(SHAPE, model_id="old")
    same, other = (cluster.receiver(SHAPE, model_id=each) for each in ("old", "new"))
    other.register("r", sender.info(1))
    other.receive("r", DESTINATION, 30)
    sender.fill(SOURCE, 30, 1)
    sender.register("r", 1, receivers=2)
    sender.send("r", SOURCE, 30)
    refused("r", other)
    same.expect(DESTINATION, 30, 1)
    same.register("r", sender.info(1))
    same.receive("r", DESTINATION, 30)
    succeed("r", sender, same)


def test_embeddings(cluster):
    encoder, prefill = embeddings.start(cluster, ranks=2, model_id="tower 1")
    prefill.set_model_id("tower 2")
    for room, name in enumerate(["refused", "served"]):
        embeddings.encode(encoder, room, 5)
        prefill.register(name, items := [embeddings.item(encoder, room, 5)])
        if name == "refused":
            assert "'tower 1'" in refused(name, prefill)[0] and refused("item0", encoder)
            encoder.set_model_id("tower 2")
    endings("served", prefill)
    embeddings.check(prefill, "served", items)


def test_copies_of_the_specs_that_users_keep_compare_ids_too(cluster):
    config = {"spec_dir": pdfsm.__path__[0] + "/../specs/v1"}
    sender, receiver = (
        start(SHAPE, model_id=start.__name__, **config) for start in (cluster.sender, cluster.receiver)
    )
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    refused("r", sender, receiver)


def test_the_id_shows_in_the_log_in_route_and_as_a_metric(caplog):
    def route():
        with urllib.request.urlopen(f"http://127.0.0.1:{sender.port}/route") as reply:
            return json.load(reply)

    caplog.set_level(logging.INFO, "pdfsm")
    cache, registry = pdfsm.KVCache.from_layers(torch.zeros(1, 4, 4, 1, 2)), CollectorRegistry()
    with pdfsm.KVSender(cache, pdfsm.Config(port=0, model_id="first")) as sender:
        sender.register_metrics(registry)
        for model_id in ("first", 'step "2" \\ é'):
            sender.set_model_id(model_id)
            until(lambda wanted=model_id: route()["model_id"] == wanted)
            assert route()["pdfsm"]["groups"]["0"]["model_id"] == model_id and repr(model_id) in caplog.text
            (family,) = (each for each in registry.collect() if each.name == "pdfsm_model_info")
            assert [each.labels["model_id"] for each in family.samples] == [model_id]
        for bad in ("", "a\nb", "x" * 257, 3):
            with pytest.raises(ValueError, match="model_id must be"):
                sender.set_model_id(bad)
