"""The classes behind `get_kv_class`: a server, managers, and a handle per request."""

from __future__ import annotations

import itertools
import urllib.parse
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import numpy as np
import torch.distributed as dist

import pdfsm
from pdfsm import BootstrapServer, Config, KVReceiver, KVSender, MetadataBuffers, OwnedPages
from pdfsm.engine.settings import read_config
from pdfsm.hosts.status import StatusHandles
from pdfsm.hosts.tokenspeed._link import NO_TOKEN, Link
from pdfsm.hosts.tokenspeed._records import (
    DisaggregationMode,
    KVArgs,
    KVClassType,
    KVManagerArgs,
    KVTransferError,
    PageTransferMetadata,
    TransferBackend,
    TransferPoll,
)


class KVBootstrapServer(BootstrapServer):
    def __init__(self, port: int, *, config: Config | None = None) -> None:
        super().__init__(attrs.evolve(config or read_config(), port=port))


class KVManager(Link[Any]):
    """With tensor parallelism, all ranks make and poll their handles in the same order."""

    def __init__(
        self,
        args: KVManagerArgs,
        kv_args: KVArgs,
        disaggregation_mode: DisaggregationMode | str,
        *,
        gloo_group: Any = None,
        config: Config | None = None,
        metadata: MetadataBuffers | None = None,
    ) -> None:
        if disaggregation_mode not in ("prefill", "decode"):
            raise ValueError(f"a KV manager's mode is prefill or decode, not {disaggregation_mode}")
        self.disaggregation_mode = DisaggregationMode(disaggregation_mode)
        self._numbers = itertools.count()
        kind = KVSender if disaggregation_mode == "prefill" else KVReceiver
        group = _neighbours(args) if gloo_group is None else gloo_group
        super().__init__(kind, args, kv_args, group, kv_args.page_size, config, metadata)
        self._handles = StatusHandles(self.endpoint)

    def close(self) -> None:
        self._handles.deal(self.endpoint.close())


class KVManagerPrefill(KVManager):
    def __init__(self, args: KVManagerArgs, kv_args: KVArgs, **options: Any) -> None:
        super().__init__(args, kv_args, DisaggregationMode.PREFILL, **options)


class KVManagerDecode(KVManager):
    def __init__(self, args: KVManagerArgs, kv_args: KVArgs, **options: Any) -> None:
        super().__init__(args, kv_args, DisaggregationMode.DECODE, **options)


def _neighbours(args: KVManagerArgs) -> Any:
    """TokenSpeed gives a manager no group. Its attention ranks are consecutive."""
    ranks = args.world_size // args.dp_size
    if ranks == 1 or not dist.is_initialized():
        return None
    first = dist.get_rank() - args.attn_tp_rank
    return dist.new_group(list(range(first, first + ranks)), backend="gloo", use_local_synchronization=True)


