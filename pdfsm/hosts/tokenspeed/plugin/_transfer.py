"""What prefill and decode share: one endpoint beneath TokenSpeed's event loop, and each request's ending."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs
import prometheus_client
import torch
from tokenspeed_scheduler import PD

from pdfsm import Bootstrapped, Config, Event, Failed, FailureReason, KVReceiver, KVSender, UserEvent
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.hooks import caller_with, wrap
from pdfsm.engine.identity import STALE
from pdfsm.engine.metrics import Metrics
from pdfsm.engine.outcomes import CANCELLED, Tally, cause, was_aborted_with
from pdfsm.engine.settings import layer_interval
from pdfsm.hosts.tokenspeed.plugin._arena import Arena, Blocks, blocks_of
from pdfsm.hosts.tokenspeed.plugin._identity import identity_of
from pdfsm.hosts.tokenspeed.plugin._settings import ENGINE, config_of, gloo_group
from pdfsm.hosts.tokenspeed.plugin._stages import Stages
from pdfsm.hosts.tokenspeed.plugin._stopping import Stopping

_log = logging.getLogger("tokenspeed.pdfsm")


@attrs.define
class Request:
    info: Any
    """TokenSpeed's `BootstrapInfo`, as the client gave it."""
    fingerprint: bytes | None = None
    is_begun: bool = False
    is_stale: bool = False
    since_s: float | None = None
    """When its pages were ready, or allocated."""


_EndpointT = TypeVar("_EndpointT", bound=KVSender | KVReceiver)
_RequestT = TypeVar("_RequestT", bound=Request)


def may_use_device() -> contextlib.AbstractContextManager[None]:
    """TokenSpeed forbids its loop's thread any work on the GPU. pdfsm launches copies in whoever calls it."""
    guard: contextlib.AbstractContextManager[None] = torch._C._DisableTorchDispatch()
    return guard


