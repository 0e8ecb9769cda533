"""Moves a real model's KV over `tcp` on a link that is held to a rate, beside one plain socket on that link.

It also times a late request behind the others, with and without a priority.
The link is the loopback of a network namespace of its own. Every round compares the caches bit for bit.
The exit status is 1 if a byte was wrong, and 77 without `ip`, `tc` or the right to make a namespace.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import pdfsm
from tools.cluster.machines import run

MODEL, TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "LICENSE"
PAGE_SIZE, PROMPT_TOKENS, TARGET, NOT_PERMITTED = 16, 1024, 1.25, 77
URGENT_PAGES = 64
PLAIN, CHOICES = "one plain socket", ("off", "auto", "on")


def compute_kv(model_name):
    """As [buffer, token, head, dim], with each layer's keys and then its values."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(model_name)(TEXT.read_text(), return_tensors="pt").input_ids
    with torch.no_grad():
        layers = model(tokens[:, :PROMPT_TOKENS], use_cache=True).past_key_values.layers
    return torch.stack([each[0].transpose(0, 1) for layer in layers for each in (layer.keys, layer.values)])


class Side:
    def __init__(self, sends, arguments):
        torch.set_num_threads(1)
        kv = torch.load(arguments.kv).to(arguments.device)
        pages = kv[:, : kv.shape[1] // PAGE_SIZE * PAGE_SIZE].unflatten(1, (-1, PAGE_SIZE))
        # The codec looks back 128 KiB, so it gains nothing from the repeats.
        self.truth, self.sends = pages.repeat(1, arguments.repeats, 1, 1, 1), sends
        self.table = torch.randperm(self.truth.shape[1], generator=torch.Generator().manual_seed(int(sends)))
        self.pool, self.plain = torch.zeros_like(self.truth), bytearray(self.truth.nbytes)
        if sends:
            self.pool[:, self.table] = self.truth
        cache = pdfsm.KVCache.from_layers(self.pool[::2], self.pool[1::2], total_heads=kv.shape[2])
        options = {"streams": arguments.streams} if arguments.streams else {}
        self.endpoints = {
            each: (pdfsm.KVSender if sends else pdfsm.KVReceiver)(
                cache,
                pdfsm.Config(port=0, transport="tcp", transport_options=options | {"compression": each}),
            )
            for each in CHOICES
        }
        self.server = socket.create_server(("127.0.0.1", 0)) if sends else None

    def ports(self):
        ports = {name: each.port for name, each in self.endpoints.items()}
        return ports | {PLAIN: self.server.getsockname()[1]}, self.truth.nbytes

    def move(self, name, port, room):
        """Returns when it began and ended, and whether the cache is right."""
        if name == PLAIN:
            with (
                self.server.accept()[0]
                if self.sends
                else socket.create_connection(("127.0.0.1", port)) as link
            ):
                began_s = time.monotonic()
                link.sendall(self.plain) if self.sends else link.recv_into(self.plain, 0, socket.MSG_WAITALL)
                return began_s, time.monotonic(), True
        endpoint, pages, tokens = self.endpoints[name], self.table.tolist(), len(self.table) * PAGE_SIZE
        endpoint.register("r", room if self.sends else pdfsm.BootstrapInfo("127.0.0.1", port, room))
        if not self.sends:
            self.pool.zero_()
            endpoint.receive("r", pages, tokens)
        await_event(endpoint, pdfsm.Bootstrapped) if self.sends else None
        began_s = time.monotonic()
        if self.sends:
            endpoint.send("r", pages, tokens)
        await_event(endpoint, pdfsm.Succeeded | pdfsm.RemotePrefillDone)
        return began_s, time.monotonic(), self.is_right()

    def overtake(self, port, first_room, priority):
        """The cache moves as many requests, and the last comes late. Returns how long that one took."""
        endpoint, parts = self.endpoints["off"], self.table.split(URGENT_PAGES)
        if not self.sends:
            self.pool.zero_()
        for room, pages in enumerate(parts, first_room):
            is_last, tokens = pages is parts[-1], len(pages) * PAGE_SIZE
            endpoint.register(str(room), room if self.sends else pdfsm.BootstrapInfo("127.0.0.1", port, room))
            if self.sends:
                endpoint.send(str(room), pages, tokens)
            else:
                time.sleep(0.3 * is_last)
                endpoint.receive(str(room), pages, tokens, priority=priority * is_last)
        began_s = ended_s = time.monotonic()
        while endpoint.stats().in_flight:
            endpoint.wait(1.0)
            if any(each.request_id == str(room) for each in endpoint.poll()):
                ended_s = time.monotonic()
        return ended_s - began_s, self.is_right()

    def is_right(self):
        return torch.equal(*(each.view(torch.int16) for each in (self.pool[:, self.table], self.truth)))


def await_event(endpoint, kind):
    while True:
        endpoint.wait(1.0)
        for event in endpoint.poll():
            if isinstance(event, pdfsm.Failed):
                raise RuntimeError(event.detail)
            if isinstance(event, kind):
                return


def serve(pipe, *arguments):
    side = Side(*arguments)
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(side, method)(*arguments))


