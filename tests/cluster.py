"""Endpoints in real processes, with real gloo groups, driven call by call from the test."""

import datetime
import multiprocessing
import operator
import os
import signal
import tempfile
import time
import traceback

import cloudpickle

import pdfsm

_context = multiprocessing.get_context("forkserver")
# Each process is forked from one that has imported torch, so it starts in milliseconds.
_context.set_forkserver_preload(["tests.preload"])
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", 60))  # An emulated machine needs more.


class Host:
    """Lives in a rank's process. Functions given to `run` get it, and may keep what they like on it."""

    def __init__(self, rank, ranks, store):
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        self.rank, self.ranks, self.group, self.pool, self.endpoint = rank, ranks, None, None, None
        if ranks > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            timeout = datetime.timedelta(seconds=PATIENCE_S)
            dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
            self.group = dist.group.WORLD

    def start(self, kind, shape, config, options):
        from tests.pools import Pool

        self.pool = None if shape is None else Pool(shape, self.rank, self.ranks)
        cache = [] if shape is None else [self.pool.cache]
        self.endpoint = getattr(pdfsm, kind)(*cache, pdfsm.Config(**config), self.group, **options)
        return getattr(self.endpoint, "port", None)


def _serve(pipe, *place):
    host = Host(*place)
    while True:
        try:
            function = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            pipe.send_bytes(cloudpickle.dumps((function(host), None)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send_bytes(cloudpickle.dumps((None, error)))


class Rank:
    def __init__(self, *place):
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, *place), daemon=True)
        self.process.start()
        theirs.close()

    def submit(self, function):
        self.pipe.send_bytes(cloudpickle.dumps(function))

    def outcome(self):
        assert self.pipe.poll(PATIENCE_S), "a rank hangs"
        return cloudpickle.loads(self.pipe.recv_bytes())

    def kill(self):
        self.process.kill()
        self.process.join()

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)


class Side:
    """The ranks of one group. An unknown method is called on every rank's endpoint: `side.abort("r")`."""

    def __init__(self, ranks):
        self.ranks, self.events, self.port = ranks, [], None

    def run(self, function):
        """Calls `function(host)` on all ranks at once, and returns their results."""
        for rank in self.ranks:
            rank.submit(function)
        outcomes = [rank.outcome() for rank in self.ranks]
        for _, error in outcomes:
            if error is not None:
                raise error
        return [result for result, _ in outcomes]

    def only(self, *ranks):
        return Side([self.ranks[rank] for rank in ranks])

    def start(self, kind, shape=None, options=None, **config):
        config = {"port": 0, **config}
        self.port = self.run(lambda host: host.start(kind, shape, config, options or {}))[0]
        self.host = config.get("advertise_host") or config.get("host", "127.0.0.1")
        return self

    def __getattr__(self, name):
        owner = "pool" if name in ("fill", "expect", "wrong_bytes", "snapshot") else "endpoint"

        def call(*args, **kwargs):
            method = operator.attrgetter(f"{owner}.{name}")
            return self.run(lambda host: method(host)(*args, **kwargs))

        return call

    def info(self, room, **fields):
        return pdfsm.BootstrapInfo(self.host, self.port, room, **fields)

    def poll(self):
        """Every poll of every test checks that the ranks agree."""
        first, *others = self.run(lambda host: host.endpoint.poll())
        assert all(events == first for events in others), f"the ranks disagree: {[first, *others]}"
        self.events += first
        return first

    def history(self, request_id):
        return [event for event in self.events if event.request_id == request_id]

    def final(self, request_id):
        """The request's ending, if it has one. Clear `events` before reusing an id."""
        history = [event for event in self.history(request_id) if not isinstance(event, pdfsm.UserEvent)]
        endings = [event for event in history if not isinstance(event, pdfsm.Bootstrapped)]
        if not endings:
            return None
        assert endings == history[-1:], f"something followed the ending: {history}"
        assert len(history) == 2 or (len(history) == 1 and isinstance(endings[0], pdfsm.Failed)), history
        return endings[0]

    def is_intact(self):
        return not any(self.wrong_bytes())

    def kill(self):
        for rank in self.ranks:
            rank.kill()

    def freeze(self):
        for rank in self.ranks:
            rank.freeze()

    def thaw(self):
        for rank in self.ranks:
            rank.thaw()


class Cluster:
    def __init__(self):
        self._folder, self._sides = tempfile.TemporaryDirectory(), []

    def side(self, ranks=1):
        """Processes with no endpoint yet, so that a test can first plant a fault in them."""
        store = os.path.join(self._folder.name, str(len(self._sides)))
        self._sides.append(Side([Rank(rank, ranks, store) for rank in range(ranks)]))
        return self._sides[-1]

    def sender(self, shape, ranks=1, **config):
        return self.side(ranks).start("KVSender", shape, **config)

    def receiver(self, shape, ranks=1, **config):
        return self.side(ranks).start("KVReceiver", shape, **config)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for side in self._sides:
            side.kill()
            for rank in side.ranks:
                rank.pipe.close()
        self._folder.cleanup()


def until(condition, *sides):
    """Polls the sides, if any, until the condition holds, and returns its value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting, after {[side.events[-5:] for side in sides]}"
        if not [event for side in sides for event in side.poll()]:
            time.sleep(0.003)
    return value


def endings(request_id, *sides):
    until(lambda: all(side.final(request_id) for side in sides), *sides)
    return [side.final(request_id) for side in sides]


def begin(sender, receiver, request_id, room, source, destination, num_tokens, prefix_tokens=0, **send):
    """Starts one whole request, whose values follow from its room."""
    sender.fill(source, num_tokens, room)
    receiver.expect(destination, num_tokens, room, prefix_tokens)
    sender.register(request_id, room)
    receiver.register(request_id, sender.info(room))
    receiver.receive(request_id, destination, num_tokens, prefix_tokens=prefix_tokens)
    sender.send(request_id, source, num_tokens, **send)


def succeed(request_id, sender, receiver):
    """Both sides end well, and every byte of both pools is as it should be."""
    sent, done = endings(request_id, sender, receiver)
    assert sent == pdfsm.Succeeded(request_id)
    assert isinstance(done, pdfsm.RemotePrefillDone), done
    assert sender.is_intact() and receiver.is_intact()
    return done


def transfer(sender, receiver, request_id="r", room=1, num_tokens=30, prefix_tokens=0, pages=64, **send):
    """One request over shuffled pages."""
    source, destination = shuffled_pair(room, pages)
    begin(sender, receiver, request_id, room, source, destination, num_tokens, prefix_tokens, **send)
    return succeed(request_id, sender, receiver)


def shuffled_pair(seed, pages=64):
    from tests.pools import shuffled

    return shuffled(pages, 2 * seed, pages), shuffled(pages, 2 * seed + 1, pages)
