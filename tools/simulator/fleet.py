"""Fleets without faults, to see whether the work for one request grows with the number of instances."""

from __future__ import annotations

import gc
import random
import time

import attrs

from pdfsm._config import Config
from pdfsm.check.fake.transport import Path
from tools.simulator.run import Run
from tools.simulator.scenario import Instance, Scenario

REQUESTS_PER_S = 50
"""At each decode instance."""


@attrs.frozen
class Cost:
    """Per request. `cpu_ms` includes the heartbeats, and the simulator's own work."""

    links: int
    signals: float
    messages: float
    heartbeats: float
    cpu_ms: float


def measure(instances: int, requests: int, requests_per_s: float = REQUESTS_PER_S) -> Cost:
    """Links every prefill instance to every decode instance, then sends requests between random pairs."""
    dice, scenario = random.Random(0), Scenario("kv", (Path("staged", "staged"),))
    config = Config(staging_bytes=1 << 20)
    for index in range(instances):
        scenario.senders.append(Instance(f"S{index}", True, 1, config, 4, 64, server=(f"S{index}", 8998)))
        scenario.receivers.append(Instance(f"R{index}", False, 1, config, 4, 64))
    pairs = [(receiver, [sender]) for receiver in scenario.receivers for sender in scenario.senders]
    run = Run(scenario, 0)
    run.serve([scenario.add_request(dice, dice.random(), *pair) for pair in pairs])
    duration_s = requests / instances / requests_per_s
    routed = [
        scenario.add_request(dice, dice.uniform(0, duration_s), *dice.choice(pairs)) for _ in range(requests)
    ]
    gc.collect()
    before, start_s = run.clock.counts.copy(), time.process_time()
    run.serve(routed)
    cpu_s, counts = time.process_time() - start_s, run.clock.counts - before
    links = sum(len(run.hosts[each].processes[0].manager.peers) for each in scenario.receivers)
    run.settle()
    run.shut_down()
    totals = (counts["signals"], counts["messages"], counts["heartbeats"], 1000 * cpu_s)
    return Cost(links, *(each / requests for each in totals))
