"""The executor's sockets: ZMQ for control messages, and HTTP for routes."""

from __future__ import annotations

from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.channel import Channel
from pdfsm.protocol.link.commands import Post
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Envelope
from pdfsm.wire.routes import NoRoute, Payload, RouteTable


class SocketNetwork:
    def __init__(self, channel: Channel, payload: Payload, secret: bytes | None) -> None:
        self.channel, self.secret, self._payload = channel, secret, payload
        self._lookups: set[BootstrapClient] = set()

    def post(self, post: Post) -> bool:
        message = post.message
        parts = (codec.encode(message, self.secret, post.wire),) if isinstance(message, Envelope) else message
        return self.channel.send(post.link, post.address, parts)

    def hang_up(self, link: int) -> None:
        self.channel.hang_up(link)

    def look_up(self, server: Address) -> RouteTable | NoRoute:
        client = BootstrapClient(server, self.secret)
        self._lookups.add(client)
        try:
            return client.look_up(self._payload)
        finally:
            self._lookups.discard(client)

    def close(self) -> None:
        for client in self._lookups.copy():
            client.interrupt()
        self.channel.close()
