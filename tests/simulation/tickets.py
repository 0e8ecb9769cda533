"""What a scheduler does for one request. A ticket is one side of a job, and a share is one rank of that."""

import sys

import numpy as np

from pdfsm._events import LATER, BootstrapInfo, Failed, FirstToken
from pdfsm.embedding.requests import EmbeddingIncoming, EmbeddingOutgoing, Tensors, Wanted
from pdfsm.embedding.rows import Shape
from pdfsm.kv.requests import Destination, KVChunk, KVIncoming, KVOutgoing
from pdfsm.layout.planner import Memory
from pdfsm.protocol.demand import Demand
from tests.simulation.clock import Violation
from tests.simulation.memory import FREE, SCRATCH, UNWRITTEN, address, values

ABORT_DETAIL = "the user left"
_LAG_S = 0.004
_LAYER_S = 0.01


class Gate:
    passed = 0

    def stages_passed(self):
        return self.passed


class Share:
    """It is the request's metadata slot too."""

    def __init__(self, ticket, rank):
        self.ticket, self.rank = ticket, rank
        self.request = self.ending = self.pages = self.token = self.handed_over_s = None
        self.tensors = []
        self.is_bootstrapped = self.is_over = False
        self.slot_frees = 0
        self.next_call_s = self.stream_free_s = 0.0

    def fill(self, token):
        self.token = token

    def free(self):
        self.slot_frees += 1

    def signal(self, signal, fact):
        self.rank.submit(self.rank.node.signal, self.request, signal, fact)

    def on_stream(self, work, *arguments):
        """Queues work on the device. The scheduler drops it once the request has ended."""
        clock = self.rank.clock
        self.stream_free_s = max(self.stream_free_s, clock.now) + clock.jitter(_LAYER_S)
        clock.at(self.stream_free_s, self._work, work, arguments)

    def _work(self, work, arguments):
        if not self.is_over:
            work(*arguments)
            self.rank.wake()

    def bootstrap(self):
        if self.is_bootstrapped:
            raise Violation("one ending", f"{self.rank.name} got Bootstrapped twice for {self.ticket.id}")
        self.is_bootstrapped = True
        self.ticket.bootstrap()

    def end(self, event):
        self.ending, where = event, f"{self.ticket.id} on {self.rank.name}"
        if not isinstance(event, Failed):
            if not self.is_bootstrapped:
                raise Violation("one ending", f"{where} succeeded without Bootstrapped")
            self.ticket.check(self, event)
        if self.rank.pool is not None and self.slot_frees != 1:
            raise Violation("nothing leaks", f"{where} freed its slot {self.slot_frees} times")
        if self.pages is not None:
            self.rank.pool.release(self.pages)
        for tensor in self.tensors:
            tensor[:] = FREE
            tensor.flags.writeable = False
        self.retire()

    def retire(self):
        if not self.is_over:
            self.is_over = True
            self.ticket.note_retired()


