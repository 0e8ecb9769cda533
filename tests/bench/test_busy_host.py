"""A busy host holds the GIL, never waits, and starts anywhere in its step."""

import sys
import threading

from pdfsm.bench.actors import timing
from pdfsm.bench.actors.ends import End
from pdfsm.bench.actors.host import Host
from pdfsm.bench.work import BUSY_STEP_S, Job, Place, Setup, Shape


def test_no_other_thread_runs_while_the_gil_is_held():
    go, ran, interval_s = threading.Event(), [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    thread.start()
    sys.setswitchinterval(60)  # So only a release of the GIL could let the thread in.
    try:
        go.set()
        timing.hold_gil(0.05)
        assert not ran
    finally:
        sys.setswitchinterval(interval_s)
        thread.join()


class EndsAtThirdPoll(End):
    """Its `wait` raises."""

    def register(self, job, sender):
        self.events = [[(job.room, False)]]

    def hand_over(self, job):
        self.events = [[], [], [(job.room, True)]]

    def poll(self):
        return self.events.pop(0) if self.events else []


def test_only_the_first_step_after_send_is_cut_short_and_at_random(monkeypatch, tmp_path):
    holds_s = []
    monkeypatch.setattr(timing, "hold_gil", holds_s.append)
    monkeypatch.setattr(Host, "_open", lambda _: EndsAtThirdPoll())
    monkeypatch.setattr(Host, "_await", lambda host, _: host._end.poll())
    place, setup = Place("127.0.0.1", str(tmp_path), None, None, None), Setup("kv", Shape(2, 1, 2, 1), 2)
    host, firsts_s = Host(place, setup, True, "", 0, 1), set()
    for room in range(20):
        host.take([Job(room, [1], [1], 1)], bootstrap=True)
        holds_s.clear()
        assert len(host.run_holding_gil().steps_s) == 3
        firsts_s.add(holds_s.pop(-3))
        assert set(holds_s) == {BUSY_STEP_S}
    assert len(firsts_s) == 20 and max(firsts_s) <= BUSY_STEP_S
