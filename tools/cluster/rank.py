"""One prefill or decode process. It takes requests as lines of JSON, and answers each with its ending."""

import json
import logging
import os
import queue
import sys
import threading
import time

import torch

import pdfsm

LAYERS, PAGES, PAGE_SIZE, HEADS, DIM = 4, 4096, 16, 2, 16
_FREE = -1


class Rank:
    def __init__(self, role, settings):
        self.sends = role == "prefill"
        self.pool = torch.full((2 * LAYERS, PAGES, PAGE_SIZE, HEADS, DIM), _FREE, dtype=torch.int32)
        cache = pdfsm.KVCache.from_layers(self.pool[:LAYERS], self.pool[LAYERS:], total_heads=HEADS)
        self.endpoint = (pdfsm.KVSender if self.sends else pdfsm.KVReceiver)(cache, pdfsm.Config(**settings))
        self.free, self.live = torch.randperm(PAGES).tolist(), {}

    def values(self, room, pages):
        """They differ by request, layer, token, head and channel."""
        shape = 2 * LAYERS, pages, PAGE_SIZE, HEADS, DIM
        return torch.arange(self.pool[:, :pages].numel(), dtype=torch.int32).view(shape) * 7 + room

    def begin(self, room, pages, prefill):
        if pages > len(self.free):
            return tell(room=room, failure="its cache is full", is_wrong=False)
        table, self.free, name = self.free[:pages], self.free[pages:], str(room)
        # A write that came after its request had ended would show here.
        self.live[name] = table, self.sends or bool((self.pool[:, table] == _FREE).all())
        if self.sends:
            self.pool[:, table] = self.values(room, pages)
            self.endpoint.register(name, room)
            return self.endpoint.send(name, table, pages * PAGE_SIZE)
        self.endpoint.register(name, pdfsm.BootstrapInfo(*prefill, room))
        return self.endpoint.receive(name, table, pages * PAGE_SIZE)

    def end(self, event):
        (table, is_right), room, ended_s = self.live.pop(event.request_id), int(event.request_id), time.time()
        if isinstance(event, pdfsm.RemotePrefillDone):
            is_right &= torch.equal(self.pool[:, table], self.values(room, len(table)))
        self.pool[:, table] = _FREE
        self.free += table
        failure = f"{event.reason.name}: {event.detail}" if isinstance(event, pdfsm.Failed) else ""
        tell(room=room, failure=failure, is_wrong=not is_right, ended_s=ended_s)


def tell(**fields):
    print(json.dumps(fields), flush=True)


def main():
    torch.set_num_threads(1)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    rank, orders = Rank(sys.argv[1], json.loads(sys.argv[2])), queue.SimpleQueue()

    def read():
        for line in sys.stdin:
            orders.put(json.loads(line))
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    tell(room=None)
    while True:
        while not orders.empty():
            rank.begin(**orders.get())
        rank.endpoint.wait(0.002)
        for event in rank.endpoint.poll():
            if not isinstance(event, pdfsm.Bootstrapped):
                rank.end(event)


if __name__ == "__main__":
    main()