class Transfer(Generic[_EndpointT, _RequestT]):
    """The loop's thread registers and polls, and the forward thread passes the pages.

    A mistake in one request fails that request, and never raises into the loop.
    """

    endpoint: _EndpointT
    _REQUEST: Callable[[Any], _RequestT]

    def __init__(self, options: Any, executor: Any, fields_by_step: Sequence[Sequence[str]]) -> None:
        mapping, self.options, self._executor = options.mapping, options, executor
        self._loop = loop = caller_with("server_args", "shutdown_event", "_submit_scheduler_requests")
        self._requests: dict[str, _RequestT] = {}
        self._refused: list[Event] = []
        self._just_failed = collections.Counter[str]()
        self._lock, self.resources = threading.Lock(), contextlib.ExitStack()
        self._arena = Arena(executor, fields_by_step, mapping.attn.tp_rank, mapping.attn.tp_size)
        given = options.disaggregation_layerwise_interval
        interval = given if given > 1 else layer_interval(self._arena.steps)
        self.config = config_of(options, layer_interval=interval)
        self.identity = identity_of(executor.model_runner) if self.config.model_id is None else None
        if self.identity is not None:
            self.identity.listeners.append(self._note_identity)
            self.config = attrs.evolve(self.config, model_id=self.identity.kv_id)
        self.group = gloo_group(mapping.attn.tp_group)
        self.endpoint = self._open(self.config)
        self.resources.callback(self.endpoint.close)
        self._stages = Stages(gloo_group(mapping.pp_group), self.endpoint.abort) if mapping.has_pp else None
        self._stopping = Stopping(gloo_group(mapping.world_group), self.endpoint)
        self._tally = Tally(mapping.attn.tp_rank == 0 and self.config.pp_rank == 0)
        self._observe = _metrics().observer(self.config.dp_rank)
        wrap(loop, "_submit_scheduler_requests", self._submit)
        wrap(loop, "_request_abort_or_mark", self._cancel)
        wrap(loop, "_shutdown_complete", lambda asked: self._stopping.is_due(asked(), self._in_flight()))
        _log.info("pdfsm moves the KV cache, with transport=%r", self.config.transport)

    # What TokenSpeed calls.

    def register(self, request_id: str, bootstrap_info: Any) -> None:
        """It begins once the scheduler has the request, since a pause may hold that back for new weights."""
        with self._exclusively():
            self._requests[request_id] = self._REQUEST(bootstrap_info)
            if self._state(request_id).to_abort:  # Its abort came first.
                self._stop(request_id, CANCELLED)

    def generate_events(self) -> list[Any]:
        with self._exclusively():
            events, self._refused = [*self._refused, *self.endpoint.poll()], []
            if self.group is not None and self._requests:
                events += self.endpoint.poll()  # The first tells the other ranks that there is news.
            events = [each for each in events if not isinstance(each, UserEvent)]
            for event in events:
                self._check_health(event)
            if self._stages is not None and self._requests:
                events = self._stages.agree(events)
            translated = [each for event in events for each in self._translate(event)]
            self._observe(self._tally.take(self.endpoint))
            return translated

    def close(self) -> None:
        with self._exclusively():
            self.resources.close()

    # For the two sides.

    def _open(self, config: Config) -> _EndpointT:
        raise NotImplementedError

    def _enter(self, request_id: str, request: _RequestT) -> None:
        """Registers with the endpoint. Raises `ValueError`."""
        raise NotImplementedError

    def _end(self, event: Event, request: _RequestT) -> list[Any]:
        """The scheduler's events for a final one."""
        raise NotImplementedError

    def _review(self, event: Event, request: _RequestT) -> Event | None:
        """The ending that counts, or None if the request goes on."""
        return event

    def _in_flight(self) -> int:
        return len(self._requests)

    def _state(self, request_id: str) -> Any:
        return self._loop.output_processor.rid_to_state.get(request_id)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock, may_use_device():
            if self.identity is not None:  # The weights may have changed since the last call.
                self.identity.set_version(str(self.options.weight_version))
            yield

    @contextlib.contextmanager
    def _failing_alone(self, request_id: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.endpoint.abort(request_id, str(error))

    def _rows(self, op: Any) -> Iterator[tuple[int, str, _RequestT, Blocks]]:
        for row, (request_id, blocks) in enumerate(zip(op.request_ids, blocks_of(op), strict=True)):
            if request_id in self._requests and request_id not in self._just_failed:
                yield row, request_id, self._requests[request_id], blocks

    def _stop(self, request_id: str, detail: str) -> None:
        """It registers first, so that the other side hears of it."""
        self._begin(request_id)
        self.endpoint.abort(request_id, detail)

    def _fail(self, event: Failed) -> Any:
        """Left to itself, TokenSpeed names no cause, and tells no client whose one token is sampled."""
        request_id = event.request_id
        if (state := self._state(request_id)) is not None and not state.to_abort:
            text = f"the KV transfer failed ({event.reason.name}): {cause(event)}"
            state.set_finish_with_abort(text, notify_client=True)
        # An op that is still queued names pages that are freed now, and the id may soon be another request's.
        self._just_failed[request_id] += 1
        self._executor.forward_thread.submit(functools.partial(self._note_ops_passed, request_id))
        return PD.FailedEvent(request_id)

    # Hooks in the loop.

    def _submit(self, submit: Callable[[Any], None], specs: Sequence[Any]) -> None:
        submit(specs)
        with self._exclusively():
            for spec in specs:
                self._begin(spec.request_id)

    def _cancel(self, mark: Callable[..., None], request_id: str, *args: Any, **kwargs: Any) -> None:
        mark(request_id, *args, **kwargs)
        with self._exclusively():
            self._stop(request_id, CANCELLED)

    def _begin(self, request_id: str) -> None:
        if (request := self._requests.get(request_id)) is None or request.is_begun:
            return
        request.is_begun = True
        if (state := self._state(request_id)) is not None:
            # The other ids hold each image's hash, which a decode without a vision tower does not get.
            request.fingerprint = fingerprint(state.prompt_input_ids_unpadded)
        self._try_to_enter(request_id, request)

    def _try_to_enter(self, request_id: str, request: _RequestT) -> None:
        try:
            self._enter(request_id, request)
        except ValueError as error:  # The id and the address are the client's, so every rank refuses.
            self._refused.append(Failed(request_id, FailureReason.REQUEST_MISMATCH, str(error)))

    def _translate(self, event: Event) -> list[Any]:
        request_id = event.request_id
        if isinstance(event, Bootstrapped):
            return self._bootstrapped(request_id)
        request = self._requests[request_id]
        if (ending := self._review(event, request)) is None:
            return []
        del self._requests[request_id]
        self._tally.add(
            self.endpoint, ending, request_id, request.since_s, not was_aborted_with(ending, CANCELLED)
        )
        return self._end(ending, request)

    def _bootstrapped(self, request_id: str) -> list[Any]:
        return [PD.BootstrappedEvent(request_id)]

    def _note_ops_passed(self, request_id: str) -> None:
        with self._lock:
            self._just_failed -= collections.Counter([request_id])

    def _note_identity(self, is_stale: bool) -> None:
        assert self.identity is not None
        self.endpoint.set_model_id(self.identity.kv_id)
        for request_id, request in self._requests.items():
            if is_stale and request.is_begun:
                request.is_stale = True
                self.endpoint.abort(request_id, STALE)

    def _check_health(self, event: Event) -> None:
        """A scheduler that raises is restarted. One that went on would reuse unsafe pages, or fail all."""
        if isinstance(event, Failed):
            is_unsafe = event.reason is FailureReason.FENCE_FAILED and isinstance(self.endpoint, KVReceiver)
            if is_unsafe or self.endpoint.error:
                raise RuntimeError(f"pdfsm cannot go on: {event.detail}")


@functools.cache
def _metrics() -> Metrics:
    """With `--enable-metrics`, TokenSpeed serves what any of its processes counts, whatever the registry."""
    kinds = prometheus_client.Counter, prometheus_client.Histogram, prometheus_client.Gauge
    counter, histogram, gauge = (functools.partial(each, registry=None) for each in kinds)
    return Metrics(ENGINE, counter, histogram, gauge, ["dp_rank"])
