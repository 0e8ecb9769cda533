"""When an embedding request's host makes its calls, on the encode side and on the prefill side."""

from __future__ import annotations

from collections.abc import Sequence

from pdfsm.check.fake.places import Rows
from tools.simulator.requests import LAYER_S, GroupRequest, RankRequest
from tools.simulator.scenario import Item


class _EmbeddingRequest(GroupRequest):
    def allocate(self, item: Item) -> Rows:
        widths = (self.scenario.width, 1)[: 1 + item.deepstack]
        return Rows(item.content, item.size + (self.flaw == "mismatch"), self.scenario.cell_bytes, widths)


class EmbeddingSend(_EmbeddingRequest):
    def register(self, rank: RankRequest) -> None:
        rank.live.register_send(self.item.room, self.routed.fingerprint)

    def hand_over(self) -> None:
        self.clock.after(self.clock.jitter(LAYER_S), self.call, self._send, self.clock.chance(0.4))

    def _send(self, rank: RankRequest, is_busy: bool) -> None:
        rank.live.places = (rows := self.allocate(self.item),)
        rank.live.send(rank.device_work(range(rows.size), is_busy or self.flaw == "stuck"), is_last=True)
        rank.handed_over_s = self.clock.now


class EmbeddingReceive(_EmbeddingRequest):
    @property
    def items(self) -> Sequence[Item]:
        return self.routed.items

    def register(self, rank: RankRequest) -> None:
        rank.live.places = places = [self.allocate(item) for item in self.items]
        is_busy = self.flaw == "stuck" or self.clock.chance(0.2)
        stream = rank.device_work(range(max(each.size for each in places)), is_busy)
        gathers = rank.scheduler.gathers if self.host.instance.shard_rows and len(self.ranks) > 1 else None
        rank.live.register_items(
            [self.info(item) for item in self.items], self.routed.fingerprint, stream, gathers
        )
        rank.handed_over_s = self.clock.now
