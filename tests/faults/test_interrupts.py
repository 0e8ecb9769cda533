"""A real SIGINT at any moment of a call. The call has happened or it has not, and the endpoint serves on."""

import itertools
import signal
import sys

import pytest

import pdfsm
from pdfsm.runtime import interrupts
from tests.cluster import shuffled_pair, transfer, until
from tests.faults import planted
from tests.faults.planted import await_idle
from tests.pools import Pool, attention

SHAPE = attention()
CONFIG = {"port": 0, "transport": "local", "staging_bytes": 1 << 16}
SOURCE, DESTINATION = shuffled_pair(1)


class Interrupter:
    """Raises SIGINT at one of the moments when Python looks for signals: a function's start, a C call's end.

    While pdfsm defers the signal all moments are alike, so only each `stride`th of them counts.
    """

    def __init__(self, moment, stride):
        self.left, self.stride, self.deferred, self.fired = moment, stride, 0, False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.terminations = []
        signal.signal(signal.SIGTERM, lambda *_: self.terminations.append(True))

    def __call__(self, function, *args, **kwargs):
        """The function's result, or `KeyboardInterrupt`."""
        if self.fired:
            return function(*args, **kwargs)
        try:
            sys.setprofile(self._count)
            result = function(*args, **kwargs)
        except KeyboardInterrupt:
            result = KeyboardInterrupt
        finally:
            sys.setprofile(None)
        assert self.fired == (result is KeyboardInterrupt), "the interrupt was swallowed"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self.fired:
            signal.raise_signal(signal.SIGTERM)
            assert self.terminations, "the host's other handler is still deferred"
        return result

    def _count(self, frame, event, _):
        if event not in ("call", "c_return") or self.fired or frame.f_code.co_filename == __file__:
            return
        is_deferred = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        if is_deferred and frame.f_code.co_filename != interrupts.__file__:
            self.deferred += 1
            if self.deferred % self.stride:
                return
        self.left -= 1
        if self.left < 0:
            self.fired = True
            signal.raise_signal(signal.SIGINT)


def run_request(ends, pools, room, victim, interrupt, in_a_burst):
    """A host that repeats an interrupted call. A `ValueError` then tells it that the first had happened."""

    def call(side, name, *args):
        method = getattr(ends[side], name)
        if in_a_burst:
            ends[side]._handed_s = float("inf")
        result = interrupt(method, *args) if (side, name) == victim else method(*args)
        if result is KeyboardInterrupt:
            try:
                result = method(*args)
            except ValueError as error:
                assert any(words in str(error) for words in ("is live", "last chunk", "pages already"))
        return result

    def have_ended():
        for side, history in enumerate(events):
            history += call(side, "poll")
            call(side, "wait", 0.0001)
        return all(len(history) == 2 for history in events)

    name, events = f"r{room}", ([], [])
    pools[0].fill(SOURCE, 8, room)
    pools[1].expect(DESTINATION, 8, room)
    call(0, "register", name, room)
    call(1, "register", name, pdfsm.BootstrapInfo("127.0.0.1", ends[0].port, room))
    call(1, "receive", name, DESTINATION, 8)
    call(0, "send", name, SOURCE, 8)
    try:
        until(have_ended)
    except AssertionError as error:
        error.add_note(f"moment {room}: {events}\n{ends[0].story(name)}\n{ends[1].story(name)}")
        raise
    bootstrapped = pdfsm.Bootstrapped(name)
    assert events == ([bootstrapped, pdfsm.Succeeded(name)], [bootstrapped, pdfsm.RemotePrefillDone(name)])
    assert not pools[1].wrong_bytes()


