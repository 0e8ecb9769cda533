"""What happens during the forward pass, and who takes the turns afterwards."""

import sys
import threading
import time

import pytest

import pdfsm
from pdfsm.runtime.turn import Turn
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
STAGED = [{"transport": "local"}, {"transport": "tcp", "transport_options": {"path": "staged"}}]


class Pass:
    """What a GPU's event is to `send`."""

    is_layerwise, done = False, 0

    def poll_interval_s(self, layers, wake):
        return 0.00025

    def layers_done(self):
        return self.done


def send_ahead(sender, receiver):
    def send(host):
        host.forward, ready_event = Pass(), sys.modules["pdfsm.kernels.ready_event"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ready_event, "record", lambda device: host.forward)
            host.endpoint.send("r", SOURCE, 30)

    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", DESTINATION, 30)
    sender.run(send)
    until(lambda: sender.run(lambda host: len(host.endpoint._live["r"].deferred))[0])


@pytest.mark.parametrize("config", STAGED, ids=["shared memory", "tcp"])
def test_a_slot_is_granted_ahead_and_filled_without_another_word_from_the_receiver(cluster, config):
    sender, receiver = cluster.sender(SHAPE, **config), cluster.receiver(SHAPE, **config)
    transfer(sender, receiver, "warm", 2)
    send_ahead(sender, receiver)
    receiver.expect(DESTINATION, 30, 1)
    sender.fill(SOURCE, 30, 1)  # Only now are the values there.
    asked = sender.run(lambda host: host.endpoint._manager.heard)[0]
    sender.run(lambda host: setattr(host.forward, "done", sys.maxsize))
    succeed("r", sender, receiver)
    assert sender.run(lambda host: host.endpoint._manager.heard) == [asked + 1]  # That is `Finished`.


@pytest.mark.parametrize("aborts", ["sender", "receiver"])
def test_a_slot_that_waits_for_a_stuck_pass_delays_nobody_and_comes_back(cluster, aborts):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    transfer(sender, receiver, "warm", 2, pages=64)
    send_ahead(sender, receiver)
    begin(sender, receiver, "other", 3, SOURCE[16:], DESTINATION[16:], 30)
    succeed("other", sender, receiver)
    (sender if aborts == "sender" else receiver).abort("r")
    assert all(isinstance(each, pdfsm.Failed) for each in endings("r", sender, receiver))
    planted.await_idle(sender, receiver)


def test_a_length_that_differs_is_found_before_the_pass_ends(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", DESTINATION, 20)
    sender.run(lambda host: host.endpoint.send("r", SOURCE, 30, ready=host.endpoint.begin_forward()))
    assert {each.reason for each in endings("r", sender, receiver)} == {pdfsm.FailureReason.REQUEST_MISMATCH}


def test_a_waiting_host_takes_the_turns_and_then_hands_them_back(cluster):
    def wait_for_the_end(host):
        takers, deliver = set(), Turn._deliver
        Turn._deliver = lambda *about: takers.add(threading.current_thread().name) or deliver(*about)
        host.endpoint.poll()
        assert host.endpoint.wait(30)
        Turn._deliver = deliver
        return takers

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    sender.fill(SOURCE, 30, 1)
    receiver.expect(DESTINATION, 30, 1)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", DESTINATION, 30)
    until(lambda: sender.history("r") and receiver.history("r"), sender, receiver)
    sender.run(lambda host: threading.Timer(0.5, host.endpoint.send, ("r", SOURCE, 30)).start())
    assert receiver.run(wait_for_the_end) == [{"MainThread"}]
    succeed("r", sender, receiver)
    begin(sender, receiver, "unpolled", 2, SOURCE, DESTINATION, 30)
    until(receiver.is_intact)


def test_closing_ends_the_wait_of_another_thread(cluster):
    def close_under(host):
        results = []
        waiters = [threading.Thread(target=lambda: results.append(host.endpoint.wait(60))) for _ in range(2)]
        for each in waiters:
            each.start()
        time.sleep(0.2)
        host.endpoint.close()
        for each in waiters:
            each.join(10)
        return results

    assert cluster.receiver(SHAPE).run(close_under) == [[True, True]]
