"""Two real managers and executors on one thread. Nothing moves between them, and every address is checked."""

import logging.handlers

import msgspec

import pdfsm
from pdfsm._lifecycles import shipped_machines
from pdfsm.hosts.tokenspeed._bridge import bridge_for
from pdfsm.kv.tables import SourceTables, destination_tables, masked_groups
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link.rows import Shape as Rows
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest, Wanted
from pdfsm.protocol.receive.kv import DstPages, KVRecvRequest
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.send.embedding import EmbeddingSendRequest, Tensors
from pdfsm.protocol.send.kv import KVChunk, KVSendRequest
from pdfsm.protocol.send.manager import SendManager
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.wire import codec
from pdfsm.wire.messages import WIRE_VERSION, BufferInfo, PeerInfo
from pdfsm.wire.routes import NO_WIRE, RouteTable, SenderGroup
from tests.access.checked_io import CAPS, RING_BYTES, Bounds, CheckedCopier, CheckedTransport
from tests.pools import Buf, Pool, Shape, attention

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
_PAGES = [3, 9, 4, 1], [8, 2, 6, 5]
# The cache, the path, and the sender's and the receiver's pages.
KV_SCENES = {
    **{path: (attention(layers=1), path, *_PAGES) for path in CAPS},
    "hybrid": (_HYBRID, "staged", {"kv": _PAGES[0], "state": [2]}, {"kv": _PAGES[1], "state": [7]}),
    "spread": (_SPREAD, "staged", *_PAGES),
}
SCENES = [*KV_SCENES, "embedding", "tokenspeed encoder"]
_pools = {}


class _Rank:
    """The network and the helpers of one manager's executor."""

    def __init__(self, pair, kind, info, transport):
        times = {f"{name}_timeout_s": 3 for name in ("bootstrap", "claim", "peer", "transfer", "drain")}
        config, copier = (
            pdfsm.Config(staging_bytes=RING_BYTES, **times),
            CheckedCopier(pair.bounds, kind.IS_SENDER),
        )
        self.pair, self.events = pair, []
        self.manager = kind(info, config, shipped_machines(), 1000 * info.epoch)
        self.bridge = None if info.layout else bridge_for(self.manager, self._send)
        self.executor = CommandExecutor(
            self.manager, self, self, copier, {transport.caps.path: transport}, {}
        )

    def post(self, post):
        is_bridged = self.bridge and self.bridge.intercept(post)
        return is_bridged or self._send(post.link, post.address, [codec.encode(post.message, None)])

    def _send(self, link, address, parts):
        self.pair.on_the_way += [
            (self.manager is self.pair.sender, each) for each in self.pair.tamper(list(parts))
        ]
        return True

    def hang_up(self, link):
        if self.bridge:
            self.bridge.forget(link)

    def catch_up(self):
        pair, has_moved = self.pair, bool(self.pair.on_the_way)
        while pair.on_the_way:
            from_sender, parts = pair.on_the_way.pop(0)
            pair.deliver(pair.receiver if from_sender else pair.sender, parts)
        return bool(self.bridge and self.bridge.catch_up()) or has_moved

    def look_up(self, server):
        # Told that the encoder knows no envelopes, the receiver speaks bare frames, and so both bridges work.
        info, wire = (
            self.pair.sender.ctx.info,
            NO_WIRE if self.pair.scene == "tokenspeed encoder" else WIRE_VERSION,
        )
        table = self.pair.route or RouteTable(
            1, "kv", 1, {0: SenderGroup(info.epoch, (info.address,), info.layout, wire)}
        )
        return self.bridge.adopt(table) if self.bridge and isinstance(table, RouteTable) else table

    def submit(self, task):
        task.run()

    def step(self):
        driver, worked = self.manager.driver, self.executor.step()
        while driver.votes:
            driver.count([driver.take_votes()])
        self.events += driver.events
        driver.events = []
        return self.executor.step() or worked


