"""What one number stands for: a deployment, its requests, and what goes wrong."""

import random

import attrs

from pdfsm._config import Config
from pdfsm.wire.messages import Path

FLAWS = ("abort",) * 6 + ("collision",) * 2 + ("mismatch", "lonely", "absent_rank", "late_rank", "stuck")
LINK_FAULTS = ("reset", "black_hole", "lost_message", "long_delay")
PROCESS_FAULTS = ("crash", "freeze", "close")
LARGE_EVERY = 500
_KV_PATHS = (
    (Path.STAGED,),
    (Path.DIRECT, Path.STAGED),
    (Path.DIRECT, Path.STAGED),
    (Path.SHARED_MEMORY,),
    (Path.CUDA_IPC, Path.SHARED_MEMORY),
)


@attrs.define(eq=False)
class Instance:
    """One tensor-parallel group, through all its restarts."""

    name: str
    is_sender: bool
    ranks: int
    config: Config
    paths: tuple
    page_size: int = 1
    pages: int = 0
    heads_first: bool = False
    shard_rows: bool = False
    server: tuple = ()


@attrs.define(eq=False)
class Item:
    """What one room carries: `size` tokens or rows, whose values follow from `content`."""

    sender: Instance
    room: int
    size: int
    content: int
    deepstack: bool = False


@attrs.define(eq=False)
class Job:
    """A request as the router sees it. With `after`, it reuses that job's rooms once it has ended."""

    name: str
    receiver: Instance
    items: list
    start_s: float
    fingerprint: str | None = None
    flaw: str | None = None
    after: "Job | None" = None
    queue_s: float = 0.0
    """How long a host sits on it once both sides have registered."""


@attrs.frozen
class Fault:
    kind: str
    time_s: float
    sender: Instance
    receiver: Instance
    at_write: int = 0
    """If set, it strikes as the run's nth write starts, and not at `time_s`."""


@attrs.define
class Scenario:
    cargo: str
    layers: int = 2
    heads: int = 2
    width: int = 2
    """Values per head, or per row of an embedding."""
    max_size: int = 6
    codec: bool = True
    repeat_rate: float = 0.0
    write_fault_rate: float = 0.0
    senders: list = attrs.Factory(list)
    receivers: list = attrs.Factory(list)
    jobs: list = attrs.Factory(list)
    faults: list = attrs.Factory(list)
    _contents: int = 0

    def add_job(self, dice, start_s, receiver=None, senders=None, **more):
        count = 1 if self.cargo == "kv" else dice.choice((1, 1, 1, 2, 2, 3))
        items = [
            self.item(sender, dice.randint(1, self.max_size), dice.random() < 0.3)
            for sender in senders or dice.choices(self.senders, k=count)
        ]
        name = f"r{len(self.jobs)}"
        fingerprint = name if dice.random() < 0.5 else None
        self.jobs.append(
            Job(name, receiver or dice.choice(self.receivers), items, start_s, fingerprint, **more)
        )
        return self.jobs[-1]

    def item(self, sender, size, deepstack, room=None):
        self._contents += 1
        return Item(sender, room or 100 + self._contents, size, self._contents, deepstack)

    def add_twin(self, dice, job, start_s, **more):
        """Another job of the same shape in the same rooms, so that only its values tell it apart."""
        twin = self.add_job(dice, start_s, **more)
        twin.items = [self.item(each.sender, each.size, each.deepstack, each.room) for each in job.items]
        return twin


def draw(seed):
    dice, large = random.Random(f"scenario {seed}"), seed % LARGE_EVERY == LARGE_EVERY - 1
    scenario = Scenario(
        cargo=dice.choice(("kv", "kv", "embedding")),
        layers=dice.choice((1, 2, 2, 3)),
        heads=dice.choice((1, 2, 4)),
        codec=dice.random() < 0.5,
        repeat_rate=dice.choice((0, 0, 0, 0.1)),
    )
    weather = dice.choice(("calm", "flaws", "flaws", "faults", "faults", "faults", "both"))
    is_stormy = weather in ("faults", "both")
    _deploy(dice, scenario, large, is_stormy)
    for _ in range(30 if large else dice.choice((1, 1, 2, 2, 3))):
        job = scenario.add_job(dice, dice.uniform(0, 1 if large else 0.15))
        _vary(dice, scenario, job, flawed=weather in ("flaws", "both") and dice.random() < 0.6)
    kinds = ["pause"] * (dice.random() < 0.15)
    if is_stormy:
        scenario.write_fault_rate = dice.choice((0, 0, 0.2, 0.5)) / (4 if large else 1)
        count = 4 if large else dice.choice((0, 1, 1, 2) if scenario.write_fault_rate else (1, 1, 2))
        kinds += dice.choices(LINK_FAULTS + PROCESS_FAULTS * 2, k=count)
    for kind in kinds:
        job = dice.choice([job for job in scenario.jobs if job.after is None])
        time_s = job.start_s + dice.uniform(0, 0.2) + (dice.uniform(0, 3) if dice.random() < 0.1 else 0)
        at_write = dice.choice((0, 0, 0, 1, 1, 2, 3, 5)) * (20 if large else 1)
        scenario.faults.append(Fault(kind, time_s, dice.choice(job.items).sender, job.receiver, at_write))
    return scenario


def _vary(dice, scenario, job, flawed):
    if flawed:
        job.flaw = dice.choice(FLAWS)
    elif dice.random() < 0.02:
        job.queue_s = 7.0  # Longer than every timeout.
    if job.flaw == "collision":
        twin = scenario.add_twin(dice, job, job.start_s + dice.uniform(0, 0.05), flaw="collision")
        twin.fingerprint = job.fingerprint and twin.name
    elif dice.random() < (0.35 if flawed else 0.15):
        twin = scenario.add_twin(dice, job, dice.choice((0, 0.6)), after=job)
        twin.fingerprint = job.fingerprint and twin.name
        if dice.random() < 0.5:
            twin.name = job.name


def _deploy(dice, scenario, large, is_stormy):
    is_kv, wide = scenario.cargo == "kv", dice.random() < 0.25
    # Wide units fill the smallest ring with two to five pieces.
    scenario.width = dice.choice((200, 600)) // (scenario.heads if is_kv else 1) if wide else 2
    scenario.max_size = 3 if wide else 8
    if wide:
        scenario.layers = 1
    paths = dice.choice(_KV_PATHS if is_kv else ((Path.STAGED,), (Path.SHARED_MEMORY,)))
    config = Config(
        staging_bytes=4096 if wide else dice.choice((4096, 16384, 65536, 65536)),
        verify=dice.random() < 0.15,
        layer_interval=dice.choice((1, 1, 2)),
        secret="secret" if dice.random() < 0.1 else None,
        peer_timeout_s=2.0 if is_stormy else 4.0,  # Heartbeats are much of what a schedule costs.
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
                    paths=paths,
                    page_size=page_size,
                    pages=-(-scenario.max_size // page_size) * dice.choice((1, 2, 3)),
                    heads_first=dice.random() < 0.3,
                    shard_rows=dice.random() < 0.6,
                    server=("S0" if shares_server else f"S{index}", 8998),
                )
            )
