"""Draws the scenario that a seed stands for."""

from __future__ import annotations

import random

import attrs

from pdfsm._config import Config
from pdfsm.check.fake.transport import Path
from pdfsm.wire.routes import Payload
from tools.simulator.scenario import Fault, Instance, RoutedRequest, Scenario

FLAWS = ("abort",) * 6 + ("collision",) * 2 + ("mismatch", "lonely", "absent_rank", "late_rank", "stuck")
LINK_FAULTS = ("reset", "black_hole", "lost_message", "long_delay")
PROCESS_FAULTS = ("crash", "freeze", "close")
LARGE_EVERY, CROWDED_EVERY, BURST_EVERY, TOPOLOGY_EVERY, UPDATES_EVERY = 1000, 200, 4, 8, 3
_SMALLEST_RING_BYTES = 4096
_EMBEDDING_PATHS = (("staged",), ("staged",), ("shared",), ("shared", "staged"))
_KV_PATHS = (
    *_EMBEDDING_PATHS, ("write",), ("write", "staged"), ("write", "staged"),
    ("read",), ("read", "shared"), ("read", "write", "staged"),
)  # fmt: skip


def draw(seed: int) -> Scenario:
    dice, large = random.Random(f"scenario {seed}"), seed % LARGE_EVERY == LARGE_EVERY - 1
    if seed % CROWDED_EVERY == CROWDED_EVERY // 2:
        return _draw_crowded(dice)
    if seed % CROWDED_EVERY == 3:
        return _draw_replaced(dice)
    if seed % BURST_EVERY == 1:
        return _draw_burst(dice)
    has_topology = seed % TOPOLOGY_EVERY == 2
    payload: Payload = dice.choice(("kv", "kv", "embedding"))
    payload = "kv" if has_topology else payload
    scenario = Scenario(
        payload,
        _draw_paths(dice, payload),
        layers=dice.choice((1, 2, 2, 3)),
        heads=dice.choice((1, 2, 4)),
        width=dice.choice((1, 1, 2)),
        codec=dice.random() < 0.5,
        noise_rate=dice.choice((0, 0, 0, 0.1)),
    )
    trouble = dice.choice(("none", "flaws", "flaws", "faults", "faults", "faults", "both"))
    has_faults = trouble in ("faults", "both")
    _deploy(dice, scenario, large, has_faults)
    if has_topology:
        _split_into_stages(dice, scenario)
    for _ in range(30 if large else dice.choice((1, 1, 1, 2, 2, 3))):
        request = scenario.add_request(dice, dice.uniform(0, 1 if large else 0.15))
        _vary(dice, scenario, request, flawed=trouble in ("flaws", "both") and dice.random() < 0.6)
        if has_topology and request.flaw != "collision" and dice.random() < 0.6:
            request.more_receivers = dice.choices(scenario.receivers, k=dice.choice((1, 1, 2)))
            if len(request.receivers) > 2 and request.flaw is None and dice.random() < 0.5:
                request.flaw = "surplus"
    kinds = ["pause"] * (dice.random() < 0.15)
    if has_faults:
        scenario.operation_fault_rate = dice.choice((0, 0, 0.2, 0.5)) / (4 if large else 1)
        scenario.call_fault_rate = dice.choice((0, 0, 0.3)) / (4 if large else 1)
        is_enough = scenario.operation_fault_rate or scenario.call_fault_rate
        count = 4 if large else dice.choice((0, 0, 1, 2) if is_enough else (1, 1, 2))
        kinds += dice.choices((*LINK_FAULTS, *PROCESS_FAULTS * 2, "refuse"), k=count)
    for kind in kinds:
        request = dice.choice([each for each in scenario.requests if each.after is None])
        time_s = request.start_s + dice.uniform(0, 0.2) + (dice.uniform(0, 3) if dice.random() < 0.1 else 0)
        at_transfer = dice.choice((0, 0, 0, 1, 1, 1, 2, 3)) * (10 if large else 1)
        sender = dice.choice(request.items[:1] if has_topology else request.items).sender
        scenario.faults.append(Fault(kind, time_s, sender, request.receiver, at_transfer))
    if seed % UPDATES_EVERY == 0:
        _roll_out(dice, scenario)
    return scenario


