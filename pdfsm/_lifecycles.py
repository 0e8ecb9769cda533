"""Which record class lives which spec, and a folder's specs bound to them."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from pdfsm._config import Config, timeouts
from pdfsm.fsm import folder, loader
from pdfsm.fsm.functions import Functions
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.record import Record
from pdfsm.fsm.spec import VERSION, SpecError
from pdfsm.protocol.link.connection import Connection
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest
from pdfsm.protocol.receive.kv import KVRecvRequest
from pdfsm.protocol.receive.pending_claim import PendingClaim
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.route import Route
from pdfsm.protocol.receive.session import RecvSession
from pdfsm.protocol.receive.transfer import Transfer
from pdfsm.protocol.send.embedding import EmbeddingSendRequest
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVSendRequest
from pdfsm.protocol.send.room import Room
from pdfsm.protocol.send.session import SendSession
from pdfsm.protocol.send.transfer import SendTransfer

RECORDS: tuple[type[Record], ...] = (
    KVSendRequest, KVFanOutRequest, KVRecvRequest, EmbeddingSendRequest, EmbeddingRecvRequest,
    SendSession, RecvSession, SendTransfer, Transfer, Room, PendingClaim, Route, Peer, Connection, RecvBuffer,
)  # fmt: skip


class Lifecycles(NamedTuple):
    machines: Mapping[str, Machine]
    digest: str
    """Of the merged specs, and of the Python files that they name."""
    skipped: list[Path]


def load_lifecycles(directory: str | PurePath | None) -> Lifecycles:
    """The folder may hold specs of any version. What it lacks comes from the shipped ones."""
    return _shipped() if directory is None else _load(Path(directory))


def shipped_machines() -> Mapping[str, Machine]:
    return _shipped().machines


def read_folder(directory: Path) -> dict[str, Merged]:
    """Merged, but not validated."""
    if not directory.is_dir():
        raise SpecError(directory, "folder", "does not exist")
    names, read = [record.SPEC for record in RECORDS], loader.merge
    known = {path.stem for path in loader.shipped_specs().rglob("*.toml")}
    if {loader.version_in(directory, name) for name in sorted(known)} - {None, VERSION}:
        from pdfsm.migrate.specs import read
    found = {name: read(name, directory) for name in names}
    folder.check(directory, found)
    return found


def _load(directory: Path) -> Lifecycles:
    merged, known, functions = read_folder(directory), timeouts(Config()), Functions(directory)
    specs = {record: loader.validate(merged[record.SPEC], record, known, functions) for record in RECORDS}
    digest = hashlib.sha256(msgspec.msgpack.encode([list(specs.values()), functions.sources]))
    machines = {record.SPEC: Machine(spec, record, functions.found) for record, spec in specs.items()}
    skipped = [] if directory == loader.shipped_specs() else folder.skipped_files(directory, merged)
    return Lifecycles(machines, digest.hexdigest()[:16], skipped)


@functools.cache
def _shipped() -> Lifecycles:
    return _load(loader.shipped_specs())
