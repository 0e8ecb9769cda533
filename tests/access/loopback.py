"""Raw traffic to endpoints that the test itself has started."""

import http.client
import socket

import zmq

from pdfsm.net.channel import Channel
from tests.cluster import until


def http_request(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def http_raw(port, data):
    """The answer to these very bytes. A server that hangs up early gives none."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()
        except TimeoutError:
            raise
        except OSError:
            return b""


def post(side, messages):
    """Sends multipart messages to the control port of the side's first rank."""
    port = side.run(lambda host: host.endpoint._manager.ctx.info.address[1])[0]
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.setsockopt(zmq.LINGER, 30_000)
        push.setsockopt(zmq.RECONNECT_IVL, -1)
        push.connect(f"tcp://127.0.0.1:{port}")
        for parts in messages:
            push.send_multipart(parts)


def dropped(side):
    return side.run(lambda host: dict(host.endpoint._manager.ctx.dropped))[0]


def await_dropped(side, count):
    until(lambda: side.stats()[0].dropped_messages >= count)
    return dropped(side)


def record_messages(host):
    real, host.recorded = Channel.send, []

    def send(channel, link, address, parts):
        host.recorded.append(list(parts))
        return real(channel, link, address, parts)

    Channel.send = send


def recorded(side):
    return side.run(lambda host: host.recorded)[0]
