"""In vLLM's HTTP server: turns the rooms that `sglang-router` names into `kv_transfer_params`.

That router sends one body to both servers at once, with `bootstrap_host`, `bootstrap_port` and
`bootstrap_room` added. It waits for both, and answers with decode's response.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import itertools
import sys
import urllib.parse
import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

from pdfsm.engine import asgi
from pdfsm.engine.bootstrap import ask_prefill
from pdfsm.engine.handover import HandOver, Place, Ticket
from pdfsm.engine.hooks import wrap
from pdfsm.hosts.vllm._engine import REFUSAL
from pdfsm.hosts.vllm._request_ids import id_at
from pdfsm.hosts.vllm._settings import read_settings
from pdfsm.hosts.vllm._versions import log

_Field: TypeAlias = Callable[[str], Any]
_FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
_PATHS = ("/v1/completions", "/v1/chat/completions")
_MAX_TOLD_ROOMS, _MAX_KNOWN_PREFILLS = 256, 4096


class SGLangRouterMiddleware:
    """For `--middleware`. It vouches for the address in a request, which the router has overwritten."""

    def __init__(self, app: asgi.App) -> None:
        self._app = app
        self._server: _Server | None = None

    async def __call__(self, scope: asgi.Message, receive: asgi.Receive, send: asgi.Send) -> None:
        if (call := await asgi.Call.read(scope, receive, "bootstrap_room")) is None:
            return await self._app(scope, receive, send)
        try:
            if has_room := call.get("bootstrap_room") is not None:
                self._server = server = self._server or _Server(scope["app"].state)
                params = server.params(scope, call.get)
        except ValueError as error:
            return await asgi.refuse(send, error)
        if not has_room:
            return await call.pass_to(self._app, send)
        is_refused = False

        async def watch(message: asgi.Message) -> None:
            nonlocal is_refused
            if is_refused:
                await server.give_up(params, call.get, message.get("body", b"").decode(errors="replace"))
            is_refused = 400 <= message.get("status", 0) < 500
            await send(message)

        try:
            await server.translate(call, params)
        except ValueError as error:
            return await asgi.refuse(watch, error)
        return await call.pass_to(self._app, watch)


class _Server:
    def __init__(self, state: Any) -> None:
        self._client, self._parallel = state.engine_client, state.vllm_config.parallel_config
        self._transfer = state.vllm_config.kv_transfer_config
        settings = _own_settings(self._transfer)
        self._config, self.options = read_settings(settings, self._parallel.data_parallel_index)
        self._checked_prefills: set[tuple[str, int]] = set()

    def params(self, scope: asgi.Message, field: _Field) -> dict[str, Any]:
        host, port, rooms = map(field, _FIELDS)
        if _first(port) is None:
            raise ValueError("the router names no bootstrap port. Start it with --prefill URL PORT")
        hand_over = HandOver.at(_first(host), _first(port), Ticket.of_rooms(rooms))
        if self._is_prefill(scope, hand_over):
            return {"do_remote_decode": True, "bootstrap_room": rooms}
        return hand_over.params(self._config)

    async def translate(self, call: asgi.Call, params: dict[str, Any]) -> None:
        if not call.scope["path"].endswith(_PATHS):
            raise ValueError(f"behind sglang-router, vLLM serves only {' and '.join(_PATHS)}")
        if call.get("use_beam_search"):
            raise ValueError("vLLM does not disaggregate a beam search. Send it to one server")
        edits: dict[str, object] = dict.fromkeys(_FIELDS) | {"kv_transfer_params": params}
        if params["do_remote_decode"]:
            self._check_reachable()
            edits |= {"max_tokens": 1, "max_completion_tokens": None, "stream": False, "stream_options": None}
            edits |= {"min_tokens": 1} if call.get("min_tokens") else {}
        else:
            await self._check_prefill((params["remote_host"], params["remote_port"]))
        call.edit(**edits)

    async def give_up(self, params: dict[str, Any], field: _Field, why: str) -> None:
        """Tells the other server. It would wait for each room until its timeout, and the router for it."""
        prompt, samples, name = None, None, uuid.uuid4().hex
        with contextlib.suppress(ValueError):
            prompt, samples = field("prompt"), field("n")
        prompts = len(prompt) if isinstance(prompt, list) and not isinstance(_first(prompt), int) else 1
        samples = min(samples, _MAX_TOLD_ROOMS) if isinstance(samples, int) and samples > 0 else 1
        params = params | {REFUSAL: f"vLLM refused the request: {why:.1000}"}
        for place in itertools.islice(itertools.product(range(prompts), range(samples)), _MAX_TOLD_ROOMS):
            await self._client.notify_kv_transfer_request_rejected(id_at(name, Place(*place)), params)

    def _is_prefill(self, scope: asgi.Message, hand_over: HandOver) -> bool:
        """One of both roles is prefill if the router names it: `bootstrap_host` is from prefill's URL."""
        if not (self._transfer.is_kv_producer and self._transfer.is_kv_consumer):
            return bool(self._transfer.is_kv_producer)
        called = urllib.parse.urlsplit(f"//{dict(scope['headers']).get(b'host', b'').decode()}")
        return (called.hostname, self._config.port) == (hand_over.host, hand_over.port)

    def _check_reachable(self) -> None:
        if not self._config.port:
            raise ValueError(
                "behind sglang-router, prefill needs a fixed port. "
                'Give its kv_connector_extra_config the "port" that the router has in --prefill URL PORT'
            )
        if self._parallel.data_parallel_size > 1 and not self._parallel.data_parallel_external_lb:
            raise ValueError(
                "behind sglang-router, each of prefill's DP engines needs a URL of its own. "
                "Start them with --data-parallel-external-lb"
            )

    async def _check_prefill(self, address: tuple[str, int]) -> None:
        """If it cannot be reached, the load will say so."""
        if address not in self._checked_prefills and len(self._checked_prefills) < _MAX_KNOWN_PREFILLS:
            with contextlib.suppress(ConnectionError):
                info = await asyncio.to_thread(ask_prefill, self._config, address)
                if info.problem:
                    raise ValueError(info.problem)
                info.check_rooms_lead_to_ranks()
                self._checked_prefills.add(address)


