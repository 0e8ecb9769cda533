"""What the names of each older version of the specs are called in the next."""

from __future__ import annotations

from typing import TypeAlias

Renames: TypeAlias = dict[str, dict[str, str | None]]
"""By kind of name. None is a name without a counterpart, even if the next version has one spelt so."""

FILES_OF_1 = {"recv_buffer": "inlet"}
"""The version 1 name of each lifecycle that had another."""

# A child's case is tried before its base's, so it spells out what the order said in version 1.
ADDED_UNLESS = {(1, "embedding_receive", "complete", ("is_sharded",)): ("has_mixed_origins",)}

_REQUEST: Renames = {
    "signal": {"deserted": "rank_missing", "quiet": "drained"},
    "guard": {"is_quiet": "is_drained"},
    "action": {
        "halt": "stop",
        "share_the_blame": "join_collision",
        "blame_absent_ranks": "fail_missing_ranks",
        "blame_abort": "fail_abort",
        "blame_no_claim": "fail_no_claim",
        "blame_stall": "fail_stall",
    },
}
_SEND: Renames = {
    "signal": {"ready": "dst_ready", "pull": "requested", "prealloc_frame": "requested"},
    "guard": {"has_offered": "has_announced"},
    "action": {
        "offer": "announce_chunk",
        "bind_step": "watch_layers",
        "await_copy_event": "watch_layers",
        "write": "join_write",
        "blame_fingerprint": "fail_fingerprint",
        "blame_order": "fail_bounds",
        "blame_shards": "fail_shards",
        "decline": None,
    },
    "resource": {"source pages": "source", "tensor": "source"},
}
# What these specs said of a piece belongs to the lifecycle `transfer`, which all payloads share.
_RECEIVE: Renames = {
    "signal": {
        "offered": "chunk_ready",
        **dict.fromkeys(["granted", "landed", "dropped", "copied", "drain_overdue"]),
    },
    "guard": {
        "has_offer": "has_chunk",
        **dict.fromkeys(["reads_in_place", "ring_is_unregistered", "is_in_place", "is_confirmed"]),
        **dict.fromkeys(["copy_failed", "has_another_path", "checksums_differ"]),
    },
    "action": {
        "queue_pulls": "queue_slices",
        "finish_leg": "finish_session",
        "blame_mixed_origins": "fail_mixed_origins",
        "blame_collision": "fail_collision",
        "blame_lost_claim": "fail_lost_claim",
        "blame_offer": "fail_chunk",
        "blame_peer": "fail_peer",
        "blame_unreached": "fail_unreached",
        **dict.fromkeys(["register_ring", "send_pull", "send_register_frame", "send_prealloc_frame"]),
        **dict.fromkeys(["copy_in", "count_piece", "discard_piece", "ask_if_still_held", "fall_back"]),
        **dict.fromkeys(["blame_copy", "blame_checksum", "fence"]),
    },
    "resource": {"room": "rooms", "destination pages": "destination", "tensors": "destination"},
}
_PEER: Renames = {
    "signal": {"hushed": "ping_due", "silent": "peer_timeout", "register_frame": None},
    "action": {"compare_cards": "compare_infos", "note_ring": None},
    "resource": {"copy plans": "connection"},
}
_ROOM: Renames = {"action": {"seat": "pair", "turn_away": "reject_claim", "start_afresh": "reset"}}
_INLET: Renames = {
    "signal": {
        "orphaned": "retired",
        "destroyed": "fenced",
        **dict.fromkeys(["cleared", "overdue", "settled"]),
    },
    "guard": dict.fromkeys(["has_no_orphans", "has_overdue_orphans"]),
    "action": {
        "open": "register",
        "admit": "note_descriptor",
        "destroy": "fence",
        "retry_pieces": "release_transfers",
        **dict.fromkeys(["step_aside", "fail_queued", "mark_suspects"]),
    },
    "resource": {"ring or engine": "registration", "retired slots": "transfers in doubt"},
}


def _joined(first: Renames, second: Renames) -> Renames:
    return {kind: first.get(kind, {}) | second.get(kind, {}) for kind in first | second}


_OF_1: dict[str, Renames] = {
    "kv_send": _joined(_REQUEST, _SEND),
    "embedding_send": _joined(_REQUEST, _SEND),
    # Since fan-out, it is the sender that finds two KV requests in one room.
    "kv_receive": _joined(_joined(_REQUEST, _RECEIVE), {"action": {"blame_collision": None}}),
    "embedding_receive": _joined(_REQUEST, _RECEIVE),
    "peer": _PEER,
    "room": _ROOM,
    "route": {},
    "inlet": _INLET,
}

# What a request's spec said of one peer rank belongs to `send_session` and `recv_session`.
_SEND_OF_2: Renames = {"signal": {"finished": None}, "action": {"add_destination": None}}
_RECEIVE_OF_2: Renames = {
    "signal": dict.fromkeys(["routed", "accepted", "chunk_ready", "posted", "released"]),
    "guard": dict.fromkeys(
        ["was_forgotten", "contradicts_request", "had_finished", "is_withdrawn", "was_never_accepted"]
    ),
    "action": {
        "fail_peer": "note_failure",
        **dict.fromkeys(["claim_room", "fail_lost_claim", "fail_chunk", "queue_slices", "finish_session"]),
    },
}
_OF_2: dict[str, Renames] = {
    **dict.fromkeys(["kv_send", "kv_fan_out", "embedding_send"], _SEND_OF_2),
    **dict.fromkeys(["kv_receive", "embedding_receive"], _RECEIVE_OF_2),
    "peer": {"resource": {"socket": "link"}},
    "room": {
        "guard": dict.fromkeys(["is_contested", "had_finished", "host_was_told"]),
        "action": {"stop_admitting": "note_ending"},
        "resource": {"cause": "place among the endings"},
    },
    "route": {"action": {"drop_old_endings": None}, "resource": {"waiting requests": "pending claims"}},
    "recv_buffer": {"resource": {"transfers in doubt": "transfers"}},
    "transfer": {},
}
RENAMES = {1: _OF_1, 2: _OF_2}