def carried_bytes():
    (line,) = [each for each in Path("/proc/net/dev").read_text().splitlines() if each.split()[0] == "lo:"]
    return int(line.split()[1])


def measure(arguments):
    pipes = []
    for sends in (True, False):
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        context.Process(target=serve, args=(theirs, sends, arguments), daemon=True).start()
        pipes.append(ours)
        theirs.close()
    pipes[0].send(("ports",))
    ports, size_bytes = pipes[0].recv()
    times_s, carried, wrong = {name: [] for name in ports}, dict.fromkeys(ports, 0), 0
    for room in range(1, arguments.rounds + 1):
        for name, port in ports.items():
            before = carried_bytes()
            for each in pipes:
                each.send(("move", name, port, room))
            (began_s, _, _), (_, ended_s, is_right) = (each.recv() for each in pipes)
            times_s[name].append(ended_s - began_s)
            carried[name] += carried_bytes() - before
            wrong += not is_right
    print(f"{size_bytes / 2**20:.0f} MiB on {arguments.device}, {arguments.rate}, {arguments.rounds} rounds")
    print(f"{'':18}{'MB/s':>8}{'of the link':>13}{'first round':>13}{'slowest':>9}{'bytes carried':>15}")
    link_s = statistics.median(times_s[PLAIN])
    for name in (PLAIN, *CHOICES):
        time_s, label = statistics.median(times_s[name]), name if name == PLAIN else f"compression {name}"
        print(
            f"{label:18}{size_bytes / time_s / 1e6:8.1f}{link_s / time_s:13.2f}"
            f"{link_s / times_s[name][0]:13.2f}{link_s / max(times_s[name]):9.2f}"
            f"{carried[name] / carried[PLAIN]:15.2f}"
        )
    for priority in (0, 1):
        waits_s = []
        for _ in range(arguments.rounds):
            room += 1 << 20
            for each in pipes:
                each.send(("overtake", ports["off"], room, priority))
            _, (time_s, is_right) = (each.recv() for each in pipes)
            waits_s.append(time_s)
            wrong += not is_right
        spread = f"{min(waits_s):.2f} to {max(waits_s):.2f} s"
        print(f"The last of {arguments.repeats} prompts, 0.3 s late, with priority={priority}: {spread}")
    print(f"The target for auto at 1gbit is {TARGET} of the link. {wrong} requests had a wrong byte.")
    return int(wrong > 0)


def main():
    parser = argparse.ArgumentParser(prog="tools/run slow-link", description=__doc__)
    parser.add_argument("--rate", default="1gbit", help="as tc writes it (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="where the caches are (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--kv", type=Path, help="a saved tensor [buffer, token, head, dim], in its place")
    parser.add_argument("--repeats", type=int, default=6, help="of the prompt's KV in a request")
    parser.add_argument("--streams", type=int, help="default: as many as pdfsm takes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--outside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    namespace = os.readlink("/proc/self/ns/net")
    if arguments.outside in (None, namespace):
        own = ["unshare", "--net", *["--user", "--map-root-user"] * bool(os.geteuid())]
        if subprocess.run([*own, "true"]).returncode:
            print("This needs the right to make namespaces", file=sys.stderr)
            return NOT_PERMITTED
        with tempfile.TemporaryDirectory() as folder:
            if (path := arguments.kv) is None:
                torch.save(compute_kv(arguments.model), path := Path(folder, "kv.pt"))
            again = [sys.executable, "-m", "tools.slow_link", *sys.argv[1:], "--kv", path]
            return subprocess.run([*own, *again, "--outside", namespace]).returncode
    try:
        run("ip link set lo up mtu 1500")  # As on Ethernet.
        run(f"tc qdisc add dev lo root tbf rate {arguments.rate} burst 512kb latency 10ms")
    except (OSError, RuntimeError) as error:
        print(f"This needs ip and tc: {error}", file=sys.stderr)
        return NOT_PERMITTED
    return measure(arguments)


if __name__ == "__main__":
    sys.exit(main())
