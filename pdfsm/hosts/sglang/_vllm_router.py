"""In SGLang's HTTP server: understands the `kv_transfer_params` of vLLM's routers.

Those call prefill, wait for its answer, and only then call decode. SGLang's prefill starts once decode has
claimed the room. So prefill answers as soon as it has admitted the request, and computes it afterwards.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import secrets
import sys
from typing import Any

from sglang.srt.runtime_context import get_disagg

from pdfsm.engine import asgi
from pdfsm.engine.handover import PAIRED, HandOver, Ticket
from pdfsm.engine.settings import read_config, trusts_transfer_id
from pdfsm.hosts.sglang._bootstrap_server import prefill_info
from pdfsm.hosts.sglang._rooms import RoutedCall, routed_call

_PARAMS = "kv_transfer_params"
_ROLES = {"do_remote_prefill": "decode", "do_remote_decode": "prefill"}


@functools.cache
def install() -> None:
    """Around the routes, and so inside the check of the API key. A worker's server is running by now."""
    if (server := sys.modules.get("sglang.srt.entrypoints.http_server")) is not None:
        server.app.router.middleware_stack = VllmRouterMiddleware(server.app.router.middleware_stack)


class VllmRouterMiddleware:
    def __init__(self, app: asgi.App) -> None:
        self._app, self._config = app, read_config()
        self._trusts_transfer_id = trusts_transfer_id(self._config)
        self._computing: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: asgi.Message, receive: asgi.Receive, send: asgi.Send) -> None:
        routed_call.set(None)  # A connection's next request may inherit the context of the one before.
        if (call := await asgi.Call.read(scope, receive, _PARAMS)) is None:
            return await self._app(scope, receive, send)
        try:
            hand_over = self._hand_over(call)
        except ValueError as error:
            return await asgi.refuse(send, f"bad {_PARAMS}: {error}")
        if hand_over is not None and get_disagg().disaggregation_mode == "prefill":
            return await self._prefill(call, RoutedCall(hand_over), send)
        routed_call.set(hand_over and RoutedCall(hand_over))
        return await call.pass_to(self._app, send)

    def _hand_over(self, call: asgi.Call) -> HandOver | None:
        params, options = call.get(_PARAMS), get_disagg()
        # sglang-router passes on whatever its client sent, and its own fields overrule that.
        if not isinstance(params, dict) or call.get("bootstrap_room") is not None:
            return None
        if (role := next((role for flag, role in _ROLES.items() if params.get(flag)), None)) is None:
            return None
        if role != options.disaggregation_mode:
            raise ValueError(
                f"they are for {role}, and this is {options.disaggregation_mode}. Check the router"
            )
        if role == "decode":
            return HandOver.from_params(params, self._config, self._trusts_transfer_id)
        prefill_info().check_rooms_lead_to_ranks()
        ticket = Ticket.given_to_prefill(params) or Ticket(PAIRED, secrets.token_hex(16))
        return HandOver.at(self._own_host(call), options.disaggregation_bootstrap_port, ticket)

    def _own_host(self, call: asgi.Call) -> str:
        """The address at which the router has reached this server. A client could choose the Host header."""
        return self._config.advertise_host or str(call.scope["server"][0])

    async def _prefill(self, call: asgi.Call, routed: RoutedCall, send: asgi.Send) -> None:
        # The router has set `min_tokens` to 1, whatever the client asked for.
        call.edit(min_tokens=None, stream=False, stream_options=None)
        response: list[asgi.Message] = []

        async def keep(message: asgi.Message) -> None:
            response.append(message)

        call.receive = asyncio.Queue[asgi.Message]().get  # The router hangs up once it has its answer.
        context = contextvars.copy_context()
        context.run(routed_call.set, routed)
        computing = asyncio.create_task(call.pass_to(self._app, keep), context=context)
        self._computing.add(computing)
        computing.add_done_callback(self._computing.discard)
        admitted: asyncio.Task[Any] = asyncio.create_task(routed.admitted.wait())
        await asyncio.wait([computing, admitted], return_when=asyncio.FIRST_COMPLETED)
        admitted.cancel()
        if not computing.done():
            return await asgi.answer(
                send, 200, {"choices": [], _PARAMS: routed.hand_over.params(self._config)}
            )
        computing.result()
        for message in response:
            await send(message)
        return None
