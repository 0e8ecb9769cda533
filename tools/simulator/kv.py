"""When a KV request's host makes its calls, on the prefill side and on the decode side."""

from __future__ import annotations

from pdfsm._events import LATER
from pdfsm.check.fake.host import ALL_LAYERS, Stream, first_token
from pdfsm.check.fake.places import Pages
from tools.simulator.requests import LAYER_S, GroupRequest, RankRequest


class _KVRequest(GroupRequest):
    @property
    def tokens(self) -> int:
        return self.item.size if self.flaw != "mismatch" else self.item.size - 1 or 2

    @property
    def page_count(self) -> int:
        return -(-self.tokens // self.host.instance.page_size)

    def place(self, rank: RankRequest) -> None:
        rank.live.places = (Pages(rank.process.pool, tuple(self.pages), self.tokens),)


class KVSend(_KVRequest):
    def register(self, rank: RankRequest) -> None:
        rank.live.register_send(self.item.room, self.routed.fingerprint, self.routed.places)

    def hand_over(self) -> None:
        clock, start, delay_s = self.clock, 0, 0.0
        stops = sorted(clock.random.choices(range(self.tokens + 1), k=clock.random.choice((0, 0, 1, 2))))
        way = clock.random.choice(("computed", "computed", "layerwise", "layerwise", "at once"))
        is_late = self.flaw == "stuck" or clock.chance(0.3)
        for index, stop in enumerate([*stops, self.tokens]):
            clock.after(delay_s, self.call, self._send, range(start, stop), index == len(stops), way, is_late)
            start, delay_s = stop, delay_s + clock.jitter(LAYER_S)
        if is_late and self.flaw != "stuck":
            clock.after(delay_s, self.call, self._set_first_token)

    def _send(self, rank: RankRequest, tokens: range, is_last: bool, way: str, is_late: bool) -> None:
        self.place(rank)
        stream, layers = Stream(self.id, tokens, way == "layerwise"), len(rank.process.pool.layers)
        if way == "computed":
            rank.live.advance(stream)
        else:
            for done in range(1, layers + 1) if stream.is_layerwise else [ALL_LAYERS]:
                rank.on_stream(stream, done)
        rank.live.send(
            stream, is_last, (LATER if is_late else first_token(self.item.content)) if is_last else None
        )
        if is_last:
            rank.handed_over_s = self.clock.now

    def _set_first_token(self, rank: RankRequest) -> None:
        rank.live.signal("first_token", first_token(self.item.content))


class KVReceive(_KVRequest):
    def register(self, rank: RankRequest) -> None:
        rank.live.register_receive(self.info(self.item), self.routed.fingerprint)

    def hand_over(self) -> None:
        prefix = self.clock.random.randint(0, self.tokens) if self.clock.chance(0.3) else 0
        self.call(self._receive, prefix, self.flaw == "stuck" or self.clock.chance(0.2))

    def _receive(self, rank: RankRequest, prefix: int, is_busy: bool) -> None:
        """The prefix and the rest of the last page stay the host's."""
        self.place(rank)
        rank.live.receive(rank.device_work(range(prefix, self.tokens), is_busy), self.item.content % 3)
        rank.handed_over_s = self.clock.now
