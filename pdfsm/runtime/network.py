"""The executor's sockets: ZMQ for control messages, and HTTP for routes."""

from __future__ import annotations

import threading
import time

from pdfsm.access.policy import Access
from pdfsm.net.backoff import backoff_s
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.channel import Channel
from pdfsm.net.reachability import Reachability
from pdfsm.protocol.link.commands import Post
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Bye, Envelope, Hello, Welcome
from pdfsm.wire.routes import NoRoute, Payload, RouteTable

# A lookup this soon after the last one at that server is a retry.
_RETRY_GAP_S = 0.25


class SocketNetwork:
    def __init__(
        self, channel: Channel, reachability: Reachability, payload: Payload, access: Access
    ) -> None:
        self.channel, self.reachability, self._payload = channel, reachability, payload
        self.secret, self._insecure = access.secret, access.insecure
        self.closing = threading.Event()
        self._lookups: set[BootstrapClient] = set()
        self._retries: dict[Address, tuple[int, float]] = {}
        """By server: how many lookups have followed each other, and when the last one ended."""

    def post(self, post: Post) -> bool:
        message = post.message
        if not isinstance(message, Envelope):
            return self.channel.send(post.link, post.address, message)
        if post.link in self.reachability.unanswered:
            if not isinstance(message.messages[-1], Bye):
                self.reachability.note_retry(post.link)
        elif not message.sequence and isinstance(message.messages[0], Hello | Welcome):
            self.reachability.note_greeting(post.link, post.address)
        return self.channel.send(post.link, post.address, (codec.encode(message, self.secret, post.wire),))

    def hang_up(self, link: int) -> None:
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
        return answer

    def close(self) -> None:
        self.closing.set()
        for client in self._lookups.copy():
            client.interrupt()
        self.channel.close()
