import json
import sys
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


def record(counter, times):
    for _ in range(times):
        counter.record_cache()


def done(*steps):
    reached(steps[0].counter)
    return [step.layers_done() for step in steps]


def captured_pass(counter, layers):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        record(counter, layers)
    return graph


@on_every_device
def test_a_finished_warm_up_is_not_taken_for_the_next_pass(device):
    counter = StepCounter(device)
    for _ in range(2):
        record(counter, 3)
        reached(counter)
        step = counter._reserve(3, (1, 2, 3))
        for expected in (0, 1, 2):
            assert done(step) == [expected]
            counter.record_cache()
        assert done(step) == [sys.maxsize]


@on_every_device
def test_passes_are_reserved_ahead_by_either_call(device):
    counter = StepCounter(device)
    first = counter._reserve(2, (1, 2))
    counter.advance_step(4, 1)
    third = counter._reserve(2, (1, 2))
    record(counter, 6)
    assert done(first, third) == [sys.maxsize, 0]
    counter.record_cache()
    assert done(third) == [1]
    assert counter.current_step() == (8, 1)


@gpu
def test_a_warm_up_queued_on_another_stream_is_not_taken_for_the_next_pass():
    counter, here = StepCounter("cuda"), torch.cuda.current_stream()
    counter.record_cache()
    with torch.cuda.stream(torch.cuda.Stream()), busy_stream():
        record(counter, 3)
        with torch.cuda.stream(here):
            step = counter._reserve(3, (1, 2, 3))
    assert done(step) == [0]
    record(counter, 3)
    assert done(step) == [sys.maxsize]


@gpu
def test_finished_and_queued_replays_are_not_taken_for_the_next_passes():
    counter = StepCounter("cuda")
    graph = captured_pass(counter, 3)
    graph.replay()
    reached(counter)
    steps = [counter._reserve(3, (1, 2, 3))]
    assert done(*steps) == [0]
    graph.replay()
    assert done(*steps) == [sys.maxsize]
    graph.replay()
    reached(counter)
    with busy_stream():
        graph.replay()
        steps += counter._reserve(3, (1, 2, 3)), counter._reserve(3, (1, 2, 3))
        assert [step.layers_done() for step in steps] == [sys.maxsize, 0, 0]
    assert done(*steps) == [sys.maxsize, 0, 0]
    graph.replay()
    counter.record_cache()
    assert done(*steps) == [sys.maxsize, sys.maxsize, 1]


@gpu
def test_an_eager_pass_may_overtake_the_stream_that_reserved_it():
    counter = StepCounter("cuda")
    captured_pass(counter, 3)
    with busy_stream():
        step = counter._reserve(3, (1, 2, 3))
        with torch.cuda.stream(torch.cuda.Stream()):
            record(counter, 3)
    assert done(step) == [sys.maxsize]
