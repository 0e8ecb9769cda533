"""`EmbeddingSender` and `EmbeddingReceiver`."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from pdfsm._config import Config
from pdfsm._events import MAX_ROOM, BootstrapInfo, integer
from pdfsm.embedding.allocator import Allocator
from pdfsm.kernels import ready_event
from pdfsm.kernels.raw_memory import indexed
from pdfsm.layout.buffers import MAX_TOKENS
from pdfsm.protocol.link.rows import Shape
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest, Wanted
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.send.embedding import EmbeddingSendRequest, Tensors
from pdfsm.protocol.send.manager import SendManager
from pdfsm.runtime.endpoint import Endpoint, format_fingerprint
from pdfsm.runtime.network import Bridge
from pdfsm.runtime.startup import LocalBuffers

MAX_ITEMS = 4096
MAX_ITEM_BYTES = 64 << 30


@attrs.frozen
class EmbeddingItem:
    """One image, video or clip of a request: where its encoder is, and the shape to expect."""

    info: BootstrapInfo
    rows: int
    hidden: int
    dtype: torch.dtype
    deepstack_width: int = 0

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.info, BootstrapInfo) or not isinstance(self.dtype, torch.dtype):
            raise ValueError(
                f"an item needs a pdfsm.BootstrapInfo and a torch.dtype, not {self.info!r} and {self.dtype!r}"
            )
        for name, least in (("rows", 1), ("hidden", 1), ("deepstack_width", 0)):
            object.__setattr__(self, name, integer(name, getattr(self, name), least, MAX_TOKENS))
        if self.rows * (self.hidden + self.deepstack_width) * self.dtype.itemsize > MAX_ITEM_BYTES:
            raise ValueError(
                f"an item of {self.rows} rows of {self.hidden} exceeds the limit of {MAX_ITEM_BYTES} bytes"
            )


class EmbeddingSender(Endpoint[SendManager, EmbeddingSendRequest]):
    """One encoder rank's end: a request per item. Its events are `Bootstrapped`, `Succeeded` and `Failed`."""

    _MANAGER, _PAYLOAD = SendManager, "embedding"

    def __init__(
        self, config: Config | None = None, group: Any = None, *, device: torch.device | str = "cpu"
    ) -> None:
        self._device = device
        super().__init__(config, group)

    @property
    def port(self) -> int:
        """Where receivers find this sender's bootstrap server."""
        return self._bootstrap_port()

    def register(self, request_id: str, room: int, *, fingerprint: str | bytes | int | None = None) -> None:
        self._check_new(request_id)
        room = integer("room", room, 0, MAX_ROOM)
        self._admit(EmbeddingSendRequest(self._manager, request_id, room, format_fingerprint(fingerprint)))

    def send(self, request_id: str, tensor: torch.Tensor, deepstack: torch.Tensor | None = None) -> None:
        """Hands over `[rows, hidden]` values. They must stay as they are until the final event."""
        if (request := self._live.get(request_id)) is None:
            return
        if request_id in self._handed:
            raise ValueError(f"request {request_id!r} has been sent: call send once")
        given = [tensor] if deepstack is None else [tensor, deepstack]
        for each in given:
            if (
                not isinstance(each, torch.Tensor)
                or each.dim() != 2
                or not each.numel()
                or max(each.shape) > MAX_TOKENS
            ):
                found = (
                    f"shape {tuple(each.shape)}" if isinstance(each, torch.Tensor) else type(each).__name__
                )
                raise ValueError(
                    f"an embedding is a tensor of 1 to {MAX_TOKENS} rows and columns, not {found}"
                )
        if (len(given[-1]), given[-1].dtype) != (len(tensor), tensor.dtype):
            raise ValueError(
                f"the deepstack has {len(given[-1])} rows of {given[-1].dtype}, "
                f"and the embedding {len(tensor)} of {tensor.dtype}"
            )
        device = self._local.device
        kept = [each.detach().to(device).contiguous() for each in given]
        shape = _shape(
            len(tensor), tensor.shape[1], tensor.dtype, 0 if deepstack is None else deepstack.shape[1]
        )
        memory = shape.memory([each.data_ptr() for each in kept], kept)
        tensors = Tensors(shape.rows, True, memory, ready_event.record(device), shape=shape)
        self._hand_over(request, "send", tensors, last=True)

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        return LocalBuffers(_device(self._device), bridge=_bridge)


