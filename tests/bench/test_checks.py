"""The benchmark notices wrong bytes, and judges targets in the right direction."""

import pytest

from pdfsm.bench import display
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.results import Contender, Target, compare
from pdfsm.bench.work import BenchError, Job, Setup, Shape

SETUP = Setup("kv", Shape(buffers=4, heads=2, head_dim=4, page_tokens=4), pool_pages=8)
JOB = Job(room=9, source=[5, 2, 7], destination=[1, 6, 3], tokens=10)


def delivered(source=JOB.source, head=1):
    pool = Pool(SETUP, False, rank=1, ranks=2)
    pool.words[:, JOB.destination] = Pool(SETUP, True).words[:, source, :, head : head + 1]
    return pool


def test_right_bytes_pass_once_only():
    pool = delivered()
    pool.check_and_clear([JOB])
    with pytest.raises(BenchError, match="wrong bytes"):
        pool.check_and_clear([JOB])


@pytest.mark.parametrize(
    ("place", "where"),
    [
        ((3, 6, 3, 0, 1), "buffer 3 of request 9"),
        ((0, 3, 1, 0, 0), "buffer 0"),
        ((2, 4, 0, 0, 0), "no request"),
    ],
)
def test_one_wrong_bit_is_caught(place, where):
    pool = delivered()
    pool.words[place] ^= 1
    with pytest.raises(BenchError, match=where):
        pool.check_and_clear([JOB])


@pytest.mark.parametrize("mistake", [{"source": [2, 5, 7]}, {"head": 0}])
def test_swapped_pages_or_heads_are_caught(mistake):
    with pytest.raises(BenchError, match="wrong bytes"):
        delivered(**mistake).check(JOB)


@pytest.mark.parametrize(
    ("kind", "bound", "met"),
    [
        ("speed", 4, True),
        ("speed", 4.1, False),
        ("cost", 0.25, True),
        ("cost", 0.24, False),
        ("value", 2, True),
        ("value", 1.9, False),
    ],
)
def test_targets_are_judged_on_medians(kind, bound, met):
    ours, baseline = Contender("ours"), Contender("theirs")
    ours.samples["time_s"], baseline.samples["time_s"] = [1, 2, 90], [8, 8, 9]
    assert compare("row", ours, baseline, Target(kind, bound)).met is met
    assert compare("row", ours, None, Target(kind, bound)).met is (met if kind == "value" else None)


@pytest.mark.parametrize(("busy_s", "met"), [(0.0229, True), (0.0231, False)])
def test_slack_is_added_to_a_cost_and_the_bound_is_shown(busy_s, met):
    busy, idle = Contender("busy"), Contender("idle")
    busy.samples["time_s"], idle.samples["time_s"] = [busy_s], [0.01]
    result = compare("row", busy, idle, Target("cost", 1.5, slack=0.008))
    assert result.met is met
    assert display.target(result) == "at most 1.5x + 8 ms = 23 ms"


@pytest.mark.parametrize(("time_s", "met"), [(0.019, True), (0.021, False)])
def test_a_rate_needs_no_baseline(time_s, met):
    ours = Contender("ours")
    ours.samples["time_s"] = [time_s]
    result = compare("row", ours, None, Target("rate", 100e9), size_bytes=2 * 10**9)
    assert result.met is met
    assert display.target(result) == "at least 100 GB/s"
