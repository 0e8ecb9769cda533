"""Runs the production protocol on a simulated clock, network and memory. See docs/verification.md."""

import argparse
import gc
import logging
import multiprocessing
import sys
import time
from collections import Counter

from pdfsm.check.properties import Violation
from tools.simulator import fleet
from tools.simulator.coverage import shipped_coverage
from tools.simulator.run import simulate

BATCH = 250
PROGRESS_EVERY = 10_000
SHOWN_FAILURES = 20
FLEETS = (1, 4, 16, 64)
FLEET_REQUESTS = 4096


def at_least(low):
    def number(text):
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {text}")
        return int(text)

    return number


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--schedules", type=at_least(1), default=1000, help="how many to run (default: 1000)")
    mode.add_argument("--seed", type=at_least(0), help="replay this one schedule, and print its transcript")
    mode.add_argument("--fleet", action="store_true", help="compare the work per request of four fleet sizes")
    parser.add_argument("--first-seed", type=at_least(0), default=0, help="where the schedules begin")
    parser.add_argument("--jobs", type=at_least(1), default=1, help="processes to run them in")
    return parser.parse_args()


def run_batch(seeds):
    gc.set_threshold(50_000)  # A finished run is one big cycle, and looking for it less often is cheaper.
    counts, failures, start_s = Counter(), [], time.process_time()
    for seed in seeds:
        try:
            run = simulate(seed)
        except Violation as violation:
            failures.append(f"seed {seed}: {violation}")
        else:
            counts += run.clock.counts
    counts.update(schedules=len(seeds), cpu_s=time.process_time() - start_s)
    return counts, {edge for edge, is_taken in shipped_coverage().edges().items() if is_taken}, failures


def run_schedules(seeds, jobs):
    counts, taken, failures = Counter(), set(), []
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    with multiprocessing.Pool(min(jobs, len(batches))) as pool:
        for more, edges, found in pool.imap(run_batch, batches):
            for line in found[: max(0, SHOWN_FAILURES - len(failures))]:
                print(line, flush=True)
            counts, taken, failures = counts + more, taken | edges, failures + found
            if counts["schedules"] % PROGRESS_EVERY == 0:
                print(f"{counts['schedules']:,} of {len(seeds):,}", file=sys.stderr)
    report(counts, taken)
    print(f"\n{len(failures):,} schedules broke a promise" + ". Replay one with --seed." * bool(failures))
    return bool(failures)


def report(counts, taken):
    print(", ".join(f"{counts[name]:,} {name}" for name in ("schedules", "requests", "signals", "messages")))
    print(f"{counts['transfers']:,} writes and reads, {counts['batches']:,} of them for several requests")
    print(f"{1000 * counts['cpu_s'] / counts['schedules']:.1f} ms of CPU per schedule")
    coverage = shipped_coverage()
    print(
        f"{len(taken)} of the specs' {len(coverage.edges())} transitions taken, counted once per source state"
    )
    print("\nNot taken")
    for edge in coverage.edges():
        if edge not in taken:
            print(f"  {coverage.describe(edge)}")
    for kind, title in (("outcome", "Outcomes at the receiver"), ("fault", "Faults")):
        print(f"\n{title}")
        for key, count in counts.most_common():
            if isinstance(key, tuple) and key[0] == kind:
                print(f"  {key[1]:<22}{count:>12,}")


def run_fleets():
    print(
        f"Per request, over {FLEET_REQUESTS} requests at {fleet.REQUESTS_PER_S} a second per decode instance"
    )
    print("prefill + decode   links  signals  messages  heartbeats  CPU ms")
    for size in FLEETS:
        work = fleet.measure(size, FLEET_REQUESTS)
        print(
            f"{size:>7} + {size:<6}{work.links:>8}{work.signals:>9.1f}{work.messages:>10.1f}"
            f"{work.heartbeats:>12.2f}{work.cpu_ms:>8.2f}",
            flush=True,
        )


def main():
    arguments = parse_arguments()
    logging.getLogger("pdfsm").setLevel(logging.ERROR)  # Its warnings are about faults that were planted.
    if arguments.seed is not None:
        simulate(arguments.seed, print)
        print(f"seed {arguments.seed} kept every promise")
    elif arguments.fleet:
        run_fleets()
    else:
        first = arguments.first_seed
        return run_schedules(range(first, first + arguments.schedules), arguments.jobs)
    return False


if __name__ == "__main__":
    sys.exit(int(main()))