def refuse_untranslated_rooms() -> None:
    """vLLM ignores unknown fields, so without the middleware both servers would do all the work."""
    if "vllm.entrypoints.launchers" in sys.modules:
        with contextlib.suppress(ImportError, AttributeError):
            serving = importlib.import_module("vllm.entrypoints.generate.base.serving").GenerateBaseServing
            wrap(serving, "_with_kv_transfer_rejection_cleanup", _unless_it_has_a_room)


async def _unless_it_has_a_room(
    serve: Callable[..., Any], serving: Any, work: Any, request: Any, raw_request: Any
) -> Any:
    if not serving.has_kv_connector or getattr(request, "bootstrap_room", None) is None:
        return await serve(serving, work, request, raw_request)
    work.close()
    problem = (
        "pdfsm: this request comes from sglang-router, and would not be disaggregated. "
        f"Start vLLM with --middleware {__package__}.{SGLangRouterMiddleware.__name__}"
    )
    log.warning(problem)
    with contextlib.suppress(ValueError):
        server, field = _Server(raw_request.app.state), dict(request).get
        params = server.params(raw_request.scope, field)
        if params["do_remote_decode"] or server.options.trust_transfer_id:  # Nobody vouches for the address.
            await server.give_up(params, field, problem)
    return serving.create_error_response(problem)


def _own_settings(transfer: Any) -> dict[str, Any]:
    found = (
        []
        if transfer is None
        else [vars(transfer), *transfer.kv_connector_extra_config.get("connectors", ())]
    )
    for each in found:
        if each.get("kv_connector") == "PdfsmConnector":
            return dict(each.get("kv_connector_extra_config") or {})
    raise ValueError("this server would not disaggregate. Name PdfsmConnector in its --kv-transfer-config")


def _first(value: Any) -> Any:
    """A batch has one entry for each prompt, and all name the same prefill."""
    return value[0] if isinstance(value, list) and value else value
