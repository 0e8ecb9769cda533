"""Whatever a spec or a trace holds, it loads or is refused by name, and nothing of it stays in memory."""

import contextlib
import functools
import gc
import io
import json
import random
import re
import tempfile
import tracemalloc
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdfsm
from pdfsm._lifecycles import load_lifecycles
from pdfsm.cli import main
from pdfsm.fsm.spec import SpecError
from pdfsm.wire import codec
from pdfsm.wire.routes import Complaint
from tests.access.loopback import http_raw, http_request
from tests.access.manager_pair import ManagerPair, closed
from tests.access.test_parsers import _GOOD_FRAME, _REQUESTS, altered, spliced
from tests.access.test_senseless_messages import EXAMPLES, conversation
from tests.ops.probes import LOCAL, SHAPE
from tests.pools import Pool

ROOT = Path(__file__).parents[2]
SPECS = sorted([*ROOT.glob("specs/**/*.toml"), *ROOT.glob("docs/examples/first_token_deadline/*.toml")])
_VALUES = [
    '""',
    "[]",
    "{}",
    "0",
    "-1",
    "1e999",
    "nan",
    "true",
    '"Failed"',
    '["Failed"]',
    '[["a"]]',
    "1979-05-27",
]
_VALUE = re.compile(r'"[^"\n]*"|\[[^\[\]\n]*\]|\b\d+\b|\btrue\b')


@st.composite
def edited(draw, text):
    """Mostly valid TOML: a value is replaced, or a line dropped or repeated."""
    if draw(st.booleans()):
        lines = text.splitlines(keepends=True)
        at, copies = draw(st.integers(0, len(lines) - 1)), draw(st.sampled_from([0, 2]))
        return "".join(lines[:at] + lines[at : at + 1] * copies + lines[at + 1 :]).encode()
    values = list(_VALUE.finditer(text))
    old, new = draw(st.sampled_from(values)), draw(st.sampled_from(_VALUES + [each[0] for each in values]))
    return (text[: old.start()] + new + text[old.end() :]).encode()


def load_spec(name, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        try:
            load_lifecycles(folder)
        except SpecError as error:
            assert ".toml" in str(error) or folder in str(error)


@settings(max_examples=EXAMPLES // 4)
@given(st.sampled_from(SPECS), st.data())
def test_specs(path, data):
    load_spec(path.name, data.draw(edited(path.read_text()) | spliced(st.just(path.read_bytes()))))


@functools.cache
def traces():
    with tempfile.TemporaryDirectory() as folder:
        config = pdfsm.Config(port=0, trace_dir=folder, **LOCAL)
        with pdfsm.KVSender(Pool(SHAPE).cache, config) as sender:
            sender.register("r", 1)
        written = next(Path(folder).iterdir()).read_bytes()
    return [
        written,
        *(each.read_bytes() for each in sorted(ROOT.glob("tests/migrate/traces_v1/fence/*.jsonl"))),
    ]


def read_trace(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        Path(folder, "a.jsonl").write_bytes(data)
        with contextlib.redirect_stderr(io.StringIO()):
            assert main(["trace", folder, "--perfetto", f"{folder}/timeline.json"]) in (0, 1, 2)


@settings(max_examples=EXAMPLES // 2)
@given(st.data())
def test_traces(data):
    lines = data.draw(st.sampled_from(traces())).splitlines()
    at = data.draw(st.integers(0, len(lines) - 1))
    other = altered(json.loads(lines[at])) | spliced(st.just(lines[at])) | st.sampled_from([b"", *lines])
    read_trace(b"\n".join([*lines[:at], data.draw(other), *lines[at + 1 :]]))


@contextlib.contextmanager
def control_messages(mutate):
    pair, originals = ManagerPair("staged"), [closed(each)[0] for each in conversation("staged") if each[1]]
    pair.run()

    def feed():
        with contextlib.suppress(codec.Malformed):
            if envelope := codec.decode([mutate(originals)], None):
                pair.receiver.deliver(envelope)
                pair.receiver.flush()

    yield feed


@contextlib.contextmanager
def embedding_frames(mutate):
    pair = ManagerPair("tokenspeed encoder")
    pair.run()
    yield lambda: pair.deliver(pair.receiver, [mutate([each]) for each in _GOOD_FRAME[:3]])


@contextlib.contextmanager
def bootstrap_http(mutate):
    complaint = msgspec.json.encode(Complaint(("127.0.0.1", 1), ("127.0.0.1", 2), "no way"))
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server:
        port = server.port
        yield lambda: (
            http_raw(port, mutate(_REQUESTS)),
            http_request(port, "PUT", "/unreachable", mutate([complaint])),
        )


@contextlib.contextmanager
def spec_files(mutate):
    yield lambda: load_spec("route.toml", mutate([(ROOT / "specs/route.toml").read_bytes()]))


@contextlib.contextmanager
def trace_files(mutate):
    yield lambda: read_trace(mutate(traces()[:1]))


@pytest.mark.parametrize(
    ("parser", "share"),
    [
        (control_messages, 4),
        (embedding_frames, 4),
        (bootstrap_http, 0.5),
        (spec_files, 0.05),
        (trace_files, 0.05),
    ],
)
def test_garbage_leaves_nothing_behind(parser, share):
    def mutate(originals):
        data = bytearray(draw.choice(originals))
        data[draw.randrange(len(data))] = draw.randrange(256)
        return bytes(data)

    def held_bytes():
        for _ in range(int(share * EXAMPLES)):
            feed()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    draw = random.Random(EXAMPLES)
    with parser(mutate) as feed:
        feed()
        tracemalloc.start()
        try:
            early, late = held_bytes(), held_bytes()
        finally:
            tracemalloc.stop()
    assert late - early < 64 << 10
