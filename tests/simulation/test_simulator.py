import os
import random
import subprocess
from collections import Counter
from pathlib import Path as FilePath

import pytest

from pdfsm._config import Config
from pdfsm._lifecycles import shipped_machines
from pdfsm.check.fake.transport import Path
from pdfsm.check.properties import Property, Violation
from pdfsm.protocol.link.commands import Job
from tests.simulation.planted import BUGS, coverage_with
from tools.simulator import fleet
from tools.simulator.coverage import Coverage
from tools.simulator.run import Run, simulate
from tools.simulator.scenario import Instance, Scenario
from tools.simulator.seeds import FLAWS, LARGE_EVERY, LINK_FAULTS, PROCESS_FAULTS, draw

TOOL = FilePath(__file__).parents[2] / "tools" / "targets" / "simulate"
OTHER_FAULTS = (
    "restart", "pause", "repeated_message", "garbage_message", "late_landing", "failed_write", "hung_write",
    "failed_read", "failed_copy", "failed_connect", "hung_connect", "failed_fence", "hung_fence",
)  # fmt: skip


def run_tool(*arguments, hash_seed=0):
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    return subprocess.run([TOOL, *arguments], env=environment, capture_output=True, text=True)


def test_a_fixed_set_of_schedules_keeps_every_promise():
    counts, coverage = Counter(), Coverage(shipped_machines())
    for seed in range(500):
        try:
            counts += simulate(seed, coverage=coverage).clock.counts
        except Violation as violation:
            violation.add_note(f"Replay it with: tools/run simulate --seed {seed}")
            raise
    # The set is worth something only while it reaches the hard cases.
    for kind in (*FLAWS, *LINK_FAULTS, *PROCESS_FAULTS, *OTHER_FAULTS):
        assert counts["fault", kind], kind
    edges = coverage.edges()
    for spec in ("transfer", "recv_buffer"):
        states = {state for name, state, _ in edges if name == spec}
        assert {state for (name, state, _), is_taken in edges.items() if name == spec and is_taken} == states
    assert counts["outcome", "model_mismatch"]
    assert counts["batches"] and counts["outcome", "done"] > counts["requests"] / 3


@pytest.mark.parametrize("seed", [3053, 3713, 4325, 5853])
def test_a_cancelled_read_that_moves_to_another_connection_stays_cancelled(seed, monkeypatch):
    simulate(seed)
    monkeypatch.setattr(Job, "is_cancelled", property(lambda job: False, lambda job, value: None))
    with pytest.raises(Violation):
        simulate(seed)


def test_a_request_does_not_wait_behind_a_hung_connect_that_was_made_for_an_earlier_one():
    assert simulate(76198).clock.counts["outcome", "done"]


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, tmp_path, monkeypatch):
    bug = BUGS[name]
    coverage = coverage_with(bug, tmp_path, monkeypatch)
    for seed in (seed for seed in range(4000) if bug.shows_in(draw(seed))):
        try:
            simulate(seed, coverage=coverage)
        except Violation as violation:
            if violation.broken is bug.broken:
                monkeypatch.undo()
                simulate(seed)  # Without the bug, that schedule is fine.
                return
    pytest.fail(f"no schedule showed that {name}")


def test_each_property_has_a_planted_bug():
    assert {bug.broken for bug in BUGS.values()} == set(Property)


def test_200_requests_queue_behind_a_slow_encoder_and_a_small_ring():
    config = Config(staging_bytes=4096, claim_timeout_s=2, transfer_timeout_s=2, peer_timeout_s=2)
    scenario = Scenario("embedding", (Path("staged", "staged"),), cell_bytes=1216, max_size=3)
    dice = random.Random(0)
    scenario.senders.append(Instance("E", True, 1, config, server=("E", 8998)))
    scenario.receivers.append(Instance("P", False, 2, config, shard_rows=True))
    for index in range(200):
        scenario.add_request(dice, 0).queue_s = 1 + index // 50 * 2
    run = Run(scenario, 0)
    run.serve(scenario.requests)
    run.settle()
    assert run.clock.counts["outcome", "done"] == 200


def test_work_per_request_does_not_grow_with_the_fleet():
    """Each link has the same load in both, since the requests of a busier one share transfers."""
    small, large = fleet.measure(1, 200, fleet.REQUESTS_PER_S / 12), fleet.measure(12, 200)
    assert (small.links, large.links) == (1, 144)
    assert large.signals < 1.1 * small.signals
    assert large.messages < 1.1 * small.messages


def test_one_number_replays_a_run_in_any_process():
    lines = []
    seed = next(seed for seed in range(LARGE_EVERY - 1, 100 * LARGE_EVERY, LARGE_EVERY) if draw(seed).faults)
    simulate(seed, lines.append)
    assert sum("FAULT" in line for line in lines) and sum("EVENT" in line for line in lines) > 100
    for hash_seed in (1, 2):
        assert run_tool("--seed", str(seed), hash_seed=hash_seed).stdout.splitlines()[:-1] == lines


def test_a_transcript_does_not_change_the_run():
    for seed in range(20):
        silent, told = simulate(seed).clock, simulate(seed, lambda line: None).clock
        assert (silent.scheduled, silent.now, silent.counts) == (told.scheduled, told.now, told.counts)


def test_the_tool_counts_what_it_ran():
    result = run_tool("--schedules", "20", "--first-seed", "100", "--jobs", "2")
    requests = sum(simulate(seed).clock.counts["requests"] for seed in range(100, 120))
    assert result.returncode == 0
    assert result.stdout.startswith(f"20 schedules, {requests} requests")


def test_the_tool_refuses_an_empty_run():
    result = run_tool("--schedules", "0")
    assert result.returncode == 2
    assert "must be at least 1, not 0" in result.stderr