class Ticket:
    """Each call reaches each rank at a step of its own, and in order."""

    def __init__(self, run, job, host, item=None, flaw=None):
        self.run, self.clock, self.job, self.host = run, run.clock, job, host
        self.item, self.flaw, self.created_s = item, flaw, run.clock.now
        self.id = job.name if len(job.items) == 1 or item is None else f"{job.name}/{job.items.index(item)}"
        self.shares = [Share(self, rank) for rank in host.ranks]
        self.pages, self.contents = [], {}
        self.is_bootstrapped = self._has_begun = self.is_over = False

    def start(self):
        clock, odd = self.clock, self.clock.random.choice(self.shares)
        if clock.chance(0.15):
            odd.next_call_s = clock.now + clock.random.uniform(0, 0.2)
        if self.flaw == "late_rank":
            odd.next_call_s = clock.now + self.host.instance.config.group_timeout_s * clock.random.uniform(
                0.9, 1.5
            )
        for share in self.shares:
            if (
                self.flaw == "lonely"
                or not share.rank.is_alive
                or (share is odd and self.flaw == "absent_rank")
            ):
                share.retire()
        self.call(self._register)
        if clock.chance(0.5):
            self._begin()
        if self.flaw == "abort":
            clock.after(clock.jitter(0.06), self.abort)

    def abort(self):
        self.call(self._abort, [self.clock.random.choice(self.shares)] if self.clock.chance(0.5) else None)

    def call(self, function, shares=None, *arguments):
        clock = self.clock
        for share in shares or self.shares:
            if not share.is_over:
                share.next_call_s = max(share.next_call_s, clock.now + clock.jitter(_LAG_S))
                clock.at(share.next_call_s, self.host.call, share.rank, self._run, function, share, arguments)

    def _run(self, function, share, arguments):
        if share.rank.is_closing and share.request is None:
            share.retire()
        elif not share.is_over:
            self.clock.say(share.rank.name, f"{function.__name__.lstrip('_')}({self.id}) {arguments or ''}")
            function(share, *arguments)
            if self.clock.chance(0.1):
                self.host.wake()

    def _register(self, share):
        share.request, share.rank.live[self.id] = self.create(share), share
        share.rank.submit(share.rank.node.register, share.request)

    def _abort(self, share):
        if share.request is not None:
            share.signal("abort", ABORT_DETAIL)

    def bootstrap(self):
        if not self.is_bootstrapped:
            self.is_bootstrapped = True
            self._begin()
            self.host.deal_pages()

    def _begin(self):
        if not self._has_begun:
            self._has_begun = True
            self.clock.after(self.job.queue_s if self.flaw == "queue" else 0, self._leave_queue)

    def _leave_queue(self):
        if not self.is_over:
            self.host.waiting.append(self)
            self.host.deal_pages()

    def take(self, pages):
        self.pages = pages
        self.hand_over()

    def note_retired(self):
        if all(share.is_over for share in self.shares):
            self.is_over = True
            if self in self.host.waiting:
                self.host.waiting.remove(self)
            self.host.free_pages += self.pages
            self.host.deal_pages()
            self.run.note_ended(self)

    def note_handed_over(self, share):
        share.handed_over_s = self.clock.now

    def info(self, item):
        config = item.sender.config
        return BootstrapInfo(*item.sender.server, item.room, config.dp_rank if config.dp_size > 1 else None)

    def match(self, share, item, holds):
        """The values must be the item's own. Without a fingerprint, a rival's are all that anyone can ask."""
        rivals = [item] if self.job.fingerprint else self.run.rivals(self.job, item)
        content = next((each.content for each in rivals if holds(each.content)), None)
        if content is None or self.contents.setdefault(item, content) != content:
            problem = (
                "wrong values or token"
                if content is None
                else "another request's values than its other ranks"
            )
            raise Violation("done means right", f"{self.id} on {share.rank.name} is done with {problem}")

    # What a side adds.

    page_count = 0

    def hand_over(self):
        pass

    def check(self, share, event):
        pass


