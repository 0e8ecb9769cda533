"""Two real protocol nodes on one thread. The world between them moves nothing, and checks every address."""

import collections

import msgspec
import numpy as np

import pdfsm
from pdfsm._lifecycles import shipped_machines
from pdfsm.embedding.bridge import EncoderNode, PrefillNode
from pdfsm.embedding.requests import EmbeddingIncoming, EmbeddingOutgoing, Tensors, Wanted
from pdfsm.embedding.rows import Shape as Rows
from pdfsm.kv.requests import Destination, KVChunk, KVIncoming, KVOutgoing
from pdfsm.kv.tables import destination_tables, masked_groups, source_tables
from pdfsm.layout import planner
from pdfsm.layout.planner import Memory
from pdfsm.protocol import commands
from pdfsm.protocol.demand import Demand
from pdfsm.protocol.receiver import ReceiverNode
from pdfsm.protocol.sender import SenderNode
from pdfsm.wire import codec
from pdfsm.wire.messages import Card, Path, Register
from pdfsm.wire.routes import RouteTable, SenderGroup
from tests.pools import Buf, Pool, Shape, attention

RING_BASE, RING_BYTES = 1 << 40, 16 << 10
INFO = pdfsm.BootstrapInfo("127.0.0.1", 1, 7)
ROWS = Rows(12, 16, "torch.float16", 2, 32)
TOKENS = 14
_HYBRID = Shape(
    (
        Buf("k"),
        Buf("state", layer=1, group="state", axes="slot head dim"),
        Buf("index", opaque=True, axes="page dim"),
    ),
    groups={"state": pdfsm.BufferGroup(slots=True)},
)
_SPREAD = attention(layers=1, group=pdfsm.BufferGroup(partial=True))
# The cache, the path, and the sender's and the receiver's pages.
KV_SCENES = {
    "staged": (attention(layers=1), Path.STAGED, [3, 9, 4, 1], [8, 2, 6, 5]),
    "direct": (attention(layers=1), Path.DIRECT, [3, 9, 4, 1], [8, 2, 6, 5]),
    "in place": (attention(layers=1), Path.CUDA_IPC, [3, 9, 4, 1], [8, 2, 6, 5]),
    "hybrid": (
        _HYBRID,
        Path.SHARED_MEMORY,
        {"kv": [3, 9, 4, 1], "state": [2]},
        {"kv": [8, 2, 6, 5], "state": [7]},
    ),
    "spread": (_SPREAD, Path.STAGED, [3, 9, 4, 1], [8, 2, 6, 5]),
}
SCENES = [*KV_SCENES, "embedding", "tokenspeed encoder"]
_pools = {}


