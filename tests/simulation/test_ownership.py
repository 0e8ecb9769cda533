"""A record's fields are written by that record, and its state by the driver."""

import sys

from pdfsm.fsm.record import Record
from tools.simulator.run import simulate


def writers_of_other_records(monkeypatch, seeds):
    found = set()

    def assign(record, name, value):
        frame = sys._getframe(1)
        module = frame.f_globals["__name__"]
        if (
            module.startswith(("pdfsm.protocol", "pdfsm.runtime"))
            and frame.f_locals.get("self") is not record
        ):
            found.add(f"{frame.f_code.co_qualname} sets {type(record).__name__}.{name}")
        object.__setattr__(record, name, value)

    monkeypatch.setattr(Record, "__setattr__", assign)
    for seed in seeds:
        simulate(seed)
    return found


def test_no_record_edits_another(monkeypatch):
    assert writers_of_other_records(monkeypatch, range(60)) == set()


def test_an_edit_would_be_seen(monkeypatch):
    scope = {"__name__": "pdfsm.protocol.planted"}
    exec("def release(self): self.source.request.moved_bytes += 0; real(self)", scope)
    session = sys.modules["pdfsm.protocol.receive.session"].RecvSession
    scope["real"] = session.release
    monkeypatch.setattr(session, "release", scope["release"])
    assert any("moved_bytes" in each for each in writers_of_other_records(monkeypatch, range(3)))
