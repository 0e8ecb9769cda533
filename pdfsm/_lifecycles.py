"""Which record class lives which spec."""

from __future__ import annotations

import functools
from pathlib import Path

from pdfsm._config import Config, timeouts
from pdfsm.compat.spec_folder import read_folder
from pdfsm.embedding.requests import EmbeddingRecvRequest, EmbeddingSendRequest
from pdfsm.fsm import loader
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.kv.requests import KVRecvRequest, KVSendRequest
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.route import Route
from pdfsm.protocol.receive.transfer import Transfer
from pdfsm.protocol.send.room import Room

RECORDS: tuple[type[Record], ...] = (
    KVSendRequest, KVRecvRequest, EmbeddingSendRequest, EmbeddingRecvRequest,
    Peer, Room, Route, RecvBuffer, Transfer,
)  # fmt: skip


def load_machines(directory: Path) -> dict[str, Machine]:
    """The folder may hold specs of either version. What it lacks comes from the shipped ones."""
    specs, known = read_folder(directory), timeouts(Config())
    return {
        record.SPEC: Machine(loader.validate(specs[record.SPEC], record, known), record) for record in RECORDS
    }


@functools.cache
def shipped_machines() -> dict[str, Machine]:
    return load_machines(loader.shipped_specs())
