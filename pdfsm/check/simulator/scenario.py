"""What one seed stands for: a deployment, its requests, and what goes wrong."""

from __future__ import annotations

import random
from collections.abc import Sequence

import attrs

from pdfsm._config import Config
from pdfsm.check.fake.transport import Path
from pdfsm.wire.messages import Address
from pdfsm.wire.routes import Payload

FLAWS = ("abort",) * 6 + ("collision",) * 2 + ("mismatch", "lonely", "absent_rank", "late_rank", "stuck")
LINK_FAULTS = ("reset", "black_hole", "lost_message", "long_delay")
PROCESS_FAULTS = ("crash", "freeze", "close")
LARGE_EVERY, CROWDED_EVERY = 500, 100
_SMALLEST_RING_BYTES = 4096
_EMBEDDING_PATHS = (("staged",), ("staged",), ("shared",), ("shared", "staged"))
_KV_PATHS = (
    *_EMBEDDING_PATHS, ("write",), ("write", "staged"), ("write", "staged"),
    ("read",), ("read", "shared"), ("read", "write", "staged"),
)  # fmt: skip


@attrs.define(eq=False)
class Instance:
    """One tensor-parallel group, through all its restarts."""

    name: str
    is_sender: bool
    ranks: int
    config: Config
    page_size: int = 1
    pages: int = 0
    heads_first: bool = False
    shard_rows: bool = False
    server: Address = ("", 0)
    defect: str | None = None
    """What happens to each write to it: `frozen_receiver` or `unwritable_receiver`."""


@attrs.define(eq=False)
class Item:
    """What one room carries: `size` tokens or rows, whose values follow from `content`."""

    sender: Instance
    room: int
    size: int
    content: int
    deepstack: bool = False


@attrs.define(eq=False)
class RoutedRequest:
    """A request as the router sees it. With `after`, it reuses that one's rooms once it has ended."""

    name: str
    receiver: Instance
    items: list[Item]
    start_s: float
    fingerprint: str | None = None
    flaw: str | None = None
    after: RoutedRequest | None = None
    queue_s: float = 0.0
    """How long a host sits on it once both sides have registered."""


@attrs.frozen
class Fault:
    kind: str
    time_s: float
    sender: Instance
    receiver: Instance
    at_transfer: int = 0
    """If set, it strikes as the run's nth write or read starts, and not at `time_s`."""


@attrs.define
class Scenario:
    payload: Payload
    paths: tuple[Path, ...]
    layers: int = 2
    heads: int = 2
    width: int = 1
    """Cells per head, or per row of an embedding."""
    cell_bytes: int = 8
    max_size: int = 8
    codec: bool = True
    noise_rate: float = 0.0
    """Of the messages, the share that arrives again, as it was or as garbage."""
    operation_fault_rate: float = 0.0
    call_fault_rate: float = 0.0
    senders: list[Instance] = attrs.Factory(list)
    receivers: list[Instance] = attrs.Factory(list)
    requests: list[RoutedRequest] = attrs.Factory(list)
    faults: list[Fault] = attrs.Factory(list)
    _contents: int = 0

    @property
    def unit_bytes(self) -> int:
        """The most that must move at once."""
        return self.cell_bytes * self.width * (self.heads if self.payload == "kv" else 1)

    def add_request(
        self,
        dice: random.Random,
        start_s: float,
        receiver: Instance | None = None,
        senders: Sequence[Instance] = (),
    ) -> RoutedRequest:
        count = 1 if self.payload == "kv" else dice.choice((1, 1, 1, 2, 2, 3))
        items = [
            self._item(sender, dice.randint(1, self.max_size), dice.random() < 0.3)
            for sender in senders or dice.choices(self.senders, k=count)
        ]
        name, receiver = f"r{len(self.requests)}", receiver or dice.choice(self.receivers)
        self.requests.append(RoutedRequest(name, receiver, items, start_s, dice.choice((name, None))))
        return self.requests[-1]

    def add_twin(self, dice: random.Random, first: RoutedRequest, start_s: float) -> RoutedRequest:
        """Another request of the same shape in the same rooms, so that only its values tell it apart."""
        twin = self.add_request(dice, start_s)
        twin.items = [self._item(each.sender, each.size, each.deepstack, each.room) for each in first.items]
        twin.fingerprint = first.fingerprint and twin.name
        return twin

    def _item(self, sender: Instance, size: int, deepstack: bool, room: int | None = None) -> Item:
        self._contents += 1
        return Item(sender, room or 100 + self._contents, size, self._contents, deepstack)


def draw(seed: int) -> Scenario:
    dice, large = random.Random(f"scenario {seed}"), seed % LARGE_EVERY == LARGE_EVERY - 1
    if seed % CROWDED_EVERY == CROWDED_EVERY // 2:
        return _draw_crowded(dice)
    payload: Payload = dice.choice(("kv", "kv", "embedding"))
    scenario = Scenario(
        payload,
        tuple(
            _draw_path(dice, kind) for kind in dice.choice(_KV_PATHS if payload == "kv" else _EMBEDDING_PATHS)
        ),
        layers=dice.choice((1, 2, 2, 3)),
        heads=dice.choice((1, 2, 4)),
        width=dice.choice((1, 1, 2)),
        codec=dice.random() < 0.5,
        noise_rate=dice.choice((0, 0, 0, 0.1)),
    )
    trouble = dice.choice(("none", "flaws", "flaws", "faults", "faults", "faults", "both"))
    has_faults = trouble in ("faults", "both")
    _deploy(dice, scenario, large, has_faults)
    spread_s = 1 if large else dice.choice((0.15, 0.15, 0.005))  # Requests that come at once share transfers.
    for _ in range(30 if large else dice.choice((1, 1, 2, 2, 3))):
        request = scenario.add_request(dice, dice.uniform(0, spread_s))
        _vary(dice, scenario, request, flawed=trouble in ("flaws", "both") and dice.random() < 0.6)
    kinds = ["pause"] * (dice.random() < 0.15)
    if has_faults:
        scenario.operation_fault_rate = dice.choice((0, 0, 0.2, 0.5)) / (4 if large else 1)
        scenario.call_fault_rate = dice.choice((0, 0, 0.3)) / (4 if large else 1)
        is_enough = scenario.operation_fault_rate or scenario.call_fault_rate
        count = 4 if large else dice.choice((0, 0, 1, 2) if is_enough else (1, 1, 2))
        kinds += dice.choices(LINK_FAULTS + PROCESS_FAULTS * 2, k=count)
    for kind in kinds:
        request = dice.choice([each for each in scenario.requests if each.after is None])
        time_s = request.start_s + dice.uniform(0, 0.2) + (dice.uniform(0, 3) if dice.random() < 0.1 else 0)
        at_transfer = dice.choice((0, 0, 0, 1, 1, 1, 2, 3)) * (10 if large else 1)
        sender = dice.choice(request.items).sender
        scenario.faults.append(Fault(kind, time_s, sender, request.receiver, at_transfer))
    return scenario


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
