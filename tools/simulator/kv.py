"""A KV request's host, on the prefill side and on the decode side."""

from __future__ import annotations

from pdfsm._events import LATER, FirstToken, RemotePrefillDone
from pdfsm.layout.planner import Memory
from pdfsm.protocol.receive.kv import DstPages, KVRecvRequest
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVChunk, KVSendRequest
from tools.simulator.requests import LAYER_S, GroupRequest, RankRequest, StreamEvent


def _first_token(content: int) -> FirstToken | None:
    return FirstToken(content, logprob=-0.5, top_logprobs=[(content, -0.5)]) if content % 4 else None


class _KVRequest(GroupRequest):
    @property
    def tokens(self) -> int:
        return self.item.size if self.flaw != "mismatch" else self.item.size - 1 or 2

    @property
    def page_count(self) -> int:
        return -(-self.tokens // self.host.instance.page_size)

    @property
    def layers(self) -> int:
        return len(self.host.instance.layers or range(self.scenario.layers))

    def memory(self, rank: RankRequest, tokens: int) -> Memory:
        assert rank.process.pool is not None
        return rank.process.pool.memory(self.pages, tokens)

    def cells(self, rank: RankRequest, tokens: range, layers: range | None = None) -> dict[int, int]:
        assert rank.process.pool is not None
        return rank.process.pool.cells(self.pages, tokens, layers or range(self.layers))


class KVSend(_KVRequest):
    def create(self, rank: RankRequest) -> KVSendRequest:
        about = rank.process.manager, self.id, self.item.room, self.routed.fingerprint, self.layers
        receivers = len(self.routed.receivers)
        request = KVFanOutRequest(*about, receivers) if receivers > 1 else KVSendRequest(*about)
        request.slot = rank
        return request

    def hand_over(self) -> None:
        clock, start, delay_s = self.clock, 0, 0.0
        stops = sorted(clock.random.choices(range(self.tokens + 1), k=clock.random.choice((0, 0, 1, 2))))
        is_layerwise, is_late = clock.chance(0.4), self.flaw == "stuck" or clock.chance(0.3)
        for index, stop in enumerate([*stops, self.tokens]):
            is_last = index == len(stops)
            clock.after(delay_s, self.call, self._send, range(start, stop), is_last, is_layerwise, is_late)
            start, delay_s = stop, delay_s + clock.jitter(LAYER_S)
        if is_late and self.flaw != "stuck":
            clock.after(delay_s, self.call, self._set_first_token)

    def _send(
        self, rank: RankRequest, tokens: range, is_last: bool, is_layerwise: bool, is_late: bool
    ) -> None:
        event, layers = StreamEvent(), range(self.layers)

        def compute(some: range) -> None:
            cells = self.cells(rank, tokens, some)
            rank.compute(cells, self.item.content)
            rank.addresses += cells
            event.done = some.stop

        if is_layerwise:
            for layer in layers:
                rank.on_stream(compute, range(layer, layer + 1))
        else:
            compute(layers)
        token = (LATER if is_late else _first_token(self.item.content)) if is_last else None
        memory = self.memory(rank, tokens.stop)
        rank.signal("send", KVChunk(tokens.stop, is_last, memory, event if is_layerwise else None, token))
        if is_last:
            rank.handed_over_s = self.clock.now

    def _set_first_token(self, rank: RankRequest) -> None:
        rank.signal("first_token", _first_token(self.item.content))


class KVReceive(_KVRequest):
    _prefix = 0

    def create(self, rank: RankRequest) -> KVRecvRequest:
        return KVRecvRequest(
            rank.process.manager, self.id, self.info(self.item), self.routed.fingerprint, rank
        )

    def hand_over(self) -> None:
        self._prefix = self.clock.random.randint(0, self.tokens) if self.clock.chance(0.3) else 0
        self.call(self._receive, self._prefix, self.flaw == "stuck" or self.clock.chance(0.2))

    def is_in_place(self, rank: RankRequest, content: int) -> bool:
        return rank.holds(self.cells(rank, range(self._prefix, self.tokens)), content)

    def check(self, rank: RankRequest, event: RemotePrefillDone) -> None:
        def holds(content: int) -> bool:
            return event.first_token == rank.token == _first_token(content) and self.is_in_place(
                rank, content
            )

        self.match(rank, self.item, holds)

    def _receive(self, rank: RankRequest, prefix: int, is_busy: bool) -> None:
        """The prefix and the rest of the last page stay the host's."""
        rank.addresses += self.cells(rank, range(prefix, self.tokens))
        wanted = RecvRange(self.memory(rank, self.tokens), self.tokens, prefix, self.tokens)
        rank.signal("receive", DstPages(wanted, rank.lend(is_busy), self.item.content % 3))
        rank.handed_over_s = self.clock.now