class _Handle:
    _MODE: DisaggregationMode

    def __init__(self, mgr: KVManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        if mgr.disaggregation_mode != self._MODE:
            raise ValueError(
                f"{type(self).__name__} needs a {self._MODE} manager, not {mgr.disaggregation_mode}"
            )
        self.kv_mgr, self.bootstrap_addr, self.bootstrap_room = mgr, bootstrap_addr, bootstrap_room
        self._id = f"{bootstrap_room}#{next(mgr._numbers)}"
        self._status, self._reason = TransferPoll.Bootstrapping, "another rank reported a failure"
        mgr._follow_weights()
        self._set_up()
        self._handle = mgr._handles.add(self._id, self._hear)

    def poll(self) -> TransferPoll:
        """The pages are pdfsm's until this gives `Success` or `Failed`."""
        self._handle.poll()
        return self._status

    def clear(self) -> None:
        """An ended request holds nothing. One that is live is aborted: poll it to its end."""
        self.kv_mgr.endpoint.abort(self._id, "its handle was cleared")

    def failure_exception(self) -> NoReturn:
        self.clear()
        raise KVTransferError(self.bootstrap_room, self._reason, self.bootstrap_addr)

    def _set_up(self) -> None:
        raise NotImplementedError

    def _hear(self, event: pdfsm.Event) -> None:
        if isinstance(event, pdfsm.Failed):
            self._status, self._reason = TransferPoll.Failed, event.detail
        elif not isinstance(event, pdfsm.UserEvent):
            is_final = not isinstance(event, pdfsm.Bootstrapped)
            self._status = TransferPoll.Success if is_final else TransferPoll.Bootstrapped

    def _tokens(self, pages: int) -> int:
        return pages * (self.kv_mgr.kv_args.page_size or 1)


class KVSenderHandle(_Handle):
    """Its pages, chunk after chunk, fill those that the receiver named. The two counts must be equal."""

    _MODE = DisaggregationMode.PREFILL

    def _set_up(self) -> None:
        self._owned = OwnedPages(np.empty(0, bool), np.empty(0, np.int64))
        self.kv_mgr.endpoint.register(self._id, self.bootstrap_room)

    def send(
        self,
        kv_indices: Any,
        aux_index: int | None,
        is_last: bool,
        mla_l1_5_args: PageTransferMetadata | None = None,
        bootstrap_token: int = NO_TOKEN,
        spec_candidate_ids: Sequence[int] | None = None,
        mamba_indices: Any = None,
    ) -> None:
        manager, chunk = self.kv_mgr, _ownership(kv_indices, mla_l1_5_args)
        is_spread = manager.args.enable_mla_l1_5_cache
        if not is_spread and not chunk.mask.all():
            raise ValueError("a sender that owns only some pages needs enable_mla_l1_5_cache")
        owned = OwnedPages(np.append(self._owned.mask, chunk.mask), np.append(self._owned.pages, chunk.pages))
        tables = manager._pool.tables(owned if is_spread else owned.pages, mamba_indices)
        token = manager._read_token(aux_index, bootstrap_token, spec_candidate_ids) if is_last else None
        manager.endpoint.send(
            self._id, tables, self._tokens(len(owned.mask)), last=is_last, first_token=token
        )
        self._owned = owned


class KVReceiverHandle(_Handle):
    """After `Success`, `first_token` has what the sender gave with its last chunk."""

    _MODE = DisaggregationMode.DECODE

    def _set_up(self) -> None:
        self.first_token: pdfsm.FirstToken | None = None
        self._slot: int | None = None
        address = urllib.parse.urlsplit(f"//{self.bootstrap_addr}")
        if not address.hostname or not address.port:
            raise ValueError(f"bootstrap_addr must be host:port, not {self.bootstrap_addr!r}")
        self.kv_mgr.endpoint.register(
            self._id, pdfsm.BootstrapInfo(address.hostname, address.port, self.bootstrap_room)
        )

    def prefill(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        decode_prefix_len: int | None = 0,
        mla_l1_5_args: PageTransferMetadata | None = None,
        mamba_indices: Any = None,
    ) -> None:
        """`kv_indices` are the pages after the prefix, as are those that the sender is given."""
        manager, owned = self.kv_mgr, _ownership(kv_indices, mla_l1_5_args)
        if (decode_prefix_len or 0) % self._tokens(1):
            raise ValueError(f"decode_prefix_len {decode_prefix_len} ends inside a page of {self._tokens(1)}")
        manager._check_slot(aux_index)
        tables = manager._pool.tables(owned.pages if mla_l1_5_args is None else owned, mamba_indices)
        manager.endpoint.receive(self._id, tables, self._tokens(len(owned.mask)))
        self._slot = aux_index

    def _hear(self, event: pdfsm.Event) -> None:
        if isinstance(event, pdfsm.RemotePrefillDone):
            self.first_token = event.first_token
            self.kv_mgr._write_token(self._slot, event.first_token)
        super()._hear(event)


def _ownership(kv_indices: Any, metadata: PageTransferMetadata | None) -> OwnedPages:
    pages = _array(kv_indices, np.int64)
    if metadata is None:
        return OwnedPages(np.ones(len(pages), bool), pages)
    mask, local = _array(metadata.page_transfer_mask, np.bool_), metadata.page_local_indices
    if local is None and len(mask) != len(pages):
        raise ValueError(f"page_transfer_mask has {len(mask)} entries for {len(pages)} pages")
    return OwnedPages(mask, pages[mask] if local is None else _array(local, np.int64))


def _array(values: Any, dtype: type[np.generic]) -> np.ndarray[Any, Any]:
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    return array if len(array) else array.astype(dtype)


_SHARED: dict[KVClassType, type] = {
    KVClassType.SENDER: KVSenderHandle,
    KVClassType.RECEIVER: KVReceiverHandle,
    KVClassType.BOOTSTRAP_SERVER: KVBootstrapServer,
}
_CLASSES: dict[TransferBackend, dict[KVClassType, type]] = {
    TransferBackend.MOONCAKE: _SHARED
    | {KVClassType.MANAGER_PREFILL: KVManagerPrefill, KVClassType.MANAGER_DECODE: KVManagerDecode},
    TransferBackend.MOONCAKE_ASYNC: _SHARED | {KVClassType.MANAGER: KVManager},
}


def get_kv_class(transfer_backend: TransferBackend | str, class_type: KVClassType) -> type | None:
    return _CLASSES[TransferBackend(transfer_backend)].get(class_type)