def _roll_out(dice: random.Random, scenario: Scenario) -> None:
    """New weights reach every instance while requests come and go, at once or bit by bit."""
    scenario.update_lag_s = dice.choice((0, 0, 0.1))
    for version in range(1, dice.choice((2, 2, 3))):
        start_s, spread_s = dice.choice(scenario.requests).start_s, dice.choice((0, 0.02, 0.1))
        scenario.updates += [
            (start_s + dice.uniform(0, spread_s), each, version) for each in scenario.instances
        ]


def _draw_paths(dice: random.Random, payload: Payload) -> tuple[Path, ...]:
    kinds = dice.choice(_KV_PATHS if payload == "kv" else _EMBEDDING_PATHS)
    return tuple(_draw_path(dice, kind) for kind in kinds)


def _draw_path(dice: random.Random, kind: str) -> Path:
    return Path(
        kind,
        kind,  # type: ignore[arg-type]
        max_transfer_bytes=dice.choice((128, 1024, 1 << 20, 1 << 20)),
        max_in_flight=dice.choice((1, 2, 4)),
        publishes_stops=kind == "read" and dice.random() < 0.7,
        min_unstaged_run_bytes=64 if kind == "staged" and dice.random() < 0.3 else None,
    )


def _vary(dice: random.Random, scenario: Scenario, request: RoutedRequest, flawed: bool) -> None:
    if flawed:
        request.flaw = dice.choice(FLAWS)
    elif dice.random() < 0.02:
        request.queue_s = 7.0  # Longer than every timeout.
    if request.flaw == "collision":
        scenario.add_twin(dice, request, request.start_s + dice.uniform(0, 0.05)).flaw = "collision"
    elif dice.random() < (0.35 if flawed else 0.15):
        twin = scenario.add_twin(dice, request, dice.choice((0, 0.6)))
        twin.after, twin.name = request, dice.choice((twin.name, request.name))


