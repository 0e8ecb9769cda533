import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pdfsm.kv.steps import StepCounter
from tests.kernels.devices import busy_stream, gpu, on_every_device

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/helpers.json").read_text())


def reached(counter):
    if counter.device.type == "cuda":
        torch.cuda.synchronize()
    return counter.query_ready_cache_step(), counter.query_ready_aux_step()


def test_readiness_matches_the_recorded_vectors():
    for case in VECTORS["is_step_ready"]:
        assert StepCounter.is_step_ready(*case["in"]) is case["out"], case


def test_reserving_wraps_and_reaches_nothing():
    counter = StepCounter("cpu")
    counter.advance_step(32, 1)
    assert counter.current_step() == (32, 1)
    counter.advance_step(2**62 - 30, 0)
    assert counter.current_step() == (2, 1)
    assert reached(counter) == (0, 0)


@on_every_device
def test_the_two_counts_advance_apart_in_and_out_of_inference_mode(device):
    with torch.inference_mode():
        counter = StepCounter(torch.device(device), 0)
        counter.record_cache()
    counter.record_cache()
    counter.record_aux()
    assert reached(counter) == (2, 1)
    assert counter.current_step() == (0, 0)


@on_every_device
def test_the_reached_count_wraps(device):
    counter = StepCounter(device)
    counter._reached[0] = 2**62 - 1
    counter.record_cache()
    assert reached(counter) == (0, 0)


def test_threads_lose_no_step():
    counter = StepCounter("cpu")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [counter.record_cache() for _ in range(2000)], range(4)))
    assert reached(counter) == (8000, 0)


def test_another_kind_of_device_is_refused():
    with pytest.raises(ValueError, match="meta"):
        StepCounter("meta")


@gpu
def test_a_step_is_reached_only_after_the_work_before_it():
    counter = StepCounter("cuda")
    counter.record_cache()
    assert reached(counter) == (1, 0)
    with busy_stream():
        counter.record_cache()
        assert counter.query_ready_cache_step() == 1
    assert reached(counter) == (2, 0)


@gpu
def test_every_graph_replay_advances():
    counter, graph = StepCounter("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5):
            counter.record_cache()
        counter.record_aux()
    assert reached(counter) == (0, 0)
    for replay in (1, 2, 3):
        graph.replay()
        assert reached(counter) == (5 * replay, replay)