class NodePair:
    """One request. `tamper(parts, to_node)` returns what to deliver in place of each message."""

    def __init__(self, scene, tamper=lambda parts, _: [parts], route=None):
        self.route = route
        self.scene, self.tamper, self.events = scene, tamper, collections.defaultdict(list)
        (self._start_kv if scene in KV_SCENES else self._start_embedding)()

    def run(self):
        """Until both sides have ended, letting time pass whenever nothing else happens."""
        nodes, script = (self.sender, self.receiver), iter(self.script)
        for _ in range(400):
            if any([self._step(node) for node in nodes]):  # noqa: C419
                continue
            if (action := next(script, None)) is not None:
                action()
            elif not any(node.driver.voters for node in nodes):
                return
            else:
                for node in nodes:
                    node.driver.now += 0.9
                    node.driver.expire()
                if self.sender.driver.now > 6:  # A lost offer looks like queueing, which has no deadline.
                    for node in nodes:
                        for request in list(node.driver.voters.values()):
                            node.signal(request, "abort", "")
        raise AssertionError(f"it does not end: {dict(self.events)}")

    def ending(self, node):
        (ending,) = [each for each in self.events[node] if not isinstance(each, pdfsm.Bootstrapped)]
        return ending

    def deliver(self, node, parts):
        try:
            decoded = codec.decode(parts, None)
        except codec.Malformed:
            return
        node.deliver(*decoded)

    def _start_nodes(self, classes, path, described):
        times = {f"{name}_timeout_s": 3 for name in ("bootstrap", "claim", "peer", "transfer", "drain")}
        config, nodes = pdfsm.Config(staging_bytes=RING_BYTES, **times), []
        for number, (kind, (layout, bases)) in enumerate(zip(classes, described, strict=True), 1):
            paths = {each: "" if each is path else "no" for each in Path}
            card = Card(number, 0, 1, ("127.0.0.1", number), "here", paths, RING_BYTES, False, layout, bases)
            nodes.append(kind(card, config, shipped_machines(), 1000 * number))
        self.sender, self.receiver = nodes

    def _start_kv(self):
        shape, path, source, destination = KV_SCENES[self.scene]
        if self.scene not in _pools:
            _pools[self.scene] = Pool(shape), Pool(shape)
        (layout, ours, _), (_, theirs, _) = (pool.cache._describe(0, 1) for pool in _pools[self.scene])
        described = [(layout, tuple(bases.tolist())) for bases in (ours, theirs)]
        self._start_nodes((SenderNode, ReceiverNode), path, described)
        self.readable, self.writable = (
            _page_ranges(layout, ours, source),
            _page_ranges(layout, theirs, destination),
        )
        sent, wanted = (
            KVOutgoing(self.sender, "r", INFO.room, None, layout.stages),
            KVIncoming(self.receiver, "r", INFO, None),
        )
        memory = Memory(theirs, destination_tables(layout, destination, TOKENS, 0))
        demand = Demand(memory, TOKENS, 0, TOKENS, masked_groups(layout, destination))

        def send(stop, token):
            memory = Memory(ours, source_tables(layout, source, stop, stop == TOKENS))
            self.sender.signal(sent, "send", KVChunk(stop, stop == TOKENS, memory, None, token))

        self.script = [
            lambda: self.receiver.register(wanted),
            lambda: self.sender.register(sent),
            lambda: self.receiver.signal(wanted, "receive", Destination(demand)),
            lambda: send(5, None),
            lambda: send(
                TOKENS, pdfsm.FirstToken(1, logprob=-1, top_logprobs=[(1, -1)], spec_candidates=[2])
            ),
        ]

    def _start_embedding(self):
        self._start_nodes((EncoderNode, PrefillNode), Path.STAGED, [(None, ())] * 2)
        ours, theirs = [1 << 30, 2 << 30], [3 << 30, 4 << 30]
        self.readable, self.writable = (
            [(base, base + ROWS.rows * part.unit_bytes) for base, part in zip(bases, ROWS.parts, strict=True)]
            for bases in (ours, theirs)
        )
        sent = EmbeddingOutgoing(self.sender, "r", INFO.room)
        wanted = EmbeddingIncoming(
            self.receiver, "r", [Wanted(INFO, ROWS, ROWS.memory(theirs, [None, None]))]
        )
        tensors = Tensors(ROWS.rows, True, ROWS.memory(ours, None), shape=ROWS)
        self.script = [
            lambda: self.receiver.register(wanted),
            lambda: self.sender.register(sent),
            lambda: self.sender.signal(sent, "send", tensors),
        ]

    def _step(self, node):
        work = node.flush()
        for command in work:
            self._execute(node, command)
        while node.driver.votes:
            node.driver.count([node.driver.take_ballot()])
        self.events[node] += node.driver.events
        node.driver.events = []
        return bool(work or node.commands or node.unflushed)

    def _execute(self, node, command):
        match command:
            case commands.Post(_, _, envelope, frame):
                to = self.receiver if node is self.sender else self.sender
                for parts in self.tamper(
                    list(frame) if envelope is None else codec.encode(envelope, frame, None), to
                ):
                    self.deliver(to, parts)
            case commands.LookUp(route, _):
                # Told that the encoder is foreign, the receiver speaks bare frames, and so both bridges work.
                card, foreign = self.sender.card, self.scene == "tokenspeed encoder"
                group = SenderGroup(card.group, (card.address,), card.layout, foreign)
                node.signal(route, "answered", self.route or RouteTable(1, "kv", 1, {0: group}))
            case commands.OpenInlet(inlet, path):
                node.signal(inlet, "opened", commands.Opened(Register(path, "ring", RING_BASE, RING_BYTES)))
            case commands.DestroyInlet(inlet, _):
                node.signal(inlet, "destroyed")
            case commands.Write():
                self._write(command)
                node.written(command)
            case commands.Copy():
                self._copy(command)
                node.copied(command)

    def _write(self, write):
        """The transports turn a `ValueError` from the planner into a failed write, and nothing else."""
        if write.pull.path is Path.CUDA_IPC:
            return
        direct = write.pull.path is Path.DIRECT
        try:
            plan = planner.plan(write.parts, write.cuts, write.source, write.destination if direct else 0)
        except ValueError as error:
            write.error = str(error)
            return
        _check(plan, "src", self.readable)
        if not direct:
            _check(plan, "dst", [(0, write.size_bytes)])
            low, size_bytes = write.landing.base, write.landing.size_bytes
            assert all(low <= address <= low + size_bytes - size for address, size in write.spans), (
                "outside the ring"
            )

    def _copy(self, copy):
        if copy.source is None:
            return
        try:
            plan = planner.plan(copy.parts, copy.cuts, copy.source, copy.destination)
        except ValueError as error:
            copy.error = str(error)
            return
        _check(plan, "dst", self.writable)
        if isinstance(copy.source, int):
            _check(plan, "src", [(RING_BASE, RING_BASE + RING_BYTES)])


def _page_ranges(layout, bases, pages):
    ranges = []
    for buffer, base in zip(layout.buffers, bases.tolist(), strict=True):
        table = pages[layout.groups[buffer.group].name] if isinstance(pages, dict) else pages
        stride = buffer.page_stride_bytes
        ranges += [(base + page * stride, base + (page + 1) * stride) for page in table]
    return ranges


def _check(plan, side, ranges):
    lows, highs = np.array(ranges).T
    for rect in plan:
        starts = rect.addresses(getattr(rect, side))[:, None]
        assert ((lows <= starts) & (starts + rect.run_bytes <= highs)).any(1).all(), (
            f"{side} is out of bounds"
        )


def opened(parts):
    """A message as plain lists: its frame, and its envelope or `None`."""
    envelope, frame = codec.decode(parts, None)
    return [list(frame), envelope and msgspec.msgpack.decode(msgspec.msgpack.encode(envelope))]


def closed(message):
    frame, envelope = message
    return frame if envelope is None else codec.encode(envelope, frame, None)