def _deploy(dice: random.Random, scenario: Scenario, large: bool, has_faults: bool) -> None:
    if wide := dice.random() < 0.2:  # One to five units fill the ring.
        scenario.layers, scenario.width, scenario.max_size = 1, 1, 3
        scenario.cell_bytes = dice.choice((768, 2304)) // (scenario.heads if scenario.payload == "kv" else 1)
    config = Config(
        staging_bytes=_SMALLEST_RING_BYTES * (1 if wide else dice.choice((1, 4, 16, 16))),
        verify=dice.random() < 0.15,
        layer_interval=dice.choice((1, 1, 2)),
        secret="secret" if dice.random() < 0.1 else None,
        peer_timeout_s=2.0 if has_faults else 4.0,  # Heartbeats are much of what a schedule costs.
        bootstrap_timeout_s=5.0,
        claim_timeout_s=dice.choice((2.8, 3.5)),
        transfer_timeout_s=dice.choice((1.0, 3.0)),
        drain_timeout_s=dice.choice((0.2, 1.0)),
        group_timeout_s=dice.choice((1.0, 2.5)),
    )
    for is_sender, instances in ((True, scenario.senders), (False, scenario.receivers)):
        count = 3 if large else dice.choice((1, 1, 1, 2))
        if dice.random() < 0.2:  # The two sides need not be set alike.
            verify, staging_bytes = dice.random() < 0.15, _SMALLEST_RING_BYTES * dice.choice((1, 2))
            config = attrs.evolve(config, verify=verify, staging_bytes=staging_bytes)
        shares_server = is_sender and dice.random() < 0.4
        for index in range(count):
            page_size = dice.choice((1, 2, 4))
            instances.append(
                Instance(
                    name=f"{'S' if is_sender else 'R'}{index}",
                    is_sender=is_sender,
                    ranks=dice.choice((1, 2, 4) if large else (1,) * 14 + (2,) * 10 + (4,)),
                    config=attrs.evolve(config, dp_rank=index, dp_size=count) if shares_server else config,
                    page_size=page_size,
                    pages=-(-scenario.max_size // page_size) * dice.choice((1, 2, 3)),
                    heads_first=dice.random() < 0.3,
                    shard_rows=dice.random() < 0.6,
                    server=("S0" if shares_server else f"S{index}", 8998),
                )
            )


def _split_into_stages(dice: random.Random, scenario: Scenario) -> None:
    """Stages that take pages in different orders could starve each other, so each has enough for all."""
    scenario.layers, scenario.max_size, scenario.cell_bytes = dice.choice((2, 3, 4)), 4, 8
    for instances in (scenario.senders, scenario.receivers):
        count = dice.randint(1, min(3, scenario.layers))
        for first in instances:
            first.pages = 24 * -(-scenario.max_size // first.page_size)
            cuts = [0, *sorted(dice.sample(range(1, scenario.layers), count - 1)), scenario.layers]
            stages = [
                attrs.evolve(
                    first,
                    name=f"{first.name}p{stage}",
                    ranks=dice.choice((1, 1, 2)),
                    config=attrs.evolve(first.config, pp_rank=stage, pp_size=count),
                    layers=range(*cuts[stage : stage + 2]),
                    later_stages=[],
                )
                for stage in range(count)
            ]
            first.config, first.layers, first.later_stages = stages[0].config, stages[0].layers, stages[1:]


def _draw_crowded(dice: random.Random) -> Scenario:
    """One sender's ring, many receiver ranks that freeze or cannot be written, and one that is well."""
    path = Path("staged", "staged", max_in_flight=4)
    scenario = Scenario(
        "kv", (path,), 1, 1, cell_bytes=dice.choice((256, 512, 1024)), max_size=3, codec=False
    )
    config = Config(
        staging_bytes=_SMALLEST_RING_BYTES, peer_timeout_s=4.0, claim_timeout_s=3.5, drain_timeout_s=0.2
    )
    scenario.senders.append(Instance("S0", True, 1, config, pages=64, server=("S0", 8998)))
    scenario.receivers.append(healthy := Instance("R0", False, 1, config, pages=8))
    for index in range(dice.randint(1, 3)):
        defect = dice.choice(("frozen_receiver", "frozen_receiver", "unwritable_receiver"))
        scenario.receivers.append(Instance(f"R{index + 1}", False, 4, config, pages=8, defect=defect))
        scenario.add_request(dice, dice.uniform(0, 0.05), scenario.receivers[-1])
    for _ in range(2):
        scenario.add_request(dice, dice.uniform(0.1, 0.8), healthy)
    return scenario


def _draw_replaced(dice: random.Random) -> Scenario:
    """A linked sender vanishes without a word, and is replaced long before its link times out."""
    scenario = Scenario("kv", _draw_paths(dice, "kv"), 1, 1, max_size=4)
    config = Config(staging_bytes=_SMALLEST_RING_BYTES, peer_timeout_s=8.0, drain_timeout_s=0.2)
    ranks = dice.choice((1, 2))
    scenario.senders.append(sender := Instance("S0", True, ranks, config, pages=8, server=("S0", 8998)))
    scenario.receivers.append(receiver := Instance("R0", False, 1, config, pages=8))
    scenario.add_request(dice, 0)
    scenario.faults.append(Fault("vanish", dice.uniform(0.8, 1.5), sender, receiver))
    return scenario


def _draw_burst(dice: random.Random) -> Scenario:
    """Requests that share transfers on one slow link, where one's fault must not fail the others."""
    payload: Payload = dice.choice(("kv", "kv", "kv", "embedding"))
    scenario = Scenario(payload, _draw_paths(dice, payload), 1, 1, max_size=4, codec=False, transfer_s=0.04)
    scenario.cell_bytes = dice.choice((8, 8, 64, 512))
    scenario.operation_fault_rate, scenario.call_fault_rate = dice.choice(((0.3, 0), (0.3, 0.15), (0.1, 0.4)))
    config = Config(
        staging_bytes=_SMALLEST_RING_BYTES * dice.choice((1, 4)),
        verify=dice.random() < 0.3,
        peer_timeout_s=4.0,
        bootstrap_timeout_s=5.0,
        claim_timeout_s=5.0,
        transfer_timeout_s=dice.choice((3.0, 3.0, 8.0)),  # By default it is longer than a fence may take.
        drain_timeout_s=0.2,
    )
    ranks = dice.choice(((1, 1),) * 6 + ((1, 2), (2, 1)))
    scenario.senders.append(sender := Instance("S0", True, ranks[0], config, 2, 12, server=("S0", 8998)))
    scenario.receivers.append(receiver := Instance("R0", False, ranks[1], config, 1, 12))
    for _ in range(dice.choice((3, 3, 4))):
        scenario.add_request(dice, dice.uniform(0, dice.choice((0.005, 0.005, 0.3))))
    if dice.random() < 0.2:
        kind = dice.choice(("reset", "refuse", *PROCESS_FAULTS))
        scenario.faults.append(Fault(kind, dice.uniform(0, 0.6), sender, receiver))
    return scenario
