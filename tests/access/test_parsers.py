"""Whatever bytes come, a parser returns a value or raises its one declared error."""

import contextlib
import functools
import json

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pdfsm
from pdfsm.hosts.tokenspeed._frames import EmbeddingArgsRegisterInfo, EmbeddingTransferInfo, Status
from pdfsm.net import zmtp
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.wire import codec
from pdfsm.wire.routes import Listing, NoRoute, Registration, RouteTable, SenderGroup
from tests.access.loopback import http_raw, http_request
from tests.access.manager_pair import SCENES, ManagerPair, closed
from tests.access.test_senseless_messages import (
    BYTES,
    EXAMPLES,
    NUMBERS,
    changed,
    conversation,
    places,
    stand_ins,
)

fuzz = settings(max_examples=EXAMPLES)
_HEADER = codec.MAGIC + bytes([codec.WIRE_VERSION])
_scalars = (
    st.none() | st.booleans() | st.integers() | st.sampled_from(NUMBERS) | st.floats() | st.text(max_size=8)
)
documents = st.recursive(
    _scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
messages = st.deferred(lambda: st.sampled_from([each for scene in SCENES for each in conversation(scene)]))


@st.composite
def spliced(draw, originals):
    data = draw(originals)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = (
            data[:start]
            + draw(st.binary(max_size=6))
            + data[start + draw(st.sampled_from([0, 1, 2, 10**6])) :]
        )
    return data


@st.composite
def altered(draw, original):
    """A JSON document with one or two values replaced."""
    document = json.loads(msgspec.json.encode(original))
    for _ in range(draw(st.integers(1, 2))):
        path = draw(st.sampled_from([path for path in places(document) if path]))
        value = document
        for key in path:
            value = value[key]
        likely = [each for each in stand_ins(value) if not isinstance(each, bytes) and each != [b""]]
        document = changed(document, path, draw(st.sampled_from(likely) | documents))
    return json.dumps(document).encode()


@functools.cache
def a_layout():
    return ManagerPair("staged").sender.ctx.info.layout


@fuzz
@given(spliced(messages.filter(lambda each: each[1]).map(lambda each: msgspec.msgpack.encode(each[1]))))
@example(b"\x91" * 100_000)
@example(b"\x95\x01\x01\xc2\x00\xdd\xff\xff\xff\xff")
@example(b"\x96\x01\x01\xc2\x00\x91\x91\xa4Ping" + b"\x91" * 100_000)
def test_envelopes(body):
    with contextlib.suppress(codec.Malformed):
        envelope = codec.decode([_HEADER + bytes(32) + body], None)
        assert codec.decode([codec.encode(envelope, None)], None).link == envelope.link


@fuzz
@given(messages.filter(lambda each: each[1]), st.data())
def test_any_change_to_a_signed_message_is_noticed(message, data):
    parts = [codec.encode(message[1], b"secret")]
    forged = [data.draw(spliced(st.just(parts[0]))), *data.draw(st.lists(st.binary(max_size=3), max_size=1))]
    if forged == parts:
        assert codec.decode(forged, b"secret") == codec.decode(closed(message), None)
    else:
        with pytest.raises(codec.Malformed, match=r"unauthenticated|version"):
            codec.decode(forged, b"secret")


_GOOD_FRAME = EmbeddingTransferInfo(
    7, "127.0.0.1", 2, "ring", 4096, 8192, 12, 16, "torch.float16", True, 1, 0, 12
).to_zmq()
frames = st.builds(
    lambda length, edits: [edits.get(index, part) for index, part in enumerate(_GOOD_FRAME * 2)][:length],
    st.sampled_from([13, 13, 13, 1, 3, 6, 12, 14]),
    st.dictionaries(st.integers(0, 12), st.sampled_from(BYTES) | st.binary(max_size=9), max_size=3),
)


@fuzz
@given(frames)
def test_embedding_frames(parts):
    for kind in (EmbeddingArgsRegisterInfo, EmbeddingTransferInfo, Status):
        with contextlib.suppress(ValueError):
            frame = kind.from_zmq(parts)
            assert kind.from_zmq(frame.to_zmq()) == frame


@fuzz
@given(st.lists(st.tuples(st.integers(0, 3), frames), min_size=1, max_size=4))
def test_bare_frames_into_both_bridges(strays):
    pair = ManagerPair("tokenspeed encoder")
    for place, parts in strays:
        pair.script.insert(
            place, lambda parts=parts: [pair.deliver(each, parts) for each in (pair.sender, pair.receiver)]
        )
    pair.run()
    assert pair.ending(pair.sender).request_id == pair.ending(pair.receiver).request_id == "r"


@pytest.fixture(scope="module", params=[None, "secret"])
def server(request):
    with pdfsm.BootstrapServer(pdfsm.Config(port=0, secret=request.param)) as started:
        yield started


registrations = st.deferred(
    lambda: altered(Registration(2, 1, "127.0.0.1", 9, 0, pdfsm=Listing(1, "kv", 5, layout=a_layout())))
)


@settings(max_examples=EXAMPLES // 2)
@given(registrations | spliced(registrations))
@example(b'{"x":' + b"[" * 100_000)
def test_http_bodies(body):
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server:
        assert http_request(server.port, "PUT", "/route", body)[0] in (200, 400, 409)
        assert http_request(server.port, "GET", "/route")[0] == 200
        assert http_request(server.port, "GET", "/health")[0] in (200, 503)


_REQUESTS = [
    b"GET /route?engine_rank=0&target_dp_group=0 HTTP/1.1\r\n"
    b"Pdfsm-Challenge: a.1\r\nPdfsm-Nonce: 1\r\nPdfsm-Signature: 1\r\n\r\n",
    b"PUT /route HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}",
]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@fuzz
@given(spliced(st.sampled_from(_REQUESTS)))
@example(b"GET /route HTTP/1.1\r\nPdfsm-Nonce: \xff\r\nPdfsm-Signature: \xff\r\nContent-Length: \xb2\r\n\r\n")
def test_http_requests(server, data):
    http_raw(server.port, data)
    assert http_request(server.port, "GET", "/health")[0] == 503


def _answers():
    table = RouteTable(
        1, "kv", 1, {0: SenderGroup(1, (("127.0.0.1", 1),), a_layout(), wire=codec.WIRE_VERSION)}
    )
    ours = altered({"prefill_tp_size": 1, "prefill_dp_size": 1, "pdfsm": table})
    return (
        ours
        | spliced(ours)
        | altered({"prefill_tp_size": 2, "prefill_dp_size": 1, "rank_ip": "127.0.0.1", "rank_port": 1})
    )


@settings(max_examples=2 * EXAMPLES)
@given(st.deferred(_answers))
def test_route_answers_and_what_the_receiver_makes_of_them(reply):
    client = BootstrapClient(("127.0.0.1", 1), None)
    client.request = lambda *_: reply
    answer = client.look_up("kv")
    assert isinstance(answer, RouteTable | NoRoute)
    pair = ManagerPair("staged", route=answer)
    pair.run()
    assert pair.ending(pair.receiver).request_id == "r"


def framed(sent):
    """As a ZMQ socket writes them. Its opening differs from ours only in the name of its type."""
    stream = zmtp.OPENING
    for parts in sent:
        for index, part in enumerate(parts, 1):
            is_long = len(part) > 255
            stream += bytes([(index < len(parts)) | is_long << 1]) + len(part).to_bytes(8 if is_long else 1)
            stream += part
    return stream


_parts = st.lists(st.binary(max_size=8) | st.binary(min_size=254, max_size=258), min_size=1, max_size=3)


@fuzz
@given(st.lists(_parts, max_size=4), st.integers(1, 300))
def test_control_messages_arrive_whole_however_the_stream_is_cut(sent, step):
    stream, reader = framed(sent), zmtp.Reader()
    chunks = [stream[start : start + step] for start in range(0, len(stream), step)]
    assert [parts for chunk in chunks for parts in reader.feed(chunk)] == sent


@fuzz
@given(spliced(st.lists(_parts, max_size=4).map(framed)))
@example(zmtp.OPENING + b"\x01\x00" * zmtp.MAX_PARTS + b"\x00\x00")
def test_a_damaged_stream_gives_bounded_messages_or_ends(stream):
    with contextlib.suppress(ValueError):
        for parts in zmtp.Reader().feed(stream):
            assert 0 < len(parts) <= zmtp.MAX_PARTS
