"""Which record class lives which spec."""

from __future__ import annotations

import functools
from pathlib import Path

from pdfsm._config import Config, timeouts
from pdfsm.embedding.requests import EmbeddingIncoming, EmbeddingOutgoing
from pdfsm.fsm import loader
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.kv.requests import KVIncoming, KVOutgoing
from pdfsm.protocol.inlet import Inlet
from pdfsm.protocol.peer import Peer
from pdfsm.protocol.room import Room
from pdfsm.protocol.route import Route

RECORDS: tuple[type[Record], ...] = (
    KVOutgoing, KVIncoming, EmbeddingOutgoing, EmbeddingIncoming, Peer, Room, Route, Inlet,
)  # fmt: skip


def load_machines(directory: Path) -> dict[str, Machine]:
    known = timeouts(Config())
    return {
        record.SPEC: Machine(loader.load(directory / f"{record.SPEC}.toml", record, known), record)
        for record in RECORDS
    }


@functools.cache
def shipped_machines() -> dict[str, Machine]:
    return load_machines(loader.shipped_specs())
