"""Fleets without faults, to see whether the work for one request grows with the number of instances."""

import gc
import random
import time

import attrs

from pdfsm._config import Config
from pdfsm.wire.messages import Path
from tests.simulation.run import Run
from tests.simulation.scenario import Instance, Scenario

REQUESTS_PER_S = 50
"""At each decode instance."""


@attrs.frozen
class Work:
    """Per request. `cpu_ms` includes the heartbeats, and the simulator's own work."""

    links: int
    signals: float
    messages: float
    heartbeats: float
    cpu_ms: float


def measure(instances, requests):
    """Links every prefill instance to every decode instance, then sends requests between random pairs."""
    dice, scenario = random.Random(0), Scenario("kv", max_size=8)
    for index in range(instances):
        for is_sender, side in ((True, scenario.senders), (False, scenario.receivers)):
            name = f"{'S' if is_sender else 'R'}{index}"
            side.append(
                Instance(
                    name,
                    is_sender,
                    1,
                    Config(staging_bytes=1 << 20),
                    (Path.STAGED,),
                    4,
                    64,
                    server=(name, 8998),
                )
            )
    pairs = [(receiver, [sender]) for receiver in scenario.receivers for sender in scenario.senders]
    run = Run(scenario, 0)
    run.serve([scenario.add_job(dice, dice.random(), *pair) for pair in pairs])
    duration_s = requests / instances / REQUESTS_PER_S
    jobs = [scenario.add_job(dice, dice.uniform(0, duration_s), *dice.choice(pairs)) for _ in range(requests)]
    gc.collect()
    before, start_s = run.clock.counts.copy(), time.process_time()
    run.serve(jobs)
    cpu_s, counts = time.process_time() - start_s, run.clock.counts - before
    links = sum(len(run.hosts[each].ranks[0].node.peers) for each in scenario.receivers)
    run.settle()
    run.shut_down()
    work = (counts["signals"], counts["messages"], counts["heartbeats"], 1000 * cpu_s)
    return Work(links, *(each / requests for each in work))