class EmbeddingReceiver(Endpoint[RecvManager, EmbeddingRecvRequest]):
    """One prefill rank's end. Its events are `Bootstrapped`, `EmbeddingsReady` and `Failed`.

    With `shard_rows`, each rank gets only its share of the rows, and the group exchanges them in `poll()`.
    """

    _MANAGER, _PAYLOAD = RecvManager, "embedding"

    def __init__(
        self,
        config: Config | None = None,
        group: Any = None,
        *,
        device: torch.device | str = "cpu",
        shard_rows: bool = False,
    ) -> None:
        self._device, self._shard_rows = device, bool(shard_rows)
        self._gathers: list[EmbeddingRecvRequest] = []
        super().__init__(config, group)
        self._allocator = Allocator(self._local.device, self.config.staging_bytes)

    def register(
        self, request_id: str, items: Iterable[EmbeddingItem], *, fingerprint: str | bytes | int | None = None
    ) -> None:
        self._check_new(request_id)
        items = list(items) if isinstance(items, Iterable) else []
        if not 0 < len(items) <= MAX_ITEMS or not all(isinstance(item, EmbeddingItem) for item in items):
            raise ValueError(f"items must be a list of 1 to {MAX_ITEMS} pdfsm.EmbeddingItem")
        if len({item.info for item in items}) < len(items):
            raise ValueError(f"two items of request {request_id!r} share a room")
        mark, wanted = format_fingerprint(fingerprint), [self._allocate(item) for item in items]
        gathers = self._gathers if self._shard_rows and self._group.size > 1 else None
        # torch may hand out memory that queued work still uses.
        ready = ready_event.record(self._local.device)
        self._admit(EmbeddingRecvRequest(self._manager, request_id, wanted, ready, gathers, mark))

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        return LocalBuffers(_device(self._device), options=self._shard_rows, bridge=_bridge)

    def _allocate(self, item: EmbeddingItem) -> Wanted:
        shape = _shape(item.rows, item.hidden, item.dtype, item.deepstack_width)
        widths = filter(None, (item.hidden, item.deepstack_width))
        tensors = [self._allocator.empty(item.rows, width, item.dtype) for width in widths]
        memory = shape.memory([each.data_ptr() for each in tensors], tensors)
        return Wanted(item.info, shape, memory, tensors[0], tensors[1] if item.deepstack_width else None)

    def _after_agreement(self) -> None:
        requests, ranks = self._gathers[:], self._group.size
        self._gathers.clear()
        shares: list[tuple[torch.Tensor, int]] = []
        for wanted in (each for request in requests for each in request.wanted):
            for rank in range(min(ranks, wanted.shape.rows)):
                shard = wanted.shape.shard(rank, ranks)
                shares += [
                    (each.narrow(0, shard.row_start, shard.rows), rank)
                    for each in (wanted.embedding, wanted.deepstack)
                    if each is not None
                ]
        self._group.broadcast(shares)
        for request in requests:
            self._hand_over(request, "gathered", ready_event.record(self._local.device))


def _bridge(*arguments: object) -> Bridge:
    """TokenSpeed's peers need no adapter on this side. What speaks for them is loaded when one appears."""
    bridge: Bridge = pkgutil.resolve_name("pdfsm.hosts.tokenspeed._bridge:bridge_for")(*arguments)
    return bridge


def _shape(rows: int, hidden: int, dtype: torch.dtype, deepstack_width: int) -> Shape:
    return Shape(rows, hidden, str(dtype), dtype.itemsize, deepstack_width)


def _device(device: torch.device | str) -> torch.device:
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, not {device!r}")
    if str(device).startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but this torch sees no CUDA device")
    return indexed(device) if str(device).startswith("cuda") else torch.device("cpu")
