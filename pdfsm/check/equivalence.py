"""Drops the differences that decide nothing, so that equal states are seen to be equal."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any

import attrs
import msgspec

from pdfsm.check.fake.memory import RINGS_BASE
from pdfsm.check.fake.rank import Rank
from pdfsm.check.scenario import Scenario
from pdfsm.fsm.driver import Driver
from pdfsm.fsm.record import Record
from pdfsm.protocol.link.commands import Post
from pdfsm.transports.staging import MIN_PATIENCE_S, StagedTransport


def normalise(rank: Rank, scenario: Scenario) -> None:
    for peer in () if scenario.loses_messages else rank.manager.peers.values():
        peer.sent, peer.received = min(peer.sent, 1), min(peer.received, 1)
    _sort_clocks_and_votes(rank.driver)
    rank.invariants.records = dict.fromkeys(sorted(rank.invariants.records, key=_record_name))
    _reset_patience(rank)
    _clear_idle_rings(rank)


def normalised(post: Post, scenario: Scenario) -> Post:
    """Where no message is lost or repeated, each is the next one, however many came before it."""
    if scenario.loses_messages or post.message.sequence <= 1:
        return post
    return attrs.evolve(post, message=msgspec.structs.replace(post.message, sequence=1))


def _sort_clocks_and_votes(driver: Driver) -> None:
    """Any clock may run out first. The order of votes matters only if they carry something."""
    for timeout, due in driver.clocks.items():
        if due:
            driver.clocks[timeout] = OrderedDict.fromkeys(sorted(due, key=_clock_name), 1.0)
    for entry in driver.tally.entries.values():
        entry.votes = {
            signal: votes if any(votes.values()) else dict(sorted(votes.items()))
            for signal, votes in sorted(entry.votes.items())
        }


def _clock_name(clock: tuple[Record, str]) -> tuple[str, ...]:
    record, signal = clock
    return signal, *_record_name(record)


def _record_name(record: Record) -> tuple[str, ...]:
    names = (str(getattr(record, name, "")) for name in ("id", "number", "link", "path", "claim_id"))
    return record.SPEC, *names, str(getattr(getattr(record, "claim", None), "claim_id", "")), record.state


def _reset_patience(rank: Rank) -> None:
    """A step says when a write has outlasted it."""
    for remote in rank.executor.remotes.values():
        connection: Any = remote.connection
        if hasattr(connection, "patience_s"):
            connection.patience_s = MIN_PATIENCE_S


def _clear_idle_rings(rank: Rank) -> None:
    """Whoever read what was left in them would find junk."""
    if rank.manager.IS_SENDER:
        rings = [each.ring for each in rank.executor.transports.values() if isinstance(each, StagedTransport)]
    else:
        rings = [each.ring for each in rank.manager.queue.buffers.values() if each.ring]
    values, end = rank.memory.values, math.inf if any(ring.used_bytes for ring in rings) else RINGS_BASE
    rank.memory.values = {address: values[address] for address in sorted(values) if address < end}
