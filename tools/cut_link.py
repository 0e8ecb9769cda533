"""Cuts the network between a prefill and a decode process in the middle of a transfer, then restores it.

Each process has a network namespace of its own, and one veth pair joins them. The namespaces have no names
and end with their processes, so nothing is left behind however this tool ends. It needs `ip`, `tc` and the
right to create namespaces: be root, or run it under `unshare --user --map-root-user`.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import secrets
import subprocess
import sys
import time

import pdfsm

ADDRESSES = {"prefill": "192.0.2.1", "decode": "192.0.2.2"}
LAYERS, PAGES, PAGE_SIZE, HEADS, DIM = 4, 64, 16, 8, 128
TOKENS = PAGES * PAGE_SIZE
# 32 MiB take 13 s at this rate, so the cut comes in the middle.
SLOW_LINK = "tbf rate 20mbit burst 64kb latency 100ms"
CUT_AFTER_BYTES = 1 << 20
DRAIN_TIMEOUT_S = 1.0
GRACE_S = 5.0
PATIENCE_S = 60
NOT_PERMITTED = 77
_CLONE_NEWNET = 0x40000000


class NotPermitted(Exception):
    pass


class Broken(Exception):
    pass


class Rank:
    """Lives in one namespace. The parent calls its methods."""

    def isolate(self):
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise NotPermitted(f"cannot create a network namespace: {os.strerror(ctypes.get_errno())}")

    def command(self, line):
        path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
        try:
            subprocess.run(line.split(), check=True, capture_output=True, text=True, env={"PATH": path})
        except (OSError, subprocess.CalledProcessError) as error:
            raise NotPermitted(f"`{line}` failed: {getattr(error, 'stderr', error)}") from None

    def start(self, kind, config):
        import torch  # Only the two sides need it.

        torch.set_num_threads(1)
        self.pool = torch.zeros(2 * LAYERS, PAGES, PAGE_SIZE, HEADS, DIM, dtype=torch.int32)
        self.positions = torch.arange(self.pool.numel(), dtype=torch.int32).view(self.pool.shape)
        cache = pdfsm.KVCache.from_layers(
            list(self.pool[:LAYERS]), list(self.pool[LAYERS:]), axes="page token head dim", total_heads=HEADS
        )
        self.endpoint = getattr(pdfsm, kind)(cache, config)

    def values(self, room):
        return self.positions + (room << 24)

    def send(self, room):
        self.pool.copy_(self.values(room))
        self.endpoint.register(str(room), room)
        self.endpoint.send(str(room), range(PAGES), TOKENS)

    def receive(self, room, port):
        self.endpoint.register(str(room), pdfsm.BootstrapInfo(ADDRESSES["prefill"], port, room))
        self.endpoint.receive(str(room), range(PAGES), TOKENS)

    def ending(self):
        """The next final event, and when it came."""
        deadline = time.monotonic() + PATIENCE_S / 2
        while self.endpoint.wait(deadline - time.monotonic()):
            for event in self.endpoint.poll():
                if not isinstance(event, pdfsm.Bootstrapped):
                    return event, time.monotonic()
        raise Broken("a request hangs")

    def await_bytes(self, count):
        """Returns how many bytes have come over the link."""
        deadline = time.monotonic() + PATIENCE_S / 2
        while time.monotonic() < deadline:
            with open("/proc/thread-self/net/dev") as table:
                received = next(int(row.split(":")[1].split()[0]) for row in table if "decode:" in row)
            if received >= count:
                return received
            time.sleep(0.01)
        raise Broken(f"the transfer does not start: {self.endpoint.story('1')}")

    def clear(self):
        self.pool.zero_()

    def wrong_values(self, room):
        """Room 0 stands for a cleared pool."""
        return int((self.pool != (self.values(room) if room else 0)).sum())


def serve(pipe):
    rank = Rank()
    with contextlib.suppress(EOFError):
        while True:
            name, arguments = pipe.recv()
            try:
                pipe.send(getattr(rank, name)(*arguments))
            except (NotPermitted, Broken, ImportError) as error:
                pipe.send(error)
    os._exit(0)


class Remote:
    def __init__(self, context):
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, name, *arguments):
        self._pipe.send((name, arguments))

    def answer(self):
        if not self._pipe.poll(PATIENCE_S):
            raise Broken("a process hangs")
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def call(self, name, *arguments):
        self.ask(name, *arguments)
        return self.answer()


@contextlib.contextmanager
def linked_pair():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pdfsm.kv.endpoints"])
    with contextlib.ExitStack() as stack:
        sides = {}
        for name in ADDRESSES:
            sides[name] = side = Remote(context)
            stack.callback(side.process.join)
            stack.callback(side.process.kill)
            side.call("isolate")
        theirs = sides["decode"].process.pid
        sides["prefill"].call(
            "command", f"ip link add name prefill type veth peer name decode netns {theirs}"
        )
        for name, side in sides.items():
            for line in (
                f"addr add {ADDRESSES[name]}/30 dev {name}",
                "link set dev lo up",
                f"link set dev {name} up",
            ):
                side.call("command", f"ip {line}")
        yield sides


def endings(sides):
    for side in sides.values():
        side.ask("ending")
    return {name: side.answer() for name, side in sides.items()}


def require(holds, problem):
    if not holds:
        raise Broken(problem)


def cut_and_restore(sides, path, peer_timeout_s):
    prefill, decode = sides.values()
    settings = {"transport": "mooncake", "mooncake_path": path, "secret": secrets.token_hex(), "port": 8998}
    settings |= {"insecure": True, "peer_timeout_s": peer_timeout_s, "drain_timeout_s": DRAIN_TIMEOUT_S}
    prefill.call("start", "KVSender", pdfsm.Config(host=ADDRESSES["prefill"], **settings))
    decode.call("start", "KVReceiver", pdfsm.Config(host=ADDRESSES["decode"], **settings))

    prefill.call("command", f"tc qdisc add dev prefill root {SLOW_LINK}")
    prefill.call("send", 1)
    decode.call("receive", 1, settings["port"])
    received = decode.call("await_bytes", CUT_AFTER_BYTES)
    cut_at = time.monotonic()
    prefill.call("command", "ip link set dev prefill down")
    print(f"{path}: link cut after {received / 2**20:.1f} of 32 MiB")
    limit_s = peer_timeout_s + DRAIN_TIMEOUT_S + GRACE_S
    for name, (event, ended_at) in endings(sides).items():
        require(isinstance(event, pdfsm.Failed), f"{name} ended with {event}")
        print(f"  {name} failed {ended_at - cut_at:.1f} s later with {event.reason.name}: {event.detail}")
        require(event.reason is pdfsm.FailureReason.PEER_LOST, f"{name} blames something else")
        require(ended_at - cut_at < limit_s, f"{name} took more than {limit_s:g} s")

    decode.call("clear")
    prefill.call("command", "tc qdisc del dev prefill root")
    prefill.call("command", "ip link set dev prefill up")
    time.sleep(1)
    require(not decode.call("wrong_values", 0), "the failed request's pages changed after its ending")
    print("  link restored; the failed request's pages stay untouched")

    prefill.call("send", 2)
    decode.call("receive", 2, settings["port"])
    for name, (event, _) in endings(sides).items():
        require(not isinstance(event, pdfsm.Failed), f"after the restore, {name} ended with {event}")
    require(not decode.call("wrong_values", 2), "the new request has wrong values")
    print("  a new request on the same pages is done, and every value is right")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--path", choices=["staged", "direct"], help="one of Mooncake's paths; the default is both"
    )
    parser.add_argument("--peer-timeout-s", type=float, default=3.0)
    options = parser.parse_args()
    if not 0 < options.peer_timeout_s <= 20:
        parser.error("--peer-timeout-s must be above 0 and at most 20")
    try:
        for path in [options.path] if options.path else ["staged", "direct"]:
            with linked_pair() as sides:
                cut_and_restore(sides, path, options.peer_timeout_s)
    except NotPermitted as error:
        print(f"cut-link cannot run here: {error}. See --help.", file=sys.stderr)
        return NOT_PERMITTED
    except (Broken, ImportError) as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