CALLS = {
    "sender's register": (0, "register"),
    "sender's send": (0, "send"),
    "sender's send in a burst": (0, "send"),
    "sender's poll": (0, "poll"),
    "receiver's register": (1, "register"),
    "receiver's receive": (1, "receive"),
    "receiver's receive in a burst": (1, "receive"),
    "receiver's poll": (1, "poll"),
    "receiver's wait": (1, "wait"),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupted_call_loses_no_request(cluster, call):
    def serve(host):
        pools = Pool(SHAPE), Pool(SHAPE)
        config = pdfsm.Config(**CONFIG, max_top_logprobs=0)
        ends = [
            kind(pool.cache, config, metadata=pdfsm.MetadataBuffers(1))
            for kind, pool in zip((pdfsm.KVSender, pdfsm.KVReceiver), pools, strict=True)
        ]
        for moment in range(60 if "poll" in call else 1000):
            interrupt = Interrupter(moment, 100)
            run_request(ends, pools, moment, CALLS[call], interrupt, "burst" in call)
            if not interrupt.fired and "poll" not in call:
                break
        for host.endpoint in ends:
            until(lambda: not planted.leftovers(host))
            assert host.endpoint.stats().healthy and host.endpoint.drain() == []
        return moment

    assert cluster.side().run(serve)[0] > 10


@pytest.mark.parametrize("doorbell", ["shared", "socket"])
def test_an_interrupted_poll_keeps_its_group_in_step(cluster, doorbell):
    def poll_to_the_end(host, moment):
        interrupt, events = Interrupter(moment, 100), []
        host.endpoint.register("r", moment)
        host.endpoint.abort("r")
        while not events:
            polls = host.endpoint._sync.polls
            events = interrupt(host.endpoint.poll) if host.rank else host.endpoint.poll()
            if events is KeyboardInterrupt:
                events = host.endpoint.poll() if host.endpoint._sync.polls == polls else []
        return events

    def serve(host):
        return [poll_to_the_end(host, moment) for moment in range(60)]

    sender = cluster.side(2)
    if doorbell == "socket":
        sender.run(planted.take_the_socket_doorbell)
    first, second = sender.start("KVSender", SHAPE, **CONFIG).run(serve)
    assert first == second and all(event.reason is pdfsm.FailureReason.ABORTED for (event,) in first)


def test_an_interrupted_drain_keeps_its_events_for_the_next_call(cluster):
    def serve(host):
        cache = Pool(SHAPE).cache
        for moment in itertools.count():
            receiver, interrupt = pdfsm.KVReceiver(cache, pdfsm.Config(**CONFIG)), Interrupter(moment, 10**6)
            receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, moment))
            receiver.abort("r")
            if (events := interrupt(receiver.drain)) is KeyboardInterrupt:
                events = receiver.drain()
            assert [type(each) for each in events if type(each) is not pdfsm.Bootstrapped] == [
                pdfsm.Failed
            ], moment
            if not interrupt.fired:
                break
        return moment

    port = cluster.sender(SHAPE, **CONFIG).port
    assert cluster.side().run(serve)[0] > 10


@pytest.mark.parametrize("kind", ["KVSender", "KVReceiver"])
def test_an_interrupted_constructor_leaves_nothing(cluster, kind):
    def construct(host, moment):
        made = Interrupter(moment, 3000)(getattr(pdfsm, kind), host.pool.cache, pdfsm.Config(**config))
        host.endpoint = None if made is KeyboardInterrupt else made
        return host.endpoint is not None

    side = cluster.side().start(kind, SHAPE, **CONFIG)
    config = CONFIG | {"port": side.port or 0}
    side.close()
    side.run(lambda host: vars(host).update(endpoint=None))
    before = side.run(planted.footprint)
    for moment in itertools.count():
        if side.run(lambda host, moment=moment: construct(host, moment))[0]:
            break
        try:
            planted.await_footprint(side, before)
        except AssertionError as error:
            error.add_note(f"moment {moment}")
            raise
    assert moment > 10
    other = cluster.receiver(SHAPE) if kind == "KVSender" else cluster.sender(SHAPE)
    transfer(*((side, other) if kind == "KVSender" else (other, side)))
    await_idle(side)
