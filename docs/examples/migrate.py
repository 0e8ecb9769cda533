"""Moves a request to another process in mid-answer, and compares its pause with a stop-and-copy's.

Each node has a sender and a receiver on one cache. The demo's engine stands in for yours.
"""

import argparse
import multiprocessing
import statistics
import sys
import time

import torch

import pdfsm
from pdfsm.demo import inputs
from pdfsm.demo.engine import Engine, pages_for

NEW_TOKENS, MOVE_AFTER = 32, 4


class Node:
    def __init__(self, options):
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        self.model = inputs.open_model(options.model, vision=False)
        self.capacity = options.prompt_tokens + NEW_TOKENS
        self.engine = Engine(self.model, "cpu", 2 * pages_for(self.capacity), seed=str(id(self)))
        self.pages = self.engine.allocate(self.capacity)
        cache = pdfsm.KVCache.from_layers(self.engine.keys, self.engine.values)
        config = pdfsm.Config(port=0, transport=options.transport)
        self.sender, self.receiver = pdfsm.KVSender(cache, config), pdfsm.KVReceiver(cache, config)

    def step(self, token, cached):
        return int(self.engine.forward([token], cached, self.pages).argmax())


def final_event(endpoint, meanwhile=lambda: None):
    while True:
        for event in endpoint.poll():
            if isinstance(event, pdfsm.Failed):
                sys.exit(event.detail)
            if isinstance(event, pdfsm.Succeeded | pdfsm.RemotePrefillDone):
                return event
        meanwhile()
        endpoint.wait(0.005)


def take_over(options, pipe):
    """The node that the request moves to. It is told neither the text nor its final length."""
    node = Node(options)
    token_bytes = sum(pool[0, 0].nbytes for pool in node.engine.keys + node.engine.values)
    while order := pipe.recv():
        info, bulk_tokens = order
        node.engine.zero(node.pages)
        node.receiver.register("move", info)
        node.receiver.receive("move", node.pages, node.capacity, at_most=True)

        def report_the_bulk(untold=[bulk_tokens * token_bytes]):  # noqa: B006
            if untold and node.receiver.story("move").moved_bytes >= untold[0]:
                pipe.send(untold.pop())

        report_the_bulk()
        done = final_event(node.receiver, report_the_bulk)
        resumed_s, tokens = time.monotonic(), [done.first_token.id]
        report_the_bulk()
        for cached in range(done.num_tokens, node.capacity - 1):
            tokens.append(node.step(tokens[-1], cached))
        pipe.send((resumed_s, tokens))


def generate(node, prompt_tokens, first, pipe=None, room=0, in_rounds=False):
    """Returns the tokens, and for how long nobody was generating them."""
    tokens = [first]

    def step():
        tokens.append(node.step(tokens[-1], prompt_tokens + len(tokens) - 1))

    while len(tokens) < (NEW_TOKENS if pipe is None else MOVE_AFTER):
        step()
    if pipe is None:
        return tokens, 0.0
    cached = prompt_tokens + len(tokens) - 1
    node.sender.register("move", room)
    pipe.send((pdfsm.BootstrapInfo("127.0.0.1", node.sender.port, room), cached * in_rounds))
    if in_rounds:
        node.sender.send("move", node.pages, cached, last=False)  # The bulk. Later tokens may be appended.
    while not pipe.poll() and len(tokens) < NEW_TOKENS - 1:
        step()
    pipe.recv()
    stopped_s, cached = time.monotonic(), prompt_tokens + len(tokens) - 1
    node.sender.send("move", node.pages, cached, first_token=pdfsm.FirstToken(tokens[-1]))
    final_event(node.sender)
    resumed_s, rest = pipe.recv()
    return tokens[:-1] + rest, resumed_s - stopped_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=inputs.TEXT_MODEL)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--moves", type=int, default=5, help="of each kind")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    other = context.Process(target=take_over, args=(options, theirs), daemon=True)
    other.start()
    theirs.close()
    node = Node(options)
    text = " ".join(f"Day {day}: we walked {day * 7 % 31} miles." for day in range(options.prompt_tokens))
    prompt = node.model.tokenize(text, None).ids[: options.prompt_tokens]
    first = int(node.engine.forward(prompt, 0, node.pages).argmax())
    unmoved, _ = generate(node, len(prompt), first)
    pauses = {False: [], True: []}
    for room in range(2 * options.moves + 1):  # The first also links the two nodes, and is not timed.
        tokens, pause_s = generate(node, len(prompt), first, pipe, room, in_rounds=room % 2 == 1)
        if tokens != unmoved:
            sys.exit(f"MISMATCH: {tokens} after a move, and {unmoved} without")
        pauses[room % 2 == 1] += [1e3 * pause_s] * (room > 0)
    pipe.send(None)
    other.join()
    print(f"MATCH: {len(unmoved)} tokens equal an unmoved run's: {node.model.detokenize(unmoved)!r}")
    for name, times in (("in rounds", pauses[True]), ("stop and copy", pauses[False])):
        print(f"{name:<14} paused {statistics.median(times):.1f} ms [{min(times):.1f}, {max(times):.1f}]")


if __name__ == "__main__":
    main()
