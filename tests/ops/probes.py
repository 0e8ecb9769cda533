"""Looks at endpoints as an operator does: over HTTP, and through the log."""

import contextlib
import http.client
import logging
import random
import socket

from prometheus_client.parser import text_string_to_metric_families

from pdfsm.transports.mooncake import ports as mooncake_ports
from tests.pools import attention

SHAPE = attention()
TOKEN_BYTES = 4 * 4 * 8 * 2
NEVER_S = 600
LOCAL = {"transport": "local"}
SERVED = {**LOCAL, "metrics_port": 0}


def get(port, path, host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def listening_ports(_host=None):
    return set(mooncake_ports.listeners(mooncake_ports.descriptors()))


def ports(side):
    return side.run(lambda host: host.endpoint.metrics_port)


class Scrape:
    """`scrape("requests", state="Draining")` sums the series that have those labels. There must be one."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        named = [each for each in self.samples if each.name == f"pdfsm_{name}"]
        values = [each.value for each in named if labels.items() <= each.labels.items()]
        assert values, f"no {name} has {labels}: {named}"
        return sum(values)

    def series(self):
        return {(each.name, *sorted(each.labels.items())) for each in self.samples}


def scrape(side):
    replies = [get(port, "/metrics") for port in ports(side)]
    assert {status for status, _ in replies} == {200}
    return Scrape("".join(text for _, text in replies))


def keep_log(host):
    host.log, handler = [], logging.Handler()
    handler.emit = lambda record: host.log.append((record.levelname, record.getMessage()))
    logging.getLogger("pdfsm").addHandler(handler)
    logging.getLogger("pdfsm").setLevel(logging.DEBUG)


def logged(side, level):
    return [message for name, message in side.run(lambda host: host.log)[0] if name == level]


def break_a_thread(host):
    """The endpoint's own thread meets an error, once."""
    manager = host.endpoint._manager

    def flush():
        del manager.flush
        raise RuntimeError("the planted error")

    manager.flush = flush
    host.endpoint._progress.wake()


def free_ports(count):
    """The first of so many consecutive ports that are free, below those that the kernel hands out."""
    for first in random.Random().sample(range(20000, 32000), 100):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError(f"there are no {count} free ports in a row")