class _KVTicket(Ticket):
    @property
    def tokens(self):
        size = self.job.items[0].size
        return size if self.flaw != "mismatch" else size - 1 or 2

    @property
    def page_count(self):
        return -(-self.tokens // self.host.instance.page_size)

    def memory(self, share, tokens):
        pool = share.rank.pool
        if share.pages is None:
            share.pages = self.pages
            pool.lease(self.pages, self.clock.tick)
        return Memory(pool.bases, (np.array(self.pages[: -(-tokens // pool.page_size)], np.int64),))


def _first_token(content):
    return FirstToken(content, logprob=-0.5, top_logprobs=[(content, -0.5)]) if content % 4 else None


class KVSend(_KVTicket):
    def create(self, share):
        layers = self.run.scenario.layers
        return KVOutgoing(share.rank.node, self.id, self.item.room, self.job.fingerprint, layers, share)

    def hand_over(self):
        clock, start, delay_s = self.clock, 0, 0.0
        stops = [*sorted(clock.random.choices(range(self.tokens + 1), k=clock.random.choice((0, 0, 1, 2))))]
        is_layerwise, is_late = clock.chance(0.4), self.flaw == "stuck" or clock.chance(0.3)
        for index, stop in enumerate([*stops, self.tokens]):
            is_last = index == len(stops)
            clock.after(delay_s, self.call, self._send, None, start, stop, is_last, is_layerwise, is_late)
            start, delay_s = stop, delay_s + clock.jitter(_LAYER_S)
        if is_late and self.flaw != "stuck":
            clock.after(delay_s, self.call, self._set_first_token)

    def _send(self, share, start, stop, is_last, is_layerwise, is_late):
        pool, layers, memory = share.rank.pool, self.run.scenario.layers, self.memory(share, stop)
        reference, gate = pool.reference(self.item.content, stop), Gate() if is_layerwise else None

        def compute(layer):
            pool.compute(self.pages, reference, start, stop, range(layer, layer + 1))
            gate.passed = layer + 1

        if is_layerwise:
            for layer in range(layers):
                share.on_stream(compute, layer)
        else:
            pool.compute(self.pages, reference, start, stop, range(layers))
        token = (LATER if is_late else _first_token(self.item.content)) if is_last else None
        share.signal("send", KVChunk(stop, is_last, memory, gate, token))
        if is_last:
            self.note_handed_over(share)

    def _set_first_token(self, share):
        share.signal("first_token", _first_token(self.item.content))


class KVReceive(_KVTicket):
    prefix = 0

    def create(self, share):
        return KVIncoming(share.rank.node, self.id, self.info(self.job.items[0]), self.job.fingerprint, share)

    def hand_over(self):
        self.prefix = self.clock.random.randint(0, self.tokens) if self.clock.chance(0.3) else 0
        self.call(self._receive, None, self.prefix, self.flaw == "stuck" or self.clock.chance(0.2))

    def _receive(self, share, prefix, is_busy):
        demand = Demand(self.memory(share, self.tokens), self.tokens, prefix, self.tokens)
        gate, pages = Gate() if is_busy else None, share.rank.pool.array

        def finish_earlier_work():
            pages[:, self.pages], gate.passed = UNWRITTEN, sys.maxsize

        if is_busy:
            pages[:, self.pages] = SCRATCH
            if self.flaw != "stuck":
                share.on_stream(finish_earlier_work)
        share.signal("receive", Destination(demand, gate))
        self.note_handed_over(share)

    def is_in_place(self, share, content):
        return share.rank.pool.holds(self.pages, content, self.prefix, self.tokens)

    def check(self, share, event):
        def holds(content):
            return self.is_in_place(share, content) and event.first_token == share.token == _first_token(
                content
            )

        self.match(share, self.job.items[0], holds)


class _EmbeddingTicket(Ticket):
    def allocate(self, share, item):
        """The item's shape, and a memory whose owner is its embedding and its deepstack."""
        rows, width = item.size + (self.flaw == "mismatch"), self.run.scenario.width
        shape = Shape(rows, width, "int32", 4, width // 2 * item.deepstack)
        pair = [
            np.full((rows, each), UNWRITTEN, np.int32) if each else None
            for each in (width, shape.deepstack_width)
        ]
        tensors = [each for each in pair if each is not None]
        share.tensors += tensors
        return shape, shape.memory([address(each) for each in tensors], pair)


def _references(content, pair):
    return [
        (each, values(content, *each.shape) * sign)
        for each, sign in zip(pair, (1, -1), strict=True)
        if each is not None
    ]


class EmbeddingSend(_EmbeddingTicket):
    def create(self, share):
        return EmbeddingOutgoing(share.rank.node, self.id, self.item.room, self.job.fingerprint)

    def hand_over(self):
        self.clock.after(self.clock.jitter(_LAYER_S), self.call, self._send, None, self.clock.chance(0.4))

    def _send(self, share, is_busy):
        (shape, memory), gate = self.allocate(share, self.item), Gate()

        def encode():
            for tensor, reference in _references(self.item.content, memory.owner):
                tensor[:] = reference
            gate.passed = sys.maxsize

        if self.flaw != "stuck":
            share.on_stream(encode) if is_busy else encode()
        share.signal("send", Tensors(shape.rows, True, memory, None if gate.passed else gate, shape=shape))


class EmbeddingReceive(_EmbeddingTicket):
    def create(self, share):
        rank, gate = share.rank, Gate() if self.flaw == "stuck" or self.clock.chance(0.2) else None
        wanted = [Wanted(self.info(item), *self.allocate(share, item)) for item in self.job.items]

        def finish_earlier_work():
            for tensor in share.tensors:
                tensor[:] = SCRATCH
            gate.passed = sys.maxsize

        if gate is not None and self.flaw != "stuck":
            share.on_stream(finish_earlier_work)
        gathers = rank.gathers if self.host.instance.shard_rows and len(self.shares) > 1 else None
        return EmbeddingIncoming(rank.node, self.id, wanted, gate, gathers, self.job.fingerprint)

    def check(self, share, event):
        for item, *pair in zip(self.job.items, event.embeddings, event.deepstack, strict=True):
            self.match(
                share,
                item,
                lambda content, pair=pair: all(np.array_equal(*each) for each in _references(content, pair)),
            )


TICKETS = {"kv": (KVSend, KVReceive), "embedding": (EmbeddingSend, EmbeddingReceive)}
