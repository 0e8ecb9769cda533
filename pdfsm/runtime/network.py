"""The executor's sockets: ZMQ for control messages, and HTTP for routes."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from pdfsm.access.policy import Access
from pdfsm.net.backoff import backoff_s
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.channel import MAX_RECEIVED_AT_ONCE, Channel
from pdfsm.net.reachability import Reachability
from pdfsm.protocol.link.commands import Post
from pdfsm.protocol.link.manager import MISPLACED
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Bye, Envelope, Hello, Welcome
from pdfsm.wire.routes import NO_WIRE, NoRoute, Payload, RouteTable

# A lookup this soon after the last one at that server is a retry.
_RETRY_GAP_S = 0.25


class Bridge(Protocol):
    """Speaks for peers that know no envelopes."""

    def read(self, frame: Sequence[bytes]) -> None: ...

    def adopt(self, table: RouteTable) -> RouteTable:
        """On a helper thread. Makes the groups that it will speak for look like any other."""

    def intercept(self, post: Post) -> bool:
        """Answers the envelope, if it is for such a peer."""

    def forget(self, link: int) -> None: ...

    def catch_up(self) -> bool: ...


class SocketNetwork:
    def __init__(
        self, channel: Channel, reachability: Reachability, payload: Payload, access: Access
    ) -> None:
        self.channel, self.reachability, self._payload = channel, reachability, payload
        self.secret, self._insecure = access.secret, access.insecure
        self.dropped: Counter[str] = Counter()
        self.make_bridge: Callable[[], Bridge] | None = None
        """Called when the first such peer appears."""
        self._bridges: dict[None, Bridge] = {}
        self.closing = threading.Event()
        self._lookups: set[BootstrapClient] = set()
        self._retries: dict[Address, tuple[int, float]] = {}
        """By server: how many lookups have followed each other, and when the last one ended."""

    def receive(self, deliver: Callable[[Envelope], None]) -> bool:
        messages, reachability = self.channel.receive(), self.reachability
        for parts in messages:
            try:
                envelope = codec.decode(parts, self.secret)
            except codec.Malformed as error:
                self.dropped[error.kind] += 1
                continue
            if envelope is not None:
                if envelope.link in reachability.unanswered and not isinstance(envelope.messages[0], Hello):
                    reachability.note_answer(envelope.link)
                deliver(envelope)
            elif bridge := self._bridge():
                bridge.read(parts)
            else:
                self.dropped[MISPLACED] += 1
        return len(messages) == MAX_RECEIVED_AT_ONCE

    def catch_up(self) -> bool:
        return bool(self._bridges) and self._bridges[None].catch_up()

    def post(self, post: Post) -> bool:
        if self._bridges and self._bridges[None].intercept(post):
            return True
        message = post.message
        if post.link in self.reachability.unanswered:
            if not isinstance(message.messages[-1], Bye):
                self.reachability.note_retry(post.link)
        elif not message.sequence and isinstance(message.messages[0], Hello | Welcome):
            self.reachability.note_greeting(post.link, post.address)
        return self.channel.send(post.link, post.address, (codec.encode(message, self.secret),))

    def hang_up(self, link: int) -> None:
        if self._bridges:
            self._bridges[None].forget(link)
        self.reachability.note_hang_up(link, self.closing.is_set())
        self.channel.hang_up(link)

    def look_up(self, server: Address) -> RouteTable | NoRoute:
        now = time.monotonic()
        recent = {each: last for each, last in self._retries.copy().items() if now - last[1] < _RETRY_GAP_S}
        self._retries, (retries, _) = recent, recent.get(server, (0, 0.0))
        if retries and self.closing.wait(backoff_s(retries)):
            return NoRoute("the endpoint is closed")
        client = BootstrapClient(server, self.secret, self._insecure)
        self._lookups.add(client)
        try:
            answer = client.look_up(self._payload)
        finally:
            self._lookups.discard(client)
        self._retries[server] = retries + 1, time.monotonic()
        if isinstance(answer, RouteTable):
            stages = [stage for group in answer.groups.values() for stage in group.stages]
            self.reachability.note_server(
                server, [address for stage in stages for address in stage.addresses]
            )
            if any(stage.wire == NO_WIRE for stage in stages) and (bridge := self._bridge()):
                return bridge.adopt(answer)
        return answer

    def close(self) -> None:
        self.closing.set()
        for client in self._lookups.copy():
            client.interrupt()
        self.channel.close()

    def _bridge(self) -> Bridge | None:
        if self.make_bridge is None or self._bridges:
            return self._bridges.get(None)
        return self._bridges.setdefault(None, self.make_bridge())  # Two threads may come at once.
