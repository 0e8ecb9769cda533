"""What executors and managers share: one endpoint over the host's pool, and the first token's slots."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs

from pdfsm import Config, FirstToken, KVReceiver, KVSender, MetadataBuffers
from pdfsm.hosts.tokenspeed._cache import describe
from pdfsm.hosts.tokenspeed._event_loop import EventLoop
from pdfsm.hosts.tokenspeed._records import KVArgs, KVManagerArgs
from pdfsm.hosts.tokenspeed._settings import endpoint_config

EndpointT = TypeVar("EndpointT", KVSender, KVReceiver)
NO_TOKEN = -1


class Link(Generic[EndpointT]):
    def __init__(
        self,
        kind: type[EndpointT],
        args: KVManagerArgs,
        kv_args: KVArgs,
        gloo_group: Any,
        page_size: int | None,
        config: Config | None,
        metadata: MetadataBuffers | None,
    ) -> None:
        if gloo_group is None and args.world_size > args.dp_size:
            raise ValueError(
                f"world_size {args.world_size} and dp_size {args.dp_size} mean tensor parallelism, "
                "which needs the ranks' gloo_group"
            )
        self.args, self.kv_args, self.metadata = args, kv_args, metadata
        self._pool = describe(args, kv_args, page_size, 1 if gloo_group is None else gloo_group.size())
        config = endpoint_config(config, args, kv_args, sends=kind is KVSender)
        if metadata is not None:
            config = attrs.evolve(config, max_top_logprobs=metadata.max_top_logprobs_num)
        self._loop = EventLoop()
        self._identity = identity = self._loop.identity(args, kv_args) if config.model_id is None else None
        if identity is not None:
            config = attrs.evolve(config, model_id=identity.kv_id)
            identity.listeners.append(lambda is_stale: self._set_model_id(identity.kv_id, is_stale))
        self.endpoint: EndpointT = kind(self._pool.cache, config, gloo_group)

    def _follow_weights(self) -> None:
        if self._identity is not None:
            self._identity.refresh()

    def _set_model_id(self, model_id: str, is_stale: bool) -> None:
        self.endpoint.set_model_id(model_id)

    @contextlib.contextmanager
    def _failing_alone(self, request_id: str) -> Iterator[None]:
        """The host's loop catches nothing, so a request that pdfsm refuses must not raise into it."""
        try:
            yield
        except ValueError as error:
            self.endpoint.abort(request_id, str(error))

    def _read_token(
        self, slot: int | None, token: int, candidates: Sequence[int] | None
    ) -> FirstToken | None:
        """The slot adds logprobs and cached tokens, unless it still describes another token."""
        if operator.index(token) == NO_TOKEN:
            return None
        first = FirstToken(token)
        if self.metadata is not None and slot is not None:
            stored = self.metadata.read([slot])[0]
            first = stored if stored.id == first.id else first
        return attrs.evolve(first, spec_candidates=() if candidates is None else candidates)

    def _check_slot(self, slot: int | None) -> None:
        if self.metadata is not None and slot is not None and not 0 <= slot < self.metadata.size:
            raise ValueError(f"slot {slot} is outside MetadataBuffers of size {self.metadata.size}")

    def _write_token(self, slot: int | None, token: FirstToken | None) -> None:
        if self.metadata is None or slot is None:
            return
        if token is None:
            self.metadata.clear([slot])
        else:
            self.metadata.write([slot], [token])
