"""For middleware that lets an engine's HTTP server understand another engine's router."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

import msgspec

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]


class Call:
    """One HTTP request whose body has been read. Its prompt is neither parsed nor written again."""

    def __init__(self, scope: Message, receive: Receive, body: bytes, key: str) -> None:
        self.scope, self.receive, self._body = scope, receive, body
        self._fields: dict[str, Any] = {}
        if key.encode() in body:
            with contextlib.suppress(
                msgspec.MsgspecError, ValueError, RecursionError
            ):  # The engine says why.
                self._fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])

    @classmethod
    async def read(cls, scope: Message, receive: Receive, key: str) -> Call | None:
        """None unless it is a POST of JSON. One whose text lacks `key` seems to have no fields."""
        if scope["type"] != "http" or scope["method"] != "POST":
            return None
        if b"json" not in dict(scope["headers"]).get(b"content-type", b"json"):
            return None
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        return cls(scope, receive, b"".join(each.get("body", b"") for each in parts), key)

    def get(self, name: str) -> Any:
        """Raises `ValueError` for a number out of range."""
        value = self._fields.get(name)
        return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value

    def edit(self, **fields: object) -> None:
        """None removes a field."""
        self._fields = {name: value for name, value in (self._fields | fields).items() if value is not None}
        self._body = msgspec.json.encode(self._fields)
        headers = [each for each in self.scope["headers"] if each[0] != b"content-length"]
        self.scope = {**self.scope, "headers": [*headers, (b"content-length", b"%d" % len(self._body))]}

    async def pass_to(self, app: App, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._body, "more_body": False}]

        async def receive() -> Message:
            return unread.pop() if unread else await self.receive()

        await app(self.scope, receive, send)


async def answer(send: Send, status: int, body: object) -> None:
    data = msgspec.json.encode(body)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def refuse(send: Send, problem: object) -> None:
    """In the form of OpenAI's errors."""
    error = {"message": f"pdfsm: {problem}.", "type": "BadRequestError", "param": None, "code": 400}
    await answer(send, 400, {"error": error})
