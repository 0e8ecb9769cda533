"""A well-formed message that makes no sense may fail its request. Nothing may raise, hang or leave bounds."""

import copy
import functools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdfsm
from pdfsm.protocol.send.transfer import SendTransfer
from tests.access.manager_pair import SCENES, ManagerPair, closed, opened

EXAMPLES = int(os.environ.get("TEST_FUZZ_EXAMPLES", "100"))
NUMBERS = [
    0,
    1,
    2,
    3,
    5,
    13,
    15,
    64,
    1023,
    1024,
    4096,
    1 << 24,
    1 << 25,
    1 << 31,
    1 << 48,
    (1 << 62) - 1,
    (1 << 63) - 1,
]
WORDS = ["", "staged", "direct", "cuda_ipc", "shared_memory", "kv", "torch.int8", "\N{SNOWMAN}", "x" * 256]
BYTES = [
    b"",
    b"\xff" * 3,
    b"\xff" * 8,
    b"\x7f" * 16,
    bytes(8),
    b"0",
    b"1",
    b"5",
    b"11",
    b"None",
    b"9" * 19,
    b"9" * 200,
]
_MESSAGES, _OFFSET = 4, 3  # Their places in an envelope and in a `TransferRequest`.


@functools.cache
def conversation(scene):
    messages = []
    ManagerPair(scene, lambda parts: messages.append(opened(parts)) or [parts]).run()
    return messages


def places(value, path=()):
    yield path
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def stand_ins(value):
    """Values that the codec may well accept in its place."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [*NUMBERS, value + 1, value - 1, None]
    if isinstance(value, list):
        return [[], value[:-1], value[1:], value + value[-1:], value[::-1], None]
    if isinstance(value, bytes):
        return [*BYTES, value[:-4], value * 2]
    return {str: WORDS, dict: [{}, dict.fromkeys(WORDS[1:5], "")]}.get(
        type(value), [None, 0, 1, [], [b""], "x", b"x"]
    )


def changed(message, path, value):
    message = holder = copy.deepcopy(message)
    try:
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
    except (IndexError, KeyError, TypeError):
        pass  # An earlier change has sent the conversation another way.
    return message


@functools.cache
def edits(scene):
    return [
        (index, path, stand_in)
        for index, message in enumerate(conversation(scene))
        for path in places(message)
        if path and (path != (1,))
        for stand_in in stand_ins(functools.reduce(lambda value, key: value[key], path, message))
        if path != (0,) or stand_in
    ]


def play(scene, chosen=(), strays=()):
    """`chosen` edits messages. A stray (index, source) says message `source` in front of message `index`."""
    count = iter(range(10**6))

    def tamper(parts):
        index, message, extra = next(count), opened(parts), []
        for at, source in strays:
            frame, envelope = conversation(scene)[source]
            if at == index and envelope and message[1]:
                message[1][_MESSAGES][:0] = envelope[_MESSAGES]
            elif at == index and not envelope:
                extra.append(frame)
        for at, path, value in chosen:
            message = changed(message, path, value) if at == index else message
        return [each for each in (*extra, closed(message)) if each]

    pair = ManagerPair(scene, tamper)
    pair.run()
    return pair.ending(pair.sender), pair.ending(pair.receiver)


@pytest.mark.parametrize("scene", SCENES)
def test_left_alone_every_scene_succeeds(scene):
    sent, received = play(scene)
    assert sent == pdfsm.Succeeded("r")
    assert isinstance(received, pdfsm.RemotePrefillDone | pdfsm.EmbeddingsReady)


@pytest.mark.parametrize("scene", SCENES)
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_changed_fields(scene, data):
    play(scene, data.draw(st.lists(st.sampled_from(edits(scene)), min_size=1, max_size=3)))


@pytest.mark.parametrize("scene", SCENES)
@settings(max_examples=EXAMPLES // 2)
@given(st.data())
def test_messages_out_of_turn(scene, data):
    index = st.integers(0, len(conversation(scene)) - 1)
    play(scene, strays=data.draw(st.lists(st.tuples(index, index), min_size=1, max_size=4)))


def test_control_without_the_sender_s_check_a_changed_offset_leaves_the_ring(monkeypatch):
    def is_offset(index, path):
        envelope = conversation("staged")[index][1]
        return path[3:] == (_OFFSET,) and envelope[_MESSAGES][path[2]][0] == "TransferRequest"

    offsets = [edit for edit in edits("staged") if is_offset(*edit[:2]) and edit[2] == 1 << 24]
    assert offsets and all("registered only" in play("staged", [edit])[0].detail for edit in offsets)
    monkeypatch.setattr(SendTransfer, "_objection", lambda *_: None)
    with pytest.raises(AssertionError, match="outside the ring"):
        play("staged", offsets[:1])
