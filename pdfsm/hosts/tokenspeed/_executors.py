"""The two executors: ops in, the scheduler's own events out."""

from __future__ import annotations

import collections
import contextlib
import importlib
import logging
import random
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch

import pdfsm
from pdfsm import Config, ForwardStep, KVReceiver, KVSender, MetadataBuffers, StepCounter
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.identity import STALE
from pdfsm.engine.settings import integer
from pdfsm.hosts.tokenspeed import _ops
from pdfsm.hosts.tokenspeed._link import NO_TOKEN, EndpointT, Link
from pdfsm.hosts.tokenspeed._records import BootstrapInfo, KVArgs, KVManagerArgs, TransferBackend
from pdfsm.hosts.tokenspeed._settings import failure_probability

MAX_UNCOLLECTED = 1024
_log = logging.getLogger("pdfsm.hosts.tokenspeed")


@attrs.define
class _Notes:
    """What one call of the host leaves for a later one."""

    announced: bool = False
    handed_over: bool = False
    is_stale: bool = False
    pool_slot: int | None = None
    token: pdfsm.FirstToken | None = None
    checkpoint_slot: int | None = None
    checkpoint: Sequence[torch.Tensor] = ()


class _Executor(Link[EndpointT]):
    _KIND: ClassVar[Any]

    def __init__(
        self,
        backend: TransferBackend | str,
        args: KVManagerArgs,
        kv_args: KVArgs,
        gloo_group: Any,
        page_size: int,
        *,
        config: Config | None = None,
        metadata: MetadataBuffers | None = None,
    ) -> None:
        self.transfer_backend = TransferBackend(backend)
        self.page_size = integer("page_size", page_size, 1, 1 << 31)
        scheduler = importlib.import_module("tokenspeed_scheduler")
        self._pd = scheduler.PD
        self._is_old: bool = not hasattr(getattr(scheduler, "ExecutionPlan", None), "remote_prefill")
        self._notes: dict[str, _Notes] = {}
        self._refused: list[pdfsm.Event] = []
        self._failures: collections.OrderedDict[str, pdfsm.Failed] = collections.OrderedDict()
        self._candidates: collections.OrderedDict[str, tuple[int, list[int]]] = collections.OrderedDict()
        self._set_up()
        super().__init__(self._KIND, args, kv_args, gloo_group, self.page_size, config, metadata)

    def register(
        self, request_id: str, bootstrap_info: BootstrapInfo, *, tokens: Sequence[int] | None = None
    ) -> None:
        """Submit the request to the scheduler before the next `generate_events`.

        `tokens` is the prompt, for a host other than TokenSpeed's own event loop.
        """
        self._follow_weights()
        if request_id in self._notes:
            raise ValueError(f"request {request_id!r} is live: register it again only after its final event")
        self._notes[request_id] = _Notes()
        self._failures.pop(request_id, None)
        self._candidates.pop(request_id, None)
        try:
            if bootstrap_info is None:
                raise ValueError("it has no bootstrap information")
            mark = self._loop.fingerprint(request_id) if tokens is None else fingerprint(tokens)
            self._register(request_id, bootstrap_info, mark)
        except ValueError as error:  # The id and the address are the client's.
            self._refused.append(pdfsm.Failed(request_id, pdfsm.FailureReason.REQUEST_MISMATCH, str(error)))

    def cancel(self, request_id: str, detail: str = "the client cancelled it") -> bool:
        """Asks the request to fail. If this returns true, keep its pages until its final event."""
        self.endpoint.abort(request_id, detail)
        return request_id in self._notes

    def generate_events(self) -> list[Any]:
        """Every rank of the group must call it equally often."""
        self._follow_weights()
        if self._notes and (probability := failure_probability()):
            for request_id in self._notes:
                if random.random() < probability:
                    self.endpoint.abort(request_id, "DISAGGREGATION_TEST_FAILURE_PROB struck")
        return self._translate(self.endpoint.poll())

    def pop_failure(self, request_id: str) -> pdfsm.Failed | None:
        """The cause behind a `FailedEvent`, once."""
        return self._failures.pop(request_id, None)

    def close(self) -> list[Any]:
        """Tells the peers, and returns the remaining events."""
        return self._translate(self.endpoint.close())

    def _set_up(self) -> None:
        raise NotImplementedError

    def _register(self, request_id: str, info: BootstrapInfo, mark: bytes | None) -> None:
        raise NotImplementedError

    def _set_model_id(self, model_id: str, is_stale: bool) -> None:
        super()._set_model_id(model_id, is_stale)
        for request_id, notes in self._notes.items() if is_stale else ():
            notes.is_stale = True
            self.endpoint.abort(request_id, STALE)

    def _translate(self, polled: list[pdfsm.Event]) -> list[Any]:
        if not polled and not self._refused:
            return []
        for uncollected in (self._failures, self._candidates):
            while len(uncollected) > MAX_UNCOLLECTED:
                uncollected.popitem(last=False)
        polled, self._refused = self._refused + polled, []
        return [each for event in polled if event.request_id in self._notes for each in self._speak(event)]

    def _speak(self, event: pdfsm.Event) -> list[Any]:
        request_id = event.request_id
        if isinstance(event, pdfsm.Bootstrapped):
            self._notes[request_id].announced = True
            return [self._pd.BootstrappedEvent(request_id)]
        if isinstance(event, pdfsm.UserEvent):  # TokenSpeed has no word for it.
            return []
        notes = self._notes.pop(request_id)
        if isinstance(event, pdfsm.RemotePrefillDone) and notes.is_stale:  # It had ended before the abort.
            event = pdfsm.Failed(request_id, pdfsm.FailureReason.MODEL_MISMATCH, STALE)
        if isinstance(event, pdfsm.RemotePrefillDone):
            return self._done(request_id, notes, event.first_token)
        if isinstance(event, pdfsm.Failed):
            return self._failed(event, notes)
        return [self._pd.SucceededEvent(request_id)]

    def _done(self, request_id: str, notes: _Notes, token: pdfsm.FirstToken | None) -> list[Any]:
        if token is None and not self._is_old:
            detail = "prefill sent no first token, and this scheduler cannot decode without one"
            return self._failed(pdfsm.Failed(request_id, pdfsm.FailureReason.REQUEST_MISMATCH, detail), notes)
        self._write_token(notes.pool_slot, token)
        if token is not None and token.spec_candidates and notes.pool_slot is not None:
            self._candidates[request_id] = notes.pool_slot, list(token.spec_candidates)
        return [self._pd.RemotePrefillDoneEvent(request_id, NO_TOKEN if token is None else token.id)]

    def _failed(self, event: pdfsm.Failed, notes: _Notes) -> list[Any]:
        _log.warning("request %r failed (%s): %s", event.request_id, event.reason.value, event.detail)
        self._failures[event.request_id] = event
        # The host answers with Abort, on which an old scheduler raises unless the request has bootstrapped.
        prelude: list[Any] = (
            [self._pd.BootstrappedEvent(event.request_id)] if self._is_old and not notes.announced else []
        )
        return [*prelude, self._pd.FailedEvent(event.request_id)]

    def _live_rows(self, op: Any, count: int | None = None) -> list[tuple[int, _ops.Row, _Notes]]:
        """The scheduler may dispatch a request once more after its final event."""
        rows = enumerate(_ops.rows(op, self.kv_args, count))
        return [
            (index, row, self._notes[row.request_id]) for index, row in rows if row.request_id in self._notes
        ]


