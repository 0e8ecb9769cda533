"""What each record really keeps from others, as the tables around it show. Its spec must say the same."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.record import Record
from pdfsm.runtime.executor import CommandExecutor


class Holds:
    """As of the end of one turn. Each method answers for one lifecycle, with a truth for each resource."""

    def __init__(self, executor: CommandExecutor, records: Collection[Any]) -> None:
        self._executor, self._records = executor, records
        self._manager: Any = executor.manager
        self._written = {each for record in records for each in getattr(record, "page_holds", None) or ()}

    def check(self, record: Record) -> None:
        """A name that no method knows is only a remark in a user's spec."""
        state = self._manager.driver.machines[record.SPEC].spec.states[record.state]
        for name, is_held in _METHODS[record.SPEC](self, record).items():
            if bool(is_held) != (name in state.holds) and not (is_held and name in state.may_hold):
                problem = (
                    f"holds its {name}, and its spec does not say so" if is_held else f"lacks its {name}"
                )
                raise Violation(Property.HOLDS, f"a {record.SPEC} in {record.state} {problem}")

    def _send(self, request: Any) -> dict[str, object]:
        return {
            "room": request.room and request.room.request is request,
            "source": request.chunks or request.writes or request.deferred,
            "metadata slot": request.slot and request.slot.holds_slot,
        }

    def _receive(self, request: Any) -> dict[str, object]:
        """Once it has ended it has no sources, and the host sees whatever is still written."""
        return {
            "rooms": any(request in each for each in self._manager.senders.rooms.values()),
            "destination": request.sources and any(each.request is request for each in self._written),
            "metadata slot": request.slot and request.slot.holds_slot,
        }

    def _send_session(self, session: Any) -> dict[str, object]:
        return {"claim": session.peer.sessions.get(session.claim.claim_id) is session}

    def _recv_session(self, session: Any) -> dict[str, object]:
        return {
            "claim": session.peer.sessions.get(session.claim_id) is session,
            "place in the queue": session in session.peer.waiting,
            "destination": session in self._written,
        }

    def _send_transfer(self, transfer: Any) -> dict[str, object]:
        waiting = [job for each in transfer.peer.connections.live for job in each.waiting]
        summed = [getattr(task, "about", None) for task in self._executor.tasks]
        return {
            "job": any(
                getattr(job, "owner", None) is transfer
                for job in (*self._executor.running, *waiting, *summed)
            )
        }

    def _transfer(self, transfer: Any) -> dict[str, object]:
        return {"slot": transfer.offset is not None, "pages": transfer.page_holds is not None}

    def _room(self, room: Any) -> dict[str, object]:
        rooms, sessions = (
            self._manager.rooms,
            (each for claimant in room.claimants for each in claimant.sessions),
        )
        return {
            "claims": any(each.peer.sessions.get(each.claim.claim_id) is each for each in sessions),
            "request": room.request,
            "place among the endings": room
            in (rooms.endings.get(room.number), rooms.doubts.get(room.number)),
        }

    def _pending_claim(self, claim: Any) -> dict[str, object]:
        route = self._manager.routes.searches.get(claim.source.server)
        ended = route.ended.get(claim.source.info.room, ()) if route else ()
        return {"place at the route": route and (claim in route.waiting or claim in ended)}

    def _route(self, route: Any) -> dict[str, object]:
        return {"pending claims": route.waiting or route.ended}

    def _peer(self, peer: Any) -> dict[str, object]:
        is_listed = self._manager.peers.get(peer.link) is peer
        return {
            "link": is_listed,
            "connection": any("usable" in each.sets for each in peer.connections.live),
            "share of the ring": is_listed and getattr(peer, "transfers", None),
        }

    def _connection(self, connection: Any) -> dict[str, object]:
        return {
            "connection": connection in self._executor.remotes,
            "waiting jobs": connection.waiting,
            "running jobs": any(job.connection is connection for job in self._executor.running),
            "jobs in doubt": connection.in_doubt,
        }

    def _recv_buffer(self, buffer: Any) -> dict[str, object]:
        return {
            "registration": buffer.info and buffer.path in self._executor.registrations,
            "transfers": buffer.exposed,
        }


_METHODS: dict[str, Callable[[Holds, Any], dict[str, object]]] = {
    **dict.fromkeys(["kv_send", "kv_fan_out", "embedding_send"], Holds._send),
    **dict.fromkeys(["kv_receive", "embedding_receive"], Holds._receive),
    **{name[1:]: method for name, method in vars(Holds).items() if name[:1] == "_" != name[1:2]},
}