class ManagerPair:
    """One request. `tamper(parts)` returns what to deliver in place of each message."""

    def __init__(self, scene, tamper=lambda parts: [parts], route=None):
        self.scene, self.tamper, self.route, self.on_the_way = scene, tamper, route, []
        (self._start_kv if scene in KV_SCENES else self._start_embedding)()

    def run(self):
        """Until both sides have ended. An executor catches what it did not foresee, but logs it."""
        errors = logging.handlers.BufferingHandler(1000)
        errors.setLevel(logging.ERROR)
        logging.getLogger("pdfsm").addHandler(errors)
        try:
            self._run()
        finally:
            logging.getLogger("pdfsm").removeHandler(errors)
        assert not self.bounds.violations, self.bounds.violations
        for record in errors.buffer:
            raise record.exc_info[1]

    def ending(self, manager):
        (ending,) = [each for each in self._ranks[manager].events if not isinstance(each, pdfsm.Bootstrapped)]
        return ending

    def deliver(self, manager, parts):
        try:
            envelope = codec.decode(parts, None)
        except codec.Malformed:
            return
        if envelope is not None:
            manager.deliver(envelope)
        elif bridge := self._ranks[manager].bridge:
            bridge.read(parts)

    def _run(self):
        """Time passes whenever nothing else happens."""
        drivers, script = [each.driver for each in self._ranks], iter(self.script)
        for _ in range(400):
            if any([rank.step() for rank in self._ranks.values()]):  # noqa: C419
                continue
            if (action := next(script, None)) is not None:
                action()
                continue
            if not any(driver.voters for driver in drivers):
                return
            for driver in drivers:
                driver.now += 0.9
                driver.expire()
                # A lost announcement looks like queueing, which has no deadline.
                for request in list(driver.voters.values()) if driver.now > 6 else ():
                    driver.signal(request, "abort", "")
        raise AssertionError(f"it does not end: {[rank.events for rank in self._ranks.values()]}")

    def _start_ranks(self, classes, path, layout, bases):
        caps, self._ranks = CAPS[path], {}
        for number, (kind, addresses) in enumerate(zip(classes, bases, strict=True), 1):
            transport = CheckedTransport(caps, self.bounds, addresses)
            readable = {caps.path: transport.descriptor} if kind.IS_SENDER and caps.mode == "read" else {}
            info = PeerInfo(number, 0, 1, ("127.0.0.1", number), (caps,), RING_BYTES, False, layout, readable)
            rank = _Rank(self, kind, info, transport)
            self._ranks[rank.manager] = rank
        self.sender, self.receiver = self._ranks
        real = self.sender._hear

        def hear(link, message):
            if isinstance(message, BufferInfo):
                bases = message.descriptor.addresses[:1]
                self.bounds.rings += [(base, base + message.size_bytes) for base in bases]
            real(link, message)

        self.sender._hear = hear

    def _start_kv(self):
        shape, path, source, destination = KV_SCENES[self.scene]
        if self.scene not in _pools:
            _pools[self.scene] = Pool(shape), Pool(shape)
        (layout, ours, tensors), (_, theirs, _) = (pool.cache._describe(0, 1) for pool in _pools[self.scene])
        cache = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        self.bounds = Bounds(
            _page_ranges(layout, ours, source), _page_ranges(layout, theirs, destination), cache
        )
        self._start_ranks((SendManager, RecvManager), path, layout, (ours.tolist(), theirs.tolist()))
        sent = KVSendRequest(self.sender, "r", INFO.room, None, layout.num_layers)
        wanted, tables = KVRecvRequest(self.receiver, "r", INFO, None), SourceTables(layout)
        memory = Memory(theirs, destination_tables(layout, destination, TOKENS, (0,) * len(layout.groups))[0])
        pages = DstPages(RecvRange(memory, TOKENS, 0, TOKENS, masked_groups(layout, destination)))

        def send(stop, token):
            memory = Memory(ours, tables.extend(source, stop, stop == TOKENS))
            self.sender.ctx.signal(sent, "send", KVChunk(stop, stop == TOKENS, memory, None, token))

        token = pdfsm.FirstToken(1, logprob=-1, top_logprobs=[(1, -1)], spec_candidates=[2])
        self.script = [
            lambda: self.receiver.register(wanted),
            lambda: self.sender.register(sent),
            lambda: self.receiver.ctx.signal(wanted, "receive", pages),
            lambda: send(5, None),
            lambda: send(TOKENS, token),
        ]

    def _start_embedding(self):
        ours, theirs = [1 << 30, 2 << 30], [3 << 30, 4 << 30]
        sizes = [ROWS.rows * mapping.unit_bytes for mapping in ROWS.mappings]
        self.bounds = Bounds(
            *(
                [(base, base + size) for base, size in zip(bases, sizes, strict=True)]
                for bases in (ours, theirs)
            )
        )
        self._start_ranks((SendManager, RecvManager), "staged", None, ((), ()))
        sent = EmbeddingSendRequest(self.sender, "r", INFO.room)
        wanted = EmbeddingRecvRequest(
            self.receiver, "r", [Wanted(INFO, ROWS, ROWS.memory(theirs, None), None, None)]
        )
        tensors = Tensors(ROWS.rows, True, ROWS.memory(ours, None), shape=ROWS)
        self.script = [
            lambda: self.receiver.register(wanted),
            lambda: self.sender.register(sent),
            lambda: self.sender.ctx.signal(sent, "send", tensors),
        ]


def _page_ranges(layout, bases, pages):
    ranges = []
    for buffer, base in zip(layout.buffers, bases.tolist(), strict=True):
        table = pages[layout.groups[buffer.group].name] if isinstance(pages, dict) else pages
        stride = buffer.page_stride_bytes
        ranges += [(base + page * stride, base + (page + 1) * stride) for page in table]
    return ranges


def opened(parts):
    """A message as plain lists: a frame and `None`, or no frame and an envelope."""
    envelope = codec.decode(parts, None)
    return (
        [list(parts), None]
        if envelope is None
        else [[], msgspec.msgpack.decode(msgspec.msgpack.encode(envelope))]
    )


def closed(message):
    frame, envelope = message
    return frame if envelope is None else [codec.encode(envelope, None)]