class DisaggPrefillExecutor(_Executor[KVSender]):
    _KIND = KVSender

    def _set_up(self) -> None:
        self._interval, self._pages_are_stable = 0, False
        self._unadmitted: set[str] = set()

    def _register(self, request_id: str, info: BootstrapInfo, mark: bytes | None) -> None:
        self.endpoint.register(request_id, info.bootstrap_room, fingerprint=mark)

    def register_layerwise_step_counter(
        self, step_counter: StepCounter, interval: int, *, pages_are_stable: bool = False
    ) -> None:
        """Pass `pages_are_stable` only if no two prompts begin alike. 0.1.42 swaps with its cache off too."""
        self.endpoint.step_counter = step_counter
        self._interval, self._pages_are_stable = max(int(interval), 1), pages_are_stable

    def prepare_prefill(self, op: Any) -> None:
        """Call before each forward pass. Its layers are sent as the step counter passes them."""
        _ops.require_forward_op(op)
        self._follow_weights()
        if not self._interval or not (count := op.num_extends()):
            return
        step, interval = self.endpoint.begin_forward(self._pool.layers[-1] + 1), self._interval
        step = attrs.evolve(step, needed=tuple(-(-each // interval) * interval for each in step.needed))
        starts, lengths = op.extend_prefix_lens, op.input_lengths
        for index, row, notes in self._live_rows(op, count):
            stop = min(starts[index] + lengths[index], row.prompt_tokens)
            if row.pages_may_change and not self._pages_are_stable:
                # A swapped page is freed and overwritten at once. Only earlier passes' pages are settled.
                stop = starts[index] - starts[index] % self.page_size
                notes.checkpoint_slot = row.state_slots[1] if len(row.state_slots) > 1 else None
            if stop:
                self._send(row, notes, stop, pdfsm.LATER, step)

    def store_prefill_token(
        self, request_id: str, aux_index: int, token: int, spec_candidate_ids: Sequence[int] | None = None
    ) -> None:
        """Call with the last chunk's result, which must reach the scheduler before any later event."""
        if (notes := self._notes.get(request_id)) is None:
            return
        with self._failing_alone(request_id):
            notes.token = self._read_token(aux_index, token, spec_candidate_ids)
            if notes.handed_over:
                self.endpoint.set_first_token(request_id, notes.token)
            elif notes.checkpoint_slot is not None:
                self._save_checkpoint(notes)

    def execute(self, op: Any) -> None:
        """Takes the send op, and sends whatever has not gone yet."""
        _ops.require_forward_op(op)
        self._follow_weights()
        carries_tokens = hasattr(op, "spec_candidate_ids")
        tokens, candidates = (op.decode_input_ids, op.spec_candidate_ids) if carries_tokens else ((), ())
        extends = op.num_extends()
        for index, row, notes in self._live_rows(op):
            if index < extends:
                continue
            with self._failing_alone(row.request_id):
                if carries_tokens and notes.token is None:
                    notes.token = self._read_token(
                        row.pool_slot, tokens[index - extends], candidates[index - extends]
                    )
                if notes.handed_over:
                    self.endpoint.set_first_token(row.request_id, notes.token)
                else:
                    self._restore_checkpoint(row, notes)
                    self._send(row, notes, row.prompt_tokens, notes.token, None)

    def abort(self, request_id: str, bootstrap_info: BootstrapInfo) -> None:
        """Fails the decode side of a request that was never registered here. No event follows."""
        detail = f"prefill gave up on request {request_id!r:.200} before admitting it"
        stand_in = f"\0unadmitted {bootstrap_info.bootstrap_room}"
        if self.cancel(request_id, detail) or stand_in in self._unadmitted:
            return
        with contextlib.suppress(ValueError):  # Decode refuses such a room itself.
            self._register(stand_in, bootstrap_info, None)
            self._unadmitted.add(stand_in)
            self.endpoint.abort(stand_in, detail)

    def _translate(self, polled: list[pdfsm.Event]) -> list[Any]:
        if self._unadmitted:
            self._unadmitted -= {event.request_id for event in polled if isinstance(event, pdfsm.Failed)}
        return super()._translate(polled)

    def _send(self, row: _ops.Row, notes: _Notes, stop: int, token: Any, step: ForwardStep | None) -> None:
        notes.handed_over = last = stop == row.prompt_tokens
        tables = self._pool.tables(row.pages, row.state_slots)
        with self._failing_alone(row.request_id):
            self.endpoint.send(
                row.request_id, tables, stop, last=last, first_token=token if last else None, ready=step
            )

    def _save_checkpoint(self, notes: _Notes) -> None:
        """The scheduler takes this slot away before the send op, and names a fresh one there."""
        notes.checkpoint = [state[notes.checkpoint_slot].clone() for state in self._pool.states]
        if self._pool.cache.device.type == "cuda":
            torch.cuda.current_stream(self._pool.cache.device).synchronize()

    def _restore_checkpoint(self, row: _ops.Row, notes: _Notes) -> None:
        if notes.checkpoint and len(row.state_slots) > 1:
            for state, saved in zip(self._pool.states, notes.checkpoint, strict=True):
                state[row.state_slots[1]].copy_(saved)
        notes.checkpoint = ()


class DisaggDecodeExecutor(_Executor[KVReceiver]):
    _KIND = KVReceiver

    def _set_up(self) -> None:
        self._execution_stream: Any = None

    def _register(self, request_id: str, info: BootstrapInfo, mark: bytes | None) -> None:
        source = pdfsm.BootstrapInfo(info.bootstrap_host, info.bootstrap_port, info.bootstrap_room)
        self.endpoint.register(request_id, source, fingerprint=mark)

    def execute(self, op: Any) -> None:
        """Publishes the destinations, after the work queued on the current and the execution stream."""
        _ops.require_forward_op(op)
        if self._execution_stream is not None:
            self._execution_stream.wait_stream(torch.cuda.current_stream(self._pool.cache.device))
        prefixes = op.extend_prefix_lens
        with (
            torch.cuda.stream(self._execution_stream) if self._execution_stream else contextlib.nullcontext()
        ):
            for index, row, notes in self._live_rows(op, op.num_extends()):
                with self._failing_alone(row.request_id):
                    self._receive(row, notes, prefixes[index] - prefixes[index] % self.page_size)

    def pop_remote_spec_candidate_ids(self, request_id: str) -> tuple[int, list[int]] | None:
        """The request's pool slot and candidates, once, after its `RemotePrefillDoneEvent`."""
        return self._candidates.pop(request_id, None)

    def reset_valid_cache_length(
        self, forward_op: Any, runtime_states: Any, execution_stream: Any, device: torch.device | str
    ) -> None:
        count, on_gpu = forward_op.num_extends(), torch.device(device).type == "cuda"
        slots, lengths = (
            torch.tensor(values[:count], dtype=dtype, device="cpu", pin_memory=on_gpu).to(
                device, non_blocking=True
            )
            for values, dtype in (
                (forward_op.request_pool_indices, torch.int64),
                (forward_op.prefill_lengths, torch.int32),
            )
        )
        streams = torch.cuda if on_gpu else torch.cpu
        if execution_stream is not None:
            execution_stream.wait_stream(streams.current_stream(device))
        if on_gpu and execution_stream is not None:
            slots.record_stream(execution_stream)
            lengths.record_stream(execution_stream)
            self._execution_stream = execution_stream
        if count:
            with streams.stream(execution_stream):
                runtime_states.reset_states(slots, lengths)

    def _receive(self, row: _ops.Row, notes: _Notes, prefix_tokens: int) -> None:
        self._check_slot(row.pool_slot)
        if row.pages is not None and len(row.pages) * self.page_size < row.prompt_tokens:
            raise ValueError(
                f"the decode scheduler gave {len(row.pages)} pages of {self.page_size} tokens to a prompt of "
                f"{row.prompt_tokens}. Raise its max_scheduled_tokens, or use scheduler 0.1.3 or later."
            )
        tables = self._pool.tables(row.pages, row.state_slots)
        self.endpoint.receive(row.request_id, tables, row.prompt_tokens, prefix_tokens=prefix_tokens)
        notes.pool_slot = row.pool_slot


def create_kv_transfer(
    mode: str,
    backend: TransferBackend | str,
    args: KVManagerArgs,
    kv_args: KVArgs,
    gloo_group: Any,
    page_size: int,
    *,
    config: Config | None = None,
    metadata: MetadataBuffers | None = None,
) -> DisaggPrefillExecutor | DisaggDecodeExecutor:
    if mode not in ("prefill", "decode"):
        raise NotImplementedError(f"KV moves between the modes prefill and decode, not {mode!r}")
    kind = DisaggPrefillExecutor if mode == "prefill" else DisaggDecodeExecutor
    return kind(backend, args, kv_args, gloo_group, page_size, config=config, metadata=metadata)
