"""The middleware alone, for the requests that it must refuse. `tests/hosts/mixed` has it in real servers."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from vllm.config import KVTransferConfig, ParallelConfig

from pdfsm import Config
from pdfsm.engine import asgi
from pdfsm.engine.bootstrap import PrefillInfo, PrefillServer
from pdfsm.hosts.vllm import SGLangRouterMiddleware

ROOM = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": 7}


def server(role, connector="PdfsmConnector", engines=1, **settings):
    transfer = KVTransferConfig(kv_connector=connector, kv_role=role, kv_connector_extra_config=settings)
    parallel = ParallelConfig()
    parallel.data_parallel_size = engines
    return SimpleNamespace(kv_transfer_config=transfer, parallel_config=parallel)


def post(vllm_config, body):
    """The status, what vLLM was given or the error, and the requests that the other side is told of."""
    sent, told, data = [], [], body if isinstance(body, bytes) else json.dumps(body).encode()
    unread = [{"body": data[:9], "more_body": True}, {"body": data[9:]}]

    async def echo(scope, receive, send):
        await asgi.answer(send, 200, (await receive())["body"].decode())

    async def receive():
        return unread.pop(0)

    async def send(message):
        sent.append(message)

    async def notify(request_id, _):
        told.append(request_id)

    client = SimpleNamespace(notify_kv_transfer_request_rejected=notify)
    app = SimpleNamespace(state=SimpleNamespace(vllm_config=vllm_config, engine_client=client))
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "app": app}
    asyncio.run(SGLangRouterMiddleware(echo)(scope, receive, send))
    return sent[0]["status"], json.loads(sent[1]["body"]), told


def test_prefill_is_asked_for_one_token_and_a_whole_answer():
    wishes = {"max_completion_tokens": 9, "min_tokens": 5, "stream": True, "stream_options": {}, "n": 2}
    _, given, _ = post(server("kv_producer", port=8998), ROOM | wishes)
    params = {"do_remote_decode": True, "bootstrap_room": 7}
    assert json.loads(given) == {
        "max_tokens": 1,
        "min_tokens": 1,
        "stream": False,
        "n": 2,
        "kv_transfer_params": params,
    }


@pytest.mark.parametrize(
    "body", [b'{"prompt": "what is a bootstrap_room?"}', b'["bootstrap_room"]', b'{"bootstrap_room']
)
def test_any_other_request_reaches_vllm_as_it_came(body):
    assert post(server("kv_producer"), body) == (200, body.decode(), [])


@pytest.mark.parametrize(
    ("vllm_config", "change", "cure", "rooms_told"),
    [
        (server("kv_producer"), {"prompt": ["a", "b"], "n": 3}, "needs a fixed port", 6),
        (server("kv_producer", engines=2, port=8998), {"prompt": [1, 2]}, "--data-parallel-external-lb", 1),
        (server("kv_consumer", "NixlConnector"), {}, "Name PdfsmConnector", 0),
        (server("kv_consumer"), {"bootstrap_port": None}, "--prefill URL PORT", 0),
        (server("kv_consumer"), {"bootstrap_room": -1}, "bootstrap_room must be", 0),
    ],
)
def test_what_cannot_work_is_refused_with_the_cure(vllm_config, change, cure, rooms_told):
    status, answer, told = post(vllm_config, ROOM | change)
    assert status == 400 and cure in answer["error"]["message"] and len(set(told)) == rooms_told


@pytest.mark.parametrize(
    ("secret", "info", "cure"),
    [
        (None, PrefillInfo("sglang", 2, follow_bootstrap_room=False), "follow_bootstrap_room"),
        ("another", PrefillInfo("sglang"), "the same PDFSM_SECRET"),
    ],
)
def test_decode_refuses_a_prefill_whose_rooms_it_could_not_claim(secret, info, cure):
    with contextlib.closing(PrefillServer(Config(port=0, secret=secret), info, "e")) as prefill:
        status, answer, _ = post(server("kv_consumer"), ROOM | {"bootstrap_port": prefill.port})
    assert status == 400 and cure in answer["error"]["message"]
