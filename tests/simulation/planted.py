"""Bugs that the simulator must catch. Each edits a copy of a spec, or replaces a method."""

import shutil

import attrs

from pdfsm._lifecycles import load_machines
from pdfsm.fsm.agreement import Entry
from pdfsm.fsm.driver import Driver
from pdfsm.fsm.loader import shipped_specs
from pdfsm.protocol.incoming import Incoming
from pdfsm.protocol.intake import Intake
from pdfsm.protocol.outgoing import Outgoing
from pdfsm.layout.ring import Ring
from pdfsm.protocol.room import Room


@attrs.frozen
class Bug:
    promise: str
    plant: object


def edit(spec, old, new):
    def plant(directory, patch):
        path = directory / f"{spec}.toml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return plant


def replace(owner, name, method):
    def plant(directory, patch):
        if kind := getattr(getattr(owner, name), "kind", None):
            method.kind = kind  # It stays a guard or an action.
        patch.setattr(owner, name, method)

    return plant


def machines_with(bug, directory, patch):
    shutil.copytree(shipped_specs(), directory, dirs_exist_ok=True)
    bug.plant(directory, patch)
    return load_machines(directory)


def _emit_twice(self, ballots, count=Driver.count):
    count(self, ballots)
    self.events += self.events[-1:]


def _emit_in_own_order(self, ballots, count=Driver.count):
    count(self, ballots)
    self.events.sort(key=lambda event: event.request_id, reverse=bool(self.rank))


def _any_rank_is_enough(self, signal, rule, verdict=Entry.verdict):
    return verdict(self, signal, "any" if signal == "complete" else rule)


def _skip_a_state(self, ballots, count=Driver.count):
    count(self, ballots)
    for record in self.voters.values():
        record.state = record.state.replace("Bootstrapped", "Transferring")


def _trust_every_read(self, copy):
    return copy.piece.landed is not None or not copy.piece.leg.peer.terms.verify


def _rush_the_layers(self):
    return self.stages


BUGS = {
    "events are repeated": Bug("one ending", replace(Driver, "count", _emit_twice)),
    "one rank's bytes are enough": Bug("done means right", replace(Entry, "verdict", _any_rank_is_enough)),
    "layers go before they are computed": Bug(
        "done means right", replace(Outgoing, "_passed", property(_rush_the_layers))
    ),
    "the host's stream is not awaited": Bug(
        "done means right", replace(Incoming, "await_gate", lambda self, gate: None)
    ),
    "a read in place is not confirmed": Bug(
        "done means right", replace(Incoming, "is_confirmed", _trust_every_read)
    ),
    "there is no drain": Bug(
        "final means hands off", replace(Incoming, "is_quiet", lambda self: self.failure is not None)
    ),
    "an error counts as proof that writing has stopped": Bug(
        "final means hands off", replace(Intake, "_retire", lambda self, piece: self.release(piece))
    ),
    "a slot is reused while its write may land": Bug(
        "done means right", replace(Intake, "_retire", lambda self, piece: self.release(piece))
    ),
    "ranks order their events differently": Bug("ranks agree", replace(Driver, "count", _emit_in_own_order)),
    "an unclaimed room has no deadline": Bug(
        "nothing hangs", replace(Outgoing, "blame_no_claim", lambda self: None)
    ),
    "ring slots are not given back": Bug(
        "nothing leaks", replace(Ring, "give_back", lambda self, offset: None)
    ),
    "a failed request keeps its slot": Bug(
        "nothing leaks", edit("kv_receive", 'to = "Failed", do = ["free_slot", ', 'to = "Failed", do = [')
    ),
    "the late side is not told": Bug(
        "a bad request fails alone", replace(Room, "all_were_told", lambda self: True)
    ),
    "code changes a state": Bug("the spec is what runs", replace(Driver, "count", _skip_a_state)),
}
